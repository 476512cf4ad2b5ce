"""Running a script in a rank, with what it would find under torchrun or under srun."""

import os
import runpy
import sys
import types
from contextlib import nullcontext
from pathlib import Path

import torch

from hpcai_kit.launcher.script import Script
from hpcai_kit.measure.script_meter import measuring
from hpcai_kit.measure.torch_private.scripts import meeting_at
from hpcai_kit.records import RunRecord


def run_script(script: Script, record: RunRecord, rank: int) -> None:
    os.environ.update({name: str(value) for name, value in _variables(record, rank).items()})
    # A script that was written for srun picks a port itself, and another job may have picked it too.
    store = meeting_at(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), rank, record.info.ranks)
    try:
        with store, measuring(script.label) if script.measure else nullcontext():
            _as_main(script)
    except SystemExit as error:
        if error.code not in (None, 0):
            raise


def _variables(record: RunRecord, rank: int) -> dict[str, object]:
    """Those that a function's ranks do not get."""
    info = record.info
    node, local_rank = divmod(rank, info.ranks_per_node)
    nodes = os.environ.get("SLURM_JOB_NODELIST", os.environ["MASTER_ADDR"])
    return {
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": info.ranks,
        "TORCHELASTIC_RUN_ID": record.id,
        "TORCHELASTIC_RESTART_COUNT": max(0, len(record.events(None, "allocated")) - 1),
        "TORCHELASTIC_MAX_RESTARTS": info.requeue,
        # Slurm has started one task on each node, so its own values would describe that task.
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": local_rank,
        "SLURM_NODEID": node,
        "SLURM_NTASKS_PER_NODE": info.ranks_per_node,
        "SLURM_CPUS_PER_TASK": torch.get_num_threads(),
        **dict.fromkeys(["SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"], info.ranks),
        **dict.fromkeys(["SLURM_NNODES", "SLURM_JOB_NUM_NODES", "SLURM_STEP_NUM_NODES"], info.nodes),
        **dict.fromkeys(
            ["SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"],
            f"{info.ranks_per_node}(x{info.nodes})" if info.nodes > 1 else info.ranks,
        ),
        **dict.fromkeys(["SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURM_STEP_NODELIST"], nodes),
    }


def _as_main(script: Script) -> None:
    """`runpy.run_path` would take `__main__` away before the script's threads and exit handlers end."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.argv[:] = [script.target, *script.arguments]
    if script.is_module:
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(script.target)  # type: ignore[attr-defined]  # what `python -m` calls
    else:
        file = Path(script.target).absolute()
        sys.path.insert(0, str(file.resolve().parent))
        main.__file__ = str(file)
        exec(compile(file.read_bytes(), file, "exec"), vars(main))

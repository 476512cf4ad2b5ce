"""Slurm, through submitit's own executor."""

import math
import os
from importlib.metadata import distributions
from typing import Any

import submitit

from hpcai_kit.base.units import parse_time
from hpcai_kit.launcher.batch import slurm_states
from hpcai_kit.launcher.batch.container import python_command
from hpcai_kit.launcher.batch.queue import Entry, ask, forgotten
from hpcai_kit.launcher.batch.scheduler import BatchScheduler, cores_per_node, job_name, set_up_lines
from hpcai_kit.launcher.sites import Site
from hpcai_kit.records import RunInfo, RunRecord


class Slurm(BatchScheduler):
    name, submit_command, cancel_command = "Slurm", "sbatch", "scancel"

    def executor(self, record: RunRecord, site: Site) -> submitit.Executor:
        info, per_node, cores = record.info, record.info.ranks_per_node, cores_per_node(record.info, site)
        options: dict[str, Any] = {"reservation": site.reservation, **site.options}
        options["requeue" if info.requeue else "no-requeue"] = True
        if info.device == "cuda":
            gpus = f"{site.gpu_type}:{per_node}" if site.gpu_type else str(per_node)
            options |= {"gpus-per-node": gpus} if site.gpus == "gpus-per-node" else {"gres": f"gpu:{gpus}"}
        executor = submitit.SlurmExecutor(self.folder(record), python=python_command(record, site))
        executor.update_parameters(  # submitit quotes every value but the set-up lines
            job_name=job_name(info),
            nodes=info.nodes,
            ntasks_per_node=1,
            cpus_per_task=cores,
            mem=f"{site.memory_per_rank * per_node}M" if site.memory_per_rank else None,
            time=math.ceil((info.time_limit or 0) / 60),
            account=site.account,
            partition=site.partition,
            qos=site.qos,
            wckey=None,  # some sites refuse submitit's default
            signal_delay_s=0,
            stderr_to_stdout=True,
            setup=set_up_lines(site),
            # Since 22.05 srun does not inherit the cores; after --export=NONE, nor the set-up's variables.
            srun_args=[f"--cpus-per-task={cores}", "--export=ALL", "--kill-on-bad-exit=1"],
            additional_parameters={name: value for name, value in options.items() if value},
        )
        return executor

    def query(self, jobs: set[str]) -> dict[str, Entry]:
        """submitit asks only `sacct`, which knows nothing where accounting is off."""
        lines = ask("squeue", f"--user={os.getuid()}", "--all", "--states=all", "-h", "--format=%i|%T|%r")
        rows = [line.split("|", 2) for line in lines or [] if line.count("|") >= 2]
        listed = {job: slurm_states.read(state, reason) for job, state, reason in rows}
        # squeue forgets a job five minutes after its end. Accounting, where it is on, remembers.
        if lines is not None and (gone := jobs - listed.keys()):
            listed |= dict.fromkeys(gone, forgotten())
            for line in ask("sacct", "-nXP", "--format=JobID,State", f"--jobs={','.join(gone)}") or []:
                job, _, state = line.partition("|")
                listed[job] = slurm_states.read(state.partition(" ")[0])  # "CANCELLED by 1000"
        return listed

    def partitions(self) -> list[str] | None:
        return ask("sinfo", "--all", "--noheader", "--format=%R")

    def attempt(self) -> str:
        return os.environ.get("SLURM_RESTART_COUNT", "0")

    def seconds_left(self) -> int | None:
        lines = ask("squeue", "--noheader", "--format=%L", f"--jobs={os.environ['SLURM_JOB_ID']}")
        return parse_time(lines[0]) or None if lines and lines[0][:1].isdigit() else None

    def requeue(self, record: RunRecord) -> bool:
        return ask("scontrol", "requeue", os.environ["SLURM_JOB_ID"]) is not None

    def mpi_command(self, info: RunInfo) -> list[str]:
        """A new step, beside the node servers' own. Without --mpi, each rank would be a world of one."""
        cores = max(1, int(os.environ["SLURM_CPUS_ON_NODE"]) // info.ranks_per_node)
        shape = [
            f"--nodes={info.nodes}",
            f"--ntasks={info.ranks}",
            f"--ntasks-per-node={info.ranks_per_node}",
        ]
        sharing = ["--overlap", "--overcommit", "--mem=0", f"--cpus-per-task={cores}", "--cpu-bind=none"]
        srun = ["srun", f"--mpi={info.mpi or 'pmi2'}", "--distribution=block", *shape, *sharing]
        # Over UCX, MPICH pads its address to 4 KiB with whatever follows it in memory. Some addresses then
        # overflow the 1 KiB lines that Slurm reads, and MPI_Init hangs. PyPI's build also has libfabric.
        if any(distributions(name="mpich")) and "MPIR_CVAR_CH4_NETMOD" not in os.environ:
            return ["env", "MPIR_CVAR_CH4_NETMOD=ofi", *srun]
        return srun


SCHEDULER = Slurm()

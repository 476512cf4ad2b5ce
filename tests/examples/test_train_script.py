"""examples/train.py under real launchers. Its Slurm script is tested in tests/cluster."""

import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[2] / "examples" / "train.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
BATCH_SCRIPT = {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NTASKS": 8}
SRUN = {"SLURM_PROCID": 1, "SLURM_LOCALID": 0, "SLURM_STEP_NUM_TASKS": 2}


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(SCRIPT))


def pretend(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})


def test_it_needs_only_torch():
    imported = set(re.findall(r"^\s*(?:from|import) (\w+)", SCRIPT.read_text(), flags=re.MULTILINE))
    assert imported - sys.stdlib_module_names == {"torch"}


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_PROCID": 6, "SLURM_LOCALID": 2, "SLURM_STEP_NUM_TASKS": 8},
        {"SLURM_PROCID": 6, "SLURM_LOCALID": 2, "SLURM_STEP_NUM_TASKS": 8, "PMI_RANK": 6, "PMI_SIZE": 8},
        SRUN | {"RANK": 6, "WORLD_SIZE": 8, "LOCAL_RANK": 2},
        SRUN | {"OMPI_COMM_WORLD_RANK": 6, "OMPI_COMM_WORLD_SIZE": 8, "OMPI_COMM_WORLD_LOCAL_RANK": 2},
        SRUN | {"PMI_RANK": 6, "PMI_SIZE": 8, "MPI_LOCALRANKID": 2},
        {"PMI_RANK": 6, "PMI_SIZE": 8, "PMI_LOCAL_RANK": 2},
        {"PALS_RANKID": 6, "PALS_LOCAL_RANKID": 2},
    ],
)
def test_the_innermost_launcher_gives_the_rank(script, monkeypatch, variables):
    pretend(monkeypatch, variables)
    assert script["find_rank"](8) == (6, 2)


@pytest.mark.parametrize("variables", [{}, BATCH_SCRIPT, SRUN, {"PALS_RANKID": 8, "PALS_LOCAL_RANKID": 0}])
def test_a_world_of_the_wrong_size_is_refused(script, monkeypatch, variables):
    pretend(monkeypatch, variables)
    with pytest.raises(SystemExit, match="--ranks is 8, but"):
        script["find_rank"](8)


def test_a_rank_claims_its_own_gpu(script, monkeypatch):
    claimed = []
    monkeypatch.setattr(torch.cuda, "set_device", claimed.append)
    for visible in (4, 1):
        monkeypatch.setattr(torch.cuda, "device_count", lambda visible=visible: visible)
        assert script["claim_device"](3, cpu=False).index == claimed[-1]
    assert claimed == [3, 0]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(SystemExit, match="Local rank 3 has no GPU"):
        script["claim_device"](3, cpu=False)


def losses(launcher, out, *options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    command = [*launcher, SCRIPT, "--out", out, "--log-every=1", "--save-every=3", *options]
    env = {**os.environ, **meeting, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]


@pytest.mark.slow
def test_one_curve_under_torchrun_then_mpiexec(script, tmp_path, missing):
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    if not mpiexec:
        missing("needs mpiexec: pip install mpich")
    two, three = [*TORCHRUN, "--nproc-per-node=2"], [mpiexec, "-n", "3", sys.executable]
    alone = losses([sys.executable], tmp_path / "alone", "--cpu", "--ranks=1", "--steps=14")
    parts = losses(two, tmp_path / "parts", "--cpu", "--ranks=2", "--steps=5")
    (tmp_path / "parts/unfinished").mkdir()  # as a kill during a save leaves it
    (tmp_path / "parts/unfinished/__0_0.distcp").write_text("half")
    parts += losses(three, tmp_path / "parts", "--cpu", "--ranks=3", "--steps=14", "--strategy=fsdp")
    assert len(alone) == 14 and parts == pytest.approx(alone, rel=1e-4)
    assert sorted(os.listdir(tmp_path / "parts")) == ["model.pt", "step-000000012", "step-000000014"]
    weights = torch.load(tmp_path / "parts/model.pt")
    script["Model"]().load_state_dict(weights)
    torch.testing.assert_close(weights, torch.load(tmp_path / "alone/model.pt"), atol=1e-4, rtol=0)

    rounded = losses(two, tmp_path / "bf16", "--cpu", "--ranks=2", "--steps=3", "--strategy=fsdp", "--bf16")
    assert rounded == pytest.approx(alone[:3], rel=0.02) and rounded != pytest.approx(alone[:3], rel=1e-6)


GRADIENTS = """
import runpy, sys, torch, torch.distributed as dist
script = runpy.run_path(sys.argv[1])
dist.init_process_group("gloo")
torch.manual_seed(0)
alone, sharded = script["Model"](), script["Model"]()
sharded.load_state_dict(alone.state_dict())
script["distribute"](sharded, "fsdp", False, torch.device("cpu"))
batch = script["load_data"]()[:4]
script["mean_loss"](alone, *batch).backward()
script["mean_loss"](sharded, *(tensor[dist.get_rank() :: 2] for tensor in batch)).backward()
for ours, theirs in zip(sharded.parameters(), alone.parameters(), strict=True):
    torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_fsdp_gives_the_mean_gradient(tmp_path):
    """The curve cannot show this: AdamW takes nearly the same step from a gradient of any size."""
    (tmp_path / "gradients.py").write_text(GRADIENTS)
    command = [*TORCHRUN, "--nproc-per-node=2", tmp_path / "gradients.py", SCRIPT]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_it_learns_and_resumes_on_gpus(tmp_path, strategy):
    gpus = min(torch.cuda.device_count(), 2)
    options = [f"--ranks={gpus}", f"--batch-size={16 * gpus}", f"--strategy={strategy}", "--bf16"]
    first, second = (
        losses([*TORCHRUN, f"--nproc-per-node={gpus}"], tmp_path, *options, f"--steps={n}") for n in (20, 40)
    )
    assert len(second) == 20 and max(second) < first[0]

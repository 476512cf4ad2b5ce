"""The emulator keeps CUDA's rules, and the kit is honest about running on it."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import hpcai_kit as hk

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("EMULATOR_GPU" not in os.environ, reason="needs the emulator"),
]


def run(*arguments, **variables):
    command = [Path(__file__).with_name("run"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def test_devices_cannot_be_mixed():
    x = torch.ones(2, device="cuda:0")
    for other in (torch.ones(2), torch.ones(2, device="cuda:1")):
        with pytest.raises(RuntimeError, match="same device"):
            x + other
    assert (x * torch.tensor(3.0))[torch.tensor([1])].tolist() == [3]  # but a scalar or an index may be


def test_memory_is_the_caching_allocators_and_runs_out():
    before = torch.cuda.memory_allocated()
    x = torch.ones(1000, device="cuda").sin()
    assert torch.cuda.memory_allocated() - before == 4096 and x.is_cuda  # rounded to 512 bytes
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(41 * 2**30, dtype=torch.uint8, device="cuda")


def test_a_gpu_has_its_own_random_numbers():
    cpu_state, gpu_state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = torch.rand(4, device="cuda"), torch.rand(4, device="cuda")
    torch.cuda.set_rng_state(gpu_state)
    assert torch.equal(torch.rand(4, device="cuda"), first) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), cpu_state)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize(
    ("operation", "waits"),
    [
        (lambda x: x.sum().item(), True),
        (lambda x: x.cpu(), True),
        (lambda x: x.nonzero(), True),
        (lambda x: x[x > 0], True),
        (lambda x: torch.ones(2).cuda(), True),
        (lambda x: torch.sparse_coo_tensor(x.long()[None], x, (2,), check_invariants=False).coalesce(), True),
        (lambda x: x.to("cpu", non_blocking=True), False),
        (lambda x: x[x.long()].sort(), False),
    ],
)
def test_the_host_waits_where_it_does_on_a_gpu(operation, waits):
    x, waited = torch.ones(2, device="cuda"), False
    torch.cuda.set_sync_debug_mode("error")
    try:
        operation(x)
    except RuntimeError as error:
        waited = "synchronizing" in str(error) or pytest.fail(str(error))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert waited == waits


def test_nccl_refuses_cpu_tensors_and_two_ranks_on_one_gpu():
    with pytest.raises(hk.RunFailed, match="cpu"):
        hk.launch(lambda: dist.all_reduce(torch.ones(1)), ranks=2, quiet=True)
    with pytest.raises(hk.RunFailed, match="invalid usage"):
        hk.launch(lambda: dist.init_process_group("nccl", device_id=torch.device(0)), ranks=2, backend=None)


def test_an_emulated_run_says_so_and_is_no_recording(tmp_path):
    found = hk.ladder(
        replace(hk.workload("climate"), held_out=None), rungs=[hk.Recipe()] * 2, ranks=2, steps=3
    )
    assert {(s.source, s.mfu, s.stand_in) for s in found} == {("emulated", None, "the CPU emulates the GPU")}
    assert "2 emulated GPUs" in repr(found) and "Measured" not in repr(found)
    assert "fastest" not in hk.plot_savings(found).get_suptitle()
    with pytest.raises(hk.UsageError, match="cannot be saved as a recording"):
        found.save(tmp_path / "ladder.json")
    assert not list(tmp_path.iterdir())


def test_the_doctor_tests_nccl_on_a_single_gpu():
    done = run("--gpu", "v100", "1", "hpcai", "doctor")
    assert done.returncode == 0 and "nccl works on Emulated Tesla V100" in done.stdout, done.stdout


DOCTOR_THEN_LAUNCH = """
import hpcai_kit as hk
from hpcai_kit.doctor import examine as doctor
print(hk.site().device, *hk.launch(hk.device, ranks=1, quiet=True).record.info.notes)
print(*(finding for finding in doctor.examine() if finding.level == "fail"))
hk.launch(hk.device, device="cuda")
"""


@pytest.mark.parametrize(
    ("gpu", "variables", "cause"),
    [
        ("p100", {}, "has no kernels for the Emulated Tesla P100"),
        ("a100", {"EMULATOR_BROKEN_DRIVER": "1"}, "803"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_reported_and_not_launched_on(gpu, variables, cause):
    done = run("--gpu", gpu, "1", "python", "-c", DOCTOR_THEN_LAUNCH, **variables)
    launched, failures = done.stdout.splitlines()
    assert launched.startswith("cpu The GPUs cannot be used") and cause in launched
    assert "check='GPUs'" in failures and cause in failures
    assert "UsageError: The GPUs cannot be used" in done.stderr

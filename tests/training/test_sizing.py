"""Which model each machine gets. The GPUs' speeds are round figures near their data sheets'."""

from dataclasses import replace

import pytest
import torch

import hpcai_kit as hk
from hpcai_kit.launcher import Placement, Site
from hpcai_kit.measure.gpu_speed import Gpu
from hpcai_kit.savings import ladder
from hpcai_kit.training import sizing

T4 = Gpu("T4", 15 * 2**30, "fp16", False, 5e12, 30e12)
V100 = Gpu("V100", 32 * 2**30, "fp16", False, 14e12, 90e12)
A100 = Gpu("A100", 40 * 2**30, "bf16", True, 19e12, 250e12)
H100 = Gpu("H100", 80 * 2**30, "bf16", True, 50e12, 700e12)


@pytest.mark.parametrize(
    ("name", "gpu", "ranks", "amp", "size"),
    [
        ("climate", T4, 1, True, "medium"),
        ("climate", V100, 4, True, "medium"),  # "large" would suit its speed, and does not fit
        ("climate", A100, 1, False, "medium"),
        ("climate", A100, 1, True, "large"),
        ("climate", A100, 8, True, "large"),
        ("climate", H100, 1, True, "large"),
        ("climate", H100, 4, False, "large"),
        ("climate", H100, 4, True, "xlarge"),
        ("climate", replace(T4, memory_bytes=2**36), 64, True, "medium"),  # a step of "large" would take 12 s
        ("climate", replace(T4, memory_bytes=4 * 2**30), 1, True, None),
        ("climate", replace(A100, fp32_flops=1e11), 4, True, None),
        ("gpt", H100, 1, True, "large"),
        ("bert", H100, 8, True, "large"),
        ("dlrm", A100, 4, False, "padded"),
        ("dlrm", A100, 1, False, "medium"),
    ],
)
def test_the_size_follows_the_gpus_memory_speed_and_number(name, gpu, ranks, amp, size):
    assert sizing.choose_size(name, gpu, ranks, amp) == size


def test_ranks_that_get_no_gpu_get_the_cpus_model():
    assert hk.workload_for("gpt", device="cpu", on_cpu={"width": 96}).model().embed.embedding_dim == 96
    assert hk.workload_for("gpt", device="cpu", on_cpu="small").model().embed.embedding_dim == 192
    with pytest.raises(hk.UsageError, match="on_cpu is a size"):
        hk.workload_for("gpt", device="cpu", on_cpu=96)


def test_a_model_that_is_given_by_name_has_the_size_of_its_saved_weights(tmp_path):
    small = replace(hk.workload("gpt", "small"), held_out=None)
    first = hk.train(small, ranks=1, device="cpu", steps=1, checkpoints=tmp_path, quiet=True).summary
    resumed = hk.train("gpt", ranks=2, device="cpu", steps=2, checkpoints=tmp_path, quiet=True).summary
    assert resumed.parameters == first.parameters and len(resumed.loss) == 2
    samples = torch.utils.data.Subset(small.data, [0, 1])
    assert len(hk.predict("gpt", tmp_path, samples, ranks=1, device="cpu", quiet=True).values) == 2


@pytest.mark.parametrize(
    ("gpu", "ranks", "after_fsdp"),
    [
        (V100, 4, ["+ fp16", "+ compile", "+ checkpointing"]),
        (H100, 4, ["+ TF32", "+ bf16", "+ compile", "+ checkpointing"]),
        (H100, 1, ["one device + TF32", "+ bf16", "+ compile", "+ checkpointing"]),
    ],
)
def test_the_ladder_has_what_the_gpu_supports(gpu, ranks, after_fsdp):
    rungs = ladder.standard_recipes(Placement(Site("cluster", "slurm"), ranks, 1, "cuda"), gpu)
    assert list(rungs)[list(rungs).index("FSDP") + 1 :] == after_fsdp
    last = rungs["+ checkpointing"]
    assert (last.precision, last.tf32, last.compile) == (gpu.half, gpu.tf32, True)
    assert rungs["one device"] == hk.Recipe("single")


def test_the_standard_ladder_goes_on_when_compiling_fails(monkeypatch):
    monkeypatch.setenv("CXX", "/bin/false")
    rungs = {
        "plain": hk.Recipe(),
        "+ compile": hk.Recipe(compile=True),
        "+ SGD": hk.Recipe(compile=True, optimizer="sgd"),
    }
    monkeypatch.setattr(ladder, "standard_recipes", lambda *_: rungs)
    monkeypatch.setenv("TORCHINDUCTOR_FORCE_DISABLE_CACHES", "1")
    found = hk.ladder(
        replace(hk.workload("climate", width=32, depth=1), held_out=None),
        ranks=2,
        device="cpu",
        steps=3,
        quiet=True,
    )
    assert [bool(summary.loss) for summary in found] == [True, False, True]
    assert "torch.compile failed" in repr(found) and not found[2].recipe["compile"]
    hk.plot_savings(found)

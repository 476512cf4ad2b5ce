"""`hpcai demo` through CUDA and NCCL, as a user runs it."""

import json
import os
import subprocess
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("EMULATOR_GPU" not in os.environ, reason="needs the emulator"),
]

LAST = ["+ compile", "+ checkpointing"]


@pytest.mark.parametrize(
    ("gpu", "count", "labels"),
    [
        ("a100", 2, ["one device", "DP", "DDP", "FSDP", "+ TF32", "+ bf16", *LAST]),
        ("t4", 1, ["one device", "DDP", "FSDP", "one device + fp16", *LAST]),
    ],
)
def test_every_configuration_learns_the_same_with_the_memory_that_it_should(tmp_path, gpu, count, labels):
    command = [Path(__file__).with_name("run"), "--gpu", gpu, str(count), "hpcai", "demo", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "recompile" not in done.stderr, done.stderr
    found = {summary["label"]: summary for summary in json.loads(done.stdout)}
    assert list(found) == labels and (tmp_path / "savings.png").exists()

    one, ranks = found["one device"], count if count > 1 else 4
    weights, activations = 4 * one["parameters"], one["largest"]["activations"]
    for label, summary in found.items():
        recipe, held = summary["recipe"], summary["largest"]
        assert (summary["source"], summary["device"]) == ("emulated", "cuda")
        assert summary["memory_method"] == "allocator peak"
        assert sum(summary["at_peak"].values()) == summary["peak_bytes"]
        assert summary["loss"] == pytest.approx(
            one["loss"], rel=1e-4 if recipe["precision"] == "fp32" else 1e-2
        )
        shards = ranks if recipe["strategy"] == "fsdp" else 1
        state = [held[kind] * shards for kind in ("parameters", "gradients", "optimizer")]
        assert state == pytest.approx([weights, weights, 2 * weights], rel=0.01), label
        assert held["other"] < 2.5 * weights, label
        if recipe["precision"] == "fp32":
            parts = 1 if recipe["strategy"] == "single" else ranks
            assert held["activations"] == pytest.approx(activations / parts, rel=0.1), label

    half, checkpointed = (found[label]["largest"]["activations"] for label in labels[-2:])
    assert half < 0.65 * activations / count and checkpointed < half / 2
    assert found["DDP"]["collectives"]["all_reduce"]["bytes"] == weights
    assert found["DDP"]["at_peak"]["other"] < weights  # the buckets are the gradients, and no second copy
    assert [found[label]["fake_ranks"] for label in ("DDP", "FSDP")] == [ranks - count] * 2

"""hk.train against a plain loop with torch's default AdamW, on the models of awkward.py."""

import functools
import itertools
import random
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import hpcai_kit as hk
from hpcai_kit.training.batches import global_batches
from hpcai_kit.training.blocks import find_blocks
from hpcai_kit.training.checkpoints.checkpoint_folder import finished, read_manifest
from hpcai_kit.training.loop import Plan, train_rank
from hpcai_kit.training.precision import autocast
from hpcai_kit.training.resuming import Saving
from tests.training import awkward

R = hk.Recipe
WORKLOADS = awkward.workloads(functools.partial(global_batches, seed=0))
# Each trains three steps with its first recipe, and resumes with its second.
RUNS = {
    "one device": (1, R("single"), R("single", accumulation=3, activation_checkpointing=True)),
    "dp": (1, R("dp"), R("dp", accumulation=2)),
    "ddp, zero1": (2, R("ddp", accumulation=2), R("zero1", accumulation=2)),
    "fsdp": (2, R("fsdp", activation_checkpointing=True), R("fsdp", accumulation=2)),
    "bf16": (2, R("fsdp", "bf16"), R("ddp", "bf16")),
    "fp16": (2, R("zero1", "fp16"), R("fsdp", "fp16")),
    "zero1, hsdp": (4, R("zero1"), R("hsdp", shard_ranks=2)),
}
TOLERANCE = {"fp32": 2e-4, "bf16": 4e-2, "fp16": 3e-2}
CLIP = 0.5


def plain_loop(workload, precision="fp32"):
    """The losses, the weights and the held-out loss."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    model, losses = workload.model(), []
    model = model.float() if next(model.parameters()).dtype == torch.bfloat16 else model
    if isinstance(next(model.parameters()), nn.UninitializedParameter):
        workload.loss(model, workload.batch())
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.dtype != torch.int64], workload.lr)
    for indices in itertools.islice(
        global_batches(len(workload.data), workload.batch_size, 0), workload.steps
    ):
        with autocast(precision, torch.device("cpu")):
            loss = workload.loss(model, workload.fetch(workload.data, indices))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model.state_dict(), workload.loss(model.eval(), workload.batch(len(workload.data))).item()


def train_each(folder, recipes):
    torch.GradScaler = functools.partial(torch.GradScaler, init_scale=64)  # so that no step is skipped
    found = {}
    for number, (name, workload) in enumerate(WORKLOADS.items()):
        saving, file = Saving(folder / str(number)), folder / f"{number}.pt"
        if name == "Routed" and any(recipe.sharded for recipe in recipes):
            continue  # refused: see below
        for steps, recipe in zip((3, 6), recipes, strict=True):
            devices = 2 if recipe.strategy == "dp" else 1
            part = replace(workload, steps=steps, held_out=workload.held_out if steps == 6 else None)
            metrics = train_rank(Plan(part, replace(recipe, clip=CLIP), name, 0, devices, None, file, saving))
            dist.barrier()
        found[name] = (
            read_manifest(finished(saving.folder)[-1]).loss,
            torch.load(file),
            metrics["held_out_loss"],
        )
    return found


@functools.cache
def trained(run, device):
    ranks, *recipes = RUNS[run]
    with tempfile.TemporaryDirectory() as folder:
        return hk.launch(train_each, Path(folder), recipes, ranks=ranks, device=device, quiet=True).results[0]


@pytest.mark.parametrize(
    ("run", "device"),
    [
        *((run, "cpu") for run in ("one device", "ddp, zero1", "fsdp")),
        *(pytest.param(run, "cpu", marks=pytest.mark.slow) for run in ("dp", "bf16", "fp16", "zero1, hsdp")),
        pytest.param("fp16", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_training_and_resuming_equal_a_plain_loop(run, device):
    precision, wrong = RUNS[run][1].precision, {}
    tolerance = TOLERANCE[precision]
    for name, (losses, weights, held_out) in trained(run, device).items():
        expected = plain_loop(WORKLOADS[name], precision)
        try:
            assert losses == pytest.approx(expected[0], rel=tolerance, abs=tolerance / 10)
            assert held_out == pytest.approx(expected[2], rel=tolerance, abs=tolerance / 10)
            if precision == "fp32":  # in 16 bits, AdamW's first steps magnify the rounding of small gradients
                tensors = {key: value for key, value in expected[1].items() if torch.is_tensor(value)}
                torch.testing.assert_close({key: weights[key] for key in tensors}, tensors, atol=1e-3, rtol=0)
                assert weights.get("_extra_state") == expected[1].get("_extra_state")
        except AssertionError as error:
            wrong[name] = str(error)[:300]
    assert wrong == {}
    assert len(trained(run, device)) >= len(WORKLOADS) - 1


def contrastive(model, batch):
    x = model(batch[0]) * batch[0]
    return F.cross_entropy(x @ x.T, torch.arange(len(x)))


@pytest.mark.parametrize(
    "changes",
    [
        {"loss": lambda model, batch: F.mse_loss(model(batch[0]), batch[1], reduction="sum")},
        {"loss": lambda model, batch: awkward.mse(model, batch).sqrt()},
        {"loss": lambda model, batch: (model(batch[0] + torch.randn_like(batch[0]) / 9) ** 2).sum()},
        {"loss": contrastive},
        {"loss": awkward.masked_mse, "model": awkward.language_model, "data": awkward.padded_rows()},
    ],
    ids=["sum", "root", "random sum", "contrastive", "masked"],
)
def test_a_loss_that_splitting_changes_is_refused_unless_that_is_intended(changes):
    workload = replace(WORKLOADS["UNet"], held_out=None, steps=1, **changes)
    with pytest.raises(hk.UsageError, match="changes when its batch is split.*check_split=False"):
        hk.train(workload, R(accumulation=2), ranks=1, quiet=True)
    assert hk.train(workload, ranks=1, quiet=True).state == "finished"
    if "data" not in changes:  # a micro-batch of no targets has no masked mean
        assert hk.train(replace(workload, check_split=False), ranks=2, quiet=True).state == "finished"


def test_a_random_loss_is_no_mismatch_and_a_counting_one_does_not_count_the_probe():
    calls = []

    def annealed(model, batch):
        calls.append(None)
        return 100 * len(calls) + awkward.mse(model, (batch[0] + torch.randn_like(batch[0]), batch[1]))

    workload = replace(WORKLOADS["UNet"], loss=annealed, held_out=None, steps=3)
    assert hk.train(workload, ranks=2, quiet=True).summary.loss == pytest.approx([100, 200, 300], abs=5)


def test_fsdp_refuses_a_model_whose_ranks_would_run_different_layers_and_the_ladder_goes_on():
    one, ddp, fsdp = ladder = hk.ladder(
        WORKLOADS["Routed"], ranks=2, steps=3, rungs=[R("single"), R("ddp"), R("fsdp")], quiet=True
    )
    assert ddp.loss == pytest.approx(one.loss, rel=1e-5) and not ddp.failure
    assert "every rank to run the same" in fsdp.failure and fsdp.loss == []
    assert "FSDP could not run. Which layers" in repr(ladder)
    assert "could not run" in [text.get_text() for text in hk.plot_savings(ladder).axes[0].texts]


def test_ranks_hold_one_model_even_if_no_seed_reaches_its_generator():
    class Unseeded(awkward.Stack):
        def __init__(self):
            super().__init__()
            self.shift = np.random.default_rng().random(6, dtype=np.float32)
            self.head.weight.data += torch.from_numpy(np.random.default_rng().random(6, dtype=np.float32))

        def forward(self, x):
            return super().forward(x + torch.from_numpy(self.shift))

    workload = replace(
        WORKLOADS["UNet"],
        model=Unseeded,
        score=lambda model, batch: {"y": model(0 * batch[0])},
        report=lambda scores: {"spread": scores["y"].std()},
    )
    for strategy in ("ddp", "fsdp"):
        assert hk.train(workload, R(strategy), ranks=2, steps=1, quiet=True).summary.metrics["spread"] < 1e-6


def test_checkpointing_recomputes_spectral_norm_from_the_buffers_that_it_first_saw():
    workload = replace(WORKLOADS["UNet"], model=awkward.spectral_norm, held_out=None)
    run = hk.train(workload, R(activation_checkpointing=True, clip=CLIP), ranks=1, quiet=True)
    assert run.summary.loss == pytest.approx(plain_loop(workload)[0], rel=1e-5)


def test_stages_that_are_attributes_and_flat_layers_are_checkpointed_usefully():
    def stage():
        return nn.Sequential(
            *(layer for _ in range(3) for layer in (nn.Conv2d(8, 8, 3, padding=1), nn.GELU()))
        )

    class Staged(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c, self.d = stage(), stage(), stage(), stage()

        def forward(self, x):
            return self.d(self.c(self.b(self.a(x))))

    assert find_blocks(model := Staged()) == list(model.children())
    for build in (Staged, lambda: nn.Sequential(*stage(), *stage(), *stage(), *stage())):
        workload = hk.Workload(
            build, torch.randn(8, 8, 32, 32), lambda m, b: F.mse_loss(m(b), b), batch_size=8
        )
        plain, full = hk.ladder(
            workload, ranks=1, steps=3, rungs=[R(), R(activation_checkpointing=True)], quiet=True
        )
        assert full.peak_bytes < 0.55 * plain.peak_bytes and full.loss == pytest.approx(plain.loss)


@pytest.mark.slow
def test_transformers_padded_batches_give_one_processs_curve_and_held_out_loss():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=9, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    rows = [{"input_ids": row["tokens"], "labels": row["labels"]} for row in awkward.padded_rows()]
    workload = replace(
        WORKLOADS["UNet"],
        model=lambda: GPT2LMHeadModel(config).eval(),
        loss=lambda model, batch: model(**batch).loss,
        data=rows,
        held_out=rows,
    )
    losses, _, held_out = plain_loop(workload)
    recipe = R("fsdp", accumulation=2, clip=CLIP, activation_checkpointing=True)
    summary = hk.train(workload, recipe, ranks=2, quiet=True).summary
    assert summary.loss == pytest.approx(losses, rel=1e-4)
    assert summary.metrics["held_out_loss"] == pytest.approx(held_out, rel=1e-4)


@pytest.mark.parametrize("name", ["climate", "dlrm"])
def test_a_dry_run_means_the_run_that_the_same_arguments_train(name):
    predicted, measured = hk.dry_run(name, ranks=2), hk.train(name, ranks=2, steps=3, quiet=True).summary
    assert (predicted.label, predicted.parameters) == (measured.label, measured.parameters)
    assert predicted.peak_bytes == pytest.approx(measured.peak_bytes, rel=0.05)
    assert predicted.collectives == measured.collectives

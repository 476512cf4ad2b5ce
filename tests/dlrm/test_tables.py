"""Placed embedding tables learn what one process would, however the tables and the batch divide."""

import functools
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset

import hpcai_kit as hk
from hpcai_kit.base.errors import UsageError
from hpcai_kit.dlrm import model as dlrm
from hpcai_kit.dlrm.lazy_adamw import LazyAdamW
from hpcai_kit.dlrm.tables import assign, place_tables
from hpcai_kit.training.batches import global_batches, load, micro_batches
from hpcai_kit.training.checkpoints import state
from hpcai_kit.training.checkpoints.saver import newest_checkpoint
from hpcai_kit.training.evaluation import evaluate
from hpcai_kit.training.loss_curve import LossCurve
from hpcai_kit.training.resuming import RunCheckpoints, Saving
from hpcai_kit.training.trainer import Trainer

FIVE = (3, 50, 7, 20, 11)  # rows of each table
CLIP = 1e-3
CASES = {  # tables, global batch, recipe
    "even": ((9,) * 12, 12, {}),
    "uneven tables and batch": (FIVE, 7, {}),
    "a rank with no table": ((6,), 5, {}),
    "accumulation": (FIVE, 17, {"accumulation": 3}),
    "clipping": (FIVE, 7, {"clip": CLIP}),
    "checkpointing": (FIVE, 7, {"activation_checkpointing": "full"}),
    "bf16": (FIVE, 7, {"precision": "bf16"}),
    "fp16": (FIVE, 9, {"precision": "fp16", "clip": CLIP, "accumulation": 2}),
}
ROUNDING = {"fp32": 1e-5, "bf16": 5e-2, "fp16": 5e-3}
COUNTS = [1, 2, pytest.param(3, marks=pytest.mark.slow), pytest.param(4, marks=pytest.mark.slow)]


def small(cardinalities=FIVE, batch_size=7, held_out=37):
    generator, rows = torch.Generator().manual_seed(0), 40 + held_out
    dense = torch.randint(2, (rows, 2), generator=generator).float()
    categories = torch.stack([torch.randint(n, (rows,), generator=generator) for n in cardinalities], 1)
    columns = dense, categories, torch.randint(2, (rows,), generator=generator).float()
    return hk.Workload(
        partial(dlrm.DLRM, 2, cardinalities, width=4, hidden=8),
        TensorDataset(*(column[:40] for column in columns)),
        dlrm.loss,
        held_out=TensorDataset(*(column[40:] for column in columns)),
        score=dlrm.score,
        report=dlrm.report,
        batch_size=batch_size,
        lr=0.05,
    )


def batches(workload, steps, first=0):
    order = global_batches(len(workload.data), workload.batch_size, 0, first)
    return [next(order) for _ in range(steps)]


def trainer_for(workload, strategy="tables", **options):
    return Trainer(workload, hk.Recipe(strategy, **options), hk.device())


def take_steps(trainer, steps):
    for indices in batches(trainer.workload, steps, trainer.steps_done):
        share = micro_batches(indices, trainer.rank, trainer.ranks, trainer.recipe.accumulation)
        loss = trainer.step(load(trainer.workload, share, hk.device(), 0, 0), [len(piece) for piece in share])
    return loss


def in_one_process(workload, clip):
    """Plain PyTorch with dense tables. Two steps, so that the update is compared too."""
    torch.manual_seed(0)
    model, found = workload.model(), []
    optimizer = torch.optim.SGD(model.parameters(), workload.lr)
    for indices in batches(workload, 2):
        optimizer.zero_grad()
        workload.loss(model, workload.fetch(workload.data, indices)).backward()
        if clip:
            assert nn.utils.clip_grad_norm_(model.parameters(), clip) > 2 * clip
        found.append({name: p.grad.clone() for name, p in model.named_parameters()})
        optimizer.step()
    return found


def gradient_errors(cardinalities, batch_size, options):
    """The largest relative error of each gradient that this rank holds."""
    workload, found = small(cardinalities, batch_size), []
    trainer = trainer_for(workload, optimizer="sgd", **options)

    def keep(*_):
        named = dict(trainer.model.named_parameters())
        assert all(p.grad.is_sparse == ("tables" in name) for name, p in named.items())
        found.append({name: p.grad.to_dense().to("cpu", copy=True) for name, p in named.items()})

    trainer.optimizer.register_step_pre_hook(keep)
    with hk.precision_stand_in(trainer.recipe.precision):
        take_steps(trainer, 2)
    steps = list(zip(found, in_one_process(workload, options.get("clip")), strict=True))
    return {
        name: max(float((ours[name] - right[name]).norm() / right[name].norm()) for ours, right in steps)
        for name in found[0]
    }


def after_an_overflow_in_one_table():
    trainer = trainer_for(small(), precision="fp16")
    before, scale = state.gather_weights(trainer.model), trainer.scaler.get_scale()
    if (table := dict(trainer.model.named_parameters()).get("embeddings.tables.1.weight")) is not None:
        table.register_hook(lambda gradient: gradient * torch.inf)
    with hk.precision_stand_in("fp16"):
        take_steps(trainer, 1)
    after = state.gather_weights(trainer.model)
    return all(torch.equal(before[name], after[name]) for name in before), trainer.scaler.get_scale() / scale


def everything():
    found = {case: gradient_errors(*CASES[case]) for case in CASES}
    for held_out in (37, 3):  # with 3, one of four ranks has nothing to evaluate
        trainer = trainer_for(small(held_out=held_out))
        take_steps(trainer, 3)
        found[held_out] = evaluate(trainer, 4)["auc"], state.gather_weights(trainer.model)
    return found | {"overflow": after_an_overflow_in_one_table()}


@functools.cache
def measured(ranks, device="cpu"):
    return hk.launch(everything, ranks=ranks, device=device, threads=1, quiet=True).results


def assert_same_gradients(results, case):
    cardinalities, _, options = CASES[case]
    tables = [name for found in results for name in found[case] if "tables" in name]
    assert sorted(tables) == sorted(f"embeddings.tables.{t}.weight" for t in range(len(cardinalities)))
    worst = max(error for found in results for error in found[case].values())
    assert worst < ROUNDING[options.get("precision", "fp32")]
    assert worst > 1e-5 or "precision" not in options, "16 bits were not used"


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("ranks", COUNTS)
def test_each_table_is_on_one_rank_and_gradients_equal_one_process(ranks, case):
    assert_same_gradients(measured(ranks), case)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_gradients_on_gpus_equal_one_cpu_process(case):
    assert_same_gradients(measured(min(hk.site().ranks, 4), "cuda"), case)


@pytest.mark.parametrize("held_out", [37, 3])
@pytest.mark.parametrize("ranks", COUNTS)
def test_auc_over_ranks_is_scikit_learns_over_all_samples(ranks, held_out):
    workload = small(held_out=held_out)
    model, (dense, categories, labels) = workload.model(), workload.held_out.tensors
    for found in measured(ranks):
        auc, weights = found[held_out]
        model.load_state_dict(weights)
        assert auc == pytest.approx(roc_auc_score(labels, model(dense, categories).detach()), abs=1e-12)


@pytest.mark.parametrize("ranks", COUNTS)
def test_when_one_table_overflows_all_ranks_skip_the_step(ranks):
    assert [found["overflow"] for found in measured(ranks)] == [(True, 0.5)] * ranks


def go_on(folder, steps):
    folder.mkdir(exist_ok=True)
    trainer = trainer_for(small(), optimizer="lazy_adamw")
    checkpoints = RunCheckpoints(trainer, folder, Saving(folder, every=1), 0)
    newest = newest_checkpoint(folder)
    curve = checkpoints.resume(newest)[0] if newest else LossCurve(trainer)
    while trainer.steps_done < steps:
        curve.add(take_steps(trainer, 1), 1)
        checkpoints.save(curve)
    return state.gather_weights(trainer.model)


@pytest.mark.slow
def test_a_run_resumes_on_other_ranks_and_its_weights_fit_the_plain_model(tmp_path):
    options = {"device": "cpu", "quiet": True}
    hk.launch(go_on, tmp_path / "broken", 2, ranks=2, **options)
    resumed, unbroken = hk.launch(
        lambda: (go_on(tmp_path / "broken", 4), go_on(tmp_path / "unbroken", 4)), ranks=1, **options
    ).results[0]
    torch.testing.assert_close(resumed, unbroken)

    workload = small()
    model, (dense, categories, _) = workload.model(), workload.held_out.tensors
    model.load_state_dict(torch.load(hk.export(tmp_path / "broken", tmp_path / "weights.pt")))
    predicted = hk.predict(workload, tmp_path / "broken", recipe=hk.Recipe("tables"), ranks=2, **options)
    torch.testing.assert_close(predicted.values, model(dense, categories).detach())


@given(st.lists(st.integers(1, 10**6), min_size=1, max_size=30), st.integers(1, 8))
def test_ranks_get_equally_many_tables_and_no_more_memory_than_need_be(sizes, ranks):
    held = assign(sizes, ranks)
    assert sorted(table for tables in held for table in tables) == list(range(len(sizes)))
    assert max(map(len, held)) - min(map(len, held)) <= 1
    assert max(sum(sizes[t] for t in tables) for tables in held) <= sum(sizes) / ranks + max(sizes)


def test_large_tables_are_kept_apart():
    assert assign([100, 1, 90, 2], 2) == [[0, 1], [2, 3]]


def test_a_model_without_tables_is_refused():
    with pytest.raises(UsageError, match="has none"):
        place_tables(nn.Linear(2, 2), torch.device("cpu"))


def test_lazy_adamw_is_adamw_on_the_rows_read_and_leaves_the_others():
    start, read = torch.randn(6, 3, generator=torch.Generator().manual_seed(0)), torch.tensor([4, 1, 4])
    ends = []
    for kind, sparse in ((LazyAdamW, True), (LazyAdamW, False), (torch.optim.AdamW, False)):
        table = nn.Embedding.from_pretrained(start.clone(), freeze=False, sparse=sparse)
        optimizer = kind(table.parameters(), lr=0.1)
        for _ in range(3):
            table(read).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        ends.append(table.weight.detach())
    lazy, given_dense, usual = ends
    torch.testing.assert_close(given_dense, usual)
    torch.testing.assert_close(lazy[read], usual[read])
    assert torch.equal(lazy[[0, 2, 3, 5]], start[[0, 2, 3, 5]])


def traffic_and_memory(rows):
    workload, found = replace(small((rows, rows), batch_size=8), held_out=None), {}
    for strategy in ("ddp", "tables"):
        trainer = trainer_for(workload, strategy, optimizer="adamw" if strategy == "ddp" else "lazy_adamw")
        meter = hk.Meter(trainer.parallel, trainer.optimizer, steps=3)
        for _ in range(3):
            with meter.step(samples=4):
                take_steps(trainer, 1)
        summary = meter.summary
        found[strategy] = sum(c["bytes"] for c in summary.collectives.values()), summary.peak_bytes
    return found


def test_traffic_does_not_grow_with_the_tables_and_a_rank_holds_only_its_own():
    run = hk.launch(lambda: [traffic_and_memory(n) for n in (10, 50_000)], ranks=2, device="cpu", quiet=True)
    few, many = run.results[0]
    one_table = 50_000 * 4 * 4
    assert many["tables"][0] == few["tables"][0] < 5000
    assert many["ddp"][0] > 2 * one_table
    assert many["tables"][1] == pytest.approx(3 * one_table, rel=0.02)  # and AdamW's two moments
    assert many["ddp"][1] > 2 * 4 * one_table  # those and the gradient, for both tables


def test_adamw_is_torchs_own_under_tables_too():
    def loss(strategy, ranks, optimizer="adamw"):
        recipe = hk.Recipe(strategy, optimizer=optimizer)
        return hk.train(small(), recipe, ranks=ranks, steps=8, device="cpu", quiet=True).summary.loss

    assert loss("tables", 2) == pytest.approx(plain := loss("single", 1), rel=1e-4)
    assert loss("tables", 2, "lazy_adamw") != pytest.approx(plain, rel=1e-3)

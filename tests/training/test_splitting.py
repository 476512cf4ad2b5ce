"""Tensor, sequence and pipeline parallelism compute what one process does."""

import functools
import re
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hpcai_kit as hk
from hpcai_kit.training.batches import global_batches, load, micro_batches
from hpcai_kit.training.checkpoints.state import whole
from hpcai_kit.training.trainer import Trainer
from hpcai_kit.workloads.gpt import GPT, loss, score

R, CLIP = functools.partial(hk.Recipe, optimizer="sgd"), 1e-3
SP, GPIPE = {"sequence_parallel": True}, {"pipeline_schedule": "gpipe"}
FULL, SELECTIVE = ({"activation_checkpointing": mode} for mode in ("full", "selective"))
LAYOUTS = {  # on four ranks, with a batch of 13 that nothing divides
    "TP": R(tp=4),
    "TP with SP": R(tp=4, **SP),
    "GPipe": R(pp=4, microbatches=3 if torch.__version__ >= "2.13" else 4, **GPIPE),  # 2.8 wants one a stage
    "1F1B": R(pp=4, microbatches=5, clip=CLIP),
    "TP x DP": R("ddp", tp=2),
    "TP x FSDP": R("fsdp", tp=2),
    "PP x DP": R("ddp", pp=2),
    "TP x PP": R(tp=2, pp=2, microbatches=2),
}
WITH_OTHER_FEATURES = {
    "SP x DP, all at once": R("ddp", tp=2, clip=CLIP, accumulation=2, **SP, **FULL),
    "SP x FSDP, all at once": R("fsdp", tp=2, clip=CLIP, accumulation=2, **SP, **SELECTIVE),
    "SP x PP, all at once": R(tp=2, pp=2, microbatches=2, clip=CLIP, accumulation=2, **SP, **GPIPE, **FULL),
    "PP x FSDP, all at once": R("fsdp", pp=2, microbatches=2, clip=CLIP, accumulation=2, **FULL),
    "PP x ZeRO-1": R("zero1", pp=2, microbatches=2),
    "TP x HSDP": R("hsdp", tp=2, shard_ranks=1, clip=CLIP),
    "SP x FSDP, bf16": R("fsdp", "bf16", tp=2, **SP),
    "PP x FSDP, bf16": R("fsdp", "bf16", pp=2, microbatches=2),
    "TP x PP, fp16": R(precision="fp16", tp=2, pp=2, microbatches=2, clip=CLIP),
}
ROUNDING = {"fp32": 1e-5, "bf16": 2e-2, "fp16": 3e-3}


def small_gpt(width=128, depth=4):
    """A head for each 32 of the width, and passages of eight bytes."""
    text = torch.randint(256, (47, 9), generator=torch.Generator().manual_seed(0))
    samples = [(row[:-1], row[1:]) for row in text]
    model = functools.partial(GPT, width, depth, 8)
    return hk.Workload(model, samples[:40], loss, batch_size=13, lr=0.02, held_out=samples[40:], score=score)


def two_batches(workload):
    batches = global_batches(len(workload.data), workload.batch_size, 0)
    return next(batches), next(batches)


def in_one_process(workload, clip):
    torch.manual_seed(0)
    model, found = workload.model(), []
    optimizer = torch.optim.SGD(model.parameters(), workload.lr)
    for indices in two_batches(workload):
        optimizer.zero_grad()
        workload.loss(model, workload.fetch(workload.data, indices)).backward()
        if clip:
            assert nn.utils.clip_grad_norm_(model.parameters(), clip) > 2 * clip
        found.append({name: p.grad.clone() for name, p in model.named_parameters()})
        optimizer.step()
    return found


def errors_of(workload, recipe):
    """The relative error of each gradient that this rank holds, at the worse of two steps."""
    recipe = recipe.on(dist.get_world_size(), 1, workload.batch_size)
    trainer, found = Trainer(workload, recipe, hk.device()), []
    trainer.optimizer.register_step_pre_hook(
        lambda *_: found.append({name: whole(p.grad) for name, p in trainer.model.named_parameters()})
    )
    with hk.precision_stand_in(recipe.precision):
        for indices in two_batches(workload):
            share = micro_batches(indices, trainer.dp_rank, trainer.dp_size, recipe.accumulation)
            trainer.step(load(workload, share, hk.device(), 0, 0), [len(piece) for piece in share])
    steps = list(zip(found, in_one_process(workload, recipe.clip), strict=True))
    return {
        name: torch.stack([(a[name] - b[name]).norm() / b[name].norm() for a, b in steps]).max().item()
        for name in found[0]
    }


def just_large_enough(recipe):
    return small_gpt(32 * max(2, recipe.tp), max(2, recipe.pp))


def all_errors(cases):
    return {case: errors_of(just_large_enough(recipe), recipe) for case, recipe in cases.items()}


def assert_same_gradients(results, cases):
    for case, recipe in cases.items():
        names = {name for name, _ in just_large_enough(recipe).model().named_parameters()}
        errors = [pair for rank in results for pair in rank[case].items()]
        assert {name for name, _ in errors} == names, case
        assert all(error < ROUNDING[recipe.precision] for _, error in errors), (case, errors)
        assert recipe.precision == "fp32" or max(e for _, e in errors) > 1e-5, "16 bits were not used"


@pytest.mark.parametrize(
    ("cases", "device"),
    [
        pytest.param(LAYOUTS, "cpu", id="layouts"),
        pytest.param(WITH_OTHER_FEATURES, "cpu", marks=pytest.mark.slow, id="with other features"),
        pytest.param(LAYOUTS | WITH_OTHER_FEATURES, "cuda", marks=pytest.mark.gpu, id="on GPUs"),
    ],
)
def test_gradients_equal_one_process(cases, device):
    if device == "cuda" and hk.site().ranks < 4:
        pytest.skip("needs four GPUs")
    run = hk.launch(all_errors, cases, ranks=4, device=device, threads=1, quiet=True)
    assert_same_gradients(run.results, cases)


def overflowing_on_one_rank(workload):
    trainer = Trainer(workload, R(precision="fp16", pp=2).on(2, 1, workload.batch_size), hk.device())
    before, scale = [p.detach().clone() for p in trainer.model.parameters()], trainer.scaler.get_scale()
    if dist.get_rank() == 0:
        trainer.model.position.register_hook(lambda gradient: gradient * torch.inf)
    with hk.precision_stand_in("fp16"):
        trainer.step(iter([workload.batch()]), [workload.batch_size])
    return all(map(torch.equal, before, trainer.model.parameters())), trainer.scaler.get_scale() / scale


def test_when_one_stage_overflows_all_skip_the_step():
    results = hk.launch(overflowing_on_one_rank, small_gpt(32, 2), ranks=2, device="cpu", quiet=True).results
    assert results == [(True, 0.5)] * 2


def train(workload, recipe, ranks, **options):
    return hk.train(workload, recipe, ranks=ranks, device="cpu", quiet=True, **options).summary


@pytest.mark.slow
def test_a_run_goes_on_under_any_layout_and_evaluates_saves_and_predicts(tmp_path):
    gpt = replace(small_gpt(64, 2), lr=1e-3, steps=5)
    plain = train(gpt, hk.Recipe(), 1, save=tmp_path / "plain.pt")
    layouts = [
        (hk.Recipe(), 1),
        (hk.Recipe("zero1", pp=2, microbatches=2), 4),
        (hk.Recipe("fsdp", tp=2, **SP), 4),
        (hk.Recipe(tp=2, pp=2, microbatches=2), 4),
        (hk.Recipe("fsdp", pp=2, microbatches=2), 4),
    ]
    for done, (recipe, ranks) in enumerate(layouts, 1):
        file = tmp_path / f"{done}.pt"
        split = train(gpt, recipe, ranks, steps=done, checkpoints=tmp_path / "saved", save=file)
        assert split.loss == pytest.approx(plain.loss[:done], rel=1e-5)
        assert (split.parameters, split.global_batch) == (plain.parameters, 13)
        model = gpt.model()
        model.load_state_dict(torch.load(file))
        assert split.metrics == pytest.approx(gpt.evaluate(model), rel=1e-5)
        assert torch.equal(torch.load(file)["head.weight"], torch.load(file)["embed.weight"])
    torch.testing.assert_close(torch.load(file), torch.load(tmp_path / "plain.pt"), rtol=0, atol=1e-4)

    expected = model(gpt.fetch(gpt.held_out, range(7))[0]).detach()
    for recipe in (hk.Recipe(tp=2), hk.Recipe(tp=2, pp=2, **SP)):
        found = hk.predict(gpt, file, recipe=recipe, ranks=4, device="cpu", quiet=True).values
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    loaded = train(gpt, R(tp=2, pp=2), 4, steps=1, lr=1e-12, load=file)
    assert loaded.metrics == pytest.approx(split.metrics, rel=1e-5)


@pytest.mark.slow
def test_the_meter_counts_what_each_sends_and_holds():
    gpt = replace(small_gpt(64, 2), batch_size=8, steps=3, held_out=None)
    between = 8 * 8 * 64 * 4  # the bytes of a block's input
    tp, sp = train(gpt, R(tp=2), 2), train(gpt, R(tp=2, **SP), 2)
    assert tp.collectives == {"all_reduce": {"calls": 8, "bytes": 8 * between}}
    assert sp.collectives["reduce_scatter"] == {"calls": 8, "bytes": 8 * between}
    assert sp.collectives["all_gather"]["calls"] == 10  # and one at each end of the stack
    assert sp.largest["activations"] < tp.largest["activations"]
    assert tp.samples_per_s == pytest.approx(8 / tp.step_s) and tp.batch_per_rank == 8 and not tp.pipeline

    predicted = hk.dry_run(gpt, R(tp=2, **SP), ranks=2)
    assert predicted.collectives == sp.collectives
    assert predicted.peak_bytes == pytest.approx(sp.peak_bytes, rel=0.03)

    gpipe, alternating = (train(gpt, R(pp=2, microbatches=4, **order), 2) for order in (GPIPE, {}))
    for run in (gpipe, alternating):
        assert run.collectives["send"] == run.collectives["recv"] == {"calls": 4, "bytes": between}
        assert run.pipeline | {"bubble": 0} == {
            "stages": 2,
            "microbatches": 4,
            "bubble": 0,
            "ideal_bubble": 0.2,
        }
        assert 0 < run.pipeline["bubble"] < 1 and max(run.peak_bytes_by_rank) == run.peak_bytes
    assert alternating.largest["activations"] < gpipe.largest["activations"]
    assert "(p−1)/(m+p−1) is 20%" in hk.plot_timeline(gpipe).get_suptitle()


def test_a_stage_runs_out_of_memory_by_name():
    gpt = replace(small_gpt(32, 2), batch_size=512, steps=1)
    with pytest.raises(hk.RunFailed) as failure:
        train(gpt, R(pp=2, memory_budget="3MiB", **GPIPE), 2)
    assert failure.value.cause == "out_of_memory" and "forward" in str(failure.value)


@pytest.mark.parametrize(
    ("recipe", "ranks", "words"),
    [
        ({"tp": 4}, 4, "6 attention heads: tp can be 1, 2, 3 or 6"),
        ({"pp": 3}, 3, "4 layers: pp can be 1, 2 or 4"),
        ({"tp": 3, **SP}, 3, "8 tokens: tp can be 1 or 2"),
        ({"tp": 2}, 3, "does not divide 3 ranks. On 3 ranks, (tp, pp) can be (1, 1) or (3, 1)"),
        ({"pp": 2, "microbatches": 7}, 4, "at least 14 samples"),
        ({"pp": 4, "microbatches": 2}, 4, "microbatches=4 or more"),
        ({"tp": 2, "strategy": "single"}, 4, "one copy of the model"),
        ({"tp": 2, "strategy": "zero1"}, 4, '"zero1"'),
        ({"pp": 2, "strategy": "dp"}, 2, '"dp"'),
        ({"tp": 0}, 2, "tp must be a whole number"),
        ({"pp": 2, "schedule": "gpipe"}, 2, "as pipeline_schedule"),
        (SP, 2, "tp=2 or more"),
        (GPIPE, 2, "pp=2 or more"),
    ],
)
def test_what_cannot_work_is_refused_before_a_run_starts(recipe, ranks, words, tmp_path, monkeypatch):
    monkeypatch.setenv("HPCAI_RUNS", str(tmp_path))
    with pytest.raises(hk.UsageError, match=re.escape(words)):
        train(small_gpt(192), hk.Recipe(**recipe), ranks)
    assert not hk.runs()


def test_other_models_and_some_dry_runs_are_refused():
    with pytest.raises(hk.UsageError, match='split the model of "gpt"'):
        train(replace(small_gpt(), model=lambda: nn.Linear(2, 2)), R(tp=2), 2)
    with pytest.raises(hk.UsageError, match="Leave pp out"):
        hk.dry_run(small_gpt(), R(pp=2), ranks=2)
    with pytest.raises(hk.UsageError, match='Try "bf16"'):
        hk.dry_run(small_gpt(), R(precision="fp16", tp=2), ranks=2)

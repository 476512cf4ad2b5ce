"""A workload's own optimizer, scheduler, stream and validation, each against a plain loop."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import IterableDataset, default_collate

import hpcai_kit as hk
from hpcai_kit.training.batches import global_batches

R = hk.Recipe
ROWS = torch.randn(41, 8, generator=torch.Generator().manual_seed(0))


def net():
    return nn.Sequential(nn.Linear(8, 7), nn.Tanh(), nn.Linear(7, 7), nn.LayerNorm(7), nn.Linear(7, 1))


def loss(model, x):
    return F.mse_loss(model(x), x[:, :1])


BASE = hk.Workload(net, ROWS, loss, batch_size=6, steps=8, lr=0.01, held_out=ROWS[:9] * 2)


def train(workload, recipe=None, **options):
    return hk.train(workload, recipe, **{"ranks": 2, "device": "cpu", "quiet": True, **options}).summary


def plain(workload, samples=None, eval_every=None):
    """The training losses, and the held-out ones."""
    torch.manual_seed(0)
    model, losses, held_out = workload.model(), [], []
    optimizer = (workload.optimizer or (lambda m: torch.optim.AdamW(m.parameters(), workload.lr)))(model)
    scheduler = workload.scheduler and workload.scheduler(optimizer, workload.steps)
    on_plateau = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
    samples = samples or (
        ROWS[i] for batch in global_batches(len(ROWS), workload.batch_size, 0) for i in batch
    )
    for step in range(1, workload.steps + 1):
        value = loss(model, default_collate(list(itertools.islice(samples, workload.batch_size))))
        value.backward()
        optimizer.step()
        model.zero_grad()
        losses.append(value.item())
        if scheduler and not on_plateau:
            scheduler.step()
        if eval_every and step % eval_every == 0:
            held_out.append(loss(model, BASE.held_out).item())
            if on_plateau:
                scheduler.step(held_out[-1])
    return pytest.approx(losses, rel=2e-4), pytest.approx(held_out, rel=2e-4)


def groups(model):
    matrices, vectors = (
        [p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False)
    )
    return [{"params": matrices, "weight_decay": 0.5}, {"params": vectors, "lr": 0.03}]


class Counting(torch.optim.Optimizer):
    """Keeps plain numbers in its state and in its groups, and a sum over the sharded rows."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "calls": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["calls"] += 1
            for p in group["params"]:
                self.state[p]["n"] = self.state[p].get("n", 0) + 1
                columns = self.state[p].get("columns", 1)
                if len(p) > 1:
                    columns = self.state[p]["columns"] = columns + p.grad.square().sum(0, keepdim=True)
                p -= group["lr"] * p.grad / columns * group["calls"] / self.state[p]["n"] ** 2


CHOICES = {
    "groups, cosine": (lambda m: torch.optim.AdamW(groups(m), 0.01), lr_scheduler.CosineAnnealingLR),
    "momentum, one cycle": (
        lambda m: torch.optim.SGD(groups(m), 0.01, momentum=0.9),
        lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.05, steps),
    ),
    "factored state": (lambda m: torch.optim.Adafactor(m.parameters(), 0.05), None),
    "state from the start, some parameters": (lambda m: torch.optim.Adagrad(m[2:].parameters(), 0.05), None),
    "on a plateau": (None, lambda o, _: lr_scheduler.ReduceLROnPlateau(o, "max", patience=0, threshold=0.5)),
    "a class of its own": (lambda m: Counting(m.parameters()), None),
}


@pytest.mark.parametrize("choice", CHOICES)
def test_an_optimizer_and_a_scheduler_under_each_strategy_and_across_resumes(choice, tmp_path):
    optimizer, scheduler = CHOICES[choice]
    workload = replace(BASE, optimizer=optimizer, scheduler=scheduler)
    last = R("ddp") if choice == "a class of its own" else R("zero1", accumulation=2)
    first = R("zero1") if choice == "factored state" else R("fsdp")
    for number, (recipe, ranks) in enumerate([(first, 2), (last, 2), (first, 3), (R(), 1)], 1):

        def interrupt(step, _, stop=2 * number + 1):
            assert step < stop

        options = {"ranks": ranks, "checkpoints": tmp_path, "checkpoint_every": 2, "eval_every": 2}
        try:
            summary = train(workload, recipe, on_step=interrupt, **options)
        except hk.RunFailed as failure:
            assert "AssertionError" in str(failure) and f"step {2 * number} is saved" in str(failure)
    assert (summary.loss, [found["held_out_loss"] for found in summary.validation]) == plain(
        workload, None, 2
    )
    assert [found["step"] for found in summary.validation] == [2, 4, 6, 8]
    assert not any("changed" in note for note in summary.notes)


@pytest.mark.parametrize("strategy, name", [("zero1", "adamw"), ("fsdp", "sgd")])
def test_weight_decay(strategy, name):
    kind = torch.optim.AdamW if name == "adamw" else torch.optim.SGD
    expected, _ = plain(replace(BASE, optimizer=lambda m: kind(m.parameters(), 0.01, weight_decay=3)))
    assert train(BASE, R(strategy, optimizer=name, weight_decay=3)).loss == expected


def test_a_step_that_overflows_does_not_decay_the_weights(tmp_path):
    overflowing = replace(BASE, loss=lambda model, x: loss(model, x) * 1e9, steps=1)
    train(overflowing, R("fsdp", "fp16", optimizer="sgd", weight_decay=3), save=tmp_path / "w.pt")
    torch.manual_seed(0)
    torch.testing.assert_close(torch.load(tmp_path / "w.pt"), dict(net().state_dict()))


def test_the_recipes_schedule_scales_each_group():
    def warm_up(optimizer, _):
        return lr_scheduler.LambdaLR(optimizer, lambda done: min(1, (done + 1) / 4))

    workload = replace(BASE, optimizer=CHOICES["groups, cosine"][0])
    assert train(workload, R(warmup=4)).loss == plain(replace(workload, scheduler=warm_up))[0]


class Shuffled(IterableDataset):
    """The same on every rank. It draws random numbers, and counts its epochs."""

    epochs = 0

    def __iter__(self):
        self.epochs += 1
        return (row * self.epochs for row in random.sample(list(ROWS[:20]), 20))


class Files(IterableDataset):
    """Each rank reads its own files, and they are of very different lengths."""

    FILES = ROWS[:3], ROWS[3:20]

    def __iter__(self):
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        return itertools.chain.from_iterable(self.FILES[rank::ranks])


def test_a_stream_is_read_as_by_one_process_and_resumes_on_other_ranks(tmp_path):
    workload = replace(BASE, data=Shuffled(), held_out=Files())
    train(workload, R("fsdp", accumulation=2), steps=5, checkpoints=tmp_path)
    summary = train(workload, ranks=3, checkpoints=tmp_path)
    random.seed(0)
    assert summary.loss == plain(workload, itertools.chain.from_iterable(itertools.repeat(Shuffled())))[0]
    whole = train(replace(workload, held_out=ROWS[:20]), ranks=1)
    assert summary.metrics == pytest.approx(whole.metrics, rel=2e-4)


def test_streams_of_uneven_length_give_each_sample_once_an_epoch(tmp_path):
    workload = replace(BASE, data=Files())
    train(workload, R("fsdp"), steps=3, checkpoints=tmp_path)
    with pytest.raises(hk.UsageError, match="in another order"):
        train(workload, ranks=1, checkpoints=tmp_path)
    interleaved = [row for rows in itertools.zip_longest(*Files.FILES) for row in rows if row is not None]
    expected, _ = plain(workload, itertools.cycle(interleaved))
    assert train(workload, R(accumulation=2), checkpoints=tmp_path).loss == expected
    assert train(workload, ranks=3).loss == expected  # one rank has no file
    assert hk.dry_run(workload, ranks=2).peak_bytes > 0


def test_validation_changes_nothing_and_is_reported_and_drawn(tmp_path):
    def noisy(model, x):
        return loss(model, x + torch.randn_like(x))

    def log(step, values):
        with open(tmp_path / "log", "a") as file:
            print((step, values), file=file)

    workload = replace(BASE, loss=noisy, check_split=False)
    summary = train(workload, R("fsdp"), eval_every=3, on_step=log)
    assert summary.loss == train(workload, R("fsdp")).loss
    assert [found["step"] for found in summary.validation] == [3, 6, 8]
    assert summary.validation[-1] == {**summary.metrics, "step": 8}
    logged = dict(map(eval, (tmp_path / "log").read_text().splitlines()))
    assert [logged[step]["loss"] for step in range(1, 9)] == pytest.approx(summary.loss)
    assert (logged[6]["held_out_loss"], logged[6]["lr"]) == (summary.validation[1]["held_out_loss"], 0.01)
    assert list(hk.plot_savings(summary).axes[2].lines[-1].get_xdata()) == [3, 6, 8]


@pytest.mark.parametrize(
    "recipe",
    [R("fsdp", accumulation=2), R("dp"), R("zero1", "fp16"), R(pp=2), R(tp=2)],
    ids=lambda r: r.label,
)
def test_the_gradients_of_a_recipe(recipe):
    assert hk.compare_gradients(recipe, hk.workload("gpt") if recipe.model_ranks > 1 else BASE, batch_size=6)


def test_a_recipe_that_changes_the_gradients_is_noticed():
    workload = replace(BASE, model=lambda: nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)))
    assert hk.compare_gradients(R(), workload).cause == "batch_norm"


OWN = replace(BASE, optimizer=lambda model: Counting(model.parameters()))


@pytest.mark.parametrize(
    "attempt, words",
    [
        (lambda: replace(BASE, optimizer=torch.optim.SGD), "function of the model"),
        (lambda: train(OWN, lr=0.1), "no effect"),
        (lambda: train(OWN, R(weight_decay=0.1)), "its own optimizer"),
        (lambda: train(OWN, R("zero1")), "Counting may need them all"),
        (lambda: train(replace(BASE, optimizer=lambda m: torch.optim.LBFGS(m.parameters()))), "closure"),
        (lambda: train(replace(BASE, optimizer=lambda m: Counting(net().parameters()))), "that it is given"),
        (lambda: train(replace(BASE, scheduler=lr_scheduler.StepLR), R(warmup=2)), "its own scheduler"),
        (lambda: train(replace(BASE, optimizer=CHOICES["factored state"][0]), R("fsdp")), "Adafactor cannot"),
        (lambda: train(replace(BASE, held_out=None), eval_every=2), "no held_out"),
        (lambda: train(BASE, on_step=lambda values: None), "on_step= takes"),
        (lambda: train(replace(BASE, data=Files()), R(workers=2)), "no workers"),
    ],
)
def test_what_is_refused(attempt, words):
    with pytest.raises(hk.UsageError, match=words):
        attempt()

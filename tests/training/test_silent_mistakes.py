"""Ways in which distributed training goes wrong without an error. test_same_answer.py has the gradients'."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import hpcai_kit as hk
from hpcai_kit.training.checkpoints import state
from hpcai_kit.training.evaluation import evaluate
from hpcai_kit.training.trainer import Trainer

CPU = torch.device("cpu")


def small(**changes):
    x = torch.randn(10, 6, generator=torch.Generator().manual_seed(0))
    workload = hk.Workload(
        lambda: nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 2)),
        TensorDataset(x, x[:, :2].sin()),
        lambda model, batch: F.mse_loss(model(batch[0]), batch[1]),
        batch_size=6,
        lr=0.05,
    )
    return replace(workload, **changes)


def on_ranks(function, *args, ranks=2):
    return hk.launch(function, *args, ranks=ranks, device="cpu", quiet=True).results


def own_batch(workload, size=3):
    return iter([workload.batch(size, start=size * dist.get_rank())])


def gradients(trainer):
    return torch.cat([state.whole(p.grad).flatten() for p in trainer.model.parameters()])


def test_adamw_hides_a_wrong_gradient_scale_and_sgd_does_not():
    def losses(optimizer, factor):
        workload = small(batch_size=6 // factor)  # the step is told of too few samples, so it scales up
        trainer = Trainer(workload, hk.Recipe("single", optimizer=optimizer), CPU)
        return [trainer.step(own_batch(workload, 6), [6]).item() for _ in range(3)]

    [found] = on_ranks(lambda: [[losses(name, f) for f in (1, 2)] for name in ("adamw", "sgd")], ranks=1)
    assert found[0][0] == pytest.approx(found[0][1], rel=1e-5)
    assert found[1][0] != pytest.approx(found[1][1], rel=1e-2)


def test_evaluation_counts_each_sample_once():
    def seen(model, batch):
        model(batch[0])
        return {"number": batch[1]}

    def evaluated():
        found = {}
        for strategy in ("ddp", "fsdp"):
            for count in (1, 7):  # fewer samples than ranks; and ranks with unequal numbers of batches
                workload = small(
                    held_out=TensorDataset(torch.zeros(count, 6), torch.arange(count)),
                    score=seen,
                    report=lambda scores: {str(i): n for i, n in enumerate(scores["number"].bincount())},
                )
                found[strategy, count] = evaluate(Trainer(workload, hk.Recipe(strategy), CPU), size=2)
        return found

    for found in on_ranks(evaluated, ranks=3):
        assert found == {key: {str(i): 1 for i in range(key[1])} for key in found}


def test_accumulation_under_ddp_all_reduces_once():
    summary = hk.train(small(), hk.Recipe("ddp", accumulation=3), ranks=2, steps=3, quiet=True).summary
    flags = len(list(small().model().parameters()))  # DDP also asks which parameters were used
    assert summary.collectives == {"all_reduce": {"calls": 2, "bytes": 4 * (summary.parameters + flags)}}


def test_an_overflow_in_one_shard_skips_the_step_on_every_rank():
    def overflow(strategy):
        trainer = Trainer(small(), hk.Recipe(strategy, "fp16"), CPU)
        trainer.scaler = torch.amp.GradScaler("cpu", init_scale=64)
        before = state.gather_weights(trainer.model)
        trainer.compute_gradients(own_batch(trainer.workload), [3])
        gradient = trainer.model[0].weight.grad
        if strategy != "fsdp":
            gradient[-1] = torch.inf
        elif dist.get_rank() == 1:
            gradient.to_local()[-1] = torch.inf
        trainer.scaler.step(trainer.optimizer)
        trainer.scaler.update()
        torch.testing.assert_close(state.gather_weights(trainer.model), before, atol=0, rtol=0)
        return trainer.scaler.get_scale()

    assert on_ranks(lambda: [overflow(s) for s in ("ddp", "zero1", "fsdp")]) == [[32] * 3] * 2


def test_batch_norm_and_dropout_see_their_own_rank_and_the_run_says_so(conv_net):
    def compare():
        trainer = Trainer(conv_net, hk.Recipe("fsdp"), CPU)
        trainer.compute_gradients(own_batch(conv_net, 8), [8])
        errors = []
        for parts in (2, 1):
            torch.manual_seed(0)
            model = conv_net.model()
            for part in range(parts):
                (conv_net.loss(model, conv_net.batch(16 // parts, start=8 * part)) / parts).backward()
            right = torch.cat([p.grad.flatten() for p in model.parameters()])
            errors.append(((gradients(trainer) - right).norm() / right.norm()).item())
        Trainer(conv_net, hk.Recipe("ddp"), CPU)
        return errors, F.dropout(torch.ones(64)).tolist()

    ((in_halves, whole), mask), (_, other_mask) = on_ranks(compare)
    assert in_halves < 1e-5 and whole > 1e-3
    assert mask != other_mask

    dropping = small(model=lambda: nn.Sequential(nn.Linear(6, 2), nn.BatchNorm1d(2), nn.Dropout()))
    notes = " ".join(hk.train(dropping, ranks=2, steps=1, quiet=True).summary.notes)
    assert "Batch norm" in notes and "Dropout" in notes


def test_checkpointing_repeats_dropout_masks_and_counts_a_batch_once(conv_net):
    workload = replace(
        conv_net,
        model=lambda: nn.Sequential(*(nn.Sequential(layer, nn.Dropout(0.2)) for layer in conv_net.model())),
    )

    def after_a_step(mode):
        trainer = Trainer(workload, hk.Recipe("single", activation_checkpointing=mode), CPU)
        trainer.compute_gradients(own_batch(workload, 16), [16])
        return gradients(trainer), trainer.model.state_dict()

    [(plain, full, selective)] = on_ranks(
        lambda: list(map(after_a_step, ("none", "full", "selective"))), ranks=1
    )
    torch.testing.assert_close(full, plain)
    torch.testing.assert_close(selective, plain)


def test_loader_workers_change_nothing():
    alone, helped = (hk.train(small(), hk.Recipe(workers=n), ranks=2, steps=5, quiet=True) for n in (0, 2))
    assert helped.summary.loss == alone.summary.loss


@pytest.mark.slow
def test_a_compiled_run_really_compiles():
    class Witness(nn.Linear):
        def forward(self, x):  # compiled code adds 100
            return super().forward(x) + 100 * torch.compiler.is_compiling()

    workload = small(model=lambda: nn.Sequential(Witness(6, 2)), lr=1e-6)
    recipe = hk.Recipe("fsdp", compile=True, activation_checkpointing=True)
    losses = hk.train(workload, recipe, ranks=2, steps=4, quiet=True).summary.loss
    assert [loss > 5000 for loss in losses] == [True, False, True, True]  # the second is watched for memory

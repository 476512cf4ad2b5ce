import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import TensorDataset

import hpcai_kit as hk


def loss(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def workload(middle=nn.Tanh):
    numbers = torch.Generator().manual_seed(0)
    data = TensorDataset(torch.randn(8, 4, generator=numbers), torch.randn(8, 2, generator=numbers))
    return hk.Workload(
        lambda: nn.Sequential(nn.Linear(4, 6), middle(), nn.Linear(6, 2)), data, loss, batch_size=8
    )


def mine(batch):
    return [tensor[dist.get_rank() :: dist.get_world_size()] for tensor in batch]


def ddp(model, batch):
    model = DDP(model)
    loss(model, mine(batch)).backward()


def fsdp(model, batch):
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    loss(fully_shard(model, mesh=mesh), mine(batch)).backward()


def own_model(_, batch):
    model = DDP(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)))
    loss(model, mine(batch)).backward()
    return model


def by_hand(combine, share=mine):
    def backward(model, batch):
        loss(model, share(batch)).backward()
        for index, p in enumerate(model.parameters()):
            combine(p.grad, index)

    return backward


def average(gradient, _=None):
    dist.all_reduce(gradient)
    gradient /= dist.get_world_size()


def accumulate(model, batch):
    model = DDP(model)
    for part in zip(*(tensor.chunk(2) for tensor in mine(batch)), strict=True):
        loss(model, part).backward()


def unrecognised_samples(model, batch):
    """Never calls the model itself, so its samples are not seen, and the usual splits are tried."""
    x, y = mine(batch)
    F.mse_loss(model.forward(x), y).backward()


@pytest.mark.parametrize("backward", [ddp, fsdp, own_model, by_hand(average)])
def test_right_gradients_match(backward):
    comparison = hk.compare_gradients(backward, workload(), same_weights=backward is not ddp)
    assert comparison and comparison.error < 1e-5, comparison


MISTAKES = [
    ("summed", "2.0× too large: summed, not averaged", by_hand(lambda g, _: dist.all_reduce(g)), {}),
    ("summed", "over the micro-batches.", accumulate, {"ranks": 1}),
    ("scale", "2.0× too small", by_hand(lambda g, _: average(g.div_(2))), {}),
    ("same_samples", "Every rank saw the same samples", by_hand(average, share=lambda batch: batch), {}),
    (
        "wrong_samples",
        "no rank saw 2",
        by_hand(average, share=lambda batch: mine([t[:6] for t in batch])),
        {},
    ),
    ("not_synchronised", "never synchronised", by_hand(lambda g, _: None), {}),
    ("not_synchronised", "keep it", lambda model, batch: loss(DDP(model), mine(batch)).backward(), {}),
    ("not_synchronised", "never synchronised", unrecognised_samples, {}),
    ("ranks_disagree", "(2.bias)", by_hand(lambda g, index: index < 3 and average(g)), {}),
    ("one_rank", "rank 0's own gradient", by_hand(lambda g, _: dist.broadcast(g, 0)), {}),
    ("different_weights", "broadcast", by_hand(average), {"same_weights": False}),
    ("uneven_batches", "those of 2 and 3", ddp, {"ranks": 3}),
    ("some_parameters", "0.weight is 2 times", by_hand(lambda g, i: average(g.mul_(1 + (i == 0)))), {}),
    ("no_gradients", "backward()", lambda model, batch: None, {}),
    ("not_finite", "NaN", by_hand(lambda g, _: g.fill_(torch.nan)), {}),
    ("unknown", "differ from one process's", by_hand(lambda g, _: average(g.abs_())), {}),
]


@pytest.mark.parametrize(("cause", "words", "backward", "options"), MISTAKES, ids=[m[0] for m in MISTAKES])
def test_a_mistake_is_named(cause, words, backward, options):
    comparison = hk.compare_gradients(backward, workload(), **options)
    assert not comparison and comparison.cause == cause and words in comparison.message, comparison


def test_batch_norm_is_blamed_only_when_it_explains_the_difference():
    normed = workload(lambda: nn.BatchNorm1d(6))
    assert "batch norm sees only its own rank's batch" in hk.compare_gradients(ddp, normed).message
    assert hk.compare_gradients(by_hand(lambda g, _: None), normed).cause == "not_synchronised"
    assert hk.compare_gradients(lambda model, batch: ddp(model.eval(), batch), normed)


def test_dropout_is_named_and_the_callers_random_numbers_are_left_alone():
    dropping, before = workload(nn.Dropout), torch.get_rng_state()
    assert hk.compare_gradients(ddp, dropping).cause == "randomness"
    assert torch.equal(torch.get_rng_state(), before)


def test_arguments_in_the_wrong_order_are_refused():
    with pytest.raises(hk.UsageError, match="then a workload"):
        hk.compare_gradients(workload(), ddp)

"""Checks for exercises/05_fsdp."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from hpcai_kit.course.checks.stack import Stack, close, gradient_of, noise, plain_gradient, samples
from hpcai_kit.course.judging import on_ranks
from hpcai_kit.course.tasks import Mistake, Task
from hpcai_kit.measure.meter import Meter
from hpcai_kit.measure.summary import Summary

_SHARDED_BYTES = (0, 8, 12, 16)  # by stage, of a parameter's 16
_STAGES = (
    "Nothing is sharded: count the parameter, its gradient and AdamW's two averages, at 4 bytes each.",
    "Stage 1 shards the optimizer state, and nothing else.",
    "Stage 2 shards the gradients as well as the optimizer state.",
    "Stage 3 shards all three.",
)


def judge_bytes(state_bytes: Callable[[int, int, int], Any]) -> str:
    for parameters, ranks in [(1_000_000, 8), (7_000_000_000, 64)]:
        for stage, sharded in enumerate(_SHARDED_BYTES):
            found = state_bytes(parameters, ranks, stage)
            if found is None:
                raise Mistake("It returned `None`. Return the number of bytes.")
            if not math.isclose(found / parameters, 16 - sharded + sharded / ranks, rel_tol=1e-6):
                seen = f"At stage {stage} on {ranks} ranks, you get {found / parameters:g} bytes a parameter."
                raise Mistake(f"{seen} {_STAGES[stage]}")
    return "Right at every stage: on 8 ranks, 16, 9, 5.5 and 2 bytes a parameter."


RANKS, LAYERS = 3, 24
SHAPE = torch.Size([101, 97])  # neither its rows nor its elements divide by the ranks


def _shards(whole: Tensor) -> list[Tensor]:
    return [part.clone() for part in F.pad(whole.flatten(), (0, -whole.numel() % RANKS)).chunk(RANKS)]


def _layer_inputs(rank: int) -> tuple[Tensor, Tensor]:
    return noise(2, SHAPE[1], seed=1 + rank).requires_grad_(), noise(*SHAPE)


def _try_by_hand(layer: Any) -> tuple[Tensor, Any, Any, int]:
    """The output, both gradients, and the peak bytes while many layers wait for their backward pass."""
    x, weight = _layer_inputs(dist.get_rank())
    shard = _shards(weight)[dist.get_rank()].requires_grad_()
    y = layer.apply(x, shard, SHAPE)
    y.square().sum().backward()
    meter = Meter()
    with meter.step(memory=True):
        waiting = [layer.apply(x, shard, SHAPE) for _ in range(LAYERS)]
    del waiting
    return y.detach(), x.grad, shard.grad, meter.summary.peak_bytes or 0


def judge_by_hand(layer: Any) -> str:
    advice = {"exception": f"With a weight of {tuple(SHAPE)} on {RANKS} ranks, your code raised an error."}
    results, own = on_ranks(_try_by_hand, layer, ranks=RANKS, advice=advice), []
    for rank, (y, grad_x, _, _) in enumerate(results):
        x, weight = _layer_inputs(rank)
        expected = F.linear(x, weight.requires_grad_())
        right_x, right_weight = torch.autograd.grad(expected.square().sum(), [x, weight])
        own.append(right_weight)
        if not close(y, expected):
            raise Mistake("The output is not `x @ weight.T`. Join the shards in order; the padding is last.")
        if grad_x is None or not close(grad_x, right_x):
            raise Mistake("The gradient of `x` is wrong. It needs the whole weight, and no averaging.")
    if any(result[2] is None for result in results):
        raise Mistake("The shard got no gradient. It is the second value that `backward` returns.")
    found, mean = torch.cat([result[2] for result in results]), torch.cat(_shards(torch.stack(own).mean(0)))
    alone = torch.cat([_shards(whole)[rank] for rank, whole in enumerate(own)])
    if close(found, RANKS * mean):
        raise Mistake(f"The shard's gradient is {RANKS} times too large: summed over ranks, not averaged.")
    if close(found, alone) or close(found, alone / RANKS):
        raise Mistake("Each shard's gradient comes from its own rank's samples only. Which collective adds?")
    if not close(found, mean):
        raise Mistake("The shard's gradient is wrong. Cut the whole gradient just as the weight was cut.")
    wholes = max(result[3] for result in results) / (4 * SHAPE.numel())
    if wholes > LAYERS / 2:
        raise Mistake(
            f"The numbers are right, but {LAYERS} layers hold {wholes:.0f} whole weights until the backward "
            "pass. Save the shard, and gather again."
        )
    return f"On {RANKS} ranks it has one process's output and gradients, and keeps no whole weight."


MAX_BYTES, MAX_GATHERS = 12, 20  # a parameter; a step


def _try_target(prepare: Callable[..., Any]) -> str | tuple[Summary, Tensor]:
    """What is wrong with the set-up, or else what a step cost and the first gradient."""
    model, (x, y) = Stack(width=128, depth=8), (t.chunk(2)[dist.get_rank()] for t in samples(4))
    optimizer = prepare(model)
    if not isinstance(optimizer, torch.optim.AdamW):
        return f"Return the AdamW optimizer, not a `{type(optimizer).__name__}`."
    if whole := [name for name, p in model.named_parameters() if not isinstance(p, DTensor)]:
        return f"`{whole[0]}` is in no unit, so nothing averages its gradient. Shard the whole model last."
    if {id(p) for group in optimizer.param_groups for p in group["params"]} != set(
        map(id, model.parameters())
    ):
        return (
            "The optimizer does not hold the model's parameters, so the "
            "model never changes. When was it made?"
        )
    F.mse_loss(model(x), y).backward()
    gradient = gradient_of(model)
    optimizer.step()
    optimizer.zero_grad()
    meter = Meter(model, optimizer, memory_step=1)
    with meter.step(samples=len(x)):
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    return meter.summary, gradient


def judge_target(prepare: Callable[..., Any]) -> str:
    result = on_ranks(_try_target, prepare, ranks=2)[0]
    if isinstance(result, str):
        raise Mistake(result)
    step, gradient = result
    if not close(gradient, plain_gradient(Stack(width=128, depth=8), *samples(4))):
        raise Mistake("The gradient is not one process's. Shard over both ranks, and change nothing else.")
    each, gathers = step.peak_bytes / step.parameters, step.collectives.get("all_gather", {}).get("calls", 0)
    seen = f"The peak is {each:.1f} bytes a parameter, and the all-gathers in a step number {gathers}."
    if each > MAX_BYTES:
        raise Mistake(f"{seen} Too much of the model is whole at once: use smaller units, and free them.")
    if gathers > MAX_GATHERS:
        raise Mistake(f"{seen} It fits, but each message pays the latency: use larger units.")
    return f"{seen} The gradient is one process's."


TASKS = {
    "bytes": Task("Will it fit?", judge_bytes),
    "by_hand": Task("A small FSDP by hand", judge_by_hand),
    "target": Task("Meet a memory target", judge_target),
}

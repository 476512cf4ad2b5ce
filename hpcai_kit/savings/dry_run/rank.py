"""The dry run's step: the real Trainer as rank 0, with tensors that have shapes but no data.

Rank 0 is the fullest, since it gets the largest share of the batch and of each shard. FSDP runs as it is.
DDP cannot run on such tensors, so it is one device's step, plus arithmetic.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hpcai_kit.base.errors import UsageError
from hpcai_kit.measure import torch_private
from hpcai_kit.measure.meter import Meter
from hpcai_kit.measure.summary import KINDS, Summary
from hpcai_kit.training.batches import local_batches
from hpcai_kit.training.model_setup import build_model
from hpcai_kit.training.recipe import Recipe
from hpcai_kit.training.strategies.replicated import DDP, Zero1
from hpcai_kit.training.trainer import Trainer
from hpcai_kit.workloads.definition import Workload, map_tensors

_FIRST_BUCKET, _BUCKET = 2**20, 25 * 2**20  # DDP's defaults, in bytes
_NOTE = "Traced with the CPU's kernels, uncompiled. A GPU also holds its CUDA context and workspaces."


def rehearse(workload: Workload, recipe: Recipe, ranks: int) -> Summary:
    torch_private.pretend_to_be_rank_zero(ranks)
    strategy = recipe.parallelism
    # Under tp, no DDP is used. A strategy that puts only a part of the model under DDP runs without it.
    replicated = type(strategy) in (DDP, Zero1) and recipe.tp == 1
    # DDP's gradients live in its buckets. Only those of earlier micro-batches are held beside them.
    in_buckets = replicated and recipe.accumulation == 1
    finds_unused = not workload.built_in
    acted = replace(recipe, strategy="single" if replicated else recipe.strategy, compile=False)
    try:
        step, model, gradients, weighted = _one_step(workload, acted, in_buckets)
    except torch_private.needs_data() as error:
        raise UsageError(
            f"A dry run has shapes but no data, and this model or loss looks at its data ({error}). "
            "Avoid .item() and branches on a tensor's values, or measure a real run."
        ) from error
    if replicated:
        step = _as_ddp(step, list(model.parameters()), gradients, list(model.buffers()), finds_unused)
        step = step if in_buckets else _holding(step, "gradients", sum(gradients))
    elif recipe.tp == 1 and (dense := [_bytes(parameter) for parameter in strategy.under_ddp(model)]):
        step = _sending(step, "all_reduce", _buckets(dense[::-1]))
    if weighted and ranks > 1:  # the loss and its weight
        step = _sending(step, "all_reduce", [8])
    if strategy.zero_stage == 1:
        step = _as_zero1(step, gradients, ranks)
    budget = recipe.budget_bytes
    return Summary(
        source="predicted",
        notes=[_NOTE],
        workload=workload.name,
        recipe=asdict(recipe),
        parameters=step.parameters,
        ranks=ranks,
        model_ranks=recipe.model_ranks,
        global_batch=workload.batch_size,
        peak_bytes=step.peak_bytes,
        at_peak=step.at_peak,
        largest=step.largest,
        memory_method="fake tensors" + (" and arithmetic" if replicated else ""),
        memory_curve=step.memory_curve,
        budget_bytes=budget,
        out_of_memory=budget is not None and sum(step.at_peak.values()) > budget,
        collectives=step.collectives,
    )


def _one_step(
    workload: Workload, recipe: Recipe, in_buckets: bool
) -> tuple[Summary, nn.Module, list[int], bool]:
    """Also gives the model, its gradients' bytes as they became ready, and whether its loss is weighted."""
    loader, sizes = next(local_batches(workload, replace(recipe, workers=0), torch.device("cpu"), seed=0))
    batches = [next(loader) for _ in sizes]
    fake = torch_private.fake_tensors()
    # Only the model is built on fake tensors: the device mesh needs real numbers.
    trainer = Trainer(
        workload, recipe, torch.device("cpu"), build=partial(_fake_model, fake, workload, recipe)
    )
    ready: dict[Tensor, int] = {}
    with fake:
        for parameter in (p for p in trainer.model.parameters() if p.requires_grad):
            parameter.grad = torch.empty_like(parameter)
            parameter.register_post_accumulate_grad_hook(lambda p: ready.update({p: _bytes(p)}))
        trainer.optimizer.step()  # makes the optimizer's state, far sooner than a whole step would
        trainer.optimizer.zero_grad(set_to_none=not in_buckets)
        meter = Meter(trainer.parallel, trainer.optimizer, memory_step=1)
        meter.describe(parameters=trainer.whole_size)
        with meter.step(samples=sum(sizes)), _SeesTargets() as targets:
            trainer.step((map_tensors(fake.from_tensor, batch) for batch in batches), sizes)
    weighted = workload.weight is not None or (targets.averaged and not workload.built_in)
    return meter.summary, trainer.model, list(ready.values()), weighted


class _SeesTargets(TorchFunctionMode):
    """Notes a loss that is a mean over targets. Fake tensors never reach the operators of `TargetCounter`."""

    averaged = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.averaged |= func in (F.cross_entropy, F.nll_loss) and kwargs.get("reduction", "mean") == "mean"
        return func(*args, **(kwargs or {}))


def _fake_model(fake: Any, workload: Workload, recipe: Recipe) -> nn.Module:
    try:
        with fake:
            model = build_model(workload, recipe, seed=0, will_load=True)
    except RuntimeError:  # it loads, converts or looks at its weights, so they must be real for a moment
        model = build_model(workload, recipe, seed=0, will_load=True)
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if not torch_private.is_fake(tensor):
                setattr(module, name, fake.from_tensor(tensor))  # tied tensors get the same fake one
    return model


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _buckets(gradients: list[int]) -> list[int]:
    buckets = [0]
    for size in gradients:
        if buckets[-1] >= (_FIRST_BUCKET if len(buckets) == 1 else _BUCKET):
            buckets.append(0)
        buckets[-1] += size
    return buckets


def _as_ddp(
    step: Summary,
    parameters: Sequence[Tensor],
    gradients: list[int],
    buffers: list[Tensor],
    finds_unused: bool,
) -> Summary:
    """DDP all-reduces each bucket of gradients as it fills."""
    buckets = _buckets(gradients)
    if finds_unused:  # then it keeps the model's order, and also all-reduces a flag for each parameter
        trained = [_bytes(parameter) for parameter in parameters if parameter.requires_grad]
        buckets = [*_buckets(trained), 4 * len(trained)]
    calls = {"all_reduce": {"calls": len(buckets), "bytes": sum(buckets)}}
    if buffers:  # rank 0's, such as batch norm's statistics, go to all ranks before the forward pass
        calls["broadcast"] = {"calls": len({b.dtype for b in buffers}), "bytes": sum(map(_bytes, buffers))}
    return replace(step, collectives=calls)


def _as_zero1(step: Summary, parameters: list[int], ranks: int) -> Summary:
    """Each parameter, largest first, goes to the emptiest rank, which updates it and broadcasts it."""
    shares = [0] * ranks
    for size in sorted(parameters, reverse=True):
        shares[shares.index(min(shares))] += size
    state = step.largest["optimizer"]
    step = _holding(step, "optimizer", state * max(shares) // sum(shares) - state)
    return _sending(step, "broadcast", parameters)


def _sending(step: Summary, op: str, messages: list[int]) -> Summary:
    """The same step, with more collectives of these sizes."""
    before = step.collectives.get(op, {"calls": 0, "bytes": 0})
    sent = {"calls": before["calls"] + len(messages), "bytes": before["bytes"] + sum(messages)}
    return replace(step, collectives=step.collectives | {op: sent})


def _holding(step: Summary, kind: str, more: int) -> Summary:
    """The same step, with `more` bytes of one kind from start to end."""
    at_peak, largest = (held | {kind: held[kind] + more} for held in (step.at_peak, step.largest))
    curve, column = step.memory_curve, 1 + KINDS.index(kind)  # a point is a moment, then each kind
    if curve:
        curve = curve | {
            "points": [[*p[:column], p[column] + more, *p[column + 1 :]] for p in curve["points"]]
        }
    return replace(
        step, peak_bytes=sum(at_peak.values()), at_peak=at_peak, largest=largest, memory_curve=curve
    )

"""What a loss is a mean over, and whether it stays the same when its batch is split.

A mean over unpadded tokens is not a mean over samples. To equal the loss of the whole batch, the losses of
its parts must be weighted by their numbers of tokens.
"""

import math
import random
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import fmean, variance
from typing import Any

import torch
from torch import Tensor

from hpcai_kit.base.errors import UsageError
from hpcai_kit.measure.torch_private import intercept

_MEAN = 1  # torch's number for reduction="mean"
_TOLERANCE = 1e-4
_COMPARISONS = 4
_DRAWS = 8  # of a loss that draws random numbers
_this_thread = threading.local()


class TargetCounter:
    """Counts the targets that `cross_entropy` and `nll_loss` do not ignore, without waiting for a GPU.

    It watches the operators, not the batch, because a model may shift or mask its labels first.
    """

    _living: "weakref.WeakSet[TargetCounter]" = weakref.WeakSet()

    def __init__(self) -> None:
        self.saw_a_mean = False
        other = next(iter(self._living), None)
        self._library: torch.library.Library = other._library if other else self._watch_operators()
        self._living.add(self)

    @staticmethod
    def _watch_operators() -> torch.library.Library:
        def note(run: Callable[[], Any], arguments: dict[str, Any]) -> Any:
            if (calls := getattr(_this_thread, "calls", None)) is not None:
                calls.append(arguments)
            return run()

        return intercept("aten", dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward"], note))

    def count(self, loss: Callable[[], Tensor]) -> tuple[Tensor, Tensor | None]:
        """The loss, and its number of targets. That is None if it has no cross-entropy."""
        calls = _this_thread.calls = list[dict[str, Any]]()
        try:
            mean = loss()
        finally:
            _this_thread.calls = None
        self.saw_a_mean |= any(call["reduction"] == _MEAN for call in calls)
        total = None
        for call in calls:
            counted = call["target"] != call["ignore_index"]
            if call["weight"] is not None:  # of each class
                counted = call["weight"][call["target"] * counted].float() * counted
            total = counted.sum() if total is None else total + counted.sum()
        return mean, total


@dataclass(frozen=True)
class Weighting:
    per_sample: float | None = None  # the typical weight of one sample; None for a mean over samples
    mismatch: tuple[float, float] | None = None  # a batch's loss and that of its halves, if they differ


def find_weighting(
    run: Callable[[list[int]], tuple[float, float]],
    samples: int,
    half: int,
    prefer_weights: Callable[[], bool],
) -> Weighting:
    """Compare the losses of a few batches with those of their halves.

    Args:
        run: gives the loss and the weight of the samples with these indices.
        samples: the length of the data set.
        half: the number of samples in half a batch.
        prefer_weights: whether to use the weights if these batches cannot tell them from the samples.
    """
    generator, weights = random.Random(0), []
    mismatches: dict[bool, tuple[float, float]] = {}  # by whether the halves were weighted

    def draw(indices: list[int]) -> tuple[float, float, float]:
        whole, weight = run(indices)
        halves = [run(indices[:half]), run(indices[half:])]
        weights.append(weight / len(indices))
        total = sum(w for _, w in halves)
        weighted = sum(mean * w for mean, w in halves if w) / total if total else math.nan
        return whole, sum(mean for mean, _ in halves) / 2, weighted

    for _ in range(_COMPARISONS):
        indices = [generator.randrange(samples) for _ in range(2 * half)]
        draws = [draw(indices)]
        if not math.isfinite(draws[0][0]):  # it has no targets, or training will report it
            continue
        if is_random := run(indices)[0] != draws[0][0]:
            draws += [draw(indices) for _ in range(_DRAWS - 1)]
        wholes, *splits = zip(*draws, strict=True)
        for by_weight, split in zip((False, True), splits, strict=True):
            if _differ(wholes, split):
                mismatches.setdefault(by_weight, (wholes[0], split[0]))
        if is_random:
            break

    preferred = prefer_weights()
    by_weight = next((option for option in (preferred, not preferred) if option not in mismatches), preferred)
    return Weighting((max(weights) or 1.0) if by_weight else None, mismatches.get(by_weight))


def _differ(first: tuple[float, ...], second: tuple[float, ...]) -> bool:
    """Whether two sets of draws are further apart than rounding and eight standard errors can explain."""
    if not all(map(math.isfinite, first + second)):
        return all(map(math.isfinite, first))
    error = math.sqrt((variance(first) + variance(second)) / len(first)) if len(first) > 1 else 0
    return abs(fmean(first) - fmean(second)) > 8 * error + _TOLERANCE * max(map(abs, first + second)) + 1e-9


def ignoring_gradients(loss: Tensor) -> Tensor:
    """Make the backward pass of a mean over nothing give zeros. Dividing by its count would give NaN."""

    def zeros(inputs: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
        return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in inputs)

    waiting, seen = [loss.grad_fn], {None}
    while waiting:
        if (node := waiting.pop()) not in seen and node is not None and node.next_functions:
            seen.add(node)  # type: ignore[arg-type]
            node.register_hook(zeros)
            waiting += [following for following, _ in node.next_functions]
    return loss


def weighted_loss(
    loss: Callable[[Any, Any], Tensor],
    weight: Callable[[Any], Any] | None,
    counter: TargetCounter,
    model: Any,
    batch: Any,
) -> tuple[Tensor, Tensor]:
    """A batch's mean loss, and what it is a mean over: `weight(batch)`, or its cross-entropy's targets."""
    if weight is None:
        mean, count = counter.count(partial(loss, model, batch))
        return mean, (mean.new_zeros(()) if count is None else count).float()
    value = float(weight(batch))
    if not 0 <= value < math.inf:
        raise UsageError(f"weight= must return a number that is zero or more; got {value}.")
    mean = loss(model, batch)
    return mean if value else ignoring_gradients(mean), mean.new_full((), value, dtype=torch.float32)

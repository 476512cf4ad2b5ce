"""Why gradients differ. A cause is named only if one process, making that mistake, gets the same numbers."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

import torch
from torch import Tensor, nn

from hpcai_kit.base.errors import UsageError
from hpcai_kit.base.units import counted

Tensors = dict[str, Tensor]  # by parameter name
Finding = tuple[str, str]  # a cause, and what to tell the learner
Split = list[list[list[int]]]  # for each rank, for each forward pass, its samples' places in the global batch

_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d


@dataclass(frozen=True, repr=False)
class Comparison:
    """True if the gradients match. Otherwise `cause` and `message` say what differs."""

    cause: str | None  # docs/measuring.md lists them
    message: str
    error: float  # relative; the largest of any parameter on any rank

    @property
    def ok(self) -> bool:
        return self.cause is None

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"{'✓' if self.ok else '✗'} {self.message}"

    def _repr_html_(self) -> str:
        style = f"border-left:4px solid {'#009E73' if self.ok else '#D55E00'};padding:.4em .8em"
        return f'<div class="mathjax_ignore tex2jax_ignore" style="{style}">{escape(repr(self))}</div>'


@dataclass(frozen=True)
class RankReport:
    gradients: Tensors
    weights: Tensors
    passes: list[list[int]] | None  # the samples of each forward pass, if they were recognised


@dataclass(frozen=True)
class Evidence:
    model: nn.Module
    samples: int
    expected: Tensors  # from one process, on the whole batch
    ranks: list[RankReport]
    gradients_of: Callable[[list[int]], Tensors]  # from one process, on some of the samples
    tolerance: float

    def errors(self, found: Tensors, wanted: Tensors, scale: float = 1) -> dict[str, float]:
        """Some gradients are zero but for rounding, so each is judged against at least 1% of the whole."""
        floor = 0.01 * math.sqrt(_dot(wanted, wanted)) or 1
        errors = {}
        for name in [*wanted, *(name for name in found if name not in wanted)]:
            a, b = (side.get(name, torch.zeros(())).double() for side in (found, wanted))
            errors[name] = float((a / scale - b).norm()) / max(float(b.norm()), floor)
        return {name: math.inf if math.isnan(error) else error for name, error in errors.items()}

    def same(self, found: Tensors, wanted: Tensors, scale: float = 1) -> bool:
        return max(self.errors(found, wanted, scale).values(), default=0) <= self.tolerance

    def multiple(self, found: Tensors, wanted: Tensors) -> float | None:
        """The number by which `wanted` must be multiplied to give `found`, if there is one."""
        scale = _dot(found, wanted) / (_dot(wanted, wanted) or math.inf)
        return scale if scale and self.same(found, wanted, scale) else None

    def mixed(self, parts: Sequence[list[int]], weights: Sequence[float]) -> Tensors:
        """The weighted average of the gradients of several parts of the batch."""
        total: Tensors = {}
        for part, weight in zip(parts, weights, strict=True):
            for name, gradient in (self.gradients_of(part) if part else {}).items():
                total[name] = total.get(name, 0) + gradient * (weight / sum(weights))
        return total

    def splits(self) -> list[Split]:
        """How the ranks shared the batch or, if that was not seen, the usual ways to."""
        if all(rank.passes is not None for rank in self.ranks):
            return [[rank.passes or [] for rank in self.ranks]]
        order, count = torch.arange(self.samples), len(self.ranks)
        ways = order.tensor_split(count), [order[rank::count] for rank in range(count)]
        return [[[share.tolist()] for share in way] for way in ways]


def _dot(a: Tensors, b: Tensors) -> float:
    return sum(float((a[name].double() * b[name].double()).sum()) for name in a.keys() & b.keys())


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def judge(evidence: Evidence) -> Comparison:
    if not 0 < _dot(evidence.expected, evidence.expected) < math.inf:
        raise UsageError("One process's gradients are all zero or not finite, so they can prove nothing.")
    by_rank = [evidence.errors(rank.gradients, evidence.expected) for rank in evidence.ranks]
    error, name = max((error, name) for errors in by_rank for name, error in errors.items())
    if finding := _wrong_samples(evidence):  # first: ranks that all take the whole batch get its gradient
        return Comparison(*finding, error)
    if error <= evidence.tolerance:
        ranks = "the one rank" if len(by_rank) == 1 else "every rank"
        return Comparison(
            None, f"The gradients on {ranks} match one process's (relative error {error:.0e}).", error
        )
    for look in (_absent, _different_weights, _random, _ranks_disagree, _wrong_average, _partly_wrong):
        if finding := look(evidence):
            return Comparison(*finding, error)
    message = f"The gradients differ from one process's, most in {name} (relative error {error:.2g})."
    if error < 0.1:
        message += " Rounding to 16 bits can do that much: if you use them, pass tolerance=0.05."
    return Comparison("unknown", message, error)


def _wrong_samples(evidence: Evidence) -> Finding | None:
    if any(rank.passes is None for rank in evidence.ranks):
        return None
    # A set, because a checkpoint, or a second step on the same batch, passes a rank's samples twice.
    shares = [{sample for part in passes for sample in part} for passes in evidence.splits()[0]]
    if len(shares) > 1 and all(share == shares[0] for share in shares):
        return (
            "same_samples",
            "Every rank saw the same samples, so the extra ranks add nothing. Give each its own local batch.",
        )
    seen = Counter(sample for share in shares for sample in share)
    dropped, repeated = evidence.samples - len(seen), sum(count > 1 for count in seen.values())
    faults = [f"no rank saw {dropped}"] * bool(dropped) + [f"several ranks saw {repeated}"] * bool(repeated)
    if faults:
        return (
            "wrong_samples",
            f"Of the {evidence.samples} samples, {' and '.join(faults)}. Each belongs to one rank.",
        )
    return None


def _absent(evidence: Evidence) -> Finding | None:
    for number, rank in enumerate(evidence.ranks):
        if not any(gradient.any() for gradient in rank.gradients.values()):
            return (
                "no_gradients",
                f"Rank {number} has no gradients. Call backward(), and stop before zero_grad().",
            )
        if absent := [name for name in evidence.expected if name not in rank.gradients]:
            return "no_gradients", f"Rank {number} has no gradient for {_some(absent)}."
        if broken := [name for name, gradient in rank.gradients.items() if not gradient.isfinite().all()]:
            return "not_finite", f"On rank {number} the gradient of {_some(broken)} is infinite or NaN."
    return None


def _different_weights(evidence: Evidence) -> Finding | None:
    first = evidence.ranks[0].weights
    for number, rank in enumerate(evidence.ranks):
        if not evidence.same(rank.weights, first):
            return "different_weights", (
                f"Ranks 0 and {number} hold different weights, so they are different models. "
                "Give every rank the same initial weights: broadcast rank 0's before the first step."
            )
    return None


def _random(evidence: Evidence) -> Finding | None:
    if evidence.same(evidence.gradients_of(list(range(evidence.samples))), evidence.expected):
        return None
    return "randomness", (
        "One process gets other gradients each time: dropout, or the like, draws random numbers. "
        "That is no bug, but it hides one. Compare with dropout off."
    )


def _ranks_disagree(evidence: Evidence) -> Finding | None:
    found = [rank.gradients for rank in evidence.ranks]
    apart = [evidence.errors(gradients, found[0]) for gradients in found[1:]]
    differing = [name for name in found[0] if any(errors[name] > evidence.tolerance for errors in apart)]
    if not differing:
        return None
    for split in evidence.splits():
        own = [evidence.mixed(passes, [len(part) or 1 for part in passes]) for passes in split]
        if all(evidence.multiple(mine, alone) for mine, alone in zip(found, own, strict=True)):
            return "not_synchronised", (
                "The gradients were never synchronised: each rank holds that of its own samples, "
                "so the models would drift apart. With DDP: call the wrapper, keep it in a variable until "
                "backward() ends, and leave no_sync() before the last forward pass."
            )
    if right := [
        str(n) for n, gradients in enumerate(found) if evidence.multiple(gradients, evidence.expected)
    ]:
        return "ranks_disagree", (
            f"The ranks' gradients differ, and only rank {_some(right)} has the whole batch's. "
            "Every rank needs the result: all_reduce, not reduce."
        )
    return "ranks_disagree", (
        f"The ranks' gradients differ for {len(differing)} of {counted(len(found[0]), 'parameter')} "
        f"({_some(differing)}). Is each one all-reduced, waited for, and copied back?"
    )


def _wrong_scale(scale: float, ranks: int, passes: int) -> Finding:
    def about(value: float) -> bool:
        return value > 1 and math.isclose(max(scale, 1 / scale), value, rel_tol=0.02)

    if scale < 0:
        return "scale", f"The gradients have the wrong sign: they are {scale:.2g} times one process's."
    factor = max(scale, 1 / scale)
    text = f"The gradients are {factor:.{1 if factor > 1.1 else 4}f}× too {'large' if scale > 1 else 'small'}"
    if scale < 1:
        return "scale", text + (": divided by the number of ranks twice." if about(ranks) else ".")
    over = ["the ranks"] * about(ranks) + ["the micro-batches"] * about(passes)
    if not over and about(ranks * passes):
        over = ["both the ranks and the micro-batches"]
    return (
        ("summed", f"{text}: summed, not averaged, over {' or over '.join(over)}.")
        if over
        else ("scale", f"{text}.")
    )


def _wrong_average(evidence: Evidence) -> Finding | None:
    """The ranks agree with each other. Which average of the samples' gradients do they hold?"""
    found, ranks = evidence.ranks[0].gradients, len(evidence.ranks)
    passes = len(evidence.ranks[0].passes or [[]])
    if scale := evidence.multiple(found, evidence.expected):
        return _wrong_scale(scale, ranks, passes)

    for split in evidence.splits():
        parts = [part for rank in split for part in rank if part]
        sizes = [len(part) for part in parts]
        finding = None
        if scale := evidence.multiple(found, evidence.mixed(parts, sizes)):
            finding = _coupled_samples(evidence.model)
        elif scale := evidence.multiple(found, evidence.mixed(parts, [1] * len(parts))):
            finding = (
                "uneven_batches",
                (
                    f"Uneven batches are misweighted: those of {min(sizes)} and {max(sizes)} samples count "
                    "equally in a mean of means. Weight each loss by its number of samples."
                ),
            )
        elif scale := evidence.multiple(found, evidence.gradients_of(parts[0])):
            if evidence.ranks[0].passes is None:
                return (
                    "same_samples",
                    "Every rank saw the same samples, or rank 0's gradient replaced the others.",
                )
            return (
                "one_rank",
                "Every rank holds rank 0's own gradient: the others' samples were lost. Average them.",
            )
        if finding and scale:
            if math.isclose(scale, 1, rel_tol=10 * evidence.tolerance):
                return finding
            cause, message = _wrong_scale(scale, ranks, passes)
            return cause, f"{message} Also: {finding[1]}"
    return None


def _coupled_samples(model: nn.Module) -> Finding:
    if any(isinstance(module, _BATCH_NORMS) and module.training for module in model.modules()):
        return "batch_norm", (
            "The gradients are averaged correctly, but batch norm sees only its own rank's batch. That is no "
            "bug. For one process's answer, use SyncBatchNorm (on GPUs), GroupNorm or LayerNorm."
        )
    return "not_a_mean", (
        "The gradients are averaged correctly, but the loss of the whole batch is not the mean of its parts' "
        "losses. Is it a sum, a mean over a varying number of tokens, or do the samples interact?"
    )


def _partly_wrong(evidence: Evidence) -> Finding | None:
    found, expected = evidence.ranks[0].gradients, evidence.expected
    wrong = [name for name, error in evidence.errors(found, expected).items() if error > evidence.tolerance]
    scale = evidence.multiple({n: found[n] for n in wrong}, {n: expected[n] for n in wrong if n in expected})
    if scale is None:
        return None
    return (
        "some_parameters",
        f"The gradient of {_some(wrong)} is {scale:.3g} times one process's. The rest match.",
    )

"""What several summaries say when they are put side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

from hpcai_kit.base.errors import UsageError
from hpcai_kit.measure.summary import Summary


def loss_gap(runs: Sequence[Summary]) -> float | None:
    """The widest gap between loss curves at one step, relative to the loss; infinite after a NaN."""
    curves = [run.loss for run in runs if run.loss]
    if len(curves) < 2:
        return None
    gap = 0.0
    for losses in zip(*curves, strict=False):
        known = [loss for loss in losses if loss is not None]
        if len(known) < len(losses):
            return float("inf")
        gap = max(gap, (max(known) - min(known)) / (max(map(abs, known)) or 1))
    return gap


@dataclass(frozen=True)
class ScalingPoint:
    ranks: int
    speedup: float  # samples a second, over those of the fewest ranks
    low: float
    high: float
    ideal: float
    samples_per_s: float
    repeats: int  # with several, `low` and `high` are the slowest and fastest; with one, its steps' quartiles

    @property
    def efficiency(self) -> float:
        return self.speedup / self.ideal


def scaling_curves(runs: Sequence[Summary]) -> dict[str, list[ScalingPoint]]:
    """By "strong" and "weak". Runs with the same number of ranks are repeats of one point."""
    timed = [replace(run, ranks=run.devices or run.ranks) for run in runs if run.samples_per_s]
    if not timed:
        raise UsageError("No run has timed steps with `samples=`, so there is no throughput to compare.")
    if any(run.scaling for run in timed):
        groups = {kind: [run for run in timed if run.scaling == kind] for kind in ("strong", "weak")}
    else:  # the batches tell: the same in all (strong), or the same per rank (weak), as on the fewest ranks
        base = min(timed, key=lambda run: run.ranks)
        groups = {
            "strong": [run for run in timed if run.global_batch == base.global_batch],
            "weak": [run for run in timed if run.batch_per_rank == base.batch_per_rank],
        }
        if stray := [run for run in timed if not any(run in group for group in groups.values())]:
            raise UsageError(
                f"{stray[0].label!r} has neither the global batch of {base.label!r} (strong scaling) "
                "nor its batch per rank (weak scaling)."
            )
        scaled = {kind: group for kind, group in groups.items() if any(r.ranks > base.ranks for r in group)}
        groups = scaled or {"strong": groups["strong"]}
    return {kind: _curve(group) for kind, group in groups.items() if group}


def _curve(runs: Sequence[Summary]) -> list[ScalingPoint]:
    counts = sorted({run.ranks for run in runs})
    base = median(run.samples_per_s or 0 for run in runs if run.ranks == counts[0])
    points = []
    for ranks in counts:
        repeats = [run for run in runs if run.ranks == ranks]
        rates = [run.samples_per_s or 0 for run in repeats]
        rate, first = median(rates), repeats[0]
        if len(repeats) == 1 and first.step_s and first.step_s_spread:
            rates += [rate * first.step_s / seconds for seconds in first.step_s_spread]
        low, high = min(rates) / base, max(rates) / base
        points.append(ScalingPoint(ranks, rate / base, low, high, ranks / counts[0], rate, len(repeats)))
    return points

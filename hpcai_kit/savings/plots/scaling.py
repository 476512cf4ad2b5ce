"""Speed-up against the ideal, as ranks are added."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

from hpcai_kit.base.units import counted, number
from hpcai_kit.measure.compare import ScalingPoint, scaling_curves
from hpcai_kit.measure.describe import baseline, collect, hardware
from hpcai_kit.measure.plots import look

_TITLES = {"strong": "Strong scaling: the same global batch", "weak": "Weak scaling: the same batch per rank"}


@look.styled()
def plot_scaling(*runs: Any) -> Figure:
    """Draw strong and weak scaling. Runs with the same number of ranks are repeats, and give the spread.

    Args:
        runs: runs, Meters or summaries: one, several, a list, or a dictionary by label.

    Returns:
        A matplotlib Figure, whose footnote says where the numbers came from.

    Raises:
        KitError: if the runs did not measure this.
    """
    shown = collect(runs)
    curves = scaling_curves(shown)
    points = [point for curve in curves.values() for point in curve]
    repeats = min(point.repeats for point in points)
    spread = "the quartiles of a run's steps (of repeats: their range)"
    spread = f"the slowest and fastest of {repeats} repeats" if repeats > 1 else spread
    largest = hardware(max(shown, key=lambda run: run.ranks))
    how = f"Bars: {spread}. Percentages: of the ideal. Largest run: {largest}."
    how += f" Baseline: {baseline(min(shown, key=lambda run: run.devices or run.ranks))}."
    how += "".join(f" {counted(r.ranks, 'rank')}: out of memory." for r in shown if r.out_of_memory)

    figure = look.new_plot((10.5 if len(curves) > 1 else 8, 3.9), _headline(curves), shown, how=how)
    grid = figure.subplots(1, len(curves), sharey=True, squeeze=False)[0]
    for axes, (kind, curve) in zip(grid, curves.items(), strict=True):
        _draw(axes, curve, look.BLUE if kind == "strong" else look.GREEN, any(run.stand_in for run in shown))
        axes.set_title(_TITLES[kind])
    top = max(max(point.ideal, point.high) for point in points)
    if max(point.ideal for point in points) > 8:  # doublings, evenly spaced
        for axes in grid:
            axes.set_xscale("log", base=2)
        grid[0].set_yscale("log", base=2)
        grid[0].yaxis.set_minor_locator(NullLocator())
    else:
        grid[0].set_ylim(0, 1.12 * top)
    for axes, curve in zip(grid, curves.values(), strict=True):
        axes.set_xticks([point.ranks for point in curve], [str(point.ranks) for point in curve])
    grid[0].yaxis.set_major_formatter(StrMethodFormatter("{x:g}×"))
    grid[0].set_ylabel(f"speed-up over {counted(points[0].ranks, 'rank')}")
    return figure


def _headline(curves: dict[str, list[ScalingPoint]]) -> str:
    scaled = {kind: curve for kind, curve in curves.items() if len(curve) > 1}
    if not scaled:
        only = next(iter(curves.values()))[0]
        return f"Only {counted(only.ranks, 'rank')} ran, at {number(only.samples_per_s)} samples a second"
    return "; ".join(
        f"{kind} scaling gives {look.times(curve[-1].speedup)} on {curve[-1].ranks} ranks"
        for kind, curve in scaled.items()
    ).capitalize()


def _draw(axes: Axes, curve: Sequence[ScalingPoint], colour: str, stand_in: bool) -> None:
    ranks = [point.ranks for point in curve]
    axes.plot(ranks, [point.ideal for point in curve], "--", color=look.MUTED, lw=1.2, label="ideal")
    errors = [[p.speedup - p.low for p in curve], [p.high - p.speedup for p in curve]]
    label = "not the real speed" if stand_in else "achieved"
    label += f" (1× is {number(curve[0].samples_per_s)} samples/s)"
    face = "white" if stand_in else colour
    axes.errorbar(
        ranks, [p.speedup for p in curve], errors, fmt="o-", color=colour, mfc=face, capsize=4, label=label
    )
    for point in curve[1:]:
        place = point.ranks, point.low
        axes.annotate(
            f"{point.efficiency:.0%}", place, (0, -16), textcoords="offset points", ha="center", weight="bold"
        )
    axes.margins(x=0.08, y=0.12)
    axes.set_xlabel("ranks")
    axes.legend(loc="upper left")

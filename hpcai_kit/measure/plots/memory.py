"""Memory by kind over the course of one step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hpcai_kit.base.errors import UsageError
from hpcai_kit.base.units import byte_unit, format_bytes
from hpcai_kit.measure.describe import collect, hardware, local_batch
from hpcai_kit.measure.plots import look
from hpcai_kit.measure.summary import KINDS, Summary

_STACK = ("parameters", "optimizer", "gradients", "activations", "other")  # what never changes lies lowest


@look.styled()
def plot_memory(*runs: Any) -> Figure:
    """Draw memory by kind over one step, for the fullest rank of each run, on one scale.

    Args:
        runs: runs, Meters or summaries: one, several, a list, or a dictionary by label.

    Returns:
        A matplotlib Figure, whose footnote says where the numbers came from.

    Raises:
        KitError: if the runs did not measure this.
    """
    shown = collect(runs)
    if not any(run.memory_curve for run in shown):
        raise UsageError(
            "No step's memory was watched. A Meter watches its second step: run two or more, "
            "or use meter.step(..., memory=True)."
        )
    most = max(max(_highest(run), run.budget_bytes or 0) for run in shown)
    unit, scale = byte_unit(most)
    columns = min(len(shown), 2 if len(shown) == 4 else 3)
    rows = -(-len(shown) // columns)
    methods = " and ".join(sorted({run.memory_method for run in shown if run.memory_method}))
    how = f"Memory: {methods} on the fullest rank. Left to right is the order of allocations, not time."
    key = look.swatches(look.KIND_COLOURS, look.KIND_NAMES, KINDS)
    figure = look.new_plot((7.5 + 1.5 * columns, 0.4 + 3.1 * rows), _headline(shown), shown, how=how, key=key)
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False)
    for axes, run in zip(grid.flat, shown, strict=False):
        _draw(axes, run, scale, columns)
        axes.set_title(look.short(run.label), size=11, pad=19)
        detail = ", ".join(filter(None, [hardware(run), local_batch(run)]))
        axes.text(0, 1.02, detail, transform=axes.transAxes, size=9, color=look.MUTED, in_layout=False)
        axes.set(xlim=(0, 1), ylim=(0, 1.15 * most / scale or 1))
    for axes in grid.flat[len(shown) :]:
        axes.set_visible(False)
    for axes in grid[:, 0]:
        axes.set_ylabel(f"memory per rank ({unit})")
    return figure


def _highest(run: Summary) -> int:
    return max(sum(point[1:]) for point in run.memory_curve["points"]) if run.memory_curve else 0


def _headline(runs: Sequence[Summary]) -> str:
    fitting = sorted((run for run in runs if run.peak_bytes and not run.out_of_memory), key=_highest)
    failed = [run for run in runs if run.out_of_memory]
    if not fitting:
        return "The step runs out of memory" if failed else "The step holds no tensors"
    low, high = fitting[0], fitting[-1]
    least = format_bytes(_highest(low))
    if failed:
        return (
            f"“{look.short(failed[0].label)}” runs out of memory; “{look.short(low.label)}” peaks at {least}"
        )
    if len(fitting) == 1:
        kind = max(low.at_peak, key=low.at_peak.__getitem__)
        share = low.at_peak[kind] / (low.peak_bytes or 1)
        return f"Memory peaks at {least}, and {share:.0%} of that is {look.KIND_NAMES.get(kind, kind)}"
    if least == format_bytes(_highest(high)):
        return f"Memory peaks at {least} in each of these runs"
    return (
        f"Memory peaks at {format_bytes(_highest(high))} with “{look.short(high.label)}” "
        f"and at {least} with “{look.short(low.label)}”"
    )


def _draw(axes: Axes, run: Summary, scale: float, columns: int) -> None:
    axes.grid(False, axis="x")
    if run.budget_bytes:
        axes.axhline(run.budget_bytes / scale, color=look.RED, lw=1.2)
        axes.text(0.01, run.budget_bytes / scale, "budget", color=look.RED, size=9, va="bottom")
    if run.memory_curve is None:
        text = "out of memory" if run.out_of_memory else "not measured"
        axes.text(0.5, 0.5, text, transform=axes.transAxes, ha="center", color=look.MUTED, style="italic")
        axes.set_xticks([])
        return

    points = np.array(run.memory_curve["points"], dtype=float)  # (points, 1 + kinds)
    x, by_kind = points[:, 0], dict(zip(KINDS, points[:, 1:].T / scale, strict=True))
    axes.stackplot(x, [by_kind[k] for k in _STACK], colors=[look.KIND_COLOURS[k] for k in _STACK], lw=0)
    total = points[:, 1:].sum(axis=1)
    at, peak = x[total.argmax()], total.max()
    text, colour = ("out of memory", look.RED) if run.out_of_memory else (format_bytes(peak), look.INK)
    axes.plot(at, peak / scale, "X" if run.out_of_memory else "o", color=colour, ms=6, clip_on=False)
    align = "left" if at < 0.15 else "right" if at > 0.85 else "center"
    axes.annotate(
        text, (at, peak / scale), (0, 6), textcoords="offset points", ha=align, weight="bold", color=colour
    )

    phases = run.memory_curve["phases"]
    wide = [(name, (a + b) / 2) for name, a, b in phases if b - a > 0.055 * columns and name != "other"]
    axes.set_xticks([middle for _, middle in wide], [name for name, _ in wide], size=11 - columns)
    axes.set_xticks([start for _, start, _ in phases], minor=True)
    axes.tick_params(axis="x", length=0)
    axes.tick_params(axis="x", which="minor", length=12)

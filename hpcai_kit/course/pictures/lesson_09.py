"""Drawings for 09_resume_and_predict."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from hpcai_kit.measure.plots import look

_COLOURS = (look.BLUE, look.GREEN, look.ORANGE, look.RED)  # the last curve is the first of these


@look.styled()
def resumed(unbroken: Sequence[float], curves: Mapping[str, Sequence[float]], title: str) -> Figure:
    """Each of `curves` is a resumed run's losses, and ends at the same step as the unbroken run."""
    how = "Measured. Each label gives the largest relative difference from the unbroken run at one step."
    figure = look.new_plot((8.5, 3.4), title, [], how=how)
    axes = figure.subplots()
    steps = np.arange(1, len(unbroken) + 1)
    axes.plot(steps, unbroken, color=look.GREY, linewidth=6, label="never stopped")
    for (label, losses), colour in zip(curves.items(), _COLOURS[: len(curves)][::-1], strict=True):
        later = slice(len(unbroken) - len(losses), None)
        worst = np.abs(np.divide(losses, unbroken[later]) - 1).max()
        size = f"off by {worst:.0%}" if worst >= 0.01 else f"off by {worst:.0e}" if worst else "identical"
        axes.plot(steps[later], losses, ".-", color=colour, linewidth=1.4, label=f"{label}:\n{size}")
        axes.axvline(steps[later][0] - 0.5, color=look.MUTED, linestyle=":", linewidth=1)
    axes.set(xlabel="step", ylabel="loss")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), labelspacing=1)
    return figure


@look.styled()
def how_often(save_seconds: float = 30, hours_between_failures: float = 24) -> Figure:
    between_failures = hours_between_failures * 3600
    best = math.sqrt(2 * save_seconds * between_failures)
    interval = np.geomspace(best / 12, best * 12, 200)
    saving, redoing = 100 * save_seconds / interval, 100 * interval / 2 / between_failures
    figure = look.new_plot(
        (8.5, 3.2),
        f"Save about every {best / 60:.0f} minutes, and lose {best / between_failures:.1%} of the time",
        [],
        how="Predicted, to first order: it holds while the losses are small. Time in the queue is left out.",
    )
    axes = figure.subplots()
    axes.semilogx(interval / 60, saving, "--", color=look.ORANGE, label="saving")
    axes.semilogx(interval / 60, redoing, "--", color=look.GREEN, label="doing lost steps again")
    axes.semilogx(interval / 60, saving + redoing, color=look.BLUE, linewidth=2.5, label="both")
    axes.plot(best / 60, 100 * best / between_failures, "o", color=look.BLUE)
    axes.set(xlabel="minutes between saves", ylabel="% of the time lost", ylim=(0, min(100, 1.1 * saving[0])))
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}")
    axes.legend(loc="upper center")
    return figure

"""Drawings for 12_slow_job_clinic."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from hpcai_kit.measure.plots import look


def share_waiting(ranks: int, variation: float) -> float:
    """Each rank's time is normal about 1, and a step lasts as long as the longest."""
    times = np.random.default_rng(0).normal(1, variation, (1000, ranks))
    return float(1 - times.mean() / times.max(1).mean())


@look.styled()
def unluckiest(ranks: int = 64, variation_percent: int = 10) -> Figure:
    counts = [2**power for power in range(11)]
    waiting = [100 * share_waiting(count, variation_percent / 100) for count in counts]
    here = 100 * share_waiting(ranks, variation_percent / 100)
    title = (
        f"If work varies by {variation_percent}%, {ranks:,} healthy ranks wait for {here:.0f}% of the time"
    )
    how = "Predicted, by drawing each rank's time from a normal distribution with that standard deviation."
    figure = look.new_plot((8.5, 3), title, [], how=how)
    axes = figure.subplots()
    axes.plot(counts, waiting, color=look.RED)
    axes.plot([ranks], [here], "o", color=look.INK)
    axes.set_xscale("log", base=2)
    axes.set_xticks(counts, [f"{count:,}" for count in counts])
    axes.set(xlabel="ranks", ylabel="waiting (% of a step)", ylim=(0, 55))
    return figure


@look.styled()
def utilisation(log: pd.DataFrame) -> Figure:
    use = log["utilization.gpu [%]"].str.rstrip(" %").astype(float).groupby(log["index"])
    title = f"One job's GPUs average from {use.mean().min():.0f}% to {use.mean().max():.0f}% utilisation"
    figure = look.new_plot((8.5, 3.8), title, [], how="An invented log, not a measurement.")
    grid = figure.subplots(len(use), sharex=True, squeeze=False)[:, 0]
    for axes, (index, values) in zip(grid, use, strict=True):
        axes.fill_between(range(len(values)), values, step="mid", color=look.BLUE, linewidth=1.5)
        axes.set(ylim=(-4, 104), yticks=[0, 100], yticklabels=["0%", "100%"], xlim=(0, len(values) - 1))
        axes.set_ylabel(f"GPU {index}", rotation=0, ha="right", va="center")
    grid[-1].set_xlabel("time (s)")
    return figure

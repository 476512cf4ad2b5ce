"""Drawings for 13_benchmark_energy."""

from collections.abc import Mapping, Sequence
from statistics import fmean, median

from matplotlib.figure import Figure

from hpcai_kit.measure.describe import origin
from hpcai_kit.measure.plots import look

System = Mapping[str, float]  # "rate", "gpus" and "rated_w"


@look.styled()
def step_times(seconds: Sequence[float], device: str) -> Figure:
    milliseconds = [1000 * value for value in seconds]
    typical, mean = median(milliseconds), fmean(milliseconds)
    title = f"The first step took {look.times(milliseconds[0] / typical)} as long as a typical one"
    figure = look.new_plot((8.5, 2.8), title, [], how=f"{origin(device)}, on rank 0.")
    axes, steps = figure.subplots(), range(1, len(seconds) + 1)
    axes.bar(steps, milliseconds, color=[look.ORANGE] + [look.SKY] * (len(seconds) - 1))
    axes.axhline(mean, color=look.RED, lw=1.5, label=f"mean of all: {mean:.1f} ms")
    axes.axhline(typical, color=look.INK, lw=1.5, ls="--", label=f"median: {typical:.1f} ms")
    axes.set(xlabel="step", ylabel="milliseconds", xticks=steps, ylim=(0, 1.35 * max(milliseconds)))
    axes.grid(False, axis="x")
    axes.legend(loc="upper right", ncols=2)
    return figure


@look.styled()
def gains(new: System, old: System, new_percent: int = 100, old_percent: int = 100) -> Figure:
    """The percentages are of each system's rated power: what it is supposed to have drawn."""
    total = new["rate"] / old["rate"]
    per_rated_watt = total * old["rated_w"] / new["rated_w"]
    bars = {
        "in total": total,
        "per GPU": total * old["gpus"] / new["gpus"],
        "per rated watt": per_rated_watt,
        "per joule, supposing": per_rated_watt * old_percent / new_percent,
    }
    title = (
        f"Had they drawn {new_percent}% and {old_percent}% of their ratings, "
        f"the gain per joule would be {bars['per joule, supposing']:.2f}×"
    )
    how = "Solid: derived from the figures recorded at Leeds. Hatched: predicted from the sliders' guesses."
    figure = look.new_plot((10, 2.6), title, [], how=how)
    axes = figure.subplots()
    drawn = axes.barh(
        list(bars), list(bars.values()), 0.6, color=[look.BLUE, look.GREEN, look.ORANGE, "white"]
    )
    drawn[-1].set(hatch=look.EMULATED_HATCH, edgecolor=look.ORANGE)
    axes.bar_label(drawn, fmt="{:.2f}×", padding=4)
    axes.axvline(1, color=look.INK, lw=1, ls="--")
    axes.set(xlabel="3 L40S over 4 V100 (1 is no gain)", xlim=(0, 3.3), ylim=(3.5, -0.5))
    axes.grid(False, axis="y")
    return figure

"""A collective's time and bus bandwidth against message size, with the fitted α–β model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from hpcai_kit.backends.fit import Curve
from hpcai_kit.base.errors import UsageError
from hpcai_kit.base.units import format_bytes, format_seconds
from hpcai_kit.measure.describe import origin
from hpcai_kit.measure.plots import look

_NAMES = {"nccl": "NCCL", "mpi": "MPI", "gloo": "Gloo"}
_COLOURS = {"nccl": look.GREEN, "mpi": look.ORANGE, "gloo": look.BLUE}
_MARKERS = {"nccl": "D", "mpi": "s", "gloo": "o"}


@look.styled()
def plot_backends(curves: Sequence[Curve], collective: str | None = None) -> Figure:
    """Draw the time and the bus bandwidth of one collective against its size.

    Args:
        curves: what `hk.compare_backends` returned.
        collective: by default the first that was measured.

    Returns:
        A matplotlib Figure, whose footnote says where the numbers came from.

    Raises:
        UsageError: if that collective was not measured.
    """
    if not isinstance(curves, Sequence) or not curves or not all(isinstance(c, Curve) for c in curves):
        raise UsageError("plot_backends draws what hk.compare_backends returns.")
    shown = [curve for curve in curves if curve.collective == (collective or curves[0].collective)]
    if not shown:
        measured = ", ".join(dict.fromkeys(curve.collective for curve in curves))
        raise UsageError(f"{collective!r} was not measured. These were: {measured}.")
    shown.sort(key=lambda curve: curve.nodes)
    notes = [
        "Marks: medians, with a bar from the fastest to the slowest call.",
        "Lines: fitted to the fastest calls, time = α + β × bytes on each rank's link.",
        *dict.fromkeys(f"{origin(c.hardware)}." if c.hardware else "Measured." for c in shown),
        *dict.fromkeys(curve.warning for curve in shown if curve.warning),
    ]

    figure = look.new_plot((11, 3.7), _headline(shown), [], how=" ".join(notes))
    time, rate = figure.subplots(1, 2, sharex=True)
    for curve in shown:
        _draw(time, rate, curve)
    time.set(title="Time of one call", xscale="log", yscale="log")
    time.yaxis.set_major_locator(LogLocator(subs=(1,) if _span(time.get_ylim()) > 30 else (1, 2, 5)))
    time.yaxis.set_major_formatter(lambda value, _: format_seconds(value))
    rate.set(title="Bus bandwidth", yscale="log")
    rates = _round_sizes(rate.get_ylim(), most=8)
    rate.set_yticks(rates, [f"{format_bytes(value)}/s" for value in rates])
    sizes = _round_sizes(rate.get_xlim(), most=4)
    for axes in (time, rate):
        axes.set_xticks(sizes, [format_bytes(size) for size in sizes])
        axes.set_xlabel("size of the tensor")
        axes.minorticks_off()
    key = [Line2D([], [], label=_label(curve), **_style(curve)) for curve in shown]
    rate.legend(handles=key, loc="upper left", bbox_to_anchor=(1.02, 1), labelspacing=0.9, handlelength=2.6)
    return figure


def _rate(curve: Curve) -> str:
    return f"{format_bytes(curve.bandwidth)}/s" if curve.bandwidth else "bandwidth not found"


def _label(curve: Curve) -> str:
    name = f"{_NAMES[curve.backend]}, {curve.ranks} ranks {curve.where}"
    return f"{name}\n{format_seconds(curve.latency)}, {_rate(curve)}"


def _headline(curves: list[Curve]) -> str:
    """The curves are in order of their number of nodes."""

    def widest(nodes: int) -> Curve:
        return max((curve for curve in curves if curve.nodes == nodes), key=lambda c: c.bandwidth or 0)

    near, far = widest(curves[0].nodes), widest(curves[-1].nodes)
    if near is not far and near.bandwidth and far.bandwidth:
        return f"{far.collective} reaches {_rate(near)} {near.where}, and {_rate(far)} {far.where}"
    quickest = min((curve for curve in curves if curve.nodes == far.nodes), key=lambda c: c.latency)
    text = f"{far.collective} {far.where}: {_NAMES[quickest.backend]} takes "
    text += f"{format_seconds(quickest.latency)} for a small tensor"
    if far.bandwidth:
        text += f", and {'' if far is quickest else _NAMES[far.backend] + ' '}reaches {_rate(far)}"
    return text


def _span(limits: tuple[float, float]) -> float:
    return limits[1] / limits[0]


def _round_sizes(limits: tuple[float, float], most: int) -> list[int]:
    """Powers of two in this range, thinned out until their labels have room."""
    low, high = limits
    powers = [power for power in range(50) if low <= 2**power <= high]
    every = next(step for step in (1, 2, 4, 5, 10, 20) if sum(p % step == 0 for p in powers) <= most)
    return [2**power for power in powers if power % every == 0] or [round((low * high) ** 0.5)]


def _style(curve: Curve) -> dict[str, Any]:
    colour, across = _COLOURS[curve.backend], curve.nodes > 1
    return {
        "color": colour,
        "linestyle": "--" if across else "-",
        "linewidth": 1.5,
        "marker": _MARKERS[curve.backend],
        "markersize": 6.5 if across else 5,
        "markerfacecolor": "none" if across else colour,  # backends that share a link land on each other
    }


def _draw(time: Axes, rate: Axes, curve: Curve) -> None:
    smooth = np.geomspace(curve.sizes[0], curve.sizes[-1], 60)
    fitted = np.array([curve.predict(size) for size in smooth])
    line: dict[str, Any] = {**_style(curve), "marker": ""}
    marks: dict[str, Any] = {**_style(curve), "linestyle": ""}
    time.vlines(curve.sizes, curve.fastest, curve.slowest, color=line["color"], alpha=0.3, linewidth=1)
    time.plot(smooth, fitted, **line)
    time.plot(curve.sizes, curve.seconds, **marks)
    rate.plot(smooth, smooth * curve.traffic(1) / fitted, **line)
    rate.plot(curve.sizes, curve.bus_bandwidths, **marks)

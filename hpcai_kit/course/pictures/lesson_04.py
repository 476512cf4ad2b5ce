"""Pictures for lesson 04."""

import math
from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hpcai_kit.base.units import counted, format_seconds
from hpcai_kit.measure.compare import loss_gap
from hpcai_kit.measure.describe import collect
from hpcai_kit.measure.plots import look

_GRADIENTS_MIB, _LATENCY_S = 400, 100e-6


@look.styled()
def loss_curves(runs: Mapping[str, Any]) -> Figure:
    """Two runs' losses, the second drawn over the first."""
    wide, thin = both = collect(runs)
    figure = look.new_plot((8, 2.8), f"The two curves differ by at most {loss_gap(both):.3%}", both)
    axes = figure.subplots()
    for run, colour, width in (wide, look.SKY, 7), (thin, look.INK, 1.5):
        losses = [math.nan if loss is None else loss for loss in run.loss]
        axes.plot(range(1, len(losses) + 1), losses, color=colour, lw=width, label=run.label)
    axes.set(xlabel="step", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    return figure


@look.styled()
def error_curves(curves: Mapping[str, Mapping[int, float]], subject: str, *, worst: bool = False) -> Figure:
    """Held-out error against samples seen. The headline compares the last errors, or the worst."""
    scores = {label: max(c.values()) if worst else [*c.values()][-1] for label, c in curves.items()}
    low, *_, high = (
        f"{scores[label]:.3g} with “{label}”" for label in sorted(scores, key=scores.__getitem__)
    )
    headline = f"{subject} {'peaks' if worst else 'ends'} at {high} and {low}"
    figure = look.new_plot((10, 3.2), headline, [], how="Measured, in one process on the CPU, with one seed.")
    axes = figure.subplots()
    for label, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), marker="o", ms=4, label=label)
    axes.set(xlabel="samples seen", ylabel="held-out mean squared error")
    axes.legend()
    return figure


def all_reduce_spans(bucket_mib: float, bytes_per_s: float, backward_s: float) -> list[tuple[float, float]]:
    """(start, end) of each bucket. It leaves when backward has filled it and the network is free."""
    spans, filled, free = [], 0.0, 0.0
    while filled < _GRADIENTS_MIB:
        size = min(bucket_mib, _GRADIENTS_MIB - filled)
        filled += size
        start = max(free, backward_s * filled / _GRADIENTS_MIB)
        free = start + _LATENCY_S + 2 * size * 2**20 / bytes_per_s  # a ring sends a tensor nearly twice
        spans.append((start, free))
    return spans


@look.styled()
def overlap_on_paper(
    bucket_MiB: float = 100, network_GB_per_s: float = 12, backward_ms: float = 100
) -> Figure:
    spans = all_reduce_spans(bucket_MiB, network_GB_per_s * 1e9, backward_ms / 1000)
    exposed, busy = spans[-1][1] - backward_ms / 1000, sum(end - start for start, end in spans)
    headline = (
        f"{counted(len(spans), 'bucket')}: {format_seconds(exposed)} exposed, "
        f"of {format_seconds(busy)} of communication"
    )
    how = (
        f"Predicted, for {_GRADIENTS_MIB} MiB of gradients that appear evenly during backward, "
        f"on a large ring with a latency of {format_seconds(_LATENCY_S)} for each all-reduce."
    )
    key = look.swatches(look.PHASE_COLOURS, look.PHASE_NAMES, ["backward", "communication"])
    figure = look.new_plot((8.5, 1.9), headline, [], how=how, key=key)
    axes = figure.subplots()
    axes.broken_barh(
        [(0, backward_ms), (backward_ms, 1000 * exposed)], (0.7, 0.6), color=[look.BLUE, look.RED]
    )
    bars = [(1000 * start, 1000 * (end - start)) for start, end in spans]
    axes.broken_barh(bars, (-0.3, 0.6), **look.IN_FLIGHT)
    axes.set_yticks([0, 1], ["network", "device"])
    axes.set(xlabel="time (ms)", xlim=(0, max(2 * backward_ms, 1020 * spans[-1][1])))
    axes.grid(False, axis="y")
    return figure

"""Pictures for lesson 01."""

from collections.abc import Sequence
from statistics import median

from matplotlib.figure import Figure

from hpcai_kit.base.units import format_bytes, format_seconds
from hpcai_kit.course.pictures.memory_bars import stacked_bars
from hpcai_kit.measure.describe import origin
from hpcai_kit.measure.plots import look

_DEVICE_BYTES = 80 * 2**30
# What a block saves for each token, in widths: the inputs of two norms (2) and of the layers after them (2),
# queries, keys and values (3), attention's output (1), and the perceptron's middle before and after GELU (8).
_SAVED_WIDTHS = 16


@look.styled()
def stopwatch(returned: Sequence[float], finished: Sequence[float], device: str) -> Figure:
    """Each step's seconds, by a clock read before and after waiting for the device."""
    usual = median(finished[2:])
    headline = f"The first step takes {format_seconds(finished[0])}; later ones take {format_seconds(usual)}"
    figure = look.new_plot((8.5, 2.8), headline, [], how=f"{origin(device)}.")
    axes = figure.subplots()
    steps = range(1, len(finished) + 1)
    axes.bar(steps, [1000 * s for s in finished], 0.65, color=look.SKY, label="the device has finished")
    axes.plot(steps, [1000 * s for s in returned], "o", color=look.INK, label="Python has returned")
    axes.set(xlabel="step", ylabel="time (ms)", xticks=steps, ylim=(0, 1300 * max(finished)))
    axes.grid(False, axis="x")
    axes.legend(ncols=2, loc="upper right")
    return figure


def memory_on_paper(width: int = 2048, layers: int = 16, tokens: int = 2048, batch: int = 8) -> Figure:
    """A transformer trained in fp32 with AdamW, on one sample and on a batch."""
    parameters = 12 * width**2 * layers
    state = {"parameters": 4 * parameters, "gradients": 4 * parameters, "optimizer": 8 * parameters}
    per_sample = 4 * _SAVED_WIDTHS * width * layers * tokens
    rows = {f"batch of {size}": state | {"activations": size * per_sample} for size in (1, batch)}
    most = (_DEVICE_BYTES - 16 * parameters) // per_sample
    verdict = f"the largest batch is {most:,}" if most > 0 else "not even one sample fits"
    how = f"Predicted, for fp32 and AdamW, all kinds added up. Line: {format_bytes(_DEVICE_BYTES)}."
    return stacked_bars(rows, f"{parameters / 1e6:,.0f} million parameters: {verdict}", how, _DEVICE_BYTES)

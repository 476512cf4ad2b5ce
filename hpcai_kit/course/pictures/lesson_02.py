"""The stopwatch and the timeline of 02_data_parallel."""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from hpcai_kit.measure.describe import origin
from hpcai_kit.measure.plots import look

SHARED = ("forward", "backward")  # in every other phase, only the first device has anything to compute
_COLOURS = {
    "scatter": look.YELLOW,
    "replicate": look.ORANGE,
    "forward": look.SKY,
    "gather, loss": look.PINK,
    "backward": look.BLUE,
    "add gradients": look.RED,
    "optimizer": look.GREEN,
}
_WARM_UP = 2


class Stopwatch:
    """`with watch("forward"):` times one phase of a step, until all of the devices have finished it."""

    def __init__(self, devices: Sequence[str]) -> None:
        self.devices = [torch.device(device) for device in devices]
        self._seconds: dict[str, list[float]] = {}

    def _now(self) -> float:
        for device in self.devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        return time.perf_counter()

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = self._now()
        yield
        self._seconds.setdefault(phase, []).append(self._now() - start)

    def milliseconds(self) -> dict[str, float]:
        """Each phase's median, without the first steps if there were more."""
        return {phase: 1e3 * statistics.median(s[_WARM_UP:] or s) for phase, s in self._seconds.items()}


@look.styled()
def timeline(one: Stopwatch, several: Stopwatch) -> Figure:
    """A step on one device, above the same step on several."""
    alone, together = one.milliseconds(), several.milliseconds()
    total, count = sum(together.values()), len(several.devices)
    unshared = sum(ms for phase, ms in together.items() if phase not in SHARED)
    first = several.devices[0]
    where = (
        f"{origin(torch.cuda.get_device_name(first))}."
        if first.type == "cuda"
        else "Measured on the CPU: each device is a thread."
    )
    waiting = Patch(facecolor="white", edgecolor=look.GREY, hatch="xxx", label="not computing")
    figure = look.new_plot(
        (9.5, 1.2 + 0.45 * count),
        f"{count} devices run at {sum(alone.values()) / total:.2f}× the speed of one; "
        f"{unshared / total:.0%} of their step is not shared",
        [],
        how=f"{where} The median of each phase, until its slowest device has finished.",
        key=[*look.swatches(_COLOURS, {}, together), waiting],
    )
    axes = figure.subplots()
    rows = [-1.4, *range(count)]
    for row in rows:
        start = 0.0
        for phase, ms in (alone if row < 0 else together).items():
            if row <= 0 or phase in SHARED:
                axes.barh(row, ms, 0.75, start, color=_COLOURS.get(phase, look.GREY))
            else:
                axes.barh(row, ms, 0.75, start, color="white", edgecolor=look.GREY, hatch="xxx", linewidth=0)
            start += ms
    axes.set_yticks(rows, ["one device alone", *(f"device {i} of {count}" for i in range(count))])
    axes.set_xlabel("time in one step (ms)")
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    return figure

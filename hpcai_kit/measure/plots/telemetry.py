"""What each device was doing, over the time of a run."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from hpcai_kit.base.errors import KitError, UsageError
from hpcai_kit.base.units import counted
from hpcai_kit.measure.describe import origin
from hpcai_kit.measure.plots import look
from hpcai_kit.measure.telemetry.reading import (
    RankTelemetry,
    format_missing,
    missing_readings,
    read_telemetry,
)
from hpcai_kit.records import RunRecord

Series = list[tuple[float, float]]
_COLOURS = (look.BLUE, look.ORANGE, look.GREEN, look.RED, look.PINK, look.SKY, look.INK, look.GREY)
_SHORTEST_S = 0.05  # the kernel counts in ticks, so a rate over less than this is noise
_GPU_GAUGES = {  # a panel's title -> the key, and its scale
    "GPU utilisation, %": ("utilization", 100),
    "GPU memory, GiB": ("memory_bytes", 2**-30),
    "GPU power, W": ("power_w", 1),
    "GPU temperature, °C": ("temperature_c", 1),
    "GPU clock, MHz": ("sm_mhz", 1),
}
_CPU_RATES = {
    "Cores in use, with loader workers": ("cpu_s", "workers_cpu_s"),
    "Threads waiting for a core": ("wait_s", "workers_wait_s"),
    "CPU packages' power, W": ("cpu_energy_j",),
}
_CPU_GAUGES = {"Main memory, GiB": ("rss_bytes", 2**-30), "CPU temperature, °C": ("cpu_temperature_c", 1)}


@dataclass(frozen=True)
class _Device:
    label: str
    panels: dict[str, Series]


def _rates(rank: RankTelemetry, keys: tuple[str, ...]) -> Series:
    """Counters as their increase per second since the sample before."""
    totals: Series = []
    for sample in rank.samples:
        if sample.get(keys[0]) is not None and (not totals or sample["time"] - totals[-1][0] > _SHORTEST_S):
            totals.append((sample["time"], sum(sample.get(key) or 0 for key in keys)))
    rates = [(now, (b - a) / (now - then)) for (then, a), (now, b) in pairwise(totals)]
    return [(totals[0][0], rates[0][1]), *rates] if rates else []


def _gauges(rank: RankTelemetry, gauges: dict[str, Any], gpu: str | None = None) -> dict[str, Series]:
    return {
        title: [(time, value * scale) for time, value in rank.series(key, gpu=gpu)]
        for title, (key, scale) in gauges.items()
    }


def _of_gpu(rank: RankTelemetry, uuid: str) -> dict[str, Series]:
    held = [s for s in rank.gpu_samples(uuid) if s.get("throttle") is not None]
    throttled: Series = [(s["time"], 100 * max(s["throttle"].values(), default=0)) for s in held]
    return _gauges(rank, _GPU_GAUGES, uuid) | {"GPU throttled, % of the time": throttled}


def _devices(ranks: list[RankTelemetry]) -> list[_Device]:
    used, spare = [], []
    for rank in ranks:
        panels = _of_gpu(rank, rank.gpu) if rank.gpu else {}
        panels |= {title: _rates(rank, keys) for title, keys in _CPU_RATES.items()}
        used.append(_Device(f"rank {rank.rank}", panels | _gauges(rank, _CPU_GAUGES)))
        spare += [_of_gpu(rank, d["uuid"]) for d in rank.machine.get("devices", ()) if d["uuid"] != rank.gpu]
    return used + [_Device(f"spare GPU {number}", panels) for number, panels in enumerate(spare, 1)]


def _headline(ranks: list[RankTelemetry]) -> str:
    busy = [use for r in ranks if r.gpu and (use := r.mean("utilization", gpu=r.gpu)) is not None]
    cores = [use + (r.rate("workers_cpu_s") or 0) for r in ranks if (use := r.rate("cpu_s")) is not None]
    ends = [f"{f(busy):.0%}" if busy else f"{f(cores, default=0):.1f}" for f in (min, max)]
    span = " to ".join(dict.fromkeys(ends))
    return f"The GPUs were busy {span} of the time" if busy else f"Each rank used {span} cores on average"


@look.styled()
def plot_telemetry(run: Any) -> Figure:
    """Draw each device's utilisation, memory, power, temperature, throttling and CPU use over time.

    Args:
        run: a run. It may still be going, or have failed.

    Returns:
        A matplotlib Figure, whose footnote says where the numbers came from.

    Raises:
        KitError: if the runs did not measure this.
    """
    record = getattr(run, "record", run)
    if not isinstance(record, RunRecord):
        raise UsageError(f"plot_telemetry takes a run, as hk.launch gives it, not a {type(run).__name__}.")
    ranks = read_telemetry(record)
    if not any(_rates(rank, ("cpu_s",)) for rank in ranks):
        raise KitError(
            f"Run {record.id} has no telemetry to draw: it has not run for half a second, "
            "or HPCAI_TELEMETRY was 0."
        )
    devices = _devices(ranks)
    titles = list(dict.fromkeys(title for d in devices for title, series in d.panels.items() if series))
    times = [sample["time"] for rank in ranks for sample in rank.samples]
    began, span = min(times), max(times) - min(times)
    unit, scale = ("seconds", 1) if span < 600 else ("minutes", 60) if span < 36_000 else ("hours", 3600)

    names = {(record.last(rank.rank, "started") or {}).get("device_name") for rank in ranks} - {None}
    how = f"{origin(', '.join(sorted(map(str, names))))}, {counted(len(ranks), 'rank')}."
    how = " ".join([how, *format_missing(missing_readings(ranks))])
    as_lines = len(devices) <= len(_COLOURS)
    key = [Line2D([], [], color=c, label=d.label) for d, c in zip(devices, _COLOURS, strict=False)]
    columns = 3 if len(titles) in (3, 9) or len(titles) > 10 else 2
    rows = -(-len(titles) // columns)
    how += "" if as_lines else " Rows: the ranks' devices in order, then any spare GPUs."
    figure = look.new_plot((10.5, 0.5 + 1.9 * rows), _headline(ranks), [], how=how, key=key * as_lines)
    for index, title in enumerate(titles):
        axes = figure.add_subplot(rows, columns, index + 1)
        shown = [np.array(d.panels.get(title) or np.empty((0, 2))) - (began, 0) for d in devices]
        (_lines if as_lines else _rows)(axes, [series / (scale, 1) for series in shown], span / scale)
        axes.set_title(title, size=11)
        axes.set_xlim(0, span / scale)
        if index + columns >= len(titles):
            axes.set_xlabel(unit)
    return figure


def _lines(axes: Axes, shown: list[np.ndarray], span: float) -> None:
    """A sample stands for the time since the one before it, so the lines are steps."""
    for series, colour in zip(shown, _COLOURS, strict=False):
        axes.step(*series.T, where="pre", color=colour, lw=1.5, alpha=0.85, clip_on=False)
    axes.set_ylim(0, 1.12 * max(series[:, 1].max(initial=0) for series in shown) or 1)


def _rows(axes: Axes, shown: list[np.ndarray], span: float) -> None:
    """Too many devices for lines: each is a row of colour, blank where it has no samples."""
    moments = np.linspace(0, span, 400)
    image = np.full((len(shown), len(moments)), np.nan)
    for row, series in zip(image, shown, strict=True):
        if len(series):
            inside = (series[0, 0] <= moments) & (moments <= series[-1, 0])
            row[inside] = series[np.searchsorted(series[:, 0], moments[inside]), 1]
    extent = 0, span, len(shown) - 0.5, -0.5
    drawn = axes.imshow(image, aspect="auto", interpolation="nearest", extent=extent, vmin=0)
    axes.figure.colorbar(drawn, ax=axes, pad=0.02)
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.set_ylabel("device")
    axes.grid(False)

"""Drawings for 08_multi_node."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from hpcai_kit.base.units import counted, format_seconds, number
from hpcai_kit.measure.plots import look

GPUS, CORES = 4, 32  # of one node
_COLOURS = (look.BLUE, look.ORANGE, look.GREEN, look.PINK)
_IDLE = "#E6E6E6"


@look.styled()
def request(nodes: int = 2, ntasks_per_node: int = 4, cpus_per_task: int = 1, hours: int = 3) -> Figure:
    cores = ntasks_per_node * cpus_per_task
    fits = cores <= CORES
    title = (
        f"{counted(nodes * ntasks_per_node, 'rank')} use {nodes * ntasks_per_node} of {nodes * GPUS} GPUs "
        f"and {nodes * cores} of {nodes * CORES} cores; it may cost {nodes * GPUS * hours} GPU-hours"
        if fits
        else f"This can never start: it needs {cores} cores on a node that has {CORES}"
    )
    how = f"A request for whole nodes of {GPUS} GPUs and {CORES} cores. What is grey stands idle."
    figure = look.new_plot((8.5, 0.2 + 0.95 * nodes), title, [], how=how)
    axes = figure.subplots()
    width = CORES // GPUS
    for node in range(nodes):
        for gpu in range(GPUS):
            used = fits and gpu < ntasks_per_node
            colour = _COLOURS[gpu] if used else _IDLE
            axes.add_patch(Rectangle((gpu * width, node - 0.4), width - 0.2, 0.48, color=colour))
            text = f"GPU {gpu}: " + (f"rank {node * ntasks_per_node + gpu}" if used else "idle")
            ink = "white" if used else look.MUTED
            axes.text(
                (gpu + 0.5) * width, node - 0.16, text, ha="center", va="center", color=ink, weight="bold"
            )
        for core in range(CORES):
            colour = _COLOURS[core // cpus_per_task] if fits and core < cores else _IDLE
            axes.add_patch(Rectangle((core, node + 0.16), 0.8, 0.2, color=colour))
        axes.text(CORES + 0.1, node + 0.26, "cores", va="center", color=look.MUTED)
    axes.set(xlim=(-0.2, CORES + 2.2), ylim=(nodes - 0.5, -0.5), frame_on=False, xticks=[])
    axes.set_yticks(range(nodes), [f"node {node}" for node in range(nodes)])
    axes.tick_params(length=0)
    axes.grid(False)
    return figure


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{number(seconds / size)} {unit}"
    return format_seconds(seconds)


@look.styled()
def bars(seconds: Mapping[str, float], title: str, how: str) -> Figure:
    figure = look.new_plot((8.5, 0.3 + 0.45 * len(seconds)), title, [], how=how)
    axes = figure.subplots()
    most = max(seconds.values())
    colours = [look.ORANGE if value == most else look.BLUE for value in seconds.values()]
    drawn = axes.barh(list(seconds), list(seconds.values()), color=colours, height=0.62)
    axes.bar_label(drawn, [_duration(value) for value in seconds.values()], padding=5)
    axes.set(xticks=[], xlim=(0, 1.15 * max(seconds.values())), frame_on=False)
    axes.tick_params(length=0)
    axes.invert_yaxis()
    axes.grid(False)
    return figure


def timings(by_rank: Sequence[Mapping[str, Sequence[float]]], title: str, where: str) -> Figure:
    """Each rank gives its repeated timings by label. The slowest counts, since the others wait for it."""
    seconds = {
        label: float(np.median(np.max([rank[label] for rank in by_rank], axis=0))) for label in by_rank[0]
    }
    return bars(seconds, title, f"Measured {where}: the slowest of {len(by_rank)} ranks, median of repeats.")

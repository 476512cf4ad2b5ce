"""Benchmark reports side by side: in total, per device and per joule."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from hpcai_kit.base.units import number
from hpcai_kit.benchmark.report import Report, Spread
from hpcai_kit.measure.describe import origin
from hpcai_kit.measure.plots import look


@look.styled()
def plot_reports(reports: Sequence[Report], headline: str) -> Figure:
    panels: dict[str, list[Spread | None]] = {
        "Sequences/s in total": [report.sequences_per_s for report in reports],
        "Sequences/s per device": [report.sequences_per_s_per_device for report in reports],
        "Joules per sequence": [report.joules_per_sequence for report in reports],
    }
    origins = dict.fromkeys(f"{origin(r.device_name or r.device, r.source)}." for r in reports)
    how = " ".join(["Bars: the median repeat. Whiskers: the slowest and the fastest.", *origins])
    how += " Hatched: emulated." if any(report.stand_in for report in reports) else ""
    figure = look.new_plot((10, 0.9 + 0.5 * len(reports)), headline, [], how=how)
    grid = figure.subplots(1, len(panels), sharey=True)
    colours = look.BLUE, look.GREEN, look.ORANGE
    for axes, (title, spreads), colour in zip(grid, panels.items(), colours, strict=True):
        most = max((spread.high for spread in spreads if spread), default=1)
        for row, (report, spread) in enumerate(zip(reports, spreads, strict=True)):
            if spread is None:
                axes.text(0.03 * most, row, "not measured", color=look.MUTED, va="center")
                continue
            whiskers = [[spread.median - spread.low], [spread.high - spread.median]]
            axes.barh(
                row,
                spread.median,
                0.6,
                xerr=whiskers if len(report.repeats) > 1 else None,
                capsize=3,
                color=colour,
                hatch=look.EMULATED_HATCH if report.stand_in else None,
            )
            axes.text(spread.high + 0.03 * most, row, number(spread.median), va="center")
        axes.set(title=title, xlim=(0, 1.3 * most), ylim=(len(reports) - 0.5, -0.5))
        axes.grid(False, axis="y")
        if not any(spreads):
            axes.set_xticks([])
    grid[0].set_yticks(range(len(reports)), [look.short(report.label) for report in reports])
    return figure

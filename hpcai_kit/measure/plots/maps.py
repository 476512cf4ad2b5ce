"""What the downscaler was given, what it made of it, and the truth."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from hpcai_kit.base.errors import UsageError
from hpcai_kit.measure.describe import collect
from hpcai_kit.measure.plots import look

_PANELS = {"coarse": "Coarse input", "predicted": "Predicted", "true": "True"}


@look.styled()
def plot_maps(run: Any) -> Figure:
    """Draw the coarse, predicted and true map of one held-out sample, on one colour scale.

    Args:
        run: a run or summary of a workload that has `maps`.

    Returns:
        A matplotlib Figure, whose footnote says where the numbers came from.

    Raises:
        KitError: if the runs did not measure this.
    """
    summary = next((summary for summary in reversed(collect(run)) if summary.maps), None)
    if summary is None or summary.maps is None:
        raise UsageError('This run has no maps. The climate workload makes them: hk.train("climate").')
    fields = {name: np.array(summary.maps[name], dtype=float) for name in _PANELS}  # None becomes NaN
    units = summary.maps.get("units") or ""
    known = np.concatenate([fields[name][np.isfinite(fields[name])] for name in ("coarse", "true")])
    low, high = (known.min(), known.max()) if known.size else (0, 1)
    if low < 0 < high:  # an anomaly of both signs: white is zero
        colours, low, high = "RdBu_r", -max(-low, high), max(-low, high)
    else:
        colours = "YlOrRd" if high > 0 else "Blues_r"

    errors = (fields["predicted"] - fields["true"])[np.isfinite(fields["true"])]
    headline = (
        f"The prediction is off by {np.sqrt(np.mean(errors**2)):.3g} {units} (RMSE) on this held-out map"
    )
    if not errors.size or not np.isfinite(errors).all():
        headline = "The prediction is not finite on this held-out map"
    rows, columns = fields["true"].shape
    figure = look.new_plot((10.5, 0.6 + 3 * min(rows / columns, 1.5)), headline, [summary])
    grid = figure.subplots(1, 3)
    palette = matplotlib.colormaps[colours].with_extremes(bad=look.GREY)
    for axes, (name, title) in zip(grid, _PANELS.items(), strict=True):
        extent = 0, columns, 0, rows
        image = axes.imshow(fields[name], palette, vmin=low, vmax=high, origin="lower", extent=extent)
        axes.set(title=f"{title}, {fields[name].shape[0]} × {fields[name].shape[1]}", xticks=[], yticks=[])
        axes.spines[:].set_visible(True)
    label = look.short(summary.maps.get("quantity") or "", 30) + (f" ({units})" if units else "")
    figure.colorbar(image, ax=grid, shrink=0.9, pad=0.02).set_label(label, size=9)
    return figure

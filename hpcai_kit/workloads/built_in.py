"""The built-in workloads. To add one, give it a line in `BUILT_IN`."""

import os
import pkgutil
from collections.abc import Sequence
from dataclasses import replace

from hpcai_kit.base.checks import require_count
from hpcai_kit.base.errors import UsageError
from hpcai_kit.workloads.definition import BuiltIn, Workload

BUILT_IN = {  # each module has a `BUILT_IN`, and is imported on first use
    "climate": "hpcai_kit.workloads.climate",
    "gpt": "hpcai_kit.workloads.gpt",
    "bert": "hpcai_kit.benchmark.bert",
    "dlrm": "hpcai_kit.dlrm.model",
}


def built_in_named(name: str) -> BuiltIn:
    if not isinstance(name, str) or name not in BUILT_IN:
        raise UsageError(f"There is no workload named {name!r}. Choose from: {', '.join(BUILT_IN)}.")
    found: BuiltIn = pkgutil.resolve_name(f"{BUILT_IN[name]}:BUILT_IN")
    return found


def workload(
    name: str,
    size: str = "tiny",
    *,
    data: str | os.PathLike[str] | None = None,
    variable: str | None = None,
    label: str | None = None,
    categories: str | Sequence[str] = (),
    ignore: str | Sequence[str] = (),
    width: int | None = None,
    depth: int | None = None,
) -> Workload:
    """The "climate" downscaler, a byte-level "gpt", "bert" or the recommender "dlrm", ready for any loop.

    `size` is "tiny", "small", "medium", "large", "xlarge" or "7b"; `width` and `depth` override its shape.
    `data` is your own NetCDF file (with `variable`, if it holds several), text file or table.
    A table's `label` column is predicted, its `categories` are not read as numbers, and `ignore` is left out.

        climate = hk.workload("climate")
        model = climate.model()                      # a plain nn.Module; its layers are model.blocks
        loss = climate.loss(model, climate.batch())  # or batches from DataLoader(climate.data)
        climate.evaluate(model)                      # {"rmse": ..., "bicubic_rmse": ...}
    """
    built_in = built_in_named(name)
    if size not in built_in.sizes:
        raise UsageError(f"{name} has no size {size!r}. Choose from: {', '.join(built_in.sizes)}.")
    shape = {key: value for key, value in (("width", width), ("depth", depth)) if value is not None}
    for key, value in shape.items():
        require_count(key, value)
    given = {"variable": variable, "label": label, "categories": categories or None, "ignore": ignore or None}
    options = {key: value for key, value in given.items() if value is not None}
    for key in options:
        if key not in built_in.options:
            owners = " and ".join(other for other in BUILT_IN if key in built_in_named(other).options)
            raise UsageError(f"`{key}` belongs to {owners}, not to {name}.")
    return built_in.make(replace(built_in.sizes[size], **shape), data, **options)

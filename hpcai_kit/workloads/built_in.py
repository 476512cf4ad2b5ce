"""The built-in workloads. To add one, give it a line in `BUILT_IN`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hpcai_kit.errors import UsageError
from hpcai_kit.workloads import bert, climate, dlrm, gpt
from hpcai_kit.workloads.definition import Workload, require_count
from hpcai_kit.workloads.squad import LENGTH


@dataclass(frozen=True)
class BuiltIn:
    make: Callable[..., Workload]  # of a size, the user's data or None, and the options that were given
    sizes: dict[str, Any]  # "tiny", "small", "medium" and "large" at least; each has a width and a depth
    options: tuple[str, ...] = ()
    sequence: Callable[[Any], int] | None = None  # a transformer's tokens per sample, at a size


BUILT_IN = {
    "climate": BuiltIn(climate.climate, climate.SIZES, ("variable",), climate.sequence),
    "gpt": BuiltIn(gpt.gpt, gpt.SIZES, sequence=gpt.sequence),
    "bert": BuiltIn(bert.bert, bert.SIZES, sequence=lambda size: LENGTH),
    "dlrm": BuiltIn(dlrm.dlrm, dlrm.SIZES, ("label", "categories", "ignore")),
}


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
    if not isinstance(name, str) or name not in BUILT_IN:
        raise UsageError(f"There is no workload named {name!r}. Choose from: {', '.join(BUILT_IN)}.")
    built_in = BUILT_IN[name]
    if size not in built_in.sizes:
        raise UsageError(f"{name} has no size {size!r}. Choose from: {', '.join(built_in.sizes)}.")
    shape = {key: value for key, value in (("width", width), ("depth", depth)) if value is not None}
    for key, value in shape.items():
        require_count(key, value)
    given = {"variable": variable, "label": label, "categories": categories or None, "ignore": ignore or None}
    options = {key: value for key, value in given.items() if value is not None}
    for key in options:
        if key not in built_in.options:
            owners = " and ".join(other for other, entry in BUILT_IN.items() if key in entry.options)
            raise UsageError(f"`{key}` belongs to {owners}, not to {name}.")
    return built_in.make(replace(built_in.sizes[size], **shape), data, **options)

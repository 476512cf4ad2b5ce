"""One variable of a NetCDF file as (time, latitude, longitude), however the file lays it out."""

import os
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hpcai_kit.base.errors import UsageError

# How each axis is recognised: by its name, or by its CF `standard_name`, `axis` or `units`.
_AXES = {
    "time": {"time", "valid_time", "time_counter", "times", "date", "t"},
    "latitude": {"latitude", "lat", "lats", "rlat", "grid_latitude", "south_north", "y", "degrees_north"},
    "longitude": {"longitude", "lon", "lons", "rlon", "grid_longitude", "west_east", "x", "degrees_east"},
}
_ALL = slice(None)


class MapSeries:
    """Reads windows of maps. Time runs forwards, rows northwards and columns eastwards.

    The netCDF4 library unpacks integers and masks missing values. Dates are never decoded, only put in
    order, so every calendar works.
    """

    def __init__(self, path: Path, variable: str | None = None) -> None:
        self.path = path.resolve()  # a rank may start in another folder
        self._open: tuple[int, Any] | None = None
        try:
            self._describe(self._file(), variable)
        except BaseException:
            self.close()
            raise

    def _describe(self, file: Any, wanted: str | None) -> None:
        if file.data_model.startswith("NETCDF3"):  # where such a file ends early, the library reads zeros
            promised = sum(v.size * v.dtype.itemsize for v in file.variables.values())
            if self.path.stat().st_size < promised:
                raise UsageError(
                    f"{self.path} was cut short: its header promises {promised:,} bytes of data."
                )
        self.name = _choose_variable(file, wanted, self.path)
        variable = file.variables[self.name]
        self.quantity = str(getattr(variable, "long_name", self.name))
        self.units = str(getattr(variable, "units", ""))
        self._roles = _roles(file, variable)
        lengths = dict(zip(self._roles, variable.shape, strict=True))
        for dimension, role, length in zip(variable.dimensions, self._roles, variable.shape, strict=True):
            if (role is None and length != 1) or (role is not None and self._roles.count(role) > 1):
                raise UsageError(
                    f"{self} has {length} values along {dimension!r}, beside time and the grid. "
                    f"Keep one, as with xarray's .isel({dimension}=0), and save that."
                )
        self.times, self.rows, self.columns = (lengths[axis] for axis in _AXES)
        dimensions = dict(zip(self._roles, variable.dimensions, strict=True))
        self._backwards = {axis for axis in _AXES if self._runs_backwards(file, axis, dimensions[axis])}

    def _runs_backwards(self, file: Any, axis: str, dimension: str) -> bool:
        coordinate = file.variables.get(dimension)
        if coordinate is None or coordinate.ndim != 1 or not _numeric(coordinate):
            return False
        values = np.ma.filled(coordinate[:].astype(np.float64), np.nan)
        if axis == "longitude" and np.abs(values).max(initial=0) <= 360:
            values = np.unwrap(values, period=360)  # 350, 355, 0, 5 runs eastwards
        change = np.diff(values)
        if not ((change > 0).all() or (change < 0).all()):
            raise UsageError(
                f"In {self.path}, {dimension!r} is out of order, or repeats or lacks a value. "
                f"Fix it, as with xarray's .drop_duplicates({dimension!r}).sortby({dimension!r})."
            )
        return bool((change < 0).any())

    def read(self, times: slice, rows: slice = _ALL, columns: slice = _ALL) -> Tensor:
        """(times, rows, columns) in float64, with NaN where there is no data."""
        window: dict[str | None, slice | int] = {None: 0}
        lengths = (self.times, self.rows, self.columns)
        for axis, part, length in zip(_AXES, (times, rows, columns), lengths, strict=True):
            start, stop, _ = part.indices(length)
            window[axis] = (
                slice(length - stop, length - start) if axis in self._backwards else slice(start, stop)
            )
        try:
            stored = self._file().variables[self.name][tuple(window[role] for role in self._roles)]
        except (OSError, RuntimeError) as error:
            raise UsageError(f"{self} cannot be read; the file may be damaged ({error}).") from None
        values = torch.from_numpy(np.ma.filled(stored.astype(np.float64), np.nan))
        order = [role for role in self._roles if role is not None]
        values = values.permute([order.index(axis) for axis in _AXES])
        values = values.flip([i for i, axis in enumerate(_AXES) if axis in self._backwards])
        return torch.where(values.isfinite(), values, torch.nan).contiguous()

    def _file(self) -> Any:
        """Each process opens the file for itself: a handle does not survive a loader's fork."""
        if self._open is None or self._open[0] != os.getpid():
            import netCDF4

            try:
                self._open = os.getpid(), netCDF4.Dataset(self.path)
            except OSError as error:
                raise UsageError(
                    f"{self.path} cannot be read as NetCDF ({error.strerror}). "
                    "Unpack it if it is zipped, or convert it if it is GRIB."
                ) from None
        return self._open[1]

    def close(self) -> None:
        if self._open is not None:
            self._open[1].close()
        self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_open": None}

    def __str__(self) -> str:
        return f"{self.name!r} in {self.path}"


def _numeric(variable: Any) -> bool:
    return getattr(variable.dtype, "kind", "") in ("f", "i", "u")


def _roles(file: Any, variable: Any) -> list[str | None]:
    """Which axis each of a variable's dimensions is; None for any other, and for any of length one."""

    def role(dimension: str) -> str | None:
        coordinate = file.variables.get(dimension)
        marks = [
            dimension,
            *(str(getattr(coordinate, key, "")) for key in ("standard_name", "axis", "units")),
        ]
        found = (axis for mark in marks for axis, names in _AXES.items() if mark.lower() in names)
        return next(found, "time" if " since " in marks[-1] else None)

    roles = {d: role(d) if n != 1 else None for d, n in zip(variable.dimensions, variable.shape, strict=True)}
    # A curvilinear grid has plain indices, such as (j, i), and a latitude and a longitude for each cell.
    for name, coordinate in file.variables.items():
        is_grid = coordinate.ndim == 2 and all(roles.get(d, "") is None for d in coordinate.dimensions)
        if is_grid and (role(name) == "latitude" or name.lower().endswith(("lat", "latitude"))):
            roles |= dict(zip(coordinate.dimensions, ("latitude", "longitude"), strict=True))
    return [roles[dimension] for dimension in variable.dimensions]


def _choose_variable(file: Any, wanted: str | None, path: Path) -> str:
    usable = [
        name for name, v in file.variables.items() if _numeric(v) and set(_AXES) <= set(_roles(file, v))
    ]
    if wanted in usable or (wanted is None and len(usable) == 1):
        return str(wanted or usable[0])
    if not usable:
        found = "; ".join(
            f"{name}({', '.join(f'{d}={n}' for d, n in zip(v.dimensions, v.shape, strict=True))})"
            for name, v in file.variables.items()
            if v.ndim > 1
        )
        raise UsageError(
            f"{path} has no variable along time, latitude and longitude. It holds: {found or 'no maps'}."
        )
    problem = "holds several variables" if wanted is None else f"has no series of maps named {wanted!r}"
    raise UsageError(f"{path} {problem}. Choose with variable= or --variable: {', '.join(usable)}.")

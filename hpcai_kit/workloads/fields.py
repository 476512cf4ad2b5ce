"""From a series of maps to pairs of coarse and fine anomalies, for training and held out."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from hpcai_kit.base.errors import UsageError
from hpcai_kit.workloads.netcdf import MapSeries

FACTOR = 4  # a coarse cell is the mean of 4 x 4 fine ones
SHARED_YEARS = 140  # the two Met Office scenarios are one simulation until the year 2000
LONGEST_SIDE = 64  # a larger map is cut into tiles: attention costs the square of the number of patches
IN_MEMORY_CELLS = 2**22  # up to 16 MiB is read at once; more is read sample by sample
MAX_CELLS_A_MAP = 2**24  # the mean map travels to every rank

Pair = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Fields:
    train: Dataset[Any]
    held_out: Dataset[Any]
    grid: tuple[int, int]  # of one fine sample
    scale: float  # one standard deviation, in `units`
    quantity: str
    units: str


def coarsen(fine: Tensor) -> Tensor:  # (..., 1, rows, columns)
    """Block means. A block without data takes its neighbours' mean, which is fair to the baselines."""
    coarse = F.pixel_unshuffle(fine, FACTOR).nanmean(-3, keepdim=True)
    for _ in range(2):  # bicubic interpolation reaches two cells
        known = ~coarse.isnan()
        if known.all():
            break
        around = F.avg_pool2d(coarse.nan_to_num(), 3, 1, 1) / F.avg_pool2d(known.float(), 3, 1, 1)
        coarse = torch.where(known, coarse, around)
    return coarse.nan_to_num()


def met_office_fields() -> Fields:
    """Yearly air temperature over North America: trained on scenario A1B, tested on E1's own years.

    Met Office data from the `iris-sample-data` package, under the Open Government Licence.
    """
    import iris_sample_data

    def years(scenario: str) -> Tensor:  # (240, 1, 36, 48), from 37 x 49
        with MapSeries(Path(iris_sample_data.path) / f"{scenario}_north_america.nc") as series:
            return series.read(slice(None), slice(0, 36), slice(0, 48))[:, None]

    train, held_out = years("A1B"), years("E1")[SHARED_YEARS:]
    mean = train.mean(0)
    scale = (train - mean).std().item()
    train, held_out = (((part - mean) / scale).float() for part in (train, held_out))
    return Fields(
        TensorDataset(coarsen(train), train),
        TensorDataset(coarsen(held_out), held_out),
        grid=(36, 48),
        scale=scale,
        quantity="air temperature",
        units="K",
    )


class Tiles(Dataset[Pair]):
    """Every tile of some of a file's maps, read when it is asked for."""

    def __init__(self, series: MapSeries, times: range, mean: Tensor, scale: float) -> None:
        self.series, self.times, self.mean, self.scale = series, times, mean, scale
        self.grid = height, width = _tile_side(series.rows), _tile_side(series.columns)
        every = [
            (slice(row, row + height), slice(column, column + width))
            for row in range(0, series.rows, height)
            for column in range(0, series.columns, width)
        ]
        self.windows = [window for window in every if not mean[window].isnan().all()]

    def __len__(self) -> int:
        return len(self.times) * len(self.windows)

    def __getitem__(self, index: int) -> Pair:
        time, window = self.times[index // len(self.windows)], self.windows[index % len(self.windows)]
        return self._pair(self.series.read(slice(time, time + 1), *window), window)

    def _pair(self, values: Tensor, window: tuple[slice, slice]) -> Pair:
        fine = ((values - self.mean[window]) / self.scale).float()
        # A tile at the edge is filled up with "no data", so no cell of the file is dropped.
        fine = F.pad(
            fine, (0, self.grid[1] - fine.shape[-1], 0, self.grid[0] - fine.shape[-2]), value=math.nan
        )
        return coarsen(fine), fine

    def in_memory(self) -> TensorDataset:
        """The same samples in the same order, from one read."""
        maps = self.series.read(slice(self.times.start, self.times.stop))[:, None]
        pairs = [self._pair(maps[:, :, rows, columns], (rows, columns)) for rows, columns in self.windows]
        return TensorDataset(*(torch.stack(side, 1).flatten(0, 1) for side in zip(*pairs, strict=True)))


def _tile_side(cells: int) -> int:
    tiles = math.ceil(cells / LONGEST_SIDE)
    return FACTOR * math.ceil(cells / tiles / FACTOR)


def _spread(total: int, most: int) -> list[int]:
    """Up to `most` indices, evenly spaced. Random jitter keeps a daily or yearly cycle from aliasing."""
    if total <= most:
        return list(range(total))
    edges = torch.arange(most + 1) * total // most
    jitter = torch.rand(most, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    indices: list[int] = (edges[:-1] + (jitter * edges.diff()).long()).tolist()
    return indices


def _mean_and_scale(series: MapSeries, times: int) -> tuple[Tensor, float]:
    """From the training maps alone, and from only so many of them, so that a large file starts quickly."""
    count, mean, squares = torch.zeros(3, series.rows, series.columns, dtype=torch.float64)
    for time in _spread(times, min(256, max(8, 2**25 // mean.numel()))):
        values = series.read(slice(time, time + 1))[0]
        count += ~values.isnan()
        change = (values - mean).nan_to_num()  # Welford's running mean and variance
        mean += change / count.clamp(min=1)
        squares += change * (values - mean).nan_to_num()
    if not count.any():
        raise UsageError(f"{series} holds no data in its first {times} maps: every value is missing.")
    scale = (squares.sum() / count.sum()).sqrt().item()
    if scale == 0:
        raise UsageError(f"{series} does not change with time, so there is nothing to learn.")
    return torch.where(count > 0, mean, torch.nan), scale


def user_fields(path: Path, variable: str | None) -> Fields:
    """Train on the first four fifths of a file's time steps, and hold out the last fifth."""
    with MapSeries(path, variable) as series:
        cells = series.rows * series.columns
        if series.times < 5 or min(series.rows, series.columns) < 2 * FACTOR:
            raise UsageError(
                f"{series} has {series.times} maps of {series.rows} x {series.columns} cells. "
                f"Downscaling needs at least 5 maps of {2 * FACTOR} x {2 * FACTOR}."
            )
        if cells > MAX_CELLS_A_MAP:
            raise UsageError(
                f"{series} has {cells:,} cells a map; the limit is {MAX_CELLS_A_MAP:,}. Cut out a region."
            )
        split = series.times - series.times // 5
        mean, scale = _mean_and_scale(series, split)
        later = (series.read(slice(time, time + 1))[0] for time in range(split, series.times))
        if all((values - mean).isnan().all() for values in later):
            raise UsageError(
                f"The last {series.times - split} maps of {series} are held out for evaluation, but have no "
                "data. Drop the empty maps, as with xarray's .dropna(..., how='all'), and save the rest."
            )
        parts = [Tiles(series, times, mean, scale) for times in (range(split), range(split, series.times))]
        small = series.times * cells <= IN_MEMORY_CELLS
        train, held_out = (part.in_memory() if small else part for part in parts)
        return Fields(train, held_out, parts[0].grid, scale, series.quantity, series.units)

"""Clipping a gradient that torch cannot clip, because its parts are on different ranks, or are sparse."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from hpcai_kit.measure.torch_private import local_tensors


@torch.no_grad()
def clip_over_ranks(
    gradients: list[tuple[Tensor, float]], scaler: torch.GradScaler, norm: float | None
) -> None:
    """Every rank calls this. Each gradient comes with the number of ranks that hold those same values.

    If one rank has overflowed in fp16, every rank's gradients become NaN, so that all of them skip the step.
    """
    if norm is None and not scaler.is_enabled():
        return
    squares = []
    for gradient, copies in gradients:
        # Over the listings of one row, values × total adds up to total².
        square = torch.mul(*row_totals(gradient)[1:]).sum() if gradient.is_sparse else gradient.norm() ** 2
        squares.append(square / copies)
    total = torch.stack(squares).sum()
    dist.all_reduce(total)
    unscaled = total.sqrt() / scaler.scale(torch.ones_like(total))
    factor = ((norm or math.inf) / (unscaled + 1e-6)).clamp(max=1) + 0 * total
    for gradient, _ in gradients:
        listed_values(gradient).mul_(factor)


def listed_values(gradient: Tensor) -> Tensor:
    """The numbers that a gradient stores, to change in place."""
    return local_tensors(gradient)[-1]


def row_totals(gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A sparse gradient's rows, its values, and for each listing the sum of all listings of that row.

    A row that was read twice is listed twice. `coalesce` merges the two, but the host must then wait for a
    GPU to say how many rows are left. So on a GPU both listings stay, and both get the row's total.
    """
    if gradient.is_cpu:
        gradient = gradient.coalesce()
    (rows,), values = local_tensors(gradient)
    if gradient.is_coalesced():
        return rows, values, values
    slots = torch.searchsorted(rows.sort().values, rows)  # equal rows get the same slot
    return rows, values, torch.zeros_like(values).index_add_(0, slots, values).index_select(0, slots)

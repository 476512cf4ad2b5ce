"""On CUDA the caching allocator has the last word: on the peak, and on when memory runs out."""

import operator
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hpcai_kit.measure.torch_private.flight_recorder import collective_counts

# The allocator reserves 20 MiB at a time for each stream, and FSDP has five streams.
_SEGMENT_ENDS = 128 * 2**20


@contextmanager
def limited(device: torch.device, budget: int) -> Iterator[None]:
    """Make the allocator refuse to grow past `budget` bytes, and the unused ends of its segments."""
    before = torch.cuda.get_per_process_memory_fraction(device)
    share = (budget + _SEGMENT_ENDS) / torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(share, before), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)


def await_finished_collectives(seconds: float = 5) -> None:
    """NCCL holds a finished collective's tensors until its watchdog thread has noticed, up to 0.1 s later.

    DDP replaces its buckets in the second step. Without this wait, that step's peak would include both sets.
    """
    deadline = time.monotonic() + seconds
    while operator.gt(*collective_counts()) and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(0.01)  # the watchdog counts a collective just before it lets go


def with_allocator_peak(statement: dict[str, Any], peak: int) -> dict[str, Any]:
    """What the allocator holds beyond the tensors seen (workspaces, rounding, data) is "other"."""
    unseen = peak - statement["peak_bytes"]

    def topped_up(by_kind: dict[str, int]) -> dict[str, int]:
        return by_kind | {"other": max(by_kind["other"] + unseen, 0)}

    return statement | {
        "peak_bytes": peak,
        "at_peak": topped_up(statement["at_peak"]),
        "largest": topped_up(statement["largest"]),
        "points": [[*point[:-1], max(point[-1] + unseen, 0)] for point in statement["points"]],
    }

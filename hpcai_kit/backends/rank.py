"""Timing collectives by message size, inside a rank."""

import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

_LONGEST = 0.25  # seconds; once a message takes this long, larger ones would teach nothing more
_PER_SIZE = 0.05  # seconds of repeats


def _prepare(collective: str, size: int, device: torch.device) -> Callable[[], object]:
    ranks = dist.get_world_size()
    whole, part = torch.zeros(size // 4, device=device), torch.zeros(size // 4 // ranks, device=device)
    # The first two were renamed in torch 2.13.
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    received = torch.empty_like(whole)
    return {
        "all_gather": lambda: gather(whole, part),
        "reduce_scatter": lambda: scatter(part, whole),
        "all_reduce": lambda: dist.all_reduce(whole),
        "all_to_all": lambda: dist.all_to_all_single(received, whole),
        "broadcast": lambda: dist.broadcast(whole, 0),
    }[collective]


def _time(call: Callable[[], object], repeats: int, device: torch.device) -> list[float]:
    """Each repeat's time on its slowest rank, which is the same list on every rank."""
    seconds, token = [], torch.zeros(1, device=device)
    for _ in range(repeats):
        dist.all_reduce(token)  # line the ranks up
        token.item()  # reading a value waits for a GPU
        began = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    slowest = torch.tensor(seconds, device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.tolist()


def time_collective(collective: str, sizes: Sequence[int], device: torch.device) -> dict[int, list[float]]:
    """The repeats' seconds for each size in bytes. Sizes are rounded up to divide among the ranks."""
    times, unit = {}, 4 * dist.get_world_size()
    for size in sorted({-(-size // unit) * unit for size in sizes}):
        call = _prepare(collective, size, device)
        (warm_up,) = _time(call, 1, device)
        times[size] = _time(call, max(3, min(25, int(_PER_SIZE / warm_up))), device)
        if min(times[size]) > _LONGEST:
            break
    return times

"""What each rank times for a calibration: single kernels, collectives, and a few layers on random tokens.

All ranks work at once, as they do in training, and so compete for whatever they share.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import TensorDataset

from hpcai_kit import launcher
from hpcai_kit.measure.devices import describe
from hpcai_kit.measure.gpu_speed import half_precision
from hpcai_kit.measure.summary import source_of
from hpcai_kit.training import Recipe
from hpcai_kit.training.precision import DTYPES, precision_stand_in
from hpcai_kit.training.trainer import Trainer
from hpcai_kit.workloads import Workload, gpt

Work = Callable[[], object]
IN_A_ROW = 4  # collectives are timed so: a single one mostly shows how late a rank left the barrier


class Stack(NamedTuple):
    """A few transformer layers, shaped so that one cost stands out."""

    width: int
    depth: int
    seq: int
    samples: int  # on each rank
    strategy: str = "single"
    tp: int = 1


@dataclass(frozen=True)
class Sizes:
    """Large enough to keep the device busy, and small enough to be over in seconds."""

    product: tuple[int, int]  # tokens and width
    attention: tuple[int, int, int, int]  # samples, heads, tokens, head width
    stream_bytes: int
    message_bytes: int
    long: Stack  # many tokens for each weight
    wide: Stack  # many weights for each token


SIZES = {
    "cpu": Sizes((1024, 256), (4, 8, 160, 32), 2**23, 2**22, Stack(256, 2, 96, 6), Stack(288, 2, 16, 1)),
    "cuda": Sizes(
        (8192, 2048), (4, 16, 2048, 128), 2**28, 2**26, Stack(1024, 2, 1024, 8), Stack(2048, 2, 16, 1)
    ),
}


def stacks(sizes: Sizes, ranks: int, nodes: int) -> dict[str, Stack]:
    """By the planner's constant that each decides."""
    slight = Stack(64, 4, 8, 1)  # next to no arithmetic: all of its time is Python's
    found = {
        "head_launch_s": slight._replace(depth=1),
        "layer_launch_s": slight,
        "accumulate_bytes": sizes.wide,
        "stream_passes": sizes.long,
    }
    if ranks > 1:
        found["sharding_s"] = slight._replace(strategy="fsdp")
        found["sharding_passes"] = sizes.wide._replace(strategy="fsdp")
    between_pairs = "single" if ranks == 2 else "ddp"
    if ranks % 2 == 0:
        found["collective_launch_s"] = slight._replace(strategy=between_pairs, tp=2)
    if ranks // nodes % 2 == 0:  # amid compute a collective finds cold caches, and waits for the other rank
        found["link_efficiency"] = sizes.long._replace(strategy=between_pairs, tp=2)
    return found


def _training(stack: Stack, precision: str, device: torch.device) -> Work:
    tokens = torch.randint(gpt.VOCABULARY, (stack.samples, stack.seq), generator=torch.manual_seed(0))
    model = partial(gpt.GPT, stack.width, stack.depth, stack.seq)
    workload = Workload(model, TensorDataset(tokens, tokens), gpt.loss, batch_size=stack.samples)
    trainer = Trainer(workload, Recipe(stack.strategy, precision, tp=stack.tp), device)
    batch = [tokens.to(device)] * 2
    return lambda: trainer.step(iter([batch]), [stack.samples])


def _there_and_back(function: Callable[..., Tensor], *inputs: Tensor) -> Work:
    gradient = torch.randn_like(function(*(tensor.requires_grad_() for tensor in inputs)))
    return lambda: torch.autograd.grad(function(*inputs), inputs, gradient)


def _kernels(sizes: Sizes, precision: str, low: str, device: torch.device) -> dict[str, Work]:
    def noise(*shape: int, precision: str = "fp32") -> Tensor:
        return torch.randn(shape, device=device, dtype=DTYPES[precision])

    (tokens, width), work = sizes.product, {}
    for name, kind in (("flops_fp32", "fp32"), ("flops", low)):
        x, weight = noise(tokens, width, precision=kind), noise(2 * width, width, precision=kind)
        work[name] = _there_and_back(F.linear, x, weight)
    heads = (noise(*sizes.attention, precision=precision) for _ in range(3))
    work["attention"] = _there_and_back(F.scaled_dot_product_attention, *heads)
    source, target = noise(sizes.stream_bytes // 4), noise(sizes.stream_bytes // 4)
    work["copy"] = lambda: target.copy_(source)
    weights = noise(sizes.stream_bytes // 4).requires_grad_()
    weights.grad = noise(sizes.stream_bytes // 4)
    work["optimizer"] = torch.optim.AdamW([weights], fused=True).step
    return work


def _all_reduces(message: Tensor, group: dist.ProcessGroup) -> None:
    for _ in range(IN_A_ROW):
        dist.all_reduce(message, group=group)


def _collectives(sizes: Sizes, nodes: int, device: torch.device) -> dict[str, Work]:
    """An all-reduce of next to nothing, and a large one: in each node, and across nodes on every rank."""
    grid = torch.arange(dist.get_world_size()).view(nodes, -1)
    work: dict[str, Work] = {}
    for tier, groups in (("inside", grid), ("between", grid.T)):
        if groups.shape[1] > 1:
            group, _ = dist.new_subgroups_by_enumeration(groups.tolist())
            for name, size in (("small", 256), ("large", sizes.message_bytes)):
                message = torch.zeros(size // 4, device=device)
                work[f"{tier} {name}"] = partial(_all_reduces, message, cast(dist.ProcessGroup, group))
    return work


def _seconds(work: Work, precision: str, device: torch.device) -> float:
    """Of the second of two calls. The first warms the caches, and lets ranks that slept find a free core."""
    with precision_stand_in(precision):
        dist.barrier()
        for _ in range(2):
            began = time.perf_counter()
            work()
            if device.type == "cuda":
                torch.cuda.synchronize()
        return time.perf_counter() - began


def sizes_for(kind: str, name: str) -> Sizes:
    return SIZES["cpu" if source_of(name) == "emulated" else kind]


def probe(precision: str | None, nodes: int, rounds: int) -> tuple[dict[str, float], str, float, str]:
    """Each probe's median seconds on its slowest rank; the device's name and memory; and the precision."""
    device = launcher.device()
    device_name = describe(device)["device_name"]
    precision = precision or ("fp32" if device.type == "cpu" else half_precision(device))
    sizes, low = (
        sizes_for(device.type, device_name),
        half_precision(device) if precision == "fp32" else precision,
    )
    with precision_stand_in(low):
        work = _kernels(sizes, precision, low, device) | _collectives(sizes, nodes, device)
    for name, stack in stacks(sizes, dist.get_world_size(), nodes).items():
        work[name] = _training(stack, precision, device)
    # They take turns, so that a slow spell of the machine spoils one round and not one probe.
    times = [
        [_seconds(call, low if name == "flops" else precision, device) for name, call in work.items()]
        for _ in range(rounds)
    ]
    slowest = torch.tensor(times, device=device)  # (rounds, probes)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    medians = dict(zip(work, map(statistics.median, slowest.T.tolist()), strict=True))
    memory: float
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = psutil.virtual_memory().total * nodes / dist.get_world_size()
    return medians, device_name, memory, precision

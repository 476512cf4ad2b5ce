"""DP: one process that drives several devices. `nn.DataParallel` on GPUs, and threads in their absence."""

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hpcai_kit.base.errors import Refused, UsageError
from hpcai_kit.training.strategies.base import Parts, Strategy
from hpcai_kit.workloads.definition import Batch, map_tensors

Loss = Callable[[nn.Module, Batch], Any]  # gives a mean, or a mean and its weight
Gradients = tuple[Tensor | None, ...]


class DP(Strategy):
    label = "DP"
    works_with = frozenset({"mpi4py", "any model"})  # it copies the model in each step, so cannot compile it
    one_process = True
    zero_stage = None

    def usable_devices(self, devices: int, nodes: int) -> int:
        return devices // nodes

    def arrange(self, devices: int, nodes: int, shard_ranks: int | None) -> None:
        if nodes > 1:
            raise UsageError('"dp" is one process, so it cannot span nodes. Use "ddp".')

    def distribute(self, parts: Parts) -> nn.Module:
        caller, devices = parts.on_device(), parts.devices
        if devices == 1:
            return caller
        if parts.device.type == "cpu":
            return OnThreads(caller, devices)
        if devices > torch.cuda.device_count():
            raise Refused(f'"dp" needs {devices} GPUs, and its replicas cannot share one. Use "ddp".')
        return OnGpus(caller, list(range(devices)))

    def emulation(self, device: torch.device, devices: int) -> str | None:
        return "threads emulate the GPUs of nn.DataParallel" if devices > 1 and device.type == "cpu" else None


def count_samples(batch: Batch) -> int:
    lengths: list[int] = []
    map_tensors(lambda tensor: lengths.append(len(tensor)), batch)
    return lengths[0]


def summed(loss: Loss, model: nn.Module, part: Batch) -> Tensor:  # (1, 1), or (1, 2) with the weight
    """Parts may differ in size, so replicas return sums: a mean of their means would be wrong."""
    if isinstance(result := loss(model, part), Tensor):
        return (result.float() * count_samples(part)).reshape(1, 1)
    mean, weight = result
    return torch.stack([torch.where(weight > 0, mean.float().reshape(()), 0) * weight, weight])[None]


def mean_of(sums: Tensor, batch: Batch) -> Any:
    """What the loss would have given for the whole batch."""
    total, *weights = sums.sum(0)
    if not weights:
        return total / count_samples(batch)
    return total / weights[0].detach().clamp(min=1e-30), weights[0].detach()


class OnGpus(nn.Module):
    def __init__(self, caller: nn.Module, gpus: list[int]) -> None:
        super().__init__()
        self.parallel = nn.DataParallel(caller, gpus)

    def forward(self, loss: Loss, batch: Batch) -> Any:
        # DataParallel's threads inherit that autocast is on, but not its dtype: they would use fp16.
        autocast = partial(
            torch.autocast, "cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled()
        )

        def on_replica(model: nn.Module, part: Batch) -> Tensor:
            with autocast():
                return summed(loss, model, part)

        return mean_of(self.parallel(on_replica, batch), batch)


class OnThreads(nn.Module):
    """What `nn.DataParallel` does, with a thread for each device.

    The calling thread plays the first device, which holds the real model and is the fullest. Memory is
    tracked on that thread alone, so it is one device's, as on GPUs.
    """

    def __init__(self, caller: nn.Module, devices: int) -> None:
        super().__init__()
        self.caller = caller
        # A plain list hides them from .parameters().
        self.replicas = [copy.deepcopy(caller) for _ in range(devices - 1)]
        self.pool = ThreadPoolExecutor(
            devices - 1, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),)
        )

    def forward(self, loss: Loss, batch: Batch) -> Any:
        devices = 1 + len(self.replicas)
        autocast = partial(
            torch.autocast, "cpu", torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
        )

        weights = self.caller.state_dict()
        list(self.pool.map(lambda replica: replica.load_state_dict(weights), self.replicas))  # at every step

        def apply(replica: nn.Module, index: int) -> Tensor:
            part = map_tensors(lambda tensor: tensor.tensor_split(devices)[index].clone(), batch)  # scatter
            with autocast():
                total: Tensor = replica(partial(summed, loss), part)
            return total

        gradients: list[Future[Gradients]] = []
        link = _AddReplicasGradients.apply(gradients, self.caller, torch.zeros((), requires_grad=True))  # type: ignore[no-untyped-call, unused-ignore]
        running = [self.pool.submit(apply, replica, i) for i, replica in enumerate(self.replicas, 1)]
        first = apply(self.caller, 0)
        others = [future.result() for future in running]
        total: Tensor = link + first + sum(other.detach() for other in others)  # gather

        def start_backward(gradient: Tensor) -> None:  # autograd has a thread per GPU, but none per core
            for replica in self.replicas:
                gradients.append(self.pool.submit(_gradients_of, replica, others.pop(0), gradient))

        total.register_hook(start_backward)
        return mean_of(total, batch)


def _gradients_of(replica: nn.Module, output: Tensor, gradient: Tensor) -> Gradients:
    output.backward(gradient)  # type: ignore[no-untyped-call, unused-ignore]
    found = tuple(parameter.grad for parameter in replica.parameters())
    replica.zero_grad()
    return found


class _AddReplicasGradients(torch.autograd.Function):
    """Made first in the forward pass, so it runs last in the backward pass, and waits for the threads."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Future[Gradients]], caller: nn.Module, _: Tensor) -> Tensor:
        ctx.gradients, ctx.caller = gradients, caller
        return torch.zeros(1)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Gradients:
        while ctx.gradients:
            for parameter, gradient in zip(
                ctx.caller.parameters(), ctx.gradients.pop(0).result(), strict=True
            ):
                if gradient is not None:
                    parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        return None, None, None

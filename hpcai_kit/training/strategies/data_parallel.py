"""DP: one process that drives several devices. `nn.DataParallel` on GPUs, and threads in their absence."""

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from hpcai_kit.errors import UsageError
from hpcai_kit.training.strategies.parts import Parts
from hpcai_kit.workloads.definition import Batch, map_tensors

STAND_IN = "threads play the GPUs of nn.DataParallel"
Loss = Callable[[nn.Module, Batch], Tensor]
Gradients = tuple[Tensor | None, ...]


def distribute(parts: Parts) -> nn.Module:
    caller, devices = parts.on_device(), parts.devices
    if devices == 1:
        return caller
    if parts.device.type == "cpu":
        return OnThreads(caller, devices)
    if devices > torch.cuda.device_count():
        raise UsageError(f'"dp" needs {devices} GPUs, and its replicas cannot share one. Use "ddp".')
    return OnGpus(caller, list(range(devices)))


def count_samples(batch: Batch) -> int:
    lengths: list[int] = []
    map_tensors(lambda tensor: lengths.append(len(tensor)), batch)
    return lengths[0]


def summed(loss: Loss, model: nn.Module, part: Batch) -> Tensor:  # (1,)
    """Parts may differ in size, so replicas return sums: a mean of their means would be wrong."""
    return (loss(model, part).float() * count_samples(part)).reshape(1)


class OnGpus(nn.Module):
    def __init__(self, caller: nn.Module, gpus: list[int]) -> None:
        super().__init__()
        self.parallel = nn.DataParallel(caller, gpus)

    def forward(self, loss: Loss, batch: Batch) -> Tensor:
        # DataParallel's threads inherit that autocast is on, but not its dtype: they would use fp16.
        autocast = partial(
            torch.autocast, "cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled()
        )

        def on_replica(model: nn.Module, part: Batch) -> Tensor:
            with autocast():
                return summed(loss, model, part)

        sums: Tensor = self.parallel(on_replica, batch)
        return sums.sum() / count_samples(batch)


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

    def forward(self, loss: Loss, batch: Batch) -> Tensor:
        devices = 1 + len(self.replicas)
        autocast = partial(
            torch.autocast, "cpu", torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
        )

        weights = self.caller.state_dict()

        def apply(replica: nn.Module, index: int) -> Tensor:
            if index > 0:
                replica.load_state_dict(weights)  # replicate, at every step
            part = map_tensors(lambda tensor: tensor.tensor_split(devices)[index].clone(), batch)  # scatter
            with autocast():
                total: Tensor = replica(partial(summed, loss), part)
            return total

        gradients: list[Future[Gradients]] = []
        link = _AddReplicasGradients.apply(gradients, *trainable(self.caller))  # type: ignore[no-untyped-call, unused-ignore]
        running = [self.pool.submit(apply, replica, i) for i, replica in enumerate(self.replicas, 1)]
        first = apply(self.caller, 0)
        others = [future.result() for future in running]
        total: Tensor = link + first + sum(other.detach() for other in others)  # gather

        def start_backward(gradient: Tensor) -> None:  # autograd has a thread per GPU, but none per core
            for replica in self.replicas:
                inputs = others.pop(0), trainable(replica), gradient
                gradients.append(self.pool.submit(torch.autograd.grad, *inputs, allow_unused=True))

        total.register_hook(start_backward)
        return total.sum() / count_samples(batch)


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


class _AddReplicasGradients(torch.autograd.Function):
    """Made first in the forward pass, so it runs last in the backward pass, and waits for the threads."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Future[Gradients]], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.zeros(1)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Gradients:
        by_replica = [future.result() for future in ctx.gradients]
        ctx.gradients.clear()
        by_parameter = ([g for g in each if g is not None] for each in zip(*by_replica, strict=True))
        return None, *(reduce(torch.add, each) if each else None for each in by_parameter)

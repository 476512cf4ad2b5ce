"""DDP and ZeRO-1: every rank holds the whole model, and gradients are all-reduced."""

from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hpcai_kit.base.errors import Refused
from hpcai_kit.training.strategies import optimizers
from hpcai_kit.training.strategies.base import Parameters, Parts, Single, Strategy
from hpcai_kit.training.strategies.sharded import refuse_shared_memory


class DDP(Strategy):
    label = "DDP"
    works_with = Single.works_with

    def distribute(self, parts: Parts) -> nn.Module:
        if parts.mesh is not None:  # DDP cannot wrap a split model; `SplitGradients` does the averaging
            return parts.on_device()
        return DistributedDataParallel(
            parts.on_device(),
            gradient_as_bucket_view=True,  # each `.grad` is a view of its bucket, which saves a copy
            find_unused_parameters=not parts.uses_all_parameters,
        )

    def accumulating(self, parallel: nn.Module) -> AbstractContextManager[Any]:
        """One all-reduce is enough, after the last micro-batch."""
        wrapped = isinstance(parallel, DistributedDataParallel)
        return parallel.no_sync() if wrapped else super().accumulating(parallel)  # type: ignore[operator]

    def under_ddp(self, model: nn.Module) -> Parameters:
        return [parameter for parameter in model.parameters() if parameter.requires_grad]


class Zero1(DDP):
    """Each rank keeps the optimizer state of some parameters, updates those, and sends them to the others."""

    label = "ZeRO-1"
    works_with = DDP.works_with - {"tp", "mpi4py"}  # torch's cannot update the layers that tp has split
    zero_stage = 1

    def distribute(self, parts: Parts) -> nn.Module:
        if dist.get_world_size() > 1:
            refuse_shared_memory(parts.caller, self.label)
        for parameter in parts.caller.parameters():
            if not parameter.is_contiguous():  # NCCL cannot broadcast it
                parameter.data = parameter.data.contiguous()
        return super().distribute(parts)

    def optimizer(self, parameters: Parameters, name: str, lr: float, mesh: DeviceMesh | None) -> Optimizer:
        return optimizers.zero1(parameters, name, lr, None if mesh is None else mesh.get_group("replicate"))

    def require_suitable(self, optimizer: Optimizer) -> None:
        if not type(optimizer).__module__.startswith("torch.optim"):
            raise Refused(
                f"ZeRO-1 shows each rank's optimizer only some parameters, and {type(optimizer).__name__} "
                'may need them all. Use "ddp" or "fsdp", or an optimizer from torch.optim.'
            )

    def adopt(self, optimizer: Optimizer, mesh: DeviceMesh | None) -> Optimizer:
        return optimizers.as_zero1(optimizer, None if mesh is None else mesh.get_group("replicate"))

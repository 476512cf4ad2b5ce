"""The optimizers that the strategies use."""

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer

from hpcai_kit.measure.torch_private import SkipsStepsOnDevice, TakesMixedDtypes
from hpcai_kit.training.clipping import listed_values

Parameters = list[nn.Parameter]
_KINDS: dict[str, Any] = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}


class UnfusedSGD(SkipsStepsOnDevice, torch.optim.SGD):
    """For shards and sparse gradients, which fused SGD does not take. A zero gradient skips a step."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_step_pre_hook(UnfusedSGD._unscale)

    @torch.no_grad()
    def _unscale(self, *_: Any) -> None:
        scale, overflowed = self.loss_scaling().values()
        if overflowed is None:
            return
        self.grad_scale = self.found_inf = None  # only the fused kernel accepts them
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                gradient, decay = listed_values(parameter.grad), group["weight_decay"]
                idle = -decay * listed_values(parameter) if decay else 0  # which the weight decay cancels
                gradient.copy_(
                    torch.where(overflowed > 0, idle, gradient if scale is None else gradient / scale)
                )


class Zero1(TakesMixedDtypes, ZeroRedundancyOptimizer):
    pass


class FusedZero1(SkipsStepsOnDevice, Zero1):
    def tell_inner_optimizer(self, *_: Any) -> None:
        vars(self.optim).update(self.loss_scaling())


def can_fuse(parameters: Parameters) -> bool:
    """The fused kernels take no complex numbers, and walk through memory without looking at strides."""
    return all(parameter.is_floating_point() and parameter.is_contiguous() for parameter in parameters)


def fastest(parameters: Parameters, name: str, lr: float) -> Optimizer:
    """If fused, one kernel updates all parameters, makes no temporaries, and can skip a step by itself."""
    by_mesh: dict[DeviceMesh | None, Parameters] = {}  # one kernel cannot take tensors of two
    for parameter in parameters:
        by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    groups = [{"params": group} for group in by_mesh.values()]
    if name == "sgd" and any(by_mesh):
        return UnfusedSGD(groups, lr=lr, foreach=True)
    optimizer: Optimizer = _KINDS[name](groups, lr=lr, fused=can_fuse(parameters) or None)
    return optimizer


def zero1(
    parameters: Parameters, name: str, lr: float, group: torch.distributed.ProcessGroup | None
) -> Optimizer:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if not can_fuse(parameters):
        return Zero1(trained, _KINDS[name], group, lr=lr)
    optimizer = FusedZero1(trained, _KINDS[name], group, lr=lr, fused=True)
    optimizer.register_step_pre_hook(FusedZero1.tell_inner_optimizer)
    return optimizer


def as_zero1(optimizer: Optimizer, group: torch.distributed.ProcessGroup | None) -> Optimizer:
    """ZeRO-1 around an optimizer that exists already. That one keeps only this rank's parameters."""

    def narrowed(groups: list[dict[str, Any]], **_: Any) -> Optimizer:
        optimizer.param_groups = groups
        for parameter in optimizer.state.keys() - {p for group in groups for p in group["params"]}:
            del optimizer.state[parameter]
        return optimizer

    return Zero1(optimizer.param_groups, narrowed, group, **optimizer.defaults)  # type: ignore[arg-type]

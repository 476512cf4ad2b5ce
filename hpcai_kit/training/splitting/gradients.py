"""What is left to do after the backward pass of a split model: add up, average, unscale and clip."""

import math
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from hpcai_kit.measure.torch_private import SkipsStepsOnDevice, skips_steps_on_device
from hpcai_kit.training.clipping import clip_over_ranks
from hpcai_kit.training.recipe import Recipe
from hpcai_kit.training.splitting.layers import seeing_some_tokens

_BUCKET_BYTES = 25 * 2**20  # as DDP's


class SplitGradients(SkipsStepsOnDevice):
    """Works on each rank's own numbers, because torch's tools want all tensors on one mesh.

    So it also serves a model that FSDP has sharded only in part, or that has complex weights: then there is
    no `mesh`. It takes the optimizer's place before a GradScaler, which uses only `param_groups` and `step`.
    """

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, recipe: Recipe, mesh: DeviceMesh | None
    ) -> None:
        self.model, self.optimizer, self.recipe, self.mesh = model, optimizer, recipe, mesh
        self.ends: dist.ProcessGroup | None = None  # the first and the last stage, if this is one of them
        if mesh is not None and recipe.pp > 1:
            pairs = mesh.mesh[[0, -1]].flatten(1).T.tolist()
            group, _ = dist.new_subgroups_by_enumeration(pairs)
            self.ends = cast(dist.ProcessGroup, group) if hasattr(model, "embed") else None

    @torch.no_grad()
    def finish(self, scaler: torch.GradScaler) -> None:
        """Leave in `.grad` this rank's part of one process's gradient."""
        recipe, mesh = self.recipe, self.mesh
        if self.ends is not None:
            _add_up([self.model.get_parameter("embed.weight")], self.ends)
        if mesh is not None and recipe.sequence_parallel:
            _add_up(seeing_some_tokens(self.model), mesh.get_group("tp"))
        # DDP cannot wrap DTensors and leave them so. This is its all-reduce, without the overlap.
        if mesh is not None and not recipe.sharded and (copies := mesh["replicate"].size()) > 1:
            _add_up(list(self.model.parameters()), mesh.get_group("replicate"), divisor=copies)
        parameters = [p for p in self.model.parameters() if p.grad is not None]
        clip_over_ranks([(_local(p.grad), self._copies(p)) for p in parameters], scaler, recipe.clip)
        scaler.unscale_(self)  # type: ignore[arg-type]

    def _copies(self, parameter: Tensor) -> float:
        """How many ranks hold these same numbers. The norm must count them once."""
        copies = dist.get_world_size() / self.recipe.pp
        if isinstance(parameter, DTensor):
            cuts = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
            copies /= math.prod(size for size, placement in cuts if not placement.is_replicate())
        tied = self.ends is not None and parameter is self.model.get_parameter("embed.weight")
        return 2 * copies if tied else copies

    @property
    def param_groups(self) -> list[dict[str, list[Tensor]]]:
        with torch.no_grad():
            pairs = [
                (_local(p).detach(), _local(p.grad)) for p in self.model.parameters() if p.grad is not None
            ]
        for parameter, gradient in pairs:
            parameter.grad = gradient
        return [{"params": [parameter for parameter, _ in pairs]}]

    def step(self) -> None:
        scaling = self.loss_scaling()
        if skips_steps_on_device(self.optimizer):
            vars(self.optimizer).update(scaling)
        elif scaling["found_inf"] is not None and scaling["found_inf"].item():
            return
        self.optimizer.step()


@torch.no_grad()
def average_gradients(parameters: list[nn.Parameter]) -> None:
    """Over all ranks, as DDP does. A parameter that no rank has used is left without a gradient."""
    for parameter in parameters:
        used = parameter.grad is not None
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        flat = torch.cat([gradient.flatten(), gradient.new_full((1,), float(used))]) / dist.get_world_size()
        dist.all_reduce(flat)
        if used or flat[-1].item():
            parameter.grad = gradient.copy_(flat[:-1].view(gradient.shape))


def _local(tensor: Any) -> Tensor:
    local: Tensor = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return torch.view_as_real(local) if local.is_complex() else local


def _add_up(parameters: list[nn.Parameter], group: dist.ProcessGroup, divisor: int = 1) -> None:
    """All-reduce these parameters' gradients in place, joined into buckets so that few messages are sent."""
    buckets: list[list[Tensor]] = [[]]
    filled = 0
    for gradient in (_local(p.grad) for p in parameters if p.grad is not None):
        if filled + gradient.nbytes > _BUCKET_BYTES:
            buckets.append([])
            filled = 0
        buckets[-1].append(gradient)
        filled += gradient.nbytes
    for bucket in filter(None, buckets):
        flat = torch.cat([gradient.flatten() for gradient in bucket]).div_(divisor)
        dist.all_reduce(flat, group=group)
        for gradient, total in zip(bucket, flat.split([g.numel() for g in bucket]), strict=True):
            gradient.copy_(total.view_as(gradient))

"""Building a workload's model: the same on every rank, with weights that small updates can change."""

import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from hpcai_kit.base.errors import Refused
from hpcai_kit.training import meta_device
from hpcai_kit.training.checkpoints.random_state import seed_everything
from hpcai_kit.training.meta_device import is_large, is_meta
from hpcai_kit.training.precision import DTYPES
from hpcai_kit.training.recipe import Recipe
from hpcai_kit.workloads.definition import Batch, Workload, evaluating, map_tensors

_HALVES = (torch.bfloat16, torch.float16)


def build_model(workload: Workload, recipe: Recipe, seed: int, will_load: bool = False) -> nn.Module:
    """The workload's model, on the CPU. If weights `will_load`, it may be built on the meta device."""
    model = _build(workload, recipe, seed)
    if unset := [name for name, t in (*model.named_parameters(), *model.named_buffers()) if is_meta(t)]:
        unsaved = [name for name in unset if name not in model.state_dict()]
        if unsaved or not will_load:
            lack = (
                f"no saved weights hold {unsaved[0]}" if unsaved else "there is no load= to give it weights"
            )
            raise Refused(
                f"The model of {workload.name} is on the meta device, and {lack}. Build it on the CPU: "
                "under FSDP, only rank 0 allocates all of it."
            )
        meta_device.allocate(model)
    return model


def outline(workload: Workload, recipe: Recipe, seed: int) -> nn.Module | None:
    """The model with its large parameters on the meta device. None if it cannot be built that way."""
    lean = replace(workload, model=lambda: meta_device.without_large_parameters(workload.model))
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        model = _build(lean, recipe, seed)  # this fails if it reads its weights
        if all(is_large(tensor) for tensor in tensors_of(model) if is_meta(tensor)):
            return model
    return None


def throwaway_model(workload: Workload, lean: bool) -> nn.Module:
    """For trying the loss. A `lean` one has noise for its large weights, which takes little memory."""
    model = outline(workload, Recipe(), seed=0) if lean else None
    model = _build(workload, Recipe(), seed=0) if model is None else model
    meta_device.fill_with_noise(model)
    return model


def build_on_rank_zero(workload: Workload, recipe: Recipe, seed: int, will_load: bool) -> nn.Module:
    """Every rank calls this. The others' large parameters are left unset, and take no memory yet."""
    first = dist.get_rank() == 0
    model = build_model(workload, recipe, seed, will_load) if first else outline(workload, recipe, seed)
    found = None
    with suppress(ValueError, RuntimeError):  # an attribute that contains itself, or has no values
        found = None if model is None else meta_device.description(model)
    dist.broadcast_object_list(wanted := [found])
    if model is None or not (first or (found and [found] == wanted)):  # it drew other random numbers, say
        return build_model(workload, recipe, seed, will_load)
    meta_device.allocate(model)
    return model


@torch.no_grad()
def scatter_from_rank_zero(model: nn.Module, values: dict[str, Tensor], device: torch.device) -> None:
    """Send each rank its shards of rank 0's `values`, freeing each in turn. Every rank calls this."""
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor) and name in values:
            parameter.copy_(distribute_tensor(values.pop(name), parameter.device_mesh, parameter.placements))
        elif values.pop(name, None) is not None:
            copy_from_rank_zero([parameter], device)


def _build(workload: Workload, recipe: Recipe, seed: int) -> nn.Module:
    """A module that the workload leaves in eval mode stays there."""
    seed_everything(seed)
    model = workload.model()
    if getattr(getattr(model, "config", None), "use_cache", False):
        model.config.use_cache = False  # type: ignore[union-attr]  # checkpointing would fill it twice
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False  # the same gradient, in a form that every backend and optimizer takes
    if any(map(nn.parameter.is_lazy, model.parameters())):
        with evaluating(model), torch.no_grad():
            workload.loss(model, workload.batch(2))  # a lazy layer learns its shape from its first input
    if any(parameter.dtype in _HALVES for parameter in model.parameters()):
        use_fp32_weights(model, recipe)
        model.register_forward_pre_hook(_inputs_to_fp32, with_kwargs=True)
    return model


def use_fp32_weights(model: nn.Module, recipe: Recipe) -> None:
    """A weight in bf16 has three digits, so an update of 1e-5 leaves it as it was.

    A frozen linear layer, as under LoRA, may stay in the 16 bits that autocast would give it anyway.
    """
    for module in model.modules():
        may_stay = isinstance(module, nn.Linear) and not recipe.sharded
        for tensor in [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
            stays = may_stay and tensor.dtype == DTYPES[recipe.precision] and not tensor.requires_grad
            if not stays:
                to_fp32(tensor)


def _inputs_to_fp32(_: nn.Module, *inputs: Batch) -> Batch:
    """A model that was in 16 bits is given inputs in 16 bits."""
    return map_tensors(lambda tensor: tensor.float() if tensor.dtype in _HALVES else tensor, inputs)


def to_fp32(tensor: Tensor) -> None:
    """Change a 16-bit tensor and its gradient in place."""
    if tensor.dtype in _HALVES:
        gradient, tensor.grad = tensor.grad, None
        tensor.data = tensor.data.float()
        tensor.grad = None if gradient is None else gradient.float()


def tensors_of(model: nn.Module) -> list[Tensor]:
    """Parameters and buffers, and the tensors and arrays that a module keeps as plain attributes."""
    tensors: list[Tensor] = [*model.buffers(), *model.parameters()]
    for value in (value for module in model.modules() for value in vars(module).values()):
        if isinstance(value, np.ndarray) and value.dtype.kind in "bif" and value.flags.carray:
            value = torch.from_numpy(value)
        tensors += [value] if isinstance(value, Tensor) else []
    return tensors


@torch.no_grad()
def copy_from_rank_zero(tensors: Iterable[Tensor], device: torch.device) -> None:
    """Every rank calls this."""
    for tensor in tensors:
        if tensor.layout == torch.strided and tensor.numel():
            copy = tensor.to(device, copy=True).contiguous()
            dist.broadcast(copy.flatten().view(torch.uint8), 0)  # as bytes, so that any dtype can be sent
            if not torch.equal(copy := copy.to(tensor.device), tensor):  # an expanded one is read-only
                tensor.copy_(copy)

"""Building a workload's model: the same on every rank, with weights that small updates can change."""

import random
from collections.abc import Iterable

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from hpcai_kit.training.precision import DTYPES
from hpcai_kit.training.recipe import Recipe
from hpcai_kit.workloads.definition import Batch, Workload, evaluating, map_tensors

_HALVES = (torch.bfloat16, torch.float16)


def seed_everything(seed: int) -> None:
    """Seed Python's, NumPy's and torch's global generators."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def build_model(workload: Workload, recipe: Recipe, seed: int) -> nn.Module:
    """The workload's model, on the CPU. A module that it leaves in eval mode stays there."""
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

"""The ways to share training between devices. To add one, give it a line in `STRATEGIES`."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from hpcai_kit.dlrm import tables
from hpcai_kit.training.blocks import batch_norms
from hpcai_kit.training.precision import DTYPES
from hpcai_kit.training.strategies import data_parallel, optimizers
from hpcai_kit.training.strategies.parts import Parts

_ROUNDED = re.compile(r"^Linear$|^Conv(Transpose)?\d[dD]$|^MultiheadAttention$|(Layer|RMS|Group)Norm$")


@dataclass(frozen=True)
class Strategy:
    """What a strategy does not claim to work with is refused before anything is queued."""

    label: str
    distribute: Callable[[Parts], nn.Module]
    optimizer: optimizers.Make = optimizers.fastest
    clip: optimizers.Clip = optimizers.unscale_and_clip
    sharded: bool = False  # a rank holds only a part of each parameter
    works_with: tuple[str, ...] = ()  # of "tp", "pp", "mpi4py" and "dry_run"
    zero_stage: int | None = None  # what the planner calls it, if it has a model of it


def replicate(parts: Parts) -> nn.Module:
    """DDP cannot wrap a split model. There, `SplitGradients` does the averaging."""
    if parts.mesh is not None:
        return parts.on_device()
    return DistributedDataParallel(
        parts.on_device(),
        gradient_as_bucket_view=True,  # each `.grad` is a view of its bucket, which saves a copy
        find_unused_parameters=not parts.uses_all_parameters,
    )


def shard(parts: Parts) -> nn.Module:
    """FSDP moves each block to the device as it shards it, so no GPU ever holds the whole model."""
    recipe, ranks = parts.recipe, dist.get_world_size()
    if parts.mesh is not None:
        mesh = parts.mesh["shard"] if recipe.shard_ranks is None else parts.mesh["replicate", "shard"]
    elif recipe.shard_ranks is None:
        mesh = init_device_mesh(parts.device.type, (ranks,))
    else:
        shape = (ranks // recipe.shard_ranks, recipe.shard_ranks)
        mesh = init_device_mesh(parts.device.type, shape, mesh_dim_names=("replicate", "shard"))
    # Gather weights in 16 bits, which halves the traffic; sum gradients in 32, which keeps them exact.
    # A block's inputs stay as they are: autocast rounds only what goes into a matrix product.
    low = MixedPrecisionPolicy(
        DTYPES[recipe.precision], reduce_dtype=torch.float32, cast_forward_inputs=False
    )
    whole = _kept_whole(parts.root, parts.device)
    for block in parts.blocks:
        policy = low if recipe.precision != "fp32" and _may_round_weights(block) else MixedPrecisionPolicy()
        fully_shard(block, mesh=mesh, mp_policy=policy, ignored_params=whole)
    fully_shard(parts.root, mesh=mesh, ignored_params=whole)  # what is left, in 32 bits
    return parts.caller


def _may_round_weights(block: nn.Module) -> bool:
    """Autocast rounds the weights of a matrix product anyway, and a norm's scale tolerates it.

    Batch norm needs 32 bits, and so may any parameter of the user's own, such as a learned frequency.
    """
    owners = [type(m) for m in block.modules() if next(m.parameters(recurse=False), None) is not None]
    known = all(any(_ROUNDED.search(base.__name__) for base in owner.__mro__) for owner in owners)
    return known and not batch_norms(block) and all(p.dtype == torch.float32 for p in block.parameters())


def _kept_whole(model: nn.Module, device: torch.device) -> set[nn.Parameter]:
    """FSDP takes contiguous tensors of one real dtype, and no scalars. Every rank keeps the others whole."""
    sizes: Counter[torch.dtype] = Counter()
    for parameter in model.parameters():
        sizes[parameter.dtype] += parameter.numel() * parameter.is_floating_point()
    usual, whole = sizes.most_common(1)[0][0], set()
    for parameter in model.parameters():
        if parameter.ndim == 0 or parameter.dtype != usual or not parameter.is_floating_point():
            parameter.data = parameter.data.to(device)
            whole.add(parameter)
        elif not parameter.is_contiguous():
            parameter.data = parameter.data.contiguous()
    return whole


_USUAL = ("tp", "pp", "dry_run")
STRATEGIES = {
    "single": Strategy("one device", Parts.on_device, works_with=(*_USUAL, "mpi4py"), zero_stage=0),
    "dp": Strategy("DP", data_parallel.distribute, works_with=("mpi4py",)),
    "ddp": Strategy("DDP", replicate, works_with=(*_USUAL, "mpi4py"), zero_stage=0),
    # torch's ZeRO-1 cannot update the layers that tp has split.
    "zero1": Strategy("ZeRO-1", replicate, optimizers.zero1, works_with=("pp", "dry_run"), zero_stage=1),
    "fsdp": Strategy("FSDP", shard, sharded=True, works_with=_USUAL, zero_stage=3),
    "hsdp": Strategy("HSDP", shard, sharded=True, works_with=_USUAL),
    "tables": Strategy(
        "placed tables",
        tables.distribute,
        optimizers.sparse,
        tables.unscale_and_clip,
        works_with=("dry_run",),
    ),
}


def strategy_named(name: str) -> Strategy:
    """Until `Recipe.on` knows the devices, "auto" counts as one device."""
    return STRATEGIES["single" if name == "auto" else name]

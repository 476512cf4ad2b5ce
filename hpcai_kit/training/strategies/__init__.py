"""The ways to share training between devices. To add one, give it a line in `STRATEGIES`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from hpcai_kit.training.blocks import batch_norms
from hpcai_kit.training.precision import DTYPES
from hpcai_kit.training.strategies import data_parallel, optimizers, tables
from hpcai_kit.training.strategies.parts import Parts


@dataclass(frozen=True)
class Strategy:
    """What a strategy does not claim to work with is refused before anything is queued."""

    label: str
    distribute: Callable[[Parts], nn.Module]
    optimizer: optimizers.Make = optimizers.fused
    clip: optimizers.Clip = optimizers.unscale_and_clip
    sharded: bool = False  # a rank holds only a part of each parameter
    works_with: tuple[str, ...] = ()  # of "tp", "pp", "mpi4py" and "dry_run"
    zero_stage: int | None = None  # what the planner calls it, if it has a model of it


def replicate(parts: Parts) -> nn.Module:
    """DDP cannot wrap a split model. There, `SplitGradients` does the averaging."""
    if parts.mesh is not None:
        return parts.on_device()
    # Each `.grad` is a view of the bucket that is all-reduced, which saves a copy of the gradients.
    return DistributedDataParallel(parts.on_device(), gradient_as_bucket_view=True)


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
    low = MixedPrecisionPolicy(param_dtype=DTYPES[recipe.precision], reduce_dtype=torch.float32)
    for block in parts.blocks:
        full = recipe.precision == "fp32" or batch_norms(block)  # batch norm wants 32-bit weights
        fully_shard(block, mesh=mesh, mp_policy=MixedPrecisionPolicy() if full else low)
    fully_shard(parts.root, mesh=mesh)  # what is left, in 32 bits: a policy would round the batch's targets
    return parts.caller


_USUAL = ("tp", "pp", "dry_run")
STRATEGIES = {
    "single": Strategy("one device", Parts.on_device, works_with=(*_USUAL, "mpi4py"), zero_stage=0),
    "dp": Strategy("DP", data_parallel.distribute, works_with=("mpi4py",)),
    "ddp": Strategy("DDP", replicate, works_with=(*_USUAL, "mpi4py"), zero_stage=0),
    # torch's ZeRO-1 cannot update the layers that tp has split.
    "zero1": Strategy("ZeRO-1", replicate, optimizers.zero1, works_with=("pp", "dry_run"), zero_stage=1),
    "fsdp": Strategy("FSDP", shard, sharded=True, works_with=_USUAL, zero_stage=3),
    "hsdp": Strategy("HSDP", shard, sharded=True, works_with=_USUAL),
    "tables": Strategy("placed tables", tables.distribute, optimizers.sparse, tables.unscale_and_clip),
}


def strategy_named(name: str) -> Strategy:
    """Until `Recipe.on` knows the devices, "auto" counts as one device."""
    return STRATEGIES["single" if name == "auto" else name]

"""From a plain model to one that trains on many devices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from hpcai_kit.errors import UsageError
from hpcai_kit.measure.gpu_speed import has_tf32
from hpcai_kit.training.blocks import checkpoint_block, find_blocks, untied
from hpcai_kit.training.recipe import Recipe
from hpcai_kit.training.splitting.degrees import make_mesh
from hpcai_kit.training.splitting.layers import split_layers, split_sequence
from hpcai_kit.training.splitting.stages import Relay, Stage
from hpcai_kit.training.strategies import strategy_named
from hpcai_kit.training.strategies.parts import Parts
from hpcai_kit.workloads import Batch
from hpcai_kit.workloads.gpt import GPT


class Caller(nn.Module):
    """`caller(loss, batch)` is `loss(model, batch)`.

    DDP and FSDP act when the module they wrap is called. With this as that module, a loss gets the plain
    model, and may read its attributes or call its parts.
    """

    def __init__(self, model: nn.Module, mesh: DeviceMesh | None = None) -> None:
        super().__init__()
        self.model, self.mesh = model, mesh  # a mesh only where tp or pp has split the model

    def forward(self, function: Callable[[nn.Module, Batch], Any], batch: Batch) -> Any:
        return function(self.model, batch)


def parallelize(
    model: nn.Module,
    recipe: Recipe,
    device: torch.device,
    blocks: list[nn.Module] | None = None,
    devices: int = 1,  # that this process drives: more than one only under "dp"
) -> nn.Module:
    """Split, checkpoint, compile, then distribute. `model` changes in place; the result is a `Caller`."""
    if recipe.tf32 and has_tf32(device):
        torch.set_float32_matmul_precision("high")
    blocks = find_blocks(model) if blocks is None else list(blocks)
    caller = Caller(model)
    root: nn.Module = caller  # what is called for a forward pass in training
    if recipe.model_ranks > 1:
        caller, root = split(model, recipe, device)
        blocks = [block for block in blocks if block in set(model.modules())]  # this stage's
    if recipe.activation_checkpointing != "none":
        if not blocks:
            raise UsageError(
                "Found no blocks to checkpoint. Name them: Workload(..., blocks=lambda model: [...])."
            )
        for block in blocks:
            checkpoint_block(block, selective=recipe.activation_checkpointing == "selective")
    if recipe.compile:
        for block in blocks or [model]:  # equal blocks share one compiled program
            block.compile()

    parts = Parts(caller, root, untied(model, blocks), recipe, device, devices, caller.mesh)
    return strategy_named(recipe.strategy).distribute(parts)


def split(model: nn.Module, recipe: Recipe, device: torch.device) -> tuple[Caller, nn.Module]:
    """Tensor, sequence and pipeline parallelism. Also gives the module that a training step calls."""
    assert isinstance(model, GPT), "require_splittable refuses any other"
    mesh = make_mesh(recipe, device)
    if recipe.sequence_parallel:
        split_sequence(model, mesh["tp"])
    stage = Stage(model, recipe, mesh, device) if recipe.pp > 1 else None
    if recipe.tp > 1:  # this moves weights to the device, so it comes after the other stages' are dropped
        split_layers(model, mesh["tp"], recipe.sequence_parallel)
    caller = Caller(model if stage is None else Relay(stage), mesh)
    return caller, caller if stage is None else stage

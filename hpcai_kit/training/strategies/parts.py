"""What a strategy is given to work on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

if TYPE_CHECKING:
    from hpcai_kit.training.recipe import Recipe


@dataclass(frozen=True)
class Parts:
    """A model that has been split, checkpointed and compiled, as far as its recipe asks."""

    caller: nn.Module  # `caller(loss, batch)` is `loss(model, batch)`; a strategy returns this, or a wrapper
    root: nn.Module  # what a forward pass in training calls: `caller`, or under pp this rank's stage
    blocks: list[nn.Module]  # those that share no parameter with the rest of the model
    recipe: "Recipe"
    device: torch.device
    devices: int  # that this process drives: more than one only under "dp"
    mesh: DeviceMesh | None  # only where tp or pp has split the model
    uses_all_parameters: bool  # known to, in every step

    def on_device(self) -> nn.Module:
        return self.caller if self.device.type == "cpu" else self.caller.to(self.device)

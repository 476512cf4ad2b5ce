"""A model's and its optimizers' state, under names that no strategy or number of ranks changes.

With torch.distributed.checkpoint each rank writes, and later reads, only its own part of the tensors.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from hpcai_kit.base.errors import Refused
from hpcai_kit.measure.torch_private import tensors_in
from hpcai_kit.training.checkpoints import state

Groups = list[dict[str, Any]]  # an optimizer's parameter groups, without their parameters


def settings_of(optimizer: Optimizer) -> Groups:
    return [
        {k: v for k, v in group.items() if k not in ("params", "param_names")}
        for group in optimizer.param_groups
    ]


def _inner(optimizer: Optimizer) -> Optimizer:
    """Under ZeRO-1 the state is in an inner optimizer, which has only this rank's parameters."""
    return getattr(optimizer, "optim", optimizer)


class TrainingState:
    """Every rank calls each method."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.model, self.optimizers = model, optimizers

    def _parts(self) -> Iterator[tuple[str, Optimizer]]:
        return ((f"optimizer{number or ''}", _inner(o)) for number, o in enumerate(self.optimizers))

    def _parameters(self) -> dict[str, nn.Parameter]:
        state.reshard(self.model)
        return {state.unwrapped_name(self.model, name): p for name, p in self.model.named_parameters()}

    def kinds(self) -> list[tuple[str, int]]:
        """Each optimizer's class and number of groups."""
        return [(type(_inner(o)).__name__, len(o.param_groups)) for o in self.optimizers]

    def to_save(self, rank: int) -> tuple[dict[str, dict[str, Tensor]], dict[tuple[str, str], Any]]:
        """This rank's live tensors by part, and the optimizers' state that is not a tensor."""
        weights = state.without_extra_state(state.plain_state_dict(self.model))
        if rank != 0:  # each rank has its own batch-norm statistics; as DDP does, keep rank 0's
            buffers = {state.unwrapped_name(self.model, name) for name, _ in self.model.named_buffers()}
            weights = {k: v for k, v in weights.items() if k not in buffers or isinstance(v, DTensor)}
        tensors, others = {"model": weights}, {}
        for part, optimizer in self._parts():
            tensors[part] = {}
            for name, parameter in self._parameters().items():
                for key, value in optimizer.state.get(parameter, {}).items():
                    if isinstance(value, Tensor):
                        tensors[part][f"{name}.{key}"] = _summed(value)
                    elif any(isinstance(tensor, DTensor) for tensor in tensors_in(value)):
                        raise Refused(
                            f"Cannot save the optimizer's {key!r}: it has shards inside a container."
                        )
                    else:
                        others[part, f"{name}.{key}"] = value
        return tensors, others

    def load(self, checkpoint: Path, others: dict[tuple[str, str], Any], more: dict[str, Any]) -> None:
        """Load the model and the optimizers, and into the tensors of `more`.

        A new optimizer has no state to load into. torch's get_state_dict makes some by taking a step, but not
        while gradients are attached, and it does not know ZeRO-1.
        """
        stored, parameters, into = state.stored_tensors(checkpoint), self._parameters(), dict(more)
        for part, optimizer in self._parts():
            groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
            plain = {path: value for (owner, path), value in others.items() if owner == part}
            into[part] = {}
            for path, value in (stored[part] | plain).items():
                name, _, key = path.rpartition(".")
                if (parameter := parameters.get(name)) is not None and parameter in groups:
                    if path not in plain:
                        value = into[part][path] = _room_for(key, value, parameter, groups[parameter])
                    optimizer.state[parameter][key] = value
        state.load_checkpoint(self.model, checkpoint, into)


def _summed(tensor: Tensor) -> Tensor:
    """A statistic over a sharded dimension, as Adafactor keeps, may still be a sum to be made over ranks."""
    if isinstance(tensor, DTensor) and any(placement.is_partial() for placement in tensor.placements):
        return tensor.full_tensor()
    return tensor


def _room_for(key: str, stored: Tensor, parameter: Tensor, group: dict[str, Any]) -> Tensor:
    """An empty tensor for one entry of an optimizer's state, where the optimizer would keep it."""
    if key != "step" and stored.shape == parameter.shape:
        return torch.empty_like(parameter, dtype=stored.dtype)  # sharded as the parameter is
    options = [group[name] for name in ("fused", "capturable") if name in group]
    counts_on_host = stored.ndim == 0 and options and not any(options)
    empty = torch.empty_like(stored, device="cpu" if counts_on_host else parameter.device)
    if isinstance(parameter, DTensor) and stored.ndim:
        mesh = parameter.device_mesh
        return DTensor.from_local(empty, mesh, [Replicate()] * mesh.ndim)
    return empty

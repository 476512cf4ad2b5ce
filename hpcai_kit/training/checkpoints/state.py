"""A model's weights as one plain state dict, which needs neither the kit nor any number of ranks."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict_loader
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.tensor import DTensor, distribute_tensor

from hpcai_kit.base.errors import UsageError
from hpcai_kit.training.checkpoints import checkpoint_folder
from hpcai_kit.training.checkpoints.weights_file import Weights, is_extra_state, read_file

_WRAPPERS = re.compile(r"^(?:module\.)+|(?<![^.])_orig_mod\.")  # what DDP and torch.compile add to names


def whole(tensor: Tensor) -> Tensor:
    """A copy on the CPU. For a shard this is a collective: every rank must call it."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().to("cpu", copy=True)


def without_extra_state(weights: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in weights.items() if not is_extra_state(name)}


def extra_state(weights: Mapping[str, Any]) -> Weights:
    """What modules' `get_extra_state` gave. It may be any object, and may change its shape."""
    return {name: value for name, value in weights.items() if is_extra_state(name)}


def gather_weights(model: nn.Module, *, keep: bool = True) -> Weights:
    """Every rank calls this. One that does not `keep` them only helps to gather, and gets nothing."""
    ours, held = model.state_dict(), _held_by_each_rank(model)
    weights = {}
    for name, like in {name: like for theirs in held for name, like in theirs.items()}.items():
        holders = [rank for rank, theirs in enumerate(held) if name in theirs]
        copy = whole(ours[name]) if name in ours else torch.empty_like(like, device="cpu")
        if len(holders) < len(held):
            copy = copy.to(next(iter(ours.values())).device)  # NCCL sends only what is on a GPU
            dist.broadcast(copy, holders[0])
        if keep:
            weights[name] = copy.cpu()
    return weights | extra_state(ours) if keep else {}


def _held_by_each_rank(model: nn.Module) -> list[Weights]:
    """Shapes and types, without data. A rank may hold only some names: its tables, or its pipeline stage."""
    ours = {
        name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        for name, tensor in without_extra_state(model.state_dict()).items()
    }
    if not dist.is_initialized():
        return [ours]
    held = [ours] * dist.get_world_size()
    dist.all_gather_object(held, ours)
    return held


def _all_held(model: nn.Module) -> Weights:
    return {name: like for theirs in _held_by_each_rank(model) for name, like in theirs.items()}


def require_same_model(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Every rank calls this."""
    ours, theirs = (
        {(name, value.shape) for name, value in side.items()}
        for side in (_all_held(model), without_extra_state(weights))
    )
    if differing := sorted({name for name, _ in ours ^ theirs}):
        raise UsageError(f"The saved weights are another model's. These differ: {', '.join(differing[:5])}.")


def load_weights(model: nn.Module, weights: Weights) -> None:
    """Into a plain or a sharded model. Every rank calls this."""
    ours = model.state_dict()
    if not weights.keys() >= without_extra_state(ours).keys():
        weights = {_WRAPPERS.sub("", name): tensor for name, tensor in weights.items()}
    require_same_model(model, weights)
    extra = {name: weights.get(name, own) for name, own in extra_state(ours).items()}
    tensors = {name: _like(tensor, weights[name]) for name, tensor in without_extra_state(ours).items()}
    model.load_state_dict(tensors | extra)


def _like(model_tensor: Tensor, stored: Tensor) -> Tensor:
    if not isinstance(model_tensor, DTensor):
        return stored
    stored = stored.to(model_tensor.device, copy=True)
    return distribute_tensor(stored, model_tensor.device_mesh, model_tensor.placements)


def locate(path: Path) -> Path:
    """A file of weights, or one checkpoint: the newest, if `path` holds several. Refuses anything else."""
    if not path.is_dir():
        read_weights(path)  # this maps the file, and reads next to nothing
        return path
    if not (path / checkpoint_folder.MANIFEST).exists():
        if not (found := checkpoint_folder.finished(path)):
            raise UsageError(f"The folder {path} holds no checkpoint that hk.train wrote.")
        path = found[-1]
    checkpoint_folder.read_manifest(path)
    return path


def read_weights(path: Path) -> Weights:
    """In this process alone, from a file or a folder of checkpoints."""
    if not path.is_dir():
        return read_file(path)
    path = locate(path)
    weights = {name: torch.empty_like(t, device="cpu") for name, t in stored_tensors(path)["model"].items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # that one process is loading
        try:
            state_dict_loader.load({"model": weights}, checkpoint_id=path, no_dist=True)
        except CheckpointException as error:
            raise UsageError(f"The checkpoint {path} is damaged: {first_failure(error)}") from None
    return weights | stored_extra_state(path)


def saved_shapes(path: Path) -> list[torch.Size]:
    """The shapes of the weights in a file or a folder of checkpoints, without reading their data."""
    weights = stored_tensors(locate(path))["model"] if path.is_dir() else read_weights(path)
    return [tensor.shape for tensor in without_extra_state(weights).values()]


def stored_extra_state(checkpoint: Path) -> Weights:
    file = checkpoint / checkpoint_folder.EXTRA_STATE
    return torch.load(file, "cpu", weights_only=False) if file.exists() else {}


def stored_tensors(checkpoint: Path) -> dict[str, dict[str, Tensor]]:
    """A checkpoint's tensors by part and name, with their shapes and types but no data."""
    try:
        entries = FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    except Exception as error:  # torch keeps this index as a pickle, which can fail in any way
        raise UsageError(f"The checkpoint {checkpoint} has an index that cannot be read: {error}") from None
    parts: dict[str, dict[str, Tensor]] = {"model": {}, "optimizer": {}, "random": {}}
    for key, entry in entries.items():
        part, _, name = key.partition(".")
        if part in parts and isinstance(entry, TensorStorageMetadata):
            parts[part][name] = torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
    return parts


def first_failure(error: CheckpointException) -> BaseException:
    """torch wraps every rank's error in one that `except Exception` misses. Give the cause itself."""
    return error.failures[min(error.failures)][0]

"""A model's weights as one plain state dict, which needs neither the kit nor any number of ranks."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from hpcai_kit.base.errors import UsageError
from hpcai_kit.measure.torch_private import is_wrappers_attribute, local_tensors
from hpcai_kit.training.checkpoints import checkpoint_folder
from hpcai_kit.training.checkpoints.weights_file import Weights, is_extra_state, read_file

_WRAPPERS = re.compile(r"^(?:module\.)+|(?<![^.])_orig_mod\.")  # what DDP and torch.compile add to names


def from_each_rank(value: Any) -> list[Any]:
    """Every rank calls this, and gets all their values."""
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DDP or torch.compile."""
    inner = [child for name, child in model.named_children() if is_wrappers_attribute(model, name)]
    return unwrapped(inner[0]) if inner else model


def unwrapped_name(model: nn.Module, name: str) -> str:
    """A tensor's name without what wrappers have added to it."""
    kept, owner = [], model
    for part in name.split("."):
        kept += [] if is_wrappers_attribute(owner, part) else [part]
        owner = getattr(owner, part, owner)
    return ".".join(kept)


def plain_state_dict(model: nn.Module) -> Weights:
    return {unwrapped_name(model, name): value for name, value in model.state_dict().items()}


def aliases(model: nn.Module) -> dict[str, str]:
    """The later names of each tied parameter, with its first."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    named = model.named_parameters(remove_duplicate=False)
    return {name: first[parameter] for name, parameter in named if first[parameter] != name}


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward pass, FSDP's outermost parameters are still gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@torch.no_grad()
def count_not_finite(model: nn.Module) -> Tensor:
    """Among this rank's weights and buffers."""
    reshard(model)
    parts = [part for tensor in (*model.parameters(), *model.buffers()) for part in local_tensors(tensor)]
    device = parts[0].device if parts else None
    zero = torch.zeros((), dtype=torch.int64, device=device)
    return sum((part.isfinite().logical_not().sum().to(device) for part in parts), zero)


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
        for name, tensor in without_extra_state(plain_state_dict(model)).items()
    }
    return from_each_rank(ours)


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


def load_weights(model: nn.Module, source: Path | Weights) -> None:
    """Into a plain or a sharded model. Every rank calls this, and reads only the parts that it holds."""
    if isinstance(source, Path) and source.is_dir():
        return load_checkpoint(model, locate(source), {})
    weights, ours = read_file(source) if isinstance(source, Path) else source, model.state_dict()
    tied = aliases(model)
    if not weights.keys() | tied.keys() >= without_extra_state(ours).keys():
        weights = {_WRAPPERS.sub("", name): tensor for name, tensor in weights.items()}
    weights = {name: weights[first] for name, first in tied.items() if first in weights} | weights
    require_same_model(model, weights)
    extra = {name: weights.get(name, own) for name, own in extra_state(ours).items()}
    tensors = {name: _like(tensor, weights[name]) for name, tensor in without_extra_state(ours).items()}
    model.load_state_dict(tensors | extra)


def _like(model_tensor: Tensor, stored: Tensor) -> Tensor:
    if not isinstance(model_tensor, DTensor):
        return stored
    mesh, placements = model_tensor.device_mesh, model_tensor.placements
    return model_tensor.copy_(distribute_tensor(stored.detach(), mesh, placements, src_data_rank=None))


def load_checkpoint(model: nn.Module, checkpoint: Path, more: dict[str, Any]) -> None:
    """Load into the model and into the tensors of `more`, however they are sharded. Every rank calls this."""
    stored, names = stored_tensors(checkpoint)["model"], model.state_dict().keys()
    require_same_model(model, stored)
    weights = without_extra_state(plain_state_dict(model))
    weights |= {k: torch.empty_like(v, device="cpu") for k, v in extra_state(stored).items()}  # format 1
    with _plain_errors():
        state_dict_loader.load({"model": weights, **more}, checkpoint_id=checkpoint)
    weights |= stored_objects(checkpoint, checkpoint_folder.EXTRA_STATE)
    plain = {name: unwrapped_name(model, name) for name in names}
    model.load_state_dict(
        {name: weights[plain[name]] for name in names if plain[name] in weights}, strict=False
    )


def write_tensors(tensors: dict[str, Any], folder: Path) -> None:
    """Every rank calls this. What several ranks hold is written once."""
    with _plain_errors():
        state_dict_saver.save(tensors, checkpoint_id=folder)


def locate(path: Path) -> Path:
    """A file of weights, or one checkpoint: the newest, if `path` holds several. Refuses anything else."""
    if not path.is_dir():
        read_weights(path)  # this maps the file, and reads next to nothing
        return path
    if not (path / checkpoint_folder.MANIFEST).exists():
        if not (found := checkpoint_folder.finished(path)):
            if (path / "model.safetensors").exists():  # a Hugging Face folder
                return locate(path / "model.safetensors")
            raise UsageError(f"The folder {path} holds no checkpoint, and no model.safetensors.")
        path = found[-1]
    checkpoint_folder.read_manifest(path)
    return path


def read_weights(path: Path) -> Weights:
    """In this process alone, from a file or a folder of checkpoints."""
    if not (path := locate(path) if path.is_dir() else path).is_dir():
        return read_file(path)
    weights = {name: torch.empty_like(t, device="cpu") for name, t in stored_tensors(path)["model"].items()}
    try:
        with _plain_errors():
            state_dict_loader.load({"model": weights}, checkpoint_id=path, no_dist=True)
    except Exception as error:  # its files are pickles, which can fail in any way
        raise UsageError(f"The checkpoint {path} is damaged: {error}") from None
    return weights | stored_objects(path, checkpoint_folder.EXTRA_STATE)


def saved_shapes(path: Path) -> list[torch.Size]:
    """The shapes of the weights in a file or a folder of checkpoints, without reading their data."""
    path = locate(path)
    weights = stored_tensors(path)["model"] if path.is_dir() else read_file(path)
    return [tensor.shape for tensor in without_extra_state(weights).values()]


def stored_objects(checkpoint: Path, name: str = checkpoint_folder.OBJECTS) -> dict[str, Any]:
    """One of a checkpoint's pickles. Read its manifest first, which checks who owns it."""
    file = checkpoint / name
    return torch.load(file, "cpu", weights_only=False) if file.exists() else {}


def stored_tensors(checkpoint: Path) -> dict[str, dict[str, Tensor]]:
    """A checkpoint's tensors by part and name, with their shapes and types but no data."""
    try:
        entries = FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    except Exception as error:  # torch keeps this index as a pickle, which can fail in any way
        raise UsageError(f"The checkpoint {checkpoint} has an index that cannot be read: {error}") from None
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, entry in entries.items():
        part, _, name = key.partition(".")
        if isinstance(entry, TensorStorageMetadata):
            parts[part][name] = torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
    return parts


@contextmanager
def _plain_errors() -> Iterator[None]:
    """torch wraps every rank's error in one that `except Exception` misses. Raise the cause itself."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # that there is only one process
        try:
            yield
        except CheckpointException as error:
            raise error.failures[min(error.failures)][0] from None

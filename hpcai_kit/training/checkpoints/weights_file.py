"""A file of weights: `torch.save`'s format, or safetensors if its name says so."""

import json
import pickle
import zipfile
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hpcai_kit.base.errors import Refused, UsageError
from hpcai_kit.base.files import writing
from hpcai_kit.training.checkpoints.checkpoint_folder import reporting_a_full_disk

Weights = dict[str, Any]  # tensors, and whatever a module's `get_extra_state` returns


def is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2] == "_extra_state"


def is_state_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(name, str) and (isinstance(item, Tensor) or is_extra_state(name))
        for name, item in value.items()
    )


def safetensors_metadata(weights: Weights, path: Path) -> dict[str, str] | None:
    """None for a file of torch's format. Raises `Refused` if the file could not be written."""
    if path.suffix != ".safetensors":
        return None
    if not find_spec("safetensors"):
        raise Refused(f"{path.name} needs a package: pip install safetensors")
    try:
        extra = json.dumps({name: item for name, item in weights.items() if not isinstance(item, Tensor)})
    except (TypeError, ValueError) as error:
        raise Refused(
            f"safetensors cannot hold this model's extra state ({error}). Use a .pt file."
        ) from None
    return {"format": "pt", "extra_state": extra}


def write_weights(weights: Weights, path: Path) -> None:
    """The file is replaced in one move, so a kill during a save leaves the last good one."""
    metadata = safetensors_metadata(weights, path)
    with writing(path) as draft, reporting_a_full_disk(path.parent):
        if metadata is None:
            with draft.open("wb") as file:
                torch.save(weights, file)
        else:
            from safetensors.torch import save_file

            tensors = {name: t.contiguous() for name, t in weights.items() if isinstance(t, Tensor)}
            save_file(tensors, draft, metadata)


def read_file(path: Path) -> Weights:
    """This maps the file into memory, and runs no code from it."""
    if not path.exists():
        raise UsageError(f"There is no file {path} to load.")
    named = path.suffix == ".safetensors"
    if named and not zipfile.is_zipfile(path):
        return _read_safetensors(path)
    try:
        with path.open("rb") as file:  # given that name, torch would take a file of its own for safetensors
            stored = torch.load(file if named else path, "cpu", weights_only=True, mmap=not named)
    except (OSError, RuntimeError, pickle.UnpicklingError):
        stored = None
    if not is_state_dict(stored):
        raise UsageError(f"{path} is not a whole state dict, as torch.save(model.state_dict(), ...) writes.")
    return dict(stored)


def _read_safetensors(path: Path) -> Weights:
    safetensors_metadata({}, path)
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:  # type: ignore[no-untyped-call, unused-ignore]
            extra: Weights = json.loads((file.metadata() or {}).get("extra_state", "{}"))
            return {name: file.get_tensor(name) for name in file.keys()} | extra  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise UsageError(f"{path} is not a whole safetensors file: {error}") from None

"""A Hugging Face model's weights as a folder that `from_pretrained` loads."""

import json
import sys
from pathlib import Path
from typing import Any

from torch import nn

from hpcai_kit.base.files import writing
from hpcai_kit.training.checkpoints import state, weights_file

WEIGHTS = "model.safetensors"


def describe(wrapped: nn.Module) -> dict[str, Any]:
    """What the folder needs besides the weights. Empty for any other kind of model."""
    model: Any = state.unwrapped(wrapped)
    library = sys.modules.get("transformers.modeling_utils")
    if library is None or not isinstance(model, library.PreTrainedModel):
        return {}
    config = json.loads(model.config.to_json_string())
    config.pop("use_cache", None)  # training turns it off
    config |= dict.fromkeys(
        {"dtype"} | config.keys() & {"torch_dtype"}, str(model.dtype).removeprefix("torch.")
    )
    config["architectures"] = [next(c for c in type(model).__mro__ if "FSDP" not in c.__name__).__name__]
    files = {"config.json": config}
    if getattr(model, "generation_config", None):
        files["generation_config.json"] = json.loads(model.generation_config.to_json_string())
        files["generation_config.json"].pop("use_cache", None)
    # `from_pretrained` ties these again, and expects only their first names.
    known = getattr(model, "all_tied_weights_keys", None) or getattr(model, "_tied_weights_keys", None) or ()
    return {"files": files, "tied": [name for name in state.aliases(model) if name in known]}


def write_folder(weights: weights_file.Weights, described: dict[str, Any], folder: Path) -> None:
    """Other files in the folder, such as a tokenizer's, stay."""
    folder.mkdir(exist_ok=True)
    untied = {name: tensor for name, tensor in weights.items() if name not in described["tied"]}
    weights_file.write_weights(untied, folder / WEIGHTS)
    for name in ("config.json", "generation_config.json"):
        if name in described["files"]:
            with writing(folder / name) as draft:
                draft.write_text(json.dumps(described["files"][name], indent=2))

"""Models whose weights are on the meta device, where a tensor has a shape and takes no memory."""

import json
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

# Elements. Smaller parameters take little room, and a model may compute with them as it is built.
_LARGE = 2**16
_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}


def is_large(tensor: Tensor) -> bool:
    return type(tensor) is nn.Parameter and tensor.numel() >= _LARGE


def is_meta(tensor: Tensor) -> bool:
    return tensor.device.type == "meta"


def _like(parameter: Tensor, data: Tensor) -> nn.Parameter:
    new = nn.Parameter(data, parameter.requires_grad)
    vars(new).update(vars(parameter) | vars(new))
    return new


def without_large_parameters(build: Callable[[], nn.Module]) -> nn.Module:
    """Each large parameter goes to the meta device as a module registers it, before it is initialised."""
    moved = WeakIdKeyDictionary()  # so that tied parameters stay tied

    def move(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if not is_large(parameter) or is_meta(parameter) or parameter.stride(-1) == 0:
            return None  # a stride of 0 is one of the stand-ins below, being tied to another module
        if name in module._parameters:  # `from_pretrained` loads this one, and will ask for its device
            return moved.setdefault(parameter, _like(parameter, parameter.new_zeros(()).expand_as(parameter)))
        return moved.setdefault(parameter, _like(parameter, parameter.detach().to("meta")))

    with nn.modules.module.register_module_parameter_registration_hook(move):
        model = build()
    _replace(model, is_large, lambda tensor: torch.empty_like(tensor, device="meta"))
    return model


def _replace(model: nn.Module, which: Callable[[Tensor], bool], make: Callable[[Tensor], Tensor]) -> None:
    made: dict[Tensor, Tensor] = {}
    for module in model.modules():
        own: Any = {"recurse": False, "remove_duplicate": False}
        for name, tensor in [*module.named_parameters(**own), *module.named_buffers(**own)]:
            if which(tensor):
                if tensor not in made:
                    data = make(tensor)
                    made[tensor] = _like(tensor, data) if isinstance(tensor, nn.Parameter) else data
                setattr(module, name, made[tensor])


def allocate(model: nn.Module) -> None:
    """Give meta tensors addresses on the CPU. A page takes memory only once something is written to it."""
    _replace(model, is_meta, lambda tensor: torch.empty_like(tensor, device="cpu"))


def fill_with_noise(model: nn.Module) -> None:
    """Enough for a trial of the forward pass: all meta matrices become views of the same random numbers."""
    largest = max((p.numel() for p in model.parameters() if is_meta(p)), default=0)
    noise = torch.empty(largest).normal_(std=0.02)

    def make(tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter) and tensor.ndim > 1:
            return noise[: tensor.numel()].view(tensor.shape).to(tensor.dtype)
        return torch.full(tensor.shape, int(tensor.is_floating_point()), dtype=tensor.dtype)

    _replace(model, is_meta, make)


def description(model: nn.Module) -> str:
    """All but the values of a model's parameters and buffers: their shapes, and its modules' attributes."""
    parameters = [(name, p.shape, str(p.dtype), p.requires_grad) for name, p in model.named_parameters()]
    attributes = {
        name: {key: value for key, value in vars(module).items() if key not in _OF_EVERY_MODULE}
        for name, module in model.named_modules()
    }
    return json.dumps([parameters, attributes], default=_contents, skipkeys=True)


def _contents(value: Any) -> Any:
    """What JSON cannot hold, in a form that differs if the random numbers that went into it do."""
    if isinstance(value, nn.Module | nn.Parameter | type | ModuleType):
        return None
    if isinstance(value, Tensor | np.ndarray):
        return repr(value.reshape(-1)[:64].tolist())
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, FunctionType):
        return [value.__defaults__, [cell.cell_contents for cell in value.__closure__ or ()]]
    return dict(getattr(value, "__dict__", {}))

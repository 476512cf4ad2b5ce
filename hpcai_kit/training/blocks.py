"""A model's blocks: the units that are sharded, checkpointed and compiled one by one."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

_CONTAINERS = nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict  # these are never called


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def has_layers(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The first of these that the model has:

    1. the outermost modules that sit in a ModuleList or Sequential and have layers inside them;
    2. stages that are attributes, such as a U-Net's `down1` and `up1`;
    3. single layers in a list, as in Sequential(Linear, ReLU, Linear).
    """

    def listed(module: nn.Module, nested: bool) -> Iterator[nn.Module]:
        for child in filter(has_weights, module.children()):
            wanted = not isinstance(child, _CONTAINERS) and (has_layers(child) or not nested)
            if wanted and isinstance(module, nn.ModuleList | nn.Sequential):
                yield child
            else:
                yield from listed(child, nested)

    found = list(listed(model, nested=True)) or _stages(model) or list(listed(model, nested=False))
    return list(dict.fromkeys(found))


def _stages(module: nn.Module) -> list[nn.Module]:
    """Two or more modules with layers inside them. One that holds nothing but stages is replaced by them."""
    found = []
    for child in (child for child in module.children() if has_weights(child) and has_layers(child)):
        only_stages = all(map(has_layers, filter(has_weights, child.children())))
        inner = _stages(child) if only_stages or isinstance(child, _CONTAINERS) else []
        found += inner or ([] if isinstance(child, _CONTAINERS) else [child])
    return _stages(found[0]) if len(found) == 1 else found


def untied(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """The blocks that share no parameter with the rest of the model. FSDP must shard a tied one once."""

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(p for part in module.modules() for p in part.parameters(recurse=False))

    everywhere = uses(model)
    return [block for block in blocks if all(everywhere[p] == n for p, n in uses(block).items())]


def batch_norms(module: nn.Module) -> list[nn.Module]:
    """The layers that keep running statistics of the batches they see."""
    return [part for part in module.modules() if getattr(part, "running_mean", None) is not None]

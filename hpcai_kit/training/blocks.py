"""A model's blocks, the units that are sharded and checkpointed; and checkpointing itself."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

aten = torch.ops.aten
# Selective checkpointing keeps what these return, which is dear to compute, and recomputes the rest.
_WORTH_KEEPING = [aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default]


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost layers that sit in a ModuleList or Sequential and have layers inside them.

    In a model that has none, such as Sequential(Linear, ReLU, Linear), each listed layer with weights.
    """

    def listed(module: nn.Module, nested: bool) -> Iterator[nn.Module]:
        for child in module.children():
            callable_ = not isinstance(child, nn.ModuleList | nn.ModuleDict | nn.ParameterList)
            wanted = callable_ and any(True for _ in (child.children() if nested else child.parameters()))
            if wanted and isinstance(module, nn.ModuleList | nn.Sequential):
                yield child
            else:
                yield from listed(child, nested)

    def with_weights(nested: bool) -> list[nn.Module]:
        return [block for block in dict.fromkeys(listed(model, nested)) if list(block.parameters())]

    return with_weights(nested=True) or with_weights(nested=False)


def untied(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """The blocks that share no parameter with the rest of the model. FSDP must shard a tied one once."""

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(p for part in module.modules() for p in part.parameters(recurse=False))

    everywhere = uses(model)
    return [block for block in blocks if all(everywhere[p] == n for p, n in uses(block).items())]


def batch_norms(module: nn.Module) -> list[nn.Module]:
    """The layers that keep running statistics of the batches they see."""
    return [part for part in module.modules() if getattr(part, "running_mean", None) is not None]


def checkpoint_block(block: nn.Module, selective: bool) -> None:
    """Make `block` drop its activations, and compute them again when the backward pass needs them."""
    # A subclass, not a wrapper: the block keeps its attributes, and its parameters keep their names.
    plain: Any = type(block)
    block.__class__ = _checkpointed(plain, selective, bool(batch_norms(block)))


@cache  # torch.compile shares one program between blocks only if they have the same class
def _checkpointed(plain: Any, selective: bool, keeps_statistics: bool) -> type[nn.Module]:
    options: dict[str, Any] = (
        {"context_fn": partial(create_selective_checkpoint_contexts, _WORTH_KEEPING)} if selective else {}
    )

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        run: Callable[..., Any] = partial(plain.forward, self, **kwargs)
        if not torch.is_grad_enabled():
            return run(*args)
        if keeps_statistics:
            run = _counting_the_batch_once(self, run)
        return checkpoint(run, *args, use_reentrant=False, **options)

    return type(plain.__name__, (plain,), {"forward": forward})


def _counting_the_batch_once(block: nn.Module, run: Callable[..., Any]) -> Callable[..., Any]:
    """Recomputing would update batch norm's running statistics again, so it gets copies to update."""
    copies = [
        (norm, name, buffer.clone()) for norm in batch_norms(block) for name, buffer in norm.named_buffers()
    ]
    recomputing = False

    def once(*args: Any) -> Any:
        nonlocal recomputing
        with _swapped(copies if recomputing else []):
            recomputing = True
            return run(*args)

    return once


@contextmanager
def _swapped(buffers: list[tuple[nn.Module, str, torch.Tensor]]) -> Iterator[None]:
    originals = [(module, name, getattr(module, name)) for module, name, _ in buffers]
    for module, name, buffer in buffers:
        setattr(module, name, buffer)
    try:
        yield
    finally:
        for module, name, buffer in originals:
            setattr(module, name, buffer)

"""Activation checkpointing: drop a block's activations, and compute them again in the backward pass."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from hpcai_kit.training.blocks import batch_norms, has_layers, has_weights

aten = torch.ops.aten
# Selective checkpointing keeps what these return, which is costly to compute, and recomputes the rest.
_WORTH_KEEPING = [aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default]
_FEWEST_FLAT_LAYERS = 4


def checkpoint_block(block: nn.Module, selective: bool) -> None:
    """Change `block` in place. A subclass, unlike a wrapper, keeps its attributes and parameter names."""
    has_buffers = next(block.buffers(), None) is not None
    plain: Any = type(block)
    block.__class__ = _checkpointed(plain, selective, has_buffers, bool(batch_norms(block)))


def checkpoint_flat_layers(model: nn.Module, blocks: list[nn.Module], selective: bool) -> list[nn.Module]:
    """Checkpoint each flat Sequential of n layers in segments of √n. Gives the blocks that are left.

    A checkpoint around a single layer saves nothing, because its input is all that the layer keeps anyway.
    """
    stages = [block for block in blocks if has_layers(block)]
    # With only an encoder and a decoder, recomputing one would still hold half of the activations.
    in_stages = {module for stage in stages for module in stage.modules() if len(stages) > 2}
    for module in model.modules():
        is_plain = isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward
        layers = list(module) if isinstance(module, nn.Sequential) and is_plain else []
        # A segment starts at a layer with weights. ReLU(inplace=True) would overwrite the saved input.
        starts = [index for index, layer in enumerate(layers) if has_weights(layer)]
        if len(starts) >= _FEWEST_FLAT_LAYERS and module not in in_stages and not set(layers) & set(stages):
            edges = (*starts[:: round(math.sqrt(len(starts)))], len(layers))
            module.__class__ = _segmented(type(module), selective, edges)
            blocks = [block for block in blocks if block is not module and block not in layers]
    return blocks


@cache  # torch.compile shares one program between blocks only if they have the same class
def _checkpointed(plain: Any, selective: bool, has_buffers: bool, has_batch_norm: bool) -> type[nn.Module]:
    options = _options(selective)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        run: Callable[..., Any] = partial(plain.forward, self, **kwargs)
        if not torch.is_grad_enabled():
            return run(*args)
        if has_batch_norm or (has_buffers and not torch.compiler.is_compiling()):
            run = _updating_buffers_once([self], run)
        return checkpoint(run, *args, use_reentrant=False, **options)

    return type(plain.__name__, (plain,), {"forward": forward})


def _segmented(plain: Any, selective: bool, edges: tuple[int, ...]) -> type[nn.Module]:
    def in_turn(layers: list[nn.Module], x: Any) -> Any:
        for layer in layers:
            x = layer(x)
        return x

    def forward(self: nn.Sequential, x: Any) -> Any:
        layers = list(self)
        if not torch.is_grad_enabled() or len(layers) != edges[-1]:  # a slice has this class too
            return in_turn(layers, x)
        x = in_turn(layers[: edges[0]], x)
        for start, end in pairwise(edges):
            run = _updating_buffers_once(layers[start:end], partial(in_turn, layers[start:end]))
            x = checkpoint(run, x, use_reentrant=False, **_options(selective))
        return x

    return type(plain.__name__, (plain,), {"forward": forward})


def _options(selective: bool) -> dict[str, Any]:
    return {"context_fn": partial(create_selective_checkpoint_contexts, _WORTH_KEEPING)} if selective else {}


def _updating_buffers_once(layers: Sequence[nn.Module], run: Callable[..., Any]) -> Callable[..., Any]:
    """Recomputing would update batch norm's or spectral norm's buffers again, so it gets their old values."""
    modules = [module for layer in layers for module in layer.modules()]
    copies = [(m, name, buffer.clone()) for m in modules for name, buffer in m.named_buffers(recurse=False)]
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

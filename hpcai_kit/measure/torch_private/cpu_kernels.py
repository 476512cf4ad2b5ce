"""Kernels that replace torch's slow or inexact 16-bit ones on a CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_kernels: list[torch.library.Library] = []  # torch removes a library's kernels when it is dropped


@contextmanager
def summing_in_fp32(products: bool = True) -> Iterator[None]:
    """Route 16-bit operators through fp32 and round their results, as a GPU's kernels do inside.

    These kernels sit below autocast and autograd, so those work, and save tensors, as they always do.
    """
    if _kernels:
        yield
        return
    aten = torch.ops.aten
    # Each operator, and which of its results stay in fp32. On every CPU, torch sums layer norm's weight
    # gradients in 16 bits, which in bf16 can put them off by a tenth.
    operators: dict[Any, tuple[int, ...]] = {aten.native_layer_norm_backward.default: (1, 2)}
    if products:
        attention = aten._scaled_dot_product_flash_attention_for_cpu.default
        attention_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        operators |= {attention: (1,), attention_backward: ()}
        for op in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten.convolution_backward):
            operators[op.default] = ()
    _kernels.append(torch.library.Library("aten", "IMPL"))
    try:
        for op in (aten.layer_norm, aten.group_norm, aten.rms_norm):
            _kernels[0].impl(
                op.default, _with_weights_like_input(op.default), "AutocastCPU", with_keyset=True
            )
        for op, unrounded in operators.items():
            _kernels[0].impl(op, _in_fp32(op, unrounded), "BackendSelect", with_keyset=True)
        for op in (aten.mm, aten.addmm, aten.bmm) if products else ():  # as compiled code calls them
            _kernels[0].impl(op.out, _into_out(op), "BackendSelect", with_keyset=True)
        yield
    finally:
        _kernels.clear()


def _with_weights_like_input(op: Any) -> Callable[..., Any]:
    """FSDP gives a norm 16-bit weights. Only CUDA's autocast accepts an fp32 input with them."""

    def kernel(_: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if x.dtype == torch.float32:
            args = tuple(value.float() if isinstance(value, Tensor) else value for value in args)
        with torch.autocast("cpu", enabled=False):
            return op(x, *args, **kwargs)

    return kernel


def _in_fp32(op: Any, unrounded: tuple[int, ...]) -> Callable[..., Any]:
    def kernel(keys: Any, first: Tensor, *args: Any, **kwargs: Any) -> Any:
        keys, dtype = keys.remove(torch.DispatchKey.BackendSelect), first.dtype  # next: torch's own kernel
        if dtype not in (torch.bfloat16, torch.float16) or not first.is_cpu:
            return op.redispatch(keys, first, *args, **kwargs)

        def widen(value: Any) -> Any:
            return value.float() if isinstance(value, Tensor) and value.dtype == dtype else value

        result = op.redispatch(keys, *map(widen, (first, *args)), **{k: widen(v) for k, v in kwargs.items()})
        if isinstance(result, Tensor):
            return result.to(dtype)
        return tuple(
            part if part is None or i in unrounded else part.to(dtype) for i, part in enumerate(result)
        )

    untraced: Callable[..., Any] = torch.compiler.disable(kernel)
    return untraced


def _into_out(op: Any) -> Callable[..., Any]:
    def kernel(keys: Any, *args: Any, out: Tensor, **kwargs: Any) -> Any:
        if out.dtype not in (torch.bfloat16, torch.float16) or not out.is_cpu:
            return op.out.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args, out=out, **kwargs)
        result = op.default(*args, **kwargs)
        return out.resize_(result.shape).copy_(result)

    untraced: Callable[..., Any] = torch.compiler.disable(kernel)
    return untraced

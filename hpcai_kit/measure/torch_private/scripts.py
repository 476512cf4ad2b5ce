"""The private names and patches that running and measuring an unchanged script needs."""

import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch._C._distributed_c10d import PrefixStore, TCPStore
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from hpcai_kit.measure.torch_private import dispatch_modes, replaced

Wrap = Callable[[Any], Any]


def meeting_at(address: str, port: int, rank: int, ranks: int) -> Any:
    """A context in which `init_process_group` uses the store at this address, whichever it was given."""
    calls = itertools.count()

    def wrap(create: Any) -> Any:
        def connect(_host: str, _port: int, *place: Any, **options: Any) -> Any:
            if place[:2] != (rank, ranks):  # a group of the script's own making
                return create(_host, _port, *place, **options)
            store = TCPStore(address, port, timeout=place[2])
            return PrefixStore(f"group{next(calls)}", store)

        return connect

    return replaced(sys.modules["torch.distributed.rendezvous"], "_create_c10d_store", wrap)


def when_cuda_starts(callback: Callable[[], None]) -> None:
    torch.cuda._lazy_call(callback)


@contextmanager
def wrap_training_calls(backward: Wrap, scale: Wrap, update: Wrap) -> Iterator[None]:
    """Wrap `backward`, and a GradScaler's two methods. torch.compile does not trace the wrappers."""
    owners = [(torch.autograd, "backward", backward)]
    for scaler in (torch.GradScaler, ShardedGradScaler):
        owners += [(scaler, "scale", scale), (scaler, "update", update)]  # type: ignore[list-item]
    with ExitStack() as stack:
        for owner, name, wrap in owners:
            untraced = torch.compiler.disable(wrap(getattr(owner, name)))
            stack.enter_context(replaced(owner, name, lambda _, wrapper=untraced: wrapper))  # type: ignore[misc]
        yield


def announcing_compiled_calls(announce: Callable[[nn.Module, Any, Any], None]) -> Any:
    """A context in which a module that is compiled in place, and so runs no hooks, announces its calls."""

    def wrap(compile_: Any) -> Any:
        def compile(module: nn.Module, *args: Any, **kwargs: Any) -> None:
            compile_(module, *args, **kwargs)
            compiled: Any = module._compiled_call_impl

            def called(*args: Any, **kwargs: Any) -> Any:
                if not torch.compiler.is_compiling():
                    announce(module, args, kwargs)
                return compiled(*args, **kwargs)

            module._compiled_call_impl = called

        return compile

    return replaced(nn.Module, "compile", wrap)


def keywords_of_hooked_call() -> Any:
    """Call this from a global forward pre-hook, which torch gives only the positional arguments."""
    return sys._getframe(2).f_locals.get("kwargs", {})


def has_compiled() -> bool:
    return bool(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def script_is_intercepting() -> bool:
    """Whether a dispatch mode or saved-tensor hooks are active, as inside activation checkpointing."""
    return bool(dispatch_modes() or torch._C._autograd._top_saved_tensors_default_hooks(True))

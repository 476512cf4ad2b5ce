"""A fix for older releases of torch, in which Gloo's reduce-scatter adds up whatever `op` asks for.

FSDP asks for the mean, so on CPU ranks its gradients would silently be too large by the number of ranks.
2.8 has the fault and 2.13 does not. The fix gives the right mean with the fault or without it.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist


def fix_reduce_scatter() -> None:
    if torch.__version__ < "2.13":  # torch compares this as a version, not as text
        for name in ("reduce_scatter", "reduce_scatter_tensor"):
            setattr(dist, name, _heeding_op(getattr(dist, name)))


def _heeding_op(collective: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(collective)

    @functools.wraps(collective)
    def fixed(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        output, op, group = given["output"], given.get("op", dist.ReduceOp.SUM), given.get("group")
        if op == dist.ReduceOp.SUM or not _over_gloo(output, group):
            return collective(*args, **kwargs)
        if op != dist.ReduceOp.AVG:
            raise NotImplementedError("Before torch 2.13, reduce-scatter over Gloo only with SUM or AVG.")
        work = collective(**given | {"op": dist.ReduceOp.SUM})
        if work is not None:
            work.wait()
        output.div_(dist.get_world_size(group))
        return work

    return fixed


def _over_gloo(tensor: torch.Tensor, group: Any) -> bool:
    backend = dist.get_backend(group)  # "undefined" if torch chose, or such as "cpu:gloo,cuda:nccl"
    return backend == "gloo" or (tensor.is_cpu and (backend == "undefined" or "gloo" in backend))

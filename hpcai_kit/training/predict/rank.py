"""Inference on each rank: its own run of consecutive samples, so joining them in rank order is enough."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hpcai_kit import launcher
from hpcai_kit.base.errors import UsageError
from hpcai_kit.measure.meter import Meter
from hpcai_kit.training.batches import load, split
from hpcai_kit.training.checkpoints import state, weights_file
from hpcai_kit.training.model_setup import build_model
from hpcai_kit.training.parallelize import parallelize
from hpcai_kit.training.precision import autocast, precision_stand_in, stand_in_label
from hpcai_kit.training.probe import unshardable_blocks
from hpcai_kit.training.recipe import Recipe
from hpcai_kit.workloads import Batch, Workload

Forward = Callable[[nn.Module, Batch], Any]


@dataclass(frozen=True)
class Inference:
    workload: Workload  # its `data` is what to predict on
    weights: Path | weights_file.Weights
    recipe: Recipe
    forward: Forward


def usual_forward(model: nn.Module, batch: Batch) -> Any:
    """A sample is an input, a tuple that begins with the model's inputs, or its keyword arguments."""
    if isinstance(batch, Mapping):
        return model(**batch)
    if not isinstance(batch, list | tuple):
        return model(batch)
    if not inspect.ismethod(model.forward):  # TorchScript's, say, which has no signature to read
        return model(batch[0])
    arguments = inspect.signature(model.forward).parameters.values()
    required = sum(a.default is a.empty and a.kind <= a.POSITIONAL_OR_KEYWORD for a in arguments)
    return model(*batch[: max(1, required)])


@torch.no_grad()
def predict_rank(job: Inference) -> list[Any]:
    """This rank's predictions, batch by batch, on the CPU."""
    workload, recipe, device = job.workload, job.recipe, launcher.device()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    samples = list(range(len(workload.data)))
    rounds = -(-len(samples) // workload.batch_size)
    share, shares = recipe.share_of(rank, ranks)
    pieces = split(split(samples, shares)[share], rounds)
    pieces = [pieces[0], *pieces]  # the first is done twice: once to warm up and to watch the memory
    # A sharded forward pass is a collective. A rank with nothing left joins in, and drops its result.
    batches = load(workload, [piece or [0] for piece in pieces], device, recipe.workers, seed=share)

    model = build_model(replace(workload, loss=job.forward), recipe, seed=0).eval()
    state.load_weights(
        model, state.read_weights(job.weights) if isinstance(job.weights, Path) else job.weights
    )
    outside = frozenset[str]()
    if recipe.sharded and not workload.built_in:
        outside = unshardable_blocks(replace(workload, loss=job.forward), model, 1)
    caller = parallelize(model, workload, recipe, device, unshardable=outside)

    meter = Meter(caller, steps=len(pieces), warmup=1, memory_step=1, budget=recipe.budget_bytes)
    meter.describe(
        label="inference",
        workload=workload.name,
        recipe=asdict(recipe),
        model_ranks=recipe.model_ranks,
        stand_in=stand_in_label(recipe.precision, device),
    )
    kept = []
    with precision_stand_in(recipe.precision):
        for number, piece in enumerate(pieces):
            with meter.step(samples=len(piece)), autocast(recipe.precision, device):
                output = _to_cpu(caller(job.forward, next(batches)), len(piece) or 1)
            kept += [output] if piece and number and recipe.speaks_for_share(rank, ranks) else []
    return kept


def _to_cpu(output: Any, samples: int) -> Any:
    """Results must not pile up on a GPU. A copy also lets go of whatever a view was a view of."""
    if isinstance(output, Mapping):
        return {name: _to_cpu(value, samples) for name, value in output.items()}
    if isinstance(output, list | tuple):
        return tuple(_to_cpu(value, samples) for value in output)
    if not isinstance(output, Tensor) or output.shape[:1] != (samples,):
        got = f"the shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise UsageError(
            f"A prediction must be tensors with one row for each sample; a batch of {samples} gave {got}. "
            "Say what to keep, as in forward=lambda model, batch: model(**batch).logits."
        )
    return output.to("cpu", copy=True)


def join(batches: list[Any]) -> Any:
    """One tensor from many; or a tuple or dictionary of such."""
    if isinstance(first := batches[0], dict):
        return {name: join([batch[name] for batch in batches]) for name in first}
    if isinstance(first, tuple):
        return tuple(join(list(parts)) for parts in zip(*batches, strict=True))
    if len(shapes := {tuple(batch.shape[1:]) for batch in batches}) > 1:
        raise UsageError(f"Predictions of the shapes {sorted(shapes)[:3]} cannot be joined. Pad them to one.")
    return torch.cat(batches)

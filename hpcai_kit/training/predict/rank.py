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
from hpcai_kit.training.batches import inference_batches, load
from hpcai_kit.training.checkpoints import state, weights_file
from hpcai_kit.training.model_setup import build_model
from hpcai_kit.training.parallelize import parallelize
from hpcai_kit.training.precision import autocast, emulation_label, precision_stand_in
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
    dp_rank, dp_size = recipe.data_parallel_rank(rank, ranks)
    mine = inference_batches(len(workload.data), dp_rank, dp_size, -(-workload.batch_size // dp_size))
    mine = [mine[0], *mine]  # the first is done twice: once to warm up and to watch the memory
    # A sharded forward pass is a collective. A rank with nothing left joins in, and drops its result.
    batches = load(workload, [indices or [0] for indices in mine], device, recipe.workers, seed=dp_rank)

    model = build_model(replace(workload, loss=job.forward), recipe, seed=0, will_load=True).eval()
    state.load_weights(model, job.weights)
    outside = frozenset[str]()
    if recipe.sharded and not workload.built_in:
        outside = unshardable_blocks(replace(workload, loss=job.forward), model, 1)
    caller = parallelize(model, workload, recipe, device, unshardable=outside)

    meter = Meter(caller, steps=len(mine), warmup=1, memory_step=1, budget=recipe.budget_bytes)
    meter.describe(
        label="inference",
        workload=workload.name,
        recipe=asdict(recipe),
        model_ranks=recipe.model_ranks,
        stand_in=emulation_label(recipe.precision, device),
    )
    kept = []
    with precision_stand_in(recipe.precision):
        for number, indices in enumerate(mine):
            with meter.step(samples=len(indices)), autocast(recipe.precision, device):
                output = _to_cpu(caller(job.forward, next(batches)), len(indices) or 1)
            kept += [output] if indices and number and recipe.is_first_in_model_group(rank, ranks) else []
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

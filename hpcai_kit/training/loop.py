"""What each rank runs: set up, take the steps under a Meter, evaluate."""

from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from itertools import islice, tee
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from hpcai_kit import launcher
from hpcai_kit.measure import Meter
from hpcai_kit.measure.devices import uses_tf32
from hpcai_kit.measure.gpu_speed import half_precision, has_tf32
from hpcai_kit.records import emit, run_folder
from hpcai_kit.training.batches import global_batches, load, pieces
from hpcai_kit.training.blocks import batch_norms
from hpcai_kit.training.checkpoints import checkpoint_folder, state
from hpcai_kit.training.checkpoints.resuming import Checkpoints
from hpcai_kit.training.checkpoints.save_timer import Saving
from hpcai_kit.training.evaluation import evaluate, example_maps
from hpcai_kit.training.precision import precision_stand_in, stand_in_label
from hpcai_kit.training.recipe import Recipe
from hpcai_kit.training.strategies import data_parallel
from hpcai_kit.training.trainer import Trainer
from hpcai_kit.workloads import Workload


@dataclass(frozen=True)
class Plan:
    workload: Workload
    recipe: Recipe
    label: str
    seed: int = 0
    devices: int = 1  # per rank: more than one only under "dp"
    load: Path | None = None  # weights to start from
    save: Path | None = None  # for the weights at the end
    saving: Saving | None = None  # checkpoints on the way
    notes: tuple[str, ...] = ()


def train_rank(plan: Plan) -> dict[str, float]:
    """Gives the held-out metrics, which are the same on every rank."""
    workload, recipe, device = plan.workload, plan.recipe, launcher.device()
    with precision_stand_in(recipe.precision):
        emit("setup", **describe(plan, device))  # first: a model may not even fit
        if device.type == "cuda":
            torch.backends.cudnn.benchmark = True  # try each convolution's kernels once, keep the fastest
        trainer = Trainer(workload, recipe, device, plan.seed, plan.devices)
        if trainer.shares * plan.devices * recipe.accumulation > 1:
            emit("setup", notes=why_splitting_matters(trainer.model))
        if plan.saving:
            resume_and_take_steps(trainer, plan, plan.saving)
        else:
            take_steps(trainer, plan)
        if plan.save:
            weights = state.gather_weights(trainer.model, keep=trainer.rank == 0)
            if trainer.rank == 0:
                state.write_weights(weights, plan.save)
        if workload.held_out is None:
            return {}

        emit("phase", text="evaluating")
        metrics = evaluate(
            trainer,
            workload.batch_size
            // (trainer.shares * plan.devices * recipe.accumulation * (recipe.microbatches or 1)),
        )
        maps = example_maps(trainer) if workload.maps else None
    if trainer.rank == 0:
        emit("setup", metrics=metrics)
        if maps:
            emit("maps", **maps)
    return metrics


def resume_and_take_steps(trainer: Trainer, plan: Plan, saving: Saving) -> None:
    """Always look for a checkpoint: a job that was requeued starts just as a new one does."""
    folder = saving.folder or (run_folder() or Path.cwd()) / "checkpoints"
    with checkpoint_folder.claimed(folder) if trainer.rank == 0 else nullcontext():
        checkpoints = Checkpoints(trainer, folder, saving, plan.seed)
        notes = checkpoints.resume()
        take_steps(trainer, replace(plan, notes=(*plan.notes, *notes)), checkpoints)


def take_steps(trainer: Trainer, plan: Plan, checkpoints: Checkpoints | None = None) -> None:
    workload, recipe, first = plan.workload, plan.recipe, trainer.steps_done
    if plan.load and first == 0:
        state.load_weights(trainer.model, state.read_weights(plan.load))
    steps = workload.steps - first
    order = global_batches(len(workload.data), workload.batch_size, plan.seed, first)
    shares = (pieces(b, trainer.share, trainer.shares, recipe.accumulation) for b in islice(order, steps))
    shares_to_train_on, shares_to_load = tee(shares)  # the loader runs ahead
    indices = (piece for share in shares_to_load for piece in share)
    seed = plan.seed + 1 + trainer.share + first * trainer.shares  # resumed workers need new draws
    batches = load(workload, indices, trainer.device, recipe.workers, seed)

    called = trainer.pipeline.stage if trainer.pipeline else trainer.parallel
    meter = Meter(called, trainer.optimizer, steps=steps, budget=recipe.budget_bytes)
    meter.describe(**describe(plan, trainer.device), loss=checkpoints.losses if checkpoints else [])
    meter.describe(parameters=trainer.whole_size)
    for share in shares_to_train_on:
        sizes = [len(piece) for piece in share]
        with meter.step(samples=sum(sizes)):
            loss = trainer.step(batches, sizes)
            meter.log_loss(loss)
        if checkpoints:
            checkpoints.after_step(loss, sum(sizes))
    meter.flush()


def describe(plan: Plan, device: torch.device) -> dict[str, Any]:
    """What this run's numbers will mean."""
    recipe, notes = plan.recipe, list(plan.notes)
    if getattr(plan.workload.data, "generated", False):
        notes.append("The data is generated, so its metrics say nothing about real data.")
    on_threads = data_parallel.STAND_IN if plan.devices > 1 and device.type == "cpu" else None
    if recipe.strategy == "dp" and plan.devices == 1:
        notes.append("With one device, DP has nothing to share out.")
    if recipe.precision == "bf16" and half_precision(device) != "bf16":
        notes.append("This GPU only emulates bf16. fp16 is faster on it.")
    if recipe.tf32 and not has_tf32(device):
        notes.append("This device has no TF32, so it multiplies in fp32.")
    # The notebook's own setting reaches the ranks, so TF32 may be on without the recipe asking for it.
    recipe = replace(recipe, tf32=has_tf32(device) and (recipe.tf32 or uses_tf32()))
    if recipe.shard_ranks == dist.get_world_size() // recipe.model_ranks:
        notes.append("All ranks share one copy of the model, so this HSDP is FSDP.")
    return {
        "label": plan.label,
        "workload": plan.workload.name,
        "recipe": asdict(recipe),
        "global_batch": plan.workload.batch_size,
        "devices": plan.devices if plan.devices > 1 else None,
        "model_ranks": recipe.model_ranks,
        "budget_bytes": recipe.budget_bytes,
        "stand_in": "; ".join(filter(None, [on_threads, stand_in_label(recipe.precision, device)])) or None,
        "notes": notes,
    }


def why_splitting_matters(model: nn.Module) -> list[str]:
    """The layers that make a split batch differ from a whole one. That is no bug, but it must be said."""
    notes = []
    if batch_norms(model):
        notes.append("Batch norm sees one piece of the batch at a time, so losses differ from one device's.")
    if any("Dropout" in type(layer).__name__ and getattr(layer, "p", 0) > 0 for layer in model.modules()):
        notes.append("Dropout draws other masks for a split batch, so losses differ from one device's.")
    return notes

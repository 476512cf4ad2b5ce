"""`hpcai doctor --rehearse`: every strategy on the site's own devices, and recordings to fall back on."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from hpcai_kit import workloads
from hpcai_kit.doctor.finding import Finding
from hpcai_kit.launcher import Placement, RunFailed, device
from hpcai_kit.launcher.runs import launch_on
from hpcai_kit.measure.summary import source_of
from hpcai_kit.savings.ladder import NOT_A_RECORDING, ladder
from hpcai_kit.savings.scaling import scaling
from hpcai_kit.training import Recipe, sizing, train
from hpcai_kit.training.batches import micro_batches
from hpcai_kit.training.checkpoints.state import whole
from hpcai_kit.training.loop import Plan
from hpcai_kit.training.precision import precision_stand_in
from hpcai_kit.training.strategies import STRATEGIES, strategy_named
from hpcai_kit.training.trainer import Trainer
from hpcai_kit.workloads.definition import to_device

_TOLERANCE = {"fp32": 1e-4, "bf16": 5e-2, "fp16": 5e-2}  # of the gradient's norm
_RECIPES = [Recipe(name) for name in STRATEGIES if "any model" in strategy_named(name).works_with]


def gradient_error(plan: Plan) -> float:
    """How far this recipe's gradient is from one plain fp32 process's, as a fraction of its norm."""
    workload, here = plan.workload, device()
    torch.backends.cudnn.allow_tf32 = False  # or the two would differ by its rounding
    torch.manual_seed(plan.seed)
    plain = workload.model().to(here)
    workload.loss(plain, to_device(workload.batch(), here)).backward()
    with precision_stand_in(plan.recipe.precision):
        trainer = Trainer(workload, plan.recipe, here, plan.seed, plan.devices)
        (local,) = micro_batches(list(range(workload.batch_size)), trainer.rank, trainer.ranks, 1)
        batch = torch.utils.data.default_collate([workload.data[index] for index in local])
        trainer.compute_gradients(iter([to_device(batch, here)]), [len(local)])
    ours, theirs = (
        torch.cat([whole(p.grad).flatten() for p in model.parameters() if p.grad is not None])
        for model in (trainer.model, plain)
    )
    return float((ours / trainer.scaler.get_scale() - theirs).norm() / theirs.norm())


def rehearse(placed: Placement, folder: Path) -> Iterator[Finding]:
    workload = workloads.workload("climate", "tiny")
    workload = replace(workload, batch_size=max(workload.batch_size, placed.ranks))
    gpu = sizing.gpu_of(placed)
    for recipe in [*_RECIPES, Recipe("fsdp", gpu.half if gpu else "bf16", activation_checkpointing="full")]:
        part = train.narrowed(placed, recipe)
        if recipe.parallelism.one_process and part.ranks == 1:
            yield Finding(
                recipe.label, "warn", "not tried: one rank a node", "DP needs `ranks_per_node` above 1."
            )
            continue
        plan = train.make_plan(workload, recipe, part, None, seed=0)
        ranks = replace(part, ranks=part.ranks // plan.devices)
        remedy = "Leave this strategy out of the class, and report it with the output of `hpcai doctor`."
        try:
            errors = launch_on(ranks, gradient_error, plan, stall_timeout=120, quiet=True).results
        except RunFailed as failure:
            yield Finding(recipe.label, "fail", str(failure), remedy)
            continue
        error = math.nan if any(map(math.isnan, errors)) else max(errors)
        detail = f"gradients within {error:.0e} of one process's"
        good = error <= _TOLERANCE[recipe.precision]
        yield Finding(recipe.label, "ok", detail) if good else Finding(recipe.label, "fail", detail, remedy)

    if gpu and source_of(gpu.name) == "emulated":
        yield Finding("recording", "warn", NOT_A_RECORDING, "Rehearse on real GPUs.")
        return
    folder.mkdir(parents=True, exist_ok=True)
    for name, experiment in (("ladder", ladder), ("scaling", scaling)):
        found = experiment("climate", ranks=placed.ranks, nodes=placed.nodes, site=placed.site, quiet=True)
        found.save(folder / f"{name}.json")
        yield Finding("recording", "ok", f"saved {folder / name}.json")

"""One of the kit's own runs, in the planner's terms."""

import torch

from hpcai_kit.base.errors import UsageError
from hpcai_kit.planner import Layout, Model
from hpcai_kit.training import Recipe
from hpcai_kit.workloads import Workload
from hpcai_kit.workloads.climate import Downscaler
from hpcai_kit.workloads.gpt import GPT, VOCABULARY
from hpcai_kit.workloads.transformer import heads_for


def gpt_model(width: int, depth: int, seq: int) -> Model:
    return Model("gpt", depth, width, heads_for(width), seq, VOCABULARY, positions=seq)


def model_of(workload: Workload) -> Model:
    with torch.device("meta"):  # shapes without storage
        built = workload.model()
    if not isinstance(built, GPT | Downscaler):
        raise UsageError(
            f'The planner knows the shapes of "gpt" and "climate", not of {workload.name!r}. '
            "Describe a transformer of your own with planner.Model, and give it to planner.estimate."
        )
    (seq, width), depth = built.position.shape, len(built.blocks)
    if isinstance(built, GPT):
        return gpt_model(width, depth, seq)
    return Model("climate", depth, width, heads_for(width), seq, vocab=0, causal=False, positions=seq)


def layout_of(recipe: Recipe, ranks: int, global_batch: int) -> Layout:
    """`recipe` has nothing left open: see `Recipe.on`."""
    zero = recipe.parallelism.zero_stage
    unknown = {
        f'"{recipe.strategy}"': zero is None,
        "compiled code": recipe.compile,
        "SGD": recipe.optimizer != "adamw",
        "GPipe's memory": recipe.pipeline_schedule != "1f1b",
        # The planner's recomputes attention alone. The kit's recomputes all but the products.
        "the kit's selective checkpointing": recipe.activation_checkpointing == "selective",
    }
    if names := [name for name, applies in unknown.items() if applies]:
        raise UsageError(f"The planner has no model of {' or '.join(names)}.")
    dp = ranks // recipe.model_ranks
    return Layout(
        dp,
        recipe.tp,
        recipe.pp,
        micro_batch=max(1, global_batch // (dp * recipe.accumulation * (recipe.microbatches or 1))),
        seq_parallel=recipe.sequence_parallel,
        zero=zero or 0,
        recompute=str(recipe.activation_checkpointing),
        precision="fp32" if recipe.precision == "fp32" else "autocast",
        overlap=recipe.pp == 1,
        balanced=False,
        bucket_view=recipe.accumulation == 1,
    )

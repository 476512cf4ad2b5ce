"""hk.dry_run: a rank's memory and communication, without the hardware."""

from dataclasses import replace

from hpcai_kit.base.checks import require_count
from hpcai_kit.base.errors import UsageError
from hpcai_kit.launcher import place
from hpcai_kit.launcher.runs import launch
from hpcai_kit.measure.summary import Summary
from hpcai_kit.savings.dry_run.rank import rehearse
from hpcai_kit.training import Recipe, train
from hpcai_kit.training.splitting.degrees import require_splittable
from hpcai_kit.workloads import Workload


def dry_run(
    workload: Workload | str,
    recipe: Recipe | None = None,
    *,
    ranks: int | None = None,
    nodes: int | None = None,
    batch_size: int | None = None,
    label: str | None = None,
    quiet: bool = True,
) -> Summary:
    """Predict one step of `hk.train` on any number of ranks. It runs here, on tensors that hold no data.

    Args:
        workload, recipe, ranks, nodes, batch_size, label: as for `hk.train`, with the same defaults.
        quiet: show no progress.

    Returns:
        A summary with `peak_bytes`, `at_peak` and `collectives`, and no times. With a `memory_budget` in the
        recipe, `out_of_memory` says whether the peak is over it.

    Raises:
        UsageError: if the recipe cannot be predicted.
        RunFailed: if the model looks at its data.
    """
    recipe = train.as_recipe(recipe)
    try:
        where = train.place_recipe(recipe, ranks, nodes, None)
        ranks, nodes = where.ranks, where.nodes
    except UsageError:  # more ranks than this site can run
        where, ranks, nodes = place(ranks=1), 1 if ranks is None else ranks, 1 if nodes is None else nodes
    require_count("ranks", ranks)
    require_count("nodes", nodes)
    if ranks % nodes:
        raise UsageError(f"{ranks} ranks cannot be spread evenly over {nodes} nodes.")
    if isinstance(workload, str):
        workload = train.built_in(workload, where, None, None)
    workload = train.changed(workload, batch_size=batch_size)
    recipe = train.for_workload(recipe, workload)
    if recipe.pp > 1:
        raise UsageError(
            "A dry run predicts one rank, and under pp each stage differs. Leave pp out, or measure a run."
        )
    if recipe.tp > 1 and recipe.precision == "fp16":
        raise UsageError('Under tp, fp16 looks for overflow in data that a dry run lacks. Try "bf16".')
    require_splittable(workload, recipe, ranks)
    recipe = recipe.on(ranks, nodes, workload.batch_size)
    if "dry_run" not in recipe.parallelism.works_with:
        raise UsageError(
            f'A dry run acts one rank, without data, and cannot predict "{recipe.strategy}". Measure a run.'
        )
    # In a process of its own, because the pretend process group is global.
    run = launch(
        rehearse,
        workload,
        recipe,
        ranks,
        ranks=1,
        site="local",
        device="cpu",
        backend=None,
        name="dry run",
        quiet=quiet,
    )
    summary: Summary = run.results[0]
    return replace(summary, label=label or recipe.label, nodes=nodes)

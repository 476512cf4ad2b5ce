"""Using a trained model: hk.export and hk.predict."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hpcai_kit.base.errors import UsageError
from hpcai_kit.launcher.placement import SiteName
from hpcai_kit.launcher.runs import Run, launch_on
from hpcai_kit.measure.summary import Summary
from hpcai_kit.training import Recipe, sizing
from hpcai_kit.training.checkpoints import checkpoint_folder, pretrained, state, weights_file
from hpcai_kit.training.predict.rank import Forward, Inference, join, predict_rank, usual_forward
from hpcai_kit.training.splitting.degrees import require_splittable
from hpcai_kit.training.train import as_recipe, changed, place_recipe, writable
from hpcai_kit.workloads.definition import Workload, indexed

_FILE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".tar", ".safetensors")


@dataclass(frozen=True, repr=False)
class Predictions:
    values: Any  # a tensor whose row i is sample i's prediction; or a tuple or dictionary of such
    summary: Summary  # samples_per_s, peak_bytes and the rest
    run: Run

    def __repr__(self) -> str:
        return f"<Predictions: .values, and {self.summary!r}>"


def export(checkpoints: str | os.PathLike[str], file: str | os.PathLike[str]) -> Path:
    """Write a checkpoint's weights as one plain state dict, which loads without the kit.

    Args:
        checkpoints: a folder of checkpoints, for its newest, or one checkpoint in it.
        file: has the safetensors format if its name ends so, and otherwise `torch.save`'s. For a Hugging
            Face model, a name without a suffix such as ".pt" gives a folder that `from_pretrained` loads.

    Returns:
        The path of the file or the folder.

    Raises:
        UsageError: if the checkpoint is missing, damaged or another user's.
    """
    source, target = state.locate(Path(checkpoints).expanduser()), Path(file).expanduser().resolve()
    described = checkpoint_folder.read_manifest(source).pretrained if source.is_dir() else {}
    if described and target.suffix not in _FILE_SUFFIXES and not target.is_file():
        writable(target / pretrained.WEIGHTS if target.is_dir() else target)
        pretrained.write_folder(state.read_weights(source), described, target)
    else:
        writable(target)
        weights_file.write_weights(state.read_weights(source), target)
    return target


def predict(
    workload: Workload | str,
    weights: str | os.PathLike[str] | weights_file.Weights,
    data: Any = None,
    *,
    forward: Forward = usual_forward,
    recipe: Recipe | None = None,
    batch_size: int | None = None,
    ranks: int | None = None,
    nodes: int | None = None,
    site: SiteName = None,
    backend: str = "auto",
    device: str = "auto",
    time: str | None = None,
    quiet: bool = False,
) -> Predictions:
    """Run a workload's model on every sample of a data set, on many ranks.

    Args:
        workload: an `hk.Workload`, or the name of a built-in one.
        weights: a state dict, a file of one, or a folder of checkpoints.
        data: by default the workload's held-out data.
        forward: `forward(model, batch)` gives a batch's predictions.
        recipe: sets the precision. "fsdp" shards a model that is too large for one device.
        batch_size: the global batch.
        ranks, nodes, site, backend, device, time, quiet: as for `hk.launch`.

    Returns:
        `.values` in the order of `data`, with the `.summary` and the `.run`.

    Raises:
        UsageError: if the request cannot work. Nothing is started.
        RunFailed: if a run fails.
    """
    recipe = as_recipe(recipe)
    if recipe.parallelism.one_process:
        raise UsageError('Inference uses a rank for each device, not "dp". Leave the strategy out.')
    where = place_recipe(recipe, ranks, nodes, site, device)
    where.backend(backend)
    source: Path | weights_file.Weights
    if isinstance(weights, str | os.PathLike):
        source = state.locate(Path(weights).expanduser().resolve())
    elif weights_file.is_state_dict(weights):
        source = {name: state.whole(tensor) for name, tensor in state.without_extra_state(weights).items()}
        source |= state.extra_state(weights)
    else:
        raise UsageError(f"weights must be a path or model.state_dict(), not a {type(weights).__name__}.")
    if isinstance(workload, str):
        shapes = (
            state.saved_shapes(source)
            if isinstance(source, Path)
            else [t.shape for t in state.without_extra_state(source).values()]
        )
        workload = sizing.for_training(workload, where, shapes)
    workload = changed(workload, batch_size=batch_size)
    if data is None and workload.held_out is None:
        raise UsageError(f"{workload.name} has no held-out data. Give the samples to predict on as `data`.")
    workload = replace(workload, data=indexed(workload.held_out if data is None else data), held_out=None)
    recipe = replace(recipe, accumulation=1, activation_checkpointing="none")  # both are about backward
    require_splittable(workload, recipe, where.ranks)
    if recipe.pp > 1:  # a batch goes through the stages whole
        recipe = replace(recipe, pipeline_schedule="gpipe", microbatches=1)
    recipe = recipe.on(where.ranks, where.nodes, workload.batch_size)
    if not recipe.sharded:  # with no gradients, whole copies have nothing to say to each other
        recipe = replace(recipe, strategy="single")

    if not callable(forward):
        raise UsageError("forward= takes a function of the model and a batch.")
    run = launch_on(
        where,
        predict_rank,
        Inference(workload, source, recipe, forward),
        backend=backend,
        time=time,
        name="inference",
        quiet=quiet,
    )
    return Predictions(join([batch for batches in run.results for batch in batches]), run.summary, run)

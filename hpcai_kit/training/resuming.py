"""hk.train's checkpoints: what a resumed run must share with the saved one, and how it goes on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpcai_kit.base.errors import Refused
from hpcai_kit.training.checkpoints import checkpoint_folder, fingerprint, state
from hpcai_kit.training.checkpoints.checkpoint_folder import Manifest
from hpcai_kit.training.checkpoints.saver import Checkpoints
from hpcai_kit.training.checkpoints.training_state import settings_of
from hpcai_kit.training.loss_curve import LossCurve
from hpcai_kit.training.recipe import Recipe
from hpcai_kit.training.streams import HEAD, is_stream
from hpcai_kit.training.trainer import Trainer
from hpcai_kit.workloads import Workload


@dataclass(frozen=True)
class Saving:
    """Where, and how often. A step just before a time limit is always saved."""

    folder: Path | None  # None: in the run's own folder
    every: int | str | None = None  # steps, or a time
    keep: int = 2
    at_end: bool = True
    load: str | None = None  # identifies the weights that a new run starts from


def fixed_facts(workload: Workload, recipe: Recipe, seed: int) -> dict[str, Any]:
    """With the last three, the number of steps done says where in the data a run is."""
    return {
        "optimizer": "the workload's" if workload.optimizer else recipe.optimizer.removeprefix("lazy_"),
        "seed": seed,
        "batch_size": workload.batch_size,
        "number of samples": "a stream's" if is_stream(workload.data) else len(workload.data),
    }


def _cannot_go_on(checkpoint: Path, why: str) -> Refused:
    return Refused(
        f"Cannot go on from {checkpoint}: {why}. "
        "To start a new run from its weights, give it as `load`, and save to another folder."
    )


def require_same_run(
    checkpoint: Path, workload: Workload, recipe: Recipe, seed: int, load: str | None
) -> Manifest:
    """All that can be checked without reading the data. `load` is `Saving.load`."""
    manifest = checkpoint_folder.read_manifest(checkpoint)
    for name, value in fixed_facts(workload, recipe, seed).items():
        if manifest.fixed.get(name) != value:
            raise _cannot_go_on(checkpoint, f"its {name} is {manifest.fixed.get(name)}, not {value}")
    if manifest.steps_done > workload.steps:
        raise Refused(
            f"{checkpoint} has done {manifest.steps_done} steps, and `steps` is only {workload.steps}. "
            "It counts those of earlier runs too."
        )
    if load is not None and manifest.origin.get("load", load) != load:
        raise Refused(
            f"{checkpoint} is from a run that did not start from the weights that `load` names now. Leave "
            "`load` out to go on from the checkpoint, or give another `checkpoints` folder to start anew."
        )
    return manifest


def require_same_data(checkpoint: Path, workload: Workload) -> None:
    stored = checkpoint_folder.read_manifest(checkpoint).origin.get("data")
    if stored and not fingerprint.matches(workload, stored):
        raise _cannot_go_on(checkpoint, "it was trained on other data, or on the same in another order")


class RunCheckpoints:
    """One trainer's checkpoints. Every rank calls each method."""

    def __init__(self, trainer: Trainer, folder: Path, saving: Saving, seed: int) -> None:
        self.trainer, self.seed, self._at_end = trainer, seed, saving.at_end
        self._saver = Checkpoints(
            folder, trainer.model, trainer.optimizer, every=saving.every, keep=saving.keep
        )
        self._saver.state["first_groups"] = settings_of(trainer.optimizer)
        self._origin: dict[str, Any] = {"load": saving.load}
        self._advice = (
            f'To go on from it, make the same call with checkpoints="{folder}", '
            "or add --checkpoints to the command."
        )

    def save_if_due(self, curve: LossCurve) -> bool:
        """Call this after every step."""
        done = self.trainer.steps_done
        if due := self._saver.timer.due(done) or (self._at_end and done == self.trainer.workload.steps):
            self.save(curve)
        return due

    def save(self, curve: LossCurve) -> None:
        trainer, data = self.trainer, self.trainer.workload.data
        curve.require_finite()
        if trainer.rank == 0 and "data" not in self._origin:
            varies = is_stream(data) and not data.repeatable
            self._origin["data"] = None if varies else fingerprint.fingerprint(trainer.workload)
        self._saver.write(
            trainer.steps_done,
            self._advice,
            fixed=fixed_facts(trainer.workload, trainer.recipe, self.seed),
            learning_rate=self._schedule(),
            scaler=trainer.scaler.state_dict(),
            loss=curve.values,
            validation=curve.validation,
            origin=self._origin,
        )

    def resume(self, checkpoint: Path) -> tuple[LossCurve, list[str]]:
        """Load a checkpoint. Gives its losses, and what the user should be told."""
        trainer, workload, saver = self.trainer, self.trainer.workload, self._saver
        manifest = require_same_run(checkpoint, workload, trainer.recipe, self.seed, self._origin["load"])
        if trainer.rank == 0:
            require_same_data(checkpoint, workload)
        ranks = sorted({manifest.ranks, trainer.ranks})
        if is_stream(workload.data) and workload.data.sharded and len(ranks) > 1 and ranks[0] >= HEAD:
            raise _cannot_go_on(checkpoint, f"its stream was sharded over {manifest.ranks} ranks")
        objects, first_groups = state.stored_objects(checkpoint), saver.state["first_groups"]
        if workload.optimizer:
            saver.require_same_optimizers(checkpoint, objects)
        # A parameter that is frozen now keeps its state, for when it is trained again.
        owners = {path.rpartition(".")[0] for path in state.stored_tensors(checkpoint)["optimizer"]}
        trainer.start_training([p for name, p in trainer.model.named_parameters() if name in owners])
        saver.load(checkpoint, manifest, objects, hash((self.seed, trainer.dp_rank)))
        if manifest.scaler:
            trainer.scaler.load_state_dict(manifest.scaler)
        trainer.steps_done = manifest.steps_done
        trainer.schedule.replay(manifest.steps_done, manifest.validation)
        self._origin |= manifest.origin

        notes = [f"Resumed after step {trainer.steps_done}; times and memory are those of the later steps."]
        if manifest.learning_rate != self._schedule():
            notes.append(f"The learning rate's settings have changed, from {manifest.learning_rate}.")
        if workload.optimizer:
            self._restore_groups(saver.state["first_groups"], objects["groups"][0])
            if repr(saver.state["first_groups"]) != repr(first_groups):
                notes.append("The settings of the optimizer or the scheduler have changed.")
        if is_stream(workload.data) and not workload.data.repeatable:
            notes.append("The stream differs each time that it is read, so it has no position to restore.")
        saver.state["first_groups"] = first_groups
        if trainer.rank == 0:
            saver.announce(trainer.steps_done, self._advice)
        return LossCurve(trainer, manifest.loss, manifest.validation), notes

    def _restore_groups(self, at_start: list[dict[str, Any]], saved: list[dict[str, Any]]) -> None:
        """Some optimizers keep state in their groups. What they left alone is as the user has it now."""
        scheduled = ("lr", "initial_lr") if self.trainer.schedule.sets_lr else ()
        for group, first, last in zip(self.trainer.optimizer.param_groups, at_start, saved, strict=True):
            group |= {k: v for k, v in last.items() if k not in scheduled and repr(v) != repr(first.get(k))}

    def _schedule(self) -> dict[str, Any]:
        recipe, workload = self.trainer.recipe, self.trainer.workload
        settings = {"lr": workload.lr, "schedule": recipe.schedule, "warmup": recipe.warmup}
        if recipe.schedule != "constant" or workload.scheduler:
            settings["steps"] = workload.steps
        return settings | ({} if recipe.weight_decay is None else {"weight_decay": recipe.weight_decay})

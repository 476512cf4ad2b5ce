"""Save and resume. With torch.distributed.checkpoint each rank writes, and later reads, only its part.

Tensors are stored under the plain model's names, so any strategy on any number of ranks can load them.
"""

import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.tensor import DTensor

from hpcai_kit.base.errors import Refused
from hpcai_kit.records import emit
from hpcai_kit.training.checkpoints import checkpoint_folder, fingerprint, state
from hpcai_kit.training.checkpoints.checkpoint_folder import UNFINISHED, Manifest
from hpcai_kit.training.checkpoints.random_state import get_random_state, set_random_state
from hpcai_kit.training.checkpoints.save_timer import SaveTimer, Saving
from hpcai_kit.training.loss_curve import LossCurve
from hpcai_kit.training.model_setup import seed_everything
from hpcai_kit.training.recipe import Recipe
from hpcai_kit.training.trainer import Trainer
from hpcai_kit.workloads import Workload


def fixed_facts(workload: Workload, recipe: Recipe, seed: int) -> dict[str, Any]:
    """With the last three, the number of steps done says where in the data a run is."""
    return {
        "optimizer": recipe.optimizer.removeprefix("lazy_"),  # they have the same state
        "seed": seed,
        "batch_size": workload.batch_size,
        "number of samples": len(workload.data),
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


def newest_checkpoint(folder: Path) -> Path | None:
    """Every rank calls this. Rank 0 decides: nodes may see a shared folder differently."""
    newest = [next(reversed(checkpoint_folder.finished(folder)), None)]
    dist.broadcast_object_list(newest)
    return newest[0]


class Checkpoints:
    """One trainer's checkpoints. Every rank calls each method."""

    def __init__(self, trainer: Trainer, folder: Path, saving: Saving, seed: int) -> None:
        self.trainer, self.folder, self.keep, self.seed = trainer, folder, saving.keep, seed
        self._timer = SaveTimer(saving, trainer)
        self._origin: dict[str, Any] = {"load": saving.load}

    def save_if_due(self, curve: LossCurve) -> bool:
        """Call this after every step."""
        if due := self._timer.due():
            self.save(curve)
            self._timer.saved()
        return due

    def save(self, curve: LossCurve) -> None:
        trainer, began, draft = self.trainer, time.monotonic(), self.folder / UNFINISHED
        if trainer.rank == 0:
            with checkpoint_folder.reporting_a_full_disk(self.folder):
                checkpoint_folder.begin(self.folder)
        curve.require_finite()  # this also makes every rank wait until the folder is ready

        tensors, extra = self._tensors(), state.extra_state(trainer.model.state_dict())
        if trainer.rank != 0:  # each rank has its own batch-norm statistics; as DDP does, keep rank 0's
            for name, _ in trainer.model.named_buffers():
                if not isinstance(tensors["model"].get(name), DTensor):
                    tensors["model"].pop(name, None)
        with checkpoint_folder.reporting_a_full_disk(self.folder):
            try:
                state_dict_saver.save(tensors, checkpoint_id=draft)  # copies are written once
            except CheckpointException as error:
                raise state.first_failure(error) from None
            if trainer.rank == 0:
                if extra:
                    torch.save(extra, draft / checkpoint_folder.EXTRA_STATE)
                written = self._publish(curve.values)
                emit("checkpoint", step=trainer.steps_done, seconds=time.monotonic() - began, bytes=written)
                self._say_how_to_go_on()

    def _publish(self, losses: list[float | None]) -> int:
        """Give the checkpoint its manifest and its name. Gives its bytes."""
        trainer = self.trainer
        sizes = {file.name: file.stat().st_size for file in (self.folder / UNFINISHED).iterdir()}
        if "data" not in self._origin:
            self._origin["data"] = fingerprint.fingerprint(trainer.workload)
        manifest = Manifest(
            trainer.steps_done,
            trainer.ranks,
            fixed_facts(trainer.workload, trainer.recipe, self.seed),
            self._schedule(),
            trainer.scaler.state_dict(),
            losses,
            sizes,
            self._origin,
        )
        checkpoint_folder.finish(self.folder, manifest, self.keep)
        return sum(sizes.values())

    def _say_how_to_go_on(self) -> None:
        """If the run fails from here on, its report ends with this."""
        emit(
            "saved",
            report=f"The checkpoint of step {self.trainer.steps_done} is saved. To go on from it, make "
            f'the same call with checkpoints="{self.folder}", or add --checkpoints to the command.',
        )

    def resume(self, checkpoint: Path) -> tuple[list[float | None], list[str]]:
        """Load a checkpoint. Gives its losses, and what the user should be told."""
        trainer = self.trainer
        manifest = require_same_run(
            checkpoint, trainer.workload, trainer.recipe, self.seed, self._origin["load"]
        )
        if trainer.rank == 0:
            require_same_data(checkpoint, trainer.workload)
        stored = state.stored_tensors(checkpoint)
        state.require_same_model(trainer.model, stored["model"])
        self._make_optimizer_state(stored["optimizer"])
        tensors = self._tensors()
        # Format 1 keeps extra state among the tensors.
        tensors["model"] |= {
            k: torch.empty_like(v, device="cpu") for k, v in state.extra_state(stored["model"]).items()
        }
        same_ranks = manifest.ranks == trainer.ranks
        tensors["random"] = {
            k: v for k, v in tensors["random"].items() if same_ranks and k in stored["random"]
        }
        try:
            state_dict_loader.load(tensors, checkpoint_id=checkpoint)  # in place, however they are sharded
        except CheckpointException as error:
            raise state.first_failure(error) from None
        trainer.model.load_state_dict(tensors["model"] | state.stored_extra_state(checkpoint), strict=False)
        if manifest.scaler:
            trainer.scaler.load_state_dict(manifest.scaler)
        trainer.steps_done = manifest.steps_done
        self._origin |= manifest.origin

        # Where no saved state fits, draw new random numbers, not those of the first steps again.
        seed_everything(hash((self.seed, trainer.steps_done, trainer.dp_rank)) % 2**32)
        set_random_state({name.partition(".")[2]: value for name, value in tensors["random"].items()})

        if trainer.rank == 0:
            self._say_how_to_go_on()
        notes = [f"Resumed after step {trainer.steps_done}; times and memory are those of the later steps."]
        if manifest.learning_rate != self._schedule():
            notes.append(f"The learning rate's settings have changed, from {manifest.learning_rate}.")
        return manifest.loss, notes

    def _schedule(self) -> dict[str, Any]:
        recipe, workload = self.trainer.recipe, self.trainer.workload
        length = {} if recipe.schedule == "constant" else {"steps": workload.steps}
        return {"lr": workload.lr, "schedule": recipe.schedule, "warmup": recipe.warmup, **length}

    def _tensors(self) -> dict[str, dict[str, Tensor]]:
        """What this rank holds: the live tensors, not copies."""
        trainer, moments = self.trainer, self._optimizer().state
        generators = get_random_state(with_cuda=trainer.device.type == "cuda")
        random = {f"rank{trainer.rank}.{name}": value for name, value in generators.items()}
        optimizer = {
            f"{name}.{key}": value
            for name, parameter in trainer.model.named_parameters()
            for key, value in moments.get(parameter, {}).items()
            if value is not None
        }
        model = state.without_extra_state(trainer.model.state_dict())
        return {"model": model, "optimizer": optimizer, "random": random}

    def _make_optimizer_state(self, stored: dict[str, Tensor]) -> None:
        """A new optimizer has no state to load into.

        torch's get_state_dict makes some by taking a step, but not while gradients are attached, and it does
        not know ZeRO-1.
        """
        optimizer, parameters = self._optimizer(), dict(self.trainer.model.named_parameters())
        # A parameter that is frozen now keeps its state, for when it is trained again.
        owners = {path.rpartition(".")[0] for path in stored}
        self.trainer.start_training([p for name, p in parameters.items() if name in owners])
        mine = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        steps_on_device = optimizer.defaults.get("fused", True)  # LazyAdamW has no such option
        for path, like in stored.items():
            name, _, key = path.rpartition(".")
            if (parameter := parameters.get(name)) is not None and parameter in mine:
                optimizer.state[parameter][key] = (
                    torch.empty_like(like, device=parameter.device if steps_on_device else "cpu")
                    if key == "step"
                    else torch.empty_like(parameter)  # sharded as the parameter is
                )

    def _optimizer(self) -> torch.optim.Optimizer:
        """Under ZeRO-1, the inner optimizer, which has only this rank's parameters."""
        return getattr(self.trainer.optimizer, "optim", self.trainer.optimizer)

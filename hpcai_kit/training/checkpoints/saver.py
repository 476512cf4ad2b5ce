"""hk.Checkpoints: saving and resuming, for your own loop and for hk.train."""

import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.optim import Optimizer

from hpcai_kit.base.checks import require_count
from hpcai_kit.base.errors import NotFinite, Refused, UsageError
from hpcai_kit.measure.torch_private import plain_optimizers
from hpcai_kit.records import emit
from hpcai_kit.training.checkpoints import checkpoint_folder, pretrained, state
from hpcai_kit.training.checkpoints.checkpoint_folder import EXTRA_STATE, OBJECTS, UNFINISHED, Manifest
from hpcai_kit.training.checkpoints.random_state import get_random_state, seed_everything, set_random_state
from hpcai_kit.training.checkpoints.save_timer import SaveTimer
from hpcai_kit.training.checkpoints.training_state import TrainingState, settings_of


def newest_checkpoint(folder: Path) -> Path | None:
    """Every rank calls this. Rank 0 decides: nodes may see a shared folder differently."""
    newest: Path | None = state.from_each_rank(next(reversed(checkpoint_folder.finished(folder)), None))[0]
    return newest


class Checkpoints:
    """Atomic, sharded checkpoints that resume on any number of ranks. Every rank calls each method.

        saver = hk.Checkpoints("ckpt", model, optimizer, scheduler)
        for step in range(saver.resume(), steps):
            ...
            saver.save_if_due(step + 1)
        saver.save(steps)

    Args:
        folder: one that all nodes see.
        model: plain, or after DDP, `fully_shard` or `torch.compile`. Put several in an `nn.ModuleDict`.
        optimizer: its optimizer, or a list of them.
        scheduler, scaler: anything with `state_dict` and `load_state_dict`, or a list of such.
        every: a number of steps, or a time. With None, it is due only before the time limit.
        keep: how many checkpoints stay.

    Attributes:
        state: a dictionary for your own values, such as the epoch. Rank 0's is saved, and `resume` fills it.

    Raises:
        UsageError: if an argument is of the wrong kind, or another run is saving to the folder.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: nn.Module,
        optimizer: Optimizer | list[Optimizer] | None = None,
        scheduler: Any = None,
        scaler: Any = None,
        *,
        every: int | str | None = "10m",
        keep: int = 2,
    ) -> None:
        optimizers = plain_optimizers(optimizer)
        given = [part for part in (scheduler, scaler) if part is not None]
        self._parts = [one for part in given for one in (part if isinstance(part, list | tuple) else [part])]
        fit = [isinstance(model, nn.Module), *(isinstance(o, Optimizer) for o in optimizers)]
        if not all(fit) or not all(hasattr(part, "load_state_dict") for part in self._parts):
            raise UsageError(
                "Checkpoints takes a folder, a model, its optimizer and its scheduler, in that order."
            )
        if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
            raise UsageError(
                "FullyShardedDataParallel flattens the parameters. Shard with fully_shard instead."
            )
        self.state: dict[str, Any] = {}
        self.folder, self.keep = checkpoint_folder.usable(folder), require_count("keep", keep)
        self.timer, self.training = SaveTimer(every), TrainingState(model, optimizers)
        self._rank, self._ranks = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        )
        self._lock = ExitStack()
        if self._rank == 0:
            self._lock.enter_context(checkpoint_folder.claimed(self.folder))
        self._latest: int | None = None  # the step that was last saved or loaded
        self._infinite_at_start = state.count_not_finite(model)  # a mask may hold -inf

    def resume(self) -> int:
        """Load the newest checkpoint, if there is one. Returns the number of steps done."""
        if (checkpoint := newest_checkpoint(self.folder)) is None:
            return 0
        manifest, objects = checkpoint_folder.read_manifest(checkpoint), state.stored_objects(checkpoint)
        self.require_same_optimizers(checkpoint, objects)
        if len(parts := objects.get("parts", [])) != len(self._parts):
            raise Refused(f"{checkpoint} holds {len(parts)} schedulers and scalers, not {len(self._parts)}.")
        seeds = state.from_each_rank(torch.initial_seed())  # ranks that were seeded alike go on alike
        self.load(checkpoint, manifest, objects, None if len(set(seeds)) == 1 else seeds[self._rank])
        for optimizer, groups in zip(self.training.optimizers, objects.get("groups", []), strict=False):
            for group, saved in zip(optimizer.param_groups, groups, strict=True):
                group.update(saved)
        for part, saved in zip(self._parts, parts, strict=True):
            part.load_state_dict(saved)
        self._infinite_at_start = state.count_not_finite(self.training.model)
        return manifest.steps_done

    def save_if_due(self, step: int) -> bool:
        """Call this after every step. It saves as `every` says, and just before the run's time limit."""
        if due := self.timer.due(step):
            self.save(step)
        return due

    def save(self, step: int) -> None:
        """Save now, with `step` steps done. Weights that are no longer finite end the run instead."""
        if require_count("step", step, least=0) == self._latest:
            return
        if (newest := newest_checkpoint(self.folder)) and checkpoint_folder.step_of(newest) >= step:
            raise Refused(f"Cannot save step {step}: {newest} exists. Call resume(), or use another folder.")
        spoilt = bool(state.count_not_finite(self.training.model) > self._infinite_at_start)
        if any(state.from_each_rank(spoilt)):
            raise NotFinite(f"Some weights are NaN or infinite after step {step}.")
        self.write(step, "Run it again to go on from there.")

    # hk.train has more to save and to check, and calls these.

    def write(self, step: int, advice: str, **facts: Any) -> None:
        """`facts` are fields of the manifest. If the run fails later, its report ends with the `advice`."""
        began, draft = time.monotonic(), self.folder / UNFINISHED
        tensors, others = self.training.to_save(self._rank)
        tensors["random"] = self._generators(self._rank)
        with checkpoint_folder.reporting_a_full_disk(self.folder):
            if self._rank == 0:
                checkpoint_folder.begin(self.folder)
            held = state.from_each_rank(others)  # this also makes every rank wait until the folder is ready
            state.write_tensors(tensors, draft)
            extra = state.extra_state(state.plain_state_dict(self.training.model))
            if self._rank == 0:
                if extra:
                    torch.save(extra, draft / EXTRA_STATE)
                torch.save(
                    self._objects({key: v for some in held for key, v in some.items()}), draft / OBJECTS
                )
                sizes = {file.name: file.stat().st_size for file in draft.iterdir()}
                facts["pretrained"] = pretrained.describe(self.training.model)
                checkpoint_folder.finish(self.folder, Manifest(step, self._ranks, sizes, **facts), self.keep)
                emit("checkpoint", step=step, seconds=time.monotonic() - began, bytes=sum(sizes.values()))
                self.announce(step, advice)
        self._latest = step
        self.timer.saved(time.monotonic() - began)

    def announce(self, step: int, advice: str) -> None:
        emit("saved", report=f"The checkpoint of step {step} is saved. {advice}")

    def load(self, checkpoint: Path, manifest: Manifest, objects: dict[str, Any], seed: int | None) -> None:
        """On another number of ranks, the generators get a new `seed`, or with None rank 0's state."""
        source = self._rank if manifest.ranks == self._ranks else 0 if seed is None else None
        stored = state.stored_tensors(checkpoint)["random"]
        generators = {name: value for name, value in self._generators(source).items() if name in stored}
        self.training.load(checkpoint, objects.get("optimizer_state", {}), {"random": generators})
        if seed is not None:  # where no saved state fits, do not draw the first steps' numbers again
            seed_everything(hash((seed, manifest.steps_done)) % 2**32)
        set_random_state({name.partition(".")[2]: value for name, value in generators.items()})
        self.state.update(objects.get("state", {}))
        self._latest = manifest.steps_done

    def require_same_optimizers(self, checkpoint: Path, objects: dict[str, Any]) -> None:
        ours = self.training.kinds()
        if ours and (theirs := objects.get("kinds", ours)) != ours:
            listed = [", ".join(f"{kind} with {n} groups" for kind, n in side) for side in (theirs, ours)]
            raise Refused(
                f"Cannot go on from {checkpoint}: its optimizer is {listed[0] or None}, not {listed[1]}."
            )

    def _generators(self, rank: int | None) -> dict[str, torch.Tensor]:
        found = get_random_state(with_cuda=torch.cuda.is_initialized())
        return {f"rank{rank}.{name}": value for name, value in found.items()}

    def _objects(self, optimizer_state: dict[tuple[str, str], Any]) -> dict[str, Any]:
        """What is not a tensor, and so is pickled."""
        return {
            "optimizer_state": optimizer_state,
            "kinds": self.training.kinds(),
            "groups": list(map(settings_of, self.training.optimizers)),
            "parts": [part.state_dict() for part in self._parts],
            "state": self.state,
        }

"""When to save a checkpoint."""

import math
import os
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from hpcai_kit.training.trainer import Trainer


@dataclass(frozen=True)
class Saving:
    """Where, and how often. A step just before a time limit is always saved."""

    folder: Path | None  # None: in the run's own folder
    every_steps: int | None = None
    every_seconds: float = math.inf
    keep: int = 2
    at_end: bool = True
    load: str | None = None  # identifies the weights that a new run starts from


class SaveTimer:
    """Says when to save. Saving is a collective and clocks differ, so rank 0 looks at its clock for all."""

    def __init__(self, saving: Saving, trainer: Trainer) -> None:
        self.saving, self.trainer = saving, trainer
        self._deadline = float(os.environ.get("HPCAI_DEADLINE", math.inf))
        self._saved_at = self._looked_at = self._asked_at = time.time()
        self._steps_between_looks = self._steps_to_next_look = 1
        self._save_seconds = min(60, (self._deadline - time.time()) / 10)  # a guess, until one is timed

    def due(self) -> bool:
        """Every rank calls this after every step, and gets the same answer."""
        done, every = self.trainer.steps_done, self.saving.every_steps
        self._asked_at = time.time()
        self._steps_to_next_look -= 1
        by_clock = self._steps_to_next_look == 0 and self._look()
        at_end = self.saving.at_end and done == self.trainer.workload.steps
        return by_clock or at_end or bool(every and done % every == 0)

    def saved(self) -> None:
        self._saved_at = time.time()
        self._save_seconds = self._saved_at - self._asked_at

    def _look(self) -> bool:
        """About once a second, because the answer makes the CPU wait for the GPU."""
        now = time.time()
        step_seconds = max(1e-6, (now - self._looked_at) / self._steps_between_looks)
        steps = max(1, min(int(1 / step_seconds), 2 * self._steps_between_looks))
        last_chance = self._deadline - now < 2 * (self._save_seconds + max(1, step_seconds))
        if last_chance:
            self._deadline = math.inf  # save once, then go on: the run may still finish in time
        due = last_chance or now - self._saved_at >= self.saving.every_seconds
        answer = torch.tensor([due, steps], device=self.trainer.device)
        dist.broadcast(answer, 0)
        self._looked_at = now
        self._steps_between_looks = self._steps_to_next_look = int(answer[1])
        return bool(answer[0])

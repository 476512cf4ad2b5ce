"""When to save a checkpoint."""

import math
import os
import time

import torch.distributed as dist

from hpcai_kit.base.checks import require_count
from hpcai_kit.base.units import parse_time


def parse_interval(every: int | str | None) -> tuple[int | None, float]:
    """Steps or seconds. A number, also in a string as the command line gives it, counts steps."""
    if every is None or (isinstance(every, str) and not every.isdecimal()):
        return None, (every and parse_time(every)) or math.inf
    return require_count("checkpoint_every", int(every) if isinstance(every, str) else every), math.inf


class SaveTimer:
    """Says when to save. Saving is a collective and clocks differ, so rank 0 looks at its clock for all."""

    def __init__(self, every: int | str | None) -> None:
        self._every_steps, self._every_seconds = parse_interval(every)
        # Slurm sets the second since release 23.02, also for a job that the kit did not start.
        deadline = os.environ.get("HPCAI_DEADLINE") or os.environ.get("SLURM_JOB_END_TIME")
        self._deadline = float(deadline or math.inf)
        self._saved_at = self._looked_at = time.time()
        self._steps_between_looks = self._steps_to_next_look = 1
        self._save_seconds = min(60, (self._deadline - time.time()) / 10)  # a guess, until one is timed

    def due(self, done: int) -> bool:
        """Every rank calls this after every step, and gets the same answer."""
        self._steps_to_next_look -= 1
        by_clock = self._steps_to_next_look == 0 and self._look()
        return by_clock or bool(self._every_steps and done % self._every_steps == 0)

    def saved(self, seconds: float) -> None:
        self._saved_at, self._save_seconds = time.time(), seconds

    def _look(self) -> bool:
        """About once a second, because the answer makes the CPU wait for the GPU."""
        now = time.time()
        step_seconds = max(1e-6, (now - self._looked_at) / self._steps_between_looks)
        steps = max(1, min(int(1 / step_seconds), 2 * self._steps_between_looks))
        last_chance = self._deadline - now < 2 * (self._save_seconds + max(1, step_seconds))
        if last_chance:
            self._deadline = math.inf  # save once, then go on: the run may still finish in time
        answer = [(last_chance or now - self._saved_at >= self._every_seconds, steps)]
        if dist.is_initialized() and dist.get_backend() != "fake":
            dist.broadcast_object_list(answer)
        self._looked_at = now
        due, self._steps_between_looks = answer[0]
        self._steps_to_next_look = self._steps_between_looks
        return due

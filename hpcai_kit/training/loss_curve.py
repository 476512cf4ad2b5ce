"""The loss of each step over all ranks, and ending a run whose loss or weights are no longer finite."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hpcai_kit.base.errors import NotFinite
from hpcai_kit.measure.clock import Clock, Moment
from hpcai_kit.training.checkpoints.state import count_not_finite
from hpcai_kit.training.trainer import Trainer

_WINDOW = 16  # steps whose losses are summed over the ranks together


class LossCurve:
    """Every rank calls each method. Make it once the model has the weights that training starts from."""

    def __init__(
        self,
        trainer: Trainer,
        earlier: Sequence[float | None] = (),
        validation: Sequence[dict[str, Any]] = (),
    ) -> None:
        self.trainer, self.values = trainer, list(earlier)
        self.validation = list(validation)  # the held-out metrics so far, each with its "step"
        self._clock = Clock(trainer.device)
        self._local: list[Tensor] = []  # this rank's part of each loss, on its device
        self._copies: deque[tuple[Tensor, Moment]] = deque()  # on their way to the host
        self._infinite_at_start = count_not_finite(trainer.model)  # a mask may hold -inf

    def add(self, mean_loss: Tensor, samples: int) -> None:
        """Note this rank's loss. This reads only what a GPU has finished, and so never waits for it."""
        counted = self.trainer.workload.batch_size * self.trainer.recipe.model_ranks  # by all ranks together
        self._local.append(mean_loss.reshape(()) * (samples / counted))
        if len(self._local) == _WINDOW:
            self._sum_over_ranks()
        while self._copies and self._clock.has_passed(self._copies[0][1]):
            self._read(self._copies.popleft()[0])

    def catch_up(self) -> None:
        """Wait for the device, so that `values` has every step."""
        if self._local:
            self._sum_over_ranks()
        while self._copies:
            losses, copied = self._copies.popleft()
            self._clock.wait_for(copied)
            self._read(losses)

    def require_finite(self) -> None:
        """Check the weights too. Call this before anything is saved."""
        self.catch_up()
        new = (count_not_finite(self.trainer.model) - self._infinite_at_start).clamp(min=0)
        dist.all_reduce(new)
        if new.item() and dist.get_backend() != "fake":
            raise NotFinite(f"Some weights are NaN or infinite after step {len(self.values)}.")

    def _sum_over_ranks(self) -> None:
        losses, self._local = torch.stack(self._local), []
        dist.all_reduce(losses)
        self._copies.append((losses.to("cpu", non_blocking=True), self._clock.now()))

    def _read(self, losses: Tensor) -> None:
        for loss in losses.tolist():
            if not math.isfinite(loss) and dist.get_backend() != "fake":  # fake ranks send no real values
                raise NotFinite(f"The loss is {loss} at step {len(self.values) + 1}.")
            self.values.append(loss)

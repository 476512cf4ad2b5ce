"""One step's measurements, kept until the device has caught up with them."""

from dataclasses import dataclass, field
from typing import Any

import torch

from hpcai_kit.base.errors import UsageError
from hpcai_kit.measure.clock import Moment
from hpcai_kit.measure.collectives import Collectives
from hpcai_kit.measure.phases import Phases


@dataclass
class Step:
    number: int  # from 1
    samples: int | None
    timed: bool
    phases: Phases
    collectives: Collectives
    losses: list[tuple[float | torch.Tensor, float]] = field(default_factory=list)  # with their weights

    def add_loss(self, loss: float | torch.Tensor, weight: float) -> None:
        if isinstance(loss, torch.Tensor):
            if loss.numel() != 1:
                raise UsageError(f"log_loss() takes one number, not a tensor of shape {tuple(loss.shape)}.")
            # `.item()` would wait for a GPU. This copy is queued, and read once the step has ended there.
            loss = loss.detach().to("cpu", non_blocking=self.phases.clock.on_cuda, copy=True)
        self.losses.append((loss, weight))

    def has_ended(self) -> bool:
        return self.phases.clock.has_passed(self.phases.marks[-1][0]) and self.collectives.has_ended()

    def fields(self, origin: tuple[Moment, float]) -> dict[str, Any]:
        """The "step" event. `origin` is an earlier moment and the wall-clock time that it stands for."""
        spans = self.phases.spans()
        phase_s: dict[str, float] = {}
        for phase, start, end in spans:
            phase_s[phase] = phase_s.get(phase, 0) + end - start
        values: dict[str, Any] = {
            "step": self.number,
            "samples": self.samples,
            "timed": self.timed,
            "start": origin[1] + self.phases.clock.seconds(origin[0], self.phases.marks[0][0]),
            "step_s": spans[-1][2],
            "phase_s": phase_s,
        }
        if total := sum(weight for _, weight in self.losses):
            mean = sum(float(loss) * weight for loss, weight in self.losses if weight) / total
            values |= {"loss": mean, "loss_weight": total}
        if self.collectives.detailed:
            values["phases"] = [[phase, round(start, 7), round(end, 7)] for phase, start, end in spans]
            values["collectives"] = self.collectives.spans()
        return values

"""Moments in a step. CUDA runs behind Python, so there a moment is an event in the stream, read later."""

import time
from typing import Any

import torch

Moment = Any  # a float on the CPU, a torch.cuda.Event on CUDA


class Clock:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_cuda = device.type == "cuda"

    def stream(self) -> torch.cuda.Stream | None:
        return torch.cuda.current_stream(self.device) if self.on_cuda else None

    def now(self) -> Moment:
        if not self.on_cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(self.stream())
        return event

    def has_passed(self, moment: Moment) -> bool:
        """Asks, and does not wait."""
        return not self.on_cuda or bool(moment.query())

    def wait_for(self, moment: Moment) -> None:
        if self.on_cuda:
            moment.synchronize()

    def seconds(self, start: Moment, end: Moment) -> float:
        """Waits for the device to reach both moments."""
        if not self.on_cuda:
            return float(end - start)
        start.synchronize()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

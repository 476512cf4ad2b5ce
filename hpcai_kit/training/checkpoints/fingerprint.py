"""Recognising a data set, so that a run does not resume on other data of the same length."""

import hashlib
import math
import time
from typing import Any

import torch
from torch import Tensor

from hpcai_kit.measure.torch_private import tensors_in
from hpcai_kit.training.checkpoints.random_state import keeping_random_state, seed_everything
from hpcai_kit.workloads import Workload

MAX_SAMPLES, MAX_SECONDS = 4096, 1.0
_SUMS = 128
_STRIDE = 2**61 - 1  # a prime, so its multiples reach every sample, spread over the whole data set


def fingerprint(workload: Workload) -> dict[str, Any] | None:
    """Of as many samples as can be read in a second. None for data that differs each time it is read."""
    found = _read(workload, min(len(workload.data), MAX_SAMPLES), MAX_SECONDS)
    return found if matches(workload, found) else None


def matches(workload: Workload, stored: dict[str, Any]) -> bool:
    """Integers must be equal. Real numbers may differ in their last digits, as they do between processors."""
    found = _read(workload, stored["samples"], math.inf)
    sums = zip(found["sums"], stored["sums"], stored["sizes"], strict=True)
    return found["digest"] == stored["digest"] and all(abs(a - b) <= 1e-5 * size for a, b, size in sums)


def _read(workload: Workload, samples: int, seconds: float) -> dict[str, Any]:
    digest, sums, sizes = hashlib.sha256(), [0.0] * _SUMS, [0.0] * _SUMS
    deadline, number = time.monotonic() + seconds, 0
    with keeping_random_state():
        seed_everything(0)  # the same random augmentation each time
        while number < samples and (number == 0 or time.monotonic() < deadline):
            batch = workload.fetch(workload.data, [number * _STRIDE % len(workload.data)])
            for place, tensor in enumerate(tensors_in(batch), 1):
                digest.update(str(tuple(tensor.shape)).encode())
                values = tensor.detach().to_dense().cpu().flatten()
                if values.is_floating_point() or values.is_complex():
                    total, size = _weighted_sum(values, phase=place + number)
                    sums[number % _SUMS] += total
                    sizes[number % _SUMS] += size
                else:
                    digest.update(values.long().numpy().tobytes())
            number += 1
    return {"samples": number, "digest": digest.hexdigest(), "sums": sums, "sizes": sizes}


def _weighted_sum(values: Tensor, phase: int) -> tuple[float, float]:
    """Each place has a weight of its own, so that the order counts. Also gives the scale of its rounding."""
    values = torch.view_as_real(values).flatten() if values.is_complex() else values
    values = values.double().nan_to_num(0, 0, 0)
    weights = torch.arange(phase, phase + len(values), dtype=torch.float64).sin_().add_(2)
    return float(values @ weights), float(values.abs().sum())

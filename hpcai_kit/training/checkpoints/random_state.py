"""The state of Python's, NumPy's and torch's global generators, as tensors that a checkpoint can hold."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def get_random_state(with_cuda: bool = False) -> dict[str, Tensor]:
    _, words, gauss = random.getstate()
    numpy: Any = np.random.get_state()
    state = {
        "cpu": torch.get_rng_state(),
        # Each keeps the second of a pair of normal draws.
        "python": torch.tensor([*words, gauss is not None, gauss or 0], dtype=torch.float64),
        "numpy": torch.tensor([*numpy[1].tolist(), *numpy[2:]], dtype=torch.float64),
    }
    return state | ({"cuda": torch.cuda.get_rng_state()} if with_cuda else {})


def set_random_state(state: dict[str, Tensor]) -> None:
    """A generator that `state` lacks is left as it is."""
    if "cpu" in state:
        torch.set_rng_state(state["cpu"])
    if "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"])
    if "python" in state:
        *words, has_gauss, gauss = state["python"].tolist()
        random.setstate((3, tuple(map(int, words)), gauss if has_gauss else None))
    if "numpy" in state:
        *words, place, has_gauss, gauss = state["numpy"].tolist()
        np.random.set_state(("MT19937", np.array(words, np.uint32), int(place), int(has_gauss), gauss))


@contextmanager
def keeping_random_state() -> Iterator[None]:
    state = get_random_state(with_cuda=torch.cuda.is_initialized())  # type: ignore[no-untyped-call, unused-ignore]
    try:
        yield
    finally:
        set_random_state(state)

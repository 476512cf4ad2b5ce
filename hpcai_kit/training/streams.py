"""Training on an IterableDataset, in the order that one process would read it.

If every rank's stream gives the same samples, each rank reads it and keeps its own part of each batch. If
they differ, the stream shards itself. Then the ranks' samples are interleaved until all their streams have
ended, and a rank that runs out early is sent some of the others'.
"""

import copy
import hashlib
import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, count, islice
from typing import Any

import torch
import torch.distributed as dist

from hpcai_kit.base.errors import Refused
from hpcai_kit.training.checkpoints.random_state import (
    get_random_state,
    keeping_random_state,
    seed_everything,
    set_random_state,
)
from hpcai_kit.workloads.definition import MAX_LISTED, Workload, is_iterable, require_listable

HEAD = 64  # the first samples, by which a stream is probed and recognised
Slot = tuple[
    int, Any
]  # a place in the global order: the rank that read the sample, and on that rank the sample


def is_stream(data: Any) -> bool:
    return isinstance(data, Stream) or is_iterable(data)


def opened(workload: Workload, seed: int) -> Workload:
    """The workload, with a `Stream` in place of an IterableDataset. Every rank calls this."""
    return replace(workload, data=Stream(workload.data, seed)) if is_iterable(workload.data) else workload


class Stream:
    """Every rank calls each method. Indexing it gives its first samples."""

    def __init__(self, data: Any, seed: int) -> None:
        self._data, self._seed = data, seed
        real = dist.is_initialized() and dist.get_backend() != "fake"
        self._rank, self._ranks = (dist.get_rank(), dist.get_world_size()) if real else (0, 1)
        on_gpus = self._ranks > 1 and dist.get_backend() == "nccl"  # samples are in host memory
        self._group = dist.new_group(backend="gloo") if on_gpus else None

        self.sharded = False
        mine = self._from_start(HEAD)
        digests = self._gather((_digest(mine), _digest(self._from_start(HEAD))))
        self.repeatable = all(first == second for first, second in digests)
        self.sharded = len({first for first, _ in digests}) > 1
        self._head = self._from_start(HEAD) if self.sharded else mine
        if not self._head:
            raise Refused("The stream gives no samples.")

    def __len__(self) -> int:
        return len(self._head)

    def __getitem__(self, index: int) -> Any:
        return self._head[index]

    def listed(self) -> list[Any]:
        """All samples of one epoch, on every rank."""
        return require_listable(self._from_start(MAX_LISTED + 1))

    def local_batches(
        self, batch_size: int, own: range, least: int | None, first_step: int
    ) -> Iterator[list[Any]]:
        """This rank's samples for each step: the places `own` in the global batch.

        If every rank has read a fair part of the batch, and `least` samples or more, they keep those instead.
        """
        largest = -(-batch_size // self._ranks)
        slots = chain.from_iterable(self._epoch(self._data, epoch, largest) for epoch in count())
        with keeping_random_state():
            seed_everything(self._seed)
            for _ in islice(slots, first_step * batch_size):  # a stream has no other way to a position
                pass
            generators = get_random_state()
        while True:
            with _drawing_from(generators):
                batch = enumerate(islice(slots, batch_size))
                kept = [slot for place, slot in batch if self.sharded or place in own]
            if not self.sharded:
                yield [sample for _, sample in kept]
                continue
            held = torch.tensor([owner for owner, _ in kept]).bincount(minlength=self._ranks)
            if least and least <= held.min() and held.max() <= largest:
                yield [sample for owner, sample in kept if owner == self._rank]
            else:
                yield self._exchange(kept)[own.start : own.stop]

    def _from_start(self, samples: int) -> list[Any]:
        """From a copy, because reading a stream may change it."""
        with keeping_random_state():
            seed_everything(self._seed)
            chunk = -(-HEAD // self._ranks)
            slots = list(islice(self._epoch(copy.deepcopy(self._data), 0, chunk), samples))
        return self._exchange(slots) if self.sharded else [sample for _, sample in slots]

    def _epoch(self, data: Any, epoch: int, chunk: int) -> Iterator[Slot]:
        if hasattr(data, "set_epoch"):
            data.set_epoch(epoch)
        slots = self._interleaved(iter(data), chunk) if self.sharded else ((0, sample) for sample in data)
        first = list(islice(slots, 1))
        if epoch and not first:
            raise Refused(
                "The stream has ended, and gives nothing when it is started again. Use fewer steps."
            )
        yield from chain(first, slots)

    def _interleaved(self, samples: Iterator[Any], chunk: int) -> Iterator[Slot]:
        counts = [chunk]
        while max(counts) == chunk:
            mine = list(islice(samples, chunk))
            counts = self._gather(len(mine))
            for place in range(max(counts)):
                for owner in (owner for owner, read in enumerate(counts) if place < read):
                    yield owner, mine[place] if owner == self._rank else None

    def _exchange(self, slots: list[Slot]) -> list[Any]:
        """The samples of these slots, on every rank."""
        held = [iter(some) for some in self._gather([s for owner, s in slots if owner == self._rank])]
        return [next(held[owner]) for owner, _ in slots]

    def _gather(self, value: Any) -> list[Any]:
        values = [value] * self._ranks
        if self._ranks > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values


@contextmanager
def _drawing_from(generators: dict[str, torch.Tensor]) -> Iterator[None]:
    """A stream has random numbers of its own, so that it shuffles alike on every rank and after a resume."""
    with keeping_random_state():
        set_random_state(generators)
        yield
        generators.update(get_random_state())


def _digest(samples: list[Any]) -> str:
    class ByValue(pickle.Pickler):  # torch's own pickle of a tensor holds its address
        def reducer_override(self, value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return NotImplemented
            return bytes, (
                value.detach().to_dense().cpu().flatten().clone().view(torch.uint8).numpy().tobytes(),
            )

    ByValue(buffer := io.BytesIO()).dump(samples)
    return hashlib.sha256(buffer.getbuffer()).hexdigest()

"""The memory of a step that stays compiled, and whose operators therefore cannot be watched."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from hpcai_kit.measure import torch_private
from hpcai_kit.measure.memory import MemoryWatch
from hpcai_kit.measure.phases import Phases


class SavedTensorsWatch(MemoryWatch):
    """Activations are what autograd saves for the backward pass. Temporaries are not seen."""

    method = "saved tensors"

    @contextmanager
    def following(self, phases: Phases, budget: int | None) -> Iterator[None]:
        self.phases, self.budget = phases, None
        self.ledger.open()
        self._file_state(from_start=True)
        for wrapper in self.wrappers:
            self._count_buckets(wrapper)
        hooks = torch.compiler.disable(self._save), torch.compiler.disable(lambda tensor: tensor)
        with torch_private.wrap_resizes(self._resizing), torch.autograd.graph.saved_tensors_hooks(*hooks):
            yield

    def _save(self, tensor: Tensor) -> Tensor:
        self.ledger.phase = "forward"
        self._count(tensor, "activations")
        return tensor.detach()

    def count_gradients(self) -> None:
        """Call this after each backward pass."""
        self.ledger.phase = "backward"
        if not any(wrapper.gradient_as_bucket_view for wrapper in self.wrappers):
            self._count([p.grad for p in self._parameters() if p.is_leaf], "gradients")

    def _count(self, tensors: object, kind: str) -> None:
        borrowed = {storage for storage, _ in self._borrowed}
        for storage in (tensor.untyped_storage() for tensor in self._locals(tensors)):
            if self.ledger.find(storage) is None and id(storage) not in borrowed:
                self.ledger.add(storage, kind)

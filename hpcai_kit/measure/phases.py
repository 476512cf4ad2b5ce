"""Divides one step into data, forward, backward, communication, optimizer and other."""

import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer

from hpcai_kit.measure import torch_private
from hpcai_kit.measure.clock import Clock, Moment


class Phases:
    """A list of (moment, the phase that begins then), kept by hooks on the model and its optimizers."""

    def __init__(self, clock: Clock, previous_end: Moment | None) -> None:
        self.clock = clock
        self.stream, self._thread = clock.stream(), threading.get_ident()
        self.current = "other"
        self.marks: list[tuple[Moment, str]] = []
        if previous_end is not None:  # `for batch in loader` waits between two steps
            self.marks.append((previous_end, "data"))
        self.marks.append((clock.now(), "other"))
        self.sent_in_backward = False
        self._open = False
        self._in_backward = False

    def enter(self, phase: str) -> None:
        if phase != self.current and self._open:
            self.current = phase
            self.marks.append((self.clock.now(), phase))

    def __enter__(self) -> None:
        self._open = True

    def __exit__(self, *_: object) -> None:
        self._open = False
        self.marks.append((self.clock.now(), "end"))

    def communicating(self, wait: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `wait`, in which nothing is computed. A side stream or another thread holds nothing up."""
        on_cuda, interrupted = self.clock.on_cuda, self.current
        if not (self.clock.stream() == self.stream if on_cuda else threading.get_ident() == self._thread):
            return wait(*args, **kwargs)
        self.enter("communication")
        try:
            return wait(*args, **kwargs)
        finally:
            self.enter(interrupted)

    def forward(self) -> None:
        if self._in_backward:  # a checkpoint recomputes
            return
        if self.current == "other":  # what leads up to a forward pass is fetching its batch
            self.marks[-1] = (self.marks[-1][0], "data")
        self.enter("forward")

    def await_backward(self, output: Any) -> None:
        """The loss counts as forward: the phase lasts until a gradient reaches the model's output."""
        for tensor in torch_private.tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(self._backward)

    def _backward(self, _: Any) -> None:
        if not self._in_backward and self._open:
            self._in_backward, self.sent_in_backward = True, False
            self.enter("backward")
            torch_private.when_backward_ends(self._computed)

    def _computed(self) -> None:
        # DDP waits for its all-reduces in a callback too. It was queued after this one, and before the next.
        if self.sent_in_backward:
            self.enter("communication")
        torch_private.when_backward_ends(self._after_backward)

    def _after_backward(self) -> None:
        self._in_backward = False
        self.enter("other")

    def blind_spot(self) -> str | None:
        """What to tell the reader if the hooks missed a part of the step."""
        seen = {phase for _, phase in self.marks}
        if "forward" not in seen:
            return "The Meter's model was not called in a step, so forward and backward count as other."
        if "optimizer" in seen and "backward" not in seen:
            return "No gradient was seen at the model's output, so backward counts as forward."
        return None

    def spans(self) -> list[tuple[str, float, float]]:
        """(phase, start, end) in seconds from the step's start, with no gaps."""
        times = [self.clock.seconds(self.marks[0][0], moment) for moment, _ in self.marks]
        spans: list[tuple[str, float, float]] = []
        for (_, phase), start, end in zip(self.marks, times, times[1:], strict=False):
            if spans and spans[-1][0] == phase:
                start = spans.pop()[1]
            spans.append((phase, start, end))
        return spans


class Hooks:
    """Tell a step's `Phases` when the model and its optimizers run.

    They are attached only during a step, so that between steps the model can be copied or pickled.
    """

    def __init__(self, model: nn.Module | None, optimizers: Sequence[Optimizer]) -> None:
        self._model, self._optimizers = model, optimizers

    def feeding(self, phases: Phases, on_input: Callable[[Any], None]) -> Self:
        self._phases, self._on_input = phases, on_input
        return self

    def __enter__(self) -> None:
        model, self._attached = self._model, torch_private.Attached()
        if model is not None:
            self._attached.around_forward(model, self._before_forward, self._after_forward)
        for optimizer in self._optimizers:
            self._attached.around_step(optimizer, self._before_optimizer, self._after_optimizer)

    def __exit__(self, *_: object) -> None:
        self._attached.remove()

    # They add nothing to a compiled graph. A replica of the model has its hooks, and is not followed.

    def _before_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and module is self._model:
            self._on_input((args, kwargs))
            self._phases.forward()

    def _after_forward(self, module: nn.Module, _: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and module is self._model:
            self._phases.await_backward(output)

    def _before_optimizer(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._phases.enter("optimizer")

    def _after_optimizer(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._phases.enter("other")


class Gap:
    """The time between two steps is a wait for data, except up to the last call of the model: an evaluation.

    The hook for that is a global one, because one on the model would be copied and pickled with it.
    """

    def __init__(self, model: nn.Module | None, clock: Clock) -> None:
        self.start: Moment | None = None
        self._clock, self._hook = clock, list[Any]()
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        # A wrapper, the model inside it, and its main parts.
        names = {} if model is None else dict(model.named_modules())
        self._outer = weakref.WeakSet(module for name, module in names.items() if name.count(".") < 2)

    def open(self, start: Moment) -> None:
        self.start = start
        if self._outer and not self._hook:
            this = weakref.ref(self)

            def after_forward(module: nn.Module, *_: Any) -> None:
                if not torch.compiler.is_compiling() and (gap := this()) and module in gap._outer:
                    gap.start = gap._clock.now()

            self._hook.append(nn.modules.module.register_module_forward_hook(after_forward))

    def stop_watching(self) -> None:
        while self._hook:
            self._hook.pop().remove()

    def close(self) -> Moment | None:
        """When the wait for data began."""
        self.stop_watching()
        start, self.start = self.start, None
        return start

    __del__ = close

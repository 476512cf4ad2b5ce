"""The optimizer that a workload brings, and each step's learning rate."""

import inspect
import math
import warnings
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from hpcai_kit.base.errors import Refused, UsageError
from hpcai_kit.training.recipe import Recipe
from hpcai_kit.workloads import Workload


def require_compatible(workload: Workload, recipe: Recipe) -> None:
    """Refuse a setting that the workload's own optimizer or scheduler would override."""
    if workload.optimizer and (recipe.optimizer != "adamw" or recipe.weight_decay is not None):
        raise UsageError("The workload has its own optimizer, so the recipe cannot set one, or weight_decay.")
    if workload.scheduler and recipe.has_schedule:
        raise UsageError("The workload has its own scheduler, so the recipe cannot set schedule or warmup.")


def own_optimizer(workload: Workload, recipe: Recipe, model: nn.Module) -> Optimizer:
    assert workload.optimizer
    optimizer = workload.optimizer(model)
    if not isinstance(optimizer, Optimizer):
        raise Refused(f"optimizer= must return one torch.optim.Optimizer, not a {type(optimizer).__name__}.")
    if not {p for group in optimizer.param_groups for p in group["params"]} <= set(model.parameters()):
        raise Refused("optimizer= must use the parameters of the model that it is given.")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise Refused(f"{type(optimizer).__name__} needs a closure. Write its loop, and launch that.")
    recipe.parallelism.require_suitable(optimizer)
    return optimizer


class Schedule:
    """The workload's scheduler, or else the recipe's warm-up and decay of each group's learning rate."""

    def __init__(self, workload: Workload, recipe: Recipe, optimizer: Optimizer) -> None:
        self._recipe, self._steps, self._optimizer = recipe, workload.steps, optimizer
        self.scheduler = workload.scheduler(optimizer, workload.steps) if workload.scheduler else None
        if workload.scheduler and not hasattr(self.scheduler, "step"):
            raise Refused(f"scheduler= must return a scheduler, not a {type(self.scheduler).__name__}.")
        self.follows_validation = isinstance(self.scheduler, ReduceLROnPlateau)
        self.sets_lr = recipe.has_schedule or self.scheduler is not None

    def before_step(self, done: int) -> None:
        if self._recipe.has_schedule:
            for group in self._optimizer.param_groups:
                peak = group.setdefault("initial_lr", group["lr"])
                group["lr"] = peak * self._recipe.lr_factor(done, self._steps)

    def after_step(self) -> None:
        if self.scheduler is not None and not self.follows_validation:
            self.scheduler.step()

    def after_validation(self, metrics: dict[str, Any]) -> None:
        """ReduceLROnPlateau is given the first metric."""
        if self.scheduler is not None and self.follows_validation:
            value = next(iter(metrics.values()))
            self.scheduler.step(math.nan if value is None else value)

    def replay(self, done: int, validation: Sequence[dict[str, Any]]) -> None:
        """Bring a new scheduler to where a resumed run is. Its saved state would keep the old `steps`."""
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
            for _ in range(done if self.scheduler is not None else 0):
                self.after_step()
        for metrics in validation:
            self.after_validation(metrics)

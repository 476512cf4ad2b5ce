"""AdamW that, given a sparse gradient, updates only the rows in it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from hpcai_kit.measure.torch_private import SkipsStepsOnDevice, local_tensors


def listed_values(gradient: Tensor) -> Tensor:
    """The numbers that a gradient stores, to change in place."""
    return local_tensors(gradient)[-1]


def row_totals(gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A sparse gradient's rows, its values, and for each listing the sum of all listings of that row.

    A row that was read twice is listed twice. `coalesce` merges the two, but the host must then wait for a
    GPU to say how many rows are left. So on a GPU both listings stay, and both get the row's total.
    """
    if gradient.is_cpu:
        gradient = gradient.coalesce()
    (rows,), values = local_tensors(gradient)
    if gradient.is_coalesced():
        return rows, values, values
    slots = torch.searchsorted(rows.sort().values, rows)  # equal rows get the same slot
    return rows, values, torch.zeros_like(values).index_add_(0, slots, values).index_select(0, slots)


class LazyAdamW(SkipsStepsOnDevice, torch.optim.Optimizer):
    """A step costs what the batch read, however large the table.

    A row that was not read stands still, where AdamW would decay it and let its momentum carry it on. So the
    two learn slightly different weights. Their state is the same, and either can go on from the other's.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float) -> None:
        super().__init__(
            parameters, {"lr": lr, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.01}
        )

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            columns: list[list[Tensor]] = [[], [], [], [], []]
            write_back = []
            for parameter in parameters:
                state, gradient = self._state_of(parameter), parameter.grad
                kept = [parameter, state["exp_avg"], state["exp_avg_sq"]]
                if gradient.is_sparse:  # work on copies of its rows
                    rows, _, gradient = row_totals(gradient)
                    copies = [tensor.index_select(0, rows) for tensor in kept]
                    write_back += [(tensor, rows, copy) for tensor, copy in zip(kept, copies, strict=True)]
                    kept = copies
                for column, tensor in zip(columns, [*kept, gradient, state["step"]], strict=True):
                    column.append(tensor)

            weights, means, squares, gradients, steps = columns
            settings = {name: group[name] for name in ("lr", "beta1", "beta2", "eps", "weight_decay")}
            adamw(
                weights,
                gradients,
                means,
                squares,
                [],
                steps,
                fused=True,
                amsgrad=False,
                maximize=False,
                **settings,
                **self.loss_scaling(),
            )
            for tensor, rows, copy in write_back:
                tensor.index_copy_(0, rows, copy)

    def _state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), device=parameter.device)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        return state

"""hk.compare_gradients: do your ranks compute the gradient that one process would?"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hpcai_kit.base.checks import require_amount
from hpcai_kit.base.errors import UsageError
from hpcai_kit.launcher import device
from hpcai_kit.launcher.runs import launch, launch_on
from hpcai_kit.launcher.start import placement_of
from hpcai_kit.measure.torch_private import plain_name, tensors_in
from hpcai_kit.training import Recipe, train
from hpcai_kit.training.checkpoints.random_state import keeping_random_state
from hpcai_kit.training.gradient_check.causes import Comparison, Evidence, RankReport, Tensors, judge
from hpcai_kit.training.gradient_check.of_recipe import gradients_on_rank
from hpcai_kit.training.model_setup import build_model
from hpcai_kit.training.refusals import raising_refusals
from hpcai_kit.workloads import Workload
from hpcai_kit.workloads.definition import Batch, indexed, map_tensors, to_device


def compare_gradients(
    backward: Callable[[nn.Module, Batch], nn.Module | None] | Recipe,
    workload: Workload,
    *,
    ranks: int = 2,
    batch_size: int | None = None,
    same_weights: bool = True,
    tolerance: float | None = None,
    **options: Any,
) -> Comparison:
    """Compare the gradients of a parallel backward pass with those of one process.

    Args:
        backward: `backward(model, batch)` runs on every rank, with a new model and the whole global batch. It
            takes its local batch, and stops before `optimizer.step()`. It may wrap or shard the model; if it
            builds another, it returns that one. Or an `hk.Recipe`, for what `hk.train` computes.
        workload: gives the model, the batch and the reference loss.
        batch_size: replaces the workload's.
        same_weights: False gives each rank different initial weights, so that `backward` must copy rank 0's.
        tolerance: the relative error allowed in each parameter's gradient; by default 1e-4. 16-bit
            arithmetic needs about 0.05, which is the default for a recipe that has it.
        ranks, options: as for `hk.launch`. The ranks use the CPU unless `device=` says otherwise.

    Returns:
        A comparison that is true if they match. It has `.cause`, `.message` and `.error`.

    Raises:
        UsageError: if the request cannot work. Nothing is started.
        RunFailed: if a run fails.
    """
    recipe = backward if isinstance(backward, Recipe) else None
    if not (recipe or callable(backward)) or not isinstance(workload, Workload):
        raise UsageError(
            "compare_gradients takes your function backward(model, batch) or a recipe, then a workload: "
            'hk.workload("climate"), or hk.Workload(model=..., data=..., loss=...).'
        )
    if tolerance is None:
        tolerance = 0.05 if recipe and (recipe.precision != "fp32" or recipe.tf32) else 1e-4
    require_amount("tolerance", tolerance)
    if options.get("backend") == "fake":
        raise UsageError(
            'With backend="fake" the other ranks compute nothing, so there is nothing to compare.'
        )
    samples = workload.batch_size if batch_size is None else batch_size
    workload = replace(workload, data=indexed(workload.data, samples), batch_size=samples, held_out=None)
    options = {"device": "cpu", "quiet": True, "name": "compare_gradients", **options}
    if recipe:
        results = _under_recipe(recipe, workload, options | {"ranks": ranks})
    else:
        arguments = backward, workload.model, workload.batch(), same_weights
        results = launch(_on_each_rank, *arguments, ranks=ranks, **options).results

    with keeping_random_state(), torch.enable_grad():
        model = (build_model(workload, Recipe(), seed=0) if recipe else workload.model()).cpu()
        state, training = results[0]["start"], results[0]["training"]
        if state.keys() != model.state_dict().keys():
            raise UsageError("The model that your function returned does not have the workload's parameters.")
        model.load_state_dict(state)
        for name, module in model.named_modules():
            module.training = training.get(name, module.training)
        rows: list[Tensor] = []

        def gradients_of(indices: list[int]) -> Tensors:
            fresh = copy.deepcopy(model)
            _note_inputs(fresh, rows)
            workload.loss(
                fresh, workload.collate([workload.data[i % len(workload.data)] for i in indices])
            ).backward()
            return {name: p.grad.to_dense() for name, p in fresh.named_parameters() if p.grad is not None}

        expected = gradients_of(list(range(samples)))
        whole = rows[0] if len(rows) == 1 and len(rows[0]) == samples else None
        reports = [RankReport(r["gradients"], r["weights"], _identify(r["inputs"], whole)) for r in results]
        return judge(Evidence(model, samples, expected, reports, gradients_of, tolerance))


def _under_recipe(recipe: Recipe, workload: Workload, options: Any) -> list[dict[str, Any]]:
    request: Any = {name: value for name, value in options.items() if name != "quiet"}
    where = train.narrowed(placement_of(request), recipe)
    workload = replace(workload, optimizer=None, scheduler=None)
    plan = train.make_plan(workload, train.for_workload(recipe, workload), where, label=None, seed=0)
    with raising_refusals():
        run = launch_on(replace(where, ranks=where.ranks // plan.devices), gradients_on_rank, plan, **options)
    # A rank may hold only some parameters: its tables, or its pipeline stage.
    held = {name: gradient for result in run.results for name, gradient in result["gradients"].items()}
    return [result | {"gradients": held | result["gradients"]} for result in run.results]


def _on_each_rank(
    backward: Any, build: Callable[[], nn.Module], batch: Batch, same_weights: bool
) -> dict[str, Any]:
    torch.backends.cudnn.allow_tf32 = False  # or a GPU's convolutions round more than the reference's
    torch.manual_seed(0 if same_weights else dist.get_rank())
    given = build().to(device())
    start = {name: value.detach().cpu().clone() for name, value in given.state_dict().items()}
    inputs: list[Tensor] = []
    _note_inputs(given, inputs)
    returned = backward(given, to_device(map_tensors(torch.clone, batch), device()))

    model = given
    if isinstance(returned, nn.Module) and not any(module is given for module in returned.modules()):
        model = returned
    # Wrappers put their own names into a parameter's: "module.blocks.0._orig_mod.weight".
    own = {plain_name(name): name for name in [*start, *(name for name, _ in given.named_modules())]}

    def named(pairs: Any) -> dict[str, Any]:
        return {name if name in start else own.get(plain_name(name), name): value for name, value in pairs}

    if model is not given:
        start = named((name, _whole(value)) for name, value in model.state_dict().items())
    parameters = named(model.named_parameters())
    return {
        "start": start if dist.get_rank() == 0 else None,
        "training": named((name, module.training) for name, module in model.named_modules()),
        "weights": {name: _whole(p) for name, p in parameters.items()},
        "gradients": {name: _whole(p.grad) for name, p in parameters.items() if p.grad is not None},
        "inputs": inputs,
    }


def _whole(tensor: Tensor) -> Tensor:
    """A DTensor is gathered from its shards, which every rank must take part in."""
    gather = getattr(tensor, "full_tensor", None)
    return (gather() if gather else tensor).detach().to_dense().cpu()


def _note_inputs(model: nn.Module, into: list[Tensor]) -> None:
    """Keep the first tensor of each call to the model: it shows which samples the call was given."""

    def note(_: nn.Module, args: Any, kwargs: Any) -> None:
        into.extend(tensor.detach().cpu().clone() for tensor in tensors_in((args, kwargs))[:1] if tensor.ndim)

    model.register_forward_pre_hook(torch.compiler.disable(note), with_kwargs=True, prepend=True)


def _identify(calls: list[Tensor], whole: Tensor | None) -> list[list[int]] | None:
    """Each call's samples, as positions in the global batch. None if they cannot be told apart or found."""
    if whole is None or not calls or any(call.shape[1:] != whole.shape[1:] for call in calls):
        return None

    def key(sample: Tensor) -> bytes:
        return sample.double().nan_to_num().numpy().tobytes()

    position = {key(sample): index for index, sample in enumerate(whole)}
    found = [[position.get(key(sample), -1) for sample in call] for call in calls]
    return None if len(position) < len(whole) or any(-1 in call for call in found) else found

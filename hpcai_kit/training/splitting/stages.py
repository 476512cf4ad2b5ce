"""Pipeline parallelism: each rank keeps a run of blocks, and micro-batches flow through them."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from hpcai_kit.training.batches import split
from hpcai_kit.training.precision import autocast
from hpcai_kit.training.recipe import Recipe
from hpcai_kit.workloads import Batch
from hpcai_kit.workloads.gpt import GPT, VOCABULARY

Loss = Callable[[Any, Batch], Any]


class Stage(nn.Module):
    """This rank's part of a GPT. The other parts are dropped from `model`; those left keep their names."""

    def __init__(self, model: GPT, recipe: Recipe, mesh: DeviceMesh, device: torch.device) -> None:
        super().__init__()
        self.model, self.recipe, self.device = model, recipe, device
        self.group, self.index = mesh.get_group("pp"), mesh.get_local_rank("pp")
        self.first, self.last = self.index == 0, self.index == recipe.pp - 1
        self.width = model.embed.embedding_dim
        each = len(model.blocks) // recipe.pp
        for number in range(len(model.blocks)):
            if number // each != self.index:
                model.blocks[number] = nn.Identity()
        if not self.first:
            del model.position
        if not self.last:
            del model.norm, model.head
        if not (self.first or self.last):  # the head is tied to the embedding, so both ends keep a copy
            del model.embed

    def forward(self, x: Tensor) -> Tensor:
        with autocast(self.recipe.precision, self.device):
            x = self.model.enter(x) if self.first else x
            for block in self.model.blocks:
                x = block(x)
            x = self.model.leave(x) if self.last else x
        return x.float()  # the next stage has a buffer ready, so the type must not depend on the recipe

    def shapes(self, tokens: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of what this stage takes and what it gives, when these tokens go through the pipeline."""
        batch, length = tokens.shape
        between = batch, length // (self.recipe.tp if self.recipe.sequence_parallel else 1), self.width
        logits = batch, length, VOCABULARY
        return (batch, length) if self.first else between, logits if self.last else between


class Relay(nn.Module):
    """The whole model, for evaluation: a batch goes from stage to stage, and all of them get the logits."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.stage = stage

    @torch.no_grad()
    def forward(self, tokens: Tensor) -> Tensor:
        stage, x = self.stage, tokens
        if not stage.first:
            x = torch.empty(stage.shapes(tokens)[0], device=stage.device)
            dist.recv(x, group=stage.group, group_src=stage.index - 1)
        x = stage(x).contiguous()
        if not stage.last:
            dist.send(x, group=stage.group, group_dst=stage.index + 1)
            x = torch.empty(*tokens.shape, VOCABULARY, device=stage.device)
        dist.broadcast(x, group=stage.group, group_src=stage.recipe.pp - 1)
        return x


class Pipeline:
    """Forward and backward passes through all stages, in the order that one of torch's schedules gives."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.count = stage, stage.recipe.microbatches or 1
        self._run: Callable[..., Any] | None = None
        self._rows = 0  # of each micro-batch
        self._loss_of: Callable[[Tensor, Tensor], Tensor] | None = None

    def backward(self, loss: Loss, batch: Batch, scale: Callable[[Any, int], Tensor]) -> None:
        """As `scale(loss(model, micro_batch), its samples).backward()`, for each micro-batch."""
        stage, (tokens, targets) = self.stage, batch
        micro = split(list(range(len(tokens))), self.count)
        if self._run is None or len(micro[0]) > self._rows:
            self._rows = len(micro[0])
            self._run = self._schedule(tokens[: self._rows])

        def loss_of(logits: Tensor, number: Tensor) -> Tensor:
            rows = micro[int(number)]
            samples = slice(rows[0], rows[-1] + 1)
            # The model has already run, so the workload's loss gets one that only hands over the result.
            return scale(loss(lambda _: logits[: len(rows)], (tokens[samples], targets[samples])), len(rows))

        # torch wants micro-batches of one shape. A short one repeats a sample, which its loss leaves out.
        padded = [row for rows in micro for row in rows + rows[-1:] * (self._rows - len(rows))]
        inputs = [tokens if len(padded) == len(tokens) else tokens[padded]] if stage.first else []
        self._loss_of = loss_of
        try:
            self._run(*inputs, target=torch.arange(self.count) if stage.last else None)
        except RuntimeError as error:
            if isinstance(error.__cause__, torch.OutOfMemoryError):  # torch wraps what a forward pass raises
                raise error.__cause__ from None
            raise
        finally:
            self._loss_of = None

    def _schedule(self, tokens: Tensor) -> Callable[..., Any]:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

        stage = self.stage
        # Without these examples, torch would take a pass of its own to learn the shapes.
        taken, given = (torch.empty(s, device="meta", requires_grad=True) for s in stage.shapes(tokens))
        taken = tokens if stage.first else taken
        link = PipelineStage(
            stage, stage.index, stage.recipe.pp, stage.device, taken, given, group=stage.group
        )
        kind = ScheduleGPipe if stage.recipe.pipeline_schedule == "gpipe" else Schedule1F1B
        step = kind(link, self.count, self._loss, scale_grads=False).step  # each loss has its own weight
        # The last stage would keep every micro-batch's logits. Older releases have no way to say no.
        can_drop = "return_outputs" in inspect.signature(step).parameters
        return partial(step, return_outputs=False) if can_drop else step

    def _loss(self, logits: Tensor, number: Tensor) -> Tensor:
        assert self._loss_of is not None
        return self._loss_of(logits, number)

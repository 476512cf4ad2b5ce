"""The gradients that `hk.train` computes under a recipe."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hpcai_kit import launcher
from hpcai_kit.training.batches import micro_batches
from hpcai_kit.training.checkpoints import state
from hpcai_kit.training.loop import Plan
from hpcai_kit.training.precision import precision_stand_in
from hpcai_kit.training.trainer import Trainer
from hpcai_kit.workloads.definition import to_device

_LOSS_SCALE = 256.0  # training would start higher, and skip steps until nothing overflows


def gradients_on_rank(plan: Plan) -> dict[str, Any]:
    """Of the data set's first batch, before clipping."""
    workload, recipe, device = plan.workload, replace(plan.recipe, clip=None), launcher.device()
    torch.backends.cudnn.allow_tf32 = recipe.tf32
    with precision_stand_in(recipe.precision):
        trainer = Trainer(workload, recipe, device, devices=plan.devices)
        trainer.scaler = torch.GradScaler(device.type, _LOSS_SCALE, enabled=trainer.scaler.is_enabled())
        start = state.gather_weights(trainer.model)
        batch = [index % len(workload.data) for index in range(workload.batch_size)]
        parts = micro_batches(batch, trainer.dp_rank, trainer.dp_size, recipe.accumulation)
        batches = (to_device(workload.fetch(workload.data, part), device) for part in parts)
        trainer.compute_gradients(batches, list(map(len, parts)))
    scale = trainer.scaler.get_scale() if trainer.split is None else 1.0  # that one has unscaled them
    own: dict[str, Tensor] = {
        name: state.whole(p.grad).to_dense() / scale
        for name, p in trainer.model.named_parameters()
        if p.grad is not None
    }
    return {"start": start, "training": {}, "weights": start, "gradients": own, "inputs": []}

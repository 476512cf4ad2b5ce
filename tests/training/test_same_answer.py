"""Every strategy has one process's gradients. Losses would prove nothing: AdamW hides a wrong scale."""

import functools
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import hpcai_kit as hk
from hpcai_kit.training.batches import global_batches, load, micro_batches
from hpcai_kit.training.checkpoints.state import whole
from hpcai_kit.training.trainer import Trainer

STRATEGIES = ["dp", "ddp", "zero1", "fsdp", "hsdp"]
CLIP = 1e-3
CASES = {  # workload, global batch, recipe
    "even": ("climate", 12, {}),
    "uneven": ("climate", 5, {}),
    "accumulation": ("net", 17, {"accumulation": 3}),
    "clipping": ("net", 7, {"clip": CLIP}),
    "tied embedding": ("gpt", 5, {}),
    "checkpointing": ("net", 7, {"activation_checkpointing": "full"}),
    "all at once": ("gpt", 9, {"activation_checkpointing": "selective", "accumulation": 2, "clip": CLIP}),
    "bf16": ("climate", 5, {"precision": "bf16"}),
    "top rung": ("climate", 5, {"precision": "bf16", "activation_checkpointing": "full"}),
    "fp16": ("net", 9, {"precision": "fp16", "clip": CLIP, "accumulation": 2}),
}
ROUNDING = {"fp32": 1e-5, "bf16": 2e-2, "fp16": 3e-3}


class Net(nn.Module):
    """Awkward on purpose: sizes that no rank count divides, two blocks tied, one used twice, one frozen."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(7, 7), nn.Tanh()) for _ in range(4))
        self.layers[1][0].weight = self.layers[0][0].weight
        self.layers[3].requires_grad_(False)
        self.head = nn.Linear(7, 1)

    def forward(self, x):
        for layer in [*self.layers, self.layers[2]]:
            x = x + layer(x)
        return self.head(x)


def workloads():
    x = torch.randn(20, 7, generator=torch.Generator().manual_seed(0))
    net = hk.Workload(
        Net, TensorDataset(x, x[:, :1].sin()), lambda model, b: F.mse_loss(model(b[0]), b[1]) / 8
    )
    return {"net": net, **{name: hk.workload(name, width=32) for name in ("climate", "gpt")}}


def in_one_process(workload, clip):
    """Plain PyTorch. Two steps, so that the update and the second batch are compared too."""
    torch.manual_seed(0)
    model, found = workload.model(), []
    optimizer = torch.optim.SGD(model.parameters(), workload.lr)
    for _, indices in zip(range(2), global_batches(len(workload.data), workload.batch_size, 0), strict=False):
        optimizer.zero_grad()
        workload.loss(model, workload.collate([workload.data[i] for i in indices])).backward()
        if clip:
            assert nn.utils.clip_grad_norm_(model.parameters(), clip) > 2 * clip
        found.append({name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad})
        optimizer.step()
    return found


def in_the_kit(workload, recipe, devices):
    trainer, found = Trainer(workload, recipe, hk.device(), devices=devices), []

    def keep(*_):
        scale = 1 if recipe.clip else trainer.scaler.get_scale()
        named = trainer.model.named_parameters()
        found.append({name: whole(p.grad) / scale for name, p in named if p.requires_grad})

    trainer.optimizer.register_step_pre_hook(keep)
    for _, indices in zip(range(2), global_batches(len(workload.data), workload.batch_size, 0), strict=False):
        share = micro_batches(indices, trainer.rank, trainer.ranks, recipe.accumulation)
        trainer.step(load(workload, share, hk.device(), 0, 0), [len(piece) for piece in share])
    return found


def worst_errors(workloads, strategies, devices):
    """For each strategy and case, the largest relative error of any parameter's gradient at any step."""
    errors = {}
    for case, (name, batch_size, options) in CASES.items():
        workload = replace(workloads[name], batch_size=batch_size, lr=0.02)
        expected = in_one_process(workload, options.get("clip"))
        for strategy in strategies:
            recipe = hk.Recipe(strategy, optimizer="sgd", **options)
            recipe = recipe.on(devices * dist.get_world_size(), 1, batch_size)
            with hk.precision_stand_in(recipe.precision):
                steps = list(zip(in_the_kit(workload, recipe, devices), expected, strict=True))
            each = [
                (ours[key] - right[key]).norm() / right[key].norm() for ours, right in steps for key in right
            ]
            errors[strategy, case] = torch.stack(each).max().item()
    return errors


@functools.cache
def measured(count, one_process, device):
    strategies = ["dp"] + ["single"] * (count == 1) if one_process else STRATEGIES[1:]
    ranks, devices = (1, count) if one_process else (count, 1)
    return hk.launch(
        worst_errors, workloads(), strategies, devices, ranks=ranks, device=device, threads=1, quiet=True
    ).results


def assert_same_gradients(strategy, count, case, device):
    for errors in measured(count, strategy in ("single", "dp"), device):
        assert errors[strategy, case] < ROUNDING[CASES[case][2].get("precision", "fp32")]
        if "precision" in CASES[case][2]:
            assert errors[strategy, case] > 1e-5, "16 bits were not used"


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("strategy", "count"), [("single", 1), *((s, n) for n in (1, 2, 3, 4) for s in STRATEGIES)]
)
def test_gradients_equal_one_process(strategy, count, case):
    assert_same_gradients(strategy, count, case, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_gradients_on_gpus_equal_one_cpu_process(strategy, case):
    gpus = torch.cuda.device_count() if strategy == "dp" else hk.site().ranks  # ranks may share a GPU
    assert_same_gradients(strategy, min(gpus, 4), case, "cuda")

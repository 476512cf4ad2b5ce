"""Models and losses that do what real ones do, and that a distributed loop easily gets wrong."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import hpcai_kit as hk


def mse(model, batch):
    return F.mse_loss(model(batch[0]).float(), batch[1])


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(2))
        self.head = nn.Linear(6, 1)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


class Transposed(Stack):
    def __init__(self):
        super().__init__()
        self.head.weight = nn.Parameter(self.head.weight.detach().T.contiguous().T)
        self.blocks[0][0].weight = nn.Parameter(0.3 * torch.randn(6, 6).T)


class ChannelsLast(Stack):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1).to(memory_format=torch.channels_last)

    def forward(self, x):
        return super().forward(self.conv(x.view(-1, 3, 2, 1)).flatten(1))


class Scalars(Stack):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.double_gain = nn.Parameter(torch.ones(6, dtype=torch.float64))
        self.order = nn.Parameter(torch.randperm(6), requires_grad=False)

    def forward(self, x):
        return super().forward((x[:, self.order] * self.double_gain).float()) * self.temperature


class Spectral(Stack):
    def __init__(self):
        super().__init__()
        self.modes = nn.Parameter(torch.randn(4, dtype=torch.cfloat))

    def forward(self, x):
        return super().forward(torch.fft.irfft(torch.fft.rfft(x) * self.modes))


class TiedAndUnused(Stack):
    def __init__(self):
        super().__init__()
        self.blocks[1][0].weight = self.blocks[0][0].weight
        self.pooler = nn.Linear(6, 6)


class ReadsABlocksWeight(Stack):
    def forward(self, x):
        return super().forward(F.linear(x, self.blocks[1][0].weight.T))


class Routed(Stack):
    """Few samples reach the expert, so a rank often has no gradient for it, and at times no rank has."""

    def __init__(self):
        super().__init__()
        self.expert = nn.Linear(6, 1)

    def forward(self, x):
        y, chosen = super().forward(x), x[:, :1] > 1.2
        return torch.where(chosen, self.expert(x), y) if chosen.any() else y


class FrozenForAWhile(Stack):
    """The first block starts frozen, and the second is frozen in steps 2 and 3. The data gives the step."""

    def __init__(self):
        super().__init__()
        self.blocks[0].requires_grad_(False)

    def at_step(self, step):
        self.blocks[0].requires_grad_(step >= 1)
        self.blocks[1].requires_grad_(step not in (2, 3))
        return self


class FrozenBackbone(Stack):
    def __init__(self):
        super().__init__()
        self.blocks[0] = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout())
        self.blocks[0].requires_grad_(False).eval()


class DrawsFromEverything(Stack):
    def __init__(self):
        super().__init__()
        self.register_buffer("basis", torch.from_numpy(np.random.randn(6, 6) / 3).float())
        self.gain = random.random()

    def forward(self, x):
        return super().forward(x @ self.basis) * self.gain


class Versioned(Stack):
    version = 1

    def get_extra_state(self):
        return {"version": self.version, "names": ["a", "b"]}

    def set_extra_state(self, state):
        self.version = state["version"]


class Clock(nn.Module):
    """Rounding its input or its frequency to 16 bits would change the phase by several radians."""

    def __init__(self):
        super().__init__()
        self.frequency, self.out = nn.Parameter(1 + torch.rand(6)), nn.Linear(6, 6)

    def forward(self, t):
        return self.out((t * self.frequency.detach()).sin())


class Timed(Stack):
    def __init__(self):
        super().__init__()
        self.blocks[0] = Clock()
        self.blocks[1] = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6))

    def forward(self, x):
        return self.head(self.blocks[1](300 + self.blocks[0](1000 * x)))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = (nn.Sequential(nn.Linear(6, n), nn.Tanh()) for n in (6, 6, 1))

    def forward(self, x):
        skip = self.down(x)
        for layer in self.middle:  # the stage itself is never called
            x = layer(skip)
        return self.up(x + skip)


def flat():
    layers = (layer for _ in range(5) for layer in (nn.Linear(6, 6), nn.LeakyReLU(0.5, inplace=True)))
    return nn.Sequential(*layers, nn.Linear(6, 1))


def spectral_norm():
    model = Stack()
    nn.utils.parametrizations.spectral_norm(model.blocks[0][0])
    return model


def language_model():
    return nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 9))


def shifted(model, batch):
    """As transformers does it."""
    logits = model(batch["tokens"]).float()
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


def masked_inside(model, batch):
    labels = batch["tokens"].masked_fill(~batch["mask"], 255)
    logits, classes = model(batch["tokens"]).float().mT, torch.arange(1.0, 10, device=labels.device)
    return F.cross_entropy(logits, labels.roll(1, 1), classes, ignore_index=255, label_smoothing=0.1)


def each_sample_first(model, batch):
    losses = F.cross_entropy(model(batch["tokens"]).float().mT, batch["labels"], reduction="none")
    return (losses.sum(1) / batch["mask"].sum(1).clamp(min=1)).mean()


def masked_mse(model, batch):
    errors = (model(batch["tokens"]).float()[..., 0] - batch["tokens"]) ** 2
    return (errors * batch["mask"]).sum() / batch["mask"].sum()


def padded_rows():
    """Every third row has no target at all, so some micro-batches have none."""
    generator, rows = torch.Generator().manual_seed(0), []
    for length in (0, 8, 2, 0, 3, 7) * 6:
        tokens, mask = torch.randint(9, (8,), generator=generator), torch.arange(8) < length
        rows.append({"tokens": tokens, "mask": mask, "labels": tokens.masked_fill(~mask, -100)})
    return rows


def workloads(batches_of_steps):
    """By name. `batches_of_steps(samples, batch_size)` gives each step's sample numbers."""
    x = torch.randn(36, 6, generator=torch.Generator().manual_seed(0))
    steps = torch.zeros(36, dtype=torch.int64)
    for step, indices in zip(range(6), batches_of_steps(36, 6), strict=False):
        steps[indices] = step
    data, rows = TensorDataset(x, x[:, :1].sin(), steps), padded_rows()

    def workload(model, loss=mse, data=data, **options):
        return hk.Workload(model, data, loss, batch_size=6, lr=0.02, steps=6, held_out=data, **options)

    models = [Transposed, ChannelsLast, Scalars, Spectral, TiedAndUnused, ReadsABlocksWeight, Routed]
    models += [FrozenBackbone, DrawsFromEverything, Versioned, Timed, UNet, flat]
    return {
        **{model.__name__: workload(model) for model in models},
        "FrozenForAWhile": workload(FrozenForAWhile, lambda m, b: mse(m.at_step(int(b[2][0])), b)),
        "lazy": workload(lambda: nn.Sequential(nn.LazyLinear(5), nn.Tanh(), nn.Linear(5, 1))),
        "bf16 weights": workload(lambda: Stack().bfloat16()),
        "shifted labels": workload(language_model, shifted, rows),
        "masked inside": workload(language_model, masked_inside, rows),
        "each sample first": workload(language_model, each_sample_first, rows),
        "weight=": workload(language_model, masked_mse, rows, weight=lambda batch: batch["mask"].sum()),
    }

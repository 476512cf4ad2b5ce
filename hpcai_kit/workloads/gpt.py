"""A small GPT that reads bytes, so it needs no tokenizer."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hpcai_kit.workloads.definition import Batch, BuiltIn, Scores, Source, Workload, one_file
from hpcai_kit.workloads.text import passages
from hpcai_kit.workloads.transformer import Block, Size, heads_for

VOCABULARY = 256
SIZES = {
    "tiny": Size(width=64, depth=2, batch_size=16, lr=4e-3, steps=150),
    "small": Size(width=192, depth=4, batch_size=16, lr=1e-3, steps=150),
    "medium": Size(width=512, depth=8, batch_size=16, lr=6e-4, steps=300),  # a GPU of 8 GiB
    "large": Size(width=2048, depth=12, batch_size=8, lr=2e-4, steps=300),  # a GPU of 40 GiB, or an H100
    "xlarge": Size(width=3072, depth=8, batch_size=8, lr=1e-4, steps=300),  # several GPUs of 80 GiB
    "7b": Size(width=4096, depth=35, batch_size=64, lr=1e-4, steps=300),  # for dry runs
}


class GPT(nn.Module):
    def __init__(self, width: int, depth: int, context: int) -> None:
        super().__init__()
        self.heads = heads_for(width)
        self.embed = nn.Embedding(VOCABULARY, width)
        self.position = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.ModuleList(Block(width, causal=True) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight  # tied: one parameter, used twice
        nn.init.normal_(self.embed.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:  # (batch, tokens) -> (batch, tokens, vocabulary)
        x = self.enter(tokens)
        for block in self.blocks:
            x = block(x)
        return self.leave(x)

    def enter(self, tokens: Tensor) -> Tensor:  # (batch, tokens) -> (batch, tokens, width)
        x: Tensor = self.embed(tokens) + self.position[: tokens.shape[1]]
        return x

    def leave(self, x: Tensor) -> Tensor:  # (batch, tokens, width) -> (batch, tokens, vocabulary)
        logits: Tensor = self.head(self.norm(x))
        return logits


def sample_losses(model: nn.Module, batch: Batch) -> Tensor:
    tokens, targets = batch
    logits = model(tokens).flatten(0, 1).float()
    return F.cross_entropy(logits, targets.flatten(), reduction="none").view_as(targets).mean(1)


def loss(model: nn.Module, batch: Batch) -> Tensor:
    return sample_losses(model, batch).mean()


def score(model: nn.Module, batch: Batch) -> Scores:
    losses = sample_losses(model, batch)
    return {"held_out_loss": losses, "bits_per_byte": losses / math.log(2)}


def sequence(size: Size) -> int:
    return 128 if size.width < 512 else min(2 * size.width, 2048)


def gpt(size: Size, data: Source) -> Workload:
    context = sequence(size)
    train, held_out = passages(one_file(data), context)
    return Workload(
        partial(GPT, size.width, size.depth, context),
        train,
        loss,
        batch_size=size.batch_size,
        lr=size.lr,
        steps=size.steps,
        name="gpt",
        held_out=held_out,
        score=score,
    )


BUILT_IN = BuiltIn(gpt, SIZES, sequence=sequence)

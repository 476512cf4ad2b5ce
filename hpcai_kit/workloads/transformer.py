"""The transformer block that both built-in models are stacks of."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from hpcai_kit.base.errors import UsageError


@dataclass(frozen=True)
class Size:
    """A model's shape, and the training settings that suit it."""

    width: int
    depth: int  # blocks
    batch_size: int
    lr: float
    steps: int

    def __post_init__(self) -> None:
        if self.width % 32:
            raise UsageError(
                f"width must be a multiple of 32, the width of an attention head; got {self.width}."
            )


def heads_for(width: int) -> int:
    """Heads of 128, 64 or 32 channels, which the fused attention kernels are fastest at."""
    return width // next(n for n in (128, 64, 32) if width % n == 0 and (width >= 8 * n or n == 32))


class Attention(nn.Module):
    def __init__(self, width: int, causal: bool) -> None:
        super().__init__()
        self.head_width, self.causal = width // heads_for(width), causal
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:  # (batch, tokens, width)
        qkv = self.qkv(x).unflatten(-1, (-1, 3, self.head_width))  # (batch, tokens, heads, 3, head_width)
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(3))  # (batch, heads, tokens, head_width)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        out: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return out


class Block(nn.Module):
    """Attention, then a two-layer perceptron; about 12 x width x width parameters."""

    def __init__(self, width: int, causal: bool = False) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(width), Attention(width, causal)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:  # (batch, tokens, width)
        x = x + self.attention(self.norm1(x))
        out: Tensor = x + self.mlp(self.norm2(x))
        return out

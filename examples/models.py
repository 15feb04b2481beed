"""A small transformer over bytes, which tags its own parts."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Backbone(nn.Module):
    param_groups = {"tokens": "embedding", "positions": "embedding"}

    def __init__(self, width: int, depth: int, context: int, heads: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        return self.norm(self.blocks(x))


class TinyLM(nn.Module):
    param_groups = {"backbone": "encoder", "head": "head"}

    def __init__(self, width: int = 96, depth: int = 3, context: int = 64, heads: int = 4) -> None:
        super().__init__()
        self.backbone = Backbone(width, depth, context, heads)
        self.head = nn.Linear(width, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.backbone(tokens))


class MLP(nn.Module):
    """With the model's half of muP: weights start at 1 / sqrt(fan_in), as torch's do, and the output is scaled down."""

    def __init__(self, width: int, output_multiplier: float = 1.0) -> None:
        super().__init__()
        self.output_multiplier = output_multiplier
        self.body = nn.Sequential(
            nn.Linear(32, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)
        )
        self.head = nn.Linear(width, 10)
        with torch.no_grad():  # so that the head starts as that of the narrow model does
            self.head.weight.mul_(output_multiplier**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x).relu() * self.output_multiplier)

"""The models that the benchmark works on. Only their shapes matter."""

from __future__ import annotations

import torch
from torch import nn


class Block(nn.Module):
    """Twelve tensors, as in a block of GPT-2."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.ModuleDict({"up": nn.Linear(width, 4 * width), "down": nn.Linear(4 * width, width)})


class AnnotatedBlock(Block):
    param_groups = {"attn": "attention"}


class Transformer(nn.Module):
    def __init__(self, width: int, depth: int, vocabulary: int, block: type[Block] = Block) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(min(vocabulary, 1024), width)
        self.blocks = nn.ModuleList(block(width) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def group_matcher(self, coarse: bool = False) -> dict[str, object]:
        """What timm's layer decay asks a model for."""
        return {"stem": r"^embed|^positions", "blocks": [(r"^blocks\.(\d+)", None), (r"^norm", (99999,))]}


def gpt2(device: str) -> Transformer:
    """124 million elements in 148 tensors."""
    with torch.device(device):
        return with_gradients(Transformer(768, 12, 50257))


def small_tensors(count: int, device: str, block: type[Block] = Block) -> Transformer:
    """About `count` tensors of 8 to 256 elements."""
    with torch.device(device):
        return Transformer(8, round((count - 4) / 12), 32, block)


def with_gradients(model: Transformer) -> Transformer:
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    return model

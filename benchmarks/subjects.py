"""The models that the benchmark works on. Only their shapes matter."""

from __future__ import annotations

import random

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
        return Transformer(768, 12, 50257)


def vit_large(device: str) -> Transformer:
    """303 million elements in 24 blocks."""
    with torch.device(device):
        return Transformer(1024, 24, 512)


def lora(width: int, rank: int, device: str) -> nn.Module:
    """The two matrices for each of the seven projections in 32 blocks of a Llama, without the frozen weights."""
    hidden = width * 43 // 16 if width > 128 else width
    sizes = dict.fromkeys("qkvo", (width, width)) | {
        "gate": (width, hidden),
        "up": (width, hidden),
        "down": (hidden, width),
    }

    def adapter(inputs: int, outputs: int) -> nn.Module:
        return nn.ModuleDict({"A": nn.Linear(inputs, rank, bias=False), "B": nn.Linear(rank, outputs, bias=False)})

    with torch.device(device):
        blocks = [nn.ModuleDict({name: adapter(*size) for name, size in sizes.items()}) for _ in range(32)]
    return nn.ModuleDict({"layers": nn.ModuleList(blocks)})


def small_tensors(count: int, device: str, block: type[Block] = Block) -> Transformer:
    """About `count` tensors of 8 to 256 elements."""
    with torch.device(device):
        return Transformer(8, round((count - 4) / 12), 32, block)


def with_gradients(model: Transformer) -> Transformer:
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    return model


class NewGradients:
    """A call gives each parameter a new gradient tensor, as `backward()` does. Their norm is far above 1."""

    def __init__(self, model: nn.Module, idle: float = 0.0) -> None:
        self._values = {parameter: torch.randn_like(parameter) for parameter in model.parameters()}
        self._idle = idle

    def __call__(self) -> None:
        for parameter, value in self._values.items():
            parameter.grad = None
            if random.random() >= self._idle:
                parameter.grad = value.clone()

"""What `split` and `rows` cost. These are parts of `speed.py`."""

from __future__ import annotations

import functools

import torch
from subjects import NewGradients
from timing import compare, report
from torch import nn

from paramgroups import OptimizerFactory


def split(device: str) -> None:
    with torch.device(device):
        model = nn.ParameterList(torch.randn(768, 256) for _ in range(12))
    pieces = nn.ParameterList(piece.detach().clone() for matrix in model for piece in matrix.split(32))
    ours, _ = OptimizerFactory(optimizer="Muon", lr=0.02, rules={"heads": {"match": "*", "split": {"size": 32}}})(model)
    fill = NewGradients(nn.ModuleList([model, pieces]))
    measured = compare(ours.step, torch.optim.Muon(pieces, lr=0.02).step, 11, fill)
    report("Muon step, 12 matrices of 768 by 256 in pieces of 32 rows", "torch's Muon on the pieces", measured, 0.5)


def rows(device: str) -> None:
    table, plain, small = (nn.Embedding(count, 1024, device=device) for count in (150_000, 150_000, 8))
    ours, _ = OptimizerFactory(optimizer="AdamW", lr=1e-3, rules={"new": {"match": "weight", "rows": "-8:"}})(table)
    tokens = torch.randint(150_000, (512,), device=device)

    def backward(module: nn.Embedding) -> None:
        module.zero_grad()
        module(tokens % module.num_embeddings).sum().backward()

    measured = compare(functools.partial(backward, table), functools.partial(backward, plain), 11)
    report("backward of a table of 150,000 by 1,024, of which 8 rows train", "the same without rows", measured, None)
    backward(small)
    theirs = torch.optim.AdamW(small.parameters())
    report(
        "AdamW step of those 8 rows", "torch's AdamW on a table of 8 rows", compare(ours.step, theirs.step, 501), None
    )
    mine, other = (
        sum(value.nbytes for entry in own.state.values() for value in entry.values() if torch.is_tensor(value))
        for own in (ours, theirs)
    )
    print(f"| their state | the same | {mine} B | {other} B | {mine / other:.2f} | |")

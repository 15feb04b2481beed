"""Operators that the pass cannot simply follow."""

import collections

import numpy as np
import pytest
import torch
from helpers import by_name
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

from paramgroups import ConfigError, OptimizerFactory


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.up, self.down, self.inner = nn.Linear(8, 16), nn.Linear(16, 8), inner

    def forward(self, x):
        return x + self.down(self.inner(self.up(x)))


def rates(inner):
    blocks = nn.Sequential(*(Block(inner) for _ in range(3)))
    model = nn.Sequential(collections.OrderedDict(embed=nn.Embedding(5, 8), blocks=blocks, head=nn.Linear(8, 5)))
    factory = OptimizerFactory(lr=1.0, rules={"depth": {"layer_decay": 0.5}})
    found = by_name(factory(model, example=lambda: model(torch.zeros(2, 3, dtype=torch.long)))[0], "lr")
    return [found[f"{name}.weight"] for name in ("embed", "blocks.0.up", "blocks.1.down", "blocks.2.up", "head")]


def filled_by_torch(x):
    result = torch.empty_like(x)
    result[..., :8], result[..., 8:] = x[..., 8:], x.new_empty(8).uniform_() * x[..., :8]
    return result


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "inner",
    [
        filled_by_torch,
        lambda x: flex_attention(x[:, None], x[:, None], x[:, None])[:, 0],
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    ],
    ids=["empty", "flex", "cond"],
)
def test_the_depths_are_right(inner):
    assert rates(inner) == [1 / 16, 1 / 8, 1 / 4, 1 / 2, 1]


def test_a_kernel_that_fills_a_tensor_behind_torchs_back_is_refused():
    def like_triton(x):
        np.tanh(x.detach().numpy(), out=(result := torch.empty_like(x)).numpy())
        return result

    with pytest.raises(ConfigError, match="kernel from outside torch.*roles and layers"):
        rates(like_triton)


def test_outputs_that_refer_to_each_other_are_looked_into_once():
    model, knot = nn.Linear(2, 2), []
    knot += [knot] * 20
    plan = OptimizerFactory(lr=1, groups={"top": {"match": {"role": "head"}}}).plan(
        model, example=lambda: [knot, model(torch.ones(2))]
    )
    assert plan.to_dict()["tensors"]["weight"]["group"] == "top"

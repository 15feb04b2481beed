"""FullyShardedDataParallel, which shows each process flat pieces of the tensors, and `fully_shard`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._checkpoint.codec import SHARDED
from .._model.tree import Model, Tree
from .._model.wrappers import lineage
from .._runtime.engine import Engine, Need
from .._runtime.norms import NormMeter


def tree_to_train(model: Model) -> Tree:
    """Return the model's tree, with the tensors that a backward pass will fill.

    After a forward pass without gradients, a root of `fully_shard` shows gathered copies until it is resharded.
    """
    tree = Tree(model)
    modules: list[Any] = [tree.modules[node] for node in tree.distributed]
    sharded = [module for module in modules if ("torch", "FSDPModule") in lineage(type(module))]
    for module in sharded:
        module.reshard()
    return Tree(model) if sharded else tree


class Fsdp1(Engine):
    """`fully_shard` needs no engine, since its DTensors describe themselves."""

    shows_shapes = False

    def __init__(self, tree: Tree) -> None:
        groups = {tensor: tree.shard_group(row) for row, tensor in enumerate(tree.tensors)}
        self._process_groups = {tensor: group for tensor, group in groups.items() if group}
        self.lacks = {
            Need.WHOLE_TENSORS: "{what} needs matrices, and FullyShardedDataParallel flattens them. Use fully_shard.",
            **({Need.WHOLE_STATE: SHARDED} if self._process_groups else {}),
        }

    def norm(self, params: Iterable[Tensor], tensors: Sequence[Tensor | None], meter: NormMeter) -> Tensor:
        params = list(params)
        if not self._process_groups or not params:
            return super().norm(params, tensors, meter)
        # A rank that holds no piece of a parameter has no gradient for it, and must still join the sum.
        pieces: dict[Any, list[Tensor]] = {}
        for param, tensor in zip(params, tensors):
            pieces.setdefault(self._process_groups.get(param), []).extend([] if tensor is None else [tensor])
        squares = []
        for group, local in pieces.items():
            squares.append(NormMeter().norm(local).to(params[0].device, torch.float32) ** 2)
            if group is not None:
                torch.distributed.all_reduce(squares[-1], group=group)
        return torch.stack(squares).sum().sqrt()

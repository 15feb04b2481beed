"""The true norm of dense, sparse and sharded tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .._torch import foreach_norm, is_dtensor

_KIND = attrgetter("device", "dtype", "is_sparse")


def whole_norm(
    params: Sequence[Tensor], tensors: Sequence[Tensor | None], shard_groups: Mapping[Tensor, Any]
) -> Tensor:
    """The norm of `tensors`, one for each of `params`, as if nothing were sharded. Every rank must call it.

    `shard_groups` has the process group of each parameter that FSDP1 has sharded.
    """
    if not shard_groups:
        return _norm([tensor for tensor in tensors if tensor is not None])
    # A rank that holds no piece of a parameter has no gradient for it, and must still join the sum.
    shards: dict[Any, list[Tensor]] = {}
    for param, tensor in zip(params, tensors):
        shards.setdefault(shard_groups.get(param), []).extend([] if tensor is None else [tensor])
    squares = []
    for group, local in shards.items():
        squares.append(_norm(local).to(params[0].device, torch.float32) ** 2)
        if group is not None:
            torch.distributed.all_reduce(squares[-1], group=group)
    return torch.stack(squares).sum().sqrt()


def _norm(tensors: list[Any]) -> Tensor:
    if are_uniform(tensors):
        return uniform_norm(tensors)
    # A row of a sparse gradient that was looked up twice counts as the sum.
    tensors = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors]
    alike: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        alike.setdefault((tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else None, []).append(tensor)
    norms: list[Any] = [torch.nn.utils.get_total_norm(part) for part in alike.values()]
    norms = [norm.full_tensor() if is_dtensor(norm) else norm for norm in norms]
    return norms[0] if len(norms) == 1 else torch.nn.utils.get_total_norm(norms)


def are_uniform(tensors: list[Any]) -> bool:
    """Plain and dense, of one dtype, and on one device."""
    plain = set(map(type, tensors)) == {Tensor}
    return plain and len(set(map(_KIND, tensors))) == 1 and not tensors[0].is_sparse


def uniform_norm(tensors: list[Tensor]) -> Tensor:
    """What `get_total_norm` computes, in half the time on many small tensors."""
    total: Tensor = torch.linalg.vector_norm(torch.stack(foreach_norm(tensors)))
    return total

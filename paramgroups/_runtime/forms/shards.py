"""Moves between DTensors and whole tensors, with few collectives. Every process must make the same calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch import is_dtensor, local_shard


def is_offloaded(tensor: Any) -> bool:
    """Return whether it is a DTensor whose shard lies on the host, and whose mesh is of accelerators."""
    return is_dtensor(tensor) and local_shard(tensor).is_cpu and tensor.device_mesh.device_type != "cpu"


def gathered(tensor: Any) -> Tensor:
    """Return the whole of a DTensor. Any other tensor is whole already."""
    if is_offloaded(tensor):  # the mesh may be unable to send from the host
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor().cpu()
    whole: Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return whole


def placed_like(whole: Tensor, other: Any) -> Tensor:
    """Return this process's part of a tensor that all have, if `other` is a DTensor."""
    return _distributed(whole, other, other.placements) if is_dtensor(other) else whole


def sharded_like(piece: Tensor, param: Any) -> Tensor:
    """Return a piece as `fully_shard` would hold it, if it were a parameter of its own."""
    return _distributed(piece, param, _by_rows(param)) if is_dtensor(param) else piece


def all_gathered(tensors: Sequence[Any]) -> list[Tensor]:
    """Return the whole of each. Those that `sharded_like` has made for one parameter take one collective together."""
    found, alike = list(tensors), dict[torch.dtype, list[int]]()
    for place, tensor in enumerate(tensors):
        if is_dtensor(tensor) and tensor.ndim and tensor.placements == _by_rows(tensor):
            alike.setdefault(tensor.dtype, []).append(place)
    for places in alike.values():
        first, sizes = tensors[places[0]], [tensors[place].numel() for place in places]
        mine = local_shard(first).new_zeros(sum(sizes))
        for place, whole in zip(places, mine.split_with_sizes(sizes)):
            _rows_of_shard(whole.view(tensors[place].shape), first).copy_(local_shard(tensors[place]))
        for place, whole in zip(places, summed(mine, first, 0, mine.shape).split_with_sizes(sizes)):
            found[place] = whole.view(tensors[place].shape)
    return list(map(gathered, found))


def summed(mine: Tensor, like: Any, dim: int, shape: Sequence[int]) -> Tensor:
    """Return a whole tensor from parts that are sharded as `like`, except that along `dim` each has zeros for gaps."""
    from torch.distributed.tensor import DTensor, Partial

    placements = [Partial() if _divides(own, dim) else own for own in like.placements]
    stride = torch.empty(tuple(shape), device="meta").stride()
    parts = DTensor.from_local(mine, like.device_mesh, placements, shape=torch.Size(shape), stride=stride)
    return parts.full_tensor().to(mine.device)


def part_beside(whole: Tensor, like: Any, dim: int) -> Tensor:
    """Return this process's part of a tensor, sharded as `like` in all dimensions but `dim`."""
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if _divides(own, dim) else own for own in like.placements]
    return local_shard(_distributed(whole, like, placements))


def own_indices(shape: Sequence[int], dim: int, mesh: Any, placements: Any) -> list[int]:
    """Return which indices along `dim` this process's shard has."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    indices = torch.arange(shape[dim]).view([-1 if own == dim else 1 for own in range(len(shape))])
    along = [own if _divides(own, dim) else Replicate() for own in placements]
    return local_shard(distribute_tensor(indices, mesh, along, src_data_rank=None)).flatten().tolist()


def _divides(placement: Any, dim: int) -> bool:
    return getattr(placement, "dim", None) == dim


def _by_rows(tensor: Any) -> tuple[Any, ...]:
    from torch.distributed.tensor import Replicate, Shard

    return tuple(Replicate() if own.is_replicate() else Shard(0) for own in tensor.placements)


def _rows_of_shard(whole: Tensor, like: Any) -> Tensor:
    """Return a view of the rows that this process has under `_by_rows`."""
    for placement, count, index in zip(like.placements, like.device_mesh.shape, like.device_mesh.get_coordinate()):
        if not placement.is_replicate():
            size = -(-len(whole) // count)
            whole = whole[size * index : size * (index + 1)]
    return whole


def _distributed(whole: Tensor, like: Any, placements: Any) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    part: Tensor = distribute_tensor(whole, like.device_mesh, placements, src_data_rank=None)
    return part.cpu() if is_offloaded(like) else part  # torch has moved it to the mesh's device

"""Takes rows and pieces out of a tensor, and puts them back."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ..._planning.cut import Cut
from ..._torch import is_dtensor, local_shard
from . import shards


@functools.lru_cache(maxsize=256)
def _index(rows: range | tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(rows, dtype=torch.int64, device=device)


def take_rows(cut: Cut, whole: Tensor) -> Tensor:
    """Return the rows that train: a view where they are a slice of a dense tensor, and else a copy.

    Of a DTensor, every process gets all of these rows, and no others travel.
    """
    if cut.rows is None:
        return whole
    if is_dtensor(whole):
        local, (here, places) = local_shard(whole), _own_rows(cut, whole)
        mine = local.new_zeros(*local.shape[: cut.dim], len(cut.rows), *local.shape[cut.dim + 1 :])
        mine.index_copy_(cut.dim, places, local.index_select(cut.dim, here))
        return shards.summed(mine, whole, cut.dim, cut.chosen_shape)
    if isinstance(cut.rows, range) and not whole.is_sparse:
        return whole[(*[slice(None)] * cut.dim, slice(cut.rows.start, cut.rows.stop, cut.rows.step))]
    return whole.index_select(cut.dim, _index(cut.rows, whole.device))


def put_rows(cut: Cut, whole: Tensor, rows: Tensor) -> None:
    """Write back what `take_rows` has copied."""
    if is_dtensor(whole):
        here, places = _own_rows(cut, whole)
        mine = shards.part_beside(rows, whole, cut.dim)
        local_shard(whole).index_copy_(cut.dim, here, mine.index_select(cut.dim, places))
    elif isinstance(cut.rows, tuple):
        whole.index_copy_(cut.dim, _index(cut.rows, whole.device), rows)


def without_other_rows(cut: Cut, grad: Any) -> Tensor:
    """Return the gradient with zeros in the rows that do not train. A dense one is changed in place."""
    assert cut.rows is not None
    if grad.is_sparse:
        grad = grad.coalesce()
        kept = torch.isin(grad.indices()[cut.dim], _index(cut.rows, grad.device))
        return torch.sparse_coo_tensor(grad.indices()[:, kept], grad.values()[kept], grad.shape, check_invariants=False)
    if is_dtensor(grad):
        local, (here, _) = local_shard(grad), _own_rows(cut, grad)
        rows = local.index_select(cut.dim, here)
        local.zero_().index_copy_(cut.dim, here, rows)
    else:
        rows = take_rows(cut, grad).clone()
        take_rows(cut, grad.zero_()).copy_(rows) if isinstance(cut.rows, range) else put_rows(cut, grad.zero_(), rows)
    result: Tensor = grad
    return result


def _own_rows(cut: Cut, tensor: Any) -> tuple[Tensor, Tensor]:
    """Return where this process's shard has rows that train, and their places among all that do."""
    return _found_rows(cut, tensor.device_mesh, tensor.placements, local_shard(tensor).device)


@functools.lru_cache(maxsize=256)
def _found_rows(cut: Cut, mesh: Any, placements: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    place_of = {row: place for place, row in enumerate(cut.rows or ())}
    own = shards.own_indices(cut.shape, cut.dim, mesh, placements)
    here = tuple(index for index, row in enumerate(own) if row in place_of)
    return _index(here, device), _index(tuple(place_of[own[index]] for index in here), device)


def arranged(cut: Cut, rows: Tensor) -> Tensor:
    """Return the rows in a layout of which `pieces_of` gives views. `unarranged` gives a view in the old shape."""
    return rows.movedim(cut.dim, 0).contiguous() if cut.matrices == "kernel" else rows


def unarranged(cut: Cut, tensor: Tensor) -> Tensor:
    return tensor.movedim(0, cut.dim) if cut.matrices == "kernel" else tensor


def pieces_of(cut: Cut, tensor: Tensor) -> list[Tensor]:
    wholes = [tensor.flatten(1)] if cut.matrices == "kernel" else list(tensor) if cut.matrices else [tensor]
    if not cut.sizes:
        return wholes
    if cut.is_interleaved:  # always along the last dimension, or that of each matrix's rows
        return [
            whole.movedim(cut.split_dim, 0)[start::2].movedim(0, cut.split_dim) for whole in wholes for start in (0, 1)
        ]
    if tensor.is_sparse:
        starts = [sum(cut.sizes[:index]) for index in range(len(cut.sizes))]
        return [tensor.coalesce().narrow_copy(cut.split_dim, start, size) for start, size in zip(starts, cut.sizes)]
    return [piece for whole in wholes for piece in whole.split(list(cut.sizes), cut.split_dim)]

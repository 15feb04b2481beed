"""Takes rows and pieces out of a tensor, and puts them back."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ..._planning.cut import Cut
from ..._torch import is_dtensor, local_shard


def gathered(tensor: Any) -> Tensor:
    """Return the whole of a DTensor, for which every process must call this. Any other tensor is whole already."""
    whole: Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return whole


def placed_like(whole: Tensor, other: Any) -> Tensor:
    """Return this process's part of a tensor that all have, if `other` is a DTensor."""
    return _distributed(whole, other.device_mesh, other.placements) if is_dtensor(other) else whole


def sharded_like(piece: Tensor, param: Any) -> Tensor:
    """Return a piece as `fully_shard` would hold it, if it were a parameter of its own."""
    if not is_dtensor(param):
        return piece
    from torch.distributed.tensor import Replicate, Shard

    return _distributed(
        piece, param.device_mesh, [Replicate() if p.is_replicate() else Shard(0) for p in param.placements]
    )


def _distributed(whole: Tensor, mesh: Any, placements: Any) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


@functools.lru_cache(maxsize=256)
def _index(rows: range | tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(rows, device=device)


def take_rows(cut: Cut, whole: Tensor) -> Tensor:
    """Return the rows that train: a view where they are a slice of a dense tensor, and else a copy."""
    if cut.rows is None:
        return whole
    if isinstance(cut.rows, range) and not whole.is_sparse:
        return whole[(*[slice(None)] * cut.dim, slice(cut.rows.start, cut.rows.stop, cut.rows.step))]
    return whole.index_select(cut.dim, _index(cut.rows, whole.device))


def put_rows(cut: Cut, whole: Tensor, rows: Tensor) -> None:
    """Write back what `take_rows` has copied."""
    if isinstance(cut.rows, tuple):
        whole.index_copy_(cut.dim, _index(cut.rows, whole.device), rows)


def without_other_rows(cut: Cut, grad: Any) -> Tensor:
    """Return the gradient with zeros in the rows that do not train. A dense one is changed in place."""
    assert cut.rows is not None
    if grad.is_sparse:
        grad = grad.coalesce()
        kept = torch.isin(grad.indices()[cut.dim], _index(cut.rows, grad.device))
        return torch.sparse_coo_tensor(grad.indices()[:, kept], grad.values()[kept], grad.shape, check_invariants=False)
    if is_dtensor(grad):
        local_shard(grad).masked_fill_(_local_mask(cut, grad), 0)
    else:
        rows = take_rows(cut, grad).clone()
        take_rows(cut, grad.zero_()).copy_(rows) if isinstance(cut.rows, range) else put_rows(cut, grad.zero_(), rows)
    result: Tensor = grad
    return result


def _local_mask(cut: Cut, grad: Any) -> Tensor:
    from torch.distributed.tensor import Replicate

    assert cut.rows is not None
    mask = torch.ones(cut.shape[cut.dim], dtype=torch.bool, device=grad.device)
    mask = mask.index_fill_(0, _index(cut.rows, grad.device), False)
    mask = mask.view([-1 if dim == cut.dim else 1 for dim in range(grad.ndim)])
    placements = [own if getattr(own, "dim", None) == cut.dim else Replicate() for own in grad.placements]
    return local_shard(_distributed(mask, grad.device_mesh, placements))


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

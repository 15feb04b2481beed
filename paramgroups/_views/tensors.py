"""One parameter's targets, from the moment that they are made until their values and their state go back."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from torch.nn import Parameter

from .._config.traits import Traits
from .._planning.pieces import Pieces
from .._torch import State, TensorState, is_dtensor, local_shard
from . import precision
from .precision import Count, Scratch, count_in
from .view import View, join_entries, split_entry

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement

# Where the parameter's entry is, and where the class looks for its targets'. The first is the optimizer's own state.
Places = Sequence[tuple[State, State]]


class ViewTensors:
    """The *targets* that a class gets in place of one tensor, without values. With no view, the tensor is its own."""

    # The first target gets the parameter's very dict. LBFGS holds on to it while its closure runs.
    _keeps_dict = False

    def __init__(self, view: View, param: Tensor, resident: list[Tensor] | None = None) -> None:
        """Prepare one parameter.

        `resident` is for a class that holds on to its tensors: it is filled once, and reused.
        """
        self.view, self.param, self._resident = view, param, resident
        self.stage_state: TensorState = {}  # the stages' keys
        self.tensors: list[Tensor] = []
        self._entries: list[TensorState] = []  # the parameter's, which others may refer to

    def open(self, places: Places) -> None:
        self._entries = [source.get(self.param, {}) for source, _ in places]
        split = [split_entry(entry, self.view.target_count) for entry in self._entries]
        self.stage_state = split[0][0] if split else {}
        self.tensors = self._make_tensors()
        for (source, shown), whole, (_, entries) in zip(places, self._entries, split):
            if self._keeps_dict:
                whole.clear()
                whole.update(entries[0])
                entries[0] = whole
            if source is shown:
                source.pop(self.param, None)
            shown.update({tensor: entry for tensor, entry in zip(self.tensors, entries) if entry})

    def close(self, places: Places) -> None:
        entries = [[shown.pop(tensor, {}) for tensor in self.tensors] for _, shown in places]
        for found in entries:
            self._finish(found)
        for index, (source, _) in enumerate(places):
            joined = join_entries(self.view, self.stage_state if index == 0 else {}, entries[index])
            entry = entries[index][0] if self._keeps_dict else self._entries[index]
            entry.clear()
            entry.update(joined)
            if entry:
                source[self.param] = entry
            else:
                source.pop(self.param, None)

    def _make_tensors(self) -> list[Tensor]:
        param, kind, cut = self.param, self.view.precision, self.view.cut
        if self._resident or not (kind or cut):
            return self._resident or [param]
        one = torch.empty((), dtype=torch.float32 if kind else param.dtype, device=param.device)
        return [Parameter(one.expand(shape)) for shape in (cut.piece_shapes if cut else [param.shape])]

    def _finish(self, entries: list[TensorState]) -> None:
        pass


class ViewTensorsWithValues(ViewTensors):
    """Targets that the class can update."""

    _keeps_dict = True

    def __init__(
        self,
        view: View,
        param: Tensor,
        traits: Traits,
        resident: list[Tensor] | None = None,
        scratch: Scratch | None = None,
    ) -> None:
        super().__init__(view, param, resident)
        self._traits, self._scratch = traits, scratch or Scratch()
        self._has_gradient = self._sees_whole_pieces = False
        self._narrow: dict[tuple[int, Any], Tensor] = {}  # the bfloat16 moments, by the id of their dict and their key
        self._rounding: precision.RandomRounding | None = None
        self._counts: list[Any] = []  # the class's own, before its work
        self.kept_by_class: Collection[Any] = ()  # keys of state that is bfloat16 by the class's own choice
        self.count = 0  # stands in where the class has no count
        self.writes_back = True
        self.is_update = True  # False while a class has yet to call its closure, and sees the last step's gradients

    @torch.no_grad()
    def open(self, places: Places) -> None:
        super().open(places)
        if self._sees_whole_pieces:
            entries = [shown.get(tensor, {}) for _, shown in places for tensor in self.tensors]
            sharded = [(entry, key) for entry in entries for key in entry if is_dtensor(entry[key])]
            for (entry, key), whole in zip(sharded, all_gathered([entry[key] for entry, key in sharded])):
                entry[key] = whole
        if self.view.precision != "stochastic":
            return
        self._counts = self._counts_in(places)
        for _, shown in places:
            for tensor in self.tensors:
                self._narrow.update(
                    precision.widen_moments(shown.get(tensor, {}), self.stage_state, self._scratch, self.kept_by_class)
                )

    @torch.no_grad()
    def set_gradient(self, grad: Tensor | None, factor: Tensor | None = None) -> None:
        """Give the targets their gradients.

        `grad` is that of the rows that train, and is yet to be multiplied by `factor`.
        """
        self._has_gradient = grad is not None
        if grad is None or self.tensors[0] is self.param:
            return
        if self.view.precision:
            grad = self._scratch.as_float(grad)
            grad = grad if factor is None else grad.mul_(factor.to(grad.device))
        grads = [grad]
        if cut := self.view.cut:
            grads = list(map(self._as_target, pieces_of(cut, arranged(cut, gathered(grad)))))
        for tensor, piece in zip(self.tensors, grads):
            tensor.grad = piece

    @torch.no_grad()
    def close(self, places: Places) -> None:
        if self.tensors[0] is not self.param:
            if self.writes_back:
                self._write_back(places)
            if self._has_gradient and all(tensor.grad is None for tensor in self.tensors):
                self.param.grad = None  # as the class meant to
            for tensor in self.tensors:
                tensor.grad = None
        super().close(places)

    def _make_tensors(self) -> list[Tensor]:
        param, kind, cut = self.param, self.view.precision, self.view.cut
        if not (kind or cut):
            return [param]
        self._rows = take_rows(cut, param.detach()) if cut else param.detach()
        # Such a class would gather each sharded piece by itself, and several times.
        self._sees_whole_pieces = bool(
            cut and is_dtensor(self._rows) and self._traits.is_torch and self._traits.needs_shapes
        )
        self._value = precision.widened(self._rows, self.stage_state, self._scratch) if kind else self._rows
        self._views = [self._value]
        if cut:
            self._value = arranged(cut, gathered(self._value))
            self._views = pieces_of(cut, self._value)
        values = list(map(self._as_target, self._views)) if cut else self._views
        if self._resident is not None and list(map(_kind, self._resident)) == list(map(_kind, values)):
            return [tensor.copy_(value) for tensor, value in zip(self._resident, values)]
        tensors: list[Tensor] = [Parameter(value if self._resident is None else value.clone()) for value in values]
        if not is_dtensor(param):
            for tensor in tensors:
                vars(tensor).update(vars(param))  # some classes read marks on their tensors
        if self._resident is not None:
            self._resident[:] = tensors
        return tensors

    def _as_target(self, piece: Tensor) -> Tensor:
        if piece.is_sparse:
            return piece
        return piece.contiguous() if self._sees_whole_pieces else sharded_like(piece.contiguous(), self._rows)

    def _write_back(self, places: Places) -> None:
        kind, cut, value = self.view.precision, self.view.cut, self._value
        for view, tensor in zip(self._views, all_gathered(self.tensors) if cut else self.tensors):
            view.copy_(tensor)  # which costs nothing where the two are one
        if cut:
            value = placed_like(unarranged(cut, value), self._rows)
        # A tensor that has never been updated gets no state from us either.
        has_state = self.view.is_default and any(shown.get(self.tensors[0]) for _, shown in places)
        is_in_use = (
            self._has_gradient or has_state or precision.key_for(self.view, self.param.dtype) in self.stage_state
        )
        if kind == "master" and is_in_use:
            precision.store_master(value, self._rows, self.stage_state)
        elif kind == "stochastic" and is_in_use:
            self._rounding = self._new_rounding(places)
            self._rounding.into(value, self._rows)
        else:
            self._rows.copy_(value)
        if cut and cut.rows is not None:
            put_rows(cut, self.param.detach(), self._rows)
        torch.autograd.graph.increment_version(self.param)

    def _counts_in(self, places: Places) -> list[Any]:
        return [count_in(shown.get(self.tensors[0], {})) for _, shown in places]

    def _new_rounding(self, places: Places) -> precision.RandomRounding:
        """Only updates are counted, so that a resume does not depend on other uses of the tensors."""
        is_update = self._has_gradient and self.is_update
        count: Count = self.count
        if self.view.stores_draws:
            count = self.stage_state[precision.DRAWS] = self.stage_state.get(precision.DRAWS, 0) + is_update
        else:
            pairs = zip(self._counts, self._counts_in(places))
            count = next((now for old, now in pairs if isinstance(now, Tensor) or now not in (None, old)), count)
        return precision.RandomRounding(self.view.name + ("" if is_update else " and after"), count)

    def _finish(self, entries: list[TensorState]) -> None:
        for tensor, found in zip(self.tensors, entries):
            if self.view.precision == "stochastic":
                self._narrow_averages(tensor, found)
            for key, value in found.items() if self._sees_whole_pieces else ():
                if isinstance(value, Tensor) and value.shape == tensor.shape:
                    found[key] = sharded_like(value, self._rows)

    def _narrow_averages(self, tensor: Tensor, found: TensorState) -> None:
        for entry, key in precision.averages_in(found, tensor.shape, self._traits):
            if self.view.stores_draws:
                precision.note_narrow(self.stage_state, key)
            wide, narrow = entry[key], self._narrow.get((id(entry), key))
            if narrow is None:
                narrow = torch.empty_like(wide, dtype=torch.bfloat16)
            entry[key] = self._rounding.into(wide, narrow) if self._rounding else narrow.copy_(wide)


def _kind(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, tensor.device, is_dtensor(tensor)


# Takes rows and pieces out of a tensor, and puts them back.


@functools.lru_cache(maxsize=256)
def _index(rows: range | tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(rows, dtype=torch.int64, device=device)


def take_rows(cut: Pieces, whole: Tensor) -> Tensor:
    """Return the rows that train: a view where they are a slice of a dense tensor, and else a copy.

    Of a DTensor, every process gets all of these rows, and no others travel.
    """
    if cut.rows is None:
        return whole
    if is_dtensor(whole):
        local, (here, places) = local_shard(whole), _own_rows(cut, whole)
        mine = local.new_zeros(*local.shape[: cut.dim], len(cut.rows), *local.shape[cut.dim + 1 :])
        mine.index_copy_(cut.dim, places, local.index_select(cut.dim, here))
        return summed(mine, whole, cut.dim, cut.chosen_shape)
    if isinstance(cut.rows, range) and not whole.is_sparse:
        return whole[(*[slice(None)] * cut.dim, slice(cut.rows.start, cut.rows.stop, cut.rows.step))]
    return whole.index_select(cut.dim, _index(cut.rows, whole.device))


def put_rows(cut: Pieces, whole: Tensor, rows: Tensor) -> None:
    """Write back what `take_rows` has copied."""
    if is_dtensor(whole):
        here, places = _own_rows(cut, whole)
        mine = part_beside(rows, whole, cut.dim)
        local_shard(whole).index_copy_(cut.dim, here, mine.index_select(cut.dim, places))
    elif isinstance(cut.rows, tuple):
        whole.index_copy_(cut.dim, _index(cut.rows, whole.device), rows)


def without_other_rows(cut: Pieces, grad: Tensor) -> Tensor:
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


def _own_rows(cut: Pieces, tensor: DTensor) -> tuple[Tensor, Tensor]:
    """Return where this process's shard has rows that train, and their places among all that do."""
    return _found_rows(cut, tensor.device_mesh, tensor.placements, local_shard(tensor).device)


@functools.lru_cache(maxsize=256)
def _found_rows(
    cut: Pieces, mesh: DeviceMesh, placements: Sequence[Placement], device: torch.device
) -> tuple[Tensor, Tensor]:
    place_of = {row: place for place, row in enumerate(cut.rows or ())}
    in_shard = own_indices(cut.shape, cut.dim, mesh, placements)
    here = tuple(index for index, row in enumerate(in_shard) if row in place_of)
    return _index(here, device), _index(tuple(place_of[in_shard[index]] for index in here), device)


def arranged(cut: Pieces, rows: Tensor) -> Tensor:
    """Return the rows in a layout of which `pieces_of` gives views. `unarranged` gives a view in the old shape."""
    return rows.movedim(cut.dim, 0).contiguous() if cut.matrices == "kernel" else rows


def unarranged(cut: Pieces, tensor: Tensor) -> Tensor:
    return tensor.movedim(0, cut.dim) if cut.matrices == "kernel" else tensor


def pieces_of(cut: Pieces, tensor: Tensor) -> list[Tensor]:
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


# Moves between DTensors and whole tensors, with few collectives. Every process must make the same calls.


def is_offloaded(tensor: Tensor) -> bool:
    """Return whether it is a DTensor whose shard lies on the host, and whose mesh is of accelerators."""
    return is_dtensor(tensor) and local_shard(tensor).is_cpu and tensor.device_mesh.device_type != "cpu"


def gathered(tensor: Tensor) -> Tensor:
    """Return the whole of a DTensor. Any other tensor is whole already."""
    if not is_dtensor(tensor):
        return tensor
    if is_offloaded(tensor):  # the mesh may be unable to send from the host
        return cast("DTensor", tensor.to(tensor.device_mesh.device_type)).full_tensor().cpu()
    return tensor.full_tensor()


def placed_like(whole: Tensor, other: Tensor) -> Tensor:
    """Return this process's part of a tensor that all have, if `other` is a DTensor."""
    return _distributed(whole, other, other.placements) if is_dtensor(other) else whole


def sharded_like(piece: Tensor, param: Tensor) -> Tensor:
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


def summed(mine: Tensor, like: DTensor, dim: int, shape: Sequence[int]) -> Tensor:
    """Return a whole tensor from parts that are sharded as `like`, except that along `dim` each has zeros for gaps."""
    from torch.distributed.tensor import DTensor, Partial

    placements = [Partial() if _divides(placement, dim) else placement for placement in like.placements]
    stride = torch.empty(tuple(shape), device="meta").stride()
    partial = DTensor.from_local(mine, like.device_mesh, placements, shape=torch.Size(shape), stride=stride)
    return partial.full_tensor().to(mine.device)


def part_beside(whole: Tensor, like: DTensor, dim: int) -> Tensor:
    """Return this process's part of a tensor, sharded as `like` in all dimensions but `dim`."""
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if _divides(placement, dim) else placement for placement in like.placements]
    return local_shard(_distributed(whole, like, placements))


def own_indices(shape: Sequence[int], dim: int, mesh: DeviceMesh, placements: Sequence[Placement]) -> list[int]:
    """Return which indices along `dim` this process's shard has."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    indices = torch.arange(shape[dim]).view([-1 if axis == dim else 1 for axis in range(len(shape))])
    along = [placement if _divides(placement, dim) else Replicate() for placement in placements]
    return local_shard(distribute_tensor(indices, mesh, along, src_data_rank=None)).flatten().tolist()


def _divides(placement: Placement, dim: int) -> bool:
    return getattr(placement, "dim", None) == dim


def _by_rows(tensor: DTensor) -> tuple[Any, ...]:
    from torch.distributed.tensor import Replicate, Shard

    return tuple(Replicate() if placement.is_replicate() else Shard(0) for placement in tensor.placements)


def _rows_of_shard(whole: Tensor, like: DTensor) -> Tensor:
    """Return a view of the rows that this process has under `_by_rows`."""
    mesh = like.device_mesh
    for placement, count, index in zip(like.placements, mesh.shape, mesh.get_coordinate() or ()):
        if not placement.is_replicate():
            size = -(-len(whole) // count)
            whole = whole[size * index : size * (index + 1)]
    return whole


def _distributed(whole: Tensor, like: DTensor, placements: Sequence[Placement]) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    shard: Tensor = distribute_tensor(whole, like.device_mesh, placements, src_data_rank=None)
    return shard.cpu() if is_offloaded(like) else shard  # torch has moved it to the mesh's device

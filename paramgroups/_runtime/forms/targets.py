"""One parameter's targets, from the moment that they are made until their values and their state go back."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..._classes.traits import Traits
from ..._torch import is_dtensor
from ..children import State
from . import pieces, precision, shards
from .draws import Count, count_in
from .entries import Entry, join_entries, split_entry
from .form import Form
from .scratch import Scratch

# Where the parameter's entry is, and where the class looks for its targets'. The first is the optimizer's own state.
Places = Sequence[tuple[State, State]]


class Targets:
    """Targets without values, which is enough to save and load. A tensor without a form is its own target."""

    # The first target gets the parameter's very dict. LBFGS holds on to it while its closure runs.
    _keeps_dict = False

    def __init__(self, form: Form, param: Tensor, resident: list[Tensor] | None = None) -> None:
        """Prepare one parameter.

        `resident` is for a class that holds on to its tensors: it is filled once, and reused.
        """
        self.form, self.param, self._resident = form, param, resident
        self.own: Entry = {}  # the stages' keys
        self.tensors: list[Tensor] = []
        self._entries: list[Entry] = []  # the parameter's, which others may refer to

    def open(self, places: Places) -> None:
        self._entries = [source.get(self.param, {}) for source, _ in places]
        split = [split_entry(entry, self.form.target_count) for entry in self._entries]
        self.own = split[0][0] if split else {}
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
            joined = join_entries(self.form, self.own if index == 0 else {}, entries[index])
            entry = entries[index][0] if self._keeps_dict else self._entries[index]
            entry.clear()
            entry.update(joined)
            if entry:
                source[self.param] = entry
            else:
                source.pop(self.param, None)

    def _make_tensors(self) -> list[Tensor]:
        param, kind, cut = self.param, self.form.precision, self.form.cut
        if self._resident or not (kind or cut):
            return self._resident or [param]
        one = torch.empty((), dtype=torch.float32 if kind else param.dtype, device=param.device)
        return [Parameter(one.expand(shape)) for shape in (cut.piece_shapes if cut else [param.shape])]

    def _finish(self, entries: list[Entry]) -> None:
        pass


class TargetsWithValues(Targets):
    """Targets that the class can update."""

    _keeps_dict = True

    def __init__(
        self,
        form: Form,
        param: Tensor,
        traits: Traits,
        resident: list[Tensor] | None = None,
        scratch: Scratch | None = None,
    ) -> None:
        super().__init__(form, param, resident)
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
            for (entry, key), whole in zip(sharded, shards.all_gathered([entry[key] for entry, key in sharded])):
                entry[key] = whole
        if self.form.precision != "stochastic":
            return
        self._counts = self._counts_in(places)
        for _, shown in places:
            for tensor in self.tensors:
                self._narrow.update(
                    precision.widen_moments(shown.get(tensor, {}), self.own, self._scratch, self.kept_by_class)
                )

    @torch.no_grad()
    def set_gradient(self, grad: Tensor | None, factor: Tensor | None = None) -> None:
        """Give the targets their gradients.

        `grad` is that of the rows that train, and is yet to be multiplied by `factor`.
        """
        self._has_gradient = grad is not None
        if grad is None or self.tensors[0] is self.param:
            return
        if self.form.precision:
            grad = self._scratch.as_float(grad)
            grad = grad if factor is None else grad.mul_(factor.to(grad.device))
        grads = [grad]
        if cut := self.form.cut:
            grads = list(map(self._as_target, pieces.pieces_of(cut, pieces.arranged(cut, shards.gathered(grad)))))
        for tensor, own in zip(self.tensors, grads):
            tensor.grad = own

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
        param, kind, cut = self.param, self.form.precision, self.form.cut
        if not (kind or cut):
            return [param]
        self._rows = pieces.take_rows(cut, param.detach()) if cut else param.detach()
        # Such a class would gather each sharded piece by itself, and several times.
        self._sees_whole_pieces = bool(
            cut and is_dtensor(self._rows) and self._traits.is_torch and self._traits.needs_shapes
        )
        self._value = precision.widened(self._rows, self.own, self._scratch) if kind else self._rows
        self._views = [self._value]
        if cut:
            self._value = pieces.arranged(cut, shards.gathered(self._value))
            self._views = pieces.pieces_of(cut, self._value)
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
        return piece.contiguous() if self._sees_whole_pieces else shards.sharded_like(piece.contiguous(), self._rows)

    def _write_back(self, places: Places) -> None:
        kind, cut, value = self.form.precision, self.form.cut, self._value
        for view, tensor in zip(self._views, shards.all_gathered(self.tensors) if cut else self.tensors):
            view.copy_(tensor)  # which costs nothing where the two are one
        if cut:
            value = shards.placed_like(pieces.unarranged(cut, value), self._rows)
        # A tensor that has never been updated gets no state from us either.
        has_state = self.form.is_default and any(shown.get(self.tensors[0]) for _, shown in places)
        is_in_use = self._has_gradient or has_state or precision.key_for(self.form, self.param.dtype) in self.own
        if kind == "master" and is_in_use:
            precision.store_master(value, self._rows, self.own)
        elif kind == "stochastic" and is_in_use:
            self._rounding = self._new_rounding(places)
            self._rounding.into(value, self._rows)
        else:
            self._rows.copy_(value)
        if cut and cut.rows is not None:
            pieces.put_rows(cut, self.param.detach(), self._rows)
        torch.autograd.graph.increment_version(self.param)

    def _counts_in(self, places: Places) -> list[Any]:
        return [count_in(shown.get(self.tensors[0], {})) for _, shown in places]

    def _new_rounding(self, places: Places) -> precision.RandomRounding:
        """Only updates are counted, so that a resume does not depend on other uses of the tensors."""
        is_update = self._has_gradient and self.is_update
        count: Count = self.count
        if self.form.stores_draws:
            count = self.own[precision.DRAWS] = self.own.get(precision.DRAWS, 0) + is_update
        else:
            pairs = zip(self._counts, self._counts_in(places))
            count = next((now for old, now in pairs if isinstance(now, Tensor) or now not in (None, old)), count)
        return precision.RandomRounding(self.form.name + ("" if is_update else " and after"), count)

    def _finish(self, entries: list[Entry]) -> None:
        for tensor, found in zip(self.tensors, entries):
            if self.form.precision == "stochastic":
                self._narrow_averages(tensor, found)
            for key, value in found.items() if self._sees_whole_pieces else ():
                if isinstance(value, Tensor) and value.shape == tensor.shape:
                    found[key] = shards.sharded_like(value, self._rows)

    def _narrow_averages(self, tensor: Tensor, found: Entry) -> None:
        for entry, key in precision.averages_in(found, tensor.shape, self._traits):
            if self.form.stores_draws:
                precision.note_narrow(self.own, key)
            wide, narrow = entry[key], self._narrow.get((id(entry), key))
            if narrow is None:
                narrow = torch.empty_like(wide, dtype=torch.bfloat16)
            entry[key] = self._rounding.into(wide, narrow) if self._rounding else narrow.copy_(wide)


def _kind(tensor: Tensor) -> Any:
    return tensor.shape, tensor.dtype, tensor.device, is_dtensor(tensor)

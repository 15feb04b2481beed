"""One parameter's targets, from the moment that they are made until their values and their state go back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..._classes.traits import Traits
from ..._torch import is_dtensor
from ..children import State
from . import pieces, precision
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
        param, (kind, cut, _) = self.param, self.form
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
        self._has_gradient = False
        self._narrow: dict[tuple[int, Any], Tensor] = {}  # the bfloat16 moments, by the id of their dict and their key
        self._rounding: precision.RandomRounding | None = None
        self.writes_back = True
        self.is_update = True  # False while a class has yet to call its closure, and sees the last step's gradients

    @torch.no_grad()
    def open(self, places: Places) -> None:
        super().open(places)
        if self.form.precision != "stochastic":
            return
        for _, shown in places:
            for tensor in self.tensors:
                self._narrow.update(precision.widen_moments(shown.get(tensor, {}), self.own, self._scratch))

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
            grads = list(map(self._as_target, pieces.pieces_of(cut, pieces.arranged(cut, pieces.gathered(grad)))))
        for tensor, own in zip(self.tensors, grads):
            tensor.grad = own

    @torch.no_grad()
    def close(self, places: Places) -> None:
        if self.tensors[0] is not self.param:
            if self.writes_back:
                self._write_back()
            if self._has_gradient and all(tensor.grad is None for tensor in self.tensors):
                self.param.grad = None  # as the class meant to
            for tensor in self.tensors:
                tensor.grad = None
        super().close(places)

    def _make_tensors(self) -> list[Tensor]:
        param, (kind, cut, _) = self.param, self.form
        if not (kind or cut):
            return [param]
        self._whole = pieces.gathered(param.detach()) if cut and cut.rows is not None else param.detach()
        self._rows = pieces.take_rows(cut, self._whole) if cut else self._whole
        self._value = precision.widened(self._rows, self.own, self._scratch) if kind else self._rows
        self._views = [self._value]
        if cut:
            self._value = pieces.arranged(cut, pieces.gathered(self._value))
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
        return piece if piece.is_sparse else pieces.sharded_like(piece.contiguous(), self._rows)

    def _write_back(self) -> None:
        (kind, cut, _), value = self.form, self._value
        for view, tensor in zip(self._views, self.tensors):
            view.copy_(pieces.gathered(tensor) if cut else tensor)  # which costs nothing where the two are one
        if cut:
            value = pieces.placed_like(pieces.unarranged(cut, value), self._rows)
        # A tensor that has never been updated gets no state from us either.
        is_in_use = self._has_gradient or precision.key_for(self.form, self.param.dtype) in self.own
        if kind == "master" and is_in_use:
            precision.store_master(value, self._rows, self.own)
        elif kind == "stochastic" and is_in_use:
            self._rounding = precision.RandomRounding(self.form.name, self.own, self._has_gradient and self.is_update)
            self._rounding.into(value, self._rows)
        else:
            self._rows.copy_(value)
        if cut and cut.rows is not None:
            pieces.put_rows(cut, self._whole, self._rows)
            if is_dtensor(self.param):
                self.param.copy_(pieces.placed_like(self._whole, self.param))
        torch.autograd.graph.increment_version(self.param)

    def _finish(self, entries: list[Entry]) -> None:
        if self.form.precision != "stochastic":
            return
        for tensor, found in zip(self.tensors, entries):
            for entry, key in precision.averages_in(found, tensor.shape, self._traits):
                precision.note_narrow(self.own, key)
                wide, narrow = entry[key], self._narrow.get((id(entry), key))
                if narrow is None:
                    narrow = torch.empty_like(wide, dtype=torch.bfloat16)
                entry[key] = self._rounding.into(wide, narrow) if self._rounding else narrow.copy_(wide)


def _kind(tensor: Tensor) -> Any:
    return tensor.shape, tensor.dtype, tensor.device, is_dtensor(tensor)

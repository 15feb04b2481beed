"""How many bytes each torch group will take, worked out from shapes and dtypes alone."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from .._classes import trials
from .._config.settings import Group
from .._nested import plain_tensors
from .._planning.layout import Layout, Subgroup
from .._planning.rounding import rounds_by_default
from .._runtime.children import with_wrapped
from .._runtime.construct import maker_for
from .._runtime.forms.form import precision_for
from .._runtime.forms.precision import averages_in
from .._runtime.forms.stepping import RESIDENT, try_stepping

Shape = tuple[int, ...]
_TRIED_WITH_VALUES = 2**14  # elements. Some classes cannot step on the meta device.


class _State(NamedTuple):
    size: int
    narrowable: int  # the part that `stochastic` halves


class Meter:
    """Keeps what it has found out about each class, since a model repeats its shapes."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._states: dict[tuple[Group, Shape, torch.dtype], _State | None] = {}
        self._is_resident: dict[Group, bool] = {}

    def bytes_of(self, subgroup: Subgroup) -> dict[str, int | None] | None:
        """Return those of `weights`, `gradients` and `state`. The last is None where a class's cannot be told."""
        layout, rows = self._layout, subgroup.rows.tolist()
        if layout.dtypes is None:
            return None
        weights = [math.prod(layout.shapes[row]) * layout.dtypes[row].itemsize for row in rows]
        dense = sum(size for size, row in zip(weights, rows) if not layout.sparse[row])
        states: list[Any] = [self._state(subgroup.group, row, layout.dtypes[row]) for row in rows]
        return {
            "weights": sum(weights),
            "gradients": 0 if layout.settings.in_backward else dense,
            "state": None if None in states else sum(states),
        }

    def _state(self, group: Group, row: int, dtype: torch.dtype) -> int | None:
        cut = self._layout.cuts.get(row)
        precision = precision_for(group.precision, rounds_by_default(group), torch.empty(0, dtype=dtype, device="meta"))
        shapes = cut.piece_shapes if cut else [tuple(self._layout.shapes[row])]
        seen, total = torch.float32 if precision else dtype, 0
        for shape in shapes:
            if (group, shape, seen) not in self._states:
                self._states[group, shape, seen] = _class_state(group, shape, seen)
            if (state := self._states[group, shape, seen]) is None:
                return None
            total += state.size - state.narrowable // 2 * (precision == "stochastic")
        per_element = (2 if dtype == torch.bfloat16 else 4) if precision == "master" else 0
        if group.update_every:
            per_element += max(dtype.itemsize, 4)
        if cut or precision:
            if group not in self._is_resident:
                self._is_resident[group] = try_stepping([group]) == RESIDENT
            per_element += seen.itemsize * self._is_resident[group]
        return total + per_element * sum(map(math.prod, shapes))


def _class_state(group: Group, shape: Shape, dtype: torch.dtype) -> _State | None:
    traits, count = group.optimizer.traits, math.prod(shape)
    if traits.joint_state or traits.needs_closure:
        return None
    if traits.is_torch:
        moments = len(traits.moments) + sum(bool(group.options.get(option)) for option in traits.optional_moments)
        if traits.factored and len(shape) > 1:
            size = sum(count // shape[dim] for dim in traits.factored.values() if shape[dim]) * dtype.itemsize
            return _State(size + 4, 0)
        return _State(moments * count * dtype.itemsize + 4 * traits.counts_steps, moments * count * dtype.itemsize)
    return _tried(group, shape, dtype, "cpu" if count <= _TRIED_WITH_VALUES else "meta")


def _tried(group: Group, shape: Shape, dtype: torch.dtype, device: str) -> _State | None:
    if (entry := _first_entry(group, shape, dtype, device)) is None:
        return None
    narrowable = sum(
        holder[key].nbytes for holder, key in averages_in(entry, torch.Size(shape), group.optimizer.traits)
    )
    return _State(sum(tensor.nbytes for tensor in plain_tensors(entry)), narrowable)


def _first_entry(group: Group, shape: Shape, dtype: torch.dtype, device: str) -> dict[Any, Any] | None:
    """Return the state after two steps, for each optimizer in the chain. None if the class cannot take them."""
    with trials.attempt():
        param = torch.nn.Parameter(torch.ones(shape, dtype=dtype, device=device))
        optimizer = trials.trial(maker_for(group), [[param]], ([[torch.rand_like(param)]] for _ in range(2)))
        states = {id(holder.state): holder.state for holder in with_wrapped(optimizer)}
        return dict(enumerate(state.get(param, {}) for state in states.values()))
    return None

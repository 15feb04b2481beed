"""Carries state over to a tensor whose rows have changed: `on_resize`, and the `rows` of `refresh`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .._config import trials
from .._config.settings import Group
from .._helpers import is_wrapper, map_tensors, plain_tensors
from .._runtime.groups import LiveGroup, is_builtin
from .._runtime.inner import InnerOptimizer, maker_for
from .._runtime.runtime import ModelFacts
from .._torch import TensorState, is_dtensor
from .._views.tensors import gathered
from .._views.view import split_entry
from .saved import Saved


class _NotByRows(Exception):
    pass


class Resizer:
    def __init__(
        self,
        model: ModelFacts,
        inner_optimizers: Mapping[str, InnerOptimizer],
        rows: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Prepare for one load or refresh. `rows` has, for some tensors, the old row of each new one, or -1."""
        self.model, self.rows = model, rows or {}
        self._inner_optimizers = inner_optimizers
        self.state_keys = StateKeys(inner_optimizers)
        self._starts_at_zero: dict[str, bool] = {}

    def dim_of(self, name: str) -> int:
        return int(name in self.model.rows_in_columns)

    def resized(
        self, live: LiveGroup, name: str, param: Tensor, entry: object, old_shape: tuple[int, ...]
    ) -> TensorState | None:
        """Return the entry for the tensor's present rows, or None if its state does not go by rows."""
        dim = self.dim_of(name)
        if self._settings(live).optimizer.inner:  # part of the state is the inner optimizer's
            return None
        index = self.rows.get(name, torch.arange(param.shape[dim], device="cpu"))
        if name in self.rows and len(index) and int(index.max()) >= old_shape[dim]:
            raise ValueError(
                f"rows: {name} had {old_shape[dim]} rows, and not {int(index.max()) + 1}. Nothing changed."
            )
        is_new = (index < 0) | (index >= old_shape[dim])
        if is_new.any() and not self._has_zeros_at_first(live):
            return None

        def take(tensor: Tensor, key: object) -> Tensor:
            if tensor.shape != old_shape and tensor.numel() == 1:
                return tensor.clone()
            if tensor.shape != old_shape or tensor.is_sparse or (is_wrapper(tensor) and not is_dtensor(tensor)):
                raise _NotByRows
            rows = gathered(tensor).index_select(dim, index.masked_fill(is_new, 0).to(tensor.device))
            return rows.index_fill_(dim, is_new.nonzero().flatten().to(tensor.device), 0)

        with suppress(_NotByRows):
            if _holds_only_values(entry):
                return map_tensors(entry, take)
        return None

    def _settings(self, live: LiveGroup) -> Group:
        return self._inner_optimizers[live.optimizer].settings

    def _has_zeros_at_first(self, live: LiveGroup) -> bool:
        """Return whether zeros are the class's state for a row that has had no gradient. Rprop's step sizes are not."""
        if live.optimizer not in self._starts_at_zero:
            self._starts_at_zero[live.optimizer] = False
            settings = dataclasses.replace(self._settings(live), weight_decay=0.0)
            with trials.attempt():
                params, _ = trials.trial_data()
                zeros = [[torch.zeros_like(param) for param in group] for group in params]
                if settings.optimizer.traits.sparse == "only":
                    zeros = [[grad.to_sparse(1) for grad in group] for group in zeros]
                optimizer = trials.trial(maker_for(settings), params, [zeros])
                moments = [tensor for tensor in plain_tensors(dict(optimizer.state)) if tensor.numel() > 1]
                self._starts_at_zero[live.optimizer] = all(moment.abs().max() < 1e-6 for moment in moments)
        return self._starts_at_zero[live.optimizer]


def differ_in_rows(old: tuple[int, ...], new: tuple[int, ...], dim: int) -> bool:
    """Return whether two shapes are the same in every dimension but that of the rows."""
    return len(old) == len(new) > dim and all(a == b for index, (a, b) in enumerate(zip(old, new)) if index != dim)


def _holds_only_values(value: object) -> bool:
    """Return False if it has other objects, such as a projector, which may hide tensors."""
    if isinstance(value, (dict, list, tuple)):
        return all(map(_holds_only_values, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor) or is_builtin(value)


# Tells state that another class of the same name has made, such as torch's AdamW for that of bitsandbytes.


class StateKeys:
    """Checkpoints hold only the name of a class. Its options and the keys of its state tell the rest."""

    def __init__(self, inner_optimizers: Mapping[str, InnerOptimizer]) -> None:
        self._inner_optimizers = inner_optimizers
        self._found: dict[str, set[Any]] = {}

    def are_of_another_class(self, live: LiveGroup, saved: Saved) -> bool:
        options = saved.group.values.get("configured", {}).get("values")
        if not saved.entry or not options or options.keys() == live.configured["values"].keys():
            return False
        _, (entry,) = split_entry(saved.entry, 1)
        theirs, ours = entry.keys() - {"step"}, self._keys_of(live.optimizer)
        return bool(theirs and ours) and ours.isdisjoint(theirs)

    def _keys_of(self, label: str) -> set[Any]:
        if label not in self._found:
            inner = self._inner_optimizers[label]
            traits, self._found[label] = inner.traits, set()
            if traits.is_torch:
                self._found[label] = {*traits.moments, *traits.optional_moments.values(), *traits.factored}
            else:
                for shape in [(4, 4), (4,)]:
                    self._found[label] |= keys_after_a_step(inner.settings, shape)[0]
        return self._found[label]


def keys_after_a_step(settings: Group, shape: tuple[int, ...]) -> tuple[set[Any], set[Any]]:
    """Return the keys of a tensor's state, but for `step`, and those of its group, after one step of a new instance."""
    with trials.attempt():
        params, gradients = trials.trial_data([[shape]], steps=1)
        optimizer = trials.trial(maker_for(settings), params, gradients)
        return set(optimizer.state[params[0][0]]) - {"step"}, set(optimizer.param_groups[0])
    return set(), set()

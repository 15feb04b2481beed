"""Tells state that another class of the same name has made, such as torch's AdamW for that of bitsandbytes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._classes import trials
from .._config.settings import Group
from .._runtime.children import Child
from .._runtime.construct import maker_for
from .._runtime.forms.entries import split_entry
from .._runtime.group_info import GroupInfo
from .saved import Saved


class StateKeys:
    """Checkpoints hold only the name of a class. Its options and the keys of its state tell the rest."""

    def __init__(self, children: Mapping[str, Child], defaults: Group) -> None:
        self._children, self._defaults = children, defaults
        self._found: dict[str, set[Any]] = {}

    def are_of_another_class(self, info: GroupInfo, saved: Saved) -> bool:
        options = saved.group.values.get("configured", {}).get("values")
        if not saved.entry or not options or options.keys() == info.configured["values"].keys():
            return False
        _, (entry,) = split_entry(saved.entry, 1)
        theirs, ours = entry.keys() - {"step"}, self._keys_of(info.optimizer)
        return bool(theirs and ours) and ours.isdisjoint(theirs)

    def _keys_of(self, label: str) -> set[Any]:
        if label not in self._found:
            child = self._children[label]
            traits, self._found[label] = child.traits, set()
            if traits.is_torch:
                self._found[label] = {*traits.moments, *traits.optional_moments.values(), *traits.factored}
            else:
                for shape in [(4, 4), (4,)]:
                    self._found[label] |= keys_after_a_step(child.settings_for_trial(self._defaults), shape)[0]
        return self._found[label]


def keys_after_a_step(settings: Group, shape: tuple[int, ...]) -> tuple[set[Any], set[Any]]:
    """Return the keys of a tensor's state, but for `step`, and those of its group, after one step of a new instance."""
    with trials.attempt():
        params, gradients = trials.trial_data([[shape]], steps=1)
        optimizer = trials.trial(maker_for(settings), params, gradients)
        return set(optimizer.state[params[0][0]]) - {"step"}, set(optimizer.param_groups[0])
    return set(), set()

"""Step 3 of the precedence rule: the multipliers, and the torch groups that they split a group into."""

from __future__ import annotations

import functools
from collections.abc import Container
from itertools import count, pairwise
from typing import Any

import numpy as np
import numpy.typing as npt

from .._config import values as parse
from .._config.settings import Entry, Group, Settings
from .._errors import Problems
from .._model.tree import Ints, Mask, Tree
from .depth import Depths
from .layout import Factor, Subgroup


def make_subgroups(
    settings: Settings,
    tree: Tree,
    trained: Mask,
    group_of: Ints,
    ruled: dict[str, Mask],
    depths: dict[str, Depths],
    problems: Problems,
) -> tuple[Subgroup, ...]:
    """`depths` has an entry for each layer-decay rule."""
    groups = list(settings.groups.values())
    reach: list[tuple[Entry, Mask]] = [(group, group_of == index) for index, group in enumerate(groups)]
    reach += [(settings.rules[name], rows) for name, rows in ruled.items()]
    computed = {
        (entry.name, what): _call(entry, what, tree, rows & trained, problems)
        for entry, rows in reach
        for what, multiplier in entry.multipliers.items()
        if callable(multiplier)
    }
    decayed = _decayed(settings, tree, ruled, depths)
    columns = [group_of, *(rows for name, rows in ruled.items() if name not in depths)]
    columns += [(own.of_row + 1) * decayed[name] for name, own in depths.items()]
    columns += [ruled[name] for name in depths if tree.ties]
    columns += [np.unique(values, return_inverse=True)[1] for values in computed.values()]

    @functools.cache  # layer decay gives thousands of subgroups that differ in nothing else
    def common(group: Group, applied: tuple[str, ...], values: tuple[float, ...]) -> tuple[str, tuple[Factor, ...]]:
        value_of = dict(zip(computed, values))
        factors = tuple(
            Factor(what, value_of[entry.name, what] if callable(m) else m, f"{entry.path}.{what}_mult")
            for entry in (group, *map(settings.rules.__getitem__, applied))
            for what, m in entry.multipliers.items()
        )
        return "/".join([group.name, *(name for name in applied if name not in depths)]), factors

    subgroups: dict[str, Subgroup] = {}
    for rows in _alike(columns, np.flatnonzero(trained)):
        row = rows.item(0)
        group, applied = groups[group_of.item(row)], tuple([name for name, own in ruled.items() if own.item(row)])
        name, factors = common(group, applied, tuple([values.item(row) for values in computed.values()]))
        depth_of = {key: own.of_row.item(row) for key, own in depths.items() if decayed[key].item(row)}
        for key, depth in depth_of.items():
            rule, power = settings.rules[key], depths[key].blocks + 1 - depth
            factors += (Factor("lr", (rule.layer_decay or 1) ** power, f"{rule.path}.layer_decay ^ {power}"),)
            name += f"/{key}/layer{depth}" if len(depths) > 1 else f"/layer{depth}"
        name = unique_name(name, subgroups)
        subgroups[name] = Subgroup(name=name, group=group, rules=applied, depths=depth_of, factors=factors, rows=rows)
    return tuple(subgroups.values())


def _decayed(settings: Settings, tree: Tree, ruled: dict[str, Mask], depths: dict[str, Depths]) -> dict[str, Mask]:
    """The rows that get each rule's layer decay. A tied tensor gets one factor, the smallest."""
    decayed = {name: ruled[name].copy() for name in depths}
    for row in tree.ties:
        factors = {
            name: (settings.rules[name].layer_decay or 1) ** (own.blocks + 1 - own.of_row[row])
            for name, own in depths.items()
            if ruled[name][row]
        }
        for name in sorted(factors, key=factors.__getitem__)[1:]:
            decayed[name][row] = False
    return decayed


def unique_name(name: str, taken: Container[str]) -> str:
    return name if name not in taken else next(f"{name}/{n}" for n in count(2) if f"{name}/{n}" not in taken)


def _alike(columns: list[Any], rows: Ints) -> list[Ints]:
    """`rows`, split so that every column is constant in each part; the parts in the columns' order."""
    if not len(rows):
        return []
    # Small integers, because numpy sorts those by radix, in linear time.
    keys = [column[rows].astype(np.min_scalar_type(int(column.max()))) for column in columns]
    order = np.lexsort(keys[::-1])
    changes = np.logical_or.reduce([key[order][1:] != key[order][:-1] for key in keys])
    ordered, cuts = rows[order], [0, *(np.flatnonzero(changes) + 1).tolist(), len(rows)]
    return [ordered[start:end] for start, end in pairwise(cuts)]


def _call(entry: Entry, what: str, tree: Tree, rows: Mask, problems: Problems) -> npt.NDArray[np.float64]:
    function = entry.multipliers[what]
    assert callable(function)
    values = np.ones(len(tree))
    for row in np.flatnonzero(rows).tolist():
        try:
            values[row] = parse.number(function(tree.names[row], tree.tensors[row]))
        except parse.Invalid as error:
            problems.add(f"{entry.path}.{what}_mult", f"for {tree.names[row]}, {error}")
            break
    return values

"""Step 3 of the precedence rule: the multipliers, and the torch groups that they split a group into."""

from __future__ import annotations

import functools
import math
from itertools import compress, pairwise, repeat
from typing import Any

import numpy as np
import numpy.typing as npt

from .._config import values as parse
from .._config.laws import BASE_SHAPES, Law, Multiplier, Term, terms
from .._config.settings import Entry, Settings
from .._errors import Problems
from .._model.tree import Ints, Mask, Tree
from .._roles.depth import Depths
from .layout import Factor, Subgroup, unique_name
from .membership import Membership
from .scaling import factor, has_base_shapes
from .selection import Selection


def make_subgroups(
    settings: Settings,
    tree: Tree,
    trained: Mask,
    membership: Membership,
    depths: dict[str, Depths],
    problems: Problems,
) -> tuple[Subgroup, ...]:
    """Split the trained tensors into torch groups. `depths` has an entry for each layer-decay rule."""
    groups, group_of, ruled = membership.claims.groups, membership.group_of, membership.ruled
    computed = {
        (entry.name, what): _by_tensor(entry, what, membership.selection, rows & trained, problems)
        for entry, rows in membership.named.items()
        for what, multiplier in entry.multipliers.items()
        if any(map(_is_by_tensor, terms(multiplier)))
    }
    counts = {name: own.levels for name, own in depths.items()}
    decayed = _decayed(settings, tree, ruled, depths)
    columns = [group_of, *(rows for name, rows in ruled.items() if name not in depths)]
    columns += [(own.levels + 2 - own.powers) * decayed[name] for name, own in depths.items()]
    columns += [ruled[name] for name in depths if tree.ties]
    columns += [np.unique(values, return_inverse=True)[1] for values in computed.values()]
    parts, firsts = _alike(columns, np.flatnonzero(trained))

    # Layer decay gives thousands of subgroups, which share one of these two halves or the other.
    @functools.cache
    def by_entries(index: int, *rest: Any) -> tuple[str, tuple[str, ...], tuple[Factor, ...]]:
        applied, value_of = tuple(compress(ruled, rest)), dict(zip(computed, rest[len(ruled) :]))
        factors = []
        for entry in (*groups[index].origins, *map(settings.rules.__getitem__, applied)):
            for what, multiplier in entry.multipliers.items():
                value = value_of.get((entry.name, what), 1.0) * _constant(multiplier)
                factors.append(Factor(what, value, path := f"{entry.path}.{what}_mult"))
                if not math.isfinite(value):
                    problems.add(path, "is too large for a number. Lower the power.")
        return "/".join([groups[index].name, *(name for name in applied if name not in depths)]), applied, (*factors,)

    @functools.cache
    def by_depth(*found: int) -> tuple[str, dict[str, int], tuple[Factor, ...]]:
        name, factors = "", []
        depth_of = {key: depth for key, depth in zip(depths, found) if depth >= 0}
        for key, depth in depth_of.items():
            rule, power = settings.rules[key], counts[key] + 1 - depth
            factors.append(Factor("lr", (rule.layer_decay or 1) ** power, f"{rule.path}.layer_decay ^ {power}"))
            name += f"/{key}/layer{depth}" if len(depths) > 1 else f"/layer{depth}"
        return name, depth_of, tuple(factors)

    indices = group_of[firsts].tolist()
    of_entries = map(
        by_entries, indices, *(column[firsts].tolist() for column in (*ruled.values(), *computed.values()))
    )
    found = [np.where(decayed[name], own.levels + 1 - own.powers, -1)[firsts].tolist() for name, own in depths.items()]
    of_depth = map(by_depth, *found) if found else repeat(by_depth())
    subgroups: dict[str, Subgroup] = {}
    for rows, index, (name, applied, factors), (suffix, depth_of, more) in zip(parts, indices, of_entries, of_depth):
        name = unique_name(name + suffix, subgroups)
        subgroups[name] = Subgroup(
            name=name, group=groups[index], rules=applied, depths=depth_of, factors=factors + more, rows=rows
        )
    return tuple(subgroups.values())


def _decayed(settings: Settings, tree: Tree, ruled: dict[str, Mask], depths: dict[str, Depths]) -> dict[str, Mask]:
    """Return the rows that get each rule's layer decay. A tied tensor gets one factor, the smallest."""
    decayed = {name: ruled[name].copy() for name in depths}
    for row in tree.ties:
        factors = {
            name: (settings.rules[name].layer_decay or 1) ** own.powers[row]
            for name, own in depths.items()
            if ruled[name][row]
        }
        for name in sorted(factors, key=factors.__getitem__)[1:]:
            decayed[name][row] = False
    return decayed


def _alike(columns: list[Any], rows: Ints) -> tuple[list[Ints], Ints]:
    """Split `rows` into sets in which every column is constant. Return the sets in order, and each one's first row."""
    if not len(rows):
        return [], rows
    # Small integers, because numpy sorts those by radix, in linear time.
    keys = [column[rows].astype(np.min_scalar_type(int(column.max()))) for column in columns]
    order = np.lexsort(keys[::-1])
    changes = np.logical_or.reduce([key[order][1:] != key[order][:-1] for key in keys])
    ordered, cuts = rows[order], [0, *(np.flatnonzero(changes) + 1).tolist(), len(rows)]
    return [ordered[start:end] for start, end in pairwise(cuts)], ordered[cuts[:-1]]


def _is_by_tensor(term: Term) -> bool:
    return callable(term) or (isinstance(term, Law) and isinstance(term.of, str))


def _constant(multiplier: Multiplier) -> float:
    """Return the product of the terms that are the same for all tensors."""
    same: list[Any] = [term for term in terms(multiplier) if not _is_by_tensor(term)]
    return float(math.prod(factor(t, float(t.of), float(t.base)) if isinstance(t, Law) else t for t in same))


def _by_tensor(
    entry: Entry, what: str, selection: Selection, rows: Mask, problems: Problems
) -> npt.NDArray[np.float64]:
    """Return, for each row, the product of the terms that differ between tensors."""
    tree, path = selection.tree, f"{entry.path}.{what}_mult"
    values, chosen = np.ones(len(tree)), np.flatnonzero(rows).tolist()
    for term in filter(_is_by_tensor, terms(entry.multipliers[what])):
        if isinstance(term, Law):
            fans = selection.fans
            if term.base != BASE_SHAPES or has_base_shapes(fans, tree, rows, path, problems):
                values[rows] *= [factor(term, *fans.numbers(term, row)) for row in chosen]
            continue
        assert callable(term)
        for row in chosen:
            try:
                values[row] *= parse.number(term(tree.names[row], tree.tensors[row]))
            except parse.Invalid as error:
                problems.add(path, f"for {tree.names[row]}, {error}")
                break
    return values

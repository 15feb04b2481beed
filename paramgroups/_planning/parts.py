"""`parts`, which says what steps together, and `group_by`, which splits torch groups by shape."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from .._config.settings import Settings
from .._errors import Problems, some
from .._model.tree import Mask, Tree
from .cut import Cut
from .layout import Subgroup, unique_name
from .selection import Selection


def find_parts(settings: Settings, selection: Selection, trained: Mask, problems: Problems) -> dict[str, Mask]:
    tree = selection.tree
    parts = {name: tree.under_any_name(selection.rows(selector, None)) for name, selector in settings.parts}
    if parts and (left := np.flatnonzero(trained & ~np.logical_or.reduce(list(parts.values()))).tolist()):
        names = some([tree.stored_names[row] for row in left])
        problems.add("parts", f"no part has {names}, which would never train. Add them to one, or freeze them.")
    return parts


def in_part(subgroups: tuple[Subgroup, ...], rows: Mask) -> list[Subgroup]:
    """Return the subgroups that have some of a part's tensors, with only those."""
    kept = [(subgroup, subgroup.rows[rows[subgroup.rows]]) for subgroup in subgroups]
    return [dataclasses.replace(subgroup, rows=own) for subgroup, own in kept if len(own)]


def split_by_shape(subgroups: tuple[Subgroup, ...], tree: Tree, cuts: Mapping[int, Cut]) -> tuple[Subgroup, ...]:
    if not any(subgroup.group.group_by for subgroup in subgroups):
        return subgroups
    taken, result = {subgroup.name for subgroup in subgroups}, []
    for subgroup in subgroups:
        if not subgroup.group.group_by:
            result.append(subgroup)
            continue
        by_shape: dict[tuple[int, ...], list[int]] = {}
        for row in subgroup.rows.tolist():
            by_shape.setdefault(cuts[row].piece_shapes[0] if row in cuts else tuple(tree.shapes[row]), []).append(row)
        for shape, rows in by_shape.items():
            taken.add(name := unique_name(f"{subgroup.name}/{'x'.join(map(str, shape)) or 'scalar'}", taken))
            result.append(dataclasses.replace(subgroup, name=name, rows=np.array(rows)))
    return tuple(result)

"""Divides a plan: into the config's `parts`, by `group_by`, and among a pipeline's stages."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from .._config.settings import Settings
from .._errors import Problems, some
from .._roles.selection import Selection
from .._traverser import Mask, Tree
from .data import Layout, Subgroup, unique_name
from .pieces import Cut

# `parts`, which says what steps together, and `group_by`, which splits torch groups by shape.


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


# Cuts the plan of a whole model down to one pipeline stage, so that roles and depths stay those of the whole.


def part_for_stage(layout: Layout, stage: Tree) -> Layout:
    """Return what a build needs of `layout` for the tensors whose names the stage has. It is not for reports."""
    present = set(stage.stored_names)
    kept = [row for row, name in enumerate(layout.names) if name in present]
    new_row = {row: index for index, row in enumerate(kept)}
    # A tied tensor may be here under its second name alone.
    tied = {first: [new_row[row] for row in rows if row in new_row] for first, rows in layout.ties.items()}
    first_here = new_row | {first: rows[0] for first, rows in tied.items() if rows}
    subgroups = []
    for subgroup in layout.subgroups:
        if rows := sorted(first_here[row] for row in subgroup.rows.tolist() if row in first_here):
            subgroups.append(dataclasses.replace(subgroup, rows=np.array(rows)))
    layers = set(stage.prefixes)
    return dataclasses.replace(
        layout,
        names=[layout.names[row] for row in kept],
        shapes=[layout.shapes[row] for row in kept],
        ties={rows[0]: rows for rows in tied.values() if len(rows) > 1},
        arrived_trainable=layout.arrived_trainable[kept],
        trainable=layout.trainable[kept],
        sparse=layout.sparse[kept],
        subgroups=tuple(subgroups),
        parts={name: rows[kept] for name, rows in layout.parts.items()},
        cuts={first_here[row]: cut for row, cut in layout.cuts.items() if row in first_here},
        rows_in_columns=frozenset(new_row[row] for row in layout.rows_in_columns if row in new_row),
        frozen_stats=tuple((name, entry) for name, entry in layout.frozen_stats if f"{name}." in layers),
    )


def on_no_stage(layout: Layout, present: set[str]) -> list[str]:
    """Return the tensors that should train, and that have none of their names in `present`."""
    return [layout.names[row] for row in layout.subgroup_of if present.isdisjoint(_names_of(layout, row))]


def _names_of(layout: Layout, row: int) -> list[str]:
    return [layout.names[row], *layout.other_names(row)]

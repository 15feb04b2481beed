"""Cuts the plan of a whole model down to one pipeline stage, so that roles and depths stay those of the whole."""

from __future__ import annotations

import dataclasses

import numpy as np

from .._model.tree import Tree
from .layout import Layout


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

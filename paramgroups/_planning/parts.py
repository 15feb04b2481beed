"""Divides a plan: into the config's `parts`, by `group_by`, and among a pipeline's stages."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from .._config.settings import Settings
from .._errors import Problems, some
from .._roles.selection import Selection
from .._traverser import Mask, Tree
from .data import PlanData, PlannedGroup, unique_name
from .pieces import Pieces

# `parts`, which says what steps together, and `group_by`, which splits torch groups by shape.


def find_parts(settings: Settings, selection: Selection, trained: Mask, problems: Problems) -> dict[str, Mask]:
    tree = selection.tree
    parts = {name: tree.under_any_name(selection.indices(selector, None)) for name, selector in settings.parts}
    if parts and (left := np.flatnonzero(trained & ~np.logical_or.reduce(list(parts.values()))).tolist()):
        names = some([tree.stored_names[index] for index in left])
        problems.add("parts", f"no part has {names}, which would never train. Add them to one, or freeze them.")
    return parts


def in_part(planned_groups: tuple[PlannedGroup, ...], indices: Mask) -> list[PlannedGroup]:
    """Return the planned groups that have some of a part's tensors, with only those."""
    kept = [(planned_group, planned_group.indices[indices[planned_group.indices]]) for planned_group in planned_groups]
    return [dataclasses.replace(planned_group, indices=own) for planned_group, own in kept if len(own)]


def split_by_shape(
    planned_groups: tuple[PlannedGroup, ...], tree: Tree, cuts: Mapping[int, Pieces]
) -> tuple[PlannedGroup, ...]:
    if not any(planned_group.group.group_by for planned_group in planned_groups):
        return planned_groups
    taken, result = {planned_group.name for planned_group in planned_groups}, []
    for planned_group in planned_groups:
        if not planned_group.group.group_by:
            result.append(planned_group)
            continue
        by_shape: dict[tuple[int, ...], list[int]] = {}
        for index in planned_group.indices.tolist():
            by_shape.setdefault(cuts[index].piece_shapes[0] if index in cuts else tuple(tree.shapes[index]), []).append(
                index
            )
        for shape, indices in by_shape.items():
            taken.add(name := unique_name(f"{planned_group.name}/{'x'.join(map(str, shape)) or 'scalar'}", taken))
            result.append(dataclasses.replace(planned_group, name=name, indices=np.array(indices)))
    return tuple(result)


# Cuts the plan of a whole model down to one pipeline stage, so that roles and depths stay those of the whole.


def part_for_stage(data: PlanData, stage: Tree) -> PlanData:
    """Return what a build needs of `data` for the tensors whose names the stage has. It is not for reports."""
    present = set(stage.stored_names)
    kept = [index for index, name in enumerate(data.names) if name in present]
    new_index = {index: position for position, index in enumerate(kept)}
    # A tied tensor may be here under its second name alone.
    tied = {
        first: [new_index[index] for index in indices if index in new_index] for first, indices in data.ties.items()
    }
    first_here = new_index | {first: indices[0] for first, indices in tied.items() if indices}
    planned_groups = []
    for planned_group in data.planned_groups:
        if indices := sorted(first_here[index] for index in planned_group.indices.tolist() if index in first_here):
            planned_groups.append(dataclasses.replace(planned_group, indices=np.array(indices)))
    layers = set(stage.prefixes)
    return dataclasses.replace(
        data,
        names=[data.names[index] for index in kept],
        shapes=[data.shapes[index] for index in kept],
        ties={indices[0]: indices for indices in tied.values() if len(indices) > 1},
        arrived_trainable=data.arrived_trainable[kept],
        trainable=data.trainable[kept],
        sparse=data.sparse[kept],
        planned_groups=tuple(planned_groups),
        parts={name: indices[kept] for name, indices in data.parts.items()},
        cuts={first_here[index]: cut for index, cut in data.cuts.items() if index in first_here},
        rows_in_columns=frozenset(new_index[index] for index in data.rows_in_columns if index in new_index),
        frozen_stats=tuple((name, entry) for name, entry in data.frozen_stats if f"{name}." in layers),
    )


def on_no_stage(data: PlanData, present: set[str]) -> list[str]:
    """Return the tensors that should train, and that have none of their names in `present`."""
    return [data.names[index] for index in data.planned_group_of if present.isdisjoint(_names_of(data, index))]


def _names_of(data: PlanData, index: int) -> list[str]:
    return [data.names[index], *data.other_names(index)]

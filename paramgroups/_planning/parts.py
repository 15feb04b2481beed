"""Divides a plan: into the config's `parts`, into further torch groups, and among a pipeline's stages."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np

from .._config.settings import Rule, Settings
from .._errors import Problems, some
from .._roles.depth import Depths
from .._roles.selection import Selection
from .._traverser import Ints, Mask, Tree
from .data import Factor, PlanData, PlannedGroup, unique_name
from .pieces import Pieces

K = TypeVar("K")
# Gives the pieces of a planned group: for each, what to add to the name, and the indices.
Split = Callable[[PlannedGroup], Iterable[tuple[str | None, list[int]]]]


def find_parts(settings: Settings, selection: Selection, trained: Mask, problems: Problems) -> dict[str, Mask]:
    tree = selection.tree
    parts = {name: tree.under_any_name(selection.mask(selector, None)) for name, selector in settings.parts}
    if left := np.flatnonzero(trained & ~np.logical_or.reduce(list(parts.values()))).tolist():
        names = some([tree.stored_names[index] for index in left])
        problems.add("parts", f"no part has {names}, which would never train. Add them to one, or freeze them.")
    return parts


def in_part(planned_groups: Sequence[PlannedGroup], mask: Mask) -> list[PlannedGroup]:
    """Return the planned groups that have some of a part's tensors, with only those."""
    kept = [(planned_group, planned_group.indices[mask[planned_group.indices]]) for planned_group in planned_groups]
    return [dataclasses.replace(planned_group, indices=chosen) for planned_group, chosen in kept if len(chosen)]


def alike(columns: Sequence[Mask | Ints], indices: Ints) -> list[Ints]:
    """Split tensors into sets that agree in every column, and return those in the order of the columns' values."""
    if not len(indices):
        return []
    # Small integers, because numpy sorts those by radix, in linear time.
    keys = [column[indices].astype(np.min_scalar_type(int(column.max()))) for column in columns]
    order = np.lexsort(keys[::-1])
    changes = np.logical_or.reduce([key[order][1:] != key[order][:-1] for key in keys])
    ordered, edges = indices[order], [0, *(np.flatnonzero(changes) + 1).tolist(), len(indices)]
    return [ordered[start:end] for start, end in pairwise(edges)]


def split_by_depth(
    planned_groups: Sequence[PlannedGroup],
    rules: Mapping[str, Rule],
    ruled: Mapping[str, Mask],
    depths: Mapping[str, Depths],
    tree: Tree,
) -> list[PlannedGroup]:
    """Split each planned group by its tensors' layers under each rule of layer decay, and add those rules' factors."""
    layers = _layers(rules, ruled, depths, tree)
    # Those of one name differ only in their multipliers. They stay together, with the layers in their order.
    names, name_of, number_of = dict[str, int](), np.zeros(len(tree), np.int64), np.full(len(tree), -1)
    for number, planned in enumerate(planned_groups):
        name_of[planned.indices], number_of[planned.indices] = names.setdefault(planned.name, len(names)), number
    sets = alike([name_of, *(layer + 1 for layer in layers.values()), number_of], np.flatnonzero(number_of >= 0))

    levels = {name: found.levels for name, found in depths.items()}

    @functools.cache  # there may be thousands of layers, each with several planned groups
    def at_depth(*in_each_rule: int) -> tuple[str, dict[str, int], tuple[Factor, ...]]:
        layer_of = {name: layer for name, layer in zip(depths, in_each_rule) if layer >= 0}
        labels = [f"/{name}/layer{n}" if len(depths) > 1 else f"/layer{n}" for name, n in layer_of.items()]
        factors = [Factor.of_depth(rules[name], levels[name] + 1 - layer) for name, layer in layer_of.items()]
        return "".join(labels), layer_of, tuple(factors)

    firsts, result = [indices.item(0) for indices in sets], []
    at_depths = map(at_depth, *(layer[firsts].tolist() for layer in layers.values()))
    for indices, number, (suffix, layer_of, factors) in zip(sets, number_of[firsts].tolist(), at_depths):
        whole = planned_groups[number]
        result.append(
            PlannedGroup(
                name=whole.name + suffix,
                group=whole.group,
                indices=indices,
                rules=whole.rules,
                depths=layer_of,
                factors=whole.factors + factors,
            )
        )
    return result


def _layers(
    rules: Mapping[str, Rule], ruled: Mapping[str, Mask], depths: Mapping[str, Depths], tree: Tree
) -> dict[str, Ints]:
    """Return, by rule, each tensor's layer: from 0 at the input, or -1 where the rule does not decay it."""
    layers = {name: np.where(ruled[name], found.levels + 1 - found.powers, -1) for name, found in depths.items()}
    for index in tree.ties:  # a tied tensor gets one factor, the smallest
        factors = {
            name: Factor.of_depth(rules[name], found.powers[index]).value
            for name, found in depths.items()
            if ruled[name][index]
        }
        for name in sorted(factors, key=factors.__getitem__)[1:]:
            layers[name][index] = -1
    return layers


def with_unique_names(planned_groups: Iterable[PlannedGroup]) -> list[PlannedGroup]:
    by_name: dict[str, PlannedGroup] = {}
    for planned in planned_groups:
        if planned.name in by_name:
            planned = dataclasses.replace(planned, name=unique_name(planned.name, by_name))
        by_name[planned.name] = planned
    return list(by_name.values())


def split_further(planned_groups: Sequence[PlannedGroup], pieces_of: Split) -> list[PlannedGroup]:
    """Split each planned group as `pieces_of` says. A piece under None keeps the name, and the others get new ones."""
    taken, result = {planned.name for planned in planned_groups}, []
    for planned in planned_groups:
        for suffix, indices in pieces_of(planned):
            taken.add(name := planned.name if suffix is None else unique_name(planned.name + suffix, taken))
            result.append(dataclasses.replace(planned, name=name, indices=np.array(indices)))
    return result


def by_kind(planned: PlannedGroup, kind_of: Callable[[int], K]) -> dict[K, list[int]]:
    """Return the indices of a planned group's tensors, by what `kind_of` gives for each."""
    found: dict[K, list[int]] = {}
    for index in planned.indices.tolist():
        found.setdefault(kind_of(index), []).append(index)
    return found


def split_by_shape(
    planned_groups: Sequence[PlannedGroup], tree: Tree, cuts: Mapping[int, Pieces]
) -> list[PlannedGroup]:
    """Apply `group_by`."""

    def suffix(index: int) -> str:
        shape = cuts[index].piece_shapes[0] if index in cuts else tree.shapes[index]
        return f"/{'x'.join(map(str, shape)) or 'scalar'}"

    return split_further(
        planned_groups, lambda planned: by_kind(planned, suffix if planned.group.group_by else lambda _: None).items()
    )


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

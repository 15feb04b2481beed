"""Applies settings to a model's tree, and reports where the two do not fit."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from itertools import compress, pairwise, repeat
from operator import attrgetter
from typing import Any

import numpy as np
import numpy.typing as npt

from ._config import values as parse
from ._config.laws import BASE_SHAPES, Law, Multiplier, Term, terms
from ._config.read import check_groups
from ._config.settings import Entry, Settings
from ._errors import Problems, some
from ._grouping import Membership
from ._planning.checks import check_interval, check_overlaps, check_pasted, check_roles, notes_on_unused_values
from ._planning.data import Factor, PlanData, PlannedGroup, unique_name
from ._planning.kernels import notes_on_layout, split_by_kernel
from ._planning.limits import check_limits, check_precision, notes_on_rounding
from ._planning.parts import find_parts, split_by_shape
from ._planning.pieces import fans_of_pieces, find_cuts
from ._planning.statistics import notes_on_statistics, select_layers, switches
from ._roles.depth import Depths, explain_depths, explain_roles, find_depths, keys_in_place_of_example, notes_on_example
from ._roles.maps import with_rows_in_columns
from ._roles.scaling import factor, has_base_shapes
from ._roles.selection import Selection
from ._schedules.sizes import read_sizes
from ._schedules.timeline import make_timeline
from ._traverser import Ints, Mask, Tree

_OBSERVED = {"head", "hidden"}  # the roles that an example decides


def make_plan(settings: Settings, tree: Tree, given: Mapping[str, Any], *, freezes: bool = True) -> PlanData:
    """Work out what each tensor gets. `given` has the sizes that the caller knows, such as `total_steps`.

    Without `freezes`, the `frozen` keys are passed over and `requires_grad` alone says what is trained.
    """
    problems = Problems(strict=settings.strict)
    problems.warnings += settings.warnings
    sizes = read_sizes(settings, given, problems)
    shapes = tree.shapes
    norms = select_layers(settings, tree, sizes, problems)
    excused = [origin.name for entry, layers in norms.items() if layers for origin in entry.origins]
    membership = Membership(settings, tree, sizes, problems, excused)
    selection, claims, ruled = membership.selection, membership.claims, membership.ruled
    if len(claims.groups) > len(settings.groups):
        check_groups(claims.groups, problems)

    trainable = _trainable(tree, membership.indices, problems) if freezes else tree.requires_grad
    for index, conflict in claims.conflicts.items():
        if trainable[index] or tree.requires_grad[index]:
            problems.add(*conflict)
    membership.check_groups(trainable)
    check_overlaps(claims, selection, trainable, problems)
    check_roles(membership, trainable, problems)
    roles, used = selection.roles, selection.roles_used

    rules = [rule for rule in settings.rules.values() if rule.layer_decay]
    found = {rule.name: find_depths(rule, ruled[rule.name], trainable, roles, problems) for rule in rules}
    depths = {name: own for name, own in found.items() if own}
    cuts = find_cuts(membership.indices, tree, trainable & tree.is_first, problems)
    if cuts and any(entry.multipliers for entry in membership.indices):
        selection.fans = fans_of_pieces(selection.fans, cuts, tree)
    planned_groups = make_planned_groups(settings, tree, trainable & tree.is_first, membership, depths, problems)
    planned_groups = split_by_shape(planned_groups, tree, cuts)
    parts = find_parts(settings, selection, trainable & tree.is_first, problems)
    if not planned_groups:
        cause = "every parameter is frozen. Unfreeze some" if len(tree) else "it has no parameters. Pass one that has"
        problems.add("model", f"nothing is left to train: {cause}.")
    timelines = {}
    for group in dict.fromkeys(planned_group.group for planned_group in planned_groups):
        if group.lr is None and group.optimizer.needs_lr:
            names = [
                tree.stored_names[index]
                for planned_group in planned_groups
                if planned_group.group is group
                for index in planned_group.indices
            ]
            problems.add("lr", f"is missing, and no group claims {some(names, 4)}. Set it at the top level.")
        timeline = timelines[group] = make_timeline(group, sizes, problems)
        for what in [what for what in group.schedules if what in timeline.tracks and not timeline.plateau_schedulers]:
            check_interval(group.schedules[what], sizes, problems)
    check_pasted(timelines, sizes.total_steps, problems)
    sparse = tree.nothing()
    if tree.sparse_tables:  # a table that is tied to a dense layer gets dense gradients
        sparse = ~tree.under_any_name(~selection.roles.tables(tree.sparse_tables))
    check_limits(planned_groups, tree, sparse, cuts, problems)
    dtypes = list(map(attrgetter("dtype"), tree.tensors))
    check_precision(planned_groups, tree, dtypes, problems)
    problems.raise_any()

    statistics = switches(norms, tree)
    inferences = [*explain_roles(settings, roles, used), *selection.inferences]
    inferences += [one for name, own in depths.items() for one in explain_depths(settings.rules[name], own, roles)]
    keys = keys_in_place_of_example(settings, roles, used, depths, {name: ruled[name] & trainable for name in depths})
    return PlanData(
        settings=dataclasses.replace(settings, groups={group.name: group for group in claims.groups}),
        sizes=sizes,
        model_name=tree.model_name,
        names=tree.stored_names,
        shapes=shapes,
        ties=tree.ties,
        is_first=tree.is_first,
        arrived_trainable=tree.requires_grad,
        trainable=trainable,
        sparse=sparse,
        annotations=membership.annotations,
        claims=claims.claims,
        winner=claims.winner,
        ruled=ruled,
        excluded=selection.taken_back,
        blocks={
            name: [" + ".join(map(tree.path, block.parts)) for block in own.blocks] for name, own in depths.items()
        },
        block_powers={name: [block.power for block in own.blocks] for name, own in depths.items()},
        planned_groups=split_by_kernel(planned_groups, tree, sparse),
        warnings=tuple(problems.warnings),
        inferences=tuple(inferences),
        frozen_stats=tuple(statistics.items()),
        notes=(
            *notes_on_example(roles, trainable, keys),
            *notes_on_statistics(tree, trainable, statistics),
            *notes_on_rounding(planned_groups, dtypes),
            *notes_on_unused_values(settings, list(timelines)),
            *notes_on_layout(planned_groups, tree),
        ),
        fans=selection.fans_if_used,
        cuts=cuts,
        parts=parts,
        dtypes=dtypes,
        rows_in_columns=with_rows_in_columns(tree),
        observation=tree.observation
        if rules or selection.inferences or (used & _OBSERVED) - dict(settings.roles).keys()
        else None,
        keys_in_place_of_example=keys,
        frozen_by_config=tuple(compress(tree.stored_names, membership.frozen.tolist())),
        cut_out=claims.cut_out(trainable),
    )


def _trainable(tree: Tree, membership: dict[Entry, Mask], problems: Problems) -> Mask:
    trainable = tree.requires_grad.copy()
    for frozen in (False, True):  # any true wins
        for entry, indices in membership.items():
            if entry.frozen is frozen:
                trainable[indices] = not frozen
    for index in np.flatnonzero(trainable & ~tree.requires_grad).tolist():
        if not ((tensor := tree.tensors[index]).is_floating_point() or tensor.is_complex()):
            entry = next(entry for entry, indices in membership.items() if entry.frozen is False and indices[index])
            problems.add(
                entry.path_of("frozen"), f"{tree.names[index]} is {tensor.dtype} and cannot train. Exclude it."
            )
    return trainable


# Step 3 of the precedence rule: the multipliers, and the torch groups that they split a group into.


def make_planned_groups(
    settings: Settings,
    tree: Tree,
    trained: Mask,
    membership: Membership,
    depths: dict[str, Depths],
    problems: Problems,
) -> tuple[PlannedGroup, ...]:
    """Split the trained tensors into torch groups. `depths` has an entry for each layer-decay rule."""
    groups, group_of, ruled = membership.claims.groups, membership.group_of, membership.ruled
    computed = {
        (entry.name, what): _by_tensor(entry, what, membership.selection, indices & trained, problems)
        for entry, indices in membership.named.items()
        for what, multiplier in entry.multipliers.items()
        if any(map(_is_by_tensor, terms(multiplier)))
    }
    counts = {name: own.levels for name, own in depths.items()}
    decayed = _decayed(settings, tree, ruled, depths)
    columns = [group_of, *(indices for name, indices in ruled.items() if name not in depths)]
    columns += [(own.levels + 2 - own.powers) * decayed[name] for name, own in depths.items()]
    columns += [ruled[name] for name in depths if tree.ties]
    columns += [np.unique(values, return_inverse=True)[1] for values in computed.values()]
    parts, firsts = _alike(columns, np.flatnonzero(trained))

    # Layer decay gives thousands of planned groups, which share one of these two halves or the other.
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

    positions = group_of[firsts].tolist()
    of_entries = map(
        by_entries, positions, *(column[firsts].tolist() for column in (*ruled.values(), *computed.values()))
    )
    found = [np.where(decayed[name], own.levels + 1 - own.powers, -1)[firsts].tolist() for name, own in depths.items()]
    of_depth = map(by_depth, *found) if found else repeat(by_depth())
    planned_groups: dict[str, PlannedGroup] = {}
    for indices, index, (name, applied, factors), (suffix, depth_of, more) in zip(
        parts, positions, of_entries, of_depth
    ):
        name = unique_name(name + suffix, planned_groups)
        planned_groups[name] = PlannedGroup(
            name=name, group=groups[index], rules=applied, depths=depth_of, factors=factors + more, indices=indices
        )
    return tuple(planned_groups.values())


def _decayed(settings: Settings, tree: Tree, ruled: dict[str, Mask], depths: dict[str, Depths]) -> dict[str, Mask]:
    """Return the indices that get each rule's layer decay. A tied tensor gets one factor, the smallest."""
    decayed = {name: ruled[name].copy() for name in depths}
    for index in tree.ties:
        factors = {
            name: (settings.rules[name].layer_decay or 1) ** own.powers[index]
            for name, own in depths.items()
            if ruled[name][index]
        }
        for name in sorted(factors, key=factors.__getitem__)[1:]:
            decayed[name][index] = False
    return decayed


def _alike(columns: list[Any], indices: Ints) -> tuple[list[Ints], Ints]:
    """Split `indices` into sets in which every column is constant. Return the sets in order, and each one's first index."""
    if not len(indices):
        return [], indices
    # Small integers, because numpy sorts those by radix, in linear time.
    keys = [column[indices].astype(np.min_scalar_type(int(column.max()))) for column in columns]
    order = np.lexsort(keys[::-1])
    changes = np.logical_or.reduce([key[order][1:] != key[order][:-1] for key in keys])
    ordered, cuts = indices[order], [0, *(np.flatnonzero(changes) + 1).tolist(), len(indices)]
    return [ordered[start:end] for start, end in pairwise(cuts)], ordered[cuts[:-1]]


def _is_by_tensor(term: Term) -> bool:
    return callable(term) or (isinstance(term, Law) and isinstance(term.of, str))


def _constant(multiplier: Multiplier) -> float:
    """Return the product of the terms that are the same for all tensors."""
    same: list[Any] = [term for term in terms(multiplier) if not _is_by_tensor(term)]
    return float(math.prod(factor(t, float(t.of), float(t.base)) if isinstance(t, Law) else t for t in same))


def _by_tensor(
    entry: Entry, what: str, selection: Selection, indices: Mask, problems: Problems
) -> npt.NDArray[np.float64]:
    """Return, for each index, the product of the terms that differ between tensors."""
    tree, path = selection.tree, f"{entry.path}.{what}_mult"
    values, chosen = np.ones(len(tree)), np.flatnonzero(indices).tolist()
    for term in filter(_is_by_tensor, terms(entry.multipliers[what])):
        if isinstance(term, Law):
            fans = selection.fans
            if term.base != BASE_SHAPES or has_base_shapes(fans, tree, indices, path, problems):
                values[indices] *= [factor(term, *fans.numbers(term, index)) for index in chosen]
            continue
        assert callable(term)
        for index in chosen:
            try:
                values[index] *= parse.number(term(tree.names[index], tree.tensors[index]))
            except parse.Invalid as error:
                problems.add(path, f"for {tree.names[index]}, {error}")
                break
    return values

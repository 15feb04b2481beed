"""Turns groups into torch groups, and checks the config against the model. The result is a `PlanData`.

A torch group has one `lr`, so a group is split wherever its tensors get other rules or multipliers. If the rule
`no_decay` selects the biases, the group `slow` becomes two `PlannedGroup`s, `slow` and `slow/no_decay`. Each holds the
indices of its tensors, and the factors by which its rules multiply the group's values. `torch_group` turns those into
the dict that an optimizer takes.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import compress, pairwise, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from torch import Tensor

from ._config import values as parse
from ._config.laws import BASE_SHAPES, Law, Multiplier, Term, terms
from ._config.read import check_groups
from ._config.settings import Entry, Group, Settings
from ._errors import Problems, some
from ._freezing import notes_on_statistics, select_layers, switches
from ._grouping import Membership
from ._planning.checks import check_interval, check_overlaps, check_pasted, check_roles, notes_on_unused_values
from ._planning.data import Factor, PlanData, PlannedGroup, unique_name
from ._planning.kernels import notes_on_layout, split_by_kernel
from ._planning.limits import check_limits, check_precision, notes_on_rounding
from ._planning.parts import find_parts, split_by_shape
from ._planning.pieces import fans_of_pieces, find_cuts
from ._roles.depth import Depths, explain_depths, explain_roles, find_depths, keys_in_place_of_example, notes_on_example
from ._roles.maps import with_rows_in_columns
from ._roles.scaling import factor, has_base_shapes
from ._roles.selection import Selection
from ._schedules.sizes import Sizes, read_sizes
from ._schedules.timeline import make_timeline
from ._torch import TorchGroup
from ._traverser import Ints, Mask, Tree

_OBSERVED = {"head", "hidden"}  # the roles that an example decides


def make_plan(settings: Settings, tree: Tree, given: Mapping[str, Any], *, freezes: bool = True) -> PlanData:
    """Work out what each tensor gets. `given` has the sizes that the caller knows, such as `total_steps`.

    Without `freezes`, the `frozen` keys are passed over and `requires_grad` alone says what is trained.
    """
    problems = Problems(strict=settings.strict)
    problems.warnings += settings.warnings
    sizes, shapes = read_sizes(settings, given, problems), tree.shapes

    # Each tensor's group and rules. An entry that only freezes the statistics of norm layers needs no tensors.
    norm_layers = select_layers(settings, tree, sizes, problems)
    excused = [origin.name for entry, layers in norm_layers.items() if layers for origin in entry.origins]
    membership = Membership(settings, tree, sizes, problems, excused)
    selection, claims = membership.selection, membership.claims
    if len(claims.groups) > len(settings.groups):  # tags have amended some
        check_groups(claims.groups, problems)
    trainable = _trainable(tree, membership.indices, problems) if freezes else tree.requires_grad
    trained = trainable & tree.is_first
    _check_membership(membership, tree, trainable, problems)

    # The torch groups.
    depths = _depths_by_rule(settings, membership, trainable, problems)
    pieces = find_cuts(membership.indices, tree, trained, problems)
    if pieces and any(entry.multipliers for entry in membership.indices):
        selection.fans = fans_of_pieces(selection.fans, pieces, tree)
    planned_groups = _split_groups(settings, tree, trained, membership, depths, problems)
    planned_groups = split_by_shape(planned_groups, tree, pieces)  # only those that say `group_by`
    parts = find_parts(settings, selection, trained, problems)

    # Whether those can train.
    _check_rates(planned_groups, tree, problems)
    _check_schedules(planned_groups, sizes, problems)
    sparse, dtypes = _sparse_tensors(tree, selection), list(map(attrgetter("dtype"), tree.tensors))
    check_limits(planned_groups, tree, sparse, pieces, problems)
    check_precision(planned_groups, tree, dtypes, problems)
    problems.raise_any()

    for_kernels = split_by_kernel(planned_groups, tree, sparse)  # only those whose tensors no one kernel can update
    data = PlanData(
        settings=dataclasses.replace(settings, groups={group.name: group for group in claims.groups}),
        sizes=sizes,
        planned_groups=for_kernels,
        parts=parts,
        cuts=pieces,
        warnings=tuple(problems.warnings),
        # The model, without its tensors.
        model_name=tree.model_name,
        names=tree.stored_names,
        shapes=shapes,
        dtypes=dtypes,
        ties=tree.ties,
        is_first=tree.is_first,
        sparse=sparse,
        rows_in_columns=with_rows_in_columns(tree),
        # What is frozen.
        arrived_trainable=tree.requires_grad,
        trainable=trainable,
        frozen_by_config=tuple(compress(tree.stored_names, membership.frozen.tolist())),
        frozen_stats=tuple(switches(norm_layers, tree).items()),
        # How each tensor got there.
        annotations=membership.annotations,
        claims=claims.claims,
        winner=claims.winner,
        cut_out=claims.cut_out(trainable),
        ruled=membership.ruled,
        excluded=selection.taken_back,
        fans=selection.fans_if_used,
        blocks={rule: found.block_names(tree) for rule, found in depths.items()},
        block_powers={rule: [block.power for block in found.blocks] for rule, found in depths.items()},
    )
    return _with_notes(data, settings, planned_groups, selection, depths)


def torch_group(group: Group, params: Iterable[Tensor], multipliers: Mapping[str, float]) -> TorchGroup:
    """Return an entry for `optimizer.param_groups`, such as `{"params": [weight, bias], "lr": 0.01}`.

    `multipliers` has, for `lr`, `weight_decay` and `eps`, the product of a planned group's `factors`.
    """
    made: TorchGroup = {"params": list(params)}
    if group.lr is not None:
        made["lr"] = group.lr * multipliers.get("lr", 1.0)
    if group.weight_decay is not None and group.optimizer.takes("weight_decay"):
        made["weight_decay"] = group.weight_decay * multipliers.get("weight_decay", 1.0)
    made.update(group.group_options)  # keys that a class reads in its groups, and never one of those above
    if multipliers.get("eps", 1.0) != 1:
        made["eps"] = (group.base("eps") or 0.0) * multipliers["eps"]
    return made


def _trainable(tree: Tree, membership: dict[Entry, Mask], problems: Problems) -> Mask:
    """Return what trains: `requires_grad`, as the `frozen` keys change it."""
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


def _split_groups(
    settings: Settings,
    tree: Tree,
    trained: Mask,
    membership: Membership,
    depths: dict[str, Depths],
    problems: Problems,
) -> tuple[PlannedGroup, ...]:
    """Return a planned group for each set of tensors that agree in their group, rules, multipliers and depth.

    Without rules and multipliers, that is one for each group that has something to train, under the group's name.
    """
    groups, ruled = membership.claims.groups, membership.ruled
    # By the name of an entry and what it multiplies: the values of a multiplier that differs from tensor to tensor.
    varying = {
        (entry.name, what): _by_tensor(entry, what, membership.selection, indices & trained, problems)
        for entry, indices in membership.named.items()
        for what, multiplier in entry.multipliers.items()
        if any(map(_is_by_tensor, terms(multiplier)))
    }
    # By the name of a rule with layer decay: each tensor's layer, from 0 at the input, or -1 where it does not apply.
    layers = {
        rule: np.where(is_decayed, depths[rule].levels + 1 - depths[rule].powers, -1)
        for rule, is_decayed in _decayed(settings, tree, ruled, depths).items()
    }
    # A column has a number for each tensor. Tensors that agree in all columns are one set.
    columns = [membership.group_of, *(applies for rule, applies in ruled.items() if rule not in depths)]
    columns += [layer + 1 for layer in layers.values()]
    columns += [ruled[rule] for rule in depths if tree.ties]
    columns += [np.unique(values, return_inverse=True)[1] for values in varying.values()]
    sets, firsts = _alike(columns, np.flatnonzero(trained))

    def for_each_set(columns: Collection[Any]) -> Iterable[tuple[Any, ...]]:
        return zip(*(column[firsts].tolist() for column in columns)) if columns else repeat(())

    # Layer decay gives thousands of planned groups, and each shares both of these results with many others.
    @functools.cache
    def by_multipliers(number: int, applies: tuple[bool, ...], values: tuple[float, ...]) -> _Multiplied:
        rules = tuple(compress(ruled, applies))
        entries = [*groups[number].origins, *(settings.rules[rule] for rule in rules)]
        name = "/".join([groups[number].name, *(rule for rule in rules if rule not in depths)])
        return _Multiplied(name, rules, tuple(_factors(entries, dict(zip(varying, values)), problems)))

    @functools.cache
    def by_depth(in_each_rule: tuple[int, ...]) -> _Decayed:
        layer_of = {rule: layer for rule, layer in zip(depths, in_each_rule) if layer >= 0}
        suffix, factors = "", []
        for name, layer in layer_of.items():
            rule, power = settings.rules[name], levels[name] + 1 - layer
            factors.append(Factor("lr", (rule.layer_decay or 1) ** power, f"{rule.path}.layer_decay ^ {power}"))
            suffix += f"/{name}/layer{layer}" if len(depths) > 1 else f"/layer{layer}"
        return _Decayed(suffix, layer_of, tuple(factors))

    levels, numbers = {rule: found.levels for rule, found in depths.items()}, membership.group_of[firsts].tolist()
    all_multiplied = map(by_multipliers, numbers, for_each_set(ruled.values()), for_each_set(varying.values()))
    all_decayed = map(by_depth, for_each_set(layers.values()))
    planned: dict[str, PlannedGroup] = {}
    for indices, number, multiplied, decayed in zip(sets, numbers, all_multiplied, all_decayed):
        name = unique_name(multiplied.name + decayed.suffix, planned)
        planned[name] = PlannedGroup(
            name=name,
            group=groups[number],
            indices=indices,
            rules=multiplied.rules,
            depths=decayed.layers,
            factors=multiplied.factors + decayed.factors,
        )
    return tuple(planned.values())


class _Multiplied(NamedTuple):
    name: str
    rules: tuple[str, ...]
    factors: tuple[Factor, ...]


class _Decayed(NamedTuple):
    suffix: str  # of the torch group's name
    layers: dict[str, int]
    factors: tuple[Factor, ...]


def _factors(entries: list[Entry], varying: dict[tuple[str, str], float], problems: Problems) -> Iterator[Factor]:
    """Yield a factor for each `lr_mult`, `weight_decay_mult` and `eps_mult` of a group and its rules."""
    for entry in entries:
        for what, multiplier in entry.multipliers.items():
            value, path = varying.get((entry.name, what), 1.0) * _constant(multiplier), f"{entry.path}.{what}_mult"
            if not math.isfinite(value):
                problems.add(path, "is too large for a number. Lower the power.")
            yield Factor(what, value, path)


def _depths_by_rule(
    settings: Settings, membership: Membership, trainable: Mask, problems: Problems
) -> dict[str, Depths]:
    found = {
        name: find_depths(rule, membership.ruled[name], trainable, membership.selection.roles, problems)
        for name, rule in settings.rules.items()
        if rule.layer_decay
    }
    return {name: depths for name, depths in found.items() if depths}


def _decayed(settings: Settings, tree: Tree, ruled: dict[str, Mask], depths: dict[str, Depths]) -> dict[str, Mask]:
    """Return the indices that get each rule's layer decay. A tied tensor gets one factor, the smallest."""
    decayed = {name: ruled[name].copy() for name in depths}
    for index in tree.ties:
        factors = {
            name: (settings.rules[name].layer_decay or 1) ** found.powers[index]
            for name, found in depths.items()
            if ruled[name][index]
        }
        for name in sorted(factors, key=factors.__getitem__)[1:]:
            decayed[name][index] = False
    return decayed


def _alike(columns: list[Any], indices: Ints) -> tuple[list[Ints], Ints]:
    """Split tensors into sets that agree in every column. Return the sets in order, and the first index of each."""
    if not len(indices):
        return [], indices
    # Small integers, because numpy sorts those by radix, in linear time.
    keys = [column[indices].astype(np.min_scalar_type(int(column.max()))) for column in columns]
    order = np.lexsort(keys[::-1])
    changes = np.logical_or.reduce([key[order][1:] != key[order][:-1] for key in keys])
    ordered, edges = indices[order], [0, *(np.flatnonzero(changes) + 1).tolist(), len(indices)]
    return [ordered[start:end] for start, end in pairwise(edges)], ordered[edges[:-1]]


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


def _sparse_tensors(tree: Tree, selection: Selection) -> Mask:
    """Return those with sparse gradients. A table that is tied to a dense layer gets dense ones."""
    return ~tree.under_any_name(~selection.roles.tables(tree.sparse_tables)) if tree.sparse_tables else tree.nothing()


def _check_membership(membership: Membership, tree: Tree, trainable: Mask, problems: Problems) -> None:
    for index, conflict in membership.claims.conflicts.items():
        if trainable[index] or tree.requires_grad[index]:
            problems.add(*conflict)
    membership.check_empty_groups(trainable)
    check_overlaps(membership.claims, membership.selection, trainable, problems)
    check_roles(membership, trainable, problems)


def _check_rates(planned_groups: tuple[PlannedGroup, ...], tree: Tree, problems: Problems) -> None:
    if not planned_groups:
        cause = "every parameter is frozen. Unfreeze some" if len(tree) else "it has no parameters. Pass one that has"
        problems.add("model", f"nothing is left to train: {cause}.")
    lacking = [planned for planned in planned_groups if planned.group.lr is None and planned.group.optimizer.needs_lr]
    if names := [tree.stored_names[index] for planned in lacking for index in planned.indices]:
        problems.add("lr", f"is missing, and no group claims {some(names, 4)}. Set it at the top level.")


def _check_schedules(planned_groups: tuple[PlannedGroup, ...], sizes: Sizes, problems: Problems) -> None:
    groups = dict.fromkeys(planned.group for planned in planned_groups)
    timelines = {group: make_timeline(group, sizes, problems) for group in groups}
    for group, timeline in timelines.items():
        for what, schedule in group.schedules.items():
            if what in timeline.tracks and not timeline.plateau_schedulers:
                check_interval(schedule, sizes, problems)
    check_pasted(timelines, sizes.total_steps, problems)


def _with_notes(
    data: PlanData,
    settings: Settings,
    planned_groups: tuple[PlannedGroup, ...],
    selection: Selection,
    depths: dict[str, Depths],
) -> PlanData:
    """Add what a reader of the plan should know: what was inferred, and how, and what has no effect."""
    tree, roles, used = selection.tree, selection.roles, selection.roles_used
    inferences = [*explain_roles(settings, roles, used), *selection.inferences]
    for rule, found in depths.items():
        inferences += explain_depths(settings.rules[rule], found, roles)
    decayed = {rule: data.ruled[rule] & data.trainable for rule in depths}
    keys = keys_in_place_of_example(settings, roles, used, depths, decayed)
    notes = (
        *notes_on_example(roles, data.trainable, keys),
        *notes_on_statistics(tree, data.trainable, dict(data.frozen_stats)),
        *notes_on_rounding(planned_groups, data.dtypes or []),
        *notes_on_unused_values(settings, data.groups),
        *notes_on_layout(planned_groups, tree),
    )
    has_depths = selection.inferences or any(rule.layer_decay for rule in settings.rules.values())
    needs_example = has_depths or (used & _OBSERVED) - dict(settings.roles).keys()
    return dataclasses.replace(
        data,
        inferences=tuple(inferences),
        notes=notes,
        keys_in_place_of_example=keys,
        observation=tree.observation if needs_example else None,
    )

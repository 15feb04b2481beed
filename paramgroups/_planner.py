"""Turns groups into torch groups, and checks the config against the model. The result is a `PlanData`.

A torch group has one `lr`, so a group is split wherever its tensors get other rules or multipliers. If the rule
`no_decay` selects the biases, the group `slow` becomes two `PlannedGroup`s, `slow` and `slow/no_decay`. Each holds the
indices of its tensors, and the factors by which its rules multiply the group's values. `torch_group` turns those into
the dict that an optimizer takes.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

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
from ._planning.data import Factor, PlanData, PlannedGroup
from ._planning.limits import check_limits, check_precision, notes_on_layout, notes_on_rounding, split_by_kernel
from ._planning.parts import alike, find_parts, split_by_depth, split_by_shape, with_unique_names
from ._planning.pieces import fans_of_pieces, find_pieces
from ._roles.depth import Depths, explain_depths, explain_roles, find_depths, keys_in_place_of_example, notes_on_example
from ._roles.maps import with_rows_in_columns
from ._roles.scaling import factor, has_base_shapes
from ._roles.selection import Selection
from ._schedules.sizes import Sizes, read_sizes
from ._schedules.timeline import make_timeline
from ._torch import TorchGroup
from ._traverser import Ints, Mask, Tree

# The multipliers that differ from tensor to tensor: by the entry's name and what it multiplies, a value for each index.
Varying = dict[tuple[str, str], npt.NDArray[np.float64]]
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
    trainable = _trainable(tree, membership.masks, problems) if freezes else tree.requires_grad
    trained = trainable & tree.is_first
    _check_membership(membership, tree, trainable, problems)

    # The torch groups.
    depths = _depths_by_rule(settings, membership, trainable, problems)
    has_pieces = any(entry.cut_keys for entry in membership.masks)
    pieces = find_pieces(membership.masks, tree, trained, problems) if has_pieces else {}
    if pieces and any(entry.multipliers for entry in membership.masks):
        selection.fans = fans_of_pieces(selection.fans, pieces, tree)
    planned_groups = _split_groups(settings, trained, membership, depths.keys(), problems)
    if depths:
        planned_groups = split_by_depth(planned_groups, settings.rules, membership.ruled, depths, tree)
    planned_groups = with_unique_names(planned_groups)  # where only a multiplier differs: `slow`, `slow/2`
    if any(group.group_by for group in claims.groups):
        planned_groups = split_by_shape(planned_groups, tree, pieces)
    parts = find_parts(settings, selection, trained, problems) if settings.parts else {}

    # Whether those can train.
    _check_rates(planned_groups, tree, problems)
    _check_schedules(planned_groups, sizes, problems)
    sparse, dtypes = _sparse_tensors(tree, selection), list(map(attrgetter("dtype"), tree.tensors))
    check_limits(planned_groups, tree, sparse, pieces, problems)
    check_precision(planned_groups, tree, dtypes, problems)
    problems.raise_any()

    # Only tensors that cannot share a kernel, as dense and sparse ones, are split further.
    final_groups = tuple(split_by_kernel(planned_groups, tree, sparse))
    data = PlanData(
        settings=dataclasses.replace(settings, groups={group.name: group for group in claims.groups}),
        sizes=sizes,
        planned_groups=final_groups,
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
        claim_of=claims.claim_of,
        cut_out=claims.cut_out(trainable),
        ruled=membership.ruled,
        excluded=selection.taken_back,
        fans=selection.fans_if_used,
        blocks={rule: found.block_names(tree) for rule, found in depths.items()},
        block_powers={rule: [block.power for block in found.blocks] for rule, found in depths.items()},
    )
    notes = (
        *notes_on_statistics(tree, trainable, dict(data.frozen_stats)),
        *notes_on_rounding(planned_groups, dtypes),
        *notes_on_unused_values(settings, data.groups),
        *notes_on_layout(planned_groups, tree),
    )
    data = dataclasses.replace(data, notes=notes)
    has_decay = any(rule.layer_decay for rule in settings.rules.values())
    is_inferred = has_decay or settings.roles or selection.roles_used or selection.inferences
    return _with_inferences(data, settings, selection, depths) if is_inferred else data


def torch_group(group: Group, params: Iterable[Tensor], multipliers: Mapping[str, float]) -> TorchGroup:
    """Return a dict for an optimizer's constructor, such as `{"params": [weight, bias], "lr": 0.01}`.

    `group.lr` is the group's own, or else the top level's. `multipliers` has the product of a planned group's `factors`
    for `lr`, for `weight_decay`, and under an `eps_mult` for `eps`. A weight decay that the config does not set is
    None, and is left to the class here; `build_optimizer` multiplies that one.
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


def _trainable(tree: Tree, masks: dict[Entry, Mask], problems: Problems) -> Mask:
    """Return what trains: `requires_grad`, as the `frozen` keys change it."""
    trainable = tree.requires_grad.copy()
    for frozen in (False, True):  # any true wins
        for entry, mask in masks.items():
            if entry.frozen is frozen:
                trainable[mask] = not frozen
    for index in np.flatnonzero(trainable & ~tree.requires_grad).tolist():
        if not ((tensor := tree.tensors[index]).is_floating_point() or tensor.is_complex()):
            entry = next(entry for entry, mask in masks.items() if entry.frozen is False and mask[index])
            problems.add(
                entry.path_of("frozen"), f"{tree.names[index]} is {tensor.dtype} and cannot train. Exclude it."
            )
    return trainable


def _split_groups(
    settings: Settings, trained: Mask, membership: Membership, layer_decays: Collection[str], problems: Problems
) -> list[PlannedGroup]:
    """Return a planned group for each set of tensors that agree in their group, their rules and their multipliers.

    Without rules and multipliers, that is one for each group that has something to train, under the group's name.
    `layer_decays` names the rules whose factors `split_by_depth` adds afterwards.
    """
    ruled, varying = membership.ruled, _varying_multipliers(membership, trained, problems)

    # A column has a number for each tensor. `alike` yields the tensors that agree in all columns, sorted by those.
    columns: list[Mask | Ints] = [membership.group_of]
    columns += [ruled[name] for name in sorted(ruled, key=lambda name: name in layer_decays)]
    columns += [np.unique(values, return_inverse=True)[1] for values in varying.values()]

    planned_groups = []
    for indices in alike(columns, np.flatnonzero(trained)):
        first = indices.item(0)  # it stands for all
        group = membership.claims.groups[membership.group_of[first]]
        rules = tuple(name for name in ruled if ruled[name][first])
        entries = [*group.origins, *(settings.rules[name] for name in rules)]
        planned_groups.append(
            PlannedGroup(
                name="/".join([group.name, *(name for name in rules if name not in layer_decays)]),
                group=group,
                indices=indices,
                rules=rules,
                depths={},
                factors=tuple(_factors(entries, varying, first, problems)),
            )
        )
    return planned_groups


def _varying_multipliers(membership: Membership, trained: Mask, problems: Problems) -> Varying:
    return {
        (entry.name, what): _by_tensor(entry, what, membership.selection, mask & trained, problems)
        for entry, mask in membership.named.items()
        for what, multiplier in entry.multipliers.items()
        if any(map(_is_by_tensor, terms(multiplier)))
    }


def _factors(entries: list[Entry], varying: Varying, index: int, problems: Problems) -> Iterator[Factor]:
    """Yield a factor for each `lr_mult`, `weight_decay_mult` and `eps_mult` of one tensor's group and rules."""
    for entry in entries:
        for what, multiplier in entry.multipliers.items():  # `weight_decay_mult: 0` is {"weight_decay": 0} here
            value, path = _constant(multiplier), f"{entry.path}.{what}_mult"
            if (entry.name, what) in varying:
                value *= varying[entry.name, what].item(index)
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


def _is_by_tensor(term: Term) -> bool:
    return callable(term) or (isinstance(term, Law) and isinstance(term.of, str))


def _constant(multiplier: Multiplier) -> float:
    """Return the product of the terms that are the same for all tensors."""
    same: list[Any] = [term for term in terms(multiplier) if not _is_by_tensor(term)]
    return float(math.prod(factor(t, float(t.of), float(t.base)) if isinstance(t, Law) else t for t in same))


def _by_tensor(
    entry: Entry, what: str, selection: Selection, mask: Mask, problems: Problems
) -> npt.NDArray[np.float64]:
    """Return, for each index, the product of the terms that differ between tensors."""
    tree, path = selection.tree, f"{entry.path}.{what}_mult"
    values, chosen = np.ones(len(tree)), np.flatnonzero(mask).tolist()
    for term in filter(_is_by_tensor, terms(entry.multipliers[what])):
        if isinstance(term, Law):
            fans = selection.fans
            if term.base != BASE_SHAPES or has_base_shapes(fans, tree, mask, path, problems):
                values[mask] *= [factor(term, *fans.numbers(term, index)) for index in chosen]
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


def _check_rates(planned_groups: Sequence[PlannedGroup], tree: Tree, problems: Problems) -> None:
    if not planned_groups:
        cause = "every parameter is frozen. Unfreeze some" if len(tree) else "it has no parameters. Pass one that has"
        problems.add("model", f"nothing is left to train: {cause}.")
    lacking = [planned for planned in planned_groups if planned.group.lr is None and planned.group.optimizer.needs_lr]
    if names := [tree.stored_names[index] for planned in lacking for index in planned.indices]:
        problems.add("lr", f"is missing, and no group claims {some(names, 4)}. Set it at the top level.")


def _check_schedules(planned_groups: Sequence[PlannedGroup], sizes: Sizes, problems: Problems) -> None:
    groups = dict.fromkeys(planned.group for planned in planned_groups)
    timelines = {group: make_timeline(group, sizes, problems) for group in groups}
    for group, timeline in timelines.items():
        for what, schedule in group.schedules.items():
            if what in timeline.tracks and not timeline.plateau_schedulers:
                check_interval(schedule, sizes, problems)
    check_pasted(timelines, sizes.total_steps, problems)


def _with_inferences(data: PlanData, settings: Settings, selection: Selection, depths: dict[str, Depths]) -> PlanData:
    """Add which roles and depths were inferred and how, and the keys that would do without the example."""
    tree, roles, used = selection.tree, selection.roles, selection.roles_used
    inferences = [*explain_roles(settings, roles, used), *selection.inferences]
    for rule, found in depths.items():
        inferences += explain_depths(settings.rules[rule], found, roles)
    decayed = {rule: data.ruled[rule] & data.trainable for rule in depths}
    keys = keys_in_place_of_example(settings, roles, used, depths, decayed)
    has_depths = selection.inferences or any(rule.layer_decay for rule in settings.rules.values())
    needs_example = has_depths or (used & _OBSERVED) - dict(settings.roles).keys()
    return dataclasses.replace(
        data,
        inferences=tuple(inferences),
        notes=(*notes_on_example(roles, data.trainable, keys), *data.notes),
        keys_in_place_of_example=keys,
        observation=tree.observation if needs_example else None,
    )

"""Applies settings to a model's tree, and reports where the two do not fit."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np

from .._config.consistency import check_groups
from .._config.settings import Entry, Settings
from .._errors import Problems, some
from .._model.tree import Mask, Tree
from .._roles.depth import find_depths
from .._roles.explaining import explain_depths, explain_roles, keys_in_place_of_example, notes_on_example
from .._roles.maps import with_rows_in_columns
from .._schedules.epochs import check_interval
from .._schedules.pasted import check_pasted
from .._schedules.sizes import read_sizes
from .._schedules.timeline import make_timeline
from .cuts import fans_of_pieces, find_cuts
from .kernels import notes_on_layout, split_by_kernel
from .layout import Layout
from .limits import check_limits
from .membership import Membership
from .overlaps import check_overlaps
from .parts import find_parts, split_by_shape
from .role_checks import check_roles
from .rounding import check_precision, notes_on_rounding
from .statistics import notes_on_statistics, select_layers, switches
from .subgroups import make_subgroups
from .unused import notes_on_unused_values

_OBSERVED = {"head", "hidden"}  # the roles that an example decides


def make_layout(settings: Settings, tree: Tree, given: Mapping[str, Any], *, freezes: bool = True) -> Layout:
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

    trainable = _trainable(tree, membership.rows, problems) if freezes else tree.requires_grad
    for row, conflict in claims.conflicts.items():
        if trainable[row] or tree.requires_grad[row]:
            problems.add(*conflict)
    membership.check_groups(trainable)
    check_overlaps(claims, selection, trainable, problems)
    check_roles(membership, trainable, problems)
    roles, used = selection.roles, selection.roles_used

    rules = [rule for rule in settings.rules.values() if rule.layer_decay]
    found = {rule.name: find_depths(rule, ruled[rule.name], trainable, roles, problems) for rule in rules}
    depths = {name: own for name, own in found.items() if own}
    cuts = find_cuts(membership.rows, tree, trainable & tree.is_first, problems)
    if cuts and any(entry.multipliers for entry in membership.rows):
        selection.fans = fans_of_pieces(selection.fans, cuts, tree)
    subgroups = make_subgroups(settings, tree, trainable & tree.is_first, membership, depths, problems)
    subgroups = split_by_shape(subgroups, tree, cuts)
    parts = find_parts(settings, selection, trainable & tree.is_first, problems)
    if not subgroups:
        cause = "every parameter is frozen. Unfreeze some" if len(tree) else "it has no parameters. Pass one that has"
        problems.add("model", f"nothing is left to train: {cause}.")
    timelines = {}
    for group in dict.fromkeys(subgroup.group for subgroup in subgroups):
        if group.lr is None and group.optimizer.needs_lr:
            names = [
                tree.stored_names[row] for subgroup in subgroups if subgroup.group is group for row in subgroup.rows
            ]
            problems.add("lr", f"is missing, and no group claims {some(names, 4)}. Set it at the top level.")
        timeline = timelines[group] = make_timeline(group, sizes, problems)
        for what in [what for what in group.schedules if what in timeline.tracks and not timeline.listeners]:
            check_interval(group.schedules[what], sizes, problems)
    check_pasted(timelines, sizes.total_steps, problems)
    sparse = tree.nothing()
    if tree.sparse_tables:  # a table that is tied to a dense layer gets dense gradients
        sparse = ~tree.under_any_name(~selection.roles.tables(tree.sparse_tables))
    check_limits(subgroups, tree, sparse, cuts, problems)
    dtypes = list(map(attrgetter("dtype"), tree.tensors))
    check_precision(subgroups, tree, dtypes, problems)
    problems.raise_any()

    statistics = switches(norms, tree)
    inferences = [*explain_roles(settings, roles, used), *selection.inferences]
    inferences += [one for name, own in depths.items() for one in explain_depths(settings.rules[name], own, roles)]
    keys = keys_in_place_of_example(settings, roles, used, depths, {name: ruled[name] & trainable for name in depths})
    return Layout(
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
        subgroups=split_by_kernel(subgroups, tree, sparse),
        warnings=tuple(problems.warnings),
        inferences=tuple(inferences),
        frozen_stats=tuple(statistics.items()),
        notes=(
            *notes_on_example(roles, trainable, keys),
            *notes_on_statistics(tree, trainable, statistics),
            *notes_on_rounding(subgroups, dtypes),
            *notes_on_unused_values(settings, list(timelines)),
            *notes_on_layout(subgroups, tree),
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
        for entry, rows in membership.items():
            if entry.frozen is frozen:
                trainable[rows] = not frozen
    for row in np.flatnonzero(trainable & ~tree.requires_grad).tolist():
        if not ((tensor := tree.tensors[row]).is_floating_point() or tensor.is_complex()):
            entry = next(entry for entry, rows in membership.items() if entry.frozen is False and rows[row])
            problems.add(entry.path_of("frozen"), f"{tree.names[row]} is {tensor.dtype} and cannot train. Exclude it.")
    return trainable

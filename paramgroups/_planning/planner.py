"""Applies settings to a model's tree, and reports where the two do not fit."""

from __future__ import annotations

import numpy as np

from .._config import values as parse
from .._config.settings import DEFAULT, Entry, Rule, Settings
from .._errors import Problems, nearest, some
from .._model.annotations import Annotations, read_annotations
from .._model.members import Members
from .._model.tree import Ints, Mask, Tree
from .._schedules.timeline import make_timeline
from .claims import Claims, named_by_annotations
from .depth import depths, find_blocks
from .kernels import split_by_kernel
from .layout import Layout
from .limits import check_limits
from .selection import SPELT, Selection
from .subgroups import make_subgroups


def make_layout(settings: Settings, tree: Tree, total_steps: int | None, *, freezes: bool = True) -> Layout:
    """Without `freezes`, the `frozen` keys are passed over and `requires_grad` alone says what is trained."""
    problems = Problems(strict=settings.strict)
    problems.warnings += settings.warnings
    total_steps = _total_steps(settings, total_steps, problems)
    shapes = tree.shapes
    annotations = read_annotations(tree, problems)
    selection = Selection(tree, problems)

    claims = Claims(settings, selection, annotations, problems)
    group_of = claims.group_of
    selection.group_names, selection.group_of = list(settings.groups), group_of
    ruled = {name: _reach(rule, selection, annotations, problems) for name, rule in settings.rules.items()}
    members: dict[Entry, Mask] = {group: group_of == index for index, group in enumerate(settings.groups.values())}
    members.update({settings.rules[name]: rows for name, rows in ruled.items()})

    trainable = _trainable(tree, members, problems) if freezes else tree.requires_grad
    for row, conflict in claims.conflicts.items():
        if trainable[row] or tree.requires_grad[row]:
            problems.add(*conflict)
    _check_groups(settings, members, selection, annotations, trainable, problems)

    blocks = {
        name: found
        for name, rule in settings.rules.items()
        if rule.layer_decay and (found := find_blocks(rule, ruled[name], trainable, selection, problems))
    }
    depth_columns: dict[str, tuple[Ints, int]] = {
        name: (depths(tree, found), len(found)) for name, found in blocks.items()
    }
    subgroups = make_subgroups(settings, tree, trainable & tree.is_first, group_of, ruled, depth_columns, problems)
    if not subgroups:
        cause = "every parameter is frozen. Unfreeze some" if len(tree) else "it has no parameters. Pass one that has"
        problems.add("model", f"nothing is left to train: {cause}.")
    for group in dict.fromkeys(subgroup.group for subgroup in subgroups):
        if group.lr is None and group.optimizer.needs_lr:
            names = [
                tree.stored_names[row] for subgroup in subgroups if subgroup.group is group for row in subgroup.rows
            ]
            problems.add("lr", f"is missing, and no group claims {some(names, 4)}. Set it at the top level.")
        make_timeline(group, total_steps, problems)
    sparse = tree.nothing()
    if tree.sparse_tables:  # a table that is tied to a dense layer gets dense gradients
        sparse = ~tree.under_any_name(~selection.roles.tables(tree.sparse_tables))
    check_limits(subgroups, tree, sparse, problems)
    problems.raise_any()

    root = tree.modules[0]
    return Layout(
        settings=settings,
        total_steps=total_steps,
        model_name="model" if isinstance(root, Members) else type(root).__name__,
        names=tree.stored_names,
        shapes=shapes,
        ties=tree.ties,
        is_first=tree.is_first,
        arrived_trainable=tree.requires_grad,
        trainable=trainable,
        sparse=sparse,
        annotations=annotations,
        claims=claims.claims,
        winner=claims.winner,
        ruled=ruled,
        excluded=selection.taken_back,
        blocks={name: [tree.prefixes[block][:-1] for block in found] for name, found in blocks.items()},
        subgroups=split_by_kernel(subgroups, tree, sparse),
        warnings=tuple(problems.warnings),
    )


def _total_steps(settings: Settings, argument: int | None, problems: Problems) -> int | None:
    given = parse.Block({"total_steps": argument}, "", problems).get("total_steps", parse.count)
    if given and settings.total_steps and given != settings.total_steps:
        problems.warn("total_steps", f"the config's {settings.total_steps} holds, and not the call's {given}.")
    return settings.total_steps or given


def _reach(rule: Rule, selection: Selection, annotations: Annotations, problems: Problems) -> Mask:
    """The rows that a rule applies to: the same for all names of a tensor."""
    tree = selection.tree
    named: list[bool] = []
    for tag in annotations.tags:
        named.append((bool(tag.source) and rule.name in tag.names) or (tag.farther > 0 and named[tag.farther]))
    rows = selection.rows(rule.match, rule) | np.array(named)[annotations.nearest]
    if rule.match is None and not any(named):
        if rule.layer_decay:
            rows = ~tree.nothing()
        elif not rule.optional:
            hint = _annotation_hint(rule.name, annotations)
            problems.add_if_strict(rule.path, f"has no match, and no annotation names it. {hint}Add a match.")
    rows = tree.under_any_name(rows)
    if rule.exclude:
        selection.taken_back[rule.name] = rows & selection.excluded(rule)
        rows = rows & ~selection.taken_back[rule.name]
    spelt = any(test.kind in SPELT for entries in rule.match or () for tests in entries for test in tests)
    if spelt and not rows.any() and not rule.optional and rule.name not in selection.reported:
        problems.warn(rule.path, "selects no parameter, so it does nothing. Loosen its match or exclude.")
    return rows


def _annotation_hint(name: str, annotations: Annotations) -> str:
    near = nearest(name, sorted(named_by_annotations(annotations) - {name}))
    source = next((tag.source for tag in annotations.tags if near in tag.names and tag.source), None)
    return f'{source} names "{near}": did you mean that? ' if near else ""


def _trainable(tree: Tree, members: dict[Entry, Mask], problems: Problems) -> Mask:
    trainable = tree.requires_grad.copy()
    for frozen in (False, True):  # any true wins
        for entry, rows in members.items():
            if entry.frozen is frozen:
                trainable[rows] = not frozen
    for row in np.flatnonzero(trainable & ~tree.requires_grad).tolist():
        if not ((tensor := tree.tensors[row]).is_floating_point() or tensor.is_complex()):
            entry = next(entry for entry, rows in members.items() if entry.frozen is False and rows[row])
            problems.add(f"{entry.path}.frozen", f"{tree.names[row]} is {tensor.dtype} and cannot train. Exclude it.")
    return trainable


def _check_groups(
    settings: Settings,
    members: dict[Entry, Mask],
    selection: Selection,
    annotations: Annotations,
    trainable: Mask,
    problems: Problems,
) -> None:
    meant_frozen = np.logical_or.reduce([selection.tree.nothing(), *(rows for e, rows in members.items() if e.frozen)])
    for group in settings.groups.values():
        rows = members[group]
        if group.optional or group.name in selection.reported:
            continue
        if not rows.any():
            if group.name == DEFAULT:
                remedy = "Other groups claim them all. Remove it"
            elif group.match is not None or group.name in named_by_annotations(annotations):
                remedy = "A later match, a nearer annotation or its exclude may take them all. Correct its selection"
            else:
                remedy = f"{_annotation_hint(group.name, annotations)}Give it a match, name it in an annotation"
            problems.add_if_strict(group.path, f"no parameter is in this group. {remedy}, or set optional to true.")
        elif not trainable[rows].any() and not meant_frozen[rows].all():
            remedy = "Set frozen to false to train them, or to true if that is meant."
            problems.warn(group.path, f"all its parameters are frozen, so its settings do nothing. {remedy}")

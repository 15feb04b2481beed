"""Says what was inferred for the roles that a config uses, and warns where that is in doubt."""

from __future__ import annotations

import glob
import json
import math
import re
from collections.abc import Iterator

import numpy as np

from .._config.selectors import describe, tests_of
from .._config.settings import DEFAULT, Settings
from .._errors import Problems, some
from .._model.guess import OR_EXAMPLE, Guess
from .._model.head_doubts import doubts_about
from .._model.roles import Roles
from .._model.tree import Mask
from .membership import Membership
from .selection import Selection


def explain_roles(settings: Settings, membership: Membership, trainable: Mask, problems: Problems) -> Iterator[Guess]:
    roles, given = membership.selection.roles, dict(settings.roles)
    used = membership.selection.roles_used
    for role, selector in given.items():
        yield Guess(f"role {role}", np.flatnonzero(getattr(roles, role)), describe(selector), f"roles.{role}")
    inferred = used - given.keys()
    if "head" not in given and inferred & {"head", "hidden"}:
        yield from _head(roles, trainable, problems, through_hidden="head" not in used)
        if "head" in used:
            _check_frozen_head_layers(roles, membership, trainable, problems)
    if "hidden" in inferred:
        yield from _hidden(roles, trainable, problems)
    if "expert" in inferred and roles.expert.any():
        evidence = "they are 3-D, and called experts or beside a router"
        yield Guess("role expert", np.flatnonzero(roles.expert), evidence, "roles.expert")
    if "hidden" in used:
        _check_experts(roles, membership, trainable, problems)


def _head(roles: Roles, trainable: Mask, problems: Problems, *, through_hidden: bool) -> Iterator[Guess]:
    tree, by_reason = roles.tree, dict[str, list[int]]()
    unseen = ~tree.observation.reached if tree.observation else ~tree.nothing()
    if tree.observation:
        by_reason["in the example it gives an output, and feeds no layer"] = np.flatnonzero(
            roles.head & ~unseen
        ).tolist()
    for end in [end for end in roles.heads.ends if (roles.head & unseen)[end.layer.rows].any()]:
        reason = f"the example does not reach it, and {end.reason}" if tree.observation else end.reason
        by_reason.setdefault(reason, []).extend(range(len(tree))[end.layer.rows])
    for reason, rows in by_reason.items():
        yield Guess("role head", np.array(rows), reason, "roles.head")
    if not by_reason:
        yield Guess("role head", np.zeros(0, np.int64), "no layer after the blocks gives an output", "roles.head")
    # Only trained matrices can be hidden, so for that role other doubts make no difference.
    matters = (tree.ndims == 2) & trainable if through_hidden else ~tree.nothing()
    if tree.observation:
        matters &= unseen & roles.head
    if doubts := [doubt for doubt in doubts_about(roles.heads, tree) if matters[doubt.layer.rows].any()]:
        found = some([tree.path(end.layer) for end in roles.heads.ends], 4) or "nothing"
        reasons = "; ".join(f"{tree.path(doubt.layer)} {doubt.reason}" for doubt in doubts[:3])
        remedy = "Name the layers that give the outputs here, or write {role: head} to accept the guess."
        problems.warn("roles.head", f"the head is a guess: {found}. But {reasons}. {remedy} {OR_EXAMPLE}")


def _hidden(roles: Roles, trainable: Mask, problems: Problems) -> Iterator[Guess]:
    unsure = roles.hidden & roles.maps.unsure
    for rows, evidence in (
        (roles.hidden & ~unsure, "they are the 2-D weights of linear maps, and no head"),
        (unsure, "they are 2-D, and not named like tables"),
    ):
        if rows.any():
            yield Guess("role hidden", np.flatnonzero(rows), evidence, "roles.hidden")
    if names := [roles.tree.names[row] for row in np.flatnonzero(unsure & trainable)]:
        remedy = "Select the matrices here, or write {role: hidden} to accept the guess."
        problems.warn(
            "roles.hidden",
            f"it is a guess that these are linear maps, not tables: {some(names, 4)}. {remedy} {OR_EXAMPLE}",
        )


def notes_on_example(selection: Selection, trainable: Mask, layers_to_paste: list[str]) -> Iterator[str]:
    tree, roles = selection.tree, selection.roles
    if not (seen := tree.observation):
        return
    if names := [tree.stored_names[row] for row in np.flatnonzero(trainable & tree.is_first & ~seen.reached)]:
        yield f"the example does not reach {some(names, 4)}. Their roles and depths are guessed, as without it."
    keys = list(filter(None, layers_to_paste))
    if selection.roles_used & {"head", "hidden"}:
        heads = dict.fromkeys(re.sub(r"\.(weight|bias)$", "", tree.names[row]) for row in np.flatnonzero(roles.head))
        keys.insert(0, f"roles.head: {json.dumps(list(map(glob.escape, heads)))}")
    if keys:
        yield f"to do without the example, write {'; '.join(keys)}"


def _check_experts(roles: Roles, membership: Membership, trainable: Mask, problems: Problems) -> None:
    tree, trained = roles.tree, trainable & roles.tree.is_first
    takers = [
        entry
        for entry in membership.rows
        if entry.name not in membership.ruled
        and any(t.kind == "role" and t.value == "hidden" for t in tests_of(entry.match))
    ]
    left = roles.expert & trained & membership.selection.rows_of_group[DEFAULT]
    if takers and left.any():
        sizes = np.array([math.prod(shape) for shape in tree.shapes], float)
        names = some([tree.names[row] for row in np.flatnonzero(left)], 2)
        problems.warn(
            takers[0].path,
            f"the role hidden has no 3-D experts, so {100 * sizes[left].sum() / sizes[trained].sum():.1f}% of the "
            f"trainable elements stay in default: {names}. Give them a group with match: {{role: expert}}.",
        )


def _check_frozen_head_layers(roles: Roles, membership: Membership, trainable: Mask, problems: Problems) -> None:
    """Warn if the first layers of a new head stay frozen, since the role has only its last."""
    tree = roles.tree
    if not any(entry.frozen for entry in membership.rows):
        return
    before = [
        layer
        for end in roles.heads.ends
        if (trainable & roles.head)[end.layer.rows].any()
        for layer in roles.heads.before(end)
    ]
    frozen = [tree.path(x) for x in before if tree.requires_grad[x.rows].any() and not trainable[x.rows].any()]
    if frozen:
        problems.warn(
            "roles.head",
            f"the head's last layer trains, but the config freezes the layers before it, which may be untrained: "
            f"{some(frozen, 4)}. To train them, write [{{role: head}}, {', '.join(frozen[:4])}] here. "
            "To keep them frozen, write {role: head}.",
        )

"""Warns where a role has less than a recipe's user would expect."""

from __future__ import annotations

import math

import numpy as np

from .._config.selectors import tests_of
from .._config.settings import DEFAULT
from .._errors import Problems, some
from .._model.tree import Mask
from .._roles.maps import layer_weights
from .._roles.spelling import as_yaml, globs_for
from .membership import Membership


def check_roles(membership: Membership, trainable: Mask, problems: Problems) -> None:
    used, roles = membership.selection.roles_used, membership.selection.roles
    if "hidden" in used:
        _check_experts(membership, trainable, problems)
    if "head" in used and not roles.given("head").any() and any(entry.frozen for entry in membership.rows):
        _check_frozen_head_layers(membership, trainable, problems)


def _check_experts(membership: Membership, trainable: Mask, problems: Problems) -> None:
    roles = membership.selection.roles
    tree, trained = roles.tree, trainable & roles.tree.is_first
    takers = [
        entry
        for entry in membership.rows
        if entry.name not in membership.ruled
        and any(test.kind == "role" and test.value == "hidden" for test in tests_of(entry.match))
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


def _check_frozen_head_layers(membership: Membership, trainable: Mask, problems: Problems) -> None:
    """Warn if the config freezes Linears beside the head and after the blocks, since the role has only the last."""
    roles = membership.selection.roles
    tree, frozen = roles.tree, roles.tree.nothing()
    in_blocks = roles.below([node for stack in roles.stacks if not stack.is_simple for node in stack.blocks])
    for node in set(tree.owners[roles.head & trainable].tolist()):
        while tree.parent(node) and not in_blocks[tree.rows(tree.parent(node))].any():
            node = tree.parent(node)
        if not roles.head[tree.rows(node)].all() and layer_weights(tree)[: tree.starts[node]].any():
            frozen[tree.rows(node)] = True
        for beside in tree.children(tree.parent(node)) if in_blocks.any() else ():
            frozen[tree.own_rows(beside)] |= not in_blocks[tree.starts[beside] :].any()
    frozen &= layer_weights(tree) & (tree.ndims == 2) & tree.requires_grad & ~trainable
    if layers := globs_for(tree, roles.below(tree.owners[frozen].tolist())):
        problems.warn(
            "roles.head",
            f"the head's last layer trains, but the config freezes the layers before it, which may be untrained: "
            f"{some(layers, 4)}. To train them, write {as_yaml([{'role': 'head'}, *layers])} here. "
            "To keep them frozen, write {role: head}.",
        )

"""Layer decay: how deep each tensor lies."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from torch import nn

from .._config.settings import Rule
from .._errors import Problems, some
from .._model.guess import OR_EXAMPLE, Guess
from .._model.placement import placements
from .._model.roles import Roles
from .._model.tree import Component, Ints, Mask, Tree
from .._model.words import LATE
from .depth_doubts import (
    are_halves,
    may_be_an_input,
    may_be_the_final_norm,
    may_be_the_middle,
    may_have_one_for_each_stage,
    may_lie_between_stages,
)


class Depths(NamedTuple):
    of_row: Ints  # 0 before the first block, i + 1 in block i or just before it, N + 1 after the last
    blocks: int
    guesses: list[Guess]
    powers: dict[str, int]  # of the rate, by the name of each block
    to_paste: str = ""  # what gives the same blocks without an example


def find_depths(rule: Rule, blocks: list[int], selected: Mask, roles: Roles, problems: Problems) -> Depths:
    """Guess each tensor's depth from the model's structure. `blocks` are in the order in which they run."""
    tree, last = roles.tree, len(blocks) + 1
    declared = sorted(range(len(blocks)), key=blocks.__getitem__)
    spans = np.array([(rows.start, rows.stop) for rows in (tree.rows(blocks[index]) for index in declared)])
    passed = np.searchsorted(spans.ravel(), np.arange(len(tree)), side="right")
    inside = passed % 2 == 1
    depths = np.array([*declared, 0])[passed // 2] + 1
    placed: dict[tuple[str, str], list[int]] = {}
    for part, is_before, evidence, is_doubtful in placements(roles, blocks, inside):
        if not is_before and _has_one_for_each(roles, part, blocks):
            for depth, child in enumerate(tree.children(part.node or 0), 1):
                depths[tree.rows(child)] = depth
            placed.setdefault(("with", "a list with one layer for each"), []).extend(range(len(tree))[part.rows])
            continue
        if is_before is None:
            depth = _as_declared(tree, part, blocks, declared, int(passed[part.rows.start]) // 2)
        else:
            depth = 0 if is_before else last
        depths[part.rows] = depth
        if is_before is None and depth == 0:
            is_doubtful = may_be_the_final_norm(roles, part, inside)
        elif depth == last and not roles.given("head")[part.rows].any() and evidence != "by name":
            is_doubtful = may_be_an_input(roles, part, blocks)
        if is_doubtful and selected[part.rows].any():
            problems.warn(
                f"{rule.path}.layer_decay",
                f"it is a guess that {tree.path(part)} comes {'after' if depth else 'before'} the blocks. If it comes "
                f"before them, add it to roles.embedding. If it follows them, add it to {rule.path}.exclude. "
                f"{OR_EXAMPLE}",
            )
        elif depth in (0, last) and selected[part.rows].any():
            is_in_a_gap = rule.layers is None and may_lie_between_stages(roles, part, blocks)
            is_in_a_gap |= may_have_one_for_each_stage(roles, part)
            if is_in_a_gap or (is_before is None and may_be_the_middle(roles, part, blocks)):
                text = f"{tree.path(part)} may lie between the blocks, and not {'after' if depth else 'before'} them."
                remedy = f"List it with the blocks in {rule.path}.layers, in the order in which they run."
                problems.warn(f"{rule.path}.layer_decay", f"{text} {remedy} {OR_EXAMPLE}")
        where = "before" if depth == 0 else "after" if depth == last else "between"
        placed.setdefault((where, evidence), []).extend(range(len(tree))[part.rows])
    for tied in tree.ties.values():
        depths[tied] = depths[tied].min()
    guesses = []
    if rule.layers is None:
        names = some([tree.prefixes[block][:-1] for block in blocks], 4)
        guesses.append(
            Guess(f"the blocks of {rule.name}", np.flatnonzero(inside), "they repeat", f"{rule.path}.layers")
        )
        layers = (selected | inside) & roles.maps.weights  # frozen blocks are blocks all the same
        if 2 * (layers & inside).sum() < layers.sum():
            text = f"the blocks are a guess, as most layers lie outside them: {names}. Set {rule.path}.layers."
            problems.warn(f"{rule.path}.layer_decay", f"{text} {OR_EXAMPLE}")
        elif are_halves(roles, blocks):
            text = f"the blocks are a guess, as they may be the halves of blocks: {names}. To count each of them, name"
            problems.warn(f"{rule.path}.layer_decay", f"{text} them in {rule.path}.layers. {OR_EXAMPLE}")
    for (where, evidence), found in sorted(placed.items(), key=lambda item: item[1]):
        rows = np.array(found)
        if len(rows := rows[selected[rows]]):
            guesses.append(Guess(f"{where} the blocks of {rule.name}", rows, evidence, f"{rule.path}.exclude"))
    powers = {tree.prefixes[block][:-1]: len(blocks) - index for index, block in enumerate(blocks)}
    return Depths(depths, len(blocks), guesses, powers)


def _has_one_for_each(roles: Roles, part: Component, blocks: list[int]) -> bool:
    """Return whether a part is a list beside that of the blocks, as long as that, and no list of heads or branches."""
    tree = roles.tree
    if part.node is None or not isinstance(tree.modules[part.node], nn.ModuleList) or roles.head[part.rows].any():
        return False
    is_as_long = len(list(tree.children(part.node))) == len(blocks) > 2 and part.name not in LATE
    return is_as_long and {tree.parent(tree.parent(block)) for block in (blocks[0], blocks[-1])} == {
        tree.parent(part.node)
    }


def _as_declared(tree: Tree, part: Component, blocks: list[int], declared: list[int], earlier: int) -> int:
    """Return the depth of a part that is declared after `earlier` blocks.

    Between two, it joins the nearer in the tree.
    """
    if earlier == 0:
        return 0
    if earlier == len(blocks):
        return len(blocks) + 1
    previous, following = declared[earlier - 1], declared[earlier]
    parent = tree.path(part).removesuffix(part.name)
    is_nearer = tree.prefixes[blocks[previous]].startswith(parent) and not tree.prefixes[blocks[following]].startswith(
        parent
    )
    return previous + 2 if is_nearer else following + 1

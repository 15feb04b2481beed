"""The layer-decay rules to paste, for a model that has several stacks of blocks."""

from __future__ import annotations

import json
import re
from typing import Any

from .._config.settings import Rule
from .._model.placement import placements
from .._model.roles import Roles
from .._model.stacks import Stack
from .._model.tree import Component, Mask, Tree
from .._model.words import HEAD, INPUT, MIDDLE, Vocabulary

# Stacks of one module that run in turn are often declared in another order, as a UNet's are.
_EARLY = Vocabulary("down[a-z]* enc encoders? input in refiner")
_EARLY_ALONE = Vocabulary("refiner")
_LATE = Vocabulary("up[a-z]* dec decoders? output out")
IF_IN_TURN = "It is a guess that these run in turn, and in this order"


def rules_to_paste(rule: Rule, stacks: list[Stack], roles: Roles, selected: Mask) -> str:
    """Write one rule for each module that holds stacks. The first keeps the rule's name, and so takes its place."""
    tree = roles.tree
    by_holder: dict[int, list[Stack]] = {}
    for stack in stacks:
        by_holder.setdefault(stack.holder, []).append(stack)
    towers = {holder: _tower(tree, holder, by_holder.keys() - {holder}, selected) for holder in by_holder}
    inputs = _inputs_outside(roles, by_holder, towers, selected)
    rules: dict[str, dict[str, Any]] = {}
    for holder, own in by_holder.items():
        tower = towers[holder]
        path = tree.prefixes[tower][:-1]
        rules[re.sub(r"\W", "_", f"{rule.name}_{path or 'rest'}") if rules else rule.name] = {
            "match": [path or "*", *inputs[holder]],
            "exclude": [tree.prefixes[inner][:-1] for inner in towers.values() if tower < inner < tree.after[tower]],
            "layers": _layers(tree, holder, _main_stacks(own)),
        }
    is_sure = all(stack.is_named for own in by_holder.values() for stack in _main_stacks(own))
    return _as_yaml(rule, rules) + ("" if is_sure else f"\n  # {IF_IN_TURN}.")


def _main_stacks(stacks: list[Stack]) -> list[Stack]:
    """Leave out a list of single layers beside real blocks, such as a U-Net's embedding of the time."""
    return [stack for stack in stacks if stack.is_named or not stack.is_simple] or stacks


def rule_without_stack(rule: Rule, roles: Roles, selected: Mask) -> str | None:
    """Write a rule for a model in which nothing repeats. Its blocks are the children of the largest module."""
    tree, node = roles.tree, 0
    while True:
        parts = [
            part for part in tree.components(node) if part.node and (selected & roles.maps.weights)[part.rows].any()
        ]
        large = [part.node for part in parts if 2 * selected[part.rows].sum() > selected[tree.rows(node)].sum()]
        if not large or large[0] not in tree.after:
            break
        node = large[0]
    layers = [tree.path(part) for part in parts if part.name not in INPUT and part.name not in HEAD]
    tower = tree.prefixes[_tower(tree, node, set(), selected)][:-1]
    return (
        _as_yaml(rule, {rule.name: {"match": [tower or "*"], "layers": layers}}) + f"\n  # {IF_IN_TURN}."
        if len(layers) > 2 and 2 * selected[tree.rows(node)].sum() > selected.sum()
        else None
    )


def _as_yaml(rule: Rule, rules: dict[str, dict[str, Any]]) -> str:
    lines = ["rules:"]
    if rule.exclude or rule.multipliers or rule.frozen is not None or rule.frozen_stats is not None:
        lines.append(f"  # Keep the other keys of {rule.name}, such as exclude, in each of these.")
    for name, entries in rules.items():
        lines += [f"  {name}:", f"    layer_decay: {rule.layer_decay}"]
        lines += [f"    {key}: {json.dumps(v if len(v) > 1 else v[0])}" for key, v in entries.items() if v]
    return "\n".join(lines)


def _tower(tree: Tree, holder: int, others: set[int], selected: Mask) -> int:
    """Return the largest module around `holder` that is selected and has none of the others; else `holder` itself."""
    node = 0
    while node != holder and (any(node <= o < tree.after[node] for o in others) or not selected[tree.rows(node)].all()):
        node = next(child for child in tree.children(node) if child <= holder < tree.after.get(child, child + 1))
    return node


def _inputs_outside(
    roles: Roles, by_holder: dict[int, list[Stack]], towers: dict[int, int], selected: Mask
) -> dict[int, list[str]]:
    """Give each embedding outside the towers to the nearest tower that has its width."""
    tree, inside, covered = roles.tree, roles.tree.nothing(), roles.tree.nothing()
    blocks = [block for stacks in by_holder.values() for stack in stacks for block in stack.blocks]
    for mask, nodes in ((inside, blocks), (covered, towers.values())):
        for node in nodes:
            mask[tree.rows(node)] = True
    covered = tree.under_any_name(covered)

    def widths(part: Component) -> set[int]:
        return {size for shape in tree.shapes[part.rows] for size in shape if size > 8}

    inputs: dict[int, list[str]] = {holder: [] for holder in by_holder}
    for part, is_before, *_ in placements(roles, blocks, inside):
        if is_before and (selected & ~covered)[part.rows].all():
            start = tree.path(part).removesuffix(part.name)
            rank = {
                holder: (
                    not tree.prefixes[holder].startswith(start),
                    widths(part).isdisjoint(widths(tree.component(stacks[0].blocks[0]))),
                    len(tree.prefixes[holder].split(".")),
                    tree.starts[holder] < part.rows.start,
                )
                for holder, stacks in by_holder.items()
            }
            inputs[min(rank, key=rank.__getitem__)].append(tree.path(part))
    return inputs


def _layers(tree: Tree, holder: int, stacks: list[Stack]) -> list[str]:
    start = len(tree.prefixes[holder])
    globs = [stack.glob for stack in stacks]
    taken = {glob[start:].partition(".")[0] for glob in globs}
    globs += [
        tree.path(part)
        for part in tree.components(holder)
        if part.name in MIDDLE and part.name not in taken and part.node
    ]

    def turn(glob: str) -> int:
        name = glob[start:].partition(".")[0]
        return 0 if name in _EARLY else 2 if name in _LATE else 1

    return (
        sorted(globs, key=turn)
        if 2 in map(turn, globs) or any(glob[start:] in _EARLY_ALONE for glob in globs)
        else globs
    )

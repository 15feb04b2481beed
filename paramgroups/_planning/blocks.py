"""Which modules are the blocks: those that `layers` names, or the one stack among some tensors."""

from __future__ import annotations

import fnmatch
import math
import re
from itertools import groupby

import numpy as np
from torch import nn

from .._config.settings import Rule
from .._errors import Problems
from .._model.globs import nearest_glob
from .._model.guess import OR_EXAMPLE
from .._model.roles import Roles
from .._model.stacks import Stack
from .._model.tree import Mask, Tree
from .._model.words import AUXILIARY, BRANCHES, HEAD, MIDDLE, Vocabulary
from .towers import rule_without_stack, rules_to_paste

# A stack that may be something else (heads, a small MLP) yields to one this many times its size.
_DOMINANCE = 4
# Before the largest stack, one of these is its stem, as wav2vec 2.0's convolutions are.
_STEM = re.compile(r"conv_layers|subsampl|stem|embed")
_POSITIONS = Vocabulary("pos position")
_TOWER = re.compile(r"encoder|tower")
# With a smaller share of the tensors, a stack is a detail of a model whose real depth was not found.
_LEAST_SHARE = 0.2


def blocks_of_rule(rule: Rule, selected: Mask, trainable: Mask, roles: Roles, problems: Problems) -> list[int]:
    """Return the nodes of a rule's blocks, as they run.

    There are none after a reported problem, or under `optional`.
    """
    tree, rows = roles.tree, selected & trainable & roles.tree.is_first
    if rule.layers is not None:
        return counted(tree, _given(rule, tree, problems), selected)
    if not rows.any():
        return []
    if not (stacks := stacks_among(roles, rows)):  # all that trains may lie outside frozen blocks
        stacks = stacks_among(roles, rows := selected & tree.is_first)
    if len(stacks) == 1 and _is_major(roles, stacks[0], rows):
        return counted(tree, stacks[0].blocks, selected)
    if len(stacks) > 1:
        inside = sum(rows[tree.rows(block)].sum() for stack in stacks for block in stack.blocks)
        text = (
            f"there are {len(stacks)} stacks of blocks: {listed(stacks)}. Set {rule.path}.layers to one, or to a list "
            f"to count through several in turn. {OR_EXAMPLE} Or paste this:\n"
        )
        are_details = 2 * inside < rows.sum() and not any(s.is_named and len(s.blocks) > 3 for s in stacks)
        text += (are_details and rule_without_stack(rule, roles, selected)) or rules_to_paste(
            rule, stacks, roles, selected
        )
    else:
        found = (
            f"only a minor stack of blocks was found, {listed(stacks)}"
            if stacks
            else "no stack of repeated blocks was found"
        )
        text = f"{found}. Set {rule.path}.layers to a glob or a list of globs that match the blocks, such as blocks.*"
        text += f". {OR_EXAMPLE.removesuffix('.')}"
        if guess := rule_without_stack(rule, roles, selected):
            text += f". Or, if these run in turn, paste this:\n{guess}"
    problems.add(f"{rule.path}.layer_decay", text)
    return []


def stacks_among(roles: Roles, rows: Mask) -> list[Stack]:
    """Return the stacks that hold some of the rows, without a stem or a small list beside a large stack."""
    tree = roles.tree
    stacks = [stack for stack in roles.stacks if _holding(tree, stack.blocks, rows)]
    stacks = [stack for stack in stacks if not _is_beside_the_trunk(stack)] or stacks
    stacks = [stack for stack in stacks if not any(_belongs_to(tree, stack, other) for other in stacks)]
    if len(stacks) < 2:
        return stacks
    sizes = [_elements(tree, stack) for stack in stacks]
    sure = [stack.is_named and not stack.is_simple and stack.glob not in _POSITIONS for stack in stacks]
    largest = sizes.index(max(sizes))
    for index, stack in enumerate(stacks[:largest]):
        apart = " ".join(set(stack.glob.split(".")) - set(stacks[largest].glob.split(".")))
        sure[index] &= not _STEM.search(apart) or bool(_TOWER.search(apart))
    return [stack for stack, size, kept in zip(stacks, sizes, sure) if kept or size * _DOMINANCE > max(sizes)]


def _is_beside_the_trunk(stack: Stack) -> bool:
    return any(part in HEAD or part in BRANCHES or part in AUXILIARY for part in stack.glob.split("."))


def _belongs_to(tree: Tree, stack: Stack, other: Stack) -> bool:
    """Return whether a stack lies in a U-Net's middle block, or has one more piece for each of the other's blocks."""
    start = tree.prefixes[other.holder]
    if stack.holder != other.holder:
        return stack.glob.startswith(start) and stack.glob[len(start) :].partition(".")[0] in MIDDLE
    is_beside = isinstance(tree.modules[tree.parent(stack.blocks[0])], nn.ModuleList) and other.blocks < stack.blocks
    return is_beside and not stack.is_named and not other.is_simple and len(stack.blocks) == len(other.blocks) > 2


def counted(tree: Tree, blocks: list[int], selected: Mask) -> list[int]:
    """Return the blocks that count. A shared one counts once, and a list in which nothing is selected does not."""
    blocks = _holding(tree, blocks, tree.is_first)
    touched = {_parent(tree, block) for block in _holding(tree, blocks, selected)}
    return [block for block in blocks if _parent(tree, block) in touched or not touched]


def listed(stacks: list[Stack]) -> str:
    return ", ".join(f'"{stack.glob}" ({len(stack.blocks)} blocks)' for stack in stacks[:12])


def _is_major(roles: Roles, stack: Stack, rows: Mask) -> bool:
    tree = roles.tree
    if beside := [other for other in roles.stacks if other is not stack and _is_beside_the_trunk(other)]:
        rows = rows & ~roles.below([block for other in beside for block in other.blocks])
    inside = rows[tree.starts[min(stack.blocks)] : tree.rows(max(stack.blocks)).stop]
    return bool(inside.sum() >= _LEAST_SHARE * rows.sum())


def _holding(tree: Tree, nodes: list[int], mask: Mask) -> list[int]:
    before = np.concatenate([[0], np.cumsum(mask)])
    return [node for node in nodes if before[(rows := tree.rows(node)).stop] > before[rows.start]]


def _parent(tree: Tree, node: int) -> str:
    return tree.prefixes[node][:-1].rpartition(".")[0]


def _elements(tree: Tree, stack: Stack) -> int:
    return sum(math.prod(shape) for block in stack.blocks for shape in tree.shapes[tree.rows(block)])


def _given(rule: Rule, tree: Tree, problems: Problems) -> list[int]:
    globs = rule.layers or ()
    patterns = [re.compile(fnmatch.translate(f"{glob}." if glob.startswith("*.") else f".{glob}.")) for glob in globs]
    glob_of: dict[int, int] = {}  # for each block, the first glob that matches it
    used, node = set(), 1
    while node < len(tree.modules):
        if hits := [index for index, pattern in enumerate(patterns) if pattern.match(f".{tree.prefixes[node]}")]:
            used.update(hits)
            glob_of[node] = hits[0]
            node = tree.after.get(node, node + 1)
        else:
            node += 1
    blocks, path = list(glob_of), f"{rule.path}.layers"
    for index, glob in enumerate(globs):
        if index not in used and not rule.optional:
            near = nearest_glob(glob.removesuffix(".*"), tree.names)
            ending = ".*" if glob.endswith(".*") else ""
            hint = f'Did you mean "{near}{ending}"? ' if near else ""
            problems.add(path, f'"{glob}" matches no module outside the other blocks. {hint}Write a glob like blocks.*')
    if blocks and not _holding(tree, blocks, tree.is_first):
        problems.add(path, "matches only modules without parameters. Write a glob like blocks.*")
    is_list = len(blocks) == 1 and isinstance(tree.modules[blocks[0]], (nn.ModuleList, nn.Sequential))
    if is_list and len(list(tree.children(blocks[0]))) > 1:
        problems.add(path, f'makes one block of a whole list. Did you mean "{tree.prefixes[blocks[0]]}*"?')
    interleave = len(list(groupby(glob_of.values()))) > len(set(glob_of.values()))
    return blocks if interleave else sorted(blocks, key=glob_of.__getitem__)

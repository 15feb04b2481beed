"""Layer decay: which modules are the blocks, and how deep each tensor lies."""

from __future__ import annotations

import fnmatch
import math
import re

import numpy as np
from torch import nn

from .._config.settings import Rule
from .._errors import Problems
from .._model.stacks import Stack
from .._model.tree import Ints, Mask, Tree
from .selection import Selection, nearest_glob

# A stack that may be something else (heads, a small MLP) yields to one this many times its size.
_DOMINANCE = 4
# Before the largest stack, one of these is its stem, as wav2vec 2.0's convolutions are.
_STEM = re.compile(r"conv_layers|subsampl|stem|embed")
_TOWER = re.compile(r"encoder|tower")
# With a smaller share of the tensors, a stack is a detail of a model whose real depth was not found.
_LEAST_SHARE = 0.2


def find_blocks(rule: Rule, selected: Mask, trainable: Mask, selection: Selection, problems: Problems) -> list[int]:
    """The blocks' nodes. There are none only after a problem has been reported, or under `optional`."""
    tree = selection.tree
    if rule.layers is None:
        blocks = _found(rule, selected & trainable & tree.is_first, selection, problems)
    else:
        blocks = _given(rule, tree, problems)
    # A shared block counts once, and a list of blocks that the rule never touches is another tower's.
    blocks = _holding(tree, blocks, tree.is_first)
    touched = {_parent(tree, block) for block in _holding(tree, blocks, selected)}
    return [block for block in blocks if _parent(tree, block) in touched or not touched]


def depths(tree: Tree, blocks: list[int]) -> Ints:
    """For each row: 0 before the first block, i + 1 in block i or just before it, N + 1 after the last."""
    ends = [tree.starts[blocks[0]], *(tree.rows(block).stop for block in blocks)]
    return np.searchsorted(ends, tree.first_rows, side="right")


def _holding(tree: Tree, nodes: list[int], mask: Mask) -> list[int]:
    before = np.concatenate([[0], np.cumsum(mask)])
    return [node for node in nodes if before[(rows := tree.rows(node)).stop] > before[rows.start]]


def _parent(tree: Tree, node: int) -> str:
    return tree.prefixes[node][:-1].rpartition(".")[0]


def _given(rule: Rule, tree: Tree, problems: Problems) -> list[int]:
    globs = rule.layers or ()
    patterns = {
        glob: re.compile(fnmatch.translate(f"{glob}." if glob.startswith("*.") else f".{glob}.")) for glob in globs
    }
    blocks, used, node = [], set(), 1
    while node < len(tree.modules):
        if hits := [glob for glob, pattern in patterns.items() if pattern.match(f".{tree.prefixes[node]}")]:
            used.update(hits)
            blocks.append(node)
            node = tree.after.get(node, node + 1)
        else:
            node += 1
    path = f"{rule.path}.layers"
    for glob in globs:
        if glob not in used and not rule.optional:
            near = nearest_glob(glob.removesuffix(".*"), tree)
            hint = f'Did you mean "{near}{".*" * glob.endswith(".*")}"? ' if near else ""
            problems.add(path, f'"{glob}" matches no module outside the other blocks. {hint}Write a glob like blocks.*')
    if blocks and not _holding(tree, blocks, tree.is_first):
        problems.add(path, "matches only modules without parameters. Write a glob like blocks.*")
    for block in blocks:
        if (
            len(blocks) == 1
            and isinstance(tree.modules[block], (nn.ModuleList, nn.Sequential))
            and len(list(tree.children(block))) > 1
        ):
            problems.warn(path, f'makes one block of a whole list. Did you mean "{tree.prefixes[block]}*"?')
    return blocks


def _found(rule: Rule, rows: Mask, selection: Selection, problems: Problems) -> list[int]:
    tree = selection.tree
    stacks = [stack for stack in selection.roles.stacks if _holding(tree, stack.blocks, rows)]
    if len(stacks) > 1:
        sizes = [_elements(tree, stack) for stack in stacks]
        sure = [stack.is_named and not stack.is_simple for stack in stacks]
        largest = sizes.index(max(sizes))
        for index, stack in enumerate(stacks[:largest]):
            apart = " ".join(set(stack.glob.split(".")) - set(stacks[largest].glob.split(".")))
            sure[index] &= not _STEM.search(apart) or bool(_TOWER.search(apart))
        stacks = [stack for stack, size, kept in zip(stacks, sizes, sure) if kept or size * _DOMINANCE > max(sizes)]
    if len(stacks) == 1:
        blocks = stacks[0].blocks
        inside = rows[tree.starts[blocks[0]] : tree.rows(blocks[-1]).stop].sum()
        if inside >= _LEAST_SHARE * rows.sum():
            return blocks
    if not rows.any():
        return []
    listed = ", ".join(f'"{stack.glob}" ({len(stack.blocks)} blocks)' for stack in stacks[:12])
    if len(stacks) > 1:
        text = (
            f"there are {len(stacks)} stacks of blocks: {listed}. Set {rule.path}.layers to one, or to a list "
            "to count through several in turn. For separate towers, write one rule for each, with a match."
        )
    else:
        found = (
            f"only a minor stack of blocks was found, {listed}" if stacks else "no stack of repeated blocks was found"
        )
        text = f"{found}. Set {rule.path}.layers to a glob or a list of globs that match the blocks, such as blocks.*"
    problems.add(f"{rule.path}.layer_decay", text)
    return []


def _elements(tree: Tree, stack: Stack) -> int:
    return sum(math.prod(shape) for block in stack.blocks for shape in tree.shapes[tree.rows(block)])

"""Finds the lists of repeated blocks in a model that has no forward pass. They say nothing of the order."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from .._traverser import Mask, Tree

# A child that counts up: `3` in a container, or `layer3`, `blocks_3`, or RegNet's `s3` and `b3`.
_NUMBERED = re.compile(r"([a-z_]*(?:layer|block|stage|level)s?_?|s|b|)\d+", re.IGNORECASE)
# What a list of blocks that run one after another is called. Experts, heads and branches are called otherwise.
_IN_SERIES = re.compile(r"(?:^|\.)(?:\w*(?:layer|block|stage|level)s?_?|h|s)\.?$", re.IGNORECASE)
# What a stage calls its own list of blocks.
_STAGE_LIST = re.compile(r"(?:[a-z]+_)?(?:layers|blocks)|block|stage")
_STAGE = re.compile(r"stage|level", re.IGNORECASE)
_GENERIC = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)


@dataclass(frozen=True)
class Stack:
    blocks: list[int]  # nodes, in model order
    glob: str  # the pattern of the blocks' names
    holder: int  # the module that has the list of blocks, or of stages
    is_named: bool  # its container's name says that it holds layers
    is_simple: bool  # its blocks are single layers, such as Linears


def find_stacks(tree: Tree) -> list[Stack]:
    """Return the outermost stacks, in model order. A stack inside a block belongs to that block."""
    stacks: list[Stack] = []
    pending = [0]
    while pending:
        node = pending.pop()
        taken: set[int] = set()
        for stem, children in _series(tree, node).items():
            if stack := _stack(tree, node, stem, children):
                stacks.append(stack)
                taken.update(
                    m for m in children if tree.after.get(m, m + 1) > stack.blocks[0] and m <= stack.blocks[-1]
                )
        pending += [child for child in tree.children(node) if not _is_simple(tree, child) and child not in taken]
    return sorted(stacks, key=lambda stack: stack.blocks[0])


def _name(tree: Tree, parent: int, child: int) -> str:
    return tree.prefixes[child][len(tree.prefixes[parent]) : -1]


def _is_simple(tree: Tree, node: int) -> bool:
    return node not in tree.after or node in tree.adapted


def _shapes(tree: Tree, node: int) -> tuple[Any, ...]:
    indices = tree.own_indices(node) if node in tree.adapted else tree.indices(node)
    return tuple(tree.shapes[indices.start : indices.stop])


def _series(tree: Tree, node: int) -> dict[str, list[int]]:
    """Return the numbered children that hold tensors, by what stands before the number."""
    series = defaultdict(list)
    for child in tree.children(node):
        indices = tree.indices(child)
        if indices.start < indices.stop and (match := _NUMBERED.fullmatch(_name(tree, node, child))):
            series[match[1]].append(child)
    return series


def _kind(tree: Tree, node: int) -> object:
    """Return a key that is equal for modules which are repeats of each other."""
    cls = type(tree.modules[node])
    if _is_simple(tree, node):
        return cls.__name__.removeprefix("Parametrized"), _shapes(tree, node)
    if cls in _GENERIC:
        return cls, tuple(_name(tree, node, child) for child in tree.children(node))
    return cls.__name__.removeprefix("FSDP")


def _stack(tree: Tree, node: int, stem: str, children: list[int]) -> Stack | None:
    start = tree.prefixes[node] + stem
    holder = node if stem or not node else tree.parent(node)
    is_named = bool(_IN_SERIES.search(start))
    composite = [child for child in children if not _is_simple(tree, child)]
    inner = _blocks_of_stages(tree, composite)
    is_chain = isinstance(tree.modules[node], (nn.Sequential, nn.ModuleDict))
    if is_chain and not is_named and 2 * len(inner) < len(composite):
        inner = {}  # a few of its blocks happen to hold equal layers
    if inner and (is_named or is_chain or _are_called_stages(tree, inner)) and _are_stages(tree, inner):
        path = next(iter(inner.values()))[0]
        if is_named:  # beside a stage, a list of mixed blocks is one too
            inner = {child: found for child in composite if (found := _blocks_of_stage(tree, child, mixed=True))}
        blocks = [block for _, found in inner.values() for block in found]
        return Stack(blocks, f"{start}*.{path}*", holder, is_named=True, is_simple=False)
    if any(path.endswith(".") and len(found) > 1 for path, found in inner.values()):
        return None  # towers side by side, each with a stack of its own
    if is_named and composite and (len(composite) == len(children) or len(composite) > 1):
        return Stack(composite, f"{start}*", holder, is_named, is_simple=False)
    for candidates in (composite, children):
        kinds = [_kind(tree, child) for child in candidates]
        counts = Counter(kinds)
        if repeats := [index for index, kind in enumerate(kinds) if counts[kind] > 1]:
            blocks = candidates[repeats[0] : repeats[-1] + 1]  # without a stem before them and a head behind
            return Stack(blocks, f"{start}*", holder, is_named, is_simple=candidates is children)
    return None


def _blocks_of_stages(tree: Tree, children: list[int]) -> dict[int, tuple[str, list[int]]]:
    """Return the blocks of each child that could be a stage.

    Of equal children that are none, only the first is tried.
    """
    found, ruled_out = {}, set()
    for child in children:
        outline = (type(tree.modules[child]), tree.after[child] - child)
        if outline not in ruled_out and (stage := _blocks_of_stage(tree, child)):
            found[child] = stage
        elif outline[0] not in _GENERIC:
            ruled_out.add(outline)
    return found


def _blocks_of_stage(tree: Tree, node: int, *, mixed: bool = False) -> tuple[str, list[int]] | None:
    """Return the path to a stage's list of blocks, and the blocks. Return None if `node` cannot be a stage."""
    lists = [
        (f"{name}.", _series(tree, child).get("", []))
        for child in tree.children(node)
        if child in tree.after and _STAGE_LIST.fullmatch(name := _name(tree, node, child))
    ]
    for path, children in [*lists, *_series(tree, node).items()]:
        blocks = [child for child in children if not _is_simple(tree, child)]
        alike = len({type(tree.modules[block]).__name__ for block in blocks}) == 1
        chains = [block for block in blocks if type(tree.modules[block]) is nn.Sequential]
        if path and len({_shapes(tree, chain) for chain in chains}) > 1 and all(_are_blocks(tree, c) for c in chains):
            continue  # branches of different widths
        if blocks and 2 * len(blocks) >= len(children) and (alike or mixed or _STAGE.search(_label(tree, node))):
            return path, blocks
    return None


def _are_blocks(tree: Tree, node: int) -> bool:
    """Return whether all children have submodules, and are of one class that is no plain container."""
    children = list(tree.children(node))
    classes = {type(tree.modules[child]) for child in children}
    return len(classes) == 1 and classes.isdisjoint(_GENERIC) and not _is_simple(tree, children[0])


def _label(tree: Tree, node: int) -> str:
    return f"{'.'.join(tree.prefixes[node].split('.')[-3:])} {type(tree.modules[node]).__name__}"


def _are_called_stages(tree: Tree, inner: dict[int, tuple[str, list[int]]]) -> bool:
    return any(_STAGE.search(_label(tree, stage)) for stage in inner)


def _are_stages(tree: Tree, inner: dict[int, tuple[str, list[int]]]) -> bool:
    """Return whether lists of blocks are stages: they are called so, differ in width, or are chunks of equal blocks."""
    if _are_called_stages(tree, inner) or len({_shapes(tree, stage) for stage in inner}) > 1:
        return True
    path, blocks = next(iter(inner.values()))
    return not path and len(blocks) > 1 and len({_shapes(tree, block) for block in blocks}) == 1


def stacks_among(tree: Tree, stacks: list[Stack], mask: Mask) -> list[Stack]:
    """Return the stacks that hold some of the indices, without lists of single layers if there are others."""
    stacks = [stack for stack in stacks if _holding(tree, stack.blocks, mask)]
    return [stack for stack in stacks if not stack.is_simple] or stacks


def counted(tree: Tree, blocks: list[int], selected: Mask) -> list[int]:
    """Return the blocks that count. A shared one counts once, and a list in which nothing is selected does not."""
    blocks = _holding(tree, blocks, tree.is_first)
    touched = {parent_name(tree, block) for block in _holding(tree, blocks, selected)}
    return [block for block in blocks if parent_name(tree, block) in touched or not touched]


def listed(stacks: list[Stack]) -> str:
    return ", ".join(f'"{stack.glob}" ({len(stack.blocks)} blocks)' for stack in stacks[:12])


def _holding(tree: Tree, nodes: list[int], mask: Mask) -> list[int]:
    before = np.concatenate([[0], np.cumsum(mask)])
    return [node for node in nodes if before[(indices := tree.indices(node)).stop] > before[indices.start]]


def parent_name(tree: Tree, node: int) -> str:
    return tree.prefixes[node][:-1].rpartition(".")[0]

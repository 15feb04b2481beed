"""Reasons to doubt the guessed heads that come from the model as a whole. They use widths and order, and no names."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np
from torch import nn

from .heads import Doubt, End, Evidence, Heads
from .tree import Component, Tree
from .words import HEAD, INPUT


def doubts_about(heads: Heads, tree: Tree) -> list[Doubt]:
    doubts = [doubt for end in heads.ends for doubt in end.doubts]
    if not heads.ends:
        if layer := _last_outside_the_blocks(heads, tree) or _last_with_its_own_width(heads, tree):
            doubts.append(Doubt(layer, "may give an output"))
        return doubts
    guessed = [end for end in heads.ends if end.evidence < Evidence.DECLARED]
    series = Counter(re.sub(r"\d+", "", tree.path(end.layer)) for end in heads.ends)
    repeated = [end for end in guessed if series[re.sub(r"\d+", "", tree.path(end.layer))] > 2]
    if repeated:
        doubts.append(Doubt(repeated[0].layer, "is one of a series, in which each may refine the one before"))
    for end in guessed:
        doubts += _of_one_end(heads, tree, end)
        doubts += _if_others_take_its_width(heads, tree, end)
    doubts += _bare_matrices_like(heads, tree, guessed)
    # A frozen layer beside a head that trains is a teacher's, or an average's.
    if all(tree.requires_grad[end.layer.rows].any() for end in heads.ends):
        return [doubt for doubt in doubts if tree.requires_grad[doubt.layer.rows].any()]
    return doubts


def _of_one_end(heads: Heads, tree: Tree, end: End) -> Iterator[Doubt]:
    layer = end.layer
    is_frozen = not tree.requires_grad[layer.rows].any()
    if is_frozen and layer.name not in HEAD and tree.requires_grad[heads.weights].mean() > 0.5:
        yield Doubt(layer, "is frozen, and may be a constant behind the real head")
    if layer.node is None:
        return
    parent = tree.parent(layer.node)
    others = [component for component in tree.components(parent) if heads.weights[component.rows].any()]
    others = [component for component in others if all(component.rows != own.layer.rows for own in heads.ends)]
    is_in_order = isinstance(tree.modules[parent], nn.Sequential)
    is_in_a_list = isinstance(tree.modules[parent], nn.ModuleList)
    for component in others:
        is_later = component.rows.start > layer.rows.start
        has_head = any(_lies_in(own, component) for own in heads.ends)
        takes = heads.widths(component, 0)[0]
        if is_later and end.takes != end.gives == takes and not (has_head and component.name in HEAD):
            yield Doubt(layer, f"may feed {tree.path(component)}")
        is_twin = component.rows.stop == layer.rows.start and tree.shapes[component.rows] == tree.shapes[layer.rows]
        is_listed_alike = is_in_a_list and heads.widths(component, -1)[1] == end.gives < min(takes, end.takes)
        if (is_twin and not is_in_order and layer.name not in HEAD) or is_listed_alike:
            yield Doubt(component, "may give an output too")
        is_flattened = tree.ndims[layer.rows.start] > 2 and tree.ndims[component.rows.start] == 2
        if is_later and is_flattened and takes % end.gives == 0 and end.evidence < Evidence.NAME:
            yield Doubt(layer, f"may feed {tree.path(component)}")


def _if_others_take_its_width(heads: Heads, tree: Tree, end: End) -> Iterator[Doubt]:
    """Look beyond the layer's own module, for a layer that it may feed."""
    layer = end.layer
    if layer.node is None or end.takes == end.gives:
        return
    is_first = not heads.weights[: layer.rows.start].any() and heads.weights[layer.rows.stop :].any()
    if heads.taken[end.gives] and end.gives > end.takes and (is_first or end.evidence == Evidence.POSITION):
        yield Doubt(layer, "gives a width that other layers take")
    node = tree.parent(layer.node)
    while node and not heads.weights[layer.rows.stop : tree.rows(node).stop].any():  # it closes this module
        for component in tree.components(tree.parent(node)):
            is_next = component.rows.start == tree.rows(node).stop and heads.weights[component.rows].any()
            if is_next and heads.widths(component, 0)[0] == end.gives != heads.widths(tree.component(node), 0)[0]:
                yield Doubt(layer, f"may feed {tree.path(component)}")
        node = tree.parent(node)


def _lies_in(end: End, component: Component) -> bool:
    return bool(component.rows.start <= end.layer.rows.start < component.rows.stop)


def _last_outside_the_blocks(heads: Heads, tree: Tree) -> Component | None:
    """Return a layer that is declared after some block, and lies in no stage."""
    inside = np.flatnonzero(heads.in_blocks)
    if not len(inside):
        return None
    for part in reversed(tree.components(0)):
        start = inside[-1] if heads.in_blocks[part.rows].any() else inside[0]
        for row in range(part.rows.stop - 1, max(part.rows.start - 1, start), -1):
            if heads.weights[row] and not any(name in INPUT for name in tree.names[row].split(".")):
                return tree.component(int(tree.owners[row]))
    return None


def _last_with_its_own_width(heads: Heads, tree: Tree) -> Component | None:
    """Return the last layer if no other takes its width. In a graph network, the last block is the head."""
    rows = np.flatnonzero(heads.weights)
    if len(rows) < 2:
        return None
    layer = tree.component(int(tree.owners[rows[-1]]))
    takes, gives = heads.widths(layer, -1)
    is_taken = heads.taken[gives] > (takes == gives)
    return layer if gives <= takes and not is_taken and (gives < takes or len(heads.taken) > 2) else None


def _bare_matrices_like(heads: Heads, tree: Tree, guessed: list[End]) -> Iterator[Doubt]:
    """Doubt bare matrices of a head's width. They are declared first whatever they do, so their place tells nothing."""
    widths, found = {end.gives for end in guessed}, {end.layer.rows.start for end in heads.ends}
    for row in np.flatnonzero(heads.weights & ~heads.in_blocks & (tree.ndims == 2)).tolist():
        if row not in found and tree.owners[row] in tree.after and tree.shapes[row][-1] in widths:
            for component in tree.components(int(tree.owners[row])):
                if component.rows.start == row and not component.name.endswith("weight"):
                    yield Doubt(component, "may give an output too")

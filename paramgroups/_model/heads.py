"""Finds the layers that give a model's results, from its structure, its widths and its names.

Each module is asked for its *ends*: the layers whose results leave it. They are those of its children that feed no
other child.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from .maps import Maps
from .stacks import IN_SERIES, Stack
from .tree import Component, Mask, Tree
from .words import BODY, COPY, DECODER, ENCODER, HEAD, INNER, INPUT, words
from .wrappers import unwrap


class Evidence(enum.IntEnum):
    POSITION = 0
    WIDTH = 1
    NAME = 2
    DECLARED = 3


class Doubt(NamedTuple):
    layer: Component
    reason: str  # it follows the layer's name in a sentence


@dataclass(frozen=True)
class End:
    layer: Component
    takes: int
    gives: int
    evidence: Evidence
    reason: str
    doubts: tuple[Doubt, ...] = ()


class Heads:
    def __init__(self, tree: Tree, maps: Maps, norm: Mask, stacks: list[Stack]) -> None:
        self._tree, self._maps, self._norm = tree, maps, norm
        self._blocks = {block for stack in _trunks(tree, stacks) for block in stack.blocks}
        self.in_blocks = tree.nothing()
        for block in self._blocks:
            self.in_blocks[tree.rows(block)] = True
        self.weights = maps.weights | maps.unsure
        self.ends = self._ends(Component("", slice(0, len(tree)), 0))

    def before(self, end: End) -> list[Component]:
        """Return the earlier linear layers of a head that has several."""
        tree, node = self._tree, end.layer.node
        while node and (outer := tree.parent(node)) and not self.in_blocks[tree.rows(outer)].any():
            if tree.component_name(outer) not in HEAD and not isinstance(tree.modules[outer], nn.Sequential):
                break
            node = outer
        if not node:
            return []
        beside = [m for m in tree.components(tree.parent(node)) if m.name in HEAD and words(m.name)[0] == "pre"]
        rows = [row for part in (*beside, tree.component(node)) for row in range(part.rows.start, part.rows.stop)]
        earlier = [row for row in rows if row < end.layer.rows.start and self.weights[row] and tree.ndims[row] == 2]
        return [tree.component(node) for node in dict.fromkeys(tree.owners[earlier].tolist())]

    def _ends(self, part: Component) -> list[End]:
        tree, node = self._tree, part.node
        if node in self._blocks or not self.weights[part.rows].any():
            return []
        if node is None or node in tree.adapted or (node not in tree.after and self._is_one_layer(node)):
            return [self._end(part)]
        getter, declared = self._declared(node)
        components = [component for component in tree.components(node) if self.weights[component.rows].any()]
        if getter == "get_classifier":  # it leaves out auxiliary heads, which have as many outputs
            others = [
                end
                for component in components
                if component.name in HEAD
                for end in self._named(component, self._ends(component))
            ]
            return _joined(declared, [end for end in others if end.gives in {own.gives for own in declared}])
        if _runs_in_order(tree, node) and not declared:
            return self._ends(components[-1])
        ends = {component: self._named(component, self._ends(component)) for component in self._candidates(components)}
        if declared:  # a language model's, beside which only other heads count
            beside = [
                end.layer
                for component, own in ends.items()
                if component.name in HEAD
                for end in own
                if end.gives != declared[0].takes
            ]
            return _joined(declared, [end for end in self._leaving(components, ends) if end.layer in beside])
        return self._leaving(components, ends)

    def _candidates(self, components: list[Component]) -> Iterator[Component]:
        has_decoder = any(component.name in DECODER for component in components)
        for component in components:
            if component.name in INPUT and component.name not in HEAD:
                # An `embedding` that closes a network is its result.
                is_linear = component.node is not None and isinstance(self._tree.modules[component.node], nn.Linear)
                if is_linear and component is components[-1] and self._narrows_the_blocks(component):
                    yield component
            elif component.name not in INNER and not (has_decoder and component.name in ENCODER):
                yield component

    def _narrows_the_blocks(self, layer: Component) -> bool:
        """Return whether a layer takes the width of the last block before it, and gives another."""
        rows = np.flatnonzero((self.in_blocks & self.weights)[: layer.rows.start])[-4:].tolist()
        widths, (takes, gives) = {width for row in rows for width in self._maps.widths(row)}, self.widths(layer, 0)
        return takes in widths and gives not in widths

    def _is_one_layer(self, node: int) -> bool:
        names = {self._tree.names[row] for row in self._tree.own_rows(node) if self.weights[row]}
        return len(names) == 1 and names.pop().endswith("weight")

    def _end(self, layer: Component) -> End:
        takes, gives = self.widths(layer, 0)
        # A norm of the same width right behind it means that more is to come.
        after = layer.rows.stop
        is_normed = after < len(self._tree) and self._norm[after] and self._tree.shapes[after] == (gives,)
        is_fused = gives % max(takes, 1) == 0 and gives <= 16 * takes  # several results at once, as in `qkv`
        if is_normed or is_fused or self.taken[gives]:
            return End(layer, takes, gives, Evidence.POSITION, "it is the last layer after the blocks")
        return End(layer, takes, gives, Evidence.WIDTH, f"no layer takes its {gives:,} outputs")

    def widths(self, part: Component, index: int) -> tuple[int, int]:
        """Return the input and output widths of one of a part's weights.

        Under weight norm, they are the direction's.
        """
        row = part.rows.start + int(np.flatnonzero(self.weights[part.rows])[index])
        return self._maps.widths(row + self._tree.suffixes.get(row, "").startswith(":g"))

    @cached_property
    def taken(self) -> Counter[int]:
        """The widths that some layer takes."""
        tree = self._tree
        one_of_each = {tree.shapes[row]: row for row in np.flatnonzero(self.weights).tolist()}
        return Counter(self._maps.widths(row)[0] for row in one_of_each.values() if row not in tree.suffixes)

    def _declared(self, node: int) -> tuple[str | None, list[End]]:
        """Return the method by which timm or transformers declares a module's head, and the layers that it names."""
        tree = self._tree
        for getter in ("get_output_embeddings", "get_classifier"):
            try:
                found: Any = getattr(type(tree.modules[node]), getter)(tree.modules[node])
            except (AttributeError, NotImplementedError):  # how transformers says "none"
                continue
            modules = [item for item in (found if isinstance(found, (list, tuple)) else [found]) if _is_module(item)]
            ids = {id(unwrap(module)) for module in modules}
            ends = []
            if ids:
                for other in range(node + 1, tree.after.get(node, 0)):
                    if id(tree.modules[other]) in ids and (layer := tree.component(other)).rows.start < layer.rows.stop:
                        own = self._ends(layer) or [End(layer, 0, 0, Evidence.DECLARED, "")]
                        ends += [replace(end, evidence=Evidence.DECLARED, reason=f"{getter}() gives it") for end in own]
            if modules:
                return getter, ends
        return None, []

    def _named(self, component: Component, ends: list[End]) -> list[End]:
        if component.name not in HEAD:
            return ends
        reason = f'"{component.name}" is a name for a head'
        return [
            replace(end, evidence=Evidence.NAME, reason=reason) if end.evidence < Evidence.NAME else end for end in ends
        ]

    def _leaving(self, components: list[Component], ends: dict[Component, list[End]]) -> list[End]:
        """Return those last layers of a module's children whose outputs leave the module."""
        bodies = [component for component in components if self.in_blocks[component.rows].any()]
        takers = {component: self.widths(component, 0)[0] for component in ends}
        of_towers = [end for component in bodies for end in ends.get(component, ())] if len(bodies) > 1 else []
        ends = {
            component: kept
            for component, own in ends.items()
            if (
                kept := [
                    end for end in own if not any(end.gives == takers[q] and _may_feed(component, q) for q in takers)
                ]
            )
        }
        # Of `proj_out_1` and `proj_out_2`, one that gives twice its width is a shift and a scale for the other.
        for one, other in pairwise(list(ends)):
            if words(one.name) == words(other.name) != () and all(end.gives == 2 * end.takes for end in ends[one]):
                del ends[one]
        ends = self._without_copies(ends)
        outer = [
            end for component, own in ends.items() if component not in bodies or component.name in HEAD for end in own
        ]
        if any(end.evidence or end.layer.rows.start >= bodies[-1].rows.stop for end in outer if bodies):
            ends = {m: own for m, own in ends.items() if m not in bodies or m.name in HEAD or m.name not in BODY}
        found = [end for own in ends.values() for end in own]
        if not found:
            return []
        best = max(end.evidence for end in found)
        if best == Evidence.POSITION:
            last = max(ends, key=lambda component: component.rows.start)
            return ends[last] if not bodies or last.rows.start >= bodies[-1].rows.start else []
        first, *others = kept = [end for end in found if end.evidence]
        doubts, has_decoder = list(first.doubts), any(component.name in DECODER for component in bodies)
        for component, own in ends.items():
            for end in own:
                if end.evidence == Evidence.WIDTH and best > end.evidence:
                    doubts.append(Doubt(end.layer, "may feed another layer"))
                elif (
                    end.evidence
                    and bodies == [component]
                    and component.name not in HEAD
                    and any(e in outer for e in kept)
                ):
                    doubts.append(Doubt(end.layer, "may be an old head that is no longer used"))
                elif (
                    not end.evidence
                    and component not in bodies
                    and component.rows.start > kept[-1].layer.rows.start
                    and end.takes == kept[-1].takes
                    and not has_decoder
                ):
                    doubts.append(Doubt(end.layer, "may give an output too"))
        for end in of_towers:  # towers that are compared with each other end in one width
            if end not in kept and end.gives in {own.gives for own in kept}:
                doubts.append(Doubt(end.layer, "may give an output too"))
        return [replace(first, doubts=tuple(doubts)), *others]

    def _without_copies(self, ends: dict[Component, list[End]]) -> dict[Component, list[End]]:
        """Leave out teachers, averages and frozen helper networks, if something else has a last layer."""
        tree = self._tree

        def is_copy(component: Component) -> bool:
            shapes = tree.shapes[component.rows]
            twins = [other for other in ends if other is not component and tree.shapes[other.rows] == shapes]
            if component.name in COPY and (twins or self.in_blocks[component.rows].any()):
                return True
            if tree.requires_grad[component.rows].any():
                return False
            if component.name in HEAD:
                return any(tree.requires_grad[twin.rows].any() for twin in twins)
            return any(tree.requires_grad[other.rows].any() for other in ends)

        return {component: own for component, own in ends.items() if not is_copy(component)} or ends


def _is_module(value: Any) -> bool:
    return isinstance(value, nn.Module)


def _joined(ends: list[End], others: list[End]) -> list[End]:
    return [*ends, *(end for end in others if end.layer.rows not in [own.layer.rows for own in ends])]


def _runs_in_order(tree: Tree, node: int) -> bool:
    module = tree.modules[node]
    return isinstance(module, nn.Sequential) or (
        isinstance(module, nn.ModuleList) and bool(IN_SERIES.search(tree.prefixes[node]))
    )


def _may_feed(first: Component, second: Component) -> bool:
    if (first.name in HEAD) != (second.name in HEAD):
        return second.name in HEAD
    if second.name in DECODER and first.name not in HEAD:
        return first is not second
    one, other = words(first.name), words(second.name)
    side_by_side = one != other and one[-1:] == other[-1:] and "pre" not in one and first.name in HEAD
    return first.rows.start < second.rows.start and not side_by_side


def _trunks(tree: Tree, stacks: list[Stack]) -> list[Stack]:
    """Return the stacks that are no list of heads, and no part of one."""
    return [
        stack for stack in stacks if not stack.is_simple and not any(part in HEAD for part in stack.glob.split("."))
    ]

"""Finds a model's blocks from its structure and a forward pass. What a name means plays no part.

A *unit* is a module with several layers. A *run* is two or more units of one kind that have one parent and follow each
other. A unit that consists mostly of runs is a *stage*. The blocks are the other units of runs, and those like them.
"""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, filterfalse, pairwise

import numpy as np
from torch import nn

from .._errors import some
from .._traverser import Mask, Observation, Tree
from .._wrappers import class_of
from .example import Bits, union
from .stacks import counted, parent_name


@dataclass(eq=False)
class SeenBlock:
    nodes: list[int]
    bits: Bits
    upstream: Bits  # all tensors that it depends on, and its own
    turn: int  # in the pass. It is -1 for a block that did not run.
    height: int = 1  # the blocks from here to the outputs, itself included
    followers: list[SeenBlock] = field(default_factory=list)  # its neighbours, where the pass has dropped one

    def follows(self, earlier: SeenBlock) -> bool:
        return bool(self.upstream & earlier.bits)


class Flow:
    """A *layer* is one linear map. Its adapters, and the parts of a weight norm or of an LSTM, count with it."""

    def __init__(self, tree: Tree, seen: Observation) -> None:
        self.tree, self.seen = tree, seen
        self._turns = {index: turn for turn, index in enumerate(seen.upstream)}
        self.is_layer = seen.weights & (tree.ndims > 1) & tree.is_first
        self.is_layer[[index for index, suffix in tree.suffixes.items() if suffix.startswith(":g")]] = False
        for node in (*tree.adapted, *tree.nodes_of(lambda cls: issubclass(cls, (nn.RNNBase, nn.RNNCellBase)))):
            self.is_layer[tree.starts[node] + 1 : tree.indices(node).stop] = False
        uses = {upstream: index for index, upstream in seen.upstream.items() if self.is_layer[index]}
        # Weights that are multiplied into one before their use are one layer.
        self.is_layer[[index for index, upstream in seen.upstream.items() if uses.get(upstream, index) != index]] = (
            False
        )
        self._layers_before = np.concatenate([[0], np.cumsum(self.is_layer)]).tolist()
        self._in_turn = [index for index in seen.upstream if self.is_layer[index]]
        self._place = {index: place for place, index in enumerate(self._in_turn)}
        bits = union(1 << index for index in self._in_turn)
        self._feeders = [(seen.feeders or {}).get(index, 0) & bits for index in self._in_turn]
        self.places = functools.cache(self._places)

    def layers_in(self, node: int) -> int:
        indices = self.tree.indices(node)
        return int(self._layers_before[indices.stop] - self._layers_before[indices.start])

    def _places(self, node: int) -> list[int]:
        """Return the places of a module's layers among all that have run, in rising order."""
        indices = self.tree.first_indices[self.tree.indices(node)].tolist()
        return sorted({self._place[index] for index in indices if index in self._place})

    def block(self, nodes: list[int]) -> SeenBlock:
        firsts = self.tree.first_indices
        indices = list(dict.fromkeys(index for node in nodes for index in firsts[self.tree.indices(node)].tolist()))
        ran = [index for index in indices if index in self._turns]
        # A tensor that all blocks share, such as a table of positions, says nothing of their order.
        untied = [index for index in ran if index not in self.tree.ties] or ran
        upstream, turn = (
            union(map(self.seen.upstream.__getitem__, ran)),
            min(map(self._turns.__getitem__, untied), default=-1),
        )
        return SeenBlock(nodes, union(1 << index for index in untied), upstream, turn)

    def is_bypassed(self, node: int) -> bool:
        """Return whether the next layer gets a module's input as well as its result, as after a residual block."""
        places = self.places(node)
        return bool(places and self._feeders[places[0]] & self._feeders_of_next(places))

    def attends(self, node: int) -> bool:
        return bool(self.seen.attending[self.tree.indices(node)].any())

    def merges(self, node: int) -> bool:
        """Return whether data takes more than one way through a module or around it."""
        places = self.places(node)
        indices = [self._in_turn[place] for place in places]
        is_chain = all(self._feeders[place] == 1 << index for place, index in zip(places[1:], indices))
        return not is_chain or self.is_bypassed(node)

    def runs_at_once(self, node: int) -> bool:
        """Return whether no other layer runs between a module's. A list with one layer for each stage does not."""
        places = self.places(node)
        return bool(places) and places[-1] - places[0] < len(places)

    def is_one_piece(self, node: int) -> bool:
        """Return whether a module runs at once, and is more than layers side by side."""
        places = self.places(node)
        inside = union(1 << self._in_turn[place] for place in places)
        return self.runs_at_once(node) and (len(places) == 1 or any(self._feeders[place] & inside for place in places))

    def longest_chain(self, node: int) -> int:
        """Return the most layers of a module that data passes in a row."""
        lengths: dict[Bits, int] = {}
        for place in self.places(node):
            before = [length for bit, length in lengths.items() if bit & self._feeders[place]]
            lengths[1 << self._in_turn[place]] = 1 + max(before, default=0)
        return max(lengths.values(), default=0)

    def _feeders_of_next(self, places: list[int]) -> Bits:
        last = 1 << self._in_turn[places[-1]]
        return next((feeders for feeders in self._feeders[places[-1] + 1 : places[-1] + 9] if feeders & last), 0)


# A unit is a stage if about this share of its layers lies in runs. Where the two give other blocks, we do not choose.
_SHARES = (0.55, 0.8)
_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def find_blocks(tree: Tree, seen: Observation, selected: Mask, trainable: Mask) -> list[SeenBlock] | str:
    """Return the blocks of the selected tensors as they ran, each with its height. Or say why they are not known."""
    flow = Flow(tree, seen)
    layers = flow.is_layer & selected & ~tree.under_any_name(seen.head)
    # A frozen network behind those that train, such as a perceptual loss, adds no depth.
    in_turn = list(seen.upstream)
    if trained := [turn for turn, index in enumerate(in_turn) if trainable[index] and selected[index]]:
        layers[in_turn[trained[-1] + 1 :]] = False

    for eligible, needs_a_run in _kinds_of_units(flow):
        finder = _Finder(flow, eligible)
        if needs_a_run and not finder.members:
            continue
        fine, coarse = (counted(tree, finder.without_stem(finder.blocks(share), layers), selected) for share in _SHARES)
        if not _have_most(tree, fine, layers):
            # Smaller units would make far too many levels.
            if needs_a_run and _have_most(tree, filterfalse(finder.is_plain, finder.members), layers):
                return "modules repeat, but it is not clear which of them are the blocks"
            continue
        if len(fine) == 1 and not (flow.is_bypassed(fine[0]) or flow.attends(fine[0])):
            continue  # it is a plain network's body
        if unclear := [tree.prefixes[node][:-1] for node in sorted(set(coarse) - set(fine))]:
            return f"{some(unclear, 3)} could be one block each, or hold several"
        kinds = {finder.kind(node) for node in fine if trainable[tree.indices(node)].any()}
        last = max((flow.places(node)[-1:] for node in fine if finder.kind(node) in kinds), default=[len(tree)])
        return _with_heights(flow, [node for node in fine if flow.places(node)[:1] <= last])

    # Little repeats, so each layer is a block.
    owners = dict.fromkeys(tree.owners[layers].tolist())
    nodes = [node for node in owners if node not in tree.after or flow.layers_in(node) == 1 or node in tree.adapted]
    if spread := [tree.prefixes[node][:-1] for node in nodes if flow.places(node) and not flow.runs_at_once(node)]:
        return f"other layers run between those of {some(spread, 3)}"
    return _with_heights(flow, nodes) if _have_most(tree, nodes, layers) else "the forward pass shows no blocks"


def _have_most(tree: Tree, nodes: Iterable[int], layers: Mask) -> bool:
    inside = tree.nothing()
    for node in nodes:
        inside[tree.indices(node)] = True
    return bool(2 * (layers & inside).sum() > layers.sum())


def _kinds_of_units(flow: Flow) -> Iterator[tuple[set[int], bool]]:
    """Yield the modules that may count as units, from the likeliest choice on, and whether they must form a run."""
    tree = flow.tree
    with_a_layer = {node for node in range(len(tree.modules)) if flow.layers_in(node)}
    with_several = {node for node in with_a_layer if flow.layers_in(node) > 1}
    composite = {*tree.after.keys() - tree.adapted, *tree.nodes_of(lambda cls: issubclass(cls, nn.RNNBase))}
    yield {*with_several, *_stages_of_single_layers(flow, with_a_layer)}, True
    yield with_a_layer & composite, True  # such as a convolution with its norm
    yield with_several, False  # a model with one block
    yield with_a_layer, False  # an MLP, or a VGG


def _stages_of_single_layers(flow: Flow, nodes: set[int]) -> Iterator[int]:
    """Yield, with their parts, the Sequentials of one-layer modules that are too long or too unequal to be blocks."""
    tree, by_parent = flow.tree, defaultdict[str, dict[int, list[int]]](dict)
    for node in sorted(node for node in nodes if node and type(tree.modules[node]) is nn.Sequential):
        children = [child for child in tree.children(node) if child in nodes]
        if len(children) == flow.layers_in(node) and all(child in tree.after for child in children):
            by_parent[parent_name(tree, node)][node] = children
    for stages in [siblings for siblings in by_parent.values() if len(siblings) > 1]:
        are_in_turn = all(flow.block([later]).follows(flow.block([earlier])) for earlier, later in pairwise(stages))
        if are_in_turn and set(map(len, stages.values())) not in ({1}, {2}, {3}):
            yield from chain(stages, *stages.values())


class _Finder:
    def __init__(self, flow: Flow, eligible: set[int]) -> None:
        self._flow, self._tree, self._eligible = flow, flow.tree, eligible
        # A class that always holds just one module with layers, such as `Residual` or `PreNorm`, is a wrapper.
        self._no_wrappers = {self._name(node) for node in range(len(flow.tree.modules)) if not self._wraps(node)}
        self.kind, self._units_in = functools.cache(self._kind), functools.cache(self._find_units)
        units = [0]
        for parent in units:
            units += self._units_in(parent)
        self._count = Counter(map(self.kind, units))
        self._shapes, self._outlines = (defaultdict[Hashable, set[Hashable]](set) for _ in range(2))
        for node in units:
            self._shapes[self.kind(node)].add(tuple(flow.tree.shapes[flow.tree.indices(node)]))
            self._outlines[self.kind(node)].add(self._parts(node))
        self._residual = {self.kind(node) for node in units if flow.is_bypassed(node)}
        self._merging = {self.kind(node) for node in units if flow.merges(node)}
        in_runs = {node for parent in units for node in self._runs_in(parent)}
        self._repeated = set(map(self.kind, in_runs))
        self.members = self._find_members(units, in_runs)
        # By unit, and then by `_level`: its layers in any runs, in runs of merging units, and in runs of residual ones.
        self._covered: dict[int, list[int]] = {}
        self._sizes = Counter[tuple[Hashable, str]]()  # by a kind and the name of a child, the layers in all of those
        for parent in reversed(units):
            shares = [self._share(node) for node in self._units_in(parent)]
            self._covered[parent] = [sum(share[level] for share in shares) for level in range(3)]
            for node in self._units_in(parent):
                self._sizes[self.kind(parent), self._tree.component_name(node)] += flow.layers_in(node)
        self._stages: set[Hashable] = set()

    def blocks(self, share: float) -> list[int]:
        self._stages = {self.kind(node) for node in self._covered if self._is_mostly_runs(node, share)}
        found = dict(self._candidates(0))
        sure = [self._flow.block([node]) for node, is_sure in found.items() if is_sure]
        bits, upstream = union(block.bits for block in sure), union(block.upstream for block in sure)

        kinds = set(map(self.kind, self.members))

        def lies_between(node: int) -> bool:  # as the middle of a U-Net does
            block = self._flow.block([node])
            return bool(block.upstream & bits and block.bits & upstream) and (
                self._flow.layers_in(node) == 1 or self.kind(node) in kinds or self._is_like_a_block(node)
            )

        return [node for node, is_sure in found.items() if is_sure or lies_between(node)]

    def without_stem(self, nodes: list[int], layers: Mask) -> list[int]:
        """Leave out a small module that takes the input, stands in no list, and has plain units of its own kind."""
        flow, tree = self._flow, self._tree
        stem = tree.parent(min(nodes, key=lambda node: flow.places(node) or [len(tree)], default=0))
        inside = {node for node in nodes if stem < node < tree.after.get(stem, 0)}
        others = [node for node in nodes if node not in inside]
        is_alone = not tree.component_name(stem)[-1:].isdecimal() and flow.places(stem)[:1] == [0]
        is_small = 5 * flow.layers_in(stem) < layers.sum() and len(inside) <= 3
        kinds = set(map(self.kind, others))
        if not is_alone or not is_small or any(self.kind(node) in kinds or flow.is_bypassed(node) for node in inside):
            return nodes
        start = flow.block([stem])
        feeds_all = all(flow.block([node]).follows(start) for node in others if flow.places(node))
        return others if feeds_all else nodes

    def _candidates(self, parent: int) -> Iterator[tuple[int, bool]]:
        """Yield the units that are no stages, each with whether it is a block wherever it runs."""
        flow, units, is_list = self._flow, self._units_in(parent), self._is_list(parent)
        is_uniform = len(set(map(self.kind, units))) == 1 and sum(map(flow.layers_in, units)) == flow.layers_in(parent)
        has_stages = is_list and any(map(self._is_stage, units))
        for node in self._main_units(parent):
            is_in_a_list = is_list and (self._is_like_a_block(node) or (is_uniform and not self.is_plain(node)))
            holds_runs = self._count[self.kind(node)] == 1 and self._covered[node][0] and node not in self.members
            is_the_body = 2 * flow.layers_in(node) > flow.layers_in(0) and not (is_list and len(units) == 1)
            is_a_short_stage = has_stages and self.is_plain(node) and bool(self._units_in(node))
            if type(self._tree.modules[node]) is nn.ModuleList and not is_list and self._count[self.kind(parent)] == 1:
                is_a_short_stage = any(
                    unit in self.members or self._is_like_a_block(unit) for unit in self._units_in(node)
                )
            is_the_body &= node not in self.members or 3 * flow.layers_in(node) > 2 * flow.layers_in(0)
            if self._is_stage(node) or is_a_short_stage or is_the_body or holds_runs:
                yield from self._candidates(node)
            elif not has_stages or self.kind(node) in self._residual | self._repeated:  # else it lies between stages
                yield node, node in self.members or is_in_a_list

    def _main_units(self, parent: int) -> list[int]:
        """Leave out what each stage has beside its blocks, such as the layers that shrink the data."""
        units, kind = self._units_in(parent), self.kind(parent)
        if not parent or self._count[kind] == 1 or self._is_list(parent):
            return units
        main = max(units, key=lambda node: self._sizes[kind, self._tree.component_name(node)], default=None)
        return [node for node in units if node == main or node in self.members or not self._flow.runs_at_once(node)]

    def _find_units(self, parent: int) -> list[int]:
        tree = self._tree
        if parent in tree.adapted:
            return []
        units = [node for node in tree.children(parent) if node in self._eligible]
        # Where all of a kind give outputs, they are heads. In a graph network, the last block gives them.
        bodies = {self.kind(node) for node in units if not self._has_head(node) and node in tree.after}
        return [node for node in units if not self._has_head(node) or self.kind(node) in bodies or self._units_in(node)]

    def _has_head(self, node: int) -> bool:
        return bool(self._flow.seen.head[self._tree.indices(node)].any())

    def _name(self, node: int) -> str:
        return class_of(self._tree.modules[node]).__name__.removeprefix("FSDP").removeprefix("Parametrized")

    def _with_layers(self, node: int) -> list[int]:
        return [child for child in self._tree.children(node) if self._flow.layers_in(child)]

    def _wraps(self, node: int) -> bool:
        inner = self._with_layers(node)
        return not self._flow.layers_in(node) or (len(inner) == 1 and inner[0] in self._tree.after)

    def _kind(self, node: int) -> Hashable:
        """Return what is equal for repeats. A plain container, or a wrapper, goes by what it holds."""
        if self.is_plain(node) or self._name(node) not in self._no_wrappers:
            return self._name(node), *dict.fromkeys(map(self.kind, self._with_layers(node)))
        return self._name(node)

    def is_plain(self, node: int) -> bool:
        return type(self._tree.modules[node]) in (nn.Module, *_LISTS)

    def _is_list(self, node: int) -> bool:
        return isinstance(self._tree.modules[node], _LISTS)

    def _is_like_a_block(self, node: int) -> bool:
        return self.kind(node) in self._merging and self._flow.is_one_piece(node)

    def _find_members(self, units: list[int], in_runs: set[int]) -> set[int]:
        """Return the units of runs, others of their kinds, and all in their lists that are like blocks."""
        members, kinds = set(in_runs), self._repeated
        for parent in [parent for parent in units if self._is_list(parent) or self._is_numbered(parent)]:
            # The first block may lack the pooling that a Sequential puts in front of the others.
            inner = [self._units_in(node) for node in self._units_in(parent) if node in members and self.is_plain(node)]
            wrapped = {self.kind(nodes[0]) for nodes in inner if len(nodes) == 1}
            members.update(
                node for node in self._units_in(parent) if self.kind(node) in kinds or self.kind(node) in wrapped
            )
            if self._is_list(parent) and not members.isdisjoint(self._units_in(parent)):
                members.update(node for node in self._units_in(parent) if self._is_like_a_block(node))
        return members

    def _may_hold_runs(self, parent: int) -> bool:
        """Two attributes of one kind are no run inside a block, as a decoder layer's two attentions show."""
        return self._is_list(parent) or self._count[self.kind(parent)] == 1 or self._is_numbered(parent)

    def _is_numbered(self, parent: int) -> bool:
        """Return whether a module's units are `b1`, `b2` and so on, with no way around them all."""
        names = {re.sub(r"\d+$", "#", self._tree.component_name(node)) for node in self._units_in(parent)}
        return len(names) == 1 and names.pop().endswith("#") and self.kind(parent) not in self._residual

    def _runs_in(self, parent: int) -> Iterator[int]:
        flow, alike = self._flow, dict[Hashable, list[int]]()
        for node in self._units_in(parent) if self._may_hold_runs(parent) else ():
            alike.setdefault(self.kind(node), []).append(node)
        for nodes in [nodes for nodes in alike.values() if len(nodes) > 1]:
            ran = sorted(filter(flow.places, nodes), key=flow.places)
            follow = [flow.block([later]).follows(flow.block([earlier])) for earlier, later in pairwise(ran)]
            if not self._is_list(parent):  # no other layer may come between two attributes
                are_next = [flow.places(one)[-1] + 1 == flow.places(other)[0] for one, other in pairwise(ran)]
                follow = list(map(min, follow, are_next))
            if (any(follow) or self._is_list(parent)) and 2 * sum(follow) >= len(follow) and ran:
                yield from nodes

    def _share(self, node: int) -> list[int]:
        if node not in self.members:
            return self._covered[node]
        return [self._flow.layers_in(node) * (self._level(node) >= level) for level in range(3)]

    def _level(self, node: int) -> int:
        return 2 if self.kind(node) in self._residual else int(self.kind(node) in self._merging)

    def _is_mostly_runs(self, node: int, share: float) -> bool:
        """A run of simpler units is a detail of a block, as separable convolutions are in a residual one."""
        covered = self._covered[node][self._level(node)]
        return covered > share * self._flow.layers_in(node) and not self._is_a_pattern(node, share)

    def _is_a_pattern(self, node: int, share: float) -> bool:
        """Return whether it is one of several equal modules that mix units, as a block with two attentions does."""
        kind, kinds_inside = self.kind(node), self._parts(node)
        shapes, count = len(self._shapes[kind]), self._count[kind]
        if len(set(kinds_inside)) > 1:  # it may have another width in each stage
            return shapes < count and (shapes == 1 or len(self._outlines[kind]) == 1)
        return share == _SHARES[-1] and self.is_plain(node) and len(kinds_inside) == 2 and shapes == 1 < count

    def _parts(self, node: int) -> tuple[Hashable, ...]:
        """Return the kinds of a module's units, also if a list of its own has them all."""
        units = self._units_in(node)
        is_all = len(units) == 1 and self._is_list(units[0]) and self._wraps(node)
        return self._parts(units[0]) if is_all else tuple(map(self.kind, units))

    def _is_stage(self, node: int) -> bool:
        return self.kind(node) in self._stages


def _with_heights(flow: Flow, nodes: list[int]) -> list[SeenBlock]:
    by_parent: dict[str, list[SeenBlock]] = {}
    for node in nodes:
        by_parent.setdefault(parent_name(flow.tree, node), []).append(flow.block([node]))
    lists = [_in_pairs(flow, _with_turns(series)) for series in _side_by_side_joined(flow, list(by_parent.values()))]
    blocks = sorted(
        (block for series in lists for block in series if block.turn >= 0 or block.followers),
        key=lambda block: block.turn,
    )
    needs: list[Bits] = [0]  # by height: all that the later blocks of that height depend on
    for block in reversed(blocks):
        highest = next((height for height in reversed(range(len(needs))) if needs[height] & block.bits), 0)
        block.height = 1 + max([highest, *(later.height for later in block.followers)])
        needs += [0] * (block.height + 1 - len(needs))
        needs[block.height] |= block.upstream
    return blocks


def _with_turns(blocks: list[SeenBlock]) -> list[SeenBlock]:
    """Put a block that the pass has dropped at random between its neighbours."""
    for earlier, later in pairwise(blocks):
        if min(earlier.turn, later.turn) < 0:
            earlier.followers.append(later)
    for earlier, later in pairwise(blocks):
        later.turn = earlier.turn if later.turn < 0 else later.turn
    return sorted(blocks, key=lambda block: block.turn)


def _side_by_side_joined(flow: Flow, lists: list[list[SeenBlock]]) -> list[list[SeenBlock]]:
    """Join lists that take turns, such as one of attention layers and one of feed-forward layers."""
    joined: list[list[SeenBlock]] = []
    for series in lists:
        for index, other in enumerate(joined):
            pairs = [sorted((a.turn, b.turn)) for a, b in zip(series, other)]
            turns = [turn for pair in pairs for turn in pair]
            if (
                len(series) == len(other) > 1
                and turns == sorted(turns)
                and turns[0] >= 0
                and _are_listed(flow, series, other)
            ):
                joined[index] = [flow.block([*a.nodes, *b.nodes]) for a, b in zip(other, series)]
                break
        else:
            joined.append(series)
    return joined


def _are_listed(flow: Flow, *lists: list[SeenBlock]) -> bool:
    return all(flow.tree.component_name(blocks[0].nodes[0]).isdecimal() for blocks in lists)


def _in_pairs(flow: Flow, blocks: list[SeenBlock]) -> list[SeenBlock]:
    """Join each attention layer with the feed-forward layer behind it, where a list has the two apart."""
    if len(blocks) < 4 or any(block.turn < 0 or block.followers for block in blocks):
        return blocks
    for period in (2, 3):  # with cross-attention there are three
        pattern = [*[True] * (period - 1), False] * (len(blocks) // period)
        is_alternating = [any(map(flow.attends, block.nodes)) for block in blocks] == pattern
        if is_alternating and all(_has_only_attention(flow, block) for block in blocks[::period]):
            periods = [blocks[start : start + period] for start in range(0, len(blocks), period)]
            return [flow.block([node for block in in_period for node in block.nodes]) for in_period in periods]
    return blocks


def _has_only_attention(flow: Flow, block: SeenBlock) -> bool:
    """With a feed-forward part, data passes four layers in a row: two for attention, and two more."""
    return sum(map(flow.layers_in, block.nodes)) <= 4 or sum(map(flow.longest_chain, block.nodes)) < 4

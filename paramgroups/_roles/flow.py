"""What a forward pass tells of whole modules: when they run, what feeds them, and whether data goes around them."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import numpy as np
from torch import nn

from .._traverser import Observation, Tree
from .example import Bits, union


@dataclass(eq=False)
class Block:
    nodes: list[int]
    bits: Bits
    upstream: Bits  # all tensors that it depends on, and its own
    turn: int  # in the pass. It is -1 for a block that did not run.
    height: int = 1  # the blocks from here to the outputs, itself included
    followers: list[Block] = field(default_factory=list)  # its neighbours, where the pass has dropped one

    def follows(self, earlier: Block) -> bool:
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

    def block(self, nodes: list[int]) -> Block:
        firsts = self.tree.first_indices
        indices = list(dict.fromkeys(index for node in nodes for index in firsts[self.tree.indices(node)].tolist()))
        ran = [index for index in indices if index in self._turns]
        # A tensor that all blocks share, such as a table of positions, says nothing of their order.
        own = [index for index in ran if index not in self.tree.ties] or ran
        upstream, turn = union(map(self.seen.upstream.get, ran)), min(map(self._turns.__getitem__, own), default=-1)
        return Block(nodes, union(1 << index for index in own), upstream, turn)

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
        own = union(1 << self._in_turn[place] for place in places)
        return self.runs_at_once(node) and (len(places) == 1 or any(self._feeders[place] & own for place in places))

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

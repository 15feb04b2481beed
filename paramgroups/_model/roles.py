"""What each tensor is for."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import compress, count, repeat
from operator import contains

import numpy as np
from torch import nn

from .globs import Names
from .heads import Heads
from .maps import Maps
from .stacks import Stack, find_stacks
from .tree import Mask, Tree
from .words import words

_NORM = re.compile(r"(?:[a-z]*(?<!e)norm|normali[sz]ation|grn)")
# Next to "Norm" in a class's name, these make it another kind of layer: NormHead, LinearNorm, WeightNormConv.
_OTHER_AFTER = {"linear", "conv", "head", "embedding", "attention", "mlp", "proj", "block", "router", "classifier"}
_OTHER_BEFORE = {"linear", "conv", "weight", "spectral"}
_WEIGHTED = (nn.Linear, nn.Bilinear, nn.modules.conv._ConvNd, nn.Embedding, nn.EmbeddingBag)
_BIAS = re.compile(r"(?:^|_)bias(?![a-z])")
_GAINS = {"scale", "gain", "gamma", "alpha", "beta", "shift", "temperature", "g"}
_STATE_MATRICES = (".A_log", ".A_logs")  # of state-space models. Their authors' marks are lost in transformers.


def is_norm_class(cls: type) -> bool:
    if issubclass(cls, _WEIGHTED):
        return False
    for base in cls.__mro__:
        parts = words(base.__name__)
        for index, word in enumerate(parts):
            other = _OTHER_AFTER.intersection(parts[index:]) or _OTHER_BEFORE.intersection(parts[:index][-1:])
            if _NORM.fullmatch(word) and not other:
                return True
    return False


class Roles:
    """One mask over the tree's rows for each role, worked out when it is first asked for."""

    def __init__(self, tree: Tree, given: dict[str, Mask] | None = None) -> None:
        """Prepare to infer the roles on demand.

        Those in `given` are taken as they are, and the others build on them.
        """
        self.tree = tree
        self.names = Names(tree.names)
        self._given = given or {}
        vars(self).update(self._given)

    def given(self, *roles: str) -> Mask:
        return np.logical_or.reduce([self._given.get(role, self.tree.nothing()) for role in roles])

    def _own(self, nodes: list[int]) -> Mask:
        chosen = np.zeros(len(self.tree.modules), bool)
        chosen[nodes] = True
        return chosen[self.tree.owners]

    def below(self, nodes: list[int]) -> Mask:
        mask = self._own(nodes)
        for node in nodes:
            if node in self.tree.after:
                mask[self.tree.rows(node)] = True
        return mask

    def of_type(self, test: Callable[[type], bool]) -> Mask:
        return self.below(self.tree.nodes_of(test))

    def with_attribute(self, name: str) -> Mask:
        return self.tree.mask(map(bool, map(getattr, self.tree.tensors, repeat(name), repeat(False))))

    @cached_property
    def stacks(self) -> list[Stack]:
        return find_stacks(self.tree)

    @cached_property
    def bias(self) -> Mask:
        last_names = [name.rpartition(".")[2] for name in self.tree.names]
        biases = set(filter(_BIAS.search, set(last_names)))
        mask = self.tree.mask(map(biases.__contains__, last_names))
        for row in np.flatnonzero(mask & (self.tree.ndims > 1)).tolist():
            mask[row] = self._is_shaped_to_broadcast(row) or self._has_a_row_for_each_expert(row)
        return mask

    def _is_shaped_to_broadcast(self, row: int) -> bool:
        return sum(size > 1 for size in self.tree.shapes[row]) <= 1

    def _has_a_row_for_each_expert(self, row: int) -> bool:
        tree = self.tree
        beside = [tuple(tree.shapes[own]) for own in tree.own_rows(tree.owners[row])]
        return any(len(other) == 3 and tuple(tree.shapes[row]) in (other[:2], other[::2]) for other in beside)

    @cached_property
    def norm(self) -> Mask:
        return self._own(self.tree.nodes_of(is_norm_class))

    @cached_property
    def embedding(self) -> Mask:
        return self.tables(self.tree.nodes_of(lambda cls: issubclass(cls, (nn.Embedding, nn.EmbeddingBag))))

    def tables(self, nodes: list[int]) -> Mask:
        mask = self.tree.nothing()
        for node in nodes:
            for row in self.tree.own_rows(node):
                mask[row] = self.tree.names[row] == self.tree.prefixes[node] + "weight"
        return mask

    @cached_property
    def maps(self) -> Maps:
        return Maps(self.tree, self.norm)

    @cached_property
    def heads(self) -> Heads:
        return Heads(self.tree, self.maps, self.norm, self.stacks)

    @cached_property
    def head(self) -> Mask:
        mask = self.tree.nothing()
        for end in self.heads.ends:
            mask[end.layer.rows] = True
        if seen := self.tree.observation:
            # A layer that the pass does not reach keeps the guess, unless the pass has found heads that replace it.
            mask = seen.head | (mask & ~seen.reached & ~self._is_replaced_by(seen.head, seen.reached))
        return mask

    def _is_replaced_by(self, head: Mask, reached: Mask) -> Mask:
        """Return the rows that lie in a part which has run without them, such as a backbone's old classifier."""
        replaced = self.tree.nothing()
        if head.any():
            for part in self.tree.components(0):
                replaced[part.rows] = reached[part.rows].any() and not head[part.rows].any()
        return replaced

    @cached_property
    def hidden(self) -> Mask:
        matrices = (self.tree.ndims == 2) & (self.maps.weights | self.maps.unsure)
        return matrices & ~self.tree.under_any_name(
            self.norm | self.embedding | self.head | self.bias | self.given("expert")
        )

    @cached_property
    def expert(self) -> Mask:
        return self.maps.experts

    @cached_property
    def no_decay(self) -> Mask:
        mask: Mask = (self.tree.ndims <= 1) | self.norm | self.declared_no_decay | self.bias
        for row in np.flatnonzero(~mask).tolist():
            name = f".{self.tree.names[row]}"
            if not name.endswith(".weight"):
                is_gain = self._is_shaped_to_broadcast(row) and _GAINS.intersection(words(name.rpartition(".")[2]))
                mask[row] = bool(is_gain) or name.endswith(_STATE_MATRICES)
        return mask

    @cached_property
    def declared_no_decay(self) -> Mask:
        tree, mask = self.tree, self.with_attribute("_no_weight_decay")
        for method in ("no_weight_decay", "no_weight_decay_keywords"):
            for node in self._declaring(method):
                rows, start = tree.rows(node), len(tree.prefixes[node])
                names = [name[start:] for name in tree.names[rows]]
                declared = getattr(tree.modules[node], method)
                declared = declared() if callable(declared) else declared
                if not isinstance(declared, Iterable):  # an option of that name
                    continue
                for item in [declared] if isinstance(declared, str) else declared:
                    if method == "no_weight_decay":
                        mask[rows] |= Names(names).matching(item)
                    else:
                        mask[rows] |= np.array([item in name for name in names], bool)
        return mask

    def _declaring(self, method: str) -> list[int]:
        """Return the nodes that have the method, from their class or as instances."""
        given = compress(count(), map(contains, map(vars, self.tree.modules), repeat(method)))
        return [*self.tree.nodes_of(lambda cls: hasattr(cls, method)), *given]

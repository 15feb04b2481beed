"""What each tensor is for."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import compress, count, repeat
from operator import contains

import numpy as np
from torch import nn

from .._model.globs import Names
from .._model.tree import Mask, Observation, Tree
from .._torch import CONVOLUTION
from .heads import Head, find_head
from .maps import TABLES, experts, layer_weights, matrices
from .own_pass import own_pass
from .refusing import unknown_head, unknown_hidden
from .stacks import Stack, find_stacks
from .words import words

_NORM = re.compile(r"(?:[a-z]*(?<!e)norm|normali[sz]ation|grn)")
# Next to "Norm" in a class's name, these make it another kind of layer: NormHead, LinearNorm, WeightNormConv.
_OTHER_AFTER = {"linear", "conv", "head", "embedding", "attention", "mlp", "proj", "block", "router", "classifier"}
_OTHER_BEFORE = {"linear", "conv", "weight", "spectral"}
_WEIGHTED = (nn.Linear, nn.Bilinear, CONVOLUTION, nn.Embedding, nn.EmbeddingBag)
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

    def __init__(self, tree: Tree, given: dict[str, Mask] | None = None, *, may_unfreeze: bool = False) -> None:
        """The roles in `given` are taken as they are, and the others build on them."""
        self.tree = tree
        self.names = Names(tree.names)
        self._given, self._may_unfreeze = given or {}, may_unfreeze
        vars(self).update(self._given)

    def seen(self, rows: Mask) -> Observation | str:
        """Return what the example shows, or else our own pass over these rows, or else why there is no pass."""
        return self.tree.observation or own_pass(self.tree, rows)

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
        return self.tables(self.tree.nodes_of(lambda cls: issubclass(cls, TABLES)))

    def tables(self, nodes: list[int]) -> Mask:
        mask = self.tree.nothing()
        for node in nodes:
            for row in self.tree.own_rows(node):
                mask[row] = self.tree.names[row] == self.tree.prefixes[node] + "weight"
        return mask

    @cached_property
    def found_head(self) -> Head:
        return Head(self._given["head"], "") if "head" in self._given else find_head(self.tree)

    @cached_property
    def head(self) -> Mask:
        if self.found_head.rows is None:
            raise unknown_head(self.tree, self.found_head.evidence)
        return self.found_head.rows

    @cached_property
    def hidden(self) -> Mask:
        tree = self.tree
        others = self.norm | self.embedding | self.head | self.bias | self.given("expert")
        left = (tree.ndims == 2) & ~tree.under_any_name(others)
        if tree.observation:
            return left & tree.observation.reached & (layer_weights(tree) | tree.observation.weights)
        # No class tells whether such a matrix is a linear map or a table.
        bare = left & matrices(tree) & ~layer_weights(tree) & (tree.requires_grad | self._may_unfreeze)
        if not bare.any():
            return left & layer_weights(tree)
        if isinstance(seen := self.seen(~tree.nothing()), str):
            raise unknown_hidden(tree, bare, left & layer_weights(tree), seen)
        return left & (layer_weights(tree) | seen.weights)

    @cached_property
    def expert(self) -> Mask:
        return experts(self.tree)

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

"""What each tensor is for."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import compress, count, repeat
from operator import contains

import numpy as np
from torch import nn

from .globs import Names
from .stacks import Stack, find_stacks
from .tree import Mask, Tree
from .wrappers import unwrap

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_NORM = re.compile(r"(?:[a-z]*(?<!e)norm|normali[sz]ation|grn)")
# Next to "Norm" in a class's name, these make it another kind of layer: NormHead, LinearNorm, WeightNormConv.
_OTHER_AFTER = {"linear", "conv", "head", "embedding", "attention", "mlp", "proj", "block", "router", "classifier"}
_OTHER_BEFORE = {"linear", "conv", "weight", "spectral"}
_WEIGHTED = (nn.Linear, nn.Bilinear, nn.modules.conv._ConvNd, nn.Embedding, nn.EmbeddingBag)
_BIAS = re.compile(r"(?:^|_)bias(?![a-z])")


def is_norm_class(cls: type) -> bool:
    if issubclass(cls, _WEIGHTED):
        return False
    for base in cls.__mro__:
        words = [word.lower() for word in _WORD.findall(base.__name__)]
        for index, word in enumerate(words):
            other = _OTHER_AFTER.intersection(words[index:]) or _OTHER_BEFORE.intersection(words[:index][-1:])
            if _NORM.fullmatch(word) and not other:
                return True
    return False


class Roles:
    """One mask over the tree's rows for each role, worked out when it is first asked for."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.names = Names(tree.names)

    def _nodes(self, test: Callable[[type], bool]) -> list[int]:
        return sorted(node for cls, nodes in self.tree.nodes_by_class.items() if test(cls) for node in nodes)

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
        return self.below(self._nodes(test))

    def with_attribute(self, name: str) -> Mask:
        return self.tree.mask(map(bool, map(getattr, self.tree.tensors, repeat(name), repeat(False))))

    @cached_property
    def stacks(self) -> list[Stack]:
        return find_stacks(self.tree)

    @cached_property
    def bias(self) -> Mask:
        last_names = [name.rpartition(".")[2] for name in self.tree.names]
        biases = set(filter(_BIAS.search, set(last_names)))
        return self.tree.mask(map(biases.__contains__, last_names)) & (self.tree.ndims <= 1)

    @cached_property
    def norm(self) -> Mask:
        return self._own(self._nodes(is_norm_class))

    @cached_property
    def embedding(self) -> Mask:
        return self.tables(self._nodes(lambda cls: issubclass(cls, (nn.Embedding, nn.EmbeddingBag))))

    def tables(self, nodes: list[int]) -> Mask:
        mask = self.tree.nothing()
        for node in nodes:
            for row in self.tree.own_rows(node):
                mask[row] = self.tree.names[row] == self.tree.prefixes[node] + "weight"
        return mask

    @cached_property
    def head(self) -> Mask:
        tree = self.tree
        if declared := {id(unwrap(module)) for module in self._declared_heads()}:
            return self.below([node for node, module in enumerate(tree.modules) if id(module) in declared])
        # The adapters that PEFT hangs on a layer are Linears too.
        closed = [block for stack in self.stacks if stack.is_named or not stack.is_simple for block in stack.blocks]
        closed += [child for node in tree.adapted for child in tree.children(node)]
        inside = self.below(closed)
        linears = self._nodes(lambda cls: issubclass(cls, nn.Linear))
        return self.below([node for node in linears if tree.own_rows(node) and not inside[tree.starts[node]]][-1:])

    def _declared_heads(self) -> Iterator[nn.Module]:
        """Asks the outermost modules that can say, since the model may be a member of a trainer's module."""
        methods = ("get_output_embeddings", "get_classifier")
        asked_until = 0
        for node in self._nodes(lambda cls: any(hasattr(cls, method) for method in methods)):
            if node < asked_until:
                continue
            asked_until = self.tree.after.get(node, node + 1)
            for method in methods:
                try:
                    found = getattr(self.tree.modules[node], method)()
                except (AttributeError, NotImplementedError):  # how transformers says "none"
                    continue
                for module in found if isinstance(found, (list, tuple)) else [found]:
                    if isinstance(module, nn.Module):
                        yield module

    @cached_property
    def hidden(self) -> Mask:
        return (self.tree.ndims == 2) & ~self.tree.under_any_name(self.norm | self.embedding | self.head)

    @cached_property
    def no_decay(self) -> Mask:
        tree = self.tree
        mask = (tree.ndims <= 1) | self.norm | self.with_attribute("_no_weight_decay")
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
        """The nodes that have the method, from their class or as instances."""
        given = compress(count(), map(contains, map(vars, self.tree.modules), repeat(method)))
        return [*self._nodes(lambda cls: hasattr(cls, method)), *given]

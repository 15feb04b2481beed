"""What each tensor is for."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import compress, count, repeat
from operator import contains
from typing import Any, NamedTuple

import numpy as np
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .._annotations import read_annotations
from .._errors import Problems, some
from .._torch import CONVOLUTION, own_children
from .._traverser import Mask, Observation, Tree
from .._wrappers import unwrap
from .example import with_twins
from .globs import Names
from .maps import TABLES, experts, is_transposed, layer_weights, matrices, output_width, words
from .own_pass import holders_of, own_pass
from .refusing import unknown_head, unknown_hidden
from .stacks import Stack, find_stacks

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
        class_words = words(base.__name__)
        for index, word in enumerate(class_words):
            other = _OTHER_AFTER.intersection(class_words[index:]) or _OTHER_BEFORE.intersection(
                class_words[:index][-1:]
            )
            if _NORM.fullmatch(word) and not other:
                return True
    return False


class Roles:
    """One mask over the tree's indices for each role, worked out when it is first asked for."""

    def __init__(self, tree: Tree, given: dict[str, Mask] | None = None, *, may_unfreeze: bool = False) -> None:
        """The roles in `given` are taken as they are, and the others build on them."""
        self.tree = tree
        self.names = Names(tree.names)
        self._given, self._may_unfreeze = given or {}, may_unfreeze
        vars(self).update(self._given)

    def seen(self, mask: Mask, *, may_miss: bool = False) -> Observation | str:
        """Return what the example shows, or else our own pass over these indices, or else why there is no pass."""
        return self.tree.observation or own_pass(self.tree, mask, may_miss=may_miss)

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
                mask[self.tree.indices(node)] = True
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
        for index in np.flatnonzero(mask & (self.tree.ndims > 1)).tolist():
            mask[index] = self._is_shaped_to_broadcast(index) or self._has_a_row_for_each_expert(index)
        return mask

    def _is_shaped_to_broadcast(self, index: int) -> bool:
        return sum(size > 1 for size in self.tree.shapes[index]) <= 1

    def _has_a_row_for_each_expert(self, index: int) -> bool:
        tree = self.tree
        beside = [tuple(tree.shapes[other]) for other in tree.own_indices(tree.owners[index])]
        return any(len(other) == 3 and tuple(tree.shapes[index]) in (other[:2], other[::2]) for other in beside)

    @cached_property
    def norm(self) -> Mask:
        return self._own(self.tree.nodes_of(is_norm_class))

    @cached_property
    def embedding(self) -> Mask:
        return self.tables(self.tree.nodes_of(lambda cls: issubclass(cls, TABLES)))

    def tables(self, nodes: list[int]) -> Mask:
        mask = self.tree.nothing()
        for node in nodes:
            for index in self.tree.own_indices(node):
                mask[index] = self.tree.names[index] == self.tree.prefixes[node] + "weight"
        return mask

    @cached_property
    def found_head(self) -> Head:
        return Head(self._given["head"], "") if "head" in self._given else find_head(self.tree)

    @cached_property
    def head(self) -> Mask:
        if self.found_head.indices is None:
            raise unknown_head(self.tree, self.found_head.evidence)
        return self.found_head.indices

    @cached_property
    def hidden(self) -> Mask:
        tree = self.tree
        others = self.norm | self.embedding | self.head | self.bias | self.given("expert")
        left = (tree.ndims == 2) & ~tree.under_any_name(others)
        if seen := tree.observation or self.found_head.seen:
            return left & tree.under_any_name(seen.reached) & (layer_weights(tree) | seen.weights)
        of_layers = left & layer_weights(tree)
        bare = left & ~of_layers & (tree.requires_grad | self._may_unfreeze)
        return of_layers | _maps_among(tree, bare, of_layers)

    @cached_property
    def expert(self) -> Mask:
        return experts(self.tree)

    @cached_property
    def no_decay(self) -> Mask:
        mask: Mask = (self.tree.ndims <= 1) | self.norm | self.declared_no_decay | self.bias
        for index in np.flatnonzero(~mask).tolist():
            name = f".{self.tree.names[index]}"
            if not name.endswith(".weight"):
                is_gain = self._is_shaped_to_broadcast(index) and _GAINS.intersection(words(name.rpartition(".")[2]))
                mask[index] = bool(is_gain) or name.endswith(_STATE_MATRICES)
        return mask

    @cached_property
    def declared_no_decay(self) -> Mask:
        tree, mask = self.tree, self.with_attribute("_no_weight_decay")
        for method in ("no_weight_decay", "no_weight_decay_keywords"):
            for node in self._declaring(method):
                indices, start = tree.indices(node), len(tree.prefixes[node])
                names = [name[start:] for name in tree.names[indices]]
                declared = getattr(tree.modules[node], method)
                declared = declared() if callable(declared) else declared
                if not isinstance(declared, Iterable):  # an option of that name
                    continue
                for item in [declared] if isinstance(declared, str) else declared:
                    if method == "no_weight_decay":
                        mask[indices] |= Names(names).matching(item)
                    else:
                        mask[indices] |= np.array([item in name for name in names], bool)
        return mask

    def _declaring(self, method: str) -> list[int]:
        """Return the nodes that have the method, from their class or as instances."""
        given = compress(count(), map(contains, map(vars, self.tree.modules), repeat(method)))
        return [*self.tree.nodes_of(lambda cls: hasattr(cls, method)), *given]


def _maps_among(tree: Tree, bare: Mask, of_layers: Mask) -> Mask:
    """Return the bare tensors that a pass multiplies the data with. No class tells those from tables."""
    maps, unknown = tree.nothing(), bare & matrices(tree)

    def learn_from(seen: Observation) -> None:
        reached = bare & seen.reached
        like_maps, like_tables = (with_twins(tree, reached & kind) for kind in (seen.weights, ~seen.weights))
        by_twins = unknown & ~reached & (like_maps ^ like_tables)
        maps[(reached & seen.weights) | (by_twins & like_maps)] = True
        unknown[reached | by_twins] = False

    if bare.any() and not isinstance(seen := own_pass(tree, bare, may_miss=True), str):
        learn_from(seen)
    while unknown.any():  # the module that has the next one may run by itself
        first = unknown & (np.cumsum(unknown) == 1)
        if isinstance(seen := own_pass(tree, first), str):
            raise unknown_hidden(tree, bare & matrices(tree), of_layers, seen)
        learn_from(seen)
        unknown[first] = False  # a frozen copy need not be reached
    return maps


# The role `head`: seen in the example, declared, seen in our own pass, tagged, or else refused.


HEAD_TAG = "head"
# The tensors that an earlier plan has found in a head that trains. If they are frozen now, that was on purpose.
_TRAINED_HEADS = WeakIdKeyDictionary()


class Head(NamedTuple):
    indices: Mask | None  # None if it is not known
    evidence: str  # or else why it is not
    seen: Observation | None = None  # the pass that has shown it


def find_head(tree: Tree) -> Head:
    if not matrices(tree).any():
        return Head(tree.nothing(), "the model has no layers")
    head = _seen(tree, tree.observation, "the example") if tree.observation else Head(None, "")
    if head.indices is None:
        head = _declared(tree) or head
    if head.indices is None and not tree.observation:
        seen = own_pass(tree, ~tree.nothing())
        head = Head(None, seen) if isinstance(seen, str) else _seen(tree, seen, "a pass on the meta device")
    if head.indices is None:
        head = _tagged(tree) or head
    if head.indices is not None:
        _TRAINED_HEADS.update(
            {tree.tensors[index]: True for index in np.flatnonzero(head.indices & tree.requires_grad)}
        )
    return head


def _seen(tree: Tree, seen: Observation, where: str) -> Head:
    if frozen := _frozen_behind_trained(tree, seen.head):
        return Head(None, f"{some(frozen, 3)} gives an output but is frozen, so it may be a constant behind the head")
    return Head(seen.head, f"it gives an output in {where}", seen)


def _frozen_behind_trained(tree: Tree, head: Mask) -> list[str]:
    if tree.adapted or not tree.requires_grad.any():  # all was frozen at one stroke
        return []
    indices = np.flatnonzero(head & matrices(tree) & ~tree.requires_grad).tolist()
    indices = [
        index for index in indices if not tree.suffixes.get(index, "").startswith(":g")
    ]  # as DINO fixes a magnitude
    return [tree.stored_names[index] for index in indices if tree.tensors[index] not in _TRAINED_HEADS]


def _declared(tree: Tree) -> Head | None:
    for node in holders_of(tree, ~tree.nothing()):
        for find, evidence in (
            (_outside_base_model, "it is the only layer outside base_model"),
            (_classifiers, "get_classifier() gives it"),
        ):
            if layers := find(tree, node):
                return Head(_indices_of(tree, layers), evidence)
        if layers := _last_in_sequence(tree, node):
            indices = _indices_of(tree, layers)
            return (
                None if _frozen_behind_trained(tree, indices) else Head(indices, "it is the last layer of a Sequential")
            )
    return None


def _outside_base_model(tree: Tree, node: int) -> list[int]:
    """Return the layer that a model of transformers has beside its body, if it has just one."""
    model: Any = tree.modules[node]
    body = getattr(model, "base_model_prefix", None)
    if body not in own_children(model) or matrices(tree)[tree.own_indices(node)].any():
        return []
    beside = [
        child for child in tree.children(node) if tree.component_name(child) in own_children(model).keys() - {body}
    ]
    layers = [layer for child in beside for layer in _layers_in(tree, child)]
    return layers if len(layers) == 1 and _is_linear(tree, layers[0]) else []


def _classifiers(tree: Tree, node: int) -> list[int]:
    """Return what timm's `get_classifier` gives, if each is one layer and no other layer has its width."""
    model: Any = tree.modules[node]
    if not hasattr(model, "pretrained_cfg") or not hasattr(
        type(model), "get_classifier"
    ):  # elsewhere it may mean anything
        return []
    given = model.get_classifier()
    given = [unwrap(layer) for layer in (given if isinstance(given, (list, tuple)) else [given]) if layer is not None]
    found = [_layers_in(tree, inner) for inner, module in enumerate(tree.modules) if module in given]
    if not found or any(len(layers) != 1 or not _is_linear(tree, layers[0]) for layers in found):
        return []
    layers, weights = [layers[0] for layers in found], layer_weights(tree)
    is_theirs = _indices_of(tree, layers)
    theirs, others = (
        {output_width(tree, index) for index in np.flatnonzero(weights & side).tolist()}
        for side in (is_theirs, ~is_theirs)
    )
    return [] if theirs & others else layers


def _last_in_sequence(tree: Tree, node: int) -> list[int]:
    if type(tree.modules[node]).forward is not nn.Sequential.forward:
        return []
    last = [child for child in tree.children(node) if _layers_in(tree, child)][-1:]
    return last if not last or _is_linear(tree, last[0]) else _last_in_sequence(tree, last[0])


def _layers_in(tree: Tree, node: int) -> list[int]:
    """Return the modules in or below one that have a matrix. An adapter counts with its layer."""
    if node in tree.adapted:
        return [node]
    has_matrix = any(sum(size > 1 for size in tree.shapes[index]) > 1 for index in tree.own_indices(node))
    itself = [node] if has_matrix or isinstance(tree.modules[node], (nn.Linear, CONVOLUTION, *TABLES)) else []
    return itself + [layer for child in tree.children(node) for layer in _layers_in(tree, child)]


def _is_linear(tree: Tree, node: int) -> bool:
    return isinstance(module := tree.modules[node], (nn.Linear, CONVOLUTION)) or is_transposed(type(module))


def _indices_of(tree: Tree, layers: list[int]) -> Mask:
    indices = tree.nothing()
    for layer in layers:
        indices[tree.indices(layer) if layer in tree.adapted else tree.own_indices(layer)] = True
    return indices


def _tagged(tree: Tree) -> Head | None:
    annotations = read_annotations(tree, Problems())
    has_tag = [
        any(HEAD_TAG in tag.names for tag in annotations.chain(number)) for number in range(len(annotations.tags))
    ]
    return Head(np.array(has_tag)[annotations.nearest], f'the tag "{HEAD_TAG}" covers it') if any(has_tag) else None

"""What the class of a layer, and the words in a name, tell of a tensor."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

import numpy as np
from torch import nn

from .._helpers import by_class
from .._torch import CONVOLUTION
from .._traverser import Mask, Tree
from .._wrappers import class_of, lineage

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


@functools.lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """Split a name into lower-case words: `lm_head2` and `LMHead` both give `lm`, `head`."""
    return tuple(word.lower() for word in _WORD.findall(name))


class Vocabulary:
    """`name in vocabulary` holds if one of its patterns matches whole words of the name, in a row."""

    def __init__(self, patterns: str) -> None:
        self._search = re.compile(rf"(?<![a-z])(?:{'|'.join(patterns.split())})(?![a-z])").search

    def __contains__(self, name: object) -> bool:
        return bool(self._search("_".join(words(name))))


# What the class of a layer tells of its tensors.


TABLES = (nn.Embedding, nn.EmbeddingBag)
_MAPS = (nn.Linear, nn.Bilinear, CONVOLUTION, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
_EXPERTS = Vocabulary("experts? moe mo_e")
# Tensors that are added to the data or joined to it, also where they lie among experts.
_ADDED = Vocabulary("tokens? pos positions? positional [a-z]*embed(s|ding|dings)? quer(y|ies) bias(es)? tables? scale")
_INPUTS_FIRST = {("transformers", "Llama4TextExperts"), ("transformers", "GptOssExperts")}
_INTERLEAVED = {("transformers", "GptOssExperts")}


@by_class
def is_transposed(cls: type) -> bool:
    """Return whether a class's weight has the shape (inputs, outputs), as that of transformers' Conv1D does."""
    return ("transformers", "Conv1D") in lineage(cls)


@by_class
def is_map_class(cls: type) -> bool:
    return issubclass(cls, _MAPS) or is_transposed(cls)


def layer_weights(tree: Tree) -> Mask:
    """Return the weights of Linears, convolutions and torch's other linear maps."""
    mask = tree.nothing()
    for node in tree.nodes_of(is_map_class):
        for index in tree.own_indices(node):
            mask[index] = "weight" in tree.names[index].rpartition(".")[2]
    return mask & (tree.ndims >= 2)


def matrices(tree: Tree) -> Mask:
    """Return the tensors that extend in two dimensions or more. A token of the shape (1, 1, width) does not."""
    is_matrix = {shape: sum(size > 1 for size in shape) > 1 for shape in set(tree.shapes)}
    return tree.mask(map(is_matrix.__getitem__, tree.shapes)) | layer_weights(tree)


def output_width(tree: Tree, index: int) -> int:
    """Return how many features or channels a weight gives."""
    module, shape = tree.modules[tree.owners[index]], tree.shapes[index]
    if isinstance(module, CONVOLUTION):
        return module.out_channels
    is_bare = not tree.names[index].endswith("weight")  # and so most often used as `x @ matrix`
    return shape[-1] if is_bare or is_transposed(type(module)) else shape[0]


def experts(tree: Tree) -> Mask:
    """Return the 3-D tensors outside convolutions that are called experts, or have a router with one output each."""
    mask = tree.nothing()
    for index in np.flatnonzero(tree.ndims == 3).tolist():
        cls, segments = class_of(tree.modules[tree.owners[index]]), tree.names[index].split(".")
        if min(tree.shapes[index]) > 1 and not is_map_class(cls) and segments[-1] not in _ADDED:
            mask[index] = f"{'.'.join(segments[-3:])} {cls.__name__}" in _EXPERTS or _has_router(tree, index)
    return mask


def _has_router(tree: Tree, index: int) -> bool:
    around = ".".join(tree.names[index].split(".")[:-2])
    return any(
        tree.names[other].startswith(around)
        and tree.ndims[other] == 2
        and tree.shapes[index][0] in tree.shapes[other]
        and not {"gate", "router", "gating"}.isdisjoint(tree.names[other][len(around) :].replace("_", ".").split("."))
        for other in range(max(index - 8, 0), min(index + 9, len(tree)))
    )


class Outputs(NamedTuple):
    """Along which dimension a tensor has its layer's outputs."""

    kind: str | None  # "kernel" of a convolution, "stack" of matrices, or None for a matrix or a vector
    rows_dim: int
    split_dim: int | None  # None where the model does not tell. In a stack it counts from the end.
    is_interleaved: bool = False  # a gate's outputs and the values' take turns


def outputs_of(tree: Tree, index: int) -> Outputs:
    module, ndim = tree.modules[tree.owners[index]], len(tree.shapes[index])
    bases, attributes = lineage(type(module)), vars(module)
    if ndim > 3 or (ndim == 3 and (isinstance(module, CONVOLUTION) or "kernel_size" in attributes)):
        dim = int(attributes.get("transposed") is True)
        return Outputs("kernel", dim, dim)
    # transformers marks its fused experts with these two attributes.
    is_inputs_first = True if bases & _INPUTS_FIRST else attributes.get("is_transposed")
    takes_turns = bool(bases & _INTERLEAVED) or attributes.get("is_concatenated") is False
    is_interleaved = takes_turns and "gate_up" in tree.names[index].rpartition(".")[2]
    if ndim == 3:
        return Outputs("stack", 0, {True: -1, False: -2}.get(is_inputs_first), is_interleaved)
    if ndim == 2 and is_inputs_first is not None and tree.names[index].endswith("bias"):  # one row for each expert
        return Outputs(None, 0, 1, is_interleaved)
    dim = int(ndim == 2 and is_transposed(type(module)))
    return Outputs(None, dim, dim)


def with_rows_in_columns(tree: Tree) -> frozenset[int]:
    """Return the tree's indices whose tensors have their outputs in dimension 1."""
    nodes = tree.nodes_of(lambda cls: is_transposed(cls) or issubclass(cls, CONVOLUTION))
    return frozenset(index for node in nodes for index in tree.own_indices(node) if outputs_of(tree, index).rows_dim)

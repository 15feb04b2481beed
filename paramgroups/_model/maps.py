"""Which tensors are the weights of linear maps, and which are tables or stacks of experts."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from torch import nn

from .._memo import by_class
from .tree import Mask, Tree
from .words import EXPERTS, MATRIX, TABLE, TOKEN, words
from .wrappers import class_of, lineage

CONVOLUTION = nn.modules.conv._ConvNd
_LOOKUPS = (nn.Embedding, nn.EmbeddingBag)
_MAPS = (nn.Linear, nn.Bilinear, CONVOLUTION, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)


@by_class
def is_transposed(cls: type) -> bool:
    """Return whether a class's weight has the shape (inputs, outputs), as that of transformers' Conv1D does."""
    return ("transformers", "Conv1D") in lineage(cls)


@by_class
def is_map_class(cls: type) -> bool:
    return issubclass(cls, _MAPS) or is_transposed(cls)


class Maps:
    def __init__(self, tree: Tree, norm: Mask) -> None:
        self._tree = tree
        self.weights = tree.nothing()  # of linear maps and convolutions
        self.unsure = tree.nothing()  # bare matrices of which neither class nor name tells
        known: dict[tuple[type, str, str], bool | None] = {}
        rows = np.flatnonzero((tree.ndims >= 2) & ~norm)
        for row, node in zip(rows.tolist(), tree.owners[rows].tolist()):
            cls, name = type(tree.modules[node]), tree.names[row][len(tree.prefixes[node]) :]
            if name == "weight" and is_map_class(cls):
                self.weights[row] = True
                continue
            key = class_of(tree.modules[node]), tree.component_name(node, numbers=False), name
            if key not in known:
                known[key] = _is_weight(*key)
            shape = tree.shapes[row]
            if known[key] is None:
                self.unsure[row] = len(shape) == 2 and 1 not in shape
            else:
                self.weights[row] = known[key]
        if seen := tree.observation:  # it outranks the names, but the class of a layer is no guess
            is_of_layer = tree.mask(is_map_class(type(tree.modules[node])) for node in tree.owners.tolist())
            judged = seen.reached & (tree.ndims >= 2) & ~norm & ~(is_of_layer & self.weights)
            self.weights[judged], self.unsure[seen.reached] = seen.weights[judged], False

    def widths(self, row: int) -> tuple[int, int]:
        """Return how many features or channels a weight takes, and how many it gives."""
        module, shape = self._tree.modules[self._tree.owners[row]], self._tree.shapes[row]
        if isinstance(module, CONVOLUTION):
            return module.in_channels, module.out_channels
        is_bare = not self._tree.names[row].endswith("weight")  # and so most often used as `x @ matrix`
        return (shape[-2], shape[-1]) if is_bare or is_transposed(type(module)) else (shape[1], shape[0])

    @cached_property
    def experts(self) -> Mask:
        """3-D tensors outside convolutions that are called experts, or have a router with one output for each."""
        tree, mask = self._tree, self._tree.nothing()
        for row in np.flatnonzero(tree.ndims == 3).tolist():
            node = int(tree.owners[row])
            cls, name = class_of(tree.modules[node]), tree.names[row]
            if min(tree.shapes[row]) > 1 and not is_map_class(cls):
                path, _, last = name.rpartition(".")
                called = f"{'.'.join(name.split('.')[-3:])} {cls.__name__}" in EXPERTS
                mask[row] = last not in TABLE and last not in TOKEN and (called or self._has_router(row, path))
        return mask

    def _has_router(self, row: int, path: str) -> bool:
        tree = self._tree
        around = path.rpartition(".")[0]
        return any(
            tree.names[other].startswith(around)
            and tree.ndims[other] == 2
            and tree.shapes[row][0] in tree.shapes[other]
            and not {"gate", "router", "gating"}.isdisjoint(
                tree.names[other][len(around) :].replace("_", ".").split(".")
            )
            for other in range(max(row - 8, 0), min(row + 9, len(tree)))
        )


def _is_weight(cls: type, module: str, name: str) -> bool | None:
    """Return whether a tensor of two dimensions or more belongs to a linear map, or None where nothing tells."""
    if issubclass(cls, _LOOKUPS):
        return False
    if issubclass(cls, (nn.ParameterList, nn.ParameterDict)) or name == "weight":
        if name == "weight" and (is_map_class(cls) or words(cls.__name__)[-1:] == ("linear",)):
            return True
        # The tensor's own name says nothing.
        name = f"{module} {cls.__name__} weight" if name == "weight" else f"{module} {name}"
        return False if name in TOKEN or name in TABLE else name in MATRIX or None
    if name in MATRIX and "bias" not in name:
        return True
    return False if name in TOKEN or name in TABLE else None

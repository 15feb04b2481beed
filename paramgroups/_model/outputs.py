"""Along which dimension a tensor has its layer's outputs."""

from __future__ import annotations

from typing import NamedTuple

from .maps import CONVOLUTION, is_transposed
from .tree import Tree
from .wrappers import lineage

_INPUTS_FIRST = {("transformers", "Llama4TextExperts"), ("transformers", "GptOssExperts")}
_INTERLEAVED = {("transformers", "GptOssExperts")}


class Outputs(NamedTuple):
    kind: str | None  # "kernel" of a convolution, "stack" of matrices, or None for a matrix or a vector
    rows_dim: int
    split_dim: int | None  # None where the model does not tell. In a stack it counts from the end.
    is_interleaved: bool = False  # a gate's outputs and the values' take turns


def outputs_of(tree: Tree, row: int) -> Outputs:
    module, ndim = tree.modules[tree.owners[row]], len(tree.shapes[row])
    bases, attributes = lineage(type(module)), vars(module)
    if ndim > 3 or (ndim == 3 and (isinstance(module, CONVOLUTION) or "kernel_size" in attributes)):
        dim = int(attributes.get("transposed") is True)
        return Outputs("kernel", dim, dim)
    # transformers marks its fused experts with these two attributes.
    is_inputs_first = True if bases & _INPUTS_FIRST else attributes.get("is_transposed")
    takes_turns = bool(bases & _INTERLEAVED) or attributes.get("is_concatenated") is False
    is_interleaved = takes_turns and "gate_up" in tree.names[row].rpartition(".")[2]
    if ndim == 3:
        return Outputs("stack", 0, {True: -1, False: -2}.get(is_inputs_first), is_interleaved)
    if ndim == 2 and is_inputs_first is not None and tree.names[row].endswith("bias"):  # one row for each expert
        return Outputs(None, 0, 1, is_interleaved)
    dim = int(ndim == 2 and is_transposed(type(module)))
    return Outputs(None, dim, dim)


def with_rows_in_columns(tree: Tree) -> frozenset[int]:
    """Return the tree's rows whose tensors have their outputs in dimension 1."""
    nodes = tree.nodes_of(lambda cls: is_transposed(cls) or issubclass(cls, CONVOLUTION))
    return frozenset(row for node in nodes for row in tree.own_rows(node) if outputs_of(tree, row).rows_dim)

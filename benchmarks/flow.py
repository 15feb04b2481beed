"""How data flows through a model, read from the autograd graph of a real forward pass.

It shares no code with the library, so that the library's verdicts can be held against it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_any_only, tree_map_only

# For each kind of linear map, the positions of the operands that may be its weight, the likeliest first.
_MAPS = {
    "Addmm": (2, 1),
    "Baddbmm": (2, 1),
    "Mm": (1, 0),
    "Bmm": (1, 0),
    "Mv": (0, 1),
    "GroupedMm": (1,),
    "Convolution": (1,),
    "Trilinear": (1,),
}
_LOOKUPS = ("Embedding", "EmbeddingBag", "Index", "IndexSelect", "Gather")
# What models return beside their results.
_NO_RESULT = re.compile(
    r"hidden_state|attention|cache|past_key|mems|_model_output|router|reference|feature_maps|state$"
)


@dataclass
class Flow:
    """Sets of tensors are integers, with one bit for each of `names`."""

    names: list[str]
    used: int = 0  # they reach an output
    weights: int = 0  # of linear maps and convolutions
    last: int = 0  # the weights that reach an output without passing another
    feeding: int = 0  # the weights whose result passes another
    upstream: dict[int, int] = field(default_factory=dict)  # by position: all that has been used when it is first used

    def named(self, bits: int) -> set[str]:
        return {name for position, name in enumerate(self.names) if bits >> position & 1}


@dataclass
class _Value:
    made_of: int = 0
    fresh: int = 0  # tensors that have not met the data yet
    is_data: bool = False
    last: int = 0


class WithoutValues(TorchDispatchMode):
    """Lets a model run on the meta device, by making up an answer wherever it asks for a value."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.__name__.partition(".")[0]
        if not tree_any_only(Tensor, lambda tensor: tensor.is_meta, (args, kwargs)):
            return function(*args, **kwargs)
        if name in ("_local_scalar_dense", "equal", "is_nonzero", "allclose"):
            return name == "equal" or (False if args[0].dtype == torch.bool else 1)
        if name == "_to_copy" and kwargs.get("device") == torch.device("cpu"):
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype, device="cpu")
        if name not in ("index", "index_put", "index_put_"):  # they take indices from the CPU, masks too
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        with mock.patch("torch.fx.experimental._config.meta_nonzero_assume_all_nonzero", True):
            return function(*args, **kwargs)


def results_in(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield from [output] * (output.grad_fn is not None)
    elif isinstance(output, Mapping):
        chosen = [value for key, value in output.items() if not _NO_RESULT.search(str(key))]
        yield from results_in(chosen or list(output.values())[:1])
    elif isinstance(output, (list, tuple)):
        for item in output:
            yield from results_in(item)


def trace(model: nn.Module, output: Any) -> Flow:
    """Inputs of floating point must have required gradients, or they cannot be told from constants."""
    named = dict(model.named_parameters())
    bit_of = {id(tensor): 1 << position for position, tensor in enumerate(named.values())}
    flow, values = Flow(list(named)), dict[Any, _Value]()
    of_linears = sum({bit_of.get(id(own.weight), 0) for own in model.modules() if isinstance(own, nn.Linear)})
    roots = [tensor.grad_fn for tensor in results_in(output)]
    for node in _in_order(roots):
        if hasattr(node, "variable"):
            bit = bit_of.get(id(node.variable), 0)
            values[node] = _Value(bit, bit, is_data=not bit)
        else:
            operands = [values.get(before, _Value()) for before, _ in node.next_functions]
            values[node] = _apply(flow, node, operands, of_linears)
    for root in roots:
        flow.used |= values[root].made_of
        flow.last |= values[root].last
    return flow


def _in_order(roots: list[Any]) -> list[Any]:
    seen, pending = set(roots), list(roots)
    while pending:
        for before, _ in pending.pop().next_functions:
            if before is not None and before not in seen:
                seen.add(before)
                pending.append(before)
    return sorted(seen, key=lambda node: -1 if hasattr(node, "variable") else node._sequence_nr())


def _apply(flow: Flow, node: Any, operands: list[_Value], of_linears: int) -> _Value:
    kind, value = re.sub(r"Backward\d*$", "", node.name()), _Value()
    for operand in operands:
        value.made_of |= operand.made_of
        value.fresh |= operand.fresh
        value.last |= operand.last
        value.is_data |= operand.is_data
    candidates = [operands[position] for position in _MAPS.get(kind, ())]
    weight = next((operand.made_of for operand in candidates if operand.made_of and not operand.is_data), 0)
    # A product of two of the model's tensors, as in a state-space kernel, maps no data. A Linear always does.
    if not value.is_data and not weight & of_linears and sum(bool(operand.made_of) for operand in candidates) > 1:
        weight = 0
    if not value.is_data and kind == "Mv":  # the power iteration of a spectral norm
        weight = 0
    if weight:
        flow.weights |= weight
        flow.feeding |= value.last
        value.last = weight
    value.is_data |= bool(weight) or kind in _LOOKUPS or kind.startswith(("NativeLayerNorm", "NativeBatchNorm"))
    while value.is_data and value.fresh:
        flow.upstream.setdefault(position := value.fresh.bit_length() - 1, value.made_of)
        value.fresh ^= 1 << position
    return value

"""`example`: what one forward pass shows of a model."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._errors import config_error
from .._torch import TorchDispatchMode, is_view, tensors_in, written_by
from .._traverser import Mask, Observation, Tree
from .keeping import Snapshot
from .maps import TABLES, layer_weights, output_width

# Follows the data through one forward pass, operator by operator. It needs no gradients and no values.


Bits = int  # a set of the model's tensors, with one bit for the first index of each

# For each kind of linear map, the positions of the operands that may be its weight, the likeliest first.
_MAPS = {
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "_addmm_activation"), (2, 1)),
    **dict.fromkeys(("mm", "bmm", "matmul", "linear", "_scaled_mm", "_int_mm", "_grouped_mm"), (1, 0)),
    **dict.fromkeys(("convolution", "_convolution", "conv1d", "conv2d", "conv3d", "conv_tbc", "_trilinear"), (1,)),
    **{"mv": (0, 1), "addmv": (1, 2), "deform_conv2d": (1,)},
}
_RECURRENT = ("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn", "_lstm_mps", "lstm", "gru", "rnn_tanh", "rnn_relu")
# Their result is data, also where their input is a learned constant.
_MAKE_DATA = ("embedding", "layer_norm", "batch_norm", "group_norm")
# What they return is still a layer's own result.
_KEEP_RESULT = ("cat", "stack", "clone", "_to_copy", "_unsafe_view", "masked_fill", "masked_fill_")
# They read only the shape of their first argument.
_BY_SHAPE = ("new_zeros", "new_ones", "new_empty", "new_full", "new_empty_strided")


@dataclass
class Value:
    """What is known of one tensor. Its views share this object, so that they see what is written into it."""

    made_of: Bits = 0
    fresh: Bits = 0  # the model's tensors in it that have not met the data yet
    last: Bits = 0  # the weights whose results have come here without passing another
    feeding: Bits = 0  # those of them that no `detach` has cut off
    direct: Bits = 0  # those of them whose results have only been reshaped, joined or given a bias
    beside_scores: Bits = 0  # the weights whose results have been added to a product of data with data
    modulated: Bits = 0  # the model's tensors that have only been scaled by data, as StyleGAN's kernels are
    is_product: bool = False  # of data with data, as the scores of attention are
    is_data: bool = False
    has_input: bool = False  # data without it comes from learned constants
    is_looked_up: bool = False  # rows of a 2-D table, such as relative positions, which are no linear map
    is_the_models: bool = False
    is_empty: bool = False  # no operator has written to it yet
    has_gap: bool = False  # something has read such a tensor, so code that we cannot see has filled it


class Tracer(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, bits: dict[Tensor, Bits], kept: Snapshot, of_layers: Bits) -> None:
        """Prepare a trace.

        `of_layers` has the weights of torch's own layers, whose result is data whatever their input.
        """
        super().__init__()
        self.weights: Bits = 0  # of linear maps
        self.opaque: Bits = 0  # bare tensors that went into an operator from outside torch
        self.attending: Bits = 0  # weights whose results are multiplied with each other
        self.scoring: Bits = 0  # weights whose results are added to such a product on its way to a softmax
        self.fed_by: dict[Bits, Bits] = {}  # for each use of a weight, the weights whose results it has got
        self.upstream: dict[int, Bits] = {}  # by index: all that had been used when the tensor first met the data
        self._of_layers, self._kept, self._met_input = of_layers, kept, 0
        self._shapes = {bit.bit_length() - 1: sorted(tensor.shape) for tensor, bit in bits.items()}  # by index
        self._known = WeakIdKeyDictionary()
        for tensor in kept.buffers:
            self._known[tensor] = Value()
        for tensor, bit in bits.items():
            self._known[tensor] = Value(bit, bit, is_the_models=True)

    def value_of(self, tensor: Tensor) -> Value:
        """Return what is known of a tensor. One that is neither the model's nor made in the pass is an input."""
        value: Value = self._known.setdefault(tensor, Value(is_data=True, has_input=True))
        return value

    def mark_input(self, tensor: Tensor) -> None:
        if not (value := self.value_of(tensor)).made_of:
            value.is_data = value.has_input = True

    def __torch_dispatch__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(function, "overloadpacket"):
            return self._higher_order(function, args, kwargs or {})
        name, written = function.overloadpacket.__name__, written_by(function, args, kwargs or {})
        for tensor in written:
            self._kept.before_write(tensor)
            self.value_of(tensor).is_empty = False
        result = function(*args, **kwargs or {})
        if is_view(function) and not written:
            value = self.value_of(args[0])
            for tensor in tensors_in(result):
                self._known[tensor] = replace(value, feeding=0) if name == "detach" and value.feeding else value
            return result
        if name in _MAPS and isinstance(operand := args[_MAPS[name][0]], Tensor):
            self._recognise_weight(operand)
        is_by_shape = name.endswith("_like") or name in _BY_SHAPE
        operands = [] if is_by_shape else list(map(self.value_of, tensors_in((args, kwargs))))
        value = self._combined(function, name, args, operands)
        for target in [target for target in map(self.value_of, written) if not target.is_the_models]:
            vars(target).update(vars(value))
        for tensor in tensors_in(result):
            if not any(tensor is changed for changed in written):
                # An index or a mask says which way the data goes, and is not itself the result of a layer.
                gone = {} if tensor.is_floating_point() or tensor.is_complex() else {"last": 0, "feeding": 0}
                is_empty = name.removeprefix("new_").startswith("empty") and bool(tensor.numel())
                self._known[tensor] = Value(**{**vars(value), **gone, "is_empty": is_empty})
        return result

    def _higher_order(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Follow the branch that `torch.cond` takes. Any other such operator counts as one."""
        if function.name() == "cond":
            predicate, if_true, if_false, operands = args
            branch = if_true if predicate else if_false
            with self:
                return branch(*operands)
        result = function(*args, **kwargs)
        name = "scaled_dot_product" if function.name() == "flex_attention" else function.name()
        value = self._combined(function, name, args, list(map(self.value_of, tensors_in((args, kwargs)))))
        for tensor in tensors_in(result):
            self._known[tensor] = replace(value)
        return result

    def _combined(self, function: Any, name: str, args: tuple[Any, ...], operands: list[Value]) -> Value:
        value = Value()
        for operand in operands:
            value.made_of |= operand.made_of
            value.fresh |= operand.fresh
            value.last |= operand.last
            value.feeding |= operand.feeding
            value.is_data |= operand.is_data
            value.has_input |= operand.has_input
            value.has_gap |= operand.has_gap or operand.is_empty
        is_lookup = name in ("index", "index_select") and args[0].ndim == 2 and bool(operands[0].made_of)
        value.is_looked_up = not value.is_data and (is_lookup or any(operand.is_looked_up for operand in operands))
        if name in _KEEP_RESULT or (name in ("add", "add_") and sum(operand.is_data for operand in operands) == 1):
            value.direct = union(operand.direct for operand in operands)
        if name == "mul" and value.is_data:
            value.modulated = value.fresh | union(operand.modulated for operand in operands)
        is_foreign = function.namespace != "aten"
        weight = self._weight_of(name, args, operands) or (value.fresh & self._of_layers if is_foreign else 0)
        if weight and (value.is_data or weight & self._of_layers):  # else it is a weight that is made of others
            self.weights |= weight
            self._met_input |= weight if value.has_input else 0
            self.fed_by[weight] = self.fed_by.get(weight, 0) | value.feeding | (weight if name in _RECURRENT else 0)
            value.last = value.feeding = value.direct = weight
            value.is_data = True
        elif name in _MAPS or "scaled_dot_product" in name:
            self.attending |= value.last
            self.scoring |= union(mask.last for mask in operands[3:])
            value.is_product = name in _MAPS
        elif is_foreign:
            self.opaque |= value.fresh
        elif name.endswith("softmax"):
            self.scoring |= operands[0].beside_scores
        elif any(operand.is_product for operand in operands):
            added = [operand.last for operand in operands if not operand.is_product and name in ("add", "add_")]
            value.is_product, value.beside_scores = (
                True,
                union([*added, *(operand.beside_scores for operand in operands)]),
            )
        if not value.fresh & self._of_layers or name.startswith("embedding"):  # else it standardises a weight
            value.is_data |= name.lstrip("_").removeprefix("native_").startswith(_MAKE_DATA)
        if value.is_data:
            meets_data = any(operand.is_data for operand in operands)  # else a learned constant is the input
            for operand in operands:
                for index in indices_in(operand.fresh):
                    self.upstream.setdefault(index, value.made_of if meets_data else operand.made_of)
            value.fresh = 0
        return value

    def _recognise_weight(self, tensor: Tensor) -> None:
        """Take a tensor for a layer's weight if it is made of that without any input, and has its shape.

        A spectral norm, for one, makes it by products that have looked like uses of the layer.
        """
        value = self.value_of(tensor)
        made_of = indices_in(value.made_of & self._of_layers) if value.is_data and not value.has_input else []
        if sorted(tensor.shape) in [self._shapes[index] for index in made_of]:
            for index in indices_in(value.made_of & ~self._met_input):
                self.upstream.pop(index, None)
            for weight in [weight for weight in self.fed_by if weight & value.made_of]:
                self.fed_by[weight] &= ~value.made_of
            self._known[tensor] = Value(value.made_of, value.made_of)

    def _weight_of(self, name: str, args: tuple[Any, ...], operands: list[Value]) -> Bits:
        if name in _RECURRENT:
            return union(operand.made_of for operand in operands if not operand.is_data)
        candidates = [self.value_of(args[place]) for place in _MAPS.get(name, ()) if isinstance(args[place], Tensor)]
        if name == "convolution" and candidates[0].modulated:
            return candidates[0].modulated
        return next(
            (
                operand.made_of
                for operand in candidates
                if operand.made_of and not operand.is_data and not operand.is_looked_up
            ),
            0,
        )


def union(sets: Iterable[Bits]) -> Bits:
    found = 0
    for bits in sets:
        found |= bits
    return found


def indices_in(bits: Bits) -> list[int]:
    """Return the positions of the set bits, in rising order."""
    indices = []
    while bits:
        indices.append(index := bits.bit_length() - 1)
        bits ^= 1 << index
    return indices[::-1]


Example = Callable[[], Any]
_DEEPEST = 16  # levels of the outputs that are looked into


def with_example(tree: Tree, example: Example | None) -> Tree:
    """Run the user's example, if there is one, and return the tree with its observation."""
    if example is None:
        return tree
    if not callable(example) or isinstance(example, nn.Module):
        text = f"found a {type(example).__name__}. Pass a function that runs the model, such as lambda: model(batch)."
        raise config_error([("example", text)])
    tree.observation = observe(tree, example)
    return tree


def observe(tree: Tree, example: Example) -> Observation:
    """Return what one call of `example` shows. The model is left as it was."""
    tracer, outputs = _trace(tree, example)
    values = [tracer.value_of(tensor) for tensor in outputs]
    used = union(value.made_of for value in values)
    if not used:
        cause = "no tensor of this model reaches its outputs" if outputs else "it returned no tensor"
        remedy = "Run this very model, before FSDP shards it, and return the outputs."
        raise config_error([("example", f"{cause}. {remedy}")])
    if any(value.has_gap for value in values):
        text = (
            "runs a kernel from outside torch, such as Triton's, which hides the way of the data. Plan with that "
            "kernel switched off, as it is on the CPU, or leave the example out and write roles and layers."
        )
        raise config_error([("example", text)])
    feeding = union(before for weight, before in tracer.fed_by.items() if weight & used)
    last, direct = union(value.last for value in values), union(value.direct for value in values)
    reached, weights = _mask(tree, used & ~(tracer.opaque & ~tracer.weights)), _mask(tree, tracer.weights & used)
    # A bare table of relative positions multiplies the queries as further keys would.
    is_bare = tree.mask(not name.endswith("weight") for name in tree.names)
    weights &= ~(is_bare & _mask(tree, tracer.scoring & tracer.attending))
    head = _head(tree, tracer, last, direct, feeding)
    _fill_in_twins(tree, reached, weights, head)
    feeders = {index: before for weight, before in tracer.fed_by.items() for index in indices_in(weight)}
    attending = _mask(tree, tracer.attending)
    return Observation(tree.stored_names, reached, weights, head, attending, tracer.upstream, feeders)


def _trace(tree: Tree, example: Example) -> tuple[Tracer, list[Tensor]]:
    modules = {inner for module in tree.modules for inner in module.modules()}
    kept = Snapshot(modules, tree.tensors, with_weights=False)
    bits = {tensor: 1 << index for tensor, index in zip(tree.tensors, tree.first_indices.tolist())}
    tracer = Tracer(bits, kept, union(map(bits.__getitem__, compress(tree.tensors, layer_weights(tree)))))
    depth = 0

    def enter(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        nonlocal depth
        depth += 1
        if depth == 1:  # an input that the example has made itself would look like a constant
            for tensor in _tensors_in((args, kwargs)):
                tracer.mark_input(tensor)

    def leave(*_: object) -> None:
        nonlocal depth
        depth -= 1

    with ExitStack() as stack:
        stack.callback(kept.restore)
        kept.clear_gradients()
        for module in [module for module in modules if not isinstance(module, torch.jit.ScriptModule)]:
            stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(leave, always_call=True))
        # torch's fast path for Transformers does a whole layer in one operator.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"), tracer:
                outputs = list(_tensors_in(example()))
        except Exception as error:
            text = f"raised {type(error).__name__}: {error}. Nothing was changed. Correct it, or leave it out."
            raise config_error([("example", text)]) from error
    return tracer, outputs


def _tensors_in(value: object, depth: int = 0, seen: dict[int, Any] | None = None) -> Iterator[Tensor]:
    """Look into any nesting, also of dataclasses and of objects such as torch's distributions."""
    items: Iterable[object] = ()
    seen = {} if seen is None else seen  # it holds them, so that no id is used again
    if id(value) in seen:
        return
    seen[id(value)] = value
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        items = value.values()
    elif isinstance(value, (list, tuple, set)):
        items = value
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif not isinstance(value, (nn.Module, type)) and not callable(value) and depth < 4:
        items = getattr(value, "__dict__", {}).values()
    if depth < _DEEPEST:
        for item in items:
            yield from _tensors_in(item, depth + 1, seen)


def _mask(tree: Tree, bits: Bits) -> Mask:
    mask = tree.nothing()
    mask[list(indices_in(bits))] = True
    return mask[tree.first_indices]


def _head(tree: Tree, tracer: Tracer, last: Bits, direct: Bits, feeding: Bits) -> Mask:
    """Return the layers that reach an output and feed no other layer, and those whose output such a layer refines."""
    # The last of a series that all add to one stream, as a Transformer's blocks do, is no head.
    series = {_pattern(tree, index) for index in indices_in(last & feeding & ~direct)}
    indices = [index for index in indices_in(last & ~feeding) if _pattern(tree, index) not in series]
    # A result with the width of the model's inside is a hidden state.
    inner = {output_width(tree, index) for index in indices_in(feeding & ~direct)}
    widths = {output_width(tree, index) for index in indices} - inner
    indices += [index for index in indices_in(direct & feeding) if output_width(tree, index) in widths]
    # A network in which nothing trains, beside one that does, is a teacher.
    trainable = union(1 << index for index in tree.first_indices[tree.requires_grad].tolist())
    indices = [index for index in indices if tracer.upstream.get(index, 0) & trainable] or indices
    mask = tree.nothing()
    for index in indices:
        # A head that is tied to an embedding goes by the name of its own layer.
        names = tree.ties.get(index, [index])
        for name in [name for name in names if not isinstance(tree.modules[tree.owners[name]], TABLES)] or names:
            mask[_layer_of(tree, name)] = True
    return mask


def _fill_in_twins(tree: Tree, reached: Mask, weights: Mask, head: Mask) -> None:
    """Give a tensor that the pass has left out, such as an idle expert, what all its twins have got."""
    twins: dict[tuple[str, tuple[int, ...]], list[int]] = {}
    for index in range(len(tree)) if not reached.all() else ():
        twins.setdefault(_outline(tree, index), []).append(index)
    for indices in twins.values():
        verdicts = {(weights[index], head[index]) for index in indices if reached[index]}
        if len(verdicts) == 1:
            reached[indices], (weights[indices], head[indices]) = True, verdicts.pop()


def with_twins(tree: Tree, mask: Mask) -> Mask:
    outlines = [_outline(tree, index) for index in range(len(tree))]
    return tree.mask(map(set(compress(outlines, mask)).__contains__, outlines))


def _outline(tree: Tree, index: int) -> tuple[str, tuple[int, ...]]:
    """Return what is equal for twins. They have the same shape, and names that differ only in their numbers."""
    return _pattern(tree, index), tree.shapes[index]


def _pattern(tree: Tree, index: int) -> str:
    return re.sub(r"\d+", "", tree.names[index])


def _layer_of(tree: Tree, index: int) -> slice:
    """Return the indices of a weight's layer, with its bias and its adapters. A bare matrix is a layer by itself."""
    node = int(tree.owners[index])
    adapted = [other for other in tree.adapted if other <= node < tree.after.get(other, other + 1)]
    of_module = tree.own_indices(node)
    if adapted:
        return tree.indices(min(adapted))
    is_one_layer = tree.names[index].rpartition(".")[2] == "weight"
    return slice(of_module.start, of_module.stop) if is_one_layer else slice(index, index + 1)

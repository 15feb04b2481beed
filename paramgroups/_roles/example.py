"""`example`: what one forward pass shows of a model."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import config_error
from .._model.tree import Mask, Observation, Tree
from .keeping import Snapshot
from .maps import TABLES, layer_weights, output_width
from .tracing import Bits, Tracer, rows_in, union

Example = Callable[[], Any]
_DEEPEST = 16  # levels of the outputs that are looked into


def observed(tree: Tree, example: Example | None) -> Tree:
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
    head = _head(tree, tracer, last, direct, feeding)
    _fill_in_twins(tree, reached, weights, head)
    feeders = {row: before for weight, before in tracer.fed_by.items() for row in rows_in(weight)}
    attending = _mask(tree, tracer.attending)
    return Observation(tree.stored_names, reached, weights, head, attending, tracer.upstream, feeders)


def _trace(tree: Tree, example: Example) -> tuple[Tracer, list[Tensor]]:
    modules = {inner for module in tree.modules for inner in module.modules()}
    kept = Snapshot(modules, tree.tensors, with_weights=False)
    bits = {tensor: 1 << row for tensor, row in zip(tree.tensors, tree.first_rows.tolist())}
    tracer = Tracer(bits, kept, union(map(bits.__getitem__, compress(tree.tensors, layer_weights(tree)))))
    depth = 0

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal depth
        depth += 1
        if depth == 1:  # an input that the example has made itself would look like a constant
            for tensor in _tensors_in((args, kwargs)):
                tracer.mark_input(tensor)

    def leave(*_: Any) -> None:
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


def _tensors_in(value: Any, depth: int = 0, seen: dict[int, Any] | None = None) -> Iterator[Tensor]:
    """Look into any nesting, also of dataclasses and of objects such as torch's distributions."""
    items: Any = ()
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
    mask[list(rows_in(bits))] = True
    return mask[tree.first_rows]


def _head(tree: Tree, tracer: Tracer, last: Bits, direct: Bits, feeding: Bits) -> Mask:
    """Return the layers that reach an output and feed no other layer, and those whose output such a layer refines."""
    # The last of a series that all add to one stream, as a Transformer's blocks do, is no head.
    series = {_pattern(tree, row) for row in rows_in(last & feeding & ~direct)}
    rows = [row for row in rows_in(last & ~feeding) if _pattern(tree, row) not in series]
    widths = {output_width(tree, row) for row in rows}
    rows += [row for row in rows_in(direct & feeding) if output_width(tree, row) in widths]
    # A network in which nothing trains, beside one that does, is a teacher.
    trainable = union(1 << row for row in tree.first_rows[tree.requires_grad].tolist())
    rows = [row for row in rows if tracer.upstream.get(row, 0) & trainable] or rows
    mask = tree.nothing()
    for row in rows:
        # A head that is tied to an embedding goes by the name of its own layer.
        names = tree.ties.get(row, [row])
        for name in [name for name in names if not isinstance(tree.modules[tree.owners[name]], TABLES)] or names:
            mask[_layer_of(tree, name)] = True
    return mask


def _fill_in_twins(tree: Tree, reached: Mask, weights: Mask, head: Mask) -> None:
    """Give a tensor that the pass has left out what all its twins have got, as for a dropped block or an idle expert.

    Twins have the same shape, and names that differ only in their numbers.
    """
    twins: dict[tuple[str, tuple[int, ...]], list[int]] = {}
    for row in range(len(tree)) if not reached.all() else ():
        twins.setdefault((_pattern(tree, row), tree.shapes[row]), []).append(row)
    for rows in twins.values():
        verdicts = {(weights[row], head[row]) for row in rows if reached[row]}
        if len(verdicts) == 1:
            reached[rows], (weights[rows], head[rows]) = True, verdicts.pop()


def _pattern(tree: Tree, row: int) -> str:
    return re.sub(r"\d+", "", tree.names[row])


def _layer_of(tree: Tree, row: int) -> slice:
    """Return the rows of a weight's layer, with its bias and its adapters. A bare matrix is a layer by itself."""
    node = int(tree.owners[row])
    adapted = [other for other in tree.adapted if other <= node < tree.after.get(other, other + 1)]
    own = tree.own_rows(node)
    if adapted:
        return tree.rows(min(adapted))
    is_one_layer = tree.names[row].rpartition(".")[2] == "weight"
    return slice(own.start, own.stop) if is_one_layer else slice(row, row + 1)

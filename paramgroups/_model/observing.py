"""`example`: what one forward pass shows of a model."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import config_error
from .keeping import Snapshot
from .maps import is_map_class
from .tracing import Bits, Tracer, rows_in, union
from .tree import Mask, Observation, Tree

Example = Callable[[], Any]
_DEEPEST = 16  # levels of the outputs that are looked into


def observed(tree: Tree, example: Example | None) -> Tree:
    """Run the example, and return the tree with its observation. The model is left as it was."""
    if example is None:
        return tree
    if not callable(example) or isinstance(example, nn.Module):
        text = f"found a {type(example).__name__}. Pass a function that runs the model, such as lambda: model(batch)."
        raise config_error([("example", text)])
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
    tree.observation = Observation(
        names=tree.stored_names,
        reached=_mask(tree, used & ~(tracer.opaque & ~tracer.weights)),
        weights=_mask(tree, tracer.weights & used),
        head=_head(tree, union(value.last for value in values), feeding),
        attending=_mask(tree, tracer.attending),
        upstream={row: bits for row, bits in tracer.upstream.items() if used >> row & 1},
    )
    return tree


def _trace(tree: Tree, example: Example) -> tuple[Tracer, list[Tensor]]:
    modules = {inner for module in tree.modules for inner in module.modules()}
    kept = Snapshot(modules, tree.tensors, with_weights=False)
    bits = {tensor: 1 << row for tensor, row in zip(tree.tensors, tree.first_rows.tolist())}
    owners = [type(tree.modules[node]) for node in tree.owners.tolist()]
    tracer = Tracer(bits, kept, union(bits[t] for t, cls in zip(tree.tensors, owners) if is_map_class(cls)))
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


def _head(tree: Tree, last: Bits, feeding: Bits) -> Mask:
    """Return the rows of the layers that reach an output and feed no other layer."""
    # The last of a series that all add to one stream, as a Transformer's blocks do, is no head.
    series = {_pattern(tree, row) for row in rows_in(last & feeding)}
    rows = [row for row in rows_in(last & ~feeding) if _pattern(tree, row) not in series]
    trained = {tuple(tree.shapes[row]) for row in rows if tree.requires_grad[row]}
    mask = tree.nothing()
    for row in rows:
        if not tree.requires_grad[row] and tuple(tree.shapes[row]) in trained:  # a teacher's
            continue
        # A head that is tied to an embedding goes by the name of its own layer.
        names = tree.ties.get(row, [row])
        for own in [own for own in names if not isinstance(tree.modules[tree.owners[own]], nn.Embedding)] or names:
            mask[_layer_of(tree, own)] = True
    return mask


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

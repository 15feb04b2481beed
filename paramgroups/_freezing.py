"""Finds a plan's tensors in a model, and freezes them and their layers' statistics."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from torch import nn

from ._errors import Problems, some
from ._peft import save_trained_tensors_too
from ._planning.data import Layout
from ._traverser import Tree

FROZEN_STATS_METHODS = ("train", "reset_running_stats", "reset_parameters")  # which a layer then has of its own


def bind(layout: Layout, tree: Tree) -> list[int]:
    """Return the tree's row for each row of the layout. Raise if this is not the model that was planned."""
    problems = Problems()

    def fault(names: list[str], text: str, remedy: str = "Call factory.plan(model) again.") -> None:
        if names:
            problems.add("model", f"{text}: {some(names)}. {remedy}")

    row_of = {name: row for row, name in enumerate(tree.stored_names)}
    fault([name for name in layout.names if name not in row_of], "the plan has tensors that this model lacks")
    layers = set(tree.prefixes) if layout.frozen_stats else set()
    fault(
        [name for name, _ in layout.frozen_stats if name and f"{name}." not in layers], "this model lacks norm layers"
    )
    planned = set(layout.names)
    fault(
        [name for name, row in row_of.items() if name not in planned and tree.requires_grad[row]],
        "this model has trainable tensors that the plan lacks",
    )
    problems.raise_any()

    rows = [row_of[name] for name in layout.names]
    names = np.array(layout.names, object)
    fault(
        [name for name, shape, row in zip(layout.names, layout.shapes, rows) if tree.shapes[row] != shape],
        "shapes have changed",
    )
    planned_ties = {frozenset(rows[row] for row in tied) for tied in layout.ties.values()}
    fault(
        [
            " = ".join(tree.names[row] for row in sorted(tied))
            for tied in planned_ties ^ set(map(frozenset, tree.ties.values()))
        ],
        "tensors have been tied or untied",
        "Tie them again (to_empty unties), or call factory.plan(model) again.",
    )
    now = tree.requires_grad[rows]
    fault(list(names[(now != layout.trainable) & (now != layout.arrived_trainable)]), "requires_grad has changed")
    problems.raise_any()
    return rows


def rows_to_toggle(layout: Layout, tree: Tree, rows: Sequence[int]) -> list[int]:
    """Return the tree's rows whose `requires_grad` is not yet as planned. Raise if it is too late to change that."""
    index = np.array(rows)
    toggled = index[tree.requires_grad[index] != layout.trainable]
    wrapped = tree.nothing()
    for node in tree.distributed:
        wrapped[tree.rows(node)] = True
    if late := [tree.names[row] for row in toggled[wrapped[toggled]]]:
        problems = Problems()
        problems.add(
            "frozen",
            f"the config freezes or unfreezes {some(late, 4)}, but DDP or FSDP has wrapped the model and fixed what "
            "it trains. Call plan = factory.plan(model) and plan.freeze(model) before wrapping, and plan.build after.",
        )
        problems.raise_any()
    return list(toggled.tolist())


def freeze(layout: Layout, tree: Tree, toggled: list[int]) -> None:
    for row in toggled:
        tensor = tree.tensors[row]
        tensor.requires_grad_(not tree.requires_grad[row])
        if not tensor.requires_grad:
            tensor.grad = None  # or nothing would ever clear it
    _freeze_statistics(layout, tree)
    save_trained_tensors_too(tree)


def _freeze_statistics(layout: Layout, tree: Tree) -> None:
    """Give each `frozen_stats` layer its own `train` method, so that `model.train()` leaves it in evaluation mode."""
    nodes = {prefix[:-1]: node for node, prefix in enumerate(tree.prefixes)} if layout.frozen_stats else {}
    for name, entry in layout.frozen_stats:
        layer = tree.modules[nodes[name]]
        if entry.frozen_stats:
            vars(layer)["train"] = functools.partial(train_with_frozen_stats, layer)
            # Weight averaging resets the statistics in order to measure them anew, which these layers would not.
            vars(layer)["reset_running_stats"] = functools.partial(reset_with_frozen_stats, layer, False)
            vars(layer)["reset_parameters"] = functools.partial(reset_with_frozen_stats, layer, True)
            layer.training = False
        elif has_frozen_stats(layer):
            for method in FROZEN_STATS_METHODS:
                vars(layer).pop(method, None)
            layer.training = tree.modules[tree.parent(nodes[name])].training if nodes[name] else True


def train_with_frozen_stats(layer: nn.Module, mode: bool = True) -> nn.Module:
    """Stand in for `train` of a layer under `frozen_stats`. The name is public because pickled models hold it.

    Args:
        layer: the norm layer, which stays in evaluation mode.
        mode: for the modules inside it, such as a dropout.

    >>> import torch
    >>> from paramgroups import Plan
    >>> Plan.train_with_frozen_stats(torch.nn.BatchNorm1d(2), True).training
    False
    """
    type(layer).train(layer, mode)
    layer.training = False
    return layer


def reset_with_frozen_stats(layer: nn.Module, everything: bool) -> None:
    """Stand in for the reset methods of a layer under `frozen_stats`. The name is public for pickles too.

    Args:
        layer: the norm layer.
        everything: True for `reset_parameters`, which also resets the statistics. False does nothing.

    >>> import torch
    >>> from paramgroups import Plan
    >>> Plan.reset_with_frozen_stats(torch.nn.BatchNorm1d(2), False)
    """
    for method in ("reset_running_stats", "reset_parameters"):
        if everything and hasattr(type(layer), method):
            getattr(type(layer), method)(layer)


def has_frozen_stats(layer: nn.Module) -> bool:
    return getattr(vars(layer).get("train"), "func", None) is train_with_frozen_stats


for _function in (train_with_frozen_stats, reset_with_frozen_stats):
    _function.__module__, _function.__qualname__ = "paramgroups", f"Plan.{_function.__name__}"

"""Finds a plan's tensors in a model, and freezes them and their layers' statistics."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from torch import nn

from ._errors import Problems, some
from ._peft import save_trained_tensors_too
from ._planning.data import PlanData
from ._traverser import Tree

FROZEN_STATS_METHODS = ("train", "reset_running_stats", "reset_parameters")  # which a layer then has of its own


def bind(data: PlanData, tree: Tree) -> list[int]:
    """Return the tree's index for each index of the plan. Raise if this is not the model that was planned."""
    problems = Problems()

    def fault(names: list[str], text: str, remedy: str = "Call factory.plan(model) again.") -> None:
        if names:
            problems.add("model", f"{text}: {some(names)}. {remedy}")

    index_of = {name: index for index, name in enumerate(tree.stored_names)}
    fault([name for name in data.names if name not in index_of], "the plan has tensors that this model lacks")
    layers = set(tree.prefixes) if data.frozen_stats else set()
    fault([name for name, _ in data.frozen_stats if name and f"{name}." not in layers], "this model lacks norm layers")
    planned = set(data.names)
    fault(
        [name for name, index in index_of.items() if name not in planned and tree.requires_grad[index]],
        "this model has trainable tensors that the plan lacks",
    )
    problems.raise_any()

    indices = [index_of[name] for name in data.names]
    names = np.array(data.names, object)
    fault(
        [name for name, shape, index in zip(data.names, data.shapes, indices) if tree.shapes[index] != shape],
        "shapes have changed",
    )
    planned_ties = {frozenset(indices[index] for index in tied) for tied in data.ties.values()}
    fault(
        [
            " = ".join(tree.names[index] for index in sorted(tied))
            for tied in planned_ties ^ set(map(frozenset, tree.ties.values()))
        ],
        "tensors have been tied or untied",
        "Tie them again (to_empty unties), or call factory.plan(model) again.",
    )
    now = tree.requires_grad[indices]
    fault(list(names[(now != data.trainable) & (now != data.arrived_trainable)]), "requires_grad has changed")
    problems.raise_any()
    return indices


def indices_to_toggle(data: PlanData, tree: Tree, indices: Sequence[int]) -> list[int]:
    """Return the tree's indices whose `requires_grad` is not yet as planned. Raise if it is too late to change that."""
    position = np.array(indices)
    toggled = position[tree.requires_grad[position] != data.trainable]
    wrapped = tree.nothing()
    for node in tree.distributed:
        wrapped[tree.indices(node)] = True
    if late := [tree.names[index] for index in toggled[wrapped[toggled]]]:
        problems = Problems()
        problems.add(
            "frozen",
            f"the config freezes or unfreezes {some(late, 4)}, but DDP or FSDP has wrapped the model and fixed what "
            "it trains. Call plan = factory.plan(model) and plan.freeze(model) before wrapping, and plan.build after.",
        )
        problems.raise_any()
    return list(toggled.tolist())


def freeze(data: PlanData, tree: Tree, toggled: list[int]) -> None:
    for index in toggled:
        tensor = tree.tensors[index]
        tensor.requires_grad_(not tree.requires_grad[index])
        if not tensor.requires_grad:
            tensor.grad = None  # or nothing would ever clear it
    _freeze_statistics(data, tree)
    save_trained_tensors_too(tree)


def _freeze_statistics(data: PlanData, tree: Tree) -> None:
    """Give each `frozen_stats` layer its own `train` method, so that `model.train()` leaves it in evaluation mode."""
    nodes = {prefix[:-1]: node for node, prefix in enumerate(tree.prefixes)} if data.frozen_stats else {}
    for name, entry in data.frozen_stats:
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

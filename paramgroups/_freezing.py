"""Finds a plan's tensors in a model, and freezes them and their layers' statistics."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np
from torch import nn

from ._config.settings import DEFAULT, Entry, Group, Settings
from ._errors import Problems, some
from ._grouping import Membership
from ._peft import save_trained_tensors_too
from ._planning.data import PlanData
from ._roles.roles import is_norm_class
from ._schedules.sizes import Sizes
from ._traverser import Mask, Tree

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


# Planning `frozen_stats`: which norm layers keep their running statistics.


def layers_with_statistics(tree: Tree) -> list[int]:
    return [n for n in tree.nodes_of(is_norm_class) if getattr(tree.modules[n], "running_mean", None) is not None]


def select_layers(settings: Settings, tree: Tree, sizes: Sizes, problems: Problems) -> dict[Entry, list[int]]:
    """Return the nodes of the layers that each entry with `frozen_stats` selects."""
    if all(entry.frozen_stats is None for entry in (*settings.groups.values(), *settings.rules.values())):
        return {}
    layers = layers_with_statistics(tree)
    # Selectors see tensors, so a layer without parameters gets a stand-in for its weight.
    padded = tree.with_weights(
        {n: tree.modules[n].get_buffer("running_mean") for n in layers if not tree.own_indices(n)}
    )
    membership = Membership(settings, padded, sizes, problems)
    in_head = _before_the_head(layers, tree, membership) if "head" in membership.selection.roles_used else {}

    def selects(entry: Entry, mask: Mask, node: int) -> bool:
        return bool(
            mask[in_head[node] if node in in_head and isinstance(entry, Group) else padded.own_indices(node)].any()
        )

    return {
        entry: [node for node in layers if selects(entry, indices, node)]
        for entry, indices in membership.masks.items()
        if entry.frozen_stats is not None
    }


def _before_the_head(layers: list[int], tree: Tree, padded: Membership) -> dict[int, int]:
    """Return the head's first index for each layer without weights right before it that no group names.

    Such a layer has no pretrained statistics. It goes with the head, as in a linear probe.
    """
    head, default = padded.selection.roles.head, padded.selection.mask_of_group[DEFAULT]
    indices = {node: padded.selection.tree.own_indices(node).start for node in layers if not tree.own_indices(node)}
    return {node: index + 1 for node, index in indices.items() if default[index] and head[index + 1 : index + 2].any()}


def switches(selected: dict[Entry, list[int]], tree: Tree) -> dict[str, Entry]:
    """Map each layer's name to the entry that decides for it. Any true wins, under any of the layer's names."""
    ordered = sorted(selected, key=lambda entry: bool(entry.frozen_stats))
    deciding = {id(tree.modules[node]): entry for entry in ordered for node in selected[entry]}
    nodes = sorted({node for found in selected.values() for node in found})
    return {tree.prefixes[node][:-1]: deciding[id(tree.modules[node])] for node in nodes}


def notes_on_statistics(tree: Tree, trainable: Mask, decided: dict[str, Entry]) -> Iterator[str]:
    """Note frozen layers whose statistics still move. It is no warning, because many recipes want that."""
    if trainable.all():
        return
    moving = [
        name
        for node in layers_with_statistics(tree)
        if (name := tree.prefixes[node][:-1]) not in decided
        and getattr(tree.modules[node], "track_running_stats", False)
        and "train" not in vars(tree.modules[node])
        and not trainable[_around(tree, node)].any()
    ]
    if moving:
        yield (
            f"frozen norm layers still update their running statistics in training mode: {some(moving, 3)}. "
            "To keep those too, set frozen_stats to true in a group or rule that selects the layers."
        )


def _around(tree: Tree, node: int) -> slice:
    """Return a layer's indices, or those of the nearest module around it that has some."""
    while node and (indices := tree.indices(node)).start == indices.stop:
        node = tree.parent(node)
    return tree.indices(node)

"""Holds any torch optimizer against the model that it is meant to train."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from .._checkpoint.match import other_shape
from .._checkpoint.saved import read_live
from .._checkpoint.shapes import shape_in_state
from .._classes.traits import traits_of
from .._model.tree import Model, Tree
from .._runtime.children import tensors_of
from .._runtime.engine import Need
from .._runtime.runtime import runtime_of
from .._wrappers import Optimizers, named_groups, optimizers_in


class Finding(NamedTuple):
    """One likely mistake that `audit` or `lint` found.

    Attributes:
        kind: a word by which to filter, such as `missing`.
        name: the tensor's name.
        message: a sentence that says what is wrong.

    >>> from paramgroups import Finding
    >>> print(Finding("missing", "head.bias", "head.bias is in no group."))
    head.bias is in no group.
    """

    kind: str
    name: str
    message: str

    def __str__(self) -> str:
        return self.message


def audit(model: Model, optimizer: Optimizers) -> list[Finding]:
    """List where an optimizer no longer fits its model. The list is empty when all is well.

    It finds trainable tensors that the optimizer lacks (`missing`), tensors that the model no longer has or whose state
    is for another shape (`stale`), and tensors that are listed twice (`duplicate`).

    Args:
        model: the model as it is now.
        optimizer: any torch optimizer, or what `factory.per_group` returned.

    >>> import torch
    >>> from paramgroups import audit
    >>> model = torch.nn.Linear(2, 2)
    >>> [(finding.kind, finding.name) for finding in audit(model, torch.optim.SGD([model.weight]))]
    [('missing', 'bias')]
    """
    return audit_tree(Tree(model), optimizer)


def audit_tree(tree: Tree, optimizer: Any) -> list[Finding]:
    for inner in optimizers_in(optimizer):
        if runtime := runtime_of(inner):
            runtime.engine.require("An audit", Need.MODEL_TENSORS)
    name_of = tree.names_by_id()
    findings = []
    holders: dict[int, list[str]] = {}
    for group_name, group in named_groups(optimizer).items():
        names = group.get("param_names", ())
        for index, param in enumerate(group["params"]):
            if id(param) not in name_of:
                name_of[id(param)] = name = names[index] if index < len(names) else f"{group_name}[{index}]"
                text = f"{name} {tuple(param.shape)} is in the optimizer but not in the model, so its updates are lost."
                findings.append(Finding("stale", name, f"{text} Build the optimizer again, or refresh it."))
            holders.setdefault(id(param), []).append(group_name)
    for param, shape in (found for inner in optimizers_in(optimizer) for found in _resized(inner)):
        text = f"{name_of[id(param)]} has the shape {tuple(param.shape)}, but its state is for {shape}."
        findings.append(Finding("stale", name_of[id(param)], f"{text} Build the optimizer again, or refresh it."))
    for key, groups in holders.items():
        # The config's parts may overlap.
        parts = {name.partition("/")[0] for name in groups} if getattr(optimizer, "_is_by_part", False) else {""}
        if len(groups) > len(parts):
            text = f"{name_of[key]} is listed {len(groups)} times (in {', '.join(groups)}), and updated as often."
            findings.append(Finding("duplicate", name_of[key], f"{text} List it once."))
    for name, tensor, first in zip(tree.stored_names, tree.tensors, tree.is_first):
        if first and tensor.requires_grad and id(tensor) not in holders:
            text = f"{name} is trainable but not in the optimizer, so it never changes."
            findings.append(Finding("missing", name, f"{text} Freeze it, or add it, as factory.refresh does."))
    return findings


def _resized(optimizer: Optimizer) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
    """Yield the tensors that were resized in place, each with the shape of its state."""
    runtime = runtime_of(optimizer)
    saved = read_live(optimizer, runtime) if runtime else None
    for param in tensors_of(optimizer.param_groups):
        if not (entry := optimizer.state.get(param)):
            continue
        if runtime and saved:
            traits = runtime.children[str(saved.by_id[id(param)].group.optimizer)].traits
            shape = other_shape(saved.by_id[id(param)], param, traits)
        else:
            shape = shape_in_state(entry, param, traits_of(type(optimizer)))
        if shape is not None:
            yield param, shape

"""Holds any torch optimizer against the model that it is meant to train."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from torch.optim import Optimizer

from .._model.tree import Model, Tree
from .._optim.unwrap import named_groups


class Finding(NamedTuple):
    kind: Literal["missing", "stale", "duplicate"]
    name: str
    message: str

    def __str__(self) -> str:
        return self.message


def audit(model: Model, optimizer: Optimizer | Mapping[str, Any]) -> list[Finding]:
    """Trainable tensors that the optimizer lacks, tensors that the model no longer has, and tensors listed twice.

    The list is empty when all is well. It takes any torch optimizer, and what `factory.per_group` returned.
    """
    tree = Tree(model)
    name_of = {id(tensor): name for name, tensor in reversed(list(zip(tree.stored_names, tree.tensors)))}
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
    for key, groups in holders.items():
        if len(groups) > 1:
            text = f"{name_of[key]} is listed {len(groups)} times (in {', '.join(groups)}), and updated as often."
            findings.append(Finding("duplicate", name_of[key], f"{text} List it once."))
    for name, tensor, first in zip(tree.stored_names, tree.tensors, tree.is_first):
        if first and tensor.requires_grad and id(tensor) not in holders:
            text = f"{name} is trainable but not in the optimizer, so it never changes."
            findings.append(Finding("missing", name, f"{text} Freeze it, or add it, as factory.refresh does."))
    return findings

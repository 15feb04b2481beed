"""`named_state_dict`: any optimizer's state, in the form that loads by name."""

from __future__ import annotations

from typing import Any

from .._errors import some
from .._model.tree import Model, Tree
from .._wrappers import Optimizers, optimizers_in


def named_state_dict(model: Model, optimizer: Optimizers) -> dict[str, Any]:
    """Return the optimizer's state dict with `param_names`, which ours loads by name under any grouping.

    Like `state_dict()`, it shares its tensors with the optimizer.

    Args:
        model: the model that the optimizer trains.
        optimizer: any torch optimizer, or a list of them, whose state dicts are then joined.

    >>> import torch
    >>> from paramgroups import named_state_dict
    >>> model = torch.nn.Linear(2, 2)
    >>> named_state_dict(model, torch.optim.Adam([model.bias, model.weight]))["param_groups"][0]["param_names"]
    ['bias', 'weight']
    """
    tree, optimizers = Tree(model), optimizers_in(optimizer)
    name_of = tree.names_by_id()
    parts = [_named(inner, name_of) for inner in optimizers]
    names = [name for part in parts for group in part["param_groups"] for name in group["param_names"]]
    if twice := [name for name in dict.fromkeys(names) if len(set(names)) < len(names) and names.count(name) > 1]:
        raise ValueError(f"{some(twice)} stand in several groups, with a state in each. List each tensor once.")
    return parts[0] if len(parts) == 1 else _joined(parts, [type(inner).__name__ for inner in optimizers])


def _named(optimizer: Any, name_of: dict[int, str]) -> dict[str, Any]:
    state_dict = dict(optimizer.state_dict())
    if [len(group["params"]) for group in state_dict.get("param_groups", ())] != [
        len(group["params"]) for group in optimizer.param_groups
    ]:
        raise ValueError(
            f"{type(optimizer).__name__}'s state dict is not in torch's form. Pass the optimizer inside it."
        )
    groups = []
    for number, (live, stored) in enumerate(zip(optimizer.param_groups, state_dict["param_groups"])):
        if unknown := [str(tuple(param.shape)) for param in live["params"] if id(param) not in name_of]:
            raise ValueError(
                f"param_groups[{number}] has tensors that the model lacks, of the shapes {some(unknown, 4)}. "
                'Pass a mapping that has them all, such as {"model": model, "loss": loss}.'
            )
        named = dict(zip(stored["params"], (name_of[id(param)] for param in live["params"])))  # once each
        groups.append({**stored, "params": list(named), "param_names": list(named.values())})
    # Merely reading `optimizer.state[p]` leaves an empty entry, and a load would take that for lost state.
    state = {key: entry for key, entry in state_dict.get("state", {}).items() if not isinstance(entry, dict) or entry}
    return {**state_dict, "state": state, "param_groups": groups}


def _joined(parts: list[dict[str, Any]], labels: list[str]) -> dict[str, Any]:
    """Join several state dicts, as a CombinedOptimizer stores those of its classes."""
    joined: dict[str, Any] = {"state": {}, "param_groups": []}
    count = 0
    for part, label in zip(parts, labels):
        state = dict(part["state"])
        for group in part["param_groups"]:
            indices = list(range(count, count := count + len(group["params"])))
            joined["state"].update({new: state.pop(old) for old, new in zip(group["params"], indices) if old in state})
            joined["param_groups"].append({**group, "params": indices})
        extras = {key: value for key, value in part.items() if key not in ("state", "param_groups")}
        if extras := {**extras, **({"state": state} if state else {})}:
            if labels.count(label) > 1:
                raise ValueError(f"Each {label} has state of its own beside its tensors'. Move them over one by one.")
            joined.setdefault("extras", {})[label] = extras
    return joined

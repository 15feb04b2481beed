"""Brings a running optimizer and scheduler up to date with a model that has changed."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from .._errors import config_error
from .._model.tree import Tree
from .carry import Conformer, carried_values, misfit
from .combined import CombinedOptimizer
from .groups import TorchGroup, set_value
from .managed import Managed, needs_closure
from .scheduler import GroupScheduler


def transplant(
    old: Managed, scheduler: GroupScheduler, new: Managed, new_scheduler: GroupScheduler, tree: Tree
) -> None:
    """Give `old` and `scheduler` the contents of a pair that was just built, with the state and step that they had."""
    old._unpad_for_dcp()
    in_model = set(map(id, tree.tensors))
    # What was added by hand and is no part of the model stays: the plan knows nothing of it.
    by_hand = [_without(group, in_model) for group in old.param_groups if group.get("name") in old._book.added]
    by_hand = [group for group in by_hand if group["params"]]
    classes = {**{group["optimizer"]: old._book.classes[group["optimizer"]] for group in by_hand}, **new._book.classes}
    if clash := {group["name"] for group in by_hand} & {group["name"] for group in new.param_groups}:
        raise config_error([(f"groups.{min(clash)}", "a group from add_param_group has this name. Rename one.")])
    if len(classes) > 1 and any(map(needs_closure, classes.values())):
        raise config_error([("optimizer", "LBFGS cannot be combined with the groups from add_param_group.")])

    state = {**new.state, **_kept_state(old, new)}
    state.update({param: old.state[param] for group in by_hand for param in group["params"] if param in old.state})
    groups = _kept_groups(old, new) + by_hand

    book = dataclasses.replace(
        new._book,
        classes=classes,
        added={group["name"] for group in by_hand},
        **{key: getattr(old._book, key) for key in ("scheduler", "loaded_step", "updates", "pristine")},
    )
    _take_classes(old, new, classes)
    old._book = book
    old.param_groups[:] = groups
    old.state.clear()
    old.state.update(state)

    scheduler._tracks = {**{name: scheduler._tracks.get(name, []) for name in book.added}, **new_scheduler._tracks}
    scheduler._home, scheduler._run_length = new_scheduler._home, new_scheduler._run_length
    scheduler._takes_metric = new_scheduler._takes_metric or (bool(by_hand) and scheduler._takes_metric)
    scheduler._write(groups)


def _without(group: TorchGroup, ids: set[int]) -> TorchGroup:
    kept = [(name, param) for name, param in zip(group["param_names"], group["params"]) if id(param) not in ids]
    if len(kept) == len(group["params"]):
        return group
    return {**group, "param_names": [name for name, _ in kept], "params": [param for _, param in kept]}


def _kept_state(old: Managed, new: Managed) -> dict[Any, Any]:
    was: dict[Any, tuple[Tensor, TorchGroup]] = {}  # by id, and by every name
    for group in old.param_groups:
        was.update({id(param): (param, group) for param in group["params"]})
        for name, param in zip(group.get("param_names", ()), group["params"]):
            was.update(dict.fromkeys((name, *old._book.other_names.get(name, ())), (param, group)))
    held = {id(param) for group in new.param_groups for param in group["params"]}
    state = {key: entry for key, entry in old.state.items() if not isinstance(key, Tensor)}
    for group in new.param_groups:
        cls = new._book.classes[group["optimizer"]]
        if issubclass(cls, torch.optim.LBFGS) and _outline(group) != _outline(old.param_groups[0]):
            continue  # its history covers all its tensors at once
        for name, param in zip(group["param_names"], group["params"]):
            before, source = was.get(id(param)) or was.get(name) or (param, {})
            entry = old.state.get(before)
            if not entry or source.get("optimizer") != group["optimizer"]:
                continue
            # A tensor that was resized in place has its new shape, so only its state shows the old one.
            if before.shape != param.shape or misfit(entry, param, cls):
                continue
            if before is param:
                state[param] = entry
            elif id(before) not in held or name in _tied_names(old, before):  # else that tensor was only renamed
                state[param] = Conformer(copies=True).entry(entry, param, group, str(before.dtype))
    return state


def _outline(group: TorchGroup) -> list[Any]:
    return [(name, param.shape) for name, param in zip(group["param_names"], group["params"])]


def _tied_names(old: Managed, param: Tensor) -> list[str]:
    for group in old.param_groups:
        for name, held in zip(group["param_names"], group["params"]):
            if held is param and name in old._book.other_names:
                return [name, *old._book.other_names[name]]
    return []


def _kept_groups(old: Managed, new: Managed) -> list[TorchGroup]:
    """A group that remains keeps its dict, and in it whatever a person or another scheduler has written."""
    before = {(group.get("name"), group.get("optimizer")): group for group in old.param_groups}
    groups = []
    for group in new.param_groups:
        if kept := before.get((group["name"], group["optimizer"])):
            for key, value in carried_values(group, kept)[0].items():
                set_value(group, key, value)
            for key, value in group.items():
                set_value(kept, key, value)
        groups.append(kept or group)
    return groups


def _take_classes(old: Any, new: Managed, classes: dict[str, type]) -> None:
    """Change what does the work inside `old`, which the caller and its trainer hold by identity."""
    if not isinstance(old, CombinedOptimizer) and classes == old._book.classes:
        if isinstance(old, torch.optim.LBFGS):  # it keeps a list of its tensors
            vars(old).update(_params=vars(new)["_params"], _numel_cache=None)
        return
    members = {**_plain_members(new), **_plain_members(old)}
    if len(classes) == 1 and not isinstance(old, CombinedOptimizer):
        old.__class__ = type(new)
        kept = ("state", "param_groups")
        vars(old).update(
            {key: value for key, value in vars(new).items() if key not in kept and not key.endswith("_hooks")}
        )
        return
    old.__class__ = CombinedOptimizer
    old._optimizers = {label: members[label] for label in classes}
    old._patch_step_function()
    old._set_defaults()


def _plain_members(optimizer: Managed) -> dict[str, Any]:
    if isinstance(optimizer, CombinedOptimizer):
        return optimizer._optimizers
    ((label, cls),) = optimizer._book.classes.items()
    member: Any = object.__new__(cls)
    member.__setstate__({key: value for key, value in optimizer.__getstate__().items() if key != "_book"})
    return {label: member}

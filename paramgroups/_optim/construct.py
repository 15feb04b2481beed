"""Calls an optimizer class's constructor, whatever its habits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._config.settings import Group
from .._errors import config_error
from .groups import TorchGroup

_KERNELS = ("fused", "foreach")


@dataclass(frozen=True)
class Request:
    """One torch group to be made."""

    settings: Group
    params: list[Tensor]
    multipliers: dict[str, float] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)  # goes into the group last


def _given(settings: Group) -> dict[str, Any]:
    given = {**settings.optimizer.options, "lr": settings.lr}
    if settings.optimizer.takes_weight_decay:
        given["weight_decay"] = settings.weight_decay
    return {key: value for key, value in given.items() if value is not None}


def construct(lead: Group, requests: Sequence[Request]) -> Optimizer:
    """An instance of `lead`'s class, with `lead`'s values as defaults and one unlabelled group for each request."""
    optimizer_settings = lead.optimizer
    cls = optimizer_settings.cls
    arguments = {} if optimizer_settings.groups_only else {"lr": requests[0].settings.lr, **_given(lead)}
    if optimizer_settings.is_torch:
        # With `fused` in the groups alone, GradScaler unscales before the step, which clipping needs.
        arguments = {key: value for key, value in arguments.items() if key not in _KERNELS}
    groups = [_group(request, arguments) for request in requests]
    try:
        optimizer = _call(cls, groups[:1] if optimizer_settings.is_torch else groups, arguments)
        if optimizer_settings.is_torch:
            optimizer.param_groups += [filled_in(optimizer, cls, group) for group in groups[1:]]
    except Exception as error:  # other people's code, on the user's options
        text = f"{cls.__name__} refused its parameters or options: {type(error).__name__}: {error}"
        raise config_error([(lead.sources.get("optimizer", "optimizer"), text)]) from error
    if len(optimizer.param_groups) != len(requests):
        text = f"{cls.__name__} rearranges its groups, so they cannot be told apart. Use a class that keeps them."
        raise config_error([(lead.sources.get("optimizer", "optimizer"), text)])
    for request, group in zip(requests, optimizer.param_groups):
        _finish(optimizer, request, group, arguments)
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
    return optimizer


def filled_in(optimizer: Optimizer, cls: Any, group: TorchGroup) -> TorchGroup:
    """Let the class complete and check a group, without adding it.

    It sees none of the other groups: it would refuse their labels, or compare each with each in quadratic time.
    """
    kept, optimizer.param_groups = optimizer.param_groups, []
    try:
        cls.add_param_group(optimizer, group)
        return optimizer.param_groups[0]
    finally:
        optimizer.param_groups = kept


def _group(request: Request, arguments: dict[str, Any]) -> TorchGroup:
    """Only the keys that are needed, because some classes check them."""
    settings, given = request.settings, _given(request.settings)
    # What the lead sets and this group leaves out goes back to the class's default.
    values = {**{key: settings.optimizer.values.get(key) for key in arguments}, **given}
    group = {key: value for key, value in values.items() if key not in arguments or not _same(value, arguments[key])}
    if group.get("weight_decay", 0) is None:
        del group["weight_decay"]
    for key in ("lr", "weight_decay"):
        if key in given:
            group[key] = given[key] * request.multipliers.get(key, 1.0)
    return {"params": list(request.params), **group, **request.extra}


def _same(a: Any, b: Any) -> bool:
    return a is b or bool(a == b)


def _call(cls: Any, groups: list[TorchGroup], arguments: dict[str, Any]) -> Optimizer:
    optimizer: Optimizer
    try:
        optimizer = cls([dict(group) for group in groups], **arguments)
    except (AssertionError, AttributeError, TypeError) as error:
        # Some classes take a flat list of tensors only, and further groups through add_param_group.
        try:
            optimizer = cls(groups[0]["params"], **arguments)
        except Exception:
            raise error from None
        optimizer.param_groups[0].update({key: value for key, value in groups[0].items() if key != "params"})
        for group in groups[1:]:
            optimizer.add_param_group(dict(group))
    return optimizer


def _finish(optimizer: Optimizer, request: Request, group: TorchGroup, arguments: dict[str, Any]) -> None:
    settings, name = request.settings, type(optimizer).__name__
    if not settings.optimizer.groups_only:
        for key in arguments.keys() | settings.optimizer.options.keys():
            differs = key in group and key not in optimizer.defaults and key not in ("lr", "weight_decay", *_KERNELS)
            if differs and not _same(group[key], arguments.get(key)):
                text = f"{name} keeps one {key} for all its groups. Give every group of this class the same."
                raise config_error([(f"{settings.path}.optimizer.{key}", text)])
    if settings.weight_decay is None and group.get("weight_decay") and "weight_decay" not in request.extra:
        group["weight_decay"] *= request.multipliers.get("weight_decay", 1.0)
    if settings.lr_like:
        group["lr"] = tensor_lr(group["lr"], settings.lr_like)
    # A tensor that groups share would be scheduled for all of them at once.
    if "betas" in group and isinstance(group["betas"][0], Tensor):
        group["betas"] = tuple(beta.clone() for beta in group["betas"])
    if isinstance(optimizer, torch.optim.Adagrad):
        for param in group["params"]:
            optimizer.state.pop(param, None)
        prime(type(optimizer), group, optimizer.state)


def tensor_lr(lr: float | Tensor, like: tuple[torch.dtype, torch.device]) -> Tensor:
    return torch.tensor(float(lr), dtype=like[0], device=like[1])


def prime(cls: type, group: TorchGroup, state: dict[Tensor, Any]) -> None:
    """Adagrad starts every sum at the constructor's value, whatever the group says. Start them at the group's."""
    if issubclass(cls, torch.optim.Adagrad) and (fresh := [param for param in group["params"] if not state.get(param)]):
        start = group["initial_accumulator_value"]
        state.update(
            torch.optim.Adagrad([{"params": fresh, "fused": group["fused"]}], initial_accumulator_value=start).state
        )

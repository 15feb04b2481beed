"""Writes what tensors get as the blocks of a config: in full at the top, and as differences in a group."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import torch

from .._classes.traits import TORCH_OPTIMIZERS
from .._config.dotted import is_importable
from .._config.optimizers import OptimizerSettings
from .._config.typed import dotted_name, signature_of
from .held import Held
from .numbers import digits, tidy

# Keys of a schedule that are rates. While the config is being worked out, they hold multiples of the base rate.
ABSOLUTE = ("eta_min", "min_lr", "lr_min", "warmup_lr_init", "max_lr", "base_lr")
_EITHER = {"final_factor": "final_value", "warmup_from": "warmup_from_value"}


@dataclass(frozen=True, eq=False)
class Kind:
    """All that a tensor gets but its lr and its weight decay."""

    held: Held  # the first torch group of this kind
    group_options: dict[str, Any]  # with the labels that a loop may read
    schedule: dict[str, Any] | None


def public_name(target: Any) -> Any:
    """Return the shortest dotted path of a class or function, or the object itself if it has none."""
    if target in TORCH_OPTIMIZERS.values() or getattr(target, "__module__", "") == "torch.optim.lr_scheduler":
        return target.__name__
    if not is_importable(target) or target.__module__ == "__main__":
        return target
    parts = target.__module__.split(".")
    for module in (".".join(parts[:end]) for end in range(1, len(parts))):
        names = [name for name, value in vars(sys.modules[module]).items() if value is target]
        if names:
            return f"{module}.{target.__name__ if target.__name__ in names else names[0]}"
    return dotted_name(target)


def written(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return [written(item) for item in value]
    if isinstance(value, torch.dtype) or (callable(value) and is_importable(value) and value.__module__ != "__main__"):
        return {"_target_": "hydra.utils.get_object", "path": dotted_name(value) if callable(value) else str(value)}
    return tidy(value) if isinstance(value, float) and abs(value) < float("inf") else value


def _optimizer(settings: OptimizerSettings) -> dict[str, Any]:
    options = {key: written(value) for key, value in settings.options.items()}
    inner = {settings.inner_key: short(_optimizer(settings.inner))} if settings.inner else {}
    return {"type": public_name(settings.cls), **options, **inner}


def short(block: dict[str, Any]) -> Any:
    return block["type"] if [*block] == ["type"] else block


def _schedule(block: dict[str, Any], lr: float) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in block.items():
        if key == "schedulers":
            found[key] = [_schedule(inner, lr) for inner in value]
        elif key in ABSOLUTE:
            found[key] = tidy(value * lr, 1e-10)
        elif key in _EITHER and digits(value * lr, 1e-9) < digits(value, 1e-9):
            found[_EITHER[key]] = tidy(value * lr, 1e-9)
        else:
            found[key] = tidy(value, 1e-9) if key in _EITHER else value
    return found


def values_of(kind: Kind, lr: float | None, weight_decay: float, *, literal: bool = False) -> dict[str, Any]:
    """Return the config keys for one kind of group.

    With `literal`, include what the class's constructor has derived.
    """
    own = {**(kind.held.derived if literal else {}), **kind.group_options}
    return {
        "optimizer": _optimizer(kind.held.settings.optimizer),
        "lr": lr,
        "weight_decay": weight_decay or 0,
        "group_options": {key: written(value) for key, value in own.items()},
        "schedule": _schedule(kind.schedule, lr or 0) if kind.schedule else {"type": "constant"},
    }


def at_the_top(values: dict[str, Any], kind: Kind) -> dict[str, Any]:
    named = signature_of(kind.held.classes[-1]).defaults
    default = named.get("weight_decay", 0 if named else True)  # a class that takes only groups has no default
    left_out = {
        "lr": None,
        "weight_decay": None if default else 0,
        "group_options": {},
        "schedule": {"type": "constant"},
    }
    found = {key: value for key, value in values.items() if key not in left_out or value != left_out[key]}
    return {key: short(value) if key in ("optimizer", "schedule") else value for key, value in found.items()}


def in_a_group(values: dict[str, Any], top: dict[str, Any], *, literal: bool = False) -> dict[str, Any]:
    """Return the values that differ from `top`. A block amends the top's, unless it would have to take a key away."""
    found = {}
    for key, value in values.items():
        if key in ("optimizer", "schedule", "group_options") and (literal or value != top[key]):
            amends = value.get("type") == top[key].get("type") and value.keys() >= top[key].keys() and not literal
            own = {name: item for name, item in value.items() if not amends or top[key].get(name) != item}
            found.update({key: short(own)} if own else {})
        elif value != top[key] or (key == "weight_decay" and values["optimizer"]["type"] != top["optimizer"]["type"]):
            found[key] = value
    return found

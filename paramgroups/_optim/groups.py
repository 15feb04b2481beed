"""The keys that a torch group carries beside its optimizer's own."""

from __future__ import annotations

from typing import Any

from torch import Tensor

TorchGroup = dict[str, Any]

LABELS = ("name", "group", "optimizer", "param_names", "configured")
# Only in a state dict.
STORED = ("param_shapes", "param_dtypes", "scheduler_step")
# They belong to the machine and not to the run, so a checkpoint never sets them.
IMPLEMENTATION = ("fused", "foreach", "capturable", "differentiable")

# For a group that was put into `param_groups` behind our back.
NOTHING_CONFIGURED: dict[str, Any] = {
    "values": {},
    "schedule": None,
    "weight_decay_schedule": None,
    "momentum_schedule": None,
    "frozen_until": 0,
    "max_grad_norm": None,
    "clips_alone": False,
}


def label(group: TorchGroup, *, name: str, owner: str, optimizer: str, names: list[str], **controls: Any) -> None:
    """Name a group, and note what the config set, so that a resumed run can tell what has changed."""
    values = {key: plain(value) for key, value in group.items() if key not in ("params", *IMPLEMENTATION)}
    values = {key: value for key, value in values.items() if _is_builtin(value)}
    group.update(name=name, group=owner, optimizer=optimizer, param_names=names)
    group["configured"] = {**NOTHING_CONFIGURED, "values": values, **controls}


def configured(group: TorchGroup) -> dict[str, Any]:
    found: dict[str, Any] = group.get("configured", NOTHING_CONFIGURED)
    return found


def plain(value: Any) -> Any:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item()
    return tuple(map(plain, value)) if isinstance(value, (list, tuple)) else value


def _is_builtin(value: Any) -> bool:
    return (
        all(map(_is_builtin, value)) if isinstance(value, tuple) else isinstance(value, (int, float, str, type(None)))
    )


def set_value(group: TorchGroup, key: str, value: Any) -> None:
    """A tensor is filled and not replaced, because a compiled or captured step holds on to it."""
    current = group.get(key)
    if isinstance(current, Tensor) and current.numel() == 1:
        current.fill_(plain(value))
    elif isinstance(current, (float, tuple)):
        group[key] = plain(value)
    else:
        group[key] = value


def momentum_key(group: TorchGroup) -> str:
    return "betas" if "betas" in group else "momentum"


def set_momentum(group: TorchGroup, value: float) -> None:
    if "betas" not in group:
        set_value(group, "momentum", value)
    elif isinstance(group["betas"][0], Tensor):
        group["betas"][0].fill_(value)
    else:
        group["betas"] = (value, *group["betas"][1:])

"""Carries one tensor's state, or one group's values, over from a checkpoint or from before a refresh."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from .._config.optimizers import TORCH_OPTIMIZERS
from .._config.schedules import SCHEDULE_KEYS
from .groups import IMPLEMENTATION, LABELS, STORED, TorchGroup, configured, momentum_key, plain
from .kernels import is_dtensor

# What torch's schedulers keep in a group in proportion to its base rate.
_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
# Adafactor's state, which has one dimension of its parameter reduced to 1.
_FACTORED = {"row_var": -1, "col_var": -2}


def misfit(entry: dict[Any, Any], param: Tensor, cls: type) -> tuple[int, ...] | None:
    """Judged by the state alone: the shape in it that shows it to be another tensor's, if there is one."""
    if issubclass(cls, torch.optim.LBFGS):  # its state covers all its tensors at once
        return None
    shapes = []
    for key, value in entry.items():
        if isinstance(value, Tensor) and key != "step":
            shape = list(value.shape)
            if key in _FACTORED and len(shape) == param.ndim >= 2:
                shape[_FACTORED[key]] = param.shape[_FACTORED[key]]
            # Another class may keep state of any shape, but hardly of the parameter's rank and not its size.
            if shape and (cls in TORCH_OPTIMIZERS.values() or len(shape) == param.ndim):
                shapes.append(tuple(shape))
    return shapes[0] if shapes and tuple(param.shape) not in shapes else None


class Conformer:
    """Puts state on its parameter's device and into its layout. Tensors that were shared stay shared."""

    def __init__(self, *, copies: bool) -> None:
        self._copies = copies  # false for tensors just read from a file, which nobody else holds
        self._done: dict[tuple[int, Any], Tensor] = {}

    def entry(self, entry: dict[Any, Any], param: Tensor, group: TorchGroup, old_dtype: str | None) -> dict[Any, Any]:
        """State of `old_dtype`, the parameter's at the time, follows the parameter. With None, all floats do."""
        if old_dtype == str(param.dtype):
            old_dtype = ""
            if self._is_in_place(entry, param):
                return entry
        return {key: self._value(value, key, param, group, old_dtype) for key, value in entry.items()}

    def _is_in_place(self, entry: dict[Any, Any], param: Tensor) -> bool:
        """The common case, told quickly: tensors from a file are contiguous and on the CPU, and so is `param`."""
        alike = not self._copies and type(param) is torch.nn.Parameter and param.is_cpu and param.is_contiguous()
        return alike and ("step" not in entry or getattr(entry["step"], "dtype", None) is torch.float32)

    def _value(self, value: Any, key: Any, param: Tensor, group: TorchGroup, old_dtype: str | None) -> Any:
        if isinstance(value, Tensor):
            memo = (id(value), param.device)
            if memo not in self._done:
                self._done[memo] = self._tensor(value, key, param, group, old_dtype)
            return self._done[memo]
        if type(value) is dict:
            return {name: self._value(item, name, param, group, old_dtype) for name, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._value(item, None, param, group, old_dtype) for item in value)
        return copy.deepcopy(value)

    def _tensor(self, value: Any, key: Any, param: Any, group: TorchGroup, old_dtype: str | None) -> Tensor:
        if key == "step":
            on_device = group.get("fused") or group.get("capturable")
            device, dtype = (param.device, torch.float32) if on_device else (torch.device("cpu"), value.dtype)
        elif value.shape != param.shape or value.layout != torch.strided:
            device, dtype = param.device, value.dtype
        else:
            follows = old_dtype != "" and value.is_floating_point() and old_dtype in (None, str(value.dtype))
            device, dtype = param.device, param.dtype if follows and param.is_floating_point() else value.dtype
            if is_dtensor(param) and not is_dtensor(value):
                from torch.distributed.tensor import distribute_tensor

                value = distribute_tensor(value.to(device), param.device_mesh, param.placements, src_data_rank=None)
            # The fused kernels pair elements by their place in memory.
            if self._copies or value.stride() != param.stride():
                return torch.empty_like(param, dtype=dtype).copy_(value.detach())
        moved: Tensor = value.detach().to(device, dtype, copy=True) if self._copies else value.to(device, dtype)
        return moved


def carried_values(live: TorchGroup, stored: TorchGroup) -> tuple[dict[str, Any], list[str]]:
    """What `live` takes from `stored`, and what the config has changed. A changed value is not taken."""
    now = configured(live)
    then = stored.get("configured") or _guess_configured(stored, live)
    before, after = then["values"], now["values"]
    differing = [key for key in after if key in before and plain(before[key]) != after[key]]
    changes = [f"{key} {plain(before[key])} -> {after[key]}" for key in differing]
    controls = [key for key in now if key != "values" and then.get(key, now[key]) != now[key]]
    changes += [f"{key} {then[key]} -> {now[key]}" for key in controls]

    kept = {"params", *LABELS, *STORED, *IMPLEMENTATION, *differing} - {"lr"}
    for what, key in SCHEDULE_KEYS.items():
        if key in controls or (what == "lr" and "frozen_until" in controls):
            kept.add(momentum_key(live) if what == "momentum" else what)
    if "schedule" in controls:  # it may have cycled the momentum
        kept.add(momentum_key(live))
    values = {key: copy.deepcopy(value) for key, value in stored.items() if key not in kept}
    for key in values.keys() & after.keys():
        if isinstance(after[key], float) and not isinstance(plain(values[key]), (int, float, type(None))):
            raise ValueError(f"The checkpoint is damaged: {key} of {live.get('name')} is {values[key]!r}.")
    if "lr" in differing:
        for key in values.keys() & set(_RATES):
            if before["lr"]:
                values[key] = plain(values[key]) / before["lr"] * after["lr"]
            else:
                del values[key]
    return values, changes


def _guess_configured(stored: TorchGroup, live: TorchGroup) -> dict[str, Any]:
    """A plain torch checkpoint holds the values in force. They are the configured ones unless something drove them."""
    now = configured(live)
    values = {**stored, "lr": plain(stored.get("initial_lr", stored.get("lr")))}
    if "max_lr" in stored:
        values.pop("lr")
    if "max_momentum" in stored or now["momentum_schedule"]:
        values.pop(momentum_key(live), None)
    if now["weight_decay_schedule"]:
        values.pop("weight_decay", None)
    return {"values": values}

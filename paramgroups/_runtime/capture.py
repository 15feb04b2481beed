"""CUDA graphs. A replay runs no Python, so all that changes from step to step must be a tensor on the device."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._config.schedules import schedule_key
from .._errors import some
from .._torch import State
from .groups import LiveGroup, get_value
from .inner import moment_keys
from .runtime import Runtime
from .stages import ActiveStages


class DeviceRates:
    """Gives each `capturable` group its lr as a tensor on its device."""

    def __init__(self) -> None:
        self._made: dict[int, Tensor] = {}
        self._done_for: object = None

    def put_on_device(self, runtime: Runtime) -> None:
        key = runtime.table.version, runtime.clock.updates > 0  # the model may move between the build and a step
        if key == self._done_for and runtime.clock.updates:
            return
        self._done_for = key
        for info in runtime.table.infos:
            group = info.group
            if not (group.get("capturable") and group["params"] and not isinstance(group.get("lr"), Tensor)):
                continue
            device = group["params"][0].device
            if runtime.inner_optimizers[info.optimizer].traits.is_torch and device.type not in ("cpu", "meta"):
                lr = torch.full((), group["lr"], dtype=torch.float32, device=device)
                self._made[id(lr)] = lr
                runtime.table.hold_lr_as_tensor(info, lr)

    def as_configured(self, lr: Any) -> Any:
        """Return a number for a tensor that we have made. A distributed load needs the type that was saved."""
        return lr.item() if id(lr) in self._made else lr


def check_capture(runtime: Runtime, infos: list[LiveGroup], state: State) -> None:
    """Raise if a replay of this step would not do what the config says."""
    reasons = [
        stage.why_not_captured(infos, runtime.clock.step_in_force)
        for stage in runtime.instance_of(ActiveStages).stages_for(runtime, has_halves=True)
    ]
    reasons = list(filter(None, [*reasons, *_fixed_values(runtime, infos)])) or [*_missing_state(runtime, infos, state)]
    if reasons:
        lines = "".join(f"\n  {reason}" for reason in reasons)
        raise RuntimeError(f"This step cannot be captured in a CUDA graph, and nothing was updated:{lines}")


def _fixed_values(runtime: Runtime, infos: list[LiveGroup]) -> Iterator[str]:
    """Yield a line for each kind of value that has a schedule, and that the graph would keep as it is now."""
    scheduling, fixed = runtime.live_scheduling(), dict[str, list[str]]()
    for info in infos:
        if scheduling:
            for what in scheduling.schedules.of(info).tracks:
                value = get_value(info.group, what)
                moves = what != "lr" or info.configured["schedule"]  # else it is only held at 0 by `frozen_until`
                if moves and (not isinstance(value, Tensor) or value.is_cpu):
                    fixed.setdefault(what, []).append(info.name)
    for what, names in fixed.items():
        remedy = "Remove that schedule, or step outside the graph."
        if what == "lr":
            remedy = "Set capturable: true in the optimizer's block. For SGD, give lr as a tensor on the device."
        yield f"{schedule_key(what)}: every replay would use the present {what} of {some(names)}. {remedy}"


def _missing_state(runtime: Runtime, infos: list[LiveGroup], state: State) -> Iterator[str]:
    names = []
    for info in infos:
        traits = runtime.inner_optimizers[info.optimizer].traits
        if traits.is_torch and (traits.counts_steps or moment_keys(traits, info.group)):
            pairs = zip(info.names, info.group["params"])
            names += [name for name, param in pairs if param.grad is not None and not state.get(param)]
    if names:
        yield f"every replay would create the state of {some(names)} anew. Take a step before the capture."

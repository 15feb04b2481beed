"""What the integrations have in common."""

from __future__ import annotations

import warnings
from typing import Any

from torch.optim import Optimizer

from .._config.values import Amount
from .._errors import ParamGroupsWarning, config_error
from .._factory import OptimizerFactory
from .._plan import Plan
from .._runtime.scheduler import GroupScheduler
from .._schedules.course import sizes_used


def decides_clipping(plan: Plan) -> bool:
    """Some group has `max_grad_norm`, if only as `false`."""
    return any("max_grad_norm" in group.sources for group in plan._layout.groups)


def may_need_epochs(factory: OptimizerFactory) -> bool:
    """The config counts epochs, or has a scheduler that may be written in them."""
    settings = factory._settings
    durations = [settings.total_steps, *(group.frozen_until for group in settings.groups.values())]
    schedules = [schedule for group in settings.groups.values() for schedule in group.schedules.values()]
    return any(isinstance(value, Amount) and value.unit == "epoch" for value in durations) or any(
        schedule.is_scheduler or "steps_per_epoch" in sizes_used(schedule) for schedule in schedules
    )


def pasted_from_lightning(plan: Plan) -> dict[str, str]:
    """The `monitor` and the `name` beside the scheduler in a block of Lightning's form."""
    schedules = [schedule for group in plan._layout.groups for schedule in group.schedules.values()]
    pairs = dict.fromkeys(pair for schedule in schedules for pair in schedule.for_lightning)
    if len(monitors := [value for key, value in pairs if key == "monitor"]) > 1:
        raise config_error(
            [("schedule.monitor", f"all groups hear one metric, not {' and '.join(monitors)}. Keep one.")]
        )
    return dict(reversed(pairs))


def deepspeed_config_of(strategy: Any) -> Any:
    """Return the config of Lightning's or Fabric's strategy for DeepSpeed, or None for any other strategy."""
    is_deepspeed = any(base.__name__ == "DeepSpeedStrategy" for base in type(strategy).__mro__)
    return strategy.config if is_deepspeed else None


def build_before_sharding(plan: Plan, model: Any) -> tuple[Optimizer, GroupScheduler]:
    """Build for Accelerate's FSDP2, which swaps the optimizer's tensors. Until then they may be on the meta device."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The model has tensors on the meta device", ParamGroupsWarning)
        return plan.build(model)

"""What the integrations have in common."""

from __future__ import annotations

from .._errors import config_error
from .._plan import Plan


def decides_clipping(plan: Plan) -> bool:
    """Some group has `max_grad_norm`, if only as `false`."""
    return any("max_grad_norm" in subgroup.group.sources for subgroup in plan._layout.subgroups)


def refuse_deepspeed(in_use: bool) -> None:
    if in_use:
        text = "DeepSpeed replaces the tensors in an optimizer's groups, and with them their names. Use DDP or FSDP."
        raise config_error([("trainer", text)])

"""Reconciles a plan with DeepSpeed's own config, for every integration that can run on it."""

from __future__ import annotations

from typing import Any

from torch.optim import Adagrad, Optimizer

from .._engines.deepspeed import DeepSpeed
from .._errors import Problems, warn
from .._plan import Plan
from .._runtime.refusals import check_class, check_stages
from .._runtime.scheduler import GroupScheduler
from .._runtime.stages import stages_set_by
from ._shared import decides_clipping

_OURS = {"optimizer": "optimizer", "scheduler": "schedule"}


def is_flat(config: dict[str, Any]) -> bool:
    """Whether the engine will replace the tensors. Without ZeRO and half precision, it steps the model's own."""
    zero = config.get("zero_optimization") or {}
    stage = zero.get("stage", 0) if isinstance(zero, dict) else zero
    return bool(stage) or any((config.get(key) or {}).get("enabled") is True for key in ("fp16", "bf16", "bfloat16"))


def reconcile(plan: Plan, config: dict[str, Any], *, expected_clipping: Any = None) -> None:
    """Raises for what cannot work, and else edits `config`. `expected_clipping` is a value that needs no warning."""
    problems, layout = Problems(), plan._layout
    groups, flat = layout.groups, is_flat(config)
    for key in (key for key in _OURS if key in config):
        problems.add(_OURS[key], f'DeepSpeed\'s config has its own "{key}", and only one can hold. Remove that one.')
    zero = config.get("zero_optimization")
    offload = zero.get("offload_optimizer") if isinstance(zero, dict) else None
    if (offload or {}).get("device", "none") != "none" and config.get("zero_force_ds_cpu_optimizer") is True:
        text = "DeepSpeed would put its own in place of ours. Remove zero_force_ds_cpu_optimizer from its config."
        problems.add("optimizer", text)
    if flat:
        _check_flat(plan, problems)
    problems.raise_any()

    config.update(zero_allow_untested_optimizer=True, zero_force_ds_cpu_optimizer=False)
    if decides_clipping(plan):
        ours, theirs = groups[0].max_grad_norm or 0.0, config.get("gradient_clipping", "auto")
        if theirs not in ("auto", ours, expected_clipping):
            warn(f"The config's max_grad_norm holds, and not DeepSpeed's gradient_clipping={theirs}.", callers=1)
        config["gradient_clipping"] = ours if flat else 0.0  # on whole tensors, our step clips


def _check_flat(plan: Plan, problems: Problems) -> None:
    engine, groups = DeepSpeed(), plan._layout.groups
    check_stages(engine, stages_set_by(plan._layout.settings, groups), problems)
    for group in groups:
        check_class(engine, group, problems)
        if issubclass(group.optimizer.cls, Adagrad):
            text = "DeepSpeed builds an Adagrad of its own in place of ours, and would step that. Use another class."
            problems.add(f"{group.path}.optimizer", text)
        if group.clips_alone and len(groups) > 1:
            text = "DeepSpeed clips all tensors by one norm. Set max_grad_norm at the top level only."
            problems.add(group.sources["max_grad_norm"], text)


def build(plan: Plan, model: Any, config: dict[str, Any]) -> tuple[Optimizer, GroupScheduler]:
    optimizer, scheduler = plan.build(model)
    if is_flat(config):
        runtime = scheduler._runtime
        runtime.engine = engine = DeepSpeed()
        engine.prepare(optimizer, runtime.table, runtime.clock)
    return optimizer, scheduler

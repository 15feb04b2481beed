"""Reconciles a plan with DeepSpeed's own config, for every integration that can run on it."""

from __future__ import annotations

from typing import Any

from torch.optim import Adagrad, Optimizer

from .._engines.deepspeed import (
    DeepSpeed,
    DeepSpeedClips,
    allow_groups_in_another_order,
    differ_between_processes,
    mark_experts,
    with_experts_apart,
)
from .._errors import Problems, warn
from .._freezing import bind
from .._plan import Plan, data_of
from .._runtime.build import check_class, check_stages
from .._runtime.engine import Need
from .._runtime.scheduler import GroupScheduler, scheduling_of
from .._runtime.stages import stages_set_by
from .._traverser import Model, Tree
from ._shared import build_for_trainer, decides_clipping, require_one_module

_OURS = {"optimizer": "optimizer", "scheduler": "schedule"}


def _stage(config: dict[str, Any]) -> int:
    zero = config.get("zero_optimization") or {}
    return int(zero.get("stage", 0) if isinstance(zero, dict) else zero)


def engine_in_config(config: dict[str, Any], model: Model, mpu: object = None) -> DeepSpeedClips | None:
    """Return what DeepSpeed will do with the tensors, or None if every process has all of them, as they are."""
    model = require_one_module(model, "DeepSpeed")
    if _stage(config) or any((config.get(key) or {}).get("enabled") is True for key in ("fp16", "bf16", "bfloat16")):
        return DeepSpeed()
    from deepspeed.module_inject.layers import is_autotp_training_mode
    from deepspeed.pipe import PipelineModule

    tensor_parallel = (config.get("tensor_parallel") or {}).get("autotp_size", 2 if is_autotp_training_mode() else 0)
    expert_parallel = (config.get("expert_parallel") or {}).get("autoep_size", 0)
    is_split = max(tensor_parallel, expert_parallel) > 1 or mpu is not None or isinstance(model, PipelineModule)
    return DeepSpeedClips() if is_split or differ_between_processes(model.parameters()) else None


def reconcile(
    plan: Plan, config: dict[str, Any], engine: DeepSpeedClips | None, *, expected_clipping: object = None
) -> None:
    """Raise for what cannot work, and else edit `config`. `expected_clipping` is a value that needs no warning."""
    problems, groups = Problems(), data_of(plan).groups
    for key in (key for key in _OURS if key in config):
        problems.add(_OURS[key], f'DeepSpeed\'s config has its own "{key}", and only one can hold. Remove that one.')
    zero = config.get("zero_optimization")
    offload = zero.get("offload_optimizer") if isinstance(zero, dict) else None
    if (offload or {}).get("device", "none") != "none" and config.get("zero_force_ds_cpu_optimizer") is True:
        text = "DeepSpeed would put its own in place of ours. Remove zero_force_ds_cpu_optimizer from its config."
        problems.add("optimizer", text)
    has_half_masters = any((config.get(key) or {}).get(f"{key}_master_weights_and_grads") for key in ("fp16", "bf16"))
    is_offloaded = _stage(config) == 3 and (offload or {}).get("device", "none") != "none"
    if is_offloaded and ((offload or {}).get("ratio", 1) != 1 or has_half_masters):
        text = "DeepSpeed offloads in part, or with half-precision masters, only for an optimizer that it has built."
        problems.add("optimizer", f"{text} Remove ratio and master_weights_and_grads from its config.")
    if data_of(plan).settings.in_backward:
        problems.add("in_backward", str(DeepSpeed().refusal("in_backward", [Need.FINAL_GRADIENTS])))
    if engine:
        _check_engine(plan, engine, problems)
    problems.raise_any()

    config.update(zero_allow_untested_optimizer=True, zero_force_ds_cpu_optimizer=False)
    if decides_clipping(plan):
        ours, theirs = groups[0].max_grad_norm or 0.0, config.get("gradient_clipping", "auto")
        if theirs not in ("auto", ours, expected_clipping):
            warn(f"Using the config's max_grad_norm, and ignoring DeepSpeed's gradient_clipping={theirs}.", callers=1)
        config["gradient_clipping"] = ours if engine else 0.0  # else our step clips


def _check_engine(plan: Plan, engine: DeepSpeedClips, problems: Problems) -> None:
    groups = data_of(plan).groups
    check_stages(engine, stages_set_by(data_of(plan).settings, groups), problems)
    for group in groups:
        check_class(engine, group, problems)
        if engine.divides and issubclass(group.optimizer.cls, Adagrad):
            text = "DeepSpeed builds an Adagrad of its own in place of ours, and would step that. Use another class."
            problems.add(f"{group.path}.optimizer", text)
        if group.max_grad_norm_each or (group.clips_alone and len(groups) > 1):
            text = "DeepSpeed clips all tensors by one norm. Set max_grad_norm at the top level only, as a number."
            problems.add(group.sources["max_grad_norm"], text)


def build(
    plan: Plan, model: Model, config: dict[str, Any], engine: DeepSpeedClips | None
) -> tuple[Optimizer, GroupScheduler]:
    splits_experts = _stage(config) in (1, 2)
    if splits_experts:
        tree = Tree(model)
        plan = Plan(with_experts_apart(data_of(plan), [tree.tensors[index] for index in bind(data_of(plan), tree)]))
    optimizer, scheduler = build_for_trainer(plan, model, keeps_masters=isinstance(engine, DeepSpeed))
    if config.get("checkpoint", {}).get("load_universal"):
        allow_groups_in_another_order()
    runtime = scheduling_of(scheduler).runtime
    if splits_experts:
        mark_experts(runtime.table)
    if engine:
        runtime.engine = engine
        engine.prepare(optimizer, runtime.table, runtime.clock)
    runtime.engine.loads_scheduler = True  # at every stage
    return optimizer, scheduler

"""Lightning: `return configure_optimizers(self, factory)`."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from .._errors import Problems, config_error, suggest, warn
from .._factory import OptimizerFactory
from .._model.observing import Example
from .._model.wrappers import lineage, unwrap
from .._plan import Plan
from .._runtime.runtime import has_modes
from .._runtime.scheduler import GroupScheduler
from .._schedules.sizes import each, size_for
from .._torch import set_handles_scaling
from . import _deepspeed_config
from ._callbacks import (
    CheckResumedStep,
    FeedMetric,
    FeedTokens,
    FollowEpochs,
    KeepStatistics,
    SwitchModes,
    add_callback,
    remove_callbacks,
)
from ._libraries import require_library_of
from ._shared import (
    decides_clipping,
    deepspeed_config_of,
    ends_by_tokens,
    may_need_epochs,
    pasted_from_lightning,
    refuse_under_in_backward,
)
from ._tokens import TokenCounter

__all__ = ["configure_optimizers"]

# For each module on which the lr finder has run, the rates that it had before.
_BEFORE_FINDER: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def configure_optimizers(
    module: Any,
    factory: OptimizerFactory,
    *,
    monitor: str | None = None,
    optimizers: Sequence[str | Sequence[str]] | None = None,
    count_tokens: Callable[[Any], Any] | None = None,
    example: Example | None = None,
) -> Any:
    """Return what `LightningModule.configure_optimizers` should. The length of the run comes from the Trainer.

    Args:
        module: the LightningModule, which is also the model that the config's names refer to.
        factory: the `OptimizerFactory`.
        monitor: the logged value that ReduceLROnPlateau reads. Left out, the schedule's own, or else "val_loss".
        optimizers: under manual optimization, the groups of each optimizer, as a name or a list of names. Left out,
            each of the config's parts has an optimizer, or without parts each group.
        count_tokens: takes a batch of one process and returns its tokens. Durations in tokens then follow their sum.
        example: a function that runs one forward pass and returns its outputs. It decides roles and depths.

    >>> import lightning
    >>> from paramgroups import OptimizerFactory
    >>> from paramgroups.integrations.lightning import configure_optimizers
    >>> class Module(lightning.LightningModule):
    ...     def configure_optimizers(self):
    ...         return configure_optimizers(self, OptimizerFactory(lr=1e-3, schedule="cosine"))
    """
    trainer = module.trainer
    require_library_of(trainer)
    steps = trainer.estimated_stepping_batches
    total_steps = int(steps) if 0 < steps < math.inf and not (count_tokens and ends_by_tokens(factory)) else None
    # The strategy has wrapped the module by now. Only the wrapper shows FSDP's true shapes, and that it is too late
    # to freeze.
    wrapper = trainer.strategy.model
    model = wrapper if wrapper is not None and unwrap(wrapper) is module else module
    plan = factory.plan(
        model, total_steps=total_steps, steps_per_epoch=_steps_per_epoch(trainer, factory), example=example
    )
    _mind_the_finder(module, plan)
    if optimizers is not None:
        _check_split(module, plan, optimizers)
    accumulates = trainer.accumulate_grad_batches > 1 or _callbacks(trainer, "GradientAccumulationScheduler")
    needs_gradients = {
        "accumulate_grad_batches": accumulates,
        "the scaler of 16-mixed": getattr(trainer.precision_plugin, "scaler", None),
        "gradient_clip_val": trainer.gradient_clip_val and not decides_clipping(plan),
    }
    refuse_under_in_backward(plan, needs_gradients)
    config = deepspeed_config_of(trainer.strategy)
    remove_callbacks(trainer)
    if _callbacks(trainer, "StochasticWeightAveraging") and plan._layout.frozen_stats:
        add_callback(trainer, KeepStatistics)
    if not module.automatic_optimization:
        pairs = _manual_pairs(plan, model, optimizers, config)
        _add_callbacks(trainer, [scheduler for _, scheduler in pairs], count_tokens)
        return [{"optimizer": optimizer, "lr_scheduler": scheduler} for optimizer, scheduler in pairs]

    optimizer, scheduler = plan.build(model) if config is None else _build_for_deepspeed(plan, model, config)
    if trainer.gradient_clip_val and decides_clipping(plan) and config is None:
        warn(f"Using max_grad_norm from the config, and ignoring gradient_clip_val={trainer.gradient_clip_val}.")
        trainer.gradient_clip_val = None
    if trainer.gradient_clip_val or _reads_gradients_before_the_step(module):
        set_handles_scaling(optimizer, False)  # so that Lightning unscales them first
    pasted = pasted_from_lightning(plan)
    if scheduler._takes_metric:
        scheduler._metric_comes_apart = True
        add_callback(trainer, FeedMetric, scheduler, monitor or pasted.get("monitor", "val_loss"), pasted.get("unit"))
    if scheduler._schedules.counts_epochs and not plan._layout.settings.steps_per_epoch:
        add_callback(trainer, FollowEpochs, scheduler, _counted_in_steps(plan))
    add_callback(trainer, CheckResumedStep, scheduler)
    _add_callbacks(trainer, [scheduler], count_tokens)
    stepping = {"scheduler": scheduler, "interval": "step", "name": pasted.get("name")}
    return {"optimizer": optimizer, "lr_scheduler": stepping}


def _add_callbacks(trainer: Any, schedulers: list[GroupScheduler], count_tokens: Any) -> None:
    if count_tokens:
        counters = [TokenCounter(scheduler, trainer.strategy.root_device) for scheduler in schedulers]
        add_callback(trainer, FeedTokens, counters, count_tokens)
    if with_modes := [scheduler.optimizer for scheduler in schedulers if has_modes(scheduler.optimizer)]:
        add_callback(trainer, SwitchModes, with_modes)


def _counted_in_steps(plan: Plan) -> list[str]:
    """Return the keys whose durations are neither in epochs nor percentages."""
    durations: dict[str, Any] = {"total_steps": plan._layout.settings.total_steps}
    for group in plan._layout.groups:
        durations |= {group.path_of(key): getattr(group, key) for key in ("frozen_until", "frozen_after")}
        for schedule in group.schedules.values():
            own = dict(schedule.durations())
            if "interval" in own:  # then plain numbers count intervals
                own = {key: value for key, value in own.items() if key == "interval" or _has_a_unit(value)}
            elif not schedule.is_built_in and own.keys() <= schedule.own.keys():
                own["type"] = 1
            durations |= {schedule.path_of(key): value for key, value in own.items()}
    counted = {
        path: [item for item in each(value) if item and size_for(item) in (None, "tokens_per_step")]
        for path, value in durations.items()
    }
    return [path for path, items in counted.items() if items]


def _has_a_unit(value: Any) -> bool:
    return not all(isinstance(item, int) for item in each(value))


def _manual_pairs(plan: Plan, model: Any, optimizers: Any, config: Any) -> list[Any]:
    if config is not None:
        if len(optimizers or plan._layout.parts or {group.steps_with for group in plan._layout.groups}) > 1:
            raise config_error([("optimizers", "DeepSpeed takes one optimizer. Pass one list with all the groups.")])
        return [_build_for_deepspeed(plan, model, config)]
    pairs = plan._parts(model).values() if optimizers is None else [plan.build(model, only=o) for o in optimizers]
    for optimizer, _ in pairs:
        set_handles_scaling(optimizer, False)  # or `clip_gradients` would refuse it
    return list(pairs)


def _build_for_deepspeed(plan: Plan, model: Any, config: dict[str, Any]) -> tuple[Any, GroupScheduler]:
    engine = _deepspeed_config.engine_for(config, model)
    _deepspeed_config.reconcile(plan, config, engine, expected_clipping=0)  # Lightning's value for no clipping
    return _deepspeed_config.build(plan, model, config, engine)


def _reads_gradients_before_the_step(module: Any) -> bool:
    """Return whether the module or a callback has overridden one of the hooks for that."""
    hooks = [getattr(owner, "on_before_optimizer_step", None) for owner in (module, *module.trainer.callbacks)]
    hooks.append(module.configure_gradient_clipping)
    packages = {getattr(hook, "__module__", "").partition(".")[0] for hook in filter(None, hooks)}
    return not packages <= {"lightning", "pytorch_lightning"}


def _callbacks(trainer: Any, name: str) -> list[Any]:
    """Return the callbacks of a class, by its name, since either of Lightning's two packages may have it."""
    return [callback for callback in trainer.callbacks if any(own == name for _, own in lineage(type(callback)))]


def _check_split(module: Any, plan: Plan, optimizers: Sequence[str | Sequence[str]]) -> None:
    problems, known = Problems(), plan._layout.settings.written_groups
    named = [name for item in optimizers for name in ([item] if isinstance(item, str) else item)]
    if module.automatic_optimization:
        problems.add("optimizers", "is for manual optimisation. Set automatic_optimization = False, or leave it out.")
    for name in dict.fromkeys(named):
        if name not in known:
            problems.add("optimizers", f'there is no group "{name}". {suggest(name, known)}')
        elif named.count(name) > 1:
            problems.add("optimizers", f'names the group "{name}" twice. Keep it in one optimizer.')
    for name in dict.fromkeys(group.steps_with for group in plan._layout.groups):
        if name not in named:
            problems.add("optimizers", f'leaves out the group "{name}", which would never train. Add it, or freeze it.')
    problems.raise_any()


def _mind_the_finder(module: Any, plan: Plan) -> None:
    """Warn if `Tuner.lr_find` has left a rate in an attribute, which the factory does not read."""
    rates = {key: getattr(module, key, module.hparams.get(key)) for key in ("lr", "learning_rate")}
    if _callbacks(module.trainer, "LearningRateFinder"):
        _BEFORE_FINDER[module] = rates
        return
    used = [group.lr for group in plan._layout.groups]
    for key, before in _BEFORE_FINDER.pop(module, {}).items():
        if rates[key] != before and rates[key] not in used:
            warn(f"The lr finder has set {key} to {rates[key]:.3g}, which the factory does not read. Set lr to it.")


def _steps_per_epoch(trainer: Any, factory: OptimizerFactory) -> int | None:
    """Return the updates in an epoch, or None if the data have no length or the accumulation changes."""
    if trainer.train_dataloader is None and may_need_epochs(factory):  # with max_epochs=-1, nothing has loaded it yet
        trainer.fit_loop.setup_data()
    batches, accumulation = trainer.num_training_batches, {trainer.accumulate_grad_batches}
    for callback in _callbacks(trainer, "GradientAccumulationScheduler"):
        accumulation = set(callback.scheduling.values())
    return math.ceil(batches / accumulation.pop()) if 0 < batches < math.inf and len(accumulation) == 1 else None

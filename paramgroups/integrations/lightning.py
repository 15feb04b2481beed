"""Lightning: `return configure_optimizers(self, factory)`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from .._errors import Problems, config_error, quiet, suggest, warn
from .._factory import OptimizerFactory, settings_of
from .._plan import Plan, data_of
from .._roles.example import Example
from .._roles.refusing import example_is_passed_as
from .._runtime.runtime import has_modes
from .._runtime.scheduler import GroupScheduler, scheduling_of
from .._schedules.descriptions import sizes_used_by
from .._schedules.sizes import size_for
from .._torch import TorchGroup
from .._wrappers import lineage, unwrap
from . import _deepspeed_config
from ._callbacks import (
    AtTrainStart,
    FeedMetric,
    FeedTokens,
    FollowEpochs,
    KeepStatistics,
    KeepTime,
    SwitchModes,
    add_callback,
    remove_callbacks,
)
from ._shared import (
    TokenCounter,
    build_for_trainer,
    build_several,
    decides_clipping,
    deepspeed_config_of,
    ends_by_tokens,
    may_need_epochs,
    pasted_from_lightning,
    refuse_under_in_backward,
    send_samples,
    send_to_loggers,
)

if TYPE_CHECKING:
    from lightning import LightningModule, Trainer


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
    steps = _steps_of_run(trainer)
    # Where the accumulation changes, epochs are not alike. A config that counts none then goes by the updates alone.
    by_updates = _accumulation_changes(trainer) and (steps == trainer.max_steps or not may_need_epochs(factory))
    if _accumulation_changes(trainer) and not by_updates and 0 < steps < math.inf:
        steps = trainer.max_epochs * _updates_in(trainer, 0)
    total_steps = int(steps) if 0 < steps < math.inf and not (count_tokens and ends_by_tokens(factory)) else None
    if not module.automatic_optimization and trainer.max_steps > 0 and settings_of(factory).total_steps:
        total_steps = None  # max_steps counts the steps of all optimizers
    # The strategy has wrapped the module by now. Only the wrapper shows FSDP's true shapes, and that it is too late
    # to freeze.
    wrapper = trainer.strategy.model
    model = wrapper if wrapper is not None and unwrap(wrapper) is module else module
    with (
        quiet() if trainer.fast_dev_run else contextlib.nullcontext(),  # no duration fits a run of one batch
        example_is_passed_as("configure_optimizers(self, factory, example=lambda: self({inputs}))"),
    ):
        plan = factory.plan(
            model, total_steps=total_steps, steps_per_epoch=_steps_per_epoch(trainer, factory), example=example
        )
    remove_callbacks(trainer)
    _mind_the_finder(module, plan)
    if optimizers is not None:
        _check_split(module, plan, optimizers)
    accumulates = trainer.accumulate_grad_batches > 1 or _accumulation_changes(trainer)
    needs_gradients = {
        "accumulate_grad_batches": accumulates,
        "the scaler of 16-mixed": getattr(trainer.precision_plugin, "scaler", None),
        "gradient_clip_val": trainer.gradient_clip_val and not decides_clipping(plan),
    }
    refuse_under_in_backward(plan, needs_gradients)
    config = deepspeed_config_of(trainer.strategy)
    if _callbacks(trainer, "StochasticWeightAveraging") and data_of(plan).frozen_stats:
        add_callback(trainer, KeepStatistics)
    if not module.automatic_optimization:
        pairs = _manual_pairs(plan, model, optimizers, trainer)
        _add_callbacks(trainer, [scheduler for _, scheduler in pairs], count_tokens)
        return [{"optimizer": optimizer, "lr_scheduler": scheduler} for optimizer, scheduler in pairs]

    has_tokens = count_tokens and data_of(plan).sizes.tokens_per_step
    if not has_tokens and not data_of(plan).settings.steps_per_epoch:
        plan = _counting_epochs(plan, trainer, by_updates)
    if config is not None:
        optimizer, scheduler = _build_for_deepspeed(plan, model, config)
    else:
        clips = bool(trainer.gradient_clip_val) and not decides_clipping(plan)
        optimizer, scheduler = build_for_trainer(
            plan, model, unscales=clips or _reads_gradients_before_the_step(module)
        )
        if trainer.gradient_clip_val and not clips:
            warn(f"Using max_grad_norm from the config, and ignoring gradient_clip_val={trainer.gradient_clip_val}.")
            trainer.gradient_clip_val = None
    pasted = pasted_from_lightning(plan)
    if scheduling_of(scheduler).takes_metric:
        scheduling_of(scheduler).metric_comes_apart = True
        logged = monitor or pasted.get("monitor", "val_loss")
        add_callback(trainer, FeedMetric, scheduler, logged, pasted.get("unit"), int(pasted.get("frequency", 1)))
    schedules = scheduling_of(scheduler).schedules
    ends_with_epochs = (
        schedules.sizes.counted == "epoch" and schedules.sizes.steps_per_epoch and schedules.counts_tokens
    )
    if (schedules.counts_epochs or ends_with_epochs) and not data_of(plan).settings.steps_per_epoch:
        add_callback(trainer, FollowEpochs, scheduler)
    add_callback(trainer, KeepTime, scheduler)
    _add_callbacks(trainer, [scheduler], count_tokens)
    stepping = {"scheduler": scheduler, "interval": "step", "name": pasted.get("name")}
    return {"optimizer": optimizer, "lr_scheduler": stepping}


def _add_callbacks(trainer: Trainer, schedulers: list[GroupScheduler], count_tokens: object) -> None:
    for scheduler in schedulers:
        send_samples(scheduler, functools.partial(send_to_loggers, weakref.proxy(trainer)))
    if count_tokens:
        counters = [TokenCounter(scheduler, trainer.strategy.root_device) for scheduler in schedulers]
        add_callback(trainer, FeedTokens, counters, count_tokens)
    for monitor in _callbacks(trainer, "LearningRateMonitor"):
        monitor._extract_momentum = functools.partial(_extract_momentum, monitor)  # noqa: SLF001
    if with_modes := [scheduler.optimizer for scheduler in schedulers if has_modes(scheduler.optimizer)]:
        add_callback(trainer, SwitchModes, with_modes)


def _extract_momentum(monitor: Any, param_group: TorchGroup, name: str, use_betas: bool) -> Any:
    """Stand in for a method of LearningRateMonitor, which would read the same key in the groups of all classes."""
    return type(monitor)._extract_momentum(monitor, param_group, name, use_betas="betas" in param_group)  # noqa: SLF001


def _counting_epochs(plan: Plan, trainer: Trainer, by_updates: bool) -> Plan:
    """Return the plan with its durations in epochs bound to the trainer's count of epochs."""
    data = data_of(plan)
    length = data.settings.total_steps
    is_by_trainer = trainer.max_steps != data.sizes.total_steps and not by_updates
    is_in_epochs = size_for(length) == "steps_per_epoch" if length else is_by_trainer
    sizes = dataclasses.replace(data.sizes, counted="epoch", ends_by_epochs=is_in_epochs)
    return Plan(dataclasses.replace(data, sizes=sizes))


def _refuse_shared_steps(plan: Plan, trainer: Trainer, count: int) -> None:
    """Raise if the schedule takes its length from a run that `max_steps` may end, which counts `count` optimizers."""
    data = data_of(plan)
    if count < 2 or data.settings.total_steps or not 0 < trainer.max_steps < count * (data.sizes.total_steps or 0):
        return
    if "total_steps" in sizes_used_by(data.groups):
        text = (
            f"is missing. max_steps counts the steps of all {count} optimizers together, so it is not the length of "
            "their schedules. Set this to the number of times that each scheduler is stepped."
        )
        raise config_error([("total_steps", text)])


def _manual_pairs(
    plan: Plan, model: nn.Module, optimizers: Sequence[str | Sequence[str]] | None, trainer: Trainer
) -> list[Any]:
    count = len(optimizers or data_of(plan).parts or {group.steps_with for group in data_of(plan).groups})
    _refuse_shared_steps(plan, trainer, count)
    if (config := deepspeed_config_of(trainer.strategy)) is not None:
        if count > 1:
            raise config_error([("optimizers", "DeepSpeed takes one optimizer. Pass one list with all the groups.")])
        return [_build_for_deepspeed(plan, model, config)]
    return build_several(plan, model, optimizers)


def _build_for_deepspeed(plan: Plan, model: nn.Module, config: dict[str, Any]) -> tuple[Any, GroupScheduler]:
    engine = _deepspeed_config.engine_in_config(config, model)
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
    return [callback for callback in trainer.callbacks if any(base == name for _, base in lineage(type(callback)))]


def _check_split(module: LightningModule, plan: Plan, optimizers: Sequence[str | Sequence[str]]) -> None:
    problems, known = Problems(), data_of(plan).settings.written_groups
    named = [name for item in optimizers for name in ([item] if isinstance(item, str) else item)]
    if module.automatic_optimization:
        problems.add("optimizers", "is for manual optimisation. Set automatic_optimization = False, or leave it out.")
    for name in dict.fromkeys(named):
        if name not in known:
            problems.add("optimizers", f'there is no group "{name}". {suggest(name, known)}')
        elif named.count(name) > 1:
            problems.add("optimizers", f'names the group "{name}" twice. Keep it in one optimizer.')
    for name in dict.fromkeys(group.steps_with for group in data_of(plan).groups):
        if name not in named:
            problems.add("optimizers", f'leaves out the group "{name}", which would never train. Add it, or freeze it.')
    problems.raise_any()


def _mind_the_finder(module: LightningModule, plan: Plan) -> None:
    """Raise if Lightning's lr finder has left a rate in an attribute, which the factory does not read."""
    data = data_of(plan)
    if not _callbacks(module.trainer, "LearningRateFinder"):
        _refuse_found_rate(module, _BEFORE_FINDER.pop(module, {}), [group.lr for group in data.groups])
        return
    _BEFORE_FINDER[module] = before = _rates_of(module)
    # As a callback of the run, it writes its rate into every torch group. That is right for one without a schedule.
    if len(data.planned_groups) > 1 or any(timeline.tracks for timeline in data.timelines().values()):
        add_callback(module.trainer, AtTrainStart, lambda module: _refuse_found_rate(module, before, []))


def _rates_of(module: LightningModule) -> dict[str, Any]:
    return {key: getattr(module, key, module.hparams.get(key)) for key in ("lr", "learning_rate")}


def _refuse_found_rate(module: LightningModule, before: dict[str, Any], used: list[Any]) -> None:
    for key, rate in _rates_of(module).items():
        if rate != before.get(key, rate) and rate not in used:
            text = (
                f"the lr finder has set the module's {key} to {rate:.3g}, which the factory does not read. Make the "
                f"factory from self.{key} in configure_optimizers, and use Tuner.lr_find. Or pass update_attr=False."
            )
            raise config_error([("lr", text)])


def _steps_of_run(trainer: Any) -> float:
    """Return the number of updates. Lightning's own estimate takes the accumulation for the same in all epochs."""
    estimate: float = trainer.estimated_stepping_batches
    if not _accumulation_changes(trainer) or trainer.max_epochs < 1 or trainer.num_training_batches == math.inf:
        return estimate
    steps = sum(_updates_in(trainer, epoch) for epoch in range(trainer.max_epochs))
    return min(steps, trainer.max_steps) if trainer.max_steps > 0 else steps


def _steps_per_epoch(trainer: Trainer, factory: OptimizerFactory) -> int | None:
    """Return the updates in the first epoch, or None if the data have no length."""
    if trainer.train_dataloader is None and may_need_epochs(factory):  # with max_epochs=-1, nothing has loaded it yet
        trainer.fit_loop.setup_data()
    return _updates_in(trainer, 0) if 0 < trainer.num_training_batches < math.inf else None


def _accumulation_changes(trainer: Trainer) -> bool:
    return bool(_callbacks(trainer, "GradientAccumulationScheduler"))


def _updates_in(trainer: Trainer, epoch: int) -> int:
    accumulation = trainer.accumulate_grad_batches
    for callback in _callbacks(trainer, "GradientAccumulationScheduler"):
        accumulation = callback.get_accumulate_grad_batches(epoch)
    updates: int = math.ceil(trainer.num_training_batches / accumulation)
    return updates

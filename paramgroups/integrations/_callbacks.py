"""The callbacks through which our scheduler and our optimizer follow Lightning's events."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from .._errors import suggest
from .._freezing import has_frozen_stats
from .._runtime.resuming import convert_epochs
from .._runtime.scheduler import GroupScheduler, scheduling_of
from .._wrappers import lineage
from ._shared import TokenCounter

if TYPE_CHECKING:
    from lightning import LightningModule, Trainer


class _Ours:
    """The base of our callbacks. Each gets Lightning's own base too, from whichever of its two packages is in use."""


def add_callback(trainer: Any, cls: type, *arguments: Any) -> None:
    """Put it in front of all others, so that loggers and checkpoints see what it has done."""
    is_old = ("pytorch_lightning", "Trainer") in lineage(type(trainer))
    trainer.callbacks.insert(0, _callback_class(cls, "pytorch_lightning" if is_old else "lightning")(*arguments))


def remove_callbacks(trainer: Any) -> None:
    trainer.callbacks[:] = [callback for callback in trainer.callbacks if not isinstance(callback, _Ours)]


@functools.cache
def _callback_class(cls: type, package: str) -> type:
    return type(cls.__name__, (cls, importlib.import_module(package).Callback), {})


def _is_in_charge(trainer: Trainer, scheduler: GroupScheduler) -> bool:
    """Return False once a callback has put another scheduler in its place."""
    return any(config.scheduler is scheduler for config in trainer.lr_scheduler_configs)


class AtTrainStart(_Ours):
    def __init__(self, check: Callable[[Any], None]) -> None:
        self._check = check

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check(pl_module)


class FeedTokens(_Ours):
    def __init__(self, counters: list[TokenCounter], count_tokens: Callable[[Any], Any]) -> None:
        self._counters, self._count_tokens = counters, count_tokens

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        tokens = self._count_tokens(batch)
        for counter in self._counters:
            counter.add(tokens)


class FeedMetric(_Ours):
    """Hands the metric to the scheduler. Lightning's own plateau step comes after the checkpoint, and is lost to it.

    A metric of the validation is read when that ends. One of the training is whole only after all hooks at the end of
    the epoch, or of the batch with the `unit` "step". So it is due from then on, and read before the next use.
    A block in Lightning's form has a `unit`. It gets the latest value just when Lightning would give it one.
    """

    def __init__(self, scheduler: GroupScheduler, monitor: str, unit: str | None, frequency: int) -> None:
        self._scheduler, self._monitor, self._unit, self._frequency = scheduler, monitor, unit, frequency
        self._fed_at = 0
        self._is_due = self._has_validated = self._is_of_validation = False
        self._before_validation: Tensor | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fed_at = self._scheduler.last_epoch  # a resumed run may validate again where it was saved

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before_validation = trainer.callback_metrics.get(self._monitor)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._has_validated = True
            if trainer.callback_metrics.get(self._monitor) is not self._before_validation:
                self._is_of_validation = not self._unit
                if not self._unit or self._is_due or (trainer.is_last_batch and self._ends_an_interval(trainer)):
                    self._feed(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        has_updated = (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch
        self._is_due = self._unit == "step" and has_updated and (batch_idx + 1) % self._frequency == 0

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_due |= not self._unit or self._ends_an_interval(trainer)

    def _ends_an_interval(self, trainer: Trainer) -> bool:
        return self._unit == "epoch" and (trainer.current_epoch + 1) % self._frequency == 0

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        self._feed_if_due(trainer)

    on_train_epoch_start = on_train_end = on_train_batch_start

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._is_due and checkpoint.get("lr_schedulers") and _is_in_charge(trainer, self._scheduler):
            self._feed_if_due(trainer)
            checkpoint["lr_schedulers"] = [self._scheduler.state_dict()]

    def _feed_if_due(self, trainer: Trainer) -> None:
        if not self._is_due or self._is_of_validation:
            return
        self._is_due, may_come_later = False, trainer.enable_validation and not self._has_validated
        if self._monitor in trainer.callback_metrics or not may_come_later:
            self._feed(trainer)

    def _feed(self, trainer: Trainer) -> None:
        if self._scheduler.last_epoch == self._fed_at:
            return
        if self._monitor not in trainer.callback_metrics:
            logged = suggest(self._monitor, trainer.callback_metrics)
            raise KeyError(f'ReduceLROnPlateau reads "{self._monitor}", which is not logged. Pass monitor=. {logged}')
        self._fed_at = self._scheduler.last_epoch
        scheduling_of(self._scheduler).observe(trainer.callback_metrics[self._monitor], is_chosen=bool(self._unit))


class FollowEpochs(_Ours):
    """Gives the scheduler the trainer's count of epochs, which durations in epochs follow whatever their length."""

    def __init__(self, scheduler: GroupScheduler) -> None:
        self._scheduler = scheduler
        self._planned = scheduling_of(scheduler).schedules.sizes.steps_per_epoch or 1
        self._first_epoch = 0

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        # A second `fit` starts the schedule anew, and the trainer's counts go on.
        earlier = 1 - self._scheduler.last_epoch / trainer.global_step if trainer.global_step else 1
        if not (self._scheduler.last_epoch and trainer.reload_dataloaders_every_n_epochs):
            self._first_epoch = round(trainer.current_epoch * max(earlier, 0))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        self._follow(trainer, batch_idx // trainer.accumulate_grad_batches)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        is_last = batch_idx + 1 == trainer.num_training_batches
        self._follow(trainer, self._updates(trainer) if is_last else (batch_idx + 1) // trainer.accumulate_grad_batches)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (trainer.should_stop or trainer.global_step == trainer.max_steps):  # the data may have ended early
            self._follow(trainer, self._updates(trainer))

    def _updates(self, trainer: Trainer) -> int:
        batches = trainer.num_training_batches
        return math.ceil(batches / trainer.accumulate_grad_batches) if 0 < batches < math.inf else self._planned

    def _follow(self, trainer: Trainer, done: int) -> None:
        """Give the scheduler the trainer's place in the epoch. `done` counts the updates of this epoch."""
        scheduler, planned = self._scheduler, self._planned
        step = (trainer.current_epoch - self._first_epoch) * planned + done * planned // self._updates(trainer)
        if not _is_in_charge(trainer, scheduler):
            return
        if scheduling_of(scheduler).schedules.sizes.counted == "epoch":
            scheduling_of(scheduler).follow_epochs(step)
        elif step != scheduler.last_epoch:
            raise RuntimeError(
                f"An epoch does not have the {planned} updates that were planned, and the schedule cannot follow both "
                "the tokens and the epochs. Write its durations in one of the two, or set steps_per_epoch."
            )


class KeepTime(_Ours):
    """Keeps the scheduler's step that of the trainer: after the load of another's state, and once it is replaced."""

    def __init__(self, scheduler: GroupScheduler) -> None:
        self._scheduler = scheduler

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if scheduling_of(self._scheduler).has_foreign_step:
            scheduling_of(self._scheduler).runtime.clock.expect_updates(trainer.global_step)
            convert_epochs(scheduling_of(self._scheduler), trainer.global_step / max(trainer.current_epoch, 1))

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        if not _is_in_charge(trainer, self._scheduler):  # as under weight averaging. `frozen_until` still holds.
            scheduling_of(self._scheduler).keep_time(trainer.global_step)


class SwitchModes(_Ours):
    """Gives the model a schedule-free optimizer's averaged weights for validation, for checkpoints and at the end."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._optimizers, self._mode = optimizers, ""

    def _switch(self, mode: str) -> None:
        if self._mode != mode:
            self._mode = mode
            for optimizer in self._optimizers:
                getattr(optimizer, mode)()

    def on_train_batch_start(self, *_: object) -> None:
        self._switch("train")

    def on_validation_start(self, *_: object) -> None:
        self._switch("eval")

    on_train_end = on_validation_start

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._mode != "train":
            return
        self._switch("eval")  # Lightning has collected the state already, and has no hook before that
        checkpoint["state_dict"] = trainer.strategy.lightning_module_state_dict()
        if "optimizer_states" in checkpoint:
            checkpoint["optimizer_states"] = list(map(trainer.strategy.optimizer_state, trainer.optimizers))


class KeepStatistics(_Ours):
    """StochasticWeightAveraging puts new buffers into each norm layer, in order to measure the statistics anew."""

    def __init__(self) -> None:
        self._kept: dict[Any, dict[str, Any]] = {}

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        layers = filter(has_frozen_stats, pl_module.modules())
        self._kept = {
            layer: {name: buffer.clone() for name, buffer in layer.named_buffers(recurse=False)} for layer in layers
        }

    def on_train_batch_start(self, *_: object) -> None:
        for layer, buffers in self._kept.items():
            for name, kept in buffers.items():
                layer.get_buffer(name).copy_(kept)
        self._kept = {}

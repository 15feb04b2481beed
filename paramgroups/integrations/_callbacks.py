"""The callbacks through which our scheduler and our optimizer follow Lightning's events."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

from .._binding import has_frozen_stats
from .._errors import some, suggest, warn
from .._model.wrappers import lineage
from .._runtime.scheduler import GroupScheduler
from ._tokens import TokenCounter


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


def _is_in_charge(trainer: Any, scheduler: GroupScheduler) -> bool:
    """Return False once a callback has put another scheduler in its place."""
    return any(config.scheduler is scheduler for config in trainer.lr_scheduler_configs)


class FeedTokens(_Ours):
    def __init__(self, counters: list[TokenCounter], count_tokens: Callable[[Any], Any]) -> None:
        self._counters, self._count_tokens = counters, count_tokens

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        tokens = self._count_tokens(batch)
        for counter in self._counters:
            counter.add(tokens)


class FeedMetric(_Ours):
    """Hands the metric to the scheduler. Lightning's own plateau step comes after the checkpoint, and is lost to it.

    A metric of the validation is read when that ends. One of the training is whole only after all hooks at the end of
    the epoch, or of the batch with the `unit` "step". So it is due from then on, and read before the next use.
    """

    def __init__(self, scheduler: GroupScheduler, monitor: str, unit: str | None) -> None:
        self._scheduler, self._monitor, self._by_step = scheduler, monitor, unit == "step"
        self._fed_at = 0
        self._is_due = self._has_validated = self._is_of_validation = False
        self._before_validation: Any = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._fed_at = self._scheduler.last_epoch  # a resumed run may validate again where it was saved

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._before_validation = trainer.callback_metrics.get(self._monitor)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._has_validated = True
            if trainer.callback_metrics.get(self._monitor) is not self._before_validation:
                self._is_of_validation = True
                self._feed(trainer)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._is_due = self._by_step

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._is_due = True

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._feed_if_due(trainer)

    on_train_epoch_start = on_train_end = on_train_batch_start

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._is_due and checkpoint.get("lr_schedulers") and _is_in_charge(trainer, self._scheduler):
            self._feed_if_due(trainer)
            checkpoint["lr_schedulers"] = [self._scheduler.state_dict()]

    def _feed_if_due(self, trainer: Any) -> None:
        if not self._is_due or self._is_of_validation:
            return
        self._is_due, may_come_later = False, trainer.enable_validation and not self._has_validated
        if self._monitor in trainer.callback_metrics or not may_come_later:
            self._feed(trainer)

    def _feed(self, trainer: Any) -> None:
        if self._scheduler.last_epoch == self._fed_at:
            return
        if self._monitor not in trainer.callback_metrics:
            logged = suggest(self._monitor, trainer.callback_metrics)
            raise KeyError(f'ReduceLROnPlateau reads "{self._monitor}", which is not logged. Pass monitor=. {logged}')
        self._fed_at = self._scheduler.last_epoch
        self._scheduler._observe(trainer.callback_metrics[self._monitor])


class FollowEpochs(_Ours):
    """Where epochs differ in length, moves the scheduler by one `steps_per_epoch` in each of them all the same.

    That would upset the durations that count steps. `counted_in_steps` has their keys, and with any it only warns.
    """

    def __init__(self, scheduler: GroupScheduler, counted_in_steps: list[str]) -> None:
        self._scheduler, self._counted_in_steps = scheduler, counted_in_steps
        self._planned = scheduler._schedules.sizes.steps_per_epoch or 1
        self._first_epoch = 0
        self._may_differ = self._has_warned = False

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not self._scheduler.last_epoch:  # a second `fit` starts the schedule anew
            self._first_epoch = trainer.current_epoch
        # After a resume, the lengths of the earlier epochs are not known.
        self._may_differ = bool(trainer.reload_dataloaders_every_n_epochs)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._move(trainer, batch_idx // trainer.accumulate_grad_batches)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        is_last = batch_idx + 1 == trainer.num_training_batches
        self._move(trainer, self._updates(trainer) if is_last else (batch_idx + 1) // trainer.accumulate_grad_batches)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        has_stopped = trainer.should_stop or trainer.global_step == trainer.max_steps
        if self._scheduler.last_epoch % self._planned and not has_stopped:  # the data or the module ended it early
            self._may_differ = True
            self._move(trainer, self._updates(trainer))

    def _updates(self, trainer: Any) -> int:
        batches = trainer.num_training_batches
        return math.ceil(batches / trainer.accumulate_grad_batches) if 0 < batches < math.inf else self._planned

    def _move(self, trainer: Any, done: int) -> None:
        """Move the scheduler to the trainer's place in the epoch. `done` counts the updates of this epoch."""
        updates = self._updates(trainer)
        self._may_differ |= updates != self._planned
        step = (trainer.current_epoch - self._first_epoch) * self._planned + done * self._planned // updates
        if not self._may_differ or step == self._scheduler.last_epoch or not _is_in_charge(trainer, self._scheduler):
            return
        if not self._counted_in_steps:
            self._scheduler._move_to(step)
        elif not self._has_warned:
            self._has_warned = True
            warn(
                f"The epochs differ in length, but the schedule takes each for {self._planned} updates, because "
                f"{some(self._counted_in_steps, 4)} counts steps. Write that in epochs too, or set steps_per_epoch."
            )


class CheckResumedStep(_Ours):
    """Gives the trainer's count of updates to a scheduler that has loaded the state of another."""

    def __init__(self, scheduler: GroupScheduler) -> None:
        self._scheduler = scheduler

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._scheduler._has_foreign_step:
            self._scheduler._runtime.clock.expect_updates(trainer.global_step)


class SwitchModes(_Ours):
    """Gives the model a schedule-free optimizer's averaged weights for validation, for checkpoints and at the end."""

    def __init__(self, optimizers: list[Any]) -> None:
        self._optimizers, self._mode = optimizers, ""

    def _switch(self, mode: str) -> None:
        if self._mode != mode:
            self._mode = mode
            for optimizer in self._optimizers:
                getattr(optimizer, mode)()

    def on_train_batch_start(self, *_: Any) -> None:
        self._switch("train")

    def on_validation_start(self, *_: Any) -> None:
        self._switch("eval")

    on_train_end = on_validation_start

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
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

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        layers = filter(has_frozen_stats, pl_module.modules())
        self._kept = {
            layer: {name: own.clone() for name, own in layer.named_buffers(recurse=False)} for layer in layers
        }

    def on_train_batch_start(self, *_: Any) -> None:
        for layer, buffers in self._kept.items():
            for name, kept in buffers.items():
                layer.get_buffer(name).copy_(kept)
        self._kept = {}

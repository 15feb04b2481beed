"""Lightning: `return configure_optimizers(self, factory)`."""

from __future__ import annotations

import math
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from .._errors import suggest, warn
from .._factory import OptimizerFactory
from .._model.wrappers import unwrap
from .._runtime.scheduler import GroupScheduler
from ._shared import decides_clipping, may_need_epochs, pasted_from_lightning, refuse_deepspeed

__all__ = ["configure_optimizers"]


def configure_optimizers(module: LightningModule, factory: OptimizerFactory, *, monitor: str | None = None) -> Any:
    """What `LightningModule.configure_optimizers` should return: schedules that step with each update.

    ReduceLROnPlateau reads the logged value `monitor` after each validation, or without one after each epoch. Left out,
    that is the schedule's own `monitor`, or else "val_loss". Under manual optimisation there is one optimizer and one
    scheduler for each group, in the plan's order.
    """
    trainer = module.trainer
    refuse_deepspeed("DeepSpeed" in type(trainer.strategy).__name__)
    steps = trainer.estimated_stepping_batches
    total_steps = int(steps) if 0 < steps < math.inf else None
    plan = factory.plan(module, total_steps=total_steps, steps_per_epoch=_steps_per_epoch(trainer, factory))
    # DDP has wrapped the module by now, and only the wrapper shows that it is too late to freeze.
    wrapper = trainer.strategy.model
    model = wrapper if wrapper is not None and unwrap(wrapper) is module else module
    if not module.automatic_optimization:
        return [
            {"optimizer": optimizer, "lr_scheduler": scheduler} for optimizer, scheduler in plan._parts(model).values()
        ]

    optimizer, scheduler = plan.build(model)
    if trainer.gradient_clip_val and decides_clipping(plan):
        warn(
            f"The config's max_grad_norm holds, and the Trainer's gradient_clip_val={trainer.gradient_clip_val} is off."
        )
        trainer.gradient_clip_val = None
    pasted = pasted_from_lightning(plan)
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    callbacks[:] = [callback for callback in callbacks if not isinstance(callback, _MetricFeed)]
    if scheduler._takes_metric:
        scheduler._metric_comes_apart = True
        callbacks.insert(0, _MetricFeed(scheduler, monitor or pasted.get("monitor", "val_loss")))
    return {
        "optimizer": optimizer,
        "lr_scheduler": {"scheduler": scheduler, "interval": "step", "name": pasted.get("name")},
    }


def _steps_per_epoch(trainer: Trainer, factory: OptimizerFactory) -> int | None:
    """None where the data have no length, or a callback changes the accumulation from epoch to epoch."""
    if trainer.train_dataloader is None and may_need_epochs(factory):  # with max_epochs=-1, nothing has loaded it yet
        trainer.fit_loop.setup_data()
    batches, accumulation = trainer.num_training_batches, {trainer.accumulate_grad_batches}
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, GradientAccumulationScheduler):
            accumulation = set(callback.scheduling.values())
    return math.ceil(batches / accumulation.pop()) if 0 < batches < math.inf and len(accumulation) == 1 else None


class _MetricFeed(Callback):
    """Hands the metric to the scheduler. Lightning's own plateau step comes after the checkpoint, and is lost to it."""

    def __init__(self, scheduler: GroupScheduler, monitor: str) -> None:
        self._scheduler, self._monitor, self._fed_at = scheduler, monitor, 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fed_at = self._scheduler.last_epoch  # a resumed run may validate again where it was saved

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._feed(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            self._feed(trainer)

    def _feed(self, trainer: Trainer) -> None:
        if self._scheduler.last_epoch == self._fed_at:
            return
        if self._monitor not in trainer.callback_metrics:
            logged = suggest(self._monitor, trainer.callback_metrics)
            raise KeyError(f'ReduceLROnPlateau reads "{self._monitor}", which is not logged. Pass monitor=. {logged}')
        self._fed_at = self._scheduler.last_epoch
        self._scheduler._observe(trainer.callback_metrics[self._monitor])

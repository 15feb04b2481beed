"""Lightning: `return configure_optimizers(self, factory)`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import LRScheduler

from .._errors import warn
from .._factory import OptimizerFactory
from .._model.wrappers import unwrap
from .._optim.scheduler import GroupScheduler
from ._shared import decides_clipping, refuse_deepspeed

if TYPE_CHECKING:
    from lightning import LightningModule

__all__ = ["configure_optimizers"]


def configure_optimizers(module: LightningModule, factory: OptimizerFactory, *, monitor: str = "val_loss") -> Any:
    """What `LightningModule.configure_optimizers` should return: schedules that step with each update.

    ReduceLROnPlateau reads the logged value `monitor` after each validated epoch. Under manual optimisation there is
    one optimizer and one scheduler for each group, in the plan's order.
    """
    trainer = module.trainer
    refuse_deepspeed("DeepSpeed" in type(trainer.strategy).__name__)
    steps = trainer.estimated_stepping_batches
    plan = factory.plan(module, total_steps=int(steps) if 0 < steps < math.inf else None)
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
    # Under one name, or LearningRateMonitor would log every rate twice.
    name = f"lr-{type(optimizer).__name__}"
    schedulers = [{"scheduler": scheduler, "interval": "step", "name": name}]
    if not scheduler._takes_metric:
        return {"optimizer": optimizer, "lr_scheduler": schedulers[0]}
    scheduler._metric_comes_apart = True
    every = trainer.check_val_every_n_epoch or 1
    feed = {"scheduler": _MetricFeed(scheduler), "reduce_on_plateau": True, "monitor": monitor, "frequency": every}
    return [optimizer], [*schedulers, {**feed, "interval": "epoch", "name": name}]


class _MetricFeed(LRScheduler):
    """Hands each epoch's metric to the scheduler, without making it a step. The scheduler stores the metrics."""

    def __init__(self, scheduler: GroupScheduler) -> None:
        self.optimizer, self._scheduler = scheduler.optimizer, scheduler

    def step(self, metric: Any) -> None:  # type: ignore[override]
        self._scheduler._observe(metric)

    def state_dict(self) -> dict[str, Any]:
        return {}

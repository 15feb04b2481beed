"""Lightning Fabric: `model, optimizer, scheduler = setup(fabric, model, factory, total_steps=...)`."""

from __future__ import annotations

from typing import Any

from torch import nn

from .._factory import OptimizerFactory
from ._shared import refuse_deepspeed_strategy

__all__ = ["setup"]


def setup(
    fabric: Any,
    model: nn.Module,
    factory: OptimizerFactory,
    *,
    total_steps: int | str | None = None,
    steps_per_epoch: int | None = None,
    tokens_per_step: int | None = None,
) -> tuple[Any, Any, Any]:
    """Freeze, set the model up, and build an optimizer and a scheduler that `fabric.save` and `fabric.load` take.

    The sizes are the factory's. Call `scheduler.step()` after every `optimizer.step()`.
    """
    refuse_deepspeed_strategy(fabric.strategy)
    plan = factory.plan(
        model, total_steps=total_steps, steps_per_epoch=steps_per_epoch, tokens_per_step=tokens_per_step
    )
    plan.freeze(model)
    model = fabric.setup_module(model)
    optimizer, scheduler = plan.build(model)
    return model, fabric.setup_optimizers(optimizer), scheduler

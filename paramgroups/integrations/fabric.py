"""Lightning Fabric: `model, optimizer, scheduler = setup(fabric, model, factory, total_steps=...)`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from torch import nn
from typing_extensions import Unpack

from .._factory import OptimizerFactory, Run
from .._roles.refusing import example_is_passed_as
from .._traverser import Model
from .._wrappers import lineage
from . import _deepspeed_config
from ._shared import (
    build_for_trainer,
    deepspeed_config_of,
    prepare_each,
    refuse_under_in_backward,
    send_samples,
    send_to_loggers,
)

if TYPE_CHECKING:
    from lightning.fabric import Fabric

__all__ = ["setup"]


def setup(fabric: Any, model: Model, factory: OptimizerFactory, **run: Unpack[Run]) -> tuple[Any, Any, Any]:
    """Freeze, set the model up, and build an optimizer and a scheduler that `fabric.save` and `fabric.load` take.

    Call `scheduler.step()` after every `optimizer.step()`.

    Args:
        fabric: your `Fabric`.
        model: the model, not yet set up. A mapping of models gives a mapping of those that are.
        factory: the `OptimizerFactory`.
        **run: `total_steps`, `steps_per_epoch`, `tokens_per_step` and `example`, as for calling the factory.

    >>> import lightning, torch
    >>> from paramgroups import OptimizerFactory
    >>> from paramgroups.integrations.fabric import setup
    >>> factory = OptimizerFactory(lr=0.1, schedule="linear")
    >>> model, optimizer, scheduler = setup(lightning.Fabric(), torch.nn.Linear(2, 1), factory, total_steps=4)
    >>> scheduler.get_last_lr()
    [0.1]
    """
    with example_is_passed_as("setup(fabric, model, factory, ..., example=lambda: model({inputs}))"):
        plan = factory.plan(model, **run)
    refuse_under_in_backward(plan, {"the scaler of 16-mixed": getattr(fabric.strategy.precision, "scaler", None)})
    if (config := deepspeed_config_of(fabric.strategy)) is not None:
        engine = _deepspeed_config.engine_in_config(config, model)
        _deepspeed_config.reconcile(plan, config, engine)
        optimizer, scheduler = _deepspeed_config.build(plan, model, config, engine)
        model, optimizer = fabric.setup(model, optimizer)
    else:
        plan.freeze(model)
        model, _ = prepare_each(model, functools.partial(_set_up, fabric), fabric.device, fabric.world_size)
        optimizer, scheduler = build_for_trainer(plan, model)
        optimizer = fabric.setup_optimizers(optimizer)
    send_samples(scheduler, functools.partial(send_to_loggers, fabric))
    return model, optimizer, scheduler


def _set_up(fabric: Fabric, module: nn.Module) -> nn.Module:
    """Set one module up. DDP refuses one with nothing to train, so that gets the device and the precision alone."""
    is_ddp = any(name == "DDPStrategy" for _, name in lineage(type(fabric.strategy)))
    if not is_ddp or any(param.requires_grad for param in module.parameters()):
        return fabric.setup_module(module)
    vars(fabric.strategy)["setup_module"] = lambda module: module
    try:
        return fabric.setup_module(module)
    finally:
        del fabric.strategy.setup_module

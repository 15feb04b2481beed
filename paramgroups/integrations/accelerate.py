"""Accelerate: `model, optimizer, scheduler = prepare(accelerator, model, factory, total_steps=...)`."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn
from typing_extensions import Unpack

from .._factory import OptimizerFactory, Run
from .._roles.refusing import example_is_passed_as
from .._runtime.scheduler import scheduling_of
from .._traverser import Model
from . import _deepspeed_config
from ._shared import (
    BareTensors,
    build_for_trainer,
    follow_swapped_tensors,
    prepare_each,
    refuse_under_in_backward,
    require_names,
    require_one_module,
    send_samples,
)

if TYPE_CHECKING:
    from accelerate import Accelerator

__all__ = ["prepare"]

_BATCH_SIZE = "train_micro_batch_size_per_gpu"


def prepare(
    accelerator: Accelerator, model: Model, factory: OptimizerFactory, **run: Unpack[Run]
) -> tuple[Any, Any, Any]:
    """Freeze, wrap the model, and build an optimizer and a scheduler that `accelerator.save_state` knows.

    Call `scheduler.step()` after every `optimizer.step()`. It advances once an update, whatever the number of
    processes, and not while gradients accumulate or after a skipped step.

    Args:
        accelerator: your `Accelerator`. Prepare the data loaders with it first.
        model: the model, not yet prepared. A mapping of models gives a mapping of the prepared ones.
        factory: the `OptimizerFactory`.
        **run: `total_steps`, `steps_per_epoch`, `tokens_per_step` and `example`, as for calling the factory.
            An epoch has `ceil(len(loader) / gradient_accumulation_steps)` updates.

    >>> import accelerate, torch
    >>> from paramgroups import OptimizerFactory
    >>> from paramgroups.integrations.accelerate import prepare
    >>> factory = OptimizerFactory(lr=0.1, schedule="linear")
    >>> model, optimizer, scheduler = prepare(accelerate.Accelerator(), torch.nn.Linear(2, 1), factory, total_steps=4)
    >>> scheduler.get_last_lr()
    [0.1]
    """
    require_names("accelerate", accelerator, ["_dataloaders"])
    with example_is_passed_as("prepare(accelerator, model, factory, ..., example=lambda: model({inputs}))"):
        plan = factory.plan(model, **run)
    needs_gradients = {"gradient_accumulation_steps": accelerator.gradient_accumulation_steps > 1}
    refuse_under_in_backward(plan, {**needs_gradients, "the scaler of fp16": accelerator.scaler is not None})
    if uses_deepspeed := accelerator.distributed_type == "DEEPSPEED":
        config = accelerator.state.deepspeed_plugin.deepspeed_config
        batch_size = _batch_size(accelerator) if config.get(_BATCH_SIZE) == "auto" else None
        engine = _deepspeed_config.engine_in_config(config, model)
        _deepspeed_config.reconcile(plan, config, engine)
        if batch_size:
            config[_BATCH_SIZE] = batch_size
    builds_first = accelerator.is_fsdp2 or accelerator.fp8_backend == "TE"
    if builds_first:
        require_one_module(model, "Accelerate under FSDP2 or TransformerEngine")
    plan.freeze(model)
    if uses_deepspeed:
        optimizer, inner = _deepspeed_config.build(plan, model, config, engine)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, inner)
    elif builds_first:
        # Accelerate then wants model and optimizer in one call, in which it swaps the optimizer's tensors.
        optimizer, inner = build_for_trainer(plan, model, swaps_tensors=accelerator.is_fsdp2)
        model, optimizer = accelerator.prepare(model, optimizer)
        if accelerator.distributed_type == "FSDP" and not accelerator.is_fsdp2:
            factory.refresh(model, optimizer, inner)  # so that it knows the tensors to be shards
        follow_swapped_tensors(inner.optimizer, model)
        scheduler = accelerator.prepare(inner)
    else:
        model, bare = prepare_each(
            model, partial(_prepare_module, accelerator), accelerator.device, accelerator.num_processes
        )
        if bare:
            accelerator.register_for_checkpointing(BareTensors(bare))
        optimizer, inner = build_for_trainer(plan, model)
        optimizer, scheduler = accelerator.prepare(optimizer), accelerator.prepare(inner)
    send_samples(inner, partial(_send, accelerator))
    scheduler.split_batches = True  # otherwise it steps once for each process
    # A plateau scheduler that counts no steps is stepped with its metric alone, which must never be dropped.
    scheduler.step_with_optimizer = (
        any(replay.is_selective for replay in scheduling_of(inner).plateau_schedulers)
        or not scheduling_of(inner).takes_metric
    )
    return model, optimizer, scheduler


def _send(accelerator: Accelerator, sample: dict[str, float], step: int) -> bool:
    accelerator.log(sample, step=step)
    return bool(accelerator.trackers)


def _batch_size(accelerator: Accelerator) -> int:
    """Return the loaders' batch size. Accelerate reads it only from those prepared in the same call as the model."""
    sizes = []
    for loader in accelerator._dataloaders:  # noqa: SLF001
        with contextlib.suppress(AttributeError, TypeError):  # its batches have no fixed size
            sizes.append(loader.total_batch_size // accelerator.num_processes)
    if not sizes:
        raise ValueError(
            f'DeepSpeed\'s {_BATCH_SIZE} is "auto", and no loader gives a batch size. Call '
            "accelerator.prepare(loader) first, or put a number in DeepSpeed's config."
        )
    size: int = (min if accelerator.state.deepspeed_plugin.is_train_batch_min else max)(sizes)
    return size


def _prepare_module(accelerator: Accelerator, module: nn.Module) -> nn.Module:
    """Prepare one module. On the CPU, Accelerate would hand DDP one with nothing to train, which DDP refuses."""
    if accelerator.distributed_type == "MULTI_CPU" and not any(param.requires_grad for param in module.parameters()):
        return accelerator.prepare_model(module, evaluation_mode=True)
    return accelerator.prepare(module)

"""DeepSpeed: `engine, optimizer, loader, scheduler = initialize(model, factory, config, total_steps=...)`."""

from __future__ import annotations

import copy
import functools
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from torch import nn

from .._errors import config_error
from .._factory import OptimizerFactory
from .._plan import data_of
from .._roles.example import Example
from .._roles.refusing import example_is_passed_as
from ._deepspeed_config import build, engine_in_config, reconcile
from ._shared import send_samples

__all__ = ["initialize"]


def initialize(
    model: nn.Module,
    factory: OptimizerFactory,
    config: Mapping[str, Any] | str | os.PathLike[str],
    *,
    total_steps: int | str | None = None,
    steps_per_epoch: int | None = None,
    tokens_per_step: int | None = None,
    example: Example | None = None,
    **kwargs: Any,
) -> tuple[Any, Any, Any, Any]:
    """Call `deepspeed.initialize` with the factory's optimizer and scheduler. `engine.step()` then steps both.

    Args:
        model: the model, not yet wrapped.
        factory: the `OptimizerFactory`.
        config: DeepSpeed's own config, as a mapping or a file, without `optimizer` and `scheduler`. It is not changed.
        total_steps: the number of updates in the run, or a duration such as "90 epochs".
        steps_per_epoch: the updates in an epoch, for durations in epochs.
        tokens_per_step: the tokens in an update, over all processes, for durations in tokens.
        example: a function that runs one forward pass and returns its outputs. It decides roles and depths.
        **kwargs: further arguments of `deepspeed.initialize`.

    Example, in a script that `torchrun` starts:

        config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2}}
        engine, optimizer, loader, scheduler = initialize(model, factory, config, total_steps=1000)
    """
    import deepspeed
    import hjson  # what DeepSpeed reads its files with

    if taken := sorted(kwargs.keys() & {"optimizer", "lr_scheduler", "model_parameters"}):
        raise TypeError(f"The factory makes the optimizer and the scheduler. Leave out {' and '.join(taken)}.")
    plain_config: Any = config
    if isinstance(config, (str, os.PathLike)):
        plain_config = hjson.loads(Path(config).read_text(encoding="utf-8-sig"))
    plain_config = (
        OmegaConf.to_container(plain_config, resolve=True)
        if isinstance(plain_config, DictConfig)
        else copy.deepcopy(dict(plain_config))
    )
    with example_is_passed_as("initialize(model, factory, config, ..., example=lambda: model({inputs}))"):
        plan = factory.plan(
            model,
            total_steps=total_steps,
            steps_per_epoch=steps_per_epoch,
            tokens_per_step=tokens_per_step,
            example=example,
        )
    if any(timeline.plateau_schedulers for timeline in data_of(plan).timelines().values()):
        text = "DeepSpeed steps the scheduler itself, without a metric. Use another type, or Accelerate's prepare."
        raise config_error([("schedule", text)])
    engine = engine_in_config(plain_config, model, kwargs.get("mpu"))
    reconcile(plan, plain_config, engine)
    optimizer, scheduler = build(plan, model, plain_config, engine)
    made = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=plain_config, **kwargs)
    send_samples(scheduler, functools.partial(_send, weakref.proxy(made[0])))
    return made


def _send(engine: Any, sample: dict[str, float], step: int) -> bool:
    """Log through the monitors of DeepSpeed's config, which count in samples of data."""
    if engine.monitor.enabled:
        engine.monitor.write_events([(f"Train/{key}", value, engine.global_samples) for key, value in sample.items()])
    return bool(engine.monitor.enabled)

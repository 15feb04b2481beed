"""Figures for loggers, from a running optimizer."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._engines.choice import detect_engine
from .._errors import warn
from .._runtime.clipping import TOTAL, GradientNorms
from .._runtime.engine import Engine
from .._runtime.monitor import COUNTS, Monitor, Sample
from .._runtime.runtime import runtime_of
from .._torch import never_compiled
from .._wrappers import Optimizers, named_groups, optimizers_in

_MOST_SAMPLES = 2000


def learning_rates(optimizer: Optimizers) -> dict[str, float]:
    """Return the lr in force in each torch group, by name. A group whose class works without an lr is left out.

    Args:
        optimizer: any torch optimizer, or what `factory.per_group` returned.

    >>> import torch
    >>> from paramgroups import OptimizerFactory, learning_rates
    >>> optimizer, _ = OptimizerFactory(lr=0.1, groups={"biases": {"match": "bias", "lr": 0.5}})(torch.nn.Linear(2, 2))
    >>> learning_rates(optimizer)
    {'default': 0.1, 'biases': 0.5}
    """
    return {name: float(group["lr"]) for name, group in named_groups(optimizer).items() if group.get("lr") is not None}


def gradient_norms(optimizer: Optimizers) -> dict[str, Tensor]:
    """Return the norms that the last step measured before it clipped. They are 0-D tensors, so nothing waits.

    A group that is clipped by itself has its norm under its name. `total` is the one that the other clipped groups
    share, or without any such groups the norm over all that were clipped. It is empty where nothing clips.

    Args:
        optimizer: what the factory returned. For what `per_group` did, each part is clipped by itself.

    >>> import torch
    >>> from paramgroups import OptimizerFactory, gradient_norms
    >>> weight = torch.ones(4, requires_grad=True)
    >>> optimizer, _ = OptimizerFactory(lr=0.1, max_grad_norm=1.0)({"weight": weight})
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> gradient_norms(optimizer)
    {'total': tensor(2.)}
    """
    norms: dict[str, Tensor] = {}
    parts = list(optimizer) if isinstance(optimizer, Mapping) else [TOTAL]
    for part, inner in zip(parts, optimizers_in(optimizer)):
        if runtime := runtime_of(inner):
            latest = runtime.instance_of(GradientNorms).latest
            norms.update({part if name == TOTAL else name: norm for name, norm in latest.items()})
    if norms and TOTAL not in norms:
        norms = {TOTAL: torch.nn.utils.get_total_norm(list(norms.values())), **norms}
    return norms


class GroupMonitor:
    """Samples each torch group's lr, gradient norm, weight norm and update-to-weight ratio.

    For an optimizer from the factory, a sample also counts the `skipped_steps` and `clipped_steps` since the last one.
    Where each step takes a norm anyway, it has the highest as `peak_grad_norm`. A sampled step copies the weights.

    Args:
        optimizer: any torch optimizer, or what `factory.per_group` returned.
        every: it samples the first step, and then one in this many.

    >>> import torch
    >>> from paramgroups import GroupMonitor
    >>> weight = torch.ones(4, requires_grad=True)
    >>> optimizer = torch.optim.SGD([{"params": [weight], "name": "all"}], lr=0.5)
    >>> monitor = GroupMonitor(optimizer, every=10)
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> monitor.read()
    {'lr/all': 0.5, 'grad_norm/all': 2.0, 'weight_norm/all': 2.0, 'update_ratio/all': 0.5}
    """

    def __init__(self, optimizer: Optimizers, *, every: int = 100) -> None:
        if type(every) is not int or every < 1:
            raise ValueError(f"every is {every!r}. Pass a whole number of steps above 0.")
        self._monitors: list[Monitor] = []
        self._removers: list[Callable[[], None]] = []
        self._unread: dict[int, Sample] = {}  # by the number of the optimizer
        self._history: list[tuple[int, Sample]] = []
        for number, inner in enumerate(optimizers_in(optimizer)):
            self._monitors.append(monitor := Monitor(functools.partial(_groups_of, inner, optimizer), every))
            monitor.on_sample = functools.partial(_keep, self._unread, self._history, number)
            self._removers += _attach(monitor, inner)

    def read(self) -> dict[str, float]:
        """Return the newest sample, once: keys such as `grad_norm/backbone`. Empty if there has been none since."""
        sample = functools.reduce(_joined, self._unread.values(), dict[str, float]())
        self._unread.clear()
        return sample

    def without_gradient(self) -> list[str]:
        """Return the names of the tensors whose gradient was missing or all zero in each step of the newest sample.

        One that has had a gradient since then is left out, and so is a group that waits for its `frozen_until`.
        """
        return [name for monitor in self._monitors for name in monitor.idle.names()]

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw each group's rate, gradient norm and update ratio so far, with skipped steps marked.

        Args:
            path: a file that ends in .png, .svg or .pdf. Drawing needs matplotlib, which the `plot` extra installs.
        """
        if not self._history:
            raise ValueError("The monitor has no sample yet. Step the optimizer first.")
        from .plot import plot_run

        plot_run(self._history, path)

    def close(self) -> None:
        """Stop watching the optimizer."""
        while self._removers:
            self._removers.pop()()


def _keep(unread: dict[int, Sample], history: list[tuple[int, Sample]], number: int, step: int, sample: Sample) -> None:
    unread[number] = sample
    history.append((step, sample))
    if len(history) > _MOST_SAMPLES:  # a picture could not show more
        pairs = zip(history[::2], history[1::2])
        history[:] = [*((later[0], _joined(earlier[1], later[1])) for earlier, later in pairs), history[-1]]


def _joined(earlier: Sample, later: Sample) -> Sample:
    """Return one sample for two: with the sum of their counts, the higher of their peaks, and else the later figure."""
    joined = {**earlier, **later}
    for key in earlier.keys() & later.keys():
        if key in COUNTS:
            joined[key] = earlier[key] + later[key]
        elif key.startswith("peak_"):
            joined[key] = max(earlier[key], later[key])
    return joined


def _groups_of(optimizer: Optimizer, all_optimizers: Optimizers) -> dict[str, dict[str, Any]]:
    """Return one optimizer's groups, by names that no group of the others has."""
    group_ids = set(map(id, optimizer.param_groups))
    return {name: group for name, group in named_groups(all_optimizers).items() if id(group) in group_ids}


def _attach(monitor: Monitor, optimizer: Optimizer) -> list[Callable[[], None]]:
    """Make the monitor watch each step, and return the functions that end this."""
    runtime = runtime_of(optimizer)
    if runtime is None:
        before = optimizer.register_step_pre_hook(functools.partial(_before_step, monitor))
        after = optimizer.register_step_post_hook(functools.partial(_after_step, monitor))
        return [before.remove, after.remove]
    detect_engine(optimizer, runtime)
    if text := runtime.engine.refusal("GroupMonitor", monitor.needs):
        warn(f"{text} The monitor gives only the rates.", callers=1)
    runtime.watchers.append(monitor)
    return [functools.partial(runtime.watchers.remove, monitor)]


@never_compiled
def _before_step(monitor: Monitor, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    monitor.begin(Engine())
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        return monitor.look_at_gradients()

    def watched() -> object:  # the gradients exist only once the closure has run
        loss = closure()
        monitor.look_at_gradients()
        return loss

    return ((args[0], watched, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": watched})


@never_compiled
def _after_step(monitor: Monitor, optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    monitor.end(monitor.steps - 1)

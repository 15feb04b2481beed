"""Learns what other people's classes do by running new instances on small tensors."""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

Groups = list[list[Tensor]]
Make = Callable[[Groups], Any]  # constructs an optimizer, with one torch group for each list

_SHAPES = ((6, 4), (4, 6), (5, 4), (4, 4))  # two tensors for each of two groups
_STEPS = 6


@contextmanager
def isolated(cuda_devices: Sequence[Any] = ()) -> Iterator[None]:
    """Keep a trial from warning, from compiling, and from moving the user's random generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(cuda_devices), warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
        warnings.simplefilter("ignore")
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def gives_the_same_in_parts(make: Make, *, flat: bool) -> bool:
    """Return whether two processes that each update a part of the tensors get the result of one.

    With `flat`, each process has a slice of each group's elements and steps one group at a time. Without, it has some
    of the tensors.
    """
    data = trial_data()
    with isolated():
        try:
            whole = flattened(_train(make, data))
        except Exception:  # it needs a GPU, perhaps, and then nothing is known against it
            return True
        try:
            ranks = [_train(make, [_part(groups, rank, flat) for groups in data], apart=flat) for rank in (0, 1)]
        except Exception:
            return False
    in_parts = flattened([[*first, *second] for first, second in zip(*ranks)])
    moved = (whole - flattened(data[0])).abs().max()
    return bool((whole - in_parts).abs().max() <= 1e-3 * moved + 1e-6)


def takes_only_tensors(construct: Callable[[Any], Any]) -> bool:
    """Return whether a constructor fails on the plainest list of groups, and works on a list of tensors."""

    def works(params: Any) -> bool:
        try:
            construct(params)
        except Exception:
            return False
        return True

    with isolated():
        first, second = as_parameters(trial_data()[0])
        return not works([{"params": first}]) and works(second)


def reads_from_groups(make: Make, key: str) -> bool:
    """Return whether the class looks `key` up in its groups while it steps. `make` puts the key into the groups."""
    watched = _WatchedKey(key)

    def make_watched(params: Groups) -> Any:
        optimizer = make(params)
        for group in optimizer.param_groups:
            group[watched] = group.pop(key)
        watched.was_looked_up = False
        return optimizer

    with isolated(), suppress(Exception):
        _train(make_watched, trial_data())
    return watched.was_looked_up


def keys_written(make: Make) -> set[str]:
    """Return the keys of its groups that the class assigns to while it steps, if only the value that they had."""
    groups: list[NotingGroup] = []

    def make_noting(params: Groups) -> Any:
        optimizer = make(params)
        groups.extend(map(NotingGroup, optimizer.param_groups))
        optimizer.param_groups[:] = groups
        return optimizer

    with isolated(), suppress(Exception):  # it may need a GPU
        _train(make_noting, trial_data())
    return {key for group in groups for key in group.assigned}


class NotingGroup(dict[str, Any]):
    """A torch group that notes which of its keys are assigned to."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.assigned: set[str] = set()

    def __setitem__(self, key: str, value: Any) -> None:
        vars(self).setdefault("assigned", set()).add(key)  # a copy is filled before it has attributes
        super().__setitem__(key, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value


def train_differently(first: Make, second: Make) -> bool:
    """Return whether two optimizers end at different weights. It is False if either cannot run the trial."""
    try:
        with isolated():
            one = flattened(_train(first, trial_data()))
        with isolated():
            other = flattened(_train(second, trial_data()))
    except Exception:
        return False
    return not torch.equal(one, other)


def takes_keyword(scheduler_class: Any, key: str, arguments: dict[str, Any]) -> bool:
    """Return whether a scheduler with `**kwargs` looks `key` up in them. `arguments` hold a value for it."""
    watched = _WatchedKey(key)
    keywords = {watched if name == key else name: value for name, value in arguments.items()}
    with isolated(), suppress(Exception):  # a class that does not know the key may well raise
        optimizer = torch.optim.SGD(as_parameters(trial_data()[0])[0], lr=0.1)
        scheduler = scheduler_class(optimizer, **keywords)
        for _ in range(_STEPS):
            scheduler.step()
    return watched.was_looked_up


class _WatchedKey(str):
    """A key of a dict that notices when it is looked up, also in a copy of the dict."""

    was_looked_up = False
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        is_equal = str.__eq__(self, other) is True
        self.was_looked_up |= is_equal
        return is_equal


def trial_data() -> list[Groups]:
    """Return the first weights, and then each step's gradients."""
    generator = torch.Generator().manual_seed(0)
    draws = [[torch.randn(shape, generator=generator, device="cpu") for shape in _SHAPES] for _ in range(_STEPS + 1)]
    return [[tensors[:2], tensors[2:]] for tensors in draws]


def as_parameters(groups: Groups) -> Groups:
    return [[torch.nn.Parameter(tensor.clone()) for tensor in tensors] for tensors in groups]


def flattened(groups: Groups) -> Tensor:
    return torch.cat([tensor.detach().flatten() for group in groups for tensor in group])


def _part(groups: Groups, rank: int, flat: bool) -> Groups:
    return [[flattened([tensors]).tensor_split([15])[rank] if flat else tensors[rank]] for tensors in groups]


def _train(make: Make, data: list[Groups], *, apart: bool = False) -> Groups:
    """Return the weights after training on `data`. With `apart`, each group gets a call of `step` of its own."""
    params = as_parameters(data[0])
    optimizer = make(params)
    if hasattr(optimizer, "train"):  # the schedule-free classes step only in this mode
        optimizer.train()
    all_groups = optimizer.param_groups
    for gradients in data[1:]:
        for tensors, grads in zip(params, gradients):
            for param, grad in zip(tensors, grads):
                param.grad = grad.clone()
        if not apart:
            optimizer.step()
            continue
        for group in all_groups:
            optimizer.param_groups = [group]
            optimizer.step()
        optimizer.param_groups = all_groups
    return params

"""Learns what other people's classes do by running new instances on small tensors."""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from .._torch import on_real_tensors, unhooked_step

Shape = tuple[int, ...]
Groups = list[list[Tensor]]
Make = Callable[[Groups], Any]  # constructs an optimizer, with one torch group for each list
Step = Callable[[Any], object]

_SHAPES = [[(6, 4), (4, 6)], [(5, 4), (4, 4)]]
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


@contextmanager
def attempt() -> Iterator[None]:
    """Use real tensors, and pass over a class that cannot take the trial. It may need a GPU, for one thing."""
    with on_real_tensors(), suppress(Exception):
        yield


def trial(
    make: Make,
    params: Groups,
    gradients: Iterable[Groups],
    step: Step | None = None,
    cuda_devices: Sequence[torch.device] = (),
) -> Optimizer:
    """Construct an optimizer for `params`, step it once for each of `gradients`, and return it.

    `step` takes the place of the class's own. Whatever the class raises is passed on.
    """
    with isolated(cuda_devices):
        optimizer = make(params)
        if hasattr(optimizer, "train"):  # the schedule-free classes step only in this mode
            optimizer.train()
        for grads in gradients:
            for param, grad in zip(chain(*params), chain(*grads)):
                param.grad = grad
            (step or unhooked_step(type(optimizer)))(optimizer)
    return optimizer


def trial_data(shapes: Sequence[Sequence[Shape]] = _SHAPES, steps: int = _STEPS) -> tuple[Groups, list[Groups]]:
    """Return parameters of these shapes and each step's gradients. Every call gives the same numbers."""
    generator = torch.Generator().manual_seed(0)
    first, *gradients = [
        [[torch.randn(shape, generator=generator, device="cpu") for shape in group] for group in shapes]
        for _ in range(steps + 1)
    ]
    return as_parameters(first), gradients


def as_parameters(groups: Groups) -> Groups:
    return [[torch.nn.Parameter(tensor.detach().clone()) for tensor in tensors] for tensors in groups]


def flattened(groups: Groups) -> Tensor:
    return torch.cat([tensor.detach().flatten() for group in groups for tensor in group])


def weights_after(make: Make) -> Tensor:
    params, gradients = trial_data()
    trial(make, params, gradients)
    return flattened(params)


def gives_the_same_in_parts(make: Make, *, flat: bool) -> bool:
    """Return whether two processes that each update a part of the tensors get the result of one.

    With `flat`, each process has a slice of each group's elements and steps one group at a time. Without, it has some
    of the tensors.
    """

    def on_rank(rank: int) -> Groups:
        whole, gradients = trial_data()
        params, *gradients = [_part(groups, rank, flat) for groups in (whole, *gradients)]
        trial(make, params := as_parameters(params), gradients, _step_each_group if flat else None)
        return params

    is_same = True  # of a class that cannot take any trial, nothing bad is known
    with attempt():
        expected, is_same = weights_after(make), False
        in_parts = flattened([[*first, *second] for first, second in zip(on_rank(0), on_rank(1))])
        moved = (expected - flattened(trial_data()[0])).abs().max()
        is_same = bool((expected - in_parts).abs().max() <= 1e-3 * moved + 1e-6)
    return is_same


def _part(groups: Groups, rank: int, flat: bool) -> Groups:
    return [[flattened([tensors]).tensor_split([15])[rank] if flat else tensors[rank]] for tensors in groups]


def _step_each_group(optimizer: Optimizer) -> None:
    groups = optimizer.param_groups
    for group in groups:
        optimizer.param_groups = [group]
        unhooked_step(type(optimizer))(optimizer)
    optimizer.param_groups = groups


def takes_only_tensors(construct: Callable[[Any], Any]) -> bool:
    """Return whether a constructor fails on the plainest list of groups, and works on a list of tensors."""

    def works(params: object) -> bool:
        try:
            construct(params)
        except Exception:
            return False
        return True

    with isolated():
        first, second = trial_data()[0]
        return not works([{"params": first}]) and works(second)


def reads_from_groups(make: Make, key: str) -> bool:
    """Return whether the class looks `key` up in its groups while it steps. `make` puts the key into the groups."""
    watched = _WatchedKey(key)

    def make_watched(params: Groups) -> Optimizer:
        optimizer = make(params)
        for group in optimizer.param_groups:
            group[watched] = group.pop(key)
        watched.was_looked_up = False
        return optimizer

    with attempt():
        weights_after(make_watched)
    return watched.was_looked_up


def keys_looked_up(make_with: Callable[[dict[str, Any]], Make], values: dict[str, Any]) -> set[str] | None:
    """Return those of `values` that a class looks up, in its constructor or a step. None if it fails the trial.

    `make_with` hands them to the class, as keywords or in its groups.
    """
    watched = {_WatchedKey(key): value for key, value in values.items()}
    with attempt():
        weights_after(make_with(dict(watched.items())))
        return {str(key) for key in watched if key.was_looked_up}
    return None


def keys_written(make: Make) -> set[str]:
    """Return the keys of its groups that the class assigns to while it steps, if only the value that they had."""
    groups: list[NotingGroup] = []

    def make_noting(params: Groups) -> Optimizer:
        optimizer = make(params)
        groups.extend(map(NotingGroup, optimizer.param_groups))
        optimizer.param_groups[:] = groups
        return optimizer

    with attempt():
        weights_after(make_noting)
    return {key for group in groups for key in group.assigned}


class NotingGroup(dict[str, Any]):
    """A torch group that notes which of its keys are assigned to."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.assigned: set[str] = set()

    def __setitem__(self, key: str, value: object) -> None:
        vars(self).setdefault("assigned", set()).add(key)  # a copy is filled before it has attributes
        super().__setitem__(key, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value


def train_differently(first: Make, second: Make) -> bool:
    """Return whether two optimizers end at different weights. It is False if either cannot run the trial."""
    with attempt():
        return not torch.equal(weights_after(first), weights_after(second))
    return False


def takes_keyword(scheduler_class: type, key: str, arguments: dict[str, Any]) -> bool:
    """Return whether a scheduler with `**kwargs` looks `key` up in them. `arguments` hold a value for it."""
    watched = _WatchedKey(key)
    keywords = {watched if name == key else name: value for name, value in arguments.items()}
    with isolated(), suppress(Exception):  # a class that does not know the key may well raise
        optimizer = torch.optim.SGD(trial_data()[0][0], lr=0.1)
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

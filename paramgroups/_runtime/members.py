"""The instances of optimizer classes that do the work: one for each class in use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._config.classes import Traits, traits_of
from .values import TorchGroup

State = dict[Any, Any]


@dataclass(eq=False)
class Member:
    cls: Any
    # Inside a CombinedOptimizer, the instance. None where the optimizer that the user holds is itself the instance.
    instance: Any = None

    @property
    def traits(self) -> Traits:
        return traits_of(self.cls)

    def within(self, optimizer: Optimizer) -> Any:
        return optimizer if self.instance is None else self.instance

    def lend(self, optimizer: Optimizer, groups: list[TorchGroup]) -> Any:
        """The instance, holding `groups` and their state. Call `take_back` after using it.

        A CombinedOptimizer owns all groups and all state. Its members hold their share only while they work, so that
        no class sees another's state and no copy goes stale.
        """
        if self.instance is None:
            return optimizer
        place_groups(self.instance, groups)
        shared = optimizer.state
        self.instance.state.update({param: shared[param] for param in tensors_of(groups) if param in shared})
        return self.instance

    def take_back(self, optimizer: Optimizer) -> None:
        if self.instance is not None:
            own = self.instance.state
            for param in [key for key in own if isinstance(key, Tensor)]:
                optimizer.state[param] = own.pop(param)


def tensors_of(groups: Iterable[TorchGroup]) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]


def with_wrapped(instance: Any) -> list[Any]:
    """An optimizer, and those that it wraps, as Lookahead and SAM do."""
    found = [instance]
    for holder in found:
        found += [value for value in vars(holder).values() if isinstance(value, Optimizer) and value not in found]
    return found


def place_groups(instance: Any, groups: list[TorchGroup]) -> None:
    """In place, because wrappers, trainers and schedulers hold on to the list."""
    for holder in with_wrapped(instance):
        holder.param_groups[:] = groups


def shallow_copy(instance: Any, cls: type, **replaced: Any) -> Any:
    """An object of `cls` with the instance's attributes. Whatever it assigns to those leaves the instance alone."""
    twin: Any = object.__new__(cls)
    for name, value in vars(instance).items():
        is_bound = type(value) is MethodType and value.__self__ is instance
        vars(twin)[name] = MethodType(value.__func__, twin) if is_bound else value
    vars(twin).pop("step", None)  # a torch scheduler's wrapper, which steps the original
    vars(twin).update(replaced)
    return twin


def moment_keys(traits: Traits, group: TorchGroup) -> tuple[str, ...]:
    """The moments that one of torch's classes keeps for the tensors of this group."""
    return (*traits.moments, *[key for option, key in traits.switched.items() if group[option]])


def complete_state(traits: Traits, group: TorchGroup, state: State) -> None:
    """Add the state that a class of torch's would lack, or would start at the wrong value."""
    if traits.starts_at and (fresh := [param for param in group["params"] if not state.get(param)]):
        own = [{"params": fresh, "fused": group["fused"]}]
        state.update(torch.optim.Adagrad(own, **{traits.starts_at: group[traits.starts_at]}).state)
    if not traits.counts_steps:
        return
    # These classes create a moment only at a tensor's first step, and fail if its option is switched on later.
    for option, key in traits.switched.items():
        for param in group["params"] if group.get(option) else ():
            if (entry := state.get(param)) and key not in entry:
                entry[key] = torch.zeros_like(param)


def new_state(entries: State | None = None) -> State:
    return defaultdict(dict, entries or {})

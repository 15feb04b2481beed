"""The children of an optimizer: for each optimizer class in use, the instance that does the work."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._classes.traits import Traits, traits_of
from .._config.optimizers import read_optimizer
from .._config.settings import Group
from .._config.values import Block
from .._errors import Problems
from .values import TorchGroup

State = dict[Any, Any]


@dataclass(eq=False)
class Child:
    cls: Any
    # Inside a CombinedOptimizer, the instance. None where the optimizer that the user holds is itself the instance.
    instance: Any = None
    settings: Group | None = None  # to construct another for a trial. Pickles of release 0.2 and earlier lack them.

    @property
    def is_the_optimizer(self) -> bool:
        """Whether this is the only class, so that the optimizer which the user holds is its instance."""
        return self.instance is None

    @property
    def traits(self) -> Traits:
        return traits_of(self.cls)

    def settings_for_trial(self, defaults: Group) -> Group:
        """Return settings from which another instance can be constructed. `defaults` are the optimizer's."""
        if self.settings:
            return self.settings
        if defaults.optimizer.cls is self.cls:
            return defaults
        plain = read_optimizer(Block({"type": self.cls}, "optimizer", Problems()))
        assert plain
        return dataclasses.replace(defaults, optimizer=plain, group_options=())

    def within(self, optimizer: Optimizer) -> Any:
        return optimizer if self.instance is None else self.instance

    def hand_over(self, optimizer: Optimizer, groups: list[TorchGroup]) -> Any:
        """Return the instance, with `groups` and their state in it. Call `take_back` after using it.

        A CombinedOptimizer owns all groups and all state. Its children have their part only while they work, so that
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
    """Return an optimizer, and those that it wraps, as Lookahead and SAM do."""
    found = [instance]
    for holder in found:
        found += [value for value in vars(holder).values() if isinstance(value, Optimizer) and value not in found]
    return found


def place_groups(instance: Any, groups: list[TorchGroup]) -> None:
    """Set `param_groups` in place, because wrappers, trainers and schedulers hold on to the list."""
    for holder in with_wrapped(instance):
        holder.param_groups[:] = groups


def shallow_copy(instance: Any, cls: type, **replaced: Any) -> Any:
    """Return an object of `cls` with the instance's attributes. What it assigns to those leaves the instance alone."""
    twin: Any = object.__new__(cls)
    for name, value in vars(instance).items():
        is_bound = type(value) is MethodType and value.__self__ is instance
        vars(twin)[name] = MethodType(value.__func__, twin) if is_bound else value
    vars(twin).pop("step", None)  # a torch scheduler's wrapper, which steps the original
    vars(twin).update(replaced)
    return twin


def moment_keys(traits: Traits, group: TorchGroup) -> tuple[str, ...]:
    """Return the keys of the moments that one of torch's classes keeps for the tensors of this group."""
    return (*traits.moments, *[key for option, key in traits.optional_moments.items() if group[option]])


def complete_state(traits: Traits, group: TorchGroup, state: State) -> None:
    """Add the state that a class of torch's would lack, or would start at the wrong value."""
    if traits.initial_value_option and (
        fresh := [param for param in group["params"] if "step" not in state.get(param, ())]
    ):
        own = [{"params": fresh, "fused": group["fused"]}]
        for param, entry in torch.optim.Adagrad(
            own, **{traits.initial_value_option: group[traits.initial_value_option]}
        ).state.items():
            state[param] = {**state.get(param, {}), **entry}
    if not traits.counts_steps:
        return
    # These classes create a moment only at a tensor's first step, and fail if its option is switched on later.
    for key in [key for option, key in traits.optional_moments.items() if group.get(option)]:
        for param in group["params"]:
            if (entry := state.get(param)) and key not in entry and "step" in entry:
                entry[key] = torch.zeros_like(param)


def new_state(entries: State | None = None) -> State:
    return defaultdict(dict, entries or {})

"""What we add to an optimizer class: clipping, held groups, and state by name.

It is a subclass and not a set of hooks, because a copy or a pickle of an optimizer loses its hooks.
"""

from __future__ import annotations

import copy
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from .._config.optimizers import TORCH_OPTIMIZERS
from .._memo import by_class
from . import dcp
from .added import add_group
from .book import Book
from .groups import TorchGroup, configured
from .resume import LoadReport, prepare_load
from .rollback import all_or_nothing
from .unwrap import unwrap


def own_step(cls: type) -> Callable[..., Any]:
    """A class's step without torch's wrapper that runs the hooks, which would then run twice."""
    step: Any = cls.step  # type: ignore[attr-defined]
    found: Callable[..., Any] = step.__wrapped__ if getattr(step, "hooked", False) else step
    return found


def needs_closure(cls: type) -> bool:
    closure = inspect.signature(own_step(cls)).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


@by_class
def _may_use_closure(cls: type) -> bool:
    """Whether it may do more with a closure than to call it once, as LBFGS and SAM do."""
    is_torch = cls in TORCH_OPTIMIZERS.values()
    return needs_closure(cls) if is_torch else "closure" in inspect.signature(own_step(cls)).parameters


class Managed(Optimizer):
    """Its private names are long, because they would hide those of the class that it is mixed into."""

    _book: Book

    # `CombinedOptimizer` overrides these four.

    def _member_optimizers(self) -> dict[str, Optimizer]:
        """The optimizers that do the work, by the groups' `optimizer` key."""
        return dict.fromkeys(self._book.classes, self)

    def _groups_labelled(self, label: str, groups: list[TorchGroup]) -> list[TorchGroup]:
        return groups

    def _step_groups(self, groups: list[TorchGroup], *args: Any, **kwargs: Any) -> Any:
        (cls,) = self._book.classes.values()
        everything = self.param_groups
        if len(groups) == len(everything) and all(map(operator.is_, groups, everything)):
            return own_step(cls)(self, *args, **kwargs)
        self.param_groups = groups
        try:
            return own_step(cls)(self, *args, **kwargs) if groups else None
        finally:
            self.param_groups = everything

    @torch._disable_dynamo
    def _passes_closure(self) -> bool:
        return _may_use_closure(*self._book.classes.values())

    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        groups = self._groups_for_step()
        if groups is None:
            return None
        if closure is not None and groups and self._passes_closure():

            def clipped() -> Any:
                loss = closure()
                self._book.clip(groups)
                return loss

            return self._step_groups(groups, clipped, *args, **kwargs)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_compiling() and not self._may_compile(groups):
            result = self._step_groups_uncompiled(self._clipped_and_vetted(groups), *args, **kwargs)
        else:
            result = self._step_groups(self._clipped_and_vetted(groups), *args, **kwargs)
        return result if closure is None else loss

    # Not compiled: these read counters that change with every step, and each change would compile the step anew.
    @torch._disable_dynamo
    def _groups_for_step(self) -> list[TorchGroup] | None:
        """The groups that take part. None for the dummy step of distributed checkpointing."""
        book = self._book
        if not self.state and self._pad_for_dcp():
            return None
        self._unpad_for_dcp()
        book.check(self.param_groups)
        if book.scheduler_step >= book.last_thaw:
            return self.param_groups
        return [group for group in self.param_groups if not book.is_held(group)]

    @torch._disable_dynamo
    def _clipped_and_vetted(self, groups: list[TorchGroup]) -> list[TorchGroup]:
        self._book.clip(groups)
        return self._book.fusion.vet(groups, self._book.classes, self.state)

    @torch._disable_dynamo
    def _may_compile(self, groups: list[TorchGroup]) -> bool:
        return self._book.compiling.admits(groups, self._book.classes, self.state)

    @torch._disable_dynamo
    def _step_groups_uncompiled(self, *args: Any, **kwargs: Any) -> Any:
        return self._step_groups(*args, **kwargs)

    def _pad_for_dcp(self) -> bool:
        if self._book.flattened or not dcp.is_calling():
            return False
        state = self.state
        for label, member in self._member_optimizers().items():
            step = functools.partial(own_step(self._book.classes[label]), member)
            dcp.pad(member, self._groups_labelled(label, self.param_groups), state, step)
        self._book.padded = True
        return True

    def _unpad_for_dcp(self) -> None:
        if self._book.padded:
            dcp.unpad(self.state)
            self._book.padded = False

    def state_dict(self) -> dict[str, Any]:
        for_dcp = self._pad_for_dcp()
        if not for_dcp:
            self._unpad_for_dcp()
        state_dict = super().state_dict()
        for live, stored in zip(self.param_groups, state_dict.get("param_groups", ())):
            stored["configured"] = copy.deepcopy(configured(live))  # distributed checkpointing loads into it
            stored["scheduler_step"] = self._book.scheduler_step
            if not for_dcp and not self._book.flattened:  # that package checks shapes itself
                stored["param_shapes"] = [list(param.shape) for param in live["params"]]
                stored["param_dtypes"] = [str(param.dtype) for param in live["params"]]
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> LoadReport:  # type: ignore[override]
        """Load state by parameter name. If it raises, nothing has changed."""
        load = prepare_load(unwrap(self), state_dict)
        with all_or_nothing([(unwrap(self), None)]):
            load.commit()
        load.report._warn()
        return load.report

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, which takes the top-level settings for what it leaves out and joins the schedule."""
        add_group(unwrap(self), param_group)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if super().__getstate__.__func__ is Optimizer.__getstate__:  # type: ignore[attr-defined]
            # It drops a class's own attributes, without which LBFGS cannot step.
            state = {key: value for key, value in vars(self).items() if key != "step" and not key.endswith("_hooks")}
        return {**state, "_book": self._book}

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (getattr(type(self), "_plain_class", type(self)),), self.__getstate__()


@by_class
def managed_class(cls: type) -> type[Managed]:
    if issubclass(cls, Managed):
        return cls
    return type(cls.__name__, (Managed, cls), {"_plain_class": cls, "__module__": __name__})


def _blank(cls: type) -> Managed:
    return object.__new__(managed_class(cls))


def manage(optimizer: Any, book: Book) -> Managed:
    """Upgrade in place, so that the class's constructor ran exactly as in hand-written code."""
    optimizer.__class__ = managed_class(type(optimizer))
    optimizer._book = book
    optimizer._patch_step_function()
    managed: Managed = optimizer
    return managed

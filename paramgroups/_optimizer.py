"""The optimizers that users hold: torch's methods, each handed on to `_runtime` or `_checkpoint`.

They are subclasses and not sets of hooks, because a copy or a pickle of an optimizer loses its hooks.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any, SupportsIndex

import torch
from torch.optim import Optimizer

from ._checkpoint.load import prepare_load, read_for
from ._checkpoint.match import LoadReport, warn_of
from ._checkpoint.state_dicts import state_dict_of
from ._engines import distributed_checkpoints
from ._engines.choice import detect_engine, refuse_partial_norms
from ._helpers import by_class
from ._runtime.added import add_group
from ._runtime.backward import Hooks, needs_gradient_hooks, sync_gradient_hooks
from ._runtime.build import Built
from ._runtime.graphs import DeviceRates, suits_compiler
from ._runtime.groups import is_only_of_stages
from ._runtime.inner import InnerOptimizer, new_state
from ._runtime.resuming import Position
from ._runtime.runtime import ATTRIBUTE, Runtime, at_work, pack_runtime, runtime_of, unpack_runtime
from ._runtime.scheduler import GroupScheduler, scheduling_of
from ._runtime.snapshot import all_or_nothing
from ._runtime.stages import histories_of, set_histories, step_handles_scaling
from ._runtime.step import take_compiled_step, take_half_step, take_step
from ._stored.old_pickles import optimizer_state
from ._torch import (
    HOOKS,
    StateDict,
    TorchGroup,
    enable_hooks,
    never_compiled,
    not_traced,
    set_handles_scaling,
    unhooked_step,
)
from ._views.showing import in_views
from ._wrappers import innermost


class _Methods(Optimizer):
    """An instance without a runtime, as `type(optimizer)(params)` makes one, behaves as its plain class."""

    _plain_class: Any = Optimizer

    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Run the closure, clip, and update the groups that are not frozen."""
        if not hasattr(self, ATTRIBUTE):
            return unhooked_step(self._plain_class)(self, *([] if closure is None else [closure]), *args, **kwargs)
        return _step(self, closure, args, kwargs, torch.compiler.is_compiling())

    @never_compiled
    def state_dict(self) -> StateDict:
        """Return torch's own state dict, with each tensor's name."""
        optimizer, runtime = _with_runtime(self)
        if not runtime:
            return self._plain_class.state_dict(self)
        if distributed_checkpoints.is_the_caller():
            return distributed_checkpoints.state_dict_with_blanks(optimizer, runtime)
        return state_dict_of(optimizer, runtime)

    @never_compiled
    def load_state_dict(self, state_dict: StateDict) -> LoadReport | None:  # type: ignore[override]
        """Load state by parameter name, and report what differed. If it raises, nothing has changed."""
        optimizer, runtime = _with_runtime(self)
        if not runtime:
            return self._plain_class.load_state_dict(self, state_dict)
        with all_or_nothing([(optimizer, None)]):
            saved = read_for(optimizer, state_dict, called_by_dcp=distributed_checkpoints.is_the_caller())
            load, _ = prepare_load(optimizer, runtime, saved)
            load.commit()
        warn_of(load.report, callers=2)
        return load.report

    def add_param_group(self, param_group: TorchGroup) -> None:
        """Add a group, which takes the top-level settings for what it leaves out and joins the schedule."""
        optimizer, runtime = _with_runtime(self)
        if not runtime:
            return self._plain_class.add_param_group(self, param_group)
        add_group(optimizer, runtime, param_group, with_our_methods)
        if needs_gradient_hooks(runtime):
            sync_gradient_hooks(optimizer)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        cls = None if isinstance(self, CombinedOptimizer) else self._plain_class
        return CombinedOptimizer.unpickle, (cls,), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        cls, runtime = self._plain_class, runtime_of(self)
        if runtime:
            runtime.do_deferred()
            runtime.table.sync_names(self.param_groups)
        # torch's `__getstate__` drops the attributes without which LBFGS and many others cannot step.
        attributes = {key: value for key, value in vars(self).items() if key not in ("step", ATTRIBUTE)}
        if cls.__getstate__ is not Optimizer.__getstate__ and "defaults" in (custom := cls.__getstate__(self)):
            attributes = dict(custom)
        for name in HOOKS.values():  # as in torch, a copy loses the user's hooks. It keeps those of its class.
            hooks = vars(self).get(name, {}).items()
            attributes[name] = OrderedDict((key, hook) for key, hook in hooks if is_hook_of(cls, hook))
        return {**attributes, ATTRIBUTE: runtime and {**pack_runtime(runtime), "histories": histories_of(runtime)}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Fill an unpickled optimizer. A class's `load_state_dict` calls it too, with `state` and `param_groups`."""
        state = optimizer_state(state, ATTRIBUTE)
        packed = state.pop(ATTRIBUTE, None)
        entries = state.get("state", {}) if packed else {}
        aside = {key: entries.pop(key) for key in list(entries) if is_only_of_stages(entries[key])}
        self._plain_class.__setstate__(self, state)  # which would miss its own keys in those
        self.state.update(aside)
        if packed:
            vars(self)[ATTRIBUTE] = runtime = unpack_runtime(packed, self.param_groups)
            set_histories(runtime, packed.get("histories", ()))
            if needs_gradient_hooks(runtime):
                sync_gradient_hooks(self)


class CombinedOptimizer(_Methods):
    """The optimizer that the factory returns when groups name different classes. Do not construct it yourself.

    It has one `param_groups`, one `state` and one flat state dict, as a single optimizer has.

    >>> import torch
    >>> from paramgroups import OptimizerFactory
    >>> factory = OptimizerFactory(optimizer="AdamW", lr=0.1, groups={"biases": {"match": "bias", "optimizer": "SGD"}})
    >>> optimizer, _ = factory(torch.nn.Linear(2, 2))
    >>> type(optimizer).__name__, [group["optimizer"] for group in optimizer.param_groups]
    ('CombinedOptimizer', ['AdamW', 'SGD'])
    """

    __module__ = "paramgroups"

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("A CombinedOptimizer has no one class to construct. Call the factory for another.")

    @classmethod
    def unpickle(cls, plain_class: type | None) -> Optimizer:
        """Return the empty object that pickle fills. Every optimizer of ours names this in its pickles.

        Args:
            plain_class: the optimizer's class without our methods, or None for a CombinedOptimizer.
        """
        return empty_optimizer(plain_class or cls)

    def train(self) -> None:
        """Put the classes that have modes, such as the schedule-free ones, into training mode."""
        _pass_on(self, "train")

    def eval(self) -> None:
        """Put the classes that have modes into evaluation mode."""
        _pass_on(self, "eval")


def _with_runtime(wrapped: Optimizer) -> tuple[Optimizer, Runtime | None]:
    """Return the optimizer itself and its runtime. A trainer's wrapper may be a subclass, and so run our methods."""
    optimizer = innermost(wrapped)
    if runtime := runtime_of(optimizer):
        detect_engine(optimizer, runtime)
    return optimizer, runtime


@not_traced
def _step(
    optimizer: Optimizer,
    closure: Callable[[], Any] | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    is_compiling: bool,
) -> Any:
    runtime = vars(optimizer)[ATTRIBUTE]
    if (runtime.clock.is_fresh or not optimizer.state) and _check_first_step_or_prime(optimizer, runtime):
        return None
    if not runtime.clock.updates:
        refuse_partial_norms(optimizer, runtime)
    if needs_gradient_hooks(runtime):
        sync_gradient_hooks(optimizer)
    if is_compiling and not args and not kwargs and suits_compiler(optimizer, runtime):
        return take_compiled_step(optimizer, runtime, closure)
    return take_step(optimizer, runtime, closure, args, kwargs)


@never_compiled
def _check_first_step_or_prime(optimizer: Optimizer, runtime: Runtime) -> bool:
    """Detect the engine.

    torch.distributed.checkpoint steps a new optimizer only to make it create state. Then add blank state in place of
    a step, and return True.
    """
    detect_engine(optimizer, runtime)
    if not distributed_checkpoints.is_the_caller():
        return False
    distributed_checkpoints.take_priming_step(optimizer, runtime)
    return True


def _pass_on(wrapped: Optimizer, method: str) -> None:
    optimizer, runtime = _with_runtime(wrapped)
    assert runtime
    for inner, live_groups in runtime.by_inner(runtime.table.sync_groups(optimizer.param_groups)).items():
        if callable(getattr(inner.instance, method, None)):
            with at_work(inner, optimizer, live_groups) as instance, in_views(runtime, inner, instance, live_groups):
                getattr(inner.cls, method)(instance)


def _mode_switch(cls: type, method: str) -> Callable[..., Any]:
    """Return `train` or `eval` of a class that may exchange the weights in them, as the schedule-free ones do."""

    @functools.wraps(getattr(cls, method))
    def switch(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        optimizer, runtime = _with_runtime(self)
        if not runtime or runtime.class_is_stepping:
            return getattr(cls, method)(self, *args, **kwargs)
        (inner,) = runtime.inner_optimizers.values()
        with in_views(runtime, inner, optimizer, runtime.table.sync_tensors(optimizer.param_groups)):
            runtime.class_is_stepping = True  # since one of the two may call the other
            try:
                return getattr(cls, method)(optimizer, *args, **kwargs)
            finally:
                runtime.class_is_stepping = False

    return switch


def _half_step(cls: type, method: str) -> Callable[..., Any]:
    @functools.wraps(getattr(cls, method))
    def half_step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        optimizer, runtime = _with_runtime(self)
        if not runtime:
            return getattr(cls, method)(self, *args, **kwargs)
        return take_half_step(optimizer, runtime, method, *args, **kwargs)

    return half_step


@by_class
def with_our_methods(cls: type) -> type:
    """Return the subclass of `cls` that a build constructs. It has no other base, so its layout is that of `cls`."""
    methods = {name: value for name, value in vars(_Methods).items() if callable(value)}
    if hasattr(cls, "first_step") and hasattr(cls, "second_step"):
        methods.update({name: _half_step(cls, name) for name in ("first_step", "second_step")})
    methods.update({name: _mode_switch(cls, name) for name in ("train", "eval") if callable(getattr(cls, name, None))})
    namespace = {**methods, "_plain_class": cls, "__module__": "paramgroups", "__doc__": cls.__doc__}
    subclass: type = type(cls)(cls.__name__, (cls,), namespace)
    return subclass


def empty_optimizer(cls: type) -> Any:
    return object.__new__(cls if issubclass(cls, CombinedOptimizer) else with_our_methods(cls))


def assemble(
    built: Built, start_step: int | None = None, *, trainer_unscales: bool = False
) -> tuple[Optimizer, GroupScheduler]:
    """Return the optimizer that the user holds, and its scheduler.

    With `trainer_unscales`, a GradScaler does all its own work, and leaves none of it to the step.
    """
    runtime = built.runtime
    (label, first), *others = runtime.inner_optimizers.items()
    if others:
        optimizer = empty_optimizer(CombinedOptimizer)
        vars(optimizer).update(state=new_state(), param_groups=runtime.table.groups)
        combine(optimizer, runtime.inner_optimizers.values())
    else:
        optimizer, runtime.inner_optimizers = first.instance, {label: InnerOptimizer(first.cls, None, first.settings)}
    vars(optimizer)[ATTRIBUTE] = runtime
    scheduler = GroupScheduler(optimizer, built.schedules)
    scheduling_of(scheduler).go_to(Position(start_step or 0, [], {}), places=start_step is not None)
    runtime.instance_of(DeviceRates).put_on_device(runtime)
    set_handles_scaling(optimizer, not trainer_unscales and step_handles_scaling(runtime))
    runtime.instance_of(Hooks).install(optimizer, runtime)
    return optimizer, scheduler


def combine(optimizer: Optimizer, inner_optimizers: Collection[InnerOptimizer]) -> None:
    """Give a CombinedOptimizer its hooks, its defaults and the state of its inner optimizers."""
    enable_hooks(optimizer)
    optimizer.defaults = _common_defaults([inner.instance.defaults for inner in inner_optimizers])
    for inner in inner_optimizers:
        inner.take_back(optimizer)


def is_hook_of(cls: type, hook: object) -> bool:
    """Return whether the class has registered it, and not the user."""
    return hook is getattr(cls, getattr(hook, "__name__", ""), None)


def _common_defaults(all_defaults: list[dict[str, Any]]) -> dict[str, Any]:
    """Return what all classes have. torch's schedulers read it to learn which key holds the momentum."""
    first, *others = all_defaults
    defaults = {key: value for key, value in first.items() if all(key in other for other in others)}
    defaults.update(differentiable=False, foreach=None, fused=None)
    moving = [options for options in all_defaults if options.get("betas") or "momentum" in options]
    if moving and "betas" not in defaults:
        defaults["momentum"] = moving[0]["betas"][0] if moving[0].get("betas") else moving[0]["momentum"]
    return defaults

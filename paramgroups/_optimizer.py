"""The optimizers that users hold: torch's methods, each handed on to `_runtime` or `_checkpoint`.

They are subclasses and not sets of hooks, because a copy or a pickle of an optimizer loses its hooks.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ._checkpoint.flat import load_flat
from ._checkpoint.load import prepare_load, read_for
from ._checkpoint.report import LoadReport, warn_of
from ._checkpoint.state_dicts import state_dict_of
from ._memo import by_class
from ._pickles import pack, unpack
from ._runtime.added import add_group
from ._runtime.blanks import end_dummy_step
from ._runtime.build import Built
from ._runtime.flat import is_flat
from ._runtime.members import Member, new_state, shallow_copy, with_wrapped
from ._runtime.released import migrate_optimizer
from ._runtime.runtime import ATTRIBUTE, Runtime, runtime_of, working
from ._runtime.scheduler import GroupScheduler, Position
from ._runtime.snapshot import all_or_nothing
from ._runtime.step import take_half_step, take_step
from ._runtime.table import GroupTable
from ._runtime.unwrap import unwrap
from ._torch import HOOKS, enable_hooks, never_compiled, own_step


class _Methods(Optimizer):
    """An instance without a runtime, as `type(optimizer)(params)` makes one, behaves as its plain class."""

    _plain_class: Any = Optimizer

    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Run the closure, clip, and update the groups that are not frozen."""
        if hasattr(self, ATTRIBUTE):
            return take_step(self, closure, *args, **kwargs)
        return own_step(self._plain_class)(self, *([] if closure is None else [closure]), *args, **kwargs)

    @never_compiled
    def state_dict(self) -> dict[str, Any]:
        """torch's own, with each tensor's name."""
        optimizer, runtime = _with_runtime(self)
        return state_dict_of(optimizer, runtime) if runtime else self._plain_class.state_dict(self)

    @never_compiled
    def load_state_dict(self, state_dict: dict[str, Any]) -> LoadReport | None:  # type: ignore[override]
        """Load state by parameter name, and report what differed. If it raises, nothing has changed."""
        optimizer, runtime = _with_runtime(self)
        if not runtime:
            return self._plain_class.load_state_dict(self, state_dict)
        if is_flat(optimizer, runtime):
            report = load_flat(optimizer, runtime, state_dict)
        else:
            with all_or_nothing([(optimizer, None)]):
                load, _ = prepare_load(optimizer, runtime, read_for(optimizer, state_dict))
                load.commit()
            report = load.report
        warn_of(report, callers=2)
        return report

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, which takes the top-level settings for what it leaves out and joins the schedule."""
        optimizer, runtime = _with_runtime(self)
        if not runtime:
            return self._plain_class.add_param_group(self, param_group)
        add_group(optimizer, runtime, param_group)
        _upgrade_members(runtime)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        cls = None if isinstance(self, CombinedOptimizer) else self._plain_class
        return CombinedOptimizer.unpickle, (cls,), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        cls, runtime = self._plain_class, runtime_of(self)
        if runtime:
            end_dummy_step(runtime)
            runtime.table.follow_names(self.param_groups)
        # torch's `__getstate__` drops the attributes without which LBFGS and many others cannot step.
        attributes = {key: value for key, value in vars(self).items() if key not in ("step", ATTRIBUTE)}
        if cls.__getstate__ is not Optimizer.__getstate__ and "defaults" in (own := cls.__getstate__(self)):
            attributes = dict(own)
        for name in HOOKS.values():  # as in torch, a copy loses the user's hooks. It keeps those of its class.
            hooks = vars(self).get(name, {}).items()
            attributes[name] = OrderedDict((key, hook) for key, hook in hooks if _is_hook_of(cls, hook))
        return {**attributes, ATTRIBUTE: runtime and _pack_runtime(runtime)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also called by the `load_state_dict` of a class, with just `state` and `param_groups`."""
        state = dict(state)
        packed, runtime = state.pop(ATTRIBUTE, None), migrate_optimizer(state) if "_book" in state else None
        self._plain_class.__setstate__(self, state)
        if runtime := runtime or (packed and _unpack_runtime(packed, self.param_groups)):
            vars(self)[ATTRIBUTE] = runtime
            _upgrade_members(runtime)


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

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("A CombinedOptimizer has no one class to construct. Call the factory for another.")

    @classmethod
    def unpickle(cls, plain_class: type | None) -> Optimizer:
        """For pickle alone: the empty object that it fills. Every optimizer of ours names this in its pickles.

        Args:
            plain_class: the optimizer's class without our methods, or None for a CombinedOptimizer.
        """
        return empty_optimizer(plain_class or cls)

    def train(self) -> None:
        """Passed on to the classes that have modes, such as the schedule-free ones. Trainers call it."""
        _pass_on(self, "train")

    def eval(self) -> None:
        """The counterpart of `train`."""
        _pass_on(self, "eval")


def _with_runtime(wrapped: Any) -> tuple[Optimizer, Runtime | None]:
    """A trainer's wrapper may be a subclass of our class, so that these methods run on the wrapper."""
    optimizer = unwrap(wrapped)
    return optimizer, runtime_of(optimizer)


def _pass_on(wrapped: Any, method: str) -> None:
    optimizer, runtime = _with_runtime(wrapped)
    assert runtime
    for member, records in runtime.by_member(runtime.table.follow(optimizer.param_groups)).items():
        if callable(getattr(member.instance, method, None)):
            with working(member, optimizer, records) as instance:
                getattr(instance, method)()


def _half_step(cls: Any, method: str) -> Callable[..., Any]:
    @functools.wraps(getattr(cls, method))
    def half_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer, runtime = _with_runtime(self)
        return (
            take_half_step(optimizer, method, *args, **kwargs)
            if runtime
            else getattr(cls, method)(self, *args, **kwargs)
        )

    return half_step


@by_class
def _subclass_of(cls: type) -> type:
    """With `cls` as its only base, so that an instance of `cls` can be given this class, whatever its bases."""
    methods = {name: value for name, value in vars(_Methods).items() if callable(value)}
    if hasattr(cls, "first_step") and hasattr(cls, "second_step"):
        methods.update({name: _half_step(cls, name) for name in ("first_step", "second_step")})
    namespace = {**methods, "_plain_class": cls, "__module__": "paramgroups", "__doc__": cls.__doc__}
    subclass: type = type(cls)(cls.__name__, (cls,), namespace)
    return subclass


def empty_optimizer(cls: type) -> Any:
    return object.__new__(cls if issubclass(cls, CombinedOptimizer) else _subclass_of(cls))


def _upgrade(instance: Any, cls: type) -> None:
    """In place, so that the class's constructor ran exactly as in hand-written code."""
    instance.__class__ = _subclass_of(cls)
    enable_hooks(instance)


def _upgrade_members(runtime: Runtime) -> None:
    """So that they are copied with all their attributes."""
    for member in runtime.members.values():
        if member.instance is not None:
            _upgrade(member.instance, member.cls)


def assemble(built: Built, start_step: int = 0) -> tuple[Optimizer, GroupScheduler]:
    runtime = built.runtime
    first, *others = runtime.members.values()
    optimizer: Any = empty_optimizer(CombinedOptimizer) if others else first.instance
    if others:
        vars(optimizer).update(state=new_state(), param_groups=runtime.table.groups)
    vars(optimizer)[ATTRIBUTE] = runtime
    give_members(optimizer, runtime, runtime.members)
    scheduler = GroupScheduler(optimizer, built.schedules)
    runtime.progress.placed = start_step > 0
    scheduler._go_to(Position(start_step, [], {}))
    return optimizer, scheduler


def give_members(optimizer: Any, runtime: Runtime, members: dict[str, Member]) -> None:
    """Change what does the work inside `optimizer`, which the caller and its trainer hold by identity."""
    (label, first), *others = members.items()
    if not others and not isinstance(optimizer, CombinedOptimizer) and _root(first.cls) is _root(type(optimizer)):
        if first.instance is not optimizer:
            kept = ("state", "param_groups", *HOOKS.values())
            vars(optimizer).update({key: value for key, value in vars(first.instance).items() if key not in kept})
        _upgrade(optimizer, first.cls)
        runtime.members = {label: Member(first.cls)}
        return
    runtime.members = {
        label: Member(member.cls, _detached(optimizer, member.cls)) if member.instance is optimizer else member
        for label, member in members.items()
    }
    _upgrade_members(runtime)
    optimizer.__class__ = _combined_class(_root(type(optimizer)))
    enable_hooks(optimizer)
    optimizer.defaults = _common_defaults([member.instance.defaults for member in runtime.members.values()])
    for member in runtime.members.values():
        member.take_back(optimizer)


def _detached(optimizer: Any, cls: type) -> Any:
    """The optimizer as it was, as an object of its own. The optimizer keeps the groups and the tensors' state."""
    state, groups = optimizer.state, optimizer.param_groups
    instance = shallow_copy(optimizer, type(optimizer))
    del vars(instance)[ATTRIBUTE]
    for name in HOOKS.values():
        hooks = vars(optimizer)[name]
        own = [key for key, hook in hooks.items() if _is_hook_of(cls, hook)]
        vars(instance)[name] = OrderedDict((key, hooks.pop(key)) for key in own)
    for name in vars(optimizer).keys() - {"step", ATTRIBUTE, *HOOKS.values()}:
        if isinstance(vars(optimizer)[name], Optimizer):
            del vars(optimizer)[name]
    if len(with_wrapped(instance)) == 1:
        loose = {key: state.pop(key) for key in list(state) if not isinstance(key, Tensor)}
        vars(instance).update(state=new_state(loose), param_groups=list(groups))
    else:  # what it wraps holds these very objects
        state, groups = new_state(), list(groups)
    vars(optimizer).update(state=state, param_groups=groups)
    return instance


def _is_hook_of(cls: type, hook: Any) -> bool:
    """Whether the class has registered it, and not the user."""
    return hook is getattr(cls, getattr(hook, "__name__", ""), None)


def _root(cls: type) -> type:
    """The base that decides how an instance lies in memory. An object can change class only where that stays."""
    return cls if cls.__base__ in (object, None) else _root(cls.__base__)


@by_class
def _combined_class(root: type) -> type:
    if root is Optimizer:
        return CombinedOptimizer
    combined: type = type(root)("CombinedOptimizer", (root, CombinedOptimizer), {"__module__": "paramgroups"})
    return combined


def _common_defaults(all_defaults: list[dict[str, Any]]) -> dict[str, Any]:
    """What all classes have. torch's schedulers read it to learn which key holds the momentum."""
    first, *others = all_defaults
    defaults = {key: value for key, value in first.items() if all(key in other for other in others)}
    defaults.update(differentiable=False, foreach=None, fused=None)
    moving = [own for own in all_defaults if own.get("betas") or "momentum" in own]
    if moving and "betas" not in defaults:
        defaults["momentum"] = moving[0]["betas"][0] if moving[0].get("betas") else moving[0]["momentum"]
    return defaults


def _pack_runtime(runtime: Runtime) -> dict[str, Any]:
    model = dataclasses.replace(runtime.model, shard_groups={})
    facts = {"model": model, "defaults": runtime.defaults, "progress": runtime.progress}
    return {
        "records": pack(runtime.table.copies()),
        "members": {label: (member.cls, member.instance) for label, member in runtime.members.items()},
        "facts": pack({**facts, "on_nonfinite": runtime.on_nonfinite}),
    }


def _unpack_runtime(packed: dict[str, Any], groups: list[dict[str, Any]]) -> Runtime:
    records = [dataclasses.replace(record, group=group) for record, group in zip(unpack(packed["records"]), groups)]
    members = {label: Member(*member) for label, member in packed["members"].items()}
    return Runtime(table=GroupTable(records), members=members, **unpack(packed["facts"]))

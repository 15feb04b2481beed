"""The inner optimizers: for each class in use, the instance that does the work, and how it is constructed."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._config import trials
from .._config.optimizers import OptimizerSettings
from .._config.settings import Group
from .._config.traits import INNER_KEYS, Traits, traits_of
from .._errors import config_error, warn
from .._planner import torch_group
from .._torch import State, TorchGroup, enable_hooks, set_handles_scaling
from .groups import get_value


@dataclass(eq=False)
class InnerOptimizer:
    cls: Any
    # Inside a CombinedOptimizer, the instance. None where the optimizer that the user holds is itself the instance.
    instance: Any
    settings: Group  # to construct another for a trial

    @property
    def is_the_optimizer(self) -> bool:
        """Whether this is the only class, so that the optimizer which the user holds is its instance."""
        return self.instance is None

    @property
    def traits(self) -> Traits:
        return traits_of(self.cls)

    def within(self, optimizer: Optimizer) -> Optimizer:
        return optimizer if self.instance is None else self.instance

    def hand_over(self, optimizer: Optimizer, groups: list[TorchGroup]) -> Optimizer:
        """Return the instance, with `groups` and their state in it. Call `take_back` after using it.

        A CombinedOptimizer owns all groups and all state. Its inner optimizers have their part only while they work,
        so that no class sees another's state and no copy goes stale.
        """
        if self.instance is None:
            return optimizer
        place_groups(self.instance, groups)
        shared = optimizer.state
        self.instance.state.update({param: shared[param] for param in tensors_of(groups) if param in shared})
        return self.instance

    def take_back(self, optimizer: Optimizer) -> None:
        if self.instance is not None:
            class_state = self.instance.state
            for param in [key for key in class_state if isinstance(key, Tensor)]:
                optimizer.state[param] = class_state.pop(param)


def tensors_of(groups: Iterable[TorchGroup]) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]


def with_wrapped(instance: Optimizer) -> list[Any]:
    """Return an optimizer, and those that it wraps, as Lookahead and SAM do."""
    found = [instance]
    for holder in found:
        found += [value for value in vars(holder).values() if isinstance(value, Optimizer) and value not in found]
    return found


def place_groups(instance: Optimizer, groups: list[TorchGroup]) -> None:
    """Set `param_groups` in place, because wrappers, trainers and schedulers hold on to the list."""
    for holder in with_wrapped(instance):
        holder.param_groups[:] = groups


def shallow_copy(instance: Optimizer, cls: type, **replaced: Any) -> Any:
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
        groups = [{"params": fresh, "fused": group["fused"]}]
        for param, entry in torch.optim.Adagrad(
            groups, **{traits.initial_value_option: group[traits.initial_value_option]}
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


# Calls an optimizer class's constructor as hand-written code would.


_KERNELS = ("fused", "foreach")
_RATES = ("lr", "weight_decay")


@dataclass(frozen=True)
class Request:
    """One torch group to be made."""

    settings: Group
    group: TorchGroup  # from the planner's `torch_group`
    multipliers: dict[str, float] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)  # goes into the group last

    @property
    def params(self) -> list[Tensor]:
        params: list[Tensor] = self.group["params"]
        return params


def construct(cls: type, defaults: Group, requests: Sequence[Request]) -> Optimizer:
    """Return an instance with these defaults and one group for each request. `cls` is their class, or our subclass."""
    settings = defaults.optimizer
    arguments = {} if settings.groups_only else _given(defaults)
    if requests[0].settings.lr is not None and not settings.groups_only:
        arguments.setdefault("lr", requests[0].settings.lr)
    if settings.traits.is_torch:
        # With `fused` in the groups alone, a group that is added later gets no kernel that it may not suit.
        arguments = {key: value for key, value in arguments.items() if key not in _KERNELS}
    groups = [_group(request, arguments) for request in requests]
    path = defaults.sources.get("optimizer", "optimizer")
    try:
        optimizer = _instantiate(cls, settings, groups, arguments)
    except Exception as error:  # other people's code, on the user's options
        text = f"{settings.title} refused its parameters or options: {type(error).__name__}: {error}"
        if (first := settings.signature.first) in INNER_KEYS and not settings.inner:
            text += f" It wraps another optimizer: name that as {first} in its block."
        raise config_error([(path, text)]) from error
    made = getattr(optimizer, "param_groups", ())
    if [set(map(id, group["params"])) for group in made] != [set(map(id, request.params)) for request in requests]:
        text = f"{settings.title} rearranges its groups, so they cannot be told apart. Use a class that keeps them."
        raise config_error([(path, text)])
    _check_shared_options(optimizer, settings, requests, arguments)
    for request, group in zip(requests, made):
        _finish(optimizer, request, group, defaults)
    if cls is not settings.cls:
        enable_hooks(optimizer)
    set_handles_scaling(optimizer, False)  # `assemble` decides that for the whole optimizer
    return optimizer


def maker_for(settings: Group, multipliers: dict[str, float] | None = None) -> trials.Make:
    """Return what constructs a trial's optimizer, with these settings in each of its groups."""
    factors = multipliers or {}

    def make(params: trials.Groups) -> Optimizer:
        requests = [Request(settings, torch_group(settings, tensors, factors), factors) for tensors in params]
        return construct(settings.optimizer.cls, settings, requests)

    return make


def filled_in(instance: Optimizer, cls: type[Optimizer], group: TorchGroup) -> TorchGroup:
    """Let the class complete and check a group, without adding it.

    It sees none of the other groups: it would refuse their labels, or compare each with each in quadratic time.
    """
    groups = instance.param_groups
    kept = groups[:]
    groups.clear()
    try:
        cls.add_param_group(instance, group)
        return groups[0]
    finally:
        groups[:] = kept


def _given(settings: Group) -> dict[str, Any]:
    given = {**settings.optimizer.given, "lr": settings.lr}
    if settings.optimizer.takes("weight_decay"):
        given["weight_decay"] = settings.weight_decay
    return {key: value for key, value in given.items() if value is not None}


def _group(request: Request, arguments: dict[str, Any]) -> TorchGroup:
    """Return the group with only the keys that are needed, because some classes check them."""
    settings, given = request.settings, _given(request.settings)
    # What the constructor is given and this group leaves out goes back to the class's default.
    values = {**dict.fromkeys(arguments), **_only(settings.optimizer.values, arguments), **given}
    group = {key: value for key, value in values.items() if key not in arguments or not _same(value, arguments[key])}
    if group.get("weight_decay", 0) is None:
        del group["weight_decay"]
    return {"params": [], **group, **request.group, **request.extra} | {"params": list(request.params)}


def _only(values: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in keys}


def _same(a: object, b: object) -> bool:
    return a is b or bool(a == b)


def _instantiate(
    cls: Callable[..., Optimizer], settings: OptimizerSettings, groups: list[TorchGroup], arguments: dict[str, Any]
) -> Optimizer:
    signature, inner = settings.signature, settings.inner
    options = _only(arguments, settings.options) | _only(settings.options, inner.given if inner else ())
    if inner and settings.inner_key == signature.first:  # it takes an instance, as Lookahead does
        return cls(_instantiate(inner.cls, inner, groups, arguments), **options)
    if inner and signature.open:  # it takes a class and passes its spare keywords on, as SAM does
        options.update(inner.options, **{settings.inner_key: inner.cls})
    elif inner:
        options[settings.inner_key] = functools.partial(inner.cls, **inner.options) if inner.options else inner.cls
    options.update(_only(arguments, [key for key in _RATES if signature.open or key in signature.defaults]))
    if settings.traits.is_torch:
        optimizer = cls(groups[:1], **options)
        optimizer.param_groups.extend([filled_in(optimizer, settings.cls, group) for group in groups[1:]])
        return optimizer
    try:
        return cls([dict(group) for group in groups], **options)
    except Exception:
        if not trials.takes_only_tensors(lambda params: cls(params, **options)):
            raise
    first, *others = groups
    optimizer = cls(first["params"], **options)
    optimizer.param_groups[0].update({key: value for key, value in first.items() if key != "params"})
    for group in others:
        optimizer.add_param_group(group)
    return optimizer


def _check_shared_options(
    optimizer: Optimizer, settings: OptimizerSettings, requests: Sequence[Request], arguments: dict[str, Any]
) -> None:
    """Refuse a group's own value of an option that the class keeps as an attribute, where it would be ignored."""
    if settings.groups_only or settings.traits.is_torch:
        return
    settled = set(_KERNELS).union(*(holder.defaults for holder in with_wrapped(optimizer)))
    # A class may read an option in some kinds of groups only, as Muon does where `use_muon` is set.
    kinds = {repr(request.settings.group_options): request for request in requests}
    samples = [_group(request, arguments) for request in kinds.values()]
    for request in requests:
        group, of_group = _group(request, arguments), request.settings.optimizer
        scaled = {"eps"} if request.multipliers.get("eps", 1.0) != 1 else set()
        # Each group is given the two rates, also where they are the constructor's and never move.
        scheduled = {key for key, schedule in request.settings.schedules.items() if not schedule.is_flat}
        plain = {key for key in _RATES if key not in scheduled and _same(group.get(key), arguments.get(key))}
        for key in sorted((arguments.keys() | of_group.given.keys() | scaled) & group.keys() - settled - plain):
            settled.add(key)
            makers = [_maker(settings, {**sample, key: group[key]}, arguments) for sample in samples]
            if any(trials.reads_from_groups(make, key) for make in makers):
                continue
            if key in scheduled and group[key]:
                text = f"{settings.title} does not read {key} from its groups, so no schedule can move it. Remove this."
                raise config_error([(request.settings.schedules[key].path, text)])
            path = request.settings.path_of(key) if key in _RATES else f"{request.settings.path}.optimizer.{key}"
            _report_unread(settings, group, arguments, key, path)


def _maker(settings: OptimizerSettings, group: TorchGroup, arguments: dict[str, Any]) -> trials.Make:
    return lambda params: _instantiate(
        settings.cls, settings, [{**group, "params": tensors} for tensors in params], arguments
    )


def _report_unread(
    settings: OptimizerSettings, group: TorchGroup, arguments: dict[str, Any], key: str, path: str
) -> None:
    """Raise if the group's value of `key` would have made a difference in the constructor, and else warn."""
    in_groups = _maker(settings, group, arguments)
    in_constructor = _maker(_with_option(settings, key, group[key]), group, {**arguments, key: group[key]})
    remedy = "Give every group of this class the same."
    if trials.train_differently(in_groups, in_constructor):
        raise config_error([(path, f"{settings.title} keeps one {key} for all its groups. {remedy}")])
    warn(f"{path}: in a short trial, {settings.title} did not read a group's own {key}, and may ignore it. {remedy}")


def _with_option(settings: OptimizerSettings, key: str, value: object) -> OptimizerSettings:
    if settings.inner and key not in settings.signature.defaults:
        return dataclasses.replace(settings, inner=_with_option(settings.inner, key, value))
    return dataclasses.replace(settings, options={**settings.options, key: value})


def _finish(optimizer: Optimizer, request: Request, group: TorchGroup, defaults: Group) -> None:
    settings = request.settings
    for key in _RATES:
        # By hand, a group without a value of its own takes the constructor's, which the class may have adjusted.
        inherits = key in settings.sources and settings.sources[key] == defaults.sources.get(key)
        ours = (getattr(settings, key) or 0) * request.multipliers.get(key, 1.0)
        factor = derived_factor(optimizer.defaults, key, getattr(defaults, key))
        if factor != 1 and inherits and key not in request.extra and derived_factor(group, key, ours) == 1:
            group[key] = optimizer.defaults[key] if ours == getattr(defaults, key) else group[key] * factor
    if settings.lr_like:
        group["lr"] = tensor_lr(group["lr"], settings.lr_like)
    # A tensor that groups share would be scheduled for all of them at once.
    if isinstance(get_value(group, "momentum"), Tensor) and "betas" in group:
        group["betas"] = tuple(beta.clone() for beta in group["betas"])
    if settings.optimizer.traits.initial_value_option:
        for param in group["params"]:
            optimizer.state.pop(param, None)
        complete_state(settings.optimizer.traits, group, optimizer.state)


def derived_factor(group: TorchGroup, what: str, ours: float | None) -> float:
    """Return what a constructor has multiplied our value by. Rounding it to a float32 tensor does not count."""
    value = get_value(group, what)
    if not ours or not hasattr(value, "__float__") or math.isclose(float(value), ours, rel_tol=1e-6):
        return 1.0
    return float(value) / ours


def tensor_lr(lr: float | Tensor, like: tuple[torch.dtype, torch.device]) -> Tensor:
    return torch.tensor(float(lr), dtype=like[0], device=like[1])

"""Reads any optimizers, a plan or a factory into one form: the settings of each torch group."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._config import trials
from .._config.keys import CONTROLS
from .._config.optimizers import OptimizerSettings
from .._config.schedules import SCHEDULE_KEYS
from .._config.settings import IMPLEMENTATION, LABELS, Group
from .._config.traits import INNER_KEYS, traits_of
from .._config.typed import REQUIRED, signature_of
from .._engines.choice import engine_for
from .._errors import quiet
from .._helpers import by_class
from .._plan import build_optimizer
from .._planning.data import PlanData, unique_name
from .._runtime.accumulation import CALLS
from .._runtime.build import Builder
from .._runtime.groups import LiveGroup, base_rates, is_builtin, key_of, plain
from .._runtime.inner import maker_for, with_wrapped
from .._runtime.runtime import Runtime, runtime_of
from .._torch import TorchGroup
from .._traverser import Tree
from .._wrappers import optimizers_in

# What schedulers keep in a group.
SCHEDULERS_KEYS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr", "lr_scale")
_NO_OPTIONS = {"params", "lr", "weight_decay", *LABELS, *IMPLEMENTATION, *INNER_KEYS, "defaults"}
_ABSENT = object()


@dataclass(eq=False, kw_only=True)
class ObservedGroup:
    """One torch group of any optimizer."""

    settings: Group  # with the values before any schedule. Its `path` is where the user finds the group.
    options: dict[str, Any]  # all that its classes read, also what has its default
    derived: dict[str, Any]  # keys that the constructor has put into the group, and does not name
    unread: dict[str, Any]
    default_lr: float | None  # what the constructor got
    group: TorchGroup
    instance: Optimizer
    live: LiveGroup | None  # in an optimizer of ours
    name: str = ""
    runtime: Runtime | None = None
    unit: object = None  # the same for groups that can only be stepped together
    indices: list[int] = field(default_factory=list)  # of its tensors that train
    unknown: list[str] = field(default_factory=list)  # its tensors that the model does not have

    @property
    def classes(self) -> tuple[type, ...]:
        """Its optimizer class, and then each one that is wrapped inside."""
        return tuple(link.cls for link in self.settings.optimizer.chain)


def _written_keys(settings: Group) -> set[str]:
    """Return the keys of its groups that a class assigns to while it trains, such as a count or a running rate."""
    kind = repr([(link.cls, link.options) for link in settings.optimizer.chain])
    if kind not in (known := _known_keys(settings.optimizer.cls)):
        known[kind] = trials.keys_written(maker_for(settings))
    return known[kind]


def _read_keys(settings: Group, values: dict[Any, Any]) -> set[str]:
    """Return those of a group's further keys that its class reads. One that fails the trial may read any."""
    values = {key: value for key, value in values.items() if isinstance(key, str)}
    if not values or all(link.traits.is_torch for link in settings.optimizer.chain):
        return set()

    def make_with(watched: dict[str, Any]) -> trials.Make:
        return maker_for(dataclasses.replace(settings, group_options=tuple(watched.items())))

    # Numbers, which may differ from group to group, do not choose between algorithms.
    choices = {key: None if isinstance(value, float) else value for key, value in values.items()}
    kind = repr([choices, *((link.cls, link.options) for link in settings.optimizer.chain)])
    if kind not in (known := _known_keys(settings.optimizer.cls)):
        read = trials.keys_looked_up(make_with, copy.deepcopy(values))
        known[kind] = values.keys() - {"lr_scale"} if read is None else read
    return known[kind]


@by_class
def _known_keys(cls: type) -> dict[str, set[str]]:
    return {}


def as_python(value: Any) -> Any:
    """Turn tensors and numpy values into Python's, without the digits that float32 has added."""
    if isinstance(value, Tensor) and value.numel() == 1 and value.dtype == torch.float32:
        return float(f"{value.item():.7g}")
    if isinstance(value, (list, tuple)):
        return tuple(map(as_python, value))
    return value.item() if type(value).__module__ == "numpy" and not value.ndim else plain(value)


def read_group(
    place: str, cls: type, instance: Optimizer, group: TorchGroup, lr: float | Tensor, live: LiveGroup | None
) -> ObservedGroup:
    """Read what an optimizer does to one torch group. `cls` is the user's class, without our subclass."""
    holders = with_wrapped(instance)
    classes = [cls, *map(type, holders[1:])]
    if not inner_key(cls):
        holders, classes = holders[:1], classes[:1]  # it has made the other one itself
    defaults = {key: value for holder in reversed(holders) for key, value in getattr(holder, "defaults", {}).items()}
    values = dict(group)
    at_start = [_options(link, holder, defaults) for link, holder in zip(classes, holders)]
    trial = _settings(place, _optimizer(classes, at_start, place), as_python(defaults.get("lr")), {})
    written = set() if traits_of(cls).is_torch else _written_keys(trial)
    if "max_momentum" in group:  # a scheduler cycles it
        written = {*written, key_of(group, "momentum")}
    if instance.state or "max_momentum" in group:  # these have moved, and the defaults still have their start
        values |= {key: defaults[key] for key in written & defaults.keys() - {"weight_decay"}}
    given = [_options(link, holder, values) for link, holder in zip(classes, holders)]

    named = _NO_OPTIONS.union(*(signature_of(link).defaults for link in classes))
    further = {key: value for key, value in values.items() if key not in {*named, *written, *SCHEDULERS_KEYS[:-1]}}
    read = _read_keys(trial, further)
    per_group, derived, unread = dict[str, Any](), dict[str, Any](), dict[str, Any]()
    for key, value in ((key, as_python(value)) for key, value in values.items() if key not in named | written):
        if key in defaults and (key in read or not traits_of(cls).ignores_unknown_options):
            (derived if same(value, as_python(defaults[key])) else per_group)[key] = value
        elif key in read:
            per_group[key] = value
        elif key not in SCHEDULERS_KEYS:
            unread[key] = value
    decay = values.get("weight_decay", getattr(holders[-1], "weight_decay", 0))
    settings = dataclasses.replace(
        _settings(place, _optimizer(classes, given, place), as_python(lr), live.configured if live else {}),
        weight_decay=as_python(decay) or 0.0,
        group_options=tuple(per_group.items()),
    )
    return ObservedGroup(
        settings=settings,
        options={**derived, **{key: value for options in given for key, value in options.items()}, **per_group},
        derived=derived,
        unread=unread,
        default_lr=as_python(defaults.get("lr")),
        group=live.group if live else group,
        instance=instance,
        live=live,
    )


def _settings(place: str, optimizer: OptimizerSettings, lr: float | None, controls: dict[str, Any]) -> Group:
    fields = {field.name for field in dataclasses.fields(Group)}
    optional = {name: controls.get(name, key.as_kept(None)) for name, key in CONTROLS.items() if name in fields}
    optional |= dict.fromkeys(("match", "exclude", "frozen", "lr_like", "weight_decay"))
    return Group(
        **optional,
        name="",
        path=place,
        optional=True,
        multipliers={},
        lr=lr,
        optimizer=optimizer,
        schedules={},
        sources={key: f"{place}.{key}" for key in ("lr", "weight_decay", "optimizer")},
    )


def _optimizer(classes: list[type], given: list[dict[str, Any]], place: str) -> OptimizerSettings:
    """Return the block for the first class around the others, with the options that differ from its defaults."""
    cls, is_wrapper = classes[0], len(classes) > 1
    options = {
        key: value for key, value in given[0].items() if not same(value, as_python(signature_of(cls).defaults[key]))
    }
    return OptimizerSettings(
        cls=cls,
        options=options,
        paths=dict.fromkeys(options, place),
        signature=signature_of(cls),
        inner=_optimizer(classes[1:], given[1:], place) if is_wrapper else None,
        inner_key=inner_key(cls) if is_wrapper else "",
    )


def _options(cls: type, holder: object, group: TorchGroup) -> dict[str, Any]:
    """Read a class's options from the group, or else from attributes. One that is in neither has its default."""
    found = {}
    for key, default in signature_of(cls).defaults.items():
        if key not in _NO_OPTIONS:
            kept = [as_python(vars(holder).get(name, _ABSENT)) for name in (key, f"_{key}")]
            value = as_python(group[key]) if key in group else next(filter(is_builtin, kept), as_python(default))
            if value is not REQUIRED:
                found[key] = value
    return found


def same(a: object, b: object) -> bool:
    """Return whether two values are equal, but for the rounding that another order of multiplying gives."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, (int, float)) and isinstance(b, (int, float)):
        return a == b or abs(a - b) <= 1e-9 * max(abs(a), abs(b))
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b)
    return a is b or bool(a == b)


def inner_key(cls: type) -> str:
    """Return the argument through which the class takes another optimizer, or "" if it has none."""
    return next((key for key in INNER_KEYS if key in signature_of(cls).defaults or key == signature_of(cls).first), "")


# All groups of a set-up, with the indices of their tensors in the model.


@dataclass
class ObservedOptimizer:
    tree: Tree
    groups: list[ObservedGroup]

    def __post_init__(self) -> None:
        self.holders: dict[int, list[ObservedGroup]] = {}  # by the first index of each tensor that trains
        for observed in self.groups:
            for index in observed.indices:
                self.holders.setdefault(index, []).append(observed)

    def refuse_if_empty(self) -> None:
        if not self.holders:
            raise ValueError("The optimizer trains none of this model's tensors. Pass the model that it was built for.")


def read_optimizers(tree: Tree, given: object) -> ObservedOptimizer:
    optimizers, groups = optimizers_in(given), list[ObservedGroup]()
    index_of = tree.indices_by_id()
    taken: set[str] = set()
    for unit, optimizer in enumerate(optimizers):
        runtime = runtime_of(optimizer)
        owner = f"optimizer {unit}'s " if len(optimizers) > 1 else ""
        for observed in _ours(optimizer, runtime, owner) if runtime else _theirs(optimizer, owner):
            observed.unit = unit
            observed.name = unique_name(str(observed.group.get("name", f"group{len(groups)}")), taken)
            taken.add(observed.name)
            for index, param in enumerate(observed.group["params"]):
                if not param.requires_grad:
                    continue
                if id(param) in index_of:
                    observed.indices.append(index_of[id(param)])
                else:
                    observed.unknown.append(f"{observed.name}[{index}]")
            groups.append(observed)
    return ObservedOptimizer(tree, groups)


def read_plan(tree: Tree, data: PlanData, indices: Sequence[int]) -> ObservedOptimizer:
    """Read what a plan gives by building it on aliases of the tensors, since a constructor may change values."""
    trained = {indices[index] for index in data.planned_group_of}
    twins: list[Tensor] = [nn.Parameter(t.detach()) if index in trained else t for index, t in enumerate(tree.tensors)]
    with quiet():  # warnings would be about a run, which there will not be
        builder = Builder(data, tree, indices, engine_for(tree), twins)
        runtimes = {part: build_optimizer(builder, None, part).runtime for part in builder.parts or [None]}
    index_of = {id(tensor): int(tree.first_indices[index]) for index, tensor in enumerate(twins)}
    groups = []
    for part, runtime in runtimes.items():
        for observed in _ours(None, runtime):
            observed.indices, observed.unit = (
                [index_of[id(param)] for param in observed.group["params"]],
                part or observed.group["group"],
            )
            groups.append(observed)
    return ObservedOptimizer(tree, groups)


def _theirs(optimizer: Optimizer, owner: str) -> list[ObservedGroup]:
    def read(*, scaled: bool) -> list[ObservedGroup]:
        rates = base_rates(optimizer.param_groups, getattr(optimizer, "defaults", {}), scaled=scaled)
        return [
            read_group(f"{owner}param_groups[{index}]", type(optimizer), optimizer, group, lr, None)
            for index, (group, lr) in enumerate(zip(optimizer.param_groups, rates))
        ]

    found = read(scaled=True)
    is_applied_by_the_class = any("lr_scale" in observed.options for observed in found)
    return read(scaled=False) if is_applied_by_the_class else found


def _ours(optimizer: Any, runtime: Runtime, owner: str = "") -> Iterator[ObservedGroup]:
    live_groups = runtime.table.sync_groups(optimizer.param_groups) if optimizer else runtime.table.live_groups
    for index, live in enumerate(live_groups):
        group, inner, configured = dict(live.group), runtime.inner_optimizers[live.optimizer], live.configured
        rate_moves = configured["schedule"] or live.is_frozen_at_times
        for what in (*SCHEDULE_KEYS, *dict(configured.get("option_schedules", ()))):
            is_moved = configured.get(SCHEDULE_KEYS.get(what, "option_schedules")) or (
                what != "weight_decay" and rate_moves
            )
            if is_moved and key_of(group, what) in configured["values"]:
                group[key_of(group, what)] = configured["values"][key_of(group, what)]
        group.pop(CALLS, None)
        (lr,) = base_rates([group], {}, scaled=False)
        observed = read_group(f"{owner}param_groups[{index}]", inner.cls, inner.within(optimizer), group, lr, live)
        observed.name, observed.runtime = live.name, runtime
        yield observed


# Numbers as a person would have written them.


def digits(value: float, tolerance: float = 1e-12) -> int:
    """Return how many significant digits the value needs."""
    return next(n for n in range(1, 18) if abs(float(f"{value:.{n}g}") - value) <= tolerance * abs(value))


def tidy(value: float, tolerance: float = 1e-12) -> float:
    """Round off the last digits that arithmetic has left."""
    return float(f"{value:.{digits(value, tolerance)}g}")


def merged(values: Iterable[float]) -> dict[float, float]:
    """Map each value to the shortest among those that differ from it only by rounding."""
    runs: list[list[float]] = []
    for value in sorted(set(values)):
        if runs and value - runs[-1][0] <= 1e-10 * abs(value):
            runs[-1].append(value)
        else:
            runs.append([value])
    return {value: best for run in runs for best in [tidy(min(run, key=digits))] for value in run}

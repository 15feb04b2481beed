"""What a config says, once it is checked and its inheritance is worked out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from .keys import CONTROLS, FREEZE_TIMES, OPTIMIZER_KEYS
from .laws import BaseShape, Multiplier
from .optimizers import OptimizerSettings
from .schedules import Schedule
from .selectors import Selector
from .values import Amount, Duration

if TYPE_CHECKING:
    from .read import GroupReader

DEFAULT = "default"
# The keys that we add to each torch group.
LABELS = ("name", "group", "optimizer", "param_names", "configured")
# The options that choose an implementation. They belong to the machine and not to the run, so no checkpoint sets them.
IMPLEMENTATION = ("fused", "foreach", "capturable", "differentiable")


@dataclass(frozen=True, kw_only=True, eq=False)
class Entry:
    """What groups and rules have in common."""

    name: str
    path: str  # `groups.head`; empty for the top level
    match: Selector | None
    exclude: Selector | None
    optional: bool
    multipliers: dict[str, Multiplier]  # by what they multiply: lr, weight_decay, eps
    frozen: bool | None
    frozen_stats: bool | None = None
    cut_keys: tuple[tuple[str, Any], ...] = ()  # rows, split, split_dim and as_matrices

    @property
    def origins(self) -> tuple[Entry, ...]:
        """The entries of the config that this one stands for."""
        return (self,)

    def path_of(self, key: str) -> str:
        """Return where one of its own keys is written."""
        return f"{self.path}.{key}"


@dataclass(frozen=True, kw_only=True, eq=False)
class Group(Entry):
    lr: float | None
    lr_like: tuple[torch.dtype, torch.device] | None  # set when lr was given as a tensor
    weight_decay: float | None  # None keeps the class's default
    optimizer: OptimizerSettings
    schedules: dict[str, Schedule]  # by what they drive: lr, weight_decay, momentum or another option
    max_grad_norm: float | None
    clips_alone: bool
    frozen_until: Duration
    sources: dict[str, str]  # for each key that has a value, the path that gave it
    group_options: tuple[tuple[str, Any], ...] = ()
    precision: str | bool | None = None  # False where the group has opted out
    on_resize: str | None = None
    update_every: int | None = None
    frozen_after: Duration | None = None
    max_grad_norm_each: float | None = None
    group_by: str | None = None
    top_lr: float | None = None  # what the optimizer's constructor gets
    keep_tags: bool | None = None
    written: frozenset[str] = frozenset()  # the keys that its own block sets, less those that select
    # For a group that tags have amended, such as `hidden/encoder`: that group and those tags, outermost first.
    made_of: tuple[Group, ...] = ()
    outer_tag: str | None = None  # the first of those tags

    @property
    def origins(self) -> tuple[Group, ...]:
        return self.made_of or (self,)

    def origin_of(self, key: str) -> Group:
        """Return the group of the config that has decided one of the keys."""
        setters = [origin for origin in self.made_of if key in origin.written]
        if key in FREEZE_TIMES:  # of these the stricter wins, and not the later
            setters = [origin for origin in setters if getattr(origin, key) == getattr(self, key)]
        return setters[-1] if setters else self

    def path_of(self, key: str) -> str:
        return f"{self.origin_of(key).path}.{key}"

    @property
    def label(self) -> str:
        """The value of the key `group` in its torch groups."""
        return next((origin.name for origin in self.origins if origin.name != DEFAULT), DEFAULT)

    @property
    def steps_with(self) -> str:
        """The name under which `per_group` and `only=` have its tensors. A tag keeps all that it covers together."""
        return self.outer_tag or self.name

    @property
    def durations(self) -> list[Any]:
        """All that the group has, in its schedules and its timed freezing. Each is a duration, or a list of them."""
        in_schedules = [value for schedule in self.schedules.values() for _, value in schedule.durations()]
        return [*in_schedules, *self.freeze_times]

    @property
    def freeze_times(self) -> tuple[Duration, Duration]:
        """When it starts to train and when it stops, with 0 for either that is not set."""
        return self.frozen_until, self.frozen_after or 0

    def for_the_run(self) -> Group:
        """Return the settings less what only planning reads. That may be functions, which do not pickle."""
        return replace(self, match=None, exclude=None, multipliers={}, frozen_until=0, frozen_after=None, made_of=())

    @property
    def controls(self) -> dict[str, Any]:
        """Those of `CONTROLS` that are set, apart from the schedules."""
        return _those_set(self, CONTROLS)

    @cached_property
    def options(self) -> dict[str, Any]:
        """The base value of each option that a torch group will have, with `beta1` and `beta2` for its `betas`."""
        options = {**self.optimizer.values, **dict(self.group_options)}
        if self.weight_decay is not None:
            options["weight_decay"] = self.weight_decay
        betas = options.get("betas")
        numbered = {f"beta{i}": beta for i, beta in enumerate(betas, 1)} if isinstance(betas, (list, tuple)) else {}
        return {**numbered, **options}

    def base(self, what: str) -> float | None:
        """Return the base value of lr or of any option, or None where the optimizer has no such number."""
        if what == "momentum":
            momentum = self.options.get("momentum")
            return float(momentum) if isinstance(momentum, (int, float)) else self.optimizer.momentum
        if what not in ("lr", "weight_decay"):
            value = self.options.get(what)
            return value if isinstance(value, (int, float)) and not isinstance(value, bool) else None
        if what == "weight_decay":
            default = self.optimizer.values.get("weight_decay")
            known = default if isinstance(default, (int, float)) else None
            return known if self.weight_decay is None else self.weight_decay
        return self.lr


@dataclass(frozen=True, kw_only=True, eq=False)
class Rule(Entry):
    layer_decay: float | None
    layers: tuple[str | tuple[str, ...], ...] | None  # each item is a glob for blocks, or the globs of one block
    before: tuple[str, ...] = ()  # globs for what lies on either side of those
    after: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class Settings:
    top: Group  # the top-level values by themselves
    groups: dict[str, Group]  # `default` first, then in config order; in a plan, each followed by its amended forms
    rules: dict[str, Rule]
    rules_off: frozenset[str]
    total_steps: int | Amount | None
    strict: bool
    warnings: tuple[str, ...]
    on_nonfinite: str | bool | None = None
    skip_spikes: dict[str, Any] | None = None
    monitor: dict[str, Any] | None = None
    in_backward: bool | None = None
    parts: tuple[tuple[str, Selector], ...] = ()
    roles: tuple[tuple[str, Selector], ...] = ()  # in place of the inferred ones
    steps_per_epoch: int | None = None
    tokens_per_step: int | None = None
    base_shapes: tuple[tuple[str, BaseShape], ...] = ()
    optional_tags: bool = False
    # Each group's `GroupReader` by its name, since only a model shows which tags amend it. No pickle holds these.
    readers: dict[str, GroupReader] | None = field(default=None, compare=False)

    @property
    def options(self) -> dict[str, Any]:
        """Those of `OPTIMIZER_KEYS` that are set."""
        return _those_set(self, OPTIMIZER_KEYS)

    @cached_property
    def written_groups(self) -> dict[str, Group]:
        """The groups that the config names, without their amended forms."""
        return {name: group for name, group in self.groups.items() if not group.made_of}


def _those_set(settings: Group | Settings, keys: Iterable[str]) -> dict[str, Any]:
    values = {key: getattr(settings, key, None) for key in keys}
    return {key: value for key, value in values.items() if value or value is False}

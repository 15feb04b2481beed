"""One torch group of a running optimizer: its values, and what we know of it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .._config.keys import CONTROLS
from .._config.settings import IMPLEMENTATION, LABELS
from .._config.values import Stored
from .._schedules.timeline import has_stopped, is_frozen
from .._torch import TensorState, TorchGroup, write_count

_PLACE_IN_BETAS = {"momentum": 0, "beta1": 0, "beta2": 1, "beta3": 2}


def plain(value: object) -> Any:
    """Return the value with numbers in place of tensors, and tuples in place of lists."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item()
    return tuple(map(plain, value)) if isinstance(value, (list, tuple)) else value


def is_builtin(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(is_builtin, value))
    return isinstance(value, (int, float, str, type(None)))


def key_of(group: TorchGroup, what: str) -> str:
    """Return the key that holds `what`. `betas` holds beta1 and beta2, and the momentum of a group without another."""
    if what not in _PLACE_IN_BETAS or not group.get("betas"):
        return what
    # On a mix of classes, OneCycleLR writes a `momentum` into every group.
    has_own = isinstance(group.get(what), (int, float, Tensor)) and "max_momentum" not in group
    return what if has_own else "betas"


def get_value(group: TorchGroup, what: str) -> Any:
    return group["betas"][_PLACE_IN_BETAS[what]] if key_of(group, what) != what else group.get(what)


def set_value(group: TorchGroup, what: str, value: object) -> None:
    """Set a group's value. A tensor is filled and not replaced, because a compiled or captured step holds on to it."""
    current = get_value(group, what)
    if isinstance(current, Tensor) and current.numel() == 1 and value is not None:
        current.fill_(plain(value))
    elif key_of(group, what) != what:
        group["betas"] = tuple(value if i == _PLACE_IN_BETAS[what] else beta for i, beta in enumerate(group["betas"]))
    else:
        group[what] = plain(value) if isinstance(current, float) else value


# What we know of one torch group.


_ALWAYS_THERE = {name: key.default for name, key in CONTROLS.items() if key.stored is Stored.ALWAYS}


@dataclass(kw_only=True, eq=False)
class LiveGroup:
    """It is kept apart from the group's dict, because users and trainers edit and replace that."""

    group: TorchGroup = field(default_factory=dict)  # the dict in `param_groups`
    name: str
    owner: str  # the config's group
    other_owners: tuple[str, ...] = ()  # where tags have amended that group, all further names that it answers to
    clipped_with: str | None = None  # which of those has the `max_grad_norm`, if it is not the owner
    optimizer: str  # the key of the inner optimizer that steps it
    names: list[str]
    configured: dict[str, Any]  # what the config set, so that a resumed run can tell what has changed
    defaults: tuple[str, ...] = ()  # entries of the schedules in `configured` that are as good as left out
    in_tokens: dict[str, Any] = field(default_factory=dict)  # see `describe_in_tokens`
    is_held: bool | None = None  # whether it is frozen, once that goes by the tokens that the scheduler was given
    is_at_zero: bool | None = (
        None  # its lr, since it is frozen and has no schedule. None until the scheduler has looked.
    )
    takes_stored_lr: bool = False  # it was added with a rate in force, so only a checkpoint knows the same base value
    rounds_by_default: bool = False  # it has no `precision`, and neither its class nor an engine has a remedy
    follows_metric: bool = False  # its schedule is ReduceLROnPlateau
    added: bool = False  # by the user, and not from the plan
    # "fused" or "foreach", where we chose. It stays out of the dict, which other code uses without our checks.
    kernel: str | None = None
    split_from: str | None = None  # the torch group that the user has cut it from, and whose schedule it follows
    former_names: tuple[str, ...] = ()  # of the groups whose values it has last loaded
    # The factor from `scheduler.scale` that an lr without a schedule has got. None where the lr was loaded with it.
    scaled_by: float | None = 1.0
    # Of the tensors, as they were when their state was last made to fit them.
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    dtypes: list[str] = field(default_factory=list)
    identities: list[dict[str, Any]] = field(default_factory=list)  # see `table.identities_of`
    seen: dict[str, Any] = field(default_factory=dict)  # each watched value, as we last left it

    @property
    def frozen_until(self) -> int:
        step: int = self.configured["frozen_until"]
        return step

    @property
    def frozen_after(self) -> int | None:
        step: int | None = self.configured.get("frozen_after")
        return step

    @property
    def is_frozen_at_times(self) -> bool:
        return bool(self.frozen_until or self.frozen_after)

    def is_frozen_at(self, step: int) -> bool:
        if self.is_held is not None:
            return self.is_held
        return is_frozen(self.frozen_until, step) or has_stopped(self.frozen_after, step)

    @property
    def kernel_in_use(self) -> str | None:
        """The kernel whose tensors we must check: ours, unless the group names one. The user's foreach needs none."""
        fused, foreach = self.group.get("fused"), self.group.get("foreach")
        if fused is None and foreach is None:
            return self.kernel
        return "fused" if fused else None

    def with_kernel(self) -> TorchGroup:
        """Return the group as its class sees it in a step."""
        kernel = self.kernel_in_use
        return {**self.group, kernel: True} if kernel else self.group

    def was_edited(self, what: str) -> bool:
        """Return whether somebody has given it another value since we last set it."""
        value, seen = get_value(self.group, what), self.seen[what]
        if isinstance(value, Tensor):  # comparing values would wait for the device
            return type(seen) is not tuple or seen[0] is not value or seen[1] != write_count(value)
        return bool(value != seen)


def configured_as(group: TorchGroup, controls: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the `configured` of a group that its class has just filled in."""
    values = {key: plain(value) for key, value in group.items() if key not in ("params", *IMPLEMENTATION, *LABELS)}
    return {
        "values": {key: value for key, value in values.items() if is_builtin(value)},
        **_ALWAYS_THERE,
        **(controls or {}),
    }


# The base rates of groups that other people's code has made, and timm's `lr_scale`, which is a part of them.


def base_rate(group: TorchGroup, defaults: Mapping[str, Any]) -> Any:
    """Return a group's rate before any schedule, which a scheduler leaves in the group. OneCycleLR's is its peak."""
    is_one_cycle = group.keys() >= {"initial_lr", "min_lr", "max_lr"} and "max_lr" not in defaults
    return group["max_lr"] if is_one_cycle else group.get("initial_lr", group.get("lr"))


def base_rates(groups: Sequence[TorchGroup], defaults: Mapping[str, Any], *, scaled: bool = True) -> list[Any]:
    """Return each group's base rate. With `scaled`, multiply it by the group's `lr_scale`, unless that was done."""
    rates = [base_rate(group, defaults) for group in groups]
    if not scaled or includes_scale(rates, groups, defaults.get("lr")):
        return rates
    return [
        rate and plain(rate) * plain(group["lr_scale"]) if "lr_scale" in group else rate
        for rate, group in zip(rates, groups)
    ]


def includes_scale(rates: Sequence[Any], groups: Sequence[TorchGroup], unscaled: object) -> bool:
    """Return whether somebody has multiplied `rates` by each group's `lr_scale`.

    `unscaled` is the optimizer's own rate.
    """
    pairs = [(plain(rate), plain(group.get("lr_scale", 1))) for rate, group in zip(rates, groups) if rate is not None]
    scales = {scale for _, scale in pairs}
    if scales <= {1} or not any(rate for rate, _ in pairs):
        return True
    if 0 in scales:
        return not any(rate for rate, scale in pairs if not scale)
    if len(scales) == 1:
        return unscaled is not None and not any(math.isclose(rate, plain(unscaled)) for rate, _ in pairs)
    # If dividing by `lr_scale` leaves fewer distinct rates, assume that it was applied already.
    return len({f"{rate / scale:.6g}" for rate, scale in pairs}) < len({f"{rate:.6g}" for rate, _ in pairs})


# The stages' own state.
#
# It stands in `optimizer.state[param]` beside the class's, under keys of its own. So it goes by name through every kind
# of checkpoint, copy and `refresh`, and trainers move it between devices. The class never sees it in a step.


_PREFIX = "paramgroups:"


def entry_key(stage_key: str, name: str) -> str:
    return f"{_PREFIX}{stage_key}:{name}"


def is_stage_key(key: object) -> bool:
    return isinstance(key, str) and key.startswith(_PREFIX)


def take_stage_state(entry: TensorState) -> dict[str, Any]:
    """Remove the stages' part from one tensor's state, and return it."""
    return {key: entry.pop(key) for key in list(filter(is_stage_key, entry))}


def is_only_of_stages(entry: object) -> bool:
    """Return whether a tensor has state, but none of its class's."""
    return isinstance(entry, dict) and bool(entry) and all(map(is_stage_key, entry))

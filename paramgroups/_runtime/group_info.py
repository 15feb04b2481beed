"""What we know of one torch group."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .._config.keys import CONTROLS
from .._config.settings import IMPLEMENTATION, LABELS
from .._config.values import Stored
from .._schedules.timeline import has_stopped, is_frozen
from .._torch import write_count
from .values import TorchGroup, get_value, is_builtin, plain

_ALWAYS_THERE = {name: key.default for name, key in CONTROLS.items() if key.stored is Stored.ALWAYS}


@dataclass(kw_only=True, eq=False)
class GroupInfo:
    """It is kept apart from the group's dict, because users and trainers edit and replace that."""

    group: TorchGroup = field(default_factory=dict)  # the dict in `param_groups`
    name: str
    owner: str  # the config's group
    other_owners: tuple[str, ...] = ()  # where tags have amended that group, all further names that it answers to
    clipped_with: str | None = None  # which of those has the `max_grad_norm`, if it is not the owner
    optimizer: str  # the key of the child that steps it
    names: list[str]
    configured: dict[str, Any]  # what the config set, so that a resumed run can tell what has changed
    defaults: tuple[str, ...] = ()  # entries of the schedules in `configured` that are as good as left out
    in_tokens: dict[str, Any] = field(default_factory=dict)  # see `descriptions.describe_in_tokens`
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
    identities: list[dict[str, Any]] = field(default_factory=list)  # see `names.identities_of`
    seen: dict[str, Any] = field(default_factory=dict)  # each watched value, as we last left it

    @property
    def frozen_until(self) -> int:
        step: int = self.configured["frozen_until"]
        return step

    def is_frozen_at(self, step: int) -> bool:
        if self.is_held is not None:
            return self.is_held
        return is_frozen(self.frozen_until, step) or has_stopped(self.configured.get("frozen_after"), step)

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

"""`base_lrs` and `initial_lr`, through which people change the base rate under torch's schedulers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

from .._errors import some, warn
from .group_info import GroupInfo
from .scales import Scales, scale_of
from .schedules import Schedules
from .values import plain

_REMEDY = "To change a base rate, set lr in the config, or call scheduler.scale(factor, group)."


class BaseRates(list[Any]):
    """A list that reports its new items after each assignment."""

    def __init__(self, rates: Iterable[Any], on_change: Callable[[list[Any]], None]) -> None:
        super().__init__(rates)
        self._on_change = on_change

    def __setitem__(self, index: Any, value: Any) -> None:
        rates = list(self)
        rates[index] = value
        self._on_change(rates)
        super().__setitem__(slice(None), rates)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def factors_between(infos: list[GroupInfo], old: list[Any], new: list[Any]) -> dict[str, float]:
    """Return the factor for each torch group whose base rate differs. Raise unless all can be had."""
    if len(new) != len(old):
        raise ValueError(f"base_lrs needs one rate for each of the {len(old)} groups, and not {len(new)}.")
    factors = {}
    for info, before, after in zip(infos, map(plain, old), map(plain, new)):
        if before == after:
            continue
        if not before or not isinstance(after, (int, float)) or not 0 <= after < math.inf:
            raise ValueError(f'The base rate of "{info.name}" cannot go from {before} to {after!r}. {_REMEDY}')
        factors[info.name] = after / before
    return factors


def base_rate(info: GroupInfo, schedules: Schedules, scales: Scales) -> Any:
    if "lr" in schedules.of(info).tracks:
        return info.configured["values"]["lr"] * scale_of(scales, info)
    lr = info.group.get("initial_lr", info.group.get("lr"))
    if lr is None or not info.scaled_by or "initial_lr" in info.group:
        return lr
    return lr * scale_of(scales, info) / info.scaled_by  # an edit reaches the group only at the next step


def warn_of_edited_initial_lr(infos: list[GroupInfo], schedules: Schedules, scales: Scales) -> bool:
    """Return whether there was such an edit."""
    names = []
    for info in infos:
        found, configured = info.group.get("initial_lr"), info.configured["values"].get("lr")
        if found is configured or found is None or (type(found) is float and found == configured):
            continue
        if "lr" in schedules.of(info).tracks and not _is_among(found, [configured, base_rate(info, schedules, scales)]):
            names.append(info.name)
    if names:
        warn(f"The initial_lr of {some(names)} was edited, which its schedule does not read. {_REMEDY}", callers=3)
    return bool(names)


def warn_of_stored_base_lrs(stored: Any, infos: list[GroupInfo], schedules: Schedules, scales: Scales) -> None:
    if not isinstance(stored, list):
        return
    # OneCycleLR and CyclicLR keep the lowest rate there.
    cyclic = [info for info in infos if (replay := schedules.of(info).replay) and replay.schedule.lr_argument]
    scheduled = [info for info in infos if info.configured["schedule"] and info not in cyclic]
    if names := [info.name for info in scheduled if not _is_among(base_rate(info, schedules, scales), stored)]:
        text = f"The scheduler's state has base_lrs={stored}, but {some(names)} keep the rate of the config."
        warn(f"{text} {_REMEDY}", callers=2)


def _is_among(rate: Any, rates: Iterable[Any]) -> bool:
    numbers = [other for other in map(plain, rates) if isinstance(other, (int, float))]
    return isinstance(rate := plain(rate), (int, float)) and any(math.isclose(rate, n, rel_tol=1e-6) for n in numbers)

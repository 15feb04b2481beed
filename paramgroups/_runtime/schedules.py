"""The schedules of one optimizer's torch groups, and what the user has multiplied their rates by."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._config.schedules import PEAKS
from .._config.settings import Group
from .._errors import Problems, some, warn
from .._schedules.curves import TimedCurve
from .._schedules.descriptions import describe_schedules
from .._schedules.replay import Replay
from .._schedules.sizes import Sizes
from .._schedules.timeline import Timeline, make_timeline
from .groups import LiveGroup, plain

_UNSCHEDULED = Timeline({}, 0)


@dataclass
class Schedules:
    timelines: dict[str, Timeline]  # by the name of the torch group
    defaults: Group  # for groups that the user adds
    sizes: Sizes
    only: tuple[str, ...] | None  # the groups that were built
    part: str | None = None  # or the part

    def __post_init__(self) -> None:
        self.sources: dict[TimedCurve, TimedCurve] = {}

    def share_sources(self, earlier: Schedules | None) -> None:
        """Make equal sources one object, `earlier`'s where it has one: that has been replayed to this step already."""
        known = dict(earlier.sources) if earlier else {}
        self.timelines = {name: timeline.sharing(known) for name, timeline in self.timelines.items()}
        self.sources = {
            source: source for timeline in self.timelines.values() for source, _ in timeline.tracks.values()
        }

    def add(self, name: str, timeline: Timeline) -> Timeline:
        self.timelines[name] = timeline.sharing(self.sources)
        return self.timelines[name]

    def of(self, live: LiveGroup) -> Timeline:
        return self.timelines.get(live.split_from or live.name, _UNSCHEDULED)

    def drives_lr(self, live: LiveGroup) -> bool:
        """Return whether the group's lr has a schedule. Else it is only held at 0 while the group is frozen."""
        return bool(live.configured["schedule"]) and "lr" in self.of(live).tracks

    def follow_late_options(self, live_groups: list[LiveGroup]) -> bool:
        """Add the options that pasted schedulers have begun to set, and return whether there were any."""
        late = [
            live
            for live in live_groups
            if (timeline := self.of(live)).replay and timeline.replay.written - timeline.tracks.keys()
        ]
        for live in late:
            self.timelines[live.split_from or live.name] = self.of(live).with_late_options(live.configured["values"])
        return bool(late)

    @property
    def plateau_schedulers(self) -> list[Replay]:
        """The schedulers that take a metric."""
        return list(
            dict.fromkeys(replay for timeline in self.timelines.values() for replay in timeline.plateau_schedulers)
        )

    @property
    def counts_epochs(self) -> bool:
        return any(timeline.counts_epochs for timeline in self.timelines.values())

    @property
    def counts_tokens(self) -> bool:
        return any(timeline.counts_tokens for timeline in self.timelines.values())

    @property
    def moves_more_than_lr(self) -> bool:
        return any(timeline.tracks.keys() - {"lr"} for timeline in self.timelines.values())

    def for_added_group(self, values: dict[str, Any]) -> tuple[Timeline, dict[str, Any]]:
        """Return the top-level schedules from the group's own base values, and their description."""
        defaults, lr = self.defaults, values.get("lr")
        options: dict[str, Any] = {
            key: values[key] for key in ("betas", "momentum", *defaults.schedules) if key in values
        }
        for key in ("lr", "weight_decay"):
            options.pop(key, None)
        signature = dataclasses.replace(defaults.optimizer.signature, defaults={})
        reference = self._reference_rate(lr)
        settings = dataclasses.replace(
            defaults,
            lr=reference,
            weight_decay=values.get("weight_decay"),
            optimizer=dataclasses.replace(defaults.optimizer, options=options, signature=signature, inner=None),
        )
        problems = Problems()
        timeline = make_timeline(settings, self.sizes, problems)
        problems.raise_any()
        factor = 1.0 if reference == lr else lr / reference
        return timeline.times({"lr": factor}), describe_schedules(settings, timeline, self.sizes)

    def _reference_rate(self, lr: float | Tensor | None) -> Any:
        """Return the rate for which the curve is drawn. A schedule's absolute rates are for the config's groups."""
        schedule = self.defaults.schedules.get("lr")
        options = schedule.options if schedule else {}
        if not lr or lr == self.defaults.lr:
            return lr
        if options.keys() & set(PEAKS):
            return options.get((schedule and schedule.lr_argument) or "") or self.defaults.lr or lr
        floor = max((value for _, value in schedule.floors()), default=0) if schedule else 0
        return max(self.defaults.lr or 0, floor) if floor > lr else lr


# The factors that `scheduler.scale` has put on the rates.


Scales = dict[str | None, float]  # by the name of a group or a torch group, and None for all


def scale_of(scales: Scales, live: LiveGroup) -> float:
    keys = keys_of(live)
    return math.prod(factor for key, factor in scales.items() if key in keys)


def scaled_alone(scales: Scales, live_groups: list[LiveGroup], name: str, factor: float) -> Scales:
    """Return `scales` with a factor for one torch group. Its name may also be that of the group that it is from."""
    others = {live.name: 1 / factor for live in live_groups if name in keys_of(live) and live.name != name and factor}
    return {**scales, **{key: scales.get(key, 1.0) * value for key, value in {name: factor, **others}.items()}}


def unused_keys(scales: Scales, live_groups: list[LiveGroup]) -> list[str]:
    used = {key for live in live_groups for key in keys_of(live)}
    return [key for key in scales if key is not None and key not in used]


def follow_renamed_groups(scales: Scales, live_groups: list[LiveGroup]) -> Scales:
    """Return `scales` with each name that no group has any more replaced by those of the groups that loaded from it."""
    if not scales:
        return scales
    renamed = dict(scales)
    for old in unused_keys(scales, live_groups):
        heirs = [live for live in live_groups if old in live.former_names]
        if not heirs:
            continue
        # A whole group of the config goes by its own name, so that its later torch groups get the scale too.
        in_part = {key for live in live_groups if old not in live.former_names for key in keys_of(live)}
        factor = renamed.pop(old)
        for new in dict.fromkeys(live.name if live.owner in in_part else live.owner for live in heirs):
            renamed[new] = renamed.get(new, 1.0) * factor
    return renamed


def keys_of(live: LiveGroup) -> tuple[str | None, ...]:
    """Return each key of `Scales` that reaches a torch group."""
    return None, live.owner, live.name, live.split_from, *live.other_owners


# `base_lrs` and `initial_lr`, through which people change the base rate under torch's schedulers.


_REMEDY = "To change a base rate, set lr in the config, or call scheduler.scale(factor, group)."


class BaseRates(list[Any]):
    """A list that reports its new items after each assignment."""

    def __init__(self, rates: Iterable[float | Tensor], on_change: Callable[[list[Any]], None]) -> None:
        super().__init__(rates)
        self._on_change = on_change

    def __setitem__(self, index: Any, value: object) -> None:
        rates = list(self)
        rates[index] = value
        self._on_change(rates)
        super().__setitem__(slice(None), rates)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def factors_between(
    live_groups: list[LiveGroup], old: list[float | Tensor], new: list[float | Tensor]
) -> dict[str, float]:
    """Return the factor for each torch group whose base rate differs. Raise unless all can be had."""
    if len(new) != len(old):
        raise ValueError(f"base_lrs needs one rate for each of the {len(old)} groups, and not {len(new)}.")
    factors = {}
    for live, before, after in zip(live_groups, map(plain, old), map(plain, new)):
        if before == after:
            continue
        if not before or not isinstance(after, (int, float)) or not 0 <= after < math.inf:
            raise ValueError(f'The base rate of "{live.name}" cannot go from {before} to {after!r}. {_REMEDY}')
        factors[live.name] = after / before
    return factors


def scaled_base_rate(live: LiveGroup, schedules: Schedules, scales: Scales) -> Any:
    if "lr" in schedules.of(live).tracks:
        return live.configured["values"]["lr"] * scale_of(scales, live)
    lr = live.group.get("initial_lr", live.group.get("lr"))
    if lr is None or not live.scaled_by or "initial_lr" in live.group:
        return lr
    return lr * scale_of(scales, live) / live.scaled_by  # an edit reaches the group only at the next step


def warn_of_edited_initial_lr(live_groups: list[LiveGroup], schedules: Schedules, scales: Scales) -> bool:
    """Return whether there was such an edit."""
    names = []
    for live in live_groups:
        found, configured = live.group.get("initial_lr"), live.configured["values"].get("lr")
        if found is configured or found is None or (type(found) is float and found == configured):
            continue
        if "lr" in schedules.of(live).tracks and not _is_among(
            found, [configured, scaled_base_rate(live, schedules, scales)]
        ):
            names.append(live.name)
    if names:
        warn(f"The initial_lr of {some(names)} was edited, which its schedule does not read. {_REMEDY}", callers=3)
    return bool(names)


def warn_of_stored_base_lrs(stored: object, live_groups: list[LiveGroup], schedules: Schedules, scales: Scales) -> None:
    if not isinstance(stored, list):
        return
    # OneCycleLR and CyclicLR keep the lowest rate there.
    cyclic = [live for live in live_groups if (replay := schedules.of(live).replay) and replay.schedule.lr_argument]
    scheduled = [live for live in live_groups if live.configured["schedule"] and live not in cyclic]
    if names := [live.name for live in scheduled if not _is_among(scaled_base_rate(live, schedules, scales), stored)]:
        text = f"The scheduler's state has base_lrs={stored}, but {some(names)} keep the rate of the config."
        warn(f"{text} {_REMEDY}", callers=2)


def _is_among(rate: object, rates: Iterable[float | Tensor]) -> bool:
    numbers = [other for other in map(plain, rates) if isinstance(other, (int, float))]
    return isinstance(rate := plain(rate), (int, float)) and any(math.isclose(rate, n, rel_tol=1e-6) for n in numbers)

"""The schedules of one optimizer's torch groups."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from .._config.schedules import PEAKS
from .._config.settings import Group
from .._errors import Problems
from .._schedules.descriptions import describe
from .._schedules.replay import Replay
from .._schedules.sizes import Sizes
from .._schedules.timed_curve import TimedCurve
from .._schedules.timeline import Timeline, make_timeline
from .group_info import GroupInfo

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

    def of(self, info: GroupInfo) -> Timeline:
        return self.timelines.get(info.split_from or info.name, _UNSCHEDULED)

    def drives_lr(self, info: GroupInfo) -> bool:
        """Return whether the group's lr has a schedule. Else it is only held at 0 while the group is frozen."""
        return bool(info.configured["schedule"]) and "lr" in self.of(info).tracks

    def follow_late_options(self, infos: list[GroupInfo]) -> bool:
        """Add the options that pasted schedulers have begun to set, and return whether there were any."""
        late = [info for info in infos if (own := self.of(info)).replay and own.replay.written - own.tracks.keys()]
        for info in late:
            self.timelines[info.split_from or info.name] = self.of(info).with_late_options(info.configured["values"])
        return bool(late)

    @property
    def listeners(self) -> list[Replay]:
        """The schedulers that take a metric."""
        return list(dict.fromkeys(replay for timeline in self.timelines.values() for replay in timeline.listeners))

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
        return timeline.times({"lr": factor}), describe(settings, timeline, self.sizes)

    def _reference_rate(self, lr: Any) -> Any:
        """Return the rate for which the curve is drawn. A schedule's absolute rates are for the config's groups."""
        schedule = self.defaults.schedules.get("lr")
        options = schedule.options if schedule else {}
        if not lr or lr == self.defaults.lr:
            return lr
        if options.keys() & set(PEAKS):
            return options.get((schedule and schedule.lr_argument) or "") or self.defaults.lr or lr
        floor = max((value for _, value in schedule.floors()), default=0) if schedule else 0
        return max(self.defaults.lr or 0, floor) if floor > lr else lr

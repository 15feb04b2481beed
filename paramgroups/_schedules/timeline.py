"""One group's values over the steps: its schedules, bound to its base values and to the length of the run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._config.settings import Group
from .._errors import Problems
from .curves import Curve
from .envelope import Envelope, Metric
from .replay import Replay
from .sizes import Sizes, each, size_for
from .sources import Tracks, make_tracks


class Track(NamedTuple):
    """One value of one torch group."""

    what: str  # lr, weight_decay or momentum
    source: Envelope
    scale: float
    zero_until: int


@dataclass(frozen=True)
class Timeline:
    """A value is `source.at(step) * scale`. Values that never move have no entry."""

    tracks: Tracks  # by lr, weight_decay, momentum
    frozen_until: int
    counts_epochs: bool = False

    @property
    def listeners(self) -> list[Replay]:
        """The schedulers that take a metric."""
        curves = [source.curve for source, _ in self.tracks.values()]
        return [curve for curve in curves if isinstance(curve, Replay) and curve.takes_metric]

    def listed(self) -> list[Track]:
        return [Track(what, *track, self.frozen_until * (what == "lr")) for what, track in self.tracks.items()]

    def times(self, factors: Mapping[str, float]) -> Timeline:
        tracks = {what: (source, scale * factors.get(what, 1.0)) for what, (source, scale) in self.tracks.items()}
        return Timeline(tracks, self.frozen_until, self.counts_epochs)

    def sharing(self, known: dict[Envelope, Envelope]) -> Timeline:
        """With each source replaced by an equal one from `known`, so that it is evaluated and replayed once."""
        tracks = {what: (known.setdefault(source, source), scale) for what, (source, scale) in self.tracks.items()}
        return Timeline(tracks, self.frozen_until, self.counts_epochs)


def is_frozen(frozen_until: int, step: int) -> bool:
    """Return whether a group still waits at `step`. The schedules and the step both ask here."""
    return step < frozen_until


def values_at(tracks: Iterable[Track], step: int, metrics: Sequence[Metric] = ()) -> list[float]:
    """Each track's value at `step`. The plan and the scheduler both get theirs here."""
    values, previous = [], None
    for _, source, scale, zero_until in tracks:
        if source is not previous:  # groups that follow each other mostly have the same curve
            previous, factor = source, source.at(step, metrics)
        values.append(0.0 if zero_until and is_frozen(zero_until, step) else factor * scale)
    return values


def make_timeline(group: Group, sizes: Sizes, problems: Problems) -> Timeline:
    tracks: Tracks = {}
    for what, schedule in group.schedules.items():
        if (base := group.base(what)) and not schedule.is_flat:
            defaults = group.optimizer.values if what == "lr" else {}
            tracks |= make_tracks(schedule, what, base, defaults, sizes, problems)
    frozen_until = sizes.steps(group.frozen_until, f"{group.path}.frozen_until", problems)
    if sizes.total_steps and frozen_until >= sizes.total_steps:
        text = f"step {frozen_until} is not within the run's {sizes.total_steps}, so the group never trains. Lower it."
        problems.warn(f"{group.path}.frozen_until", text)
    if frozen_until and group.lr is not None:
        tracks.setdefault("lr", (Envelope(curve=Curve(type="constant")), group.lr))
    written = [value for schedule in group.schedules.values() for _, value in schedule.durations()]
    used = {size_for(item) for value in (*written, group.frozen_until) for item in each(value)}
    return Timeline(tracks, frozen_until, "steps_per_epoch" in used)

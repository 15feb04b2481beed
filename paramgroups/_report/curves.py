"""The curves that the plot and the page draw."""

from __future__ import annotations

from dataclasses import dataclass

from .._planning.layout import Layout, Subgroup

_POINTS = 500
# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#8c6d31")


@dataclass(frozen=True)
class Curves:
    steps: list[int]
    values: dict[str, dict[Subgroup, list[float]]]  # by lr, weight_decay and each other option that has a schedule


def colours(layout: Layout) -> dict[str, str]:
    """Return a colour for each group."""
    return {name: _COLOURS[index % len(_COLOURS)] for index, name in enumerate(layout.settings.groups)}


def sample(layout: Layout) -> Curves:
    corners, intervals = {0}, set()
    for timeline in layout.timelines().values():
        corners.update((timeline.frozen_until, timeline.frozen_after or 0))
        for source, _ in timeline.tracks.values():
            corners.update(source.corners())
            intervals.add(source.interval)
    end = layout.sizes.total_steps or max(1000, round(1.25 * max(corners)), *(20 * size for size in intervals))
    corners.update(step for size in intervals if size * _POINTS > end for step in range(0, end, size))
    # With the step before each corner, so that a jump is drawn as one.
    steps = {end * point // _POINTS for point in range(_POINTS + 1)} | corners | {corner - 1 for corner in corners}
    ordered = sorted(step for step in steps if 0 <= step <= end)
    rows = list(layout.values_over(ordered))
    scheduled = [what for group in layout.groups for what in group.schedules if group.base(what)]
    values = {}
    for what in dict.fromkeys(["lr", "weight_decay", *scheduled]):
        having = [subgroup for subgroup in layout.subgroups if what in rows[0][subgroup.name]]
        values[what] = {subgroup: [row[subgroup.name][what] for row in rows] for subgroup in having}
    return Curves(ordered, values)

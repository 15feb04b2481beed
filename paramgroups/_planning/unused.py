"""Notes on values of a config that reach no tensor. A sweep over one of them would repeat one run."""

from __future__ import annotations

from collections.abc import Iterator

from .._config.settings import Group, Settings


def notes_on_unused_values(settings: Settings, groups: list[Group]) -> Iterator[str]:
    """Note top-level values that reach no tensor. They are no warnings, since a config cannot remove a preset's lr."""
    for key in ("lr", "weight_decay"):
        path = settings.top.sources.get(key)
        heirs = [group for group in groups if group.sources.get(key) == path]
        if path and not heirs:
            yield f"the top-level {key} reaches no tensor, since each group has its own. To move all, use {key}_mult."
        elif path and key == "lr" and all(peak_paths := [_peak_in_place_of_lr(group) for group in heirs]):
            yield f"the top-level lr reaches no tensor, since {peak_paths[0]} takes its place. Remove one of the two."


def _peak_in_place_of_lr(group: Group) -> str | None:
    schedule = group.schedules.get("lr")
    if not schedule or schedule.lr_argument not in schedule.options:
        return None
    path = schedule.path_of(str(schedule.lr_argument))
    return None if path == group.sources["lr"] else path

"""Checks `option_schedules`, which maps any numeric option of a torch group to a schedule."""

from __future__ import annotations

from .._errors import Problems, suggest
from .schedules import SCHEDULE_KEYS, schedule_key
from .settings import Group


def check_option_schedules(groups: list[Group], problems: Problems) -> None:
    """Report a scheduled option that no group has. One from the top level may be missing in some groups."""
    users: dict[tuple[str, str], list[Group]] = {}
    for group in groups:
        for what in group.schedules:
            if "option_schedules." in (path := group.sources.get(schedule_key(what), "")):
                users.setdefault((what, path), []).append(group)
        if {"momentum", "beta1"} <= group.schedules.keys() and "momentum" not in group.options:
            problems.add(group.sources[schedule_key("beta1")], "momentum_schedule drives beta1 too. Keep one of them.")
    for (what, path), own in users.items():
        having = [group for group in own if what in group.options]
        if not having:
            known = [key for group in own for key, value in group.options.items() if _is_number(value)]
            titles = " or ".join(dict.fromkeys(group.optimizer.title for group in own))
            problems.add(path, f"{titles} has no such option. {suggest(what, known)}")
        for group in having:
            if not _is_number(value := group.options[what]):
                problems.add(path, f"{what} of {group.optimizer.title} is {value!r}, and no number. Remove this.")
        if having and not any(group.options[what] for group in having) and what not in SCHEDULE_KEYS:
            remedy = "Set it to the highest value, and write the start as warmup_from_value, or in phases."
            problems.add(path, f"multiplies {what}, which is 0. {remedy}")


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)

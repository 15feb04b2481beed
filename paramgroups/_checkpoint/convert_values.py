"""Carries a group's values over from the groups that its tensors were in. Where the config has changed, it wins."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import Any

from .._config.keys import CONTROLS
from .._config.schedules import SCHEDULE_KEYS
from .._config.settings import IMPLEMENTATION, LABELS
from .._config.typed import signature_of
from .._memo import by_class
from .._runtime.group_info import GroupInfo
from .._runtime.values import TorchGroup, is_builtin, key_of, plain
from .._schedules.descriptions import same_description
from .match import Match
from .saved import SavedGroup

# Only in a state dict.
STORED = ("param_shapes", "param_dtypes", "scheduler_step", "scheduler_tokens", "has_no_state")
_REPORTED = [name for name, key in CONTROLS.items() if key.is_reported]
# What torch's schedulers keep in a group in proportion to its base rate.
_RATES = ("lr", "initial_lr", "max_lr", "min_lr")


def converted_values(match: Match, info: GroupInfo, cls: type) -> dict[str, Any]:
    """Return the saved values that a group takes, and note in the report those that it does not."""
    sources, options = match.sources[info], _options_of(cls)
    offers = [_values_from(match, info, source, options) for source in sources]
    values = dict(offers[0]) if offers else {}
    # Where groups were merged, an edit of one of them must not spread to the tensors of the others.
    if len(offers) > 1:
        for key, ours in info.configured["values"].items():
            found = [plain(offer.get(key, ours)) for offer in offers]
            if not all(map(is_builtin, found)) or all(_are_close(value, found[0]) for value in found):
                continue
            what = "momentum" if key == key_of(info.group, "momentum") else key
            # A refresh keeps what the user has set in a group that remains. A running value, such as a count,
            # has no other source.
            remains = sources[0].name == info.name and sources[0].tensors[0].tensor is not None
            if not remains and (key in ("lr", "weight_decay") or ours in found):
                values.pop(key, None)
            if not info.configured.get(SCHEDULE_KEYS.get(what, "")) and not (key == "lr" and info.frozen_until):
                listed = ", ".join(f"{value} in {source.name}" for value, source in zip(found, sources))
                match.note_change(f"{info.name}: {key} {listed} -> {plain(values.get(key, ours))}")
    return values


@by_class
def _options_of(cls: type) -> set[str]:
    return {"lr", "weight_decay", "betas", "momentum", *signature_of(cls).defaults}


def _are_close(a: Any, b: Any, tolerance: float = 1e-6) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return all(_are_close(x, y, tolerance) for x, y in zip(a, b))
    return math.isclose(a, b, rel_tol=tolerance) if isinstance(a, float) and isinstance(b, float) else bool(a == b)


def _values_from(match: Match, info: GroupInfo, source: SavedGroup, options: Container[str]) -> dict[str, Any]:
    live, stored, now = info.group, source.values, info.configured
    then = stored.get("configured") or _guess_configured(stored, info, options)
    before, after = then["values"], now["values"]
    if base := stored_base(info, source):
        after = {**after, "lr": base}
    differing = [key for key in after if key in before and not _are_close(plain(before[key]), after[key], 1e-10)]
    removed = [key for key in before if key not in after and key not in (*_RATES, *LABELS)] if source.optimizer else []
    if "param_shapes" in stored or source.scaled_by is not None:  # else they may have been left out
        then, now = ({**dict.fromkeys(_REPORTED), **own} for own in (then, now))
    changed_settings = [key for key in _REPORTED if key in now and _has_changed(key, then, now, info)]
    for key in (*differing, *removed):
        match.note_change(f"{info.name}: {key} {plain(before[key])} -> {after.get(key)}")
    for key in changed_settings:
        match.note_change(f"{info.name}: {key} {then[key]} -> {now[key]}")

    # A changed lr is loaded and rescaled below, unless its schedule or its freezing has changed too.
    not_loaded = {"params", *LABELS, *STORED, *IMPLEMENTATION, *differing, *removed} - {"lr"}
    for what, key in SCHEDULE_KEYS.items():
        if key in changed_settings or (
            what == "lr" and {"frozen_until", "frozen_after"}.intersection(changed_settings)
        ):
            not_loaded.add(key_of(live, what))
            if what == "lr" and key in changed_settings:
                match.rescheduled.append(info.name)
    if "option_schedules" in changed_settings:
        not_loaded.update(key_of(live, what) for what, _ in then["option_schedules"] or ())
    if "schedule" in changed_settings:  # it may have cycled the momentum
        not_loaded.add(key_of(live, "momentum"))
    values = {key: value for key, value in stored.items() if key not in not_loaded}
    for key in values.keys() & after.keys():
        if isinstance(after[key], float) and not isinstance(plain(values[key]), (int, float, type(None))):
            raise ValueError(f"The checkpoint is damaged: {key} of {info.name} is {values[key]!r}.")
    if "lr" in differing:
        for key in values.keys() & set(_RATES):
            if before["lr"] and after["lr"] is not None:
                values[key] = plain(values[key]) / before["lr"] * after["lr"]
            else:
                del values[key]
    return values


def stored_base(info: GroupInfo, source: SavedGroup) -> float | None:
    """Return the base value that an added group takes from a checkpoint, or None if it keeps its own."""
    base: float | None = plain(source.values.get("initial_lr")) if info.takes_stored_lr else None
    return base


def _has_changed(key: str, then: dict[str, Any], now: dict[str, Any], info: GroupInfo) -> bool:
    """Return whether a setting has changed since the save. Another batch size is no change if tokens were counted."""
    before = then.get(key, now[key])
    return not any(
        same_description(before, value, info.defaults) for value in (now[key], info.in_tokens.get(key, now[key]))
    )


def _guess_configured(stored: TorchGroup, info: GroupInfo, options: Container[str]) -> dict[str, Any]:
    """Guess which values a plain torch checkpoint was configured with. It holds only those in force."""
    values = {**stored, "lr": plain(stored.get("initial_lr", stored.get("lr")))}
    is_cut = "initial_lr" not in stored and info.follows_metric
    if "max_lr" in stored or "lr" not in stored or is_cut:
        values.pop("lr")
    if "max_momentum" in stored or info.configured["momentum_schedule"]:
        values.pop(key_of(info.group, "momentum"), None)
    if info.configured["weight_decay_schedule"]:
        values.pop("weight_decay", None)
    # What a class counts in its groups, such as Prodigy's `d`, is no option and has not been changed by the config.
    return {"values": {key: value for key, value in values.items() if key in options}}


def is_driven_by_position(sources: list[SavedGroup]) -> bool:
    """Return whether a scheduler that is not ours has left its base rates in these groups."""
    for source in sources:
        ours = source.values.get("configured", {"values": {}})
        if "initial_lr" in source.values and not (ours.get("schedule") or ours.get("frozen_until")):
            return "initial_lr" not in ours["values"] and source.optimizer is not None
    return False

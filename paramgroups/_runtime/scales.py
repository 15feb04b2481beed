"""The factors that `scheduler.scale` has put on the rates."""

from __future__ import annotations

import math

from .group_info import GroupInfo

Scales = dict[str | None, float]  # by the name of a group or a torch group, and None for all


def scale_of(scales: Scales, info: GroupInfo) -> float:
    keys = keys_of(info)
    return math.prod(factor for key, factor in scales.items() if key in keys)


def scaled_alone(scales: Scales, infos: list[GroupInfo], name: str, factor: float) -> Scales:
    """Return `scales` with a factor for one torch group. Its name may also be that of the group that it is from."""
    others = {info.name: 1 / factor for info in infos if name in keys_of(info) and info.name != name and factor}
    return {**scales, **{key: scales.get(key, 1.0) * value for key, value in {name: factor, **others}.items()}}


def unused_keys(scales: Scales, infos: list[GroupInfo]) -> list[str]:
    used = {key for info in infos for key in keys_of(info)}
    return [key for key in scales if key is not None and key not in used]


def follow_renamed_groups(scales: Scales, infos: list[GroupInfo]) -> Scales:
    """Return `scales` with each name that no group has any more replaced by those of the groups that loaded from it."""
    if not scales:
        return scales
    renamed = dict(scales)
    for old in unused_keys(scales, infos):
        heirs = [info for info in infos if old in info.former_names]
        if not heirs:
            continue
        # A whole group of the config goes by its own name, so that its later torch groups get the scale too.
        in_part = {key for info in infos if old not in info.former_names for key in keys_of(info)}
        factor = renamed.pop(old)
        for new in dict.fromkeys(info.name if info.owner in in_part else info.owner for info in heirs):
            renamed[new] = renamed.get(new, 1.0) * factor
    return renamed


def keys_of(info: GroupInfo) -> tuple[str | None, ...]:
    """Return each key of `Scales` that reaches a torch group."""
    return None, info.owner, info.name, info.split_from, *info.other_owners

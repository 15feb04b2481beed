"""`keep_tags`: how the settings of a tag amend those of a group."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from .._errors import Problems
from .keys import FREEZE_TIMES, INHERITED_KEYS
from .laws import MULTIPLIED
from .read import GroupReader
from .settings import Group, Settings
from .values import Block, Duration

# These multiply, so the planner takes them from each of the group's origins.
_MULTIPLIERS = {f"{what}_mult" for what in MULTIPLIED}


def amend(
    settings: Settings, group: Group, tags: Sequence[Group], steps_of: Callable[[Duration], int], problems: Problems
) -> Group:
    """Return `group` as amended by `tags`, which go from the outermost to the nearest.

    `steps_of` turns a duration into steps.
    """
    assert settings.readers
    reader = settings.readers[group.name]
    for tag in tags:
        _check_frozen(group, tag, problems)
        tag_reader = settings.readers[tag.name]
        if tag_reader.names_a_class:
            group, reader = tag, tag_reader
            continue
        block = Block(_inherited_keys(settings, group, tag, tag_reader.block, problems), tag.path, problems)
        _add_other_keys(block, [(group, reader.block), (tag, tag_reader.block)], steps_of)
        reader, made_of = GroupReader(block, reader), (*group.origins, tag)
        merged = reader.group("/".join(origin.name for origin in made_of))
        assert merged  # since the class is that of `group`
        group = dataclasses.replace(
            merged,
            made_of=made_of,
            optional=True,
            clips_alone=group.clips_alone or tag.clips_alone,
            lr_like=merged.lr_like or group.lr_like,
        )
    return group


def has_a_class_of_its_own(settings: Settings, group: Group) -> bool:
    return [link.cls for link in group.optimizer.chain] != [link.cls for link in settings.top.optimizer.chain]


def sets(group: Group, key: str) -> bool:
    """Return whether the group's own block gives `lr` or `weight_decay`, which may stand inside its other keys."""
    return group.sources.get(key, "").startswith(f"{group.path}.")


def _check_frozen(group: Group, tag: Group, problems: Problems) -> None:
    # `frozen_stats` is the one key that means something for a tensor that does not train.
    if group.frozen and tag.frozen is None and (keys := sorted(tag.written - {"frozen_stats"})):
        problems.add(
            tag.path,
            f"sets {', '.join(keys)}, but {group.path_of('frozen')} freezes its tensors. "
            f"Set {tag.path}.frozen to false to train them, or to true.",
        )


def _inherited_keys(settings: Settings, group: Group, tag: Group, block: Block, problems: Problems) -> dict[str, Any]:
    """Return those of the tag's keys that the top level has too. They were written for the top level's class."""
    entries = {key: block.entries[key] for key in tag.written & INHERITED_KEYS.keys()}
    if not has_a_class_of_its_own(settings, group):
        return entries
    for key in ("optimizer", "group_options", "lr", "weight_decay"):
        entries.pop(key, None)
    if sets(tag, "weight_decay") and group.optimizer.takes("weight_decay"):
        entries["weight_decay"] = tag.weight_decay
    if sets(tag, "lr") and settings.top.lr and group.lr is not None and tag.lr is not None:
        entries["lr"] = group.lr * (tag.lr / settings.top.lr)
    elif sets(tag, "lr"):
        problems.add(
            tag.sources["lr"],
            f"would scale the rate of {group.optimizer.title} in {group.path} by its ratio to the top-level lr, "
            f"and there is none. Write {tag.path}.lr_mult in its place, or set lr at the top level.",
        )
    return entries


def _add_other_keys(block: Block, layers: list[tuple[Group, Block]], steps_of: Callable[[Duration], int]) -> None:
    """Add the keys that only groups have. The later layer wins, but a tensor is frozen whenever either says so."""
    for key, strictest in zip(FREEZE_TIMES, (max, min)):
        if setters := [layer for layer in layers if getattr(layer[0], key)]:
            block.entries[key] = strictest(setters, key=lambda layer: steps_of(getattr(layer[0], key)))[1].entries[key]
    for group, written in layers:
        for key in group.written - INHERITED_KEYS.keys() - _MULTIPLIERS - set(FREEZE_TIMES):
            block.entries[key] = written.entries[key]
    first, second = (group for group, _ in layers)
    if first.frozen and second.frozen is False and second.frozen_stats is None:
        block.entries.pop("frozen_stats", None)  # they were frozen along with the weights
    for waiting, stopping in ((first, second), (second, first)):
        if stopping.frozen_after and steps_of(stopping.frozen_after) <= steps_of(waiting.frozen_until):
            block.entries.update(frozen=True, frozen_until=None, frozen_after=None)  # no step is left to train in

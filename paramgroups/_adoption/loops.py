"""Warns of what makes no difference to the update, but may to the loop around an optimizer that was built by hand."""

from __future__ import annotations

from collections import Counter

from .._checkpoint.other_class import keys_after_a_step
from .._classes.traits import traits_of
from .._errors import some
from .reading import Reading

_ADDRESSED = 8  # with more groups than this, no loop goes by their positions


def stepped_apart(reading: Reading) -> list[set[int]]:
    """Return the rows of each optimizer, if two have one class. Optimizers of different classes just share the work."""
    rows: dict[object, set[int]] = {}
    classes: dict[object, tuple[type, ...]] = {}
    for held in [held for held in reading.groups if held.rows]:
        rows.setdefault(held.unit, set()).update(held.rows)
        classes[held.unit] = held.classes
    return list(rows.values()) if max(Counter(classes.values()).values(), default=0) > 1 else []


def loop_warnings(old: Reading, new: Reading, *, has_scheduler: bool = False) -> list[str]:
    """Return warnings about what only a training loop could notice: merged optimizers, lost keys and moved groups."""
    if any(held.info for held in old.groups) or not all(held.info for held in new.groups):
        return []
    return [text for text in (_merged(old, new), _gone(old, new, has_scheduler), _moved(old, new)) if text]


def _merged(old: Reading, new: Reading) -> str | None:
    apart, units = stepped_apart(old), dict[object, set[int]]()
    for held in new.groups:
        units.setdefault(held.unit, set()).update(held.rows)
    if apart and any(not any(rows & set().union(*apart) <= own for own in apart) for rows in units.values()):
        return "The optimizers can be stepped apart, and in the config they cannot. Write parts, and call per_part."
    return None


def _gone(old: Reading, new: Reading, has_scheduler: bool) -> str | None:
    keys: dict[str, None] = {}
    tried: dict[str, set[str]] = {}  # one trial serves all groups with the same classes and options
    for held in old.groups:
        heirs = [own[0].group for row in held.rows if (own := new.holders.get(row))]
        unread = dict(held.unread)
        if unread and not traits_of(held.classes[0]).is_torch:
            # Some classes keep running values in their groups through helper functions, which only a trial shows.
            kind = repr((held.classes, held.options))
            if kind not in tried:
                tried[kind] = keys_after_a_step(held.settings, (4, 4))[1]
            unread = {key: value for key, value in unread.items() if key not in tried[kind]}
        if held.group.get("lr_scale", 1) != 1 and not has_scheduler and "lr_scale" not in held.options:
            unread["lr_scale"] = held.group["lr_scale"]
        if "name" in held.group:
            unread["name"] = held.group["name"]
        keys.update({str(key): None for key, value in unread.items() for heir in heirs if not _has(heir, key, value)})
    if not keys:
        return None
    text = (
        f"The groups hold {some(list(keys))}, which the optimizer does not read and the config leaves out. If your "
        "loop reads them, move what it does into the config."
    )
    if "lr_scale" in keys:
        text += " lr_scale is a part of each group's lr now, so a loop that sets lr erases it."
    if "name" in keys:
        text += " A group's name comes from the config."
    return text


def _has(group: dict[str, object], key: str, value: object) -> bool:
    return key in group and (group[key] is value or (isinstance(value, (str, int, float)) and group[key] == value))


def _moved(old: Reading, new: Reading) -> str | None:
    if not 1 < len(old.groups) <= _ADDRESSED or len({held.unit for held in old.groups}) > 1:
        return None
    moves = []
    for index, held in enumerate(old.groups):
        places = [place for place, own in enumerate(new.groups) if not set(own.rows).isdisjoint(held.rows)]
        if len(places) > 1:
            moves.append(f"[{index}] is spread over {places}")
        elif places and set(new.groups[places[0]].rows) != set(held.rows):
            moves.append(f"[{index}] is a part of {places}")
        elif places and places != [index]:
            moves.append(f"[{index}] is {places}")
    if not moves:
        return None
    remedy = 'If your loop reads groups by position, go by their "name".'
    return f"In param_groups, the positions have moved: {', '.join(moves)}. {remedy}"

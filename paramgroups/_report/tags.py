"""What became of a model's tags: what each covers, and what it lost to whom."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._config.amending import has_a_class_of_its_own, sets
from .._config.settings import Group
from .._planning.layout import Layout
from .text import plural


def tags_of(layout: Layout) -> dict[str, dict[str, Any]]:
    """Describe each name that an annotation gives. A mapping's key counts only if a group has its name."""
    annotations, settings = layout.annotations, layout.settings
    groups, first_of = list(settings.groups.values()), np.arange(len(layout.names))
    for first, tied in layout.ties.items():
        first_of[tied] = first
    found: dict[str, dict[str, Any]] = {}
    covered: dict[str, set[int]] = {}
    for index in np.unique(annotations.nearest).tolist():
        rows = first_of[annotations.nearest == index].tolist()
        for tag in reversed(list(annotations.chain(index))):
            for name in [name for name in tag.names if tag.source or name in settings.groups]:
                kind = "group" if name in settings.groups else "rule" if name in settings.rules else None
                found.setdefault(name, {"names": kind, "annotations": {}})["annotations"][str(tag)] = None
                covered.setdefault(name, set()).update(rows)
    for name, about in found.items():
        rows, is_group = sorted(covered[name]), about["names"] == "group"
        counts = Counter(groups[layout.claims[claim].group] for claim in layout.winner[rows].tolist())
        lost = {group: n for group, n in counts.items() if is_group and settings.groups[name] not in group.origins}
        about["annotations"] = list(about["annotations"])
        about["tensors"] = [layout.names[row] for row in rows]
        about["groups"] = {group.name: n for group, n in counts.items() if group not in lost}
        about["lost_to"] = {group.name: n for group, n in lost.items()}
    return found


def tag_lines(layout: Layout) -> Iterator[str]:
    for name, about in tags_of(layout).items():
        text = f"{name}: {plural(len(about['tensors']), 'tensor')}, by {' and '.join(about['annotations'][:3])}"
        if about["names"] == "group":
            places = [f"{count:,} in {group}" for group, count in about["groups"].items()]
            places += [f"{count:,} lost to {group}" for group, count in about["lost_to"].items()]
            yield f"{text}: {', '.join(places)}"
        else:
            yield f"{text}: {'a rule' if about['names'] else 'passed over, as the config does not name it'}"


def tag_reasons(layout: Layout, row: int, group: Group) -> Iterator[str]:
    """Say what became of each tag over one tensor, unless it is simply the tensor's group."""
    annotations, settings = layout.annotations, layout.settings
    over = (tag for name in layout.ties.get(row, [row]) for tag in annotations.chain(annotations.nearest[name]))
    for tag in dict.fromkeys(over):
        for name in tag.names:
            if name in settings.groups and settings.groups[name] not in group.origins:
                yield f"tag: {name}, by {tag}, lost to {group.name}"
            elif tag.source and name not in settings.groups and name not in settings.rules:
                yield f"tag: {name}, by {tag}, passed over, as the config does not name it"
    if group.made_of and has_a_class_of_its_own(settings, group):
        for own in group.made_of[1:]:
            if sets(own, "lr"):
                yield f"{own.sources['lr']}: scales the lr of {group.made_of[0].path} by its ratio to the top-level lr"
            for key in sorted(own.written & {"optimizer", "group_options"}):
                yield f"{own.path}.{key}: is for {own.optimizer.title}, and does not pass to {group.optimizer.title}"

"""A plan as HTML: a table for notebooks, and a page that stands alone."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from importlib.resources import files

import numpy as np

from .._planning.data import PlanData, PlannedGroup
from .data import tag_lines, torch_groups, units
from .table import HEADER, headline, inferred, reasons, summary_rows
from .text import figure


def notebook_table(data: PlanData) -> str:
    def row(cells: Iterable[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    groups = torch_groups(data)
    body = "".join(row(cells, "td") for cells in summary_rows(data, groups))
    warnings = "".join(f'<p class="warning">Warning: {escape(text)}</p>' for text in data.warnings)
    kinds = {"Tag": tag_lines(data), "Inferred:": inferred(data), "Note:": data.notes}
    remarks = [f"{kind} {line}" for kind, lines in kinds.items() for line in lines]
    durations: dict[str, list[str]] = {}
    for name, lines in {group["group"]: group["durations"] for group in groups.values()}.items():
        durations.setdefault("; ".join(lines), []).append(name)
    remarks += [f"Durations of {', '.join(names)}: {text}" for text, names in durations.items() if text]
    warnings += "".join(f"<p>{escape(text)}</p>" for text in remarks)
    caption = f"<caption>{escape(headline(data))}</caption>"
    return f"<table>{caption}<thead>{row(HEADER, 'th')}</thead><tbody>{body}</tbody></table>{warnings}"


def page(data: PlanData) -> str:
    curves = sample(data)
    texts: dict[str, int] = {}  # repeated blocks share their reasons
    tensors = []
    for index in np.flatnonzero(data.is_first).tolist():
        planned_group = data.planned_group_of.get(index)
        values = (
            f"lr {figure(planned_group.base('lr'))}, weight decay {figure(planned_group.base('weight_decay'))}"
            if planned_group
            else ""
        )
        reason = texts.setdefault("\n".join(reasons(data, index)), len(texts))
        tensors.append(
            [
                data.names[index],
                list(data.shapes[index]),
                planned_group and planned_group.group.name,
                planned_group and planned_group.name,
                values,
                reason,
            ]
        )
    content = {
        "colours": [[name, colour] for name, colour in colours(data).items() if any(t[2] == name for t in tensors)],
        "tensors": tensors,
        "reasons": list(texts),
        "steps": curves.steps,
        "unit": next(iter(units(data)), None),
        "curves": {
            what: [
                [planned_group.name, planned_group.group.name, [float(f"{value:.5g}") for value in values]]
                for planned_group, values in lines.items()
            ]
            for what, lines in curves.values.items()
        },
    }
    filled = {
        "title": escape(data.model_name),
        "table": notebook_table(data),
        "data": json.dumps(content, separators=(",", ":")).replace("<", "\\u003c"),  # no name can close the script
    }
    pieces = files(__package__).joinpath("page.html").read_text(encoding="utf-8").split("@@")
    return "".join(filled[piece] if index % 2 else piece for index, piece in enumerate(pieces))


# The curves that the plot and the page draw.


_POINTS = 500
# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#8c6d31")


@dataclass(frozen=True)
class Curves:
    steps: list[int]
    values: dict[str, dict[PlannedGroup, list[float]]]  # by lr, weight_decay and each other option that has a schedule


def colours(data: PlanData) -> dict[str, str]:
    """Return a colour for each group."""
    return {name: _COLOURS[index % len(_COLOURS)] for index, name in enumerate(data.settings.groups)}


def sample(data: PlanData) -> Curves:
    corners, intervals = {0}, set()
    for timeline in data.timelines().values():
        corners.update(filter(None, timeline.freeze_steps))
        for source, _ in timeline.tracks.values():
            corners.update(source.corners())
            intervals.add(source.interval)
    end = data.sizes.total_steps or max(1000, round(1.25 * max(corners)), *(20 * size for size in intervals))
    corners.update(step for size in intervals if size * _POINTS > end for step in range(0, end, size))
    # With the step before each corner, so that a jump is drawn as one.
    steps = {end * point // _POINTS for point in range(_POINTS + 1)} | corners | {corner - 1 for corner in corners}
    ordered = sorted(step for step in steps if 0 <= step <= end)
    rows = list(data.values_over(ordered))
    scheduled = [what for group in data.groups for what in group.schedules if group.base(what)]
    values = {}
    for what in dict.fromkeys(["lr", "weight_decay", *scheduled]):
        having = [planned_group for planned_group in data.planned_groups if what in rows[0][planned_group.name]]
        values[what] = {planned_group: [row[planned_group.name][what] for row in rows] for planned_group in having}
    return Curves(ordered, values)

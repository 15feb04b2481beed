"""A plan as HTML: a table for notebooks, and a page that stands alone."""

from __future__ import annotations

import json
from html import escape
from importlib.resources import files
from typing import Any

import numpy as np

from .._planning.layout import Layout
from .curves import colours, sample
from .data import torch_groups
from .durations import units
from .table import HEADER, headline, inferred, summary_rows
from .tags import tag_lines
from .text import figure
from .why import reasons


def notebook_table(layout: Layout) -> str:
    def row(cells: Any, tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    groups = torch_groups(layout)
    body = "".join(row(cells, "td") for cells in summary_rows(layout, groups))
    warnings = "".join(f'<p class="warning">Warning: {escape(text)}</p>' for text in layout.warnings)
    kinds = {"Tag": tag_lines(layout), "Inferred:": inferred(layout), "Note:": layout.notes}
    remarks = [f"{kind} {line}" for kind, lines in kinds.items() for line in lines]
    durations: dict[str, list[str]] = {}
    for name, lines in {group["group"]: group["durations"] for group in groups.values()}.items():
        durations.setdefault("; ".join(lines), []).append(name)
    remarks += [f"Durations of {', '.join(names)}: {text}" for text, names in durations.items() if text]
    warnings += "".join(f"<p>{escape(text)}</p>" for text in remarks)
    caption = f"<caption>{escape(headline(layout))}</caption>"
    return f"<table>{caption}<thead>{row(HEADER, 'th')}</thead><tbody>{body}</tbody></table>{warnings}"


def page(layout: Layout) -> str:
    curves = sample(layout)
    texts: dict[str, int] = {}  # repeated blocks share their reasons
    tensors = []
    for row in np.flatnonzero(layout.is_first).tolist():
        subgroup = layout.subgroup_of.get(row)
        values = (
            f"lr {figure(subgroup.base('lr'))}, weight decay {figure(subgroup.base('weight_decay'))}"
            if subgroup
            else ""
        )
        reason = texts.setdefault("\n".join(reasons(layout, row)), len(texts))
        tensors.append(
            [
                layout.names[row],
                list(layout.shapes[row]),
                subgroup and subgroup.group.name,
                subgroup and subgroup.name,
                values,
                reason,
            ]
        )
    data = {
        "colours": [[name, colour] for name, colour in colours(layout).items() if any(t[2] == name for t in tensors)],
        "tensors": tensors,
        "reasons": list(texts),
        "steps": curves.steps,
        "unit": next(iter(units(layout)), None),
        "curves": {
            what: [
                [subgroup.name, subgroup.group.name, [float(f"{value:.5g}") for value in values]]
                for subgroup, values in lines.items()
            ]
            for what, lines in curves.values.items()
        },
    }
    filled = {
        "title": escape(layout.model_name),
        "table": notebook_table(layout),
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),  # no name can close the script
    }
    parts = files(__package__).joinpath("page.html").read_text(encoding="utf-8").split("@@")
    return "".join(filled[part] if index % 2 else part for index, part in enumerate(parts))

"""A plan as plain data."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._config.keys import CONTROLS, OPTIMIZER_KEYS
from .._config.schedules import SCHEDULE_KEYS
from .._config.settings import IMPLEMENTATION
from .._planning.layout import Layout, Subgroup
from .._runtime.values import plain
from .durations import group_durations
from .memory import Meter
from .tags import tags_of


def elements(layout: Layout, rows: Any) -> int:
    """Return the number of elements. Of a tensor with `rows`, only those count."""
    cuts = layout.cuts
    return sum(math.prod(cuts[row].chosen_shape if row in cuts else layout.shapes[row]) for row in rows)


def block_factors(layout: Layout, rule: str) -> dict[str, float]:
    blocks, rate = layout.blocks[rule], layout.settings.rules[rule].layer_decay or 1
    powers = layout.block_powers.get(rule) or range(len(blocks), 0, -1)  # a plan of release 0.2 has one chain
    return {block: rate**power for block, power in zip(blocks, powers)}


def _json(value: Any) -> Any:
    value = plain(value)
    if isinstance(value, tuple):
        return list(map(_json, value))
    return value if isinstance(value, (int, float, str, type(None))) else str(value)


def _dtype(layout: Layout, row: int) -> str:
    return str(layout.dtypes[row]).removeprefix("torch.") if layout.dtypes else ""


def torch_groups(layout: Layout) -> dict[str, dict[str, Any]]:
    timelines, meter = layout.timelines(), Meter(layout)
    durations = {group: group_durations(group, layout.sizes) for group in layout.groups}

    def describe(subgroup: Subgroup) -> dict[str, Any]:
        group = subgroup.group
        hidden = {"lr", "weight_decay", *IMPLEMENTATION} - group.optimizer.given.keys()
        wrapped = {link.inner_key: link.inner.cls.__name__ for link in group.optimizer.chain if link.inner}
        options = {**wrapped, **group.optimizer.values, **dict(group.group_options)}
        if "eps" in subgroup.multipliers:
            options["eps"] = float(f"{subgroup.base('eps'):.15g}")
        return {
            "group": group.name,
            "rules": list(subgroup.rules),
            "optimizer": group.optimizer.cls.__name__,
            "options": {key: _json(value) for key, value in options.items() if key not in hidden},
            "lr": subgroup.base("lr"),
            "weight_decay": subgroup.base("weight_decay") or 0.0,
            **{
                key: str(group.schedules[what]) if what in group.schedules else None
                for what, key in SCHEDULE_KEYS.items()
            },
            "durations": durations[group],
            **{name: getattr(group, name) for name in CONTROLS if hasattr(group, name)},
            "frozen_until": timelines[group.name].frozen_until,
            "frozen_after": timelines[group.name].frozen_after,
            "option_schedules": {
                what: str(own)
                for what, own in group.schedules.items()
                if what not in SCHEDULE_KEYS and group.base(what) is not None
            },
            "update_every": group.update_every or 1,
            "group_by": group.group_by,
            "dtypes": sorted({_dtype(layout, row) for row in subgroup.rows.tolist()} - {""}),
            "bytes": meter.bytes_of(subgroup),
            "tensors": len(subgroup.rows),
            "elements": elements(layout, subgroup.rows),
        }

    return {subgroup.name: describe(subgroup) for subgroup in layout.subgroups}


def to_dict(layout: Layout) -> dict[str, Any]:
    groups = torch_groups(layout)
    tensors = {}
    for row in np.flatnonzero(layout.is_first).tolist():
        subgroup = layout.subgroup_of.get(row)
        tensors[layout.names[row]] = {
            "shape": list(layout.shapes[row]),
            "group": layout.group_of(row).name,
            "rules": layout.rules_of(row),
            "torch_group": subgroup and subgroup.name,
            **{key: subgroup and groups[subgroup.name][key] for key in ("optimizer", "lr", "weight_decay")},
            "frozen": subgroup is None,
            "tied": layout.other_names(row),
            "cut": layout.cuts[row].text if row in layout.cuts else None,
            "parts": [name for name, rows in layout.parts.items() if rows[row]] if subgroup else [],
        }
    return {
        "model": layout.model_name,
        **layout.sizes.named,
        **{name: layout.settings.options.get(name, key.default) for name, key in OPTIMIZER_KEYS.items()},
        "torch_groups": groups,
        "tensors": tensors,
        "tags": tags_of(layout),
        "layer_decay": {rule: block_factors(layout, rule) for rule in layout.blocks},
        "inferred": [
            {"what": what, "tensors": [layout.names[row] for row in rows], "evidence": evidence, "override": override}
            for what, rows, evidence, override in layout.inferences
        ],
        "frozen_stats": [name for name, entry in layout.frozen_stats if entry.frozen_stats],
        "notes": list(layout.notes),
        "warnings": list(layout.warnings),
    }

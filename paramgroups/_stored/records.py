"""Turns our private objects into plain data for pickles, and back.

A pickle holds the names of the table below, and none from the code. So a class can be renamed or moved by editing its
path here, and a field by writing `stored_name=new_name`. A field that is added needs a default, and one that is gone is
passed over. Any other change needs a new `VERSION`, and a function in `old_pickles` that upgrades the old one's data.
"""

from __future__ import annotations

import dataclasses
import functools
import pkgutil
from collections.abc import Callable
from typing import Any

VERSION = 3
_PACKAGE = "paramgroups"
KIND = "paramgroups record"  # the key that tells one of our records from a dict of the user's

ALL = "all"  # the fields that take part in a comparison. Those of the settings are named after the keys, which stay.
# Each kind of record, with its class and the fields that are stored.
RECORDS = {
    "law": ("_config.laws:Law", "of base power"),
    "optimizer settings": ("_config.optimizers:OptimizerSettings", "cls options paths signature inner inner_key"),
    "schedule": ("_config.schedules:Schedule", "type options paths path beside for_lightning"),
    "test": ("_config.selectors:Test", "kind value path"),
    "group": ("_config.settings:Group", ALL),
    "rule": ("_config.settings:Rule", ALL),
    "settings": ("_config.settings:Settings", ALL),
    "signature": ("_config.typed:Signature", "first defaults whole open counts"),
    "amount": ("_config.values:Amount", "count unit"),
    "percent": ("_config.values:Percent", "share"),
    "annotations": ("_annotations:Annotations", "tags nearest"),
    "tag": ("_annotations:Tag", "farther=outer names source key"),
    "observation": ("_traverser:Observation", "names reached weights head attending upstream feeders"),
    "guess": ("_roles.depth:Inference", "subject rows=indices evidence override"),
    "curve": (
        "_schedules.curves:Curve",
        "type steps decay final_factor cycles power gamma every staircase timescale milestones",
    ),
    "phase": ("_schedules.curves:Phase", "type start end power"),
    "phases": ("_schedules.curves:Phases", "corners phases"),
    "envelope": (
        "_schedules.curves:TimedCurve",
        "curve offset interval end delay stride warmup warmup_offset warmup_curve is_smooth target start_factor start "
        "token_clock begin",
    ),
    "sizes": (
        "_schedules.sizes:Sizes",
        "total_steps steps_per_epoch tokens_per_step total_tokens counted ends_by_epochs made_up",
    ),
    "cycled momentum": ("_schedules.replay:WrittenOption", "replay what"),
    "function": ("_schedules.replay:Function", "schedule"),
    "replay": ("_schedules.replay:Replay", "schedule defaults filled deaf_until=ignores_until interval top_lr"),
    "timeline": ("_schedules.timeline:Timeline", "tracks frozen_until counts_epochs frozen_after freezes_by_tokens"),
    "token clock": ("_schedules.sizes:TokenClock", "ends_in_tokens handover"),
    "claim": ("_grouping:Claim", "group=group_number reason"),
    "cut": ("_planning.pieces:Pieces", "shape dim rows matrices sizes split_dim is_interleaved"),
    "fans": ("_roles.scaling:Fans", "shapes base_shapes transposed"),
    "factor": ("_planning.data:Factor", "what value source"),
    "subgroup": ("_planning.data:PlannedGroup", "name group rules depths factors rows=indices"),
    "layout": (
        "_planning.data:PlanData",
        "settings sizes model_name names shapes ties is_first arrived_trainable trainable sparse annotations claims "
        "winner=claim_of ruled excluded blocks subgroups=planned_groups "
        "warnings guesses=inferences frozen_stats notes fans cuts dtypes "
        "rows_in_columns parts block_powers observation cut_out frozen_by_config",
    ),
    "clock": (
        "_runtime.clock:Clock",
        "step placed=is_started pristine=is_fresh updates loaded_step idle=updates_since_move "
        "interval=updates_per_move tokens loaded_updates is_placed epochs_ahead",
    ),
    "schedules": ("_runtime.schedules:Schedules", "timelines defaults sizes only part"),
    "torch group": (
        "_runtime.groups:LiveGroup",
        "name owner optimizer names configured defaults added kernel split_from scaled_by shapes dtypes "
        "in_tokens is_held other_owners clipped_with takes_stored_lr rounds_by_default follows_metric",
    ),
}
_KIND_OF = {f"{_PACKAGE}.{path}": kind for kind, (path, _) in RECORDS.items()}


def record_class(kind: str) -> Any:
    return pkgutil.resolve_name(f"{_PACKAGE}.{RECORDS[kind][0]}")


@functools.cache
def attributes_of(kind: str) -> dict[str, str]:
    """Return the attribute for each stored field."""
    if RECORDS[kind][1] == ALL:
        return {field.name: field.name for field in dataclasses.fields(record_class(kind)) if field.compare}
    return {field.partition("=")[0]: field.rpartition("=")[2] for field in RECORDS[kind][1].split()}


def versioned(**data: object) -> dict[str, Any]:
    return {"version": VERSION, **data}


def check_version(data: dict[str, Any]) -> None:
    if data["version"] != VERSION:
        raise ValueError(
            f"This pickle is of paramgroups' format {data['version']}, and this release reads formats up to {VERSION}. "
            "Upgrade paramgroups."
        )


def pack(value: Any, done: dict[int, Any] | None = None) -> Any:
    """Return `value` with a dict in place of each of our private objects. What was one object stays one."""
    done = {} if done is None else done
    cls = type(value)
    if cls is dict:
        return {key: pack(item, done) for key, item in value.items()}
    if cls in (list, tuple):
        return cls([pack(item, done) for item in value])
    if not cls.__module__.startswith(f"{_PACKAGE}._"):
        return value
    if id(value) not in done:
        kind = _KIND_OF[f"{cls.__module__}:{cls.__name__}"]
        fields = {stored: pack(getattr(value, name), done) for stored, name in attributes_of(kind).items()}
        done[id(value)] = {KIND: kind, **fields}
    return done[id(value)]


def unpack(value: Any) -> Any:
    """Return the objects that `pack` was given."""

    def as_object(items: dict[str, Any]) -> object:
        if not (kind := items.pop(KIND, None)):
            return items
        attributes = attributes_of(kind)
        return record_class(kind)(**{attributes[key]: items[key] for key in items.keys() & attributes})

    return map_dicts(value, as_object, {})


def map_dicts(value: Any, change: Callable[[dict[str, Any]], Any], done: dict[int, Any]) -> Any:
    """Return `value` with what `change` makes of a copy of each dict, inner ones first. One object stays one."""
    if type(value) in (list, tuple):
        return type(value)([map_dicts(item, change, done) for item in value])
    if type(value) is not dict:
        return value
    if id(value) not in done:
        done[id(value)] = change({key: map_dicts(item, change, done) for key, item in value.items()})
    return done[id(value)]

"""Upgrades the pickles of release 0.1, which held its private objects as they were."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch import Tensor

from .._errors import Problems
from .._pickles import KIND, versioned
from .._schedules.curves import Curve
from .._schedules.replay import Function, Replay, WrittenOption
from .._schedules.sizes import Sizes
from .._schedules.sources import make_tracks
from .._schedules.timed_curve import TimedCurve
from .._schedules.timeline import Timeline
from . import version_2
from .old_state import without_mark


def plan_of_version_1(state: tuple[None, dict[str, Any]]) -> dict[str, Any]:
    fields = dict(vars(state[1]["_layout"]))
    for cached in ("unit_of", "frozen_rows"):
        fields.pop(cached, None)
    fields["subgroups"], fields["sizes"] = fields.pop("units"), Sizes(fields.pop("total_steps"))
    return versioned(layout={KIND: "layout", **fields})


def optimizer_of_version_1(attributes: dict[str, Any]) -> dict[str, Any]:
    """Take what was ours out of an optimizer's attributes, and return it in today's format."""
    book, instances, state = attributes.pop("_book"), attributes.pop("_optimizers", {}), attributes["state"]
    for param in [key for key in state if isinstance(key, Tensor)]:
        if (entry := without_mark(state.pop(param))) is not None:
            state[param] = entry
    if instances:  # state that belongs to no tensor now stays with its class
        shared = {key: state.pop(key) for key in list(state) if not isinstance(key, Tensor)}
        for instance in instances.values():
            instance.state = defaultdict(dict, shared)
    clock = {"step": book.scheduler_step, "updates": book.updates, "loaded_step": book.loaded_step}
    return versioned(
        groups=[_group_info(group, index, book) for index, group in enumerate(attributes["param_groups"])],
        classes={label: (cls, instances.get(label), None) for label, cls in book.classes.items()},
        order=book.order,
        other_names=book.other_names,
        defaults=book.home,
        options={},
        clock={KIND: "clock", "pristine": book.pristine, "placed": book.scheduler_step > 0, **clock},
    )


def _group_info(group: dict[str, Any], index: int, book: Any) -> dict[str, Any]:
    name, names = group.get("name", f"group{index}"), list(group.get("param_names", ()))
    names += [f"{name}.{place}" for place in range(len(names), len(group["params"]))]
    kernel_is_ours = name in book.compiling.fused_by_us or group.get("foreach")
    return {
        KIND: "torch group",
        "name": name,
        "owner": group.get("group", name),
        "optimizer": group.get("optimizer", next(iter(book.classes))),
        "names": names[: len(group["params"])],
        "configured": group.get("configured", {}),
        "added": name in book.added or "configured" not in group,
        "kernel": version_2.take_kernel(group) if kernel_is_ours else None,
    }


def scheduler_of_version_1(state: dict[str, Any]) -> dict[str, Any]:
    state = dict(state)
    groups = [group for group in state["optimizer"].param_groups if "configured" in group]
    thaws = {group.get("name"): group["configured"]["frozen_until"] for group in groups}
    timelines = {
        name: Timeline({what: (_source(source), scale) for what, source, scale in tracks}, thaws.get(name, 0))
        for name, tracks in state.pop("_tracks").items()
    }
    schedules = {
        KIND: "schedules",
        "timelines": timelines,
        "defaults": state.pop("_home"),
        "sizes": Sizes(state.pop("_run_length")),
        "only": state.pop("_only"),
    }
    del state["_sources"], state["last_epoch"], state["_placed"]  # the optimizer has the step too
    return version_2.scheduler_of_version_2({**state, "_schedules": schedules, "_scales": {}, "_has_warned": False})


def _source(old: Any) -> TimedCurve:
    if isinstance(old, Function):
        return TimedCurve(curve=old)
    if isinstance(old, WrittenOption):
        replay = _source(old.replay).curve
        assert isinstance(replay, Replay)
        return TimedCurve(curve=WrittenOption(replay))
    if hasattr(old, "arguments"):  # a Replay
        schedule, defaults, total_steps = old.arguments
        return make_tracks(schedule, "lr", defaults["lr"], defaults, Sizes(total_steps), Problems())["lr"][0]
    fields = dict(vars(old))  # a Curve, which held its own warm-up
    warmup, end, is_multistep = fields.pop("warmup"), fields.pop("steps"), old.type == "multistep"
    return TimedCurve(
        end=end,
        delay=0 if is_multistep else warmup,
        warmup=warmup,
        warmup_curve=fields.pop("warmup_curve"),
        target=None if is_multistep else 1.0,
        start_factor=fields.pop("warmup_from"),
        curve=Curve(steps=max((end or 0) - warmup, 0), **fields),
    )

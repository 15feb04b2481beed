"""Brings the state that any release pickled into today's format. Each function passes today's through."""

from __future__ import annotations

import dataclasses
import pkgutil
import re
import sys
from collections import defaultdict
from types import ModuleType
from typing import Any

from torch import Tensor

from .._config.optimizers import read_optimizer
from .._config.settings import Group
from .._config.values import Block
from .._errors import Problems
from .._schedules.curves import Curve, TimedCurve
from .._schedules.replay import Function, Replay, WrittenOption
from .._schedules.sizes import Sizes
from .._schedules.timeline import Timeline, make_tracks
from .old_state import without_mark
from .records import KIND, check_version, map_dicts, record_class, unpack, versioned

Pickled = dict[str, Any]


def factory_state(state: Pickled) -> Pickled:
    if "_config" in state or "_settings" in state:
        state = factory_of_version_2(state)
    check_version(state)
    return state


def plan_state(state: Pickled | tuple[None, Pickled]) -> Pickled:
    if not isinstance(state, dict):
        state = plan_of_version_1(state)
    elif "version" not in state:
        state = plan_of_version_2(state)
    check_version(state)
    one_chain = {rule: list(range(len(blocks), 0, -1)) for rule, blocks in state["layout"]["blocks"].items()}
    return {**state, "layout": {"block_powers": one_chain, **state["layout"]}}


def optimizer_state(state: Pickled, key: str) -> Pickled:
    """Return an optimizer's attributes, with today's data under `key` if the factory built the optimizer."""
    state = dict(state)
    if "_book" in state:
        state[key] = optimizer_of_version_1(state)
    elif state.get(key) and "version" not in state[key]:
        state[key] = optimizer_of_version_2(state[key], state.get("param_groups", []))
    if state.get(key):
        check_version(state[key])
        state[key] = _with_later_entries(state[key])
    return state


def _with_later_entries(runtime: Pickled) -> Pickled:
    """Add what an optimizer's pickle lacks if it is older than that entry."""
    of_names = dict.fromkeys(
        ("rows_in_columns", "frozen_at_times", "frozen_stats", "in_several_parts"), frozenset[str]()
    )
    later: Pickled = {"cuts": {}, "stepping": {}, "resident": {}, "observation": None, "keys_of_peers": (), **of_names}
    classes = {
        label: (cls, instance, settings or _settings_of(cls, unpack(runtime["defaults"])))
        for label, (cls, instance, settings) in runtime["classes"].items()
    }
    return {**later, **runtime, "classes": classes}


def _settings_of(cls: type, defaults: Group) -> Group:
    """Return settings that construct the class. Before release 0.3 a pickle had only those of the top level."""
    if defaults.optimizer.cls is cls:
        return defaults
    plain = read_optimizer(Block({"type": cls}, "optimizer", Problems()))
    return dataclasses.replace(defaults, optimizer=plain or defaults.optimizer, group_options=())


def scheduler_state(state: Pickled) -> Pickled:
    if "_tracks" in state:
        state = scheduler_of_version_1(state)
    elif "_schedules" in state:
        state = scheduler_of_version_2(state)
    check_version(state)
    return state


# Upgrades the pickles of release 0.1, which held its private objects as they were.


def plan_of_version_1(state: tuple[None, dict[str, Any]]) -> dict[str, Any]:
    fields = dict(vars(state[1]["_layout"]))
    for cached in ("unit_of", "frozen_rows"):
        fields.pop(cached, None)
    fields["subgroups"] = tuple({KIND: "subgroup", **vars(unit)} for unit in fields.pop("units"))
    fields["sizes"] = Sizes(fields.pop("total_steps"))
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
        groups=[_group_record(group, index, book) for index, group in enumerate(attributes["param_groups"])],
        classes={label: (cls, instances.get(label), None) for label, cls in book.classes.items()},
        order=book.order,
        other_names=book.other_names,
        defaults=book.home,
        options={},
        clock={KIND: "clock", "pristine": book.pristine, "placed": book.scheduler_step > 0, **clock},
    )


def _group_record(group: dict[str, Any], index: int, book: Any) -> dict[str, Any]:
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
        "kernel": take_kernel(group) if kernel_is_ours else None,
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
    return scheduler_of_version_2({**state, "_schedules": schedules, "_scales": {}, "_has_warned": False})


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


# Upgrades the pickles of release 0.2, whose plain data held the names of its private classes and fields.


_OLD_KIND = "paramgroups kind"
# The other kinds are the class's name in lower-case words.
_RENAMED = {"Progress": "clock", "Record": "torch group"}


def factory_of_version_2(state: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a factory. That of release 0.1 has the same keys, with its settings as objects."""
    attributes = dict(state)
    if "_config" in attributes:
        return versioned(config=attributes.pop("_config"), attributes=attributes)
    return versioned(settings=_records(attributes.pop("_settings")), attributes=attributes)


def plan_of_version_2(state: dict[str, Any]) -> dict[str, Any]:
    return versioned(layout=_records(state["layout"]))


def optimizer_of_version_2(old: dict[str, Any], groups: list[dict[str, Any]]) -> dict[str, Any]:
    """Upgrade the runtime. `groups` is empty for a wrapper such as Lookahead, which has no kernel of our choice."""
    facts, live_groups = _records(old["facts"]), _records(old["records"])
    del facts["progress"]["is_distributed_load"]
    for index, live in enumerate(live_groups):
        live["kernel"] = take_kernel(groups[index]) if live.pop("kernel_is_ours") else None
        del live["group"], live["ids"], live["seen"]
    return versioned(
        groups=live_groups,
        classes={label: (cls, instance, None) for label, (cls, instance) in old["members"].items()},
        order=facts["model"]["order"],
        other_names=facts["model"]["other_names"],
        defaults=facts["defaults"],
        options={"on_nonfinite": facts["on_nonfinite"]},
        clock=facts["progress"],
    )


def take_kernel(group: dict[str, Any]) -> str | None:
    """Take our choice of a kernel out of the group, where releases up to 0.2 kept it, and return it."""
    for kernel in ("fused", "foreach"):
        if group.get(kernel):
            group[kernel] = None
            return kernel
    return None


def scheduler_of_version_2(state: dict[str, Any]) -> dict[str, Any]:
    attributes = dict(state)
    attributes.pop("_takes_metric", None)
    return versioned(
        schedules=_records(attributes.pop("_schedules")),
        metrics=attributes.pop("_metrics"),
        scales=attributes.pop("_scales"),
        metric_comes_apart=attributes.pop("_metric_comes_apart", False),
        has_warned=attributes.pop("_has_warned"),
        is_in_sequence=attributes.pop("_is_member", False),
        awaits_turn=attributes.pop("_awaits_turn", False),
        started_at=attributes.pop("_started_at", 0),
        attributes=attributes,
    )


def _records(value: Any) -> Any:
    """Return `value` with today's name on each record."""

    def renamed(items: dict[str, Any]) -> dict[str, Any]:
        if name := items.pop(_OLD_KIND, None):
            items[KIND] = _RENAMED.get(name, re.sub(r"\B(?=[A-Z])", " ", name).lower())
        return items

    return map_dicts(value, renamed, {})


# Stands in for the private modules that the pickles of version 1 name, and that are gone.


class Attributes:
    """Stands for a class that is gone, and takes the attributes of its instance."""

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments  # where it was pickled as a call of its constructor


_GONE = f"{__name__}:Attributes"
# For each name in each module: a kind of record of `records`, or the path of what takes its place.
_MODULES = {
    "_layout.claims": {"Claim": "claim"},
    "_layout.curves": {"Curve": _GONE},
    "_layout.layout": {"Factor": "factor", "Layout": _GONE, "Unit": _GONE},
    "_layout.replay": {"CycledMomentum": "cycled momentum", "Function": "function", "Replay": _GONE},
    "_model.annotations": {"Annotations": "annotations", "Tag": "tag"},
    "_optim.book": {"Book": _GONE},
    "_optim.combined": {"CombinedOptimizer": "paramgroups:CombinedOptimizer"},
    "_optim.compiling": {"CompileGuard": _GONE},
    "_optim.kernels": {"FusionGuard": _GONE},
    "_optim.managed": {"_blank": "paramgroups:CombinedOptimizer.unpickle"},
    "_optim.parts": {"GroupOptimizers": "paramgroups:GroupOptimizers"},
    "_optim.resume": {"LoadReport": "paramgroups:LoadReport"},
    "_optim.scheduler": {"GroupScheduler": "paramgroups:GroupScheduler"},
}


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        target = _MODULES[self.__name__.partition(".")[2]].get(name)
        if target is None:
            raise AttributeError(name)
        return pkgutil.resolve_name(target) if ":" in target else record_class(target)


def stand_in_for(package: str) -> None:
    """Make the modules of a package importable. Its file in `modules` calls this when pickle imports it."""
    for name in [f"paramgroups.{module}" for module in _MODULES]:
        if name.startswith(f"{package}."):
            sys.modules[name] = _OldModule(name)

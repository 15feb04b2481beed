"""Upgrades the pickles of release 0.2, whose plain data held the names of its private classes and fields."""

from __future__ import annotations

import re
from typing import Any

from .._pickles import KIND, versioned

_OLD_KIND = "paramgroups kind"
# The other kinds are the class's name in lower-case words.
_RENAMED = {"Progress": "clock", "Record": "torch group"}


def factory_of_version_2(state: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a factory. That of release 0.1 has the same keys, with its settings as objects."""
    attributes = dict(state)
    if "_config" in attributes:
        return versioned(config=attributes.pop("_config"), attributes=attributes)
    return versioned(settings=_records(attributes.pop("_settings"), {}), attributes=attributes)


def plan_of_version_2(state: dict[str, Any]) -> dict[str, Any]:
    return versioned(layout=_records(state["layout"], {}))


def optimizer_of_version_2(old: dict[str, Any], groups: list[dict[str, Any]]) -> dict[str, Any]:
    """Upgrade the runtime. `groups` is empty for a wrapper such as Lookahead, which has no kernel of our choice."""
    facts, infos = _records(old["facts"], {}), _records(old["records"], {})
    del facts["progress"]["is_distributed_load"]
    for index, info in enumerate(infos):
        info["kernel"] = take_kernel(groups[index]) if info.pop("kernel_is_ours") else None
        del info["group"], info["ids"], info["seen"]
    return versioned(
        groups=infos,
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
        schedules=_records(attributes.pop("_schedules"), {}),
        metrics=attributes.pop("_metrics"),
        scales=attributes.pop("_scales"),
        metric_comes_apart=attributes.pop("_metric_comes_apart", False),
        has_warned=attributes.pop("_has_warned"),
        is_in_sequence=attributes.pop("_is_member", False),
        awaits_turn=attributes.pop("_awaits_turn", False),
        started_at=attributes.pop("_started_at", 0),
        attributes=attributes,
    )


def _records(value: Any, done: dict[int, Any]) -> Any:
    """Return `value` with today's name on each record. What was one object stays one."""
    if type(value) in (list, tuple):
        return type(value)([_records(item, done) for item in value])
    if type(value) is not dict:
        return value
    if id(value) not in done:
        items = {key: _records(item, done) for key, item in value.items()}
        if name := items.pop(_OLD_KIND, None):
            items[KIND] = _RENAMED.get(name, re.sub(r"\B(?=[A-Z])", " ", name).lower())
        done[id(value)] = items
    return done[id(value)]

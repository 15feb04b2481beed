"""The stages' own state.

It stands in `optimizer.state[param]` beside the class's, under keys of its own. So it goes by name through every kind
of checkpoint, copy and `refresh`, and trainers move it between devices. The class never sees it in a step.
"""

from __future__ import annotations

from typing import Any

_PREFIX = "paramgroups:"


def entry_key(stage_key: str, name: str) -> str:
    return f"{_PREFIX}{stage_key}:{name}"


def is_stage_key(key: Any) -> bool:
    return isinstance(key, str) and key.startswith(_PREFIX)


def take_stage_state(entry: dict[Any, Any]) -> dict[str, Any]:
    """Remove the stages' part from one tensor's state, and return it."""
    return {key: entry.pop(key) for key in list(filter(is_stage_key, entry))}


def is_only_of_stages(entry: Any) -> bool:
    """Return whether a tensor has state, but none of its class's."""
    return isinstance(entry, dict) and bool(entry) and all(map(is_stage_key, entry))

"""Brings the state that any release pickled into today's format. Each function passes today's through."""

from __future__ import annotations

from typing import Any

from .._pickles import check_version
from . import version_1, version_2

State = dict[str, Any]


def factory_state(state: State) -> State:
    if "_config" in state or "_settings" in state:
        state = version_2.factory_of_version_2(state)
    check_version(state)
    return state


def plan_state(state: Any) -> State:
    if not isinstance(state, dict):
        state = version_1.plan_of_version_1(state)
    elif "version" not in state:
        state = version_2.plan_of_version_2(state)
    check_version(state)
    return dict(state)


def optimizer_state(state: State, key: str) -> State:
    """Return an optimizer's attributes, with today's data under `key` if the factory built the optimizer."""
    state = dict(state)
    if "_book" in state:
        state[key] = version_1.optimizer_of_version_1(state)
    elif state.get(key) and "version" not in state[key]:
        state[key] = version_2.optimizer_of_version_2(state[key], state.get("param_groups", []))
    if state.get(key):
        check_version(state[key])
    return state


def scheduler_state(state: State) -> State:
    if "_tracks" in state:
        state = version_1.scheduler_of_version_1(state)
    elif "_schedules" in state:
        state = version_2.scheduler_of_version_2(state)
    check_version(state)
    return state

"""Which groups have a rate to search, and how other rates are written into a config."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from .._config.schedules import PEAKS
from .._config.settings import Group
from .._errors import ConfigError, Problems, suggest
from .._planning.layout import Layout


def keys_of_rate(group: Group) -> tuple[str, ...]:
    """Return where a group's rate is written. One in an optimizer's or a scheduler's block must be replaced there."""
    source = group.sources.get("lr", "")
    if source.startswith(f"{group.path}."):
        return "groups", group.name, *source.removeprefix(f"{group.path}.").split(".")
    if source.endswith(PEAKS):
        return "groups", group.name, "schedule", source.rpartition(".")[2]
    return "groups", group.name, "lr"


def override_for(prefix: str, group: Group, name: Any, rate: float) -> str:
    """Return the override that gives a group this rate. `name` is its key in the config, which may be a number."""
    _, _, *inside = keys_of_rate(group)
    if isinstance(name, str) and re.fullmatch(r"[A-Za-z_][\w-]*", name, re.ASCII):
        return f"++{prefix}groups.{name}.{'.'.join(inside)}={rate!r}"
    # Hydra's paths take few characters, and the keys of its mappings some more.
    value: Any = rate
    text = repr(rate)
    for key in reversed(inside):
        value, text = {key: value}, f"{{{key}:{text}}}"
    escaped = "".join(f"\\{char}" if char in "\\()[]{}:=, \t" else char for char in str(name))
    override = f"++{prefix}groups={{{escaped}:{text}}}"
    with contextlib.suppress(HydraException):
        if OverridesParser.create().parse_override(override).value() == {name: value}:
            return override
    raise ValueError(f"Hydra's overrides cannot name the group {name!r}. Rename it, or use this result's factory.")


def with_rates(config: Mapping[str, Any], groups: Mapping[str, Group], rates: Mapping[str, float]) -> dict[str, Any]:
    """Return a copy of the config in which these groups have these rates."""
    changed = dict(config)
    for name, rate in rates.items():
        *path, last = keys_of_rate(groups[name])
        block = changed
        for part in path:
            key = next((key for key in block if str(key) == part), part)  # YAML reads a name such as 0 as a number
            block[key] = copy.copy(block.get(key) or {})
            block = block[key]
        like = groups[name].lr_like
        block[last] = torch.tensor(rate, dtype=like[0], device=like[1]) if like else rate
    return changed


def choose_groups(
    layout: Layout, asked: str | Sequence[str] | None, steps: list[int], plan: Callable[[dict[str, float]], Layout]
) -> tuple[dict[str, float], dict[str, str]]:
    """Return the configured rate of each group to search, and for the groups that cannot be searched, why not.

    `plan` gives the layout under other rates, and `steps` are some at which to compare the two.
    """
    known, problems = layout.settings.written_groups, Problems()
    origins = {origin.name for group in layout.groups for origin in group.origins}
    trained = [name for name in known if name in origins]
    names = trained if asked is None else [asked] if isinstance(asked, str) else list(asked)
    rates, left_out = {}, {}
    for name in names:
        if name not in known:
            problems.add("groups", f'there is no group "{name}". {suggest(name, known)}')
        elif name not in trained:
            left_out[name] = "it has nothing to train"
        elif not (rate := known[name].lr):
            left_out[name] = "it has no rate above 0 to start from"
        elif _has_effect(layout, plan, {name: rate}, steps):
            left_out[name] = "it has no lr of its own, and its tensors take theirs from other groups"
        else:
            rates[name] = rate
    for name, rate in list(rates.items()):  # together, since a tag's lr replaces that of the group which it amends
        if not _has_effect(layout, plan, {**rates, name: rate / 2}, steps):
            left_out[name] = "its schedule or a tag, and not its lr, decides its rate"
            del rates[name]
    if asked is not None or not rates:
        for name, reason in left_out.items():
            problems.add("groups", f'"{name}" cannot be searched: {reason}. Change its settings, or name other groups.')
    if not names:
        problems.add("groups", "is empty. Name the groups to search, or leave it out.")
    problems.raise_any()
    return rates, left_out


def _has_effect(
    layout: Layout, plan: Callable[[dict[str, float]], Layout], rates: dict[str, float], steps: list[int]
) -> bool:
    try:
        return list(plan(rates).values_over(steps)) != list(layout.values_over(steps))
    except ConfigError:  # the schedule names a rate of its own, which the new one contradicts
        return False

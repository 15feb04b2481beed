"""Reads a whole config into `Settings`."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from .._errors import Problems, config_error
from . import values as parse
from .consistency import check_groups
from .dotted import with_objects
from .keys import ENTRY_KEYS, GROUP_KEYS, INHERITED_KEYS, LAYERS_KEYS, OPTIMIZER_KEYS, RULE_KEYS, TOP_KEYS
from .laws import BASE_SHAPES, Law, read_base_shapes, terms
from .plain import to_plain
from .read_group import GroupReader, read_entry
from .selectors import BLOCK_COUNTS, ROLES, read_selector, tests_of
from .settings import DEFAULT, Entry, Rule, Settings
from .typed import HYDRA_KEYS
from .usual_names import IN_GROUPS
from .values import Block

# Remedies for a real key that stands in the wrong place.
_MISPLACED = {
    **IN_GROUPS,
    **dict.fromkeys(TOP_KEYS, "It belongs at the top level."),
    **dict.fromkeys(RULE_KEYS, "It belongs in a rule."),
    **dict.fromkeys(GROUP_KEYS, "It belongs in a group."),
    **dict.fromkeys(ENTRY_KEYS, "It belongs in a group or a rule."),
    **dict.fromkeys((*BLOCK_COUNTS, "grows"), "It belongs in a match."),
    **dict.fromkeys(("betas", "eps", "momentum", "nesterov", "fused", "type"), "It belongs in the optimizer block."),
    **dict.fromkeys(("warmup", "warmup_steps"), "Write schedule: {type: ..., warmup: ...}."),
    "interval": "It belongs in the schedule block.",
    **dict.fromkeys(("scheduler", "lr_scheduler"), "Call it schedule."),
    **dict.fromkeys(("lr", "learning_rate"), "Set lr in a group or at the top. A rule has lr_mult."),
    **dict.fromkeys(("weight_decay", "wd"), "Set weight_decay in a group or at the top. A rule has weight_decay_mult."),
}


def read_settings(config: Mapping[str, Any], problems: Problems | None = None) -> Settings:
    """Check a config and return its settings. `problems` found earlier are raised together with the rest."""
    if not isinstance(config, Mapping):
        raise config_error([("config", f"found {parse.show(config)}. Pass a mapping, such as cfg.optim.")])
    problems = problems or Problems()
    root = Block(with_objects(to_plain(config, problems), "", problems), "", problems)
    root.entries = {key: value for key, value in root.entries.items() if key not in HYDRA_KEYS}
    root.allow(TOP_KEYS, "key", _MISPLACED)
    own = root.read({name: key for name, key in TOP_KEYS.items() if name not in INHERITED_KEYS})

    group_configs, rule_configs = _named(root, "groups"), _named(root, "rules")
    for name in rule_configs.keys() & {DEFAULT, *group_configs}:
        problems.add(f"rules.{name}", "a group has this name, and groups and rules share their names. Rename one.")
    top = GroupReader(root, None)
    groups, readers = {}, {}
    for name, entries in {DEFAULT: None, **group_configs}.items():
        block = Block(entries, f"groups.{name}", problems)
        block.allow(GROUP_KEYS, "key of a group", _MISPLACED)
        values = readers[name] = GroupReader(block, top)
        needs_lr = values.parsed["optimizer"] is None or values.parsed["optimizer"].needs_lr
        if needs_lr and "lr" not in values.sources and (name != DEFAULT or not group_configs.keys() - {DEFAULT}):
            problems.add("lr", "is missing. Set it at the top level, or in every group.")
        groups[name] = values.group(name)
    rules = {
        name: _rule(name, Block(entries, f"rules.{name}", problems), groups)
        for name, entries in rule_configs.items()
        if entries is not None
    }
    role_block = Block(root.entries.get("roles"), "roles", problems)
    role_block.allow(ROLES, "role")
    roles = tuple((role, read_selector(role_block, role, None) or ()) for role in ROLES if role_block.has(role))
    part_block = Block(_named(root, "parts"), "parts", problems)
    part_names = filter(part_block.has, part_block.entries)
    parts = tuple((name, read_selector(part_block, name, groups) or ()) for name in part_names)
    top_group = top.group(DEFAULT)
    valid = {name: group for name, group in groups.items() if group}
    check_groups(list(valid.values()), problems)
    base_shapes = read_base_shapes(root)
    _check_base_shapes(base_shapes is not None, [*valid.values(), *rules.values()], roles, problems)
    problems.raise_any()
    assert top_group
    return Settings(
        top=top_group,
        groups=valid,
        rules=rules,
        rules_off=frozenset(rule_configs.keys() - rules.keys()),
        **{key: own[key] for key in (*parse.SIZES, *OPTIMIZER_KEYS)},
        strict=own["strict"] is not False,
        warnings=tuple(problems.warnings),
        parts=parts,
        roles=roles,
        base_shapes=base_shapes or (),
        optional_tags=bool(own["optional_tags"]),
        readers=readers,
    )


def _check_base_shapes(given: bool, entries: list[Entry], roles: tuple[Any, ...], problems: Problems) -> None:
    selectors = [*(selector for _, selector in roles), *(s for entry in entries for s in (entry.match, entry.exclude))]
    users = [test.path for selector in selectors for test in tests_of(selector) if test.kind == "grows"]
    for entry in entries:
        for what, multiplier in entry.multipliers.items():
            if any(isinstance(term, Law) and term.base == BASE_SHAPES for term in terms(multiplier)):
                users.append(f"{entry.path}.{what}_mult")
    if users and not given:
        problems.add(BASE_SHAPES, f"is missing, and {users[0]} needs it. Give a narrower model, or its shapes by name.")
    elif given and not users:
        problems.warn(BASE_SHAPES, "does nothing by itself. Add a multiplier with base: base_shapes, or remove it.")


def _named(root: Block, key: str) -> dict[str, Any]:
    named = {}
    for name, entries in Block(root.entries.get(key), key, root.problems).entries.items():
        if isinstance(name, bool) or not isinstance(name, (str, int)):
            root.problems.add(f"{key}.{name}", "YAML did not read this name as text. Put it in quotes.")
        elif not str(name) or re.search(r"[./:@]", str(name)):
            root.problems.add(f"{key}.{name}", "a name cannot be empty or hold . / : @. Rename it; paths go in match.")
        else:
            named[str(name)] = entries
    return named


def _rule(name: str, block: Block, groups: Collection[str]) -> Rule:
    block.allow(RULE_KEYS, "key of a rule", _MISPLACED)
    if block.has("layers") and not block.has("layer_decay"):
        block.problems.add(block.path_of("layers"), "does nothing without layer_decay. Add the rate.")
    if not any(map(block.has, RULE_KEYS.keys() - {"match", "exclude", "optional", "layers"})):
        block.problems.warn(block.path, "does nothing. Add lr_mult, weight_decay_mult, frozen or layer_decay.")
    values = block.read(RULE_KEYS)
    return Rule(**read_entry(name, block, values, groups), layer_decay=values["layer_decay"], **_layers(block))


def _layers(rule: Block) -> dict[str, Any]:
    if not isinstance(rule.entries.get("layers"), dict):
        return {"layers": rule.get("layers", LAYERS_KEYS["blocks"])}
    block = Block(rule.entries["layers"], rule.path_of("layers"), rule.problems)
    block.allow(LAYERS_KEYS, "key of layers")
    values = block.read(LAYERS_KEYS)
    return {"layers": values["blocks"], "before": values["before"] or (), "after": values["after"] or ()}

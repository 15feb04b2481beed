"""Reads a whole config into `Settings`."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from .._errors import Problems, config_error
from . import values as parse
from .consistency import check_groups
from .cuts import CUT_KEYS
from .keys import ENTRY_KEYS, GROUP_KEYS, INHERITED_KEYS, RULE_KEYS, TOP_KEYS
from .laws import BASE_SHAPES, MULTIPLIED, Law, read_base_shapes, read_multiplier, terms
from .optimizers import read_optimizer
from .option_schedules import check_option_schedules
from .plain import to_plain
from .read_schedule import read_schedule, schedule_block
from .schedules import PEAKS, SCHEDULE_KEYS, schedule_key
from .selectors import BLOCK_COUNTS, ROLES, read_selector, tests_of
from .settings import DEFAULT, LABELS, Entry, Group, Rule, Settings
from .typed import HYDRA_KEYS, as_option, typed_block
from .usual_names import IN_GROUPS
from .values import Block

_BLOCKS = ("optimizer", *SCHEDULE_KEYS.values())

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
    root = Block(to_plain(config, problems), "", problems)
    root.entries = {key: value for key, value in root.entries.items() if key not in HYDRA_KEYS}
    root.allow(TOP_KEYS, "key", _MISPLACED)
    own = root.read({name: key for name, key in TOP_KEYS.items() if name not in INHERITED_KEYS})

    group_configs, rule_configs = _named(root, "groups"), _named(root, "rules")
    for name in rule_configs.keys() & {DEFAULT, *group_configs}:
        problems.add(f"rules.{name}", "a group has this name, and groups and rules share their names. Rename one.")
    top = _Values(root, None)
    groups = {}
    for name, entries in {DEFAULT: None, **group_configs}.items():
        block = Block(entries, f"groups.{name}", problems)
        block.allow(GROUP_KEYS, "key of a group", _MISPLACED)
        values = _Values(block, top)
        needs_lr = values.parsed["optimizer"] is None or values.parsed["optimizer"].needs_lr
        if needs_lr and "lr" not in values.sources and (name != DEFAULT or not group_configs.keys() - {DEFAULT}):
            problems.add("lr", "is missing. Set it at the top level, or in every group.")
        groups[name] = values.group(name, block)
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
    top_group = top.group(DEFAULT, Block(None, "", problems))
    valid = {name: group for name, group in groups.items() if group}
    check_groups(list(valid.values()), problems)
    check_option_schedules(list(valid.values()), problems)
    base_shapes = read_base_shapes(root)
    _check_base_shapes(base_shapes is not None, [*valid.values(), *rules.values()], roles, problems)
    problems.raise_any()
    assert top_group
    return Settings(
        top=top_group,
        groups=valid,
        rules=rules,
        rules_off=frozenset(rule_configs.keys() - rules.keys()),
        **{key: own[key] for key in parse.SIZES},
        strict=own["strict"] is not False,
        warnings=tuple(problems.warnings),
        on_nonfinite=own["on_nonfinite"],
        in_backward=own["in_backward"] or None,
        parts=parts,
        roles=roles,
        base_shapes=base_shapes or (),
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


def _group_options(owner: Block) -> dict[str, Any]:
    block = Block(owner.entries.get("group_options"), owner.path_of("group_options"), owner.problems)
    for key in block.entries:
        if key in ("lr", "weight_decay"):
            block.problems.add(block.path_of(key), f"has a key of its own. Write {owner.path_of(key)}.")
        elif key in ("params", *LABELS):
            block.problems.add(block.path_of(key), "the factory sets this key. Remove it.")
    options = {key: block.get(key, _group_option) for key in block.entries}
    return {key: value for key, value in options.items() if value is not None}


def _group_option(value: Any) -> Any:
    """Return the value as it is, except for a number that arrived as text, as `1e-4` does from PyYAML."""
    return as_option(None, value) if isinstance(value, str) else value


class _Values:
    """The inherited keys of the top level or of one group."""

    def __init__(self, block: Block, top: _Values | None) -> None:
        self.sources: dict[str, str] = dict(top.sources) if top else {}
        self.sources.update({key: block.path_of(key) for key in INHERITED_KEYS if block.has(key)})
        self.blocks: dict[str, Block] = {
            key: (typed_block if key == "optimizer" else schedule_block)(
                block.entries.get(key), block.path_of(key), block.problems, top.blocks[key] if top else None
            )
            for key in _BLOCKS
            if top is None or block.has(key)
        }
        self.parsed: dict[str, Any] = dict(top.parsed) if top else {}
        for key in ("lr", "weight_decay"):
            self._read_base(key, block)
        for key, inner in self.blocks.items():
            self.parsed[key] = read_optimizer(inner) if key == "optimizer" else read_schedule(inner)
        for key in filter(block.has, ("max_grad_norm", "precision", "on_resize")):
            self.parsed[key] = block.get(key, INHERITED_KEYS[key])
        self._read_option_schedules(block, top)
        self.parsed["group_options"] = {**self.parsed.get("group_options", {}), **_group_options(block)}
        self._take_lr_from_schedule()
        self.top_lr: float | None = top.top_lr if top else self.parsed.get("lr")

    def _take_lr_from_schedule(self) -> None:
        """Use OneCycleLR's `max_lr` or CyclicLR's `base_lr` as the rate, where the config has no other."""
        schedule = self.parsed["schedule"]
        is_open = self.sources.get("lr", "").endswith(PEAKS) or "lr" not in self.sources
        if is_open and schedule and isinstance(lr := schedule.options.get(schedule.lr_argument), float):
            self.parsed["lr"], self.sources["lr"] = lr, schedule.path_of(schedule.lr_argument)

    def _read_option_schedules(self, block: Block, top: _Values | None) -> None:
        """Read `option_schedules`. A group's entries amend the top level's, option by option."""
        self.option_blocks: dict[str, Block] = dict(top.option_blocks) if top else {}
        own = Block(block.entries.get("option_schedules"), block.path_of("option_schedules"), block.problems)
        for what in filter(own.has, own.entries):
            key, path = schedule_key(what), own.path_of(what)
            if what == "lr" or (what in SCHEDULE_KEYS and block.has(key)):
                block.problems.add(path, f"is the same as {block.path_of(key)}. Write it there alone.")
                continue
            inherited = self.option_blocks.get(what)
            self.option_blocks[what] = schedule_block(own.entries[what], path, block.problems, inherited)
            self.parsed[key], self.sources[key] = read_schedule(self.option_blocks[what]), path

    def _read_base(self, key: str, block: Block) -> None:
        """Read `lr` or `weight_decay`, which may stand beside the optimizer block or inside it."""
        inner = self.blocks.get("optimizer")
        places = [place for place in (inner, block) if place and place.has(key) and key not in place.inherited]
        found = [place.get(key, INHERITED_KEYS[key]) for place in places]
        if len(set(found) - {None}) > 1:
            text = f"is {found[0]}, but {block.path_of(key)} is {found[1]}. Keep one of the two."
            block.problems.add(places[0].path_of(key), text)
        if places:
            self.parsed[key] = found[-1]
            self.sources[key] = places[-1].path_of(key)
            given = places[-1].entries[key]
            if key == "lr":
                self.parsed["lr_like"] = (given.dtype, given.device) if isinstance(given, torch.Tensor) else None

    def group(self, name: str, block: Block) -> Group | None:
        """Return the group, or None if the optimizer's type is wrong, which has been reported."""
        own = block.read({key: GROUP_KEYS[key] for key in GROUP_KEYS if key not in INHERITED_KEYS})
        entry = _entry(name, block, own, None)
        for key in ("match", "exclude"):
            if name == DEFAULT and block.has(key):
                block.problems.add(block.path_of(key), "default takes what no other group does. Use another name.")
        if name == DEFAULT and not any(map(block.has, block.entries)):
            entry["optional"] = True
        if self.parsed["optimizer"] is None:
            return None
        schedules = {what: self.parsed[schedule_key(what)] for what in (*SCHEDULE_KEYS, *self.option_blocks)}
        shared, each = self.parsed.get("max_grad_norm") or (None, None)
        return Group(
            **entry,
            lr=self.parsed.get("lr"),
            lr_like=self.parsed.get("lr_like"),
            weight_decay=self.parsed.get("weight_decay"),
            optimizer=self.parsed["optimizer"],
            schedules={what: schedule for what, schedule in schedules.items() if schedule},
            max_grad_norm=shared,
            max_grad_norm_each=each,
            clips_alone=block.has("max_grad_norm"),
            frozen_until=parse.plain_steps(own["frozen_until"]) or 0,
            sources=self.sources,
            group_options=tuple(self.parsed["group_options"].items()),
            precision=self.parsed.get("precision"),
            on_resize=self.parsed.get("on_resize"),
            update_every=None if own["update_every"] == 1 else own["update_every"],
            frozen_after=parse.plain_steps(own["frozen_after"]),
            top_lr=self.top_lr,
            group_by=own["group_by"],
        )


def _entry(name: str, block: Block, values: dict[str, Any], groups: Collection[str] | None) -> dict[str, Any]:
    """Return the fields that a group and a rule share. `values` has the block's single values, parsed."""
    multipliers = {what: read_multiplier(block, f"{what}_mult") for what in MULTIPLIED}
    return {
        "name": name,
        "path": block.path,
        "match": read_selector(block, "match", groups),
        "exclude": read_selector(block, "exclude", groups),
        "optional": bool(values["optional"]),
        "multipliers": {what: value for what, value in multipliers.items() if value is not None},
        "frozen": values["frozen"],
        "frozen_stats": values["frozen_stats"],
        "cut_keys": tuple((key, values[key]) for key in CUT_KEYS if values[key] is not None),
    }


def _rule(name: str, block: Block, groups: Collection[str]) -> Rule:
    block.allow(RULE_KEYS, "key of a rule", _MISPLACED)
    if block.has("layers") and not block.has("layer_decay"):
        block.problems.add(block.path_of("layers"), "does nothing without layer_decay. Add the rate.")
    if not any(map(block.has, RULE_KEYS.keys() - {"match", "exclude", "optional", "layers"})):
        block.problems.warn(block.path, "does nothing. Add lr_mult, weight_decay_mult, frozen or layer_decay.")
    values = block.read(RULE_KEYS)
    return Rule(**_entry(name, block, values, groups), layer_decay=values["layer_decay"], layers=values["layers"])

"""Reads a whole config into `Settings`."""

from __future__ import annotations

import dataclasses
import functools
import pkgutil
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch

from .._errors import Problems, config_error, suggest
from . import values as parse
from .keys import (
    CUT_KEYS,
    ENTRY_KEYS,
    GROUP_KEYS,
    INHERITED_KEYS,
    LAYERS_KEYS,
    OPTIMIZER_KEYS,
    PLAIN_CONTROLS,
    RULE_KEYS,
    SELECTING_KEYS,
    TOP_KEYS,
)
from .laws import BASE_SHAPES, MULTIPLIED, Law, read_base_shapes, read_multiplier, terms
from .optimizers import read_optimizer
from .read_schedule import read_schedule, schedule_block
from .schedules import PEAKS, SCHEDULE_KEYS, THAW, Schedule, schedule_key
from .selectors import BLOCK_COUNTS, ROLES, read_selector, tests_of
from .settings import DEFAULT, LABELS, Entry, Group, Rule, Settings
from .traits import INNER_KEYS
from .typed import HYDRA_KEYS, IN_GROUPS, as_option, dotted_name, locate, typed_block
from .values import Block, Duration, join, to_plain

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
    parsed = root.read({name: key for name, key in TOP_KEYS.items() if name not in INHERITED_KEYS})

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
        **{key: parsed[key] for key in (*parse.SIZES, *OPTIMIZER_KEYS)},
        strict=parsed["strict"] is not False,
        warnings=tuple(problems.warnings),
        parts=parts,
        roles=roles,
        base_shapes=base_shapes or (),
        optional_tags=bool(parsed["optional_tags"]),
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


# Reads one group, which takes from the level above it what it leaves out.


def _group_options(owner: Block) -> dict[str, Any]:
    block = Block(owner.entries.get("group_options"), owner.path_of("group_options"), owner.problems)
    for key in block.entries:
        if key in ("lr", "weight_decay"):
            block.problems.add(block.path_of(key), f"has a key of its own. Write {owner.path_of(key)}.")
        elif key in ("params", *LABELS):
            block.problems.add(block.path_of(key), "the factory sets this key. Remove it.")
    options = {key: block.get(key, _group_option) for key in block.entries}
    return {key: value for key, value in options.items() if value is not None}


def _group_option(value: object) -> object:
    """Return the value as it is, except for a number that arrived as text, as `1e-4` does from PyYAML."""
    return as_option(None, value) if isinstance(value, str) else value


def _written_schedules(block: Block) -> dict[str, tuple[Any, str]]:
    """Return, by what it drives, each schedule in a block with its path. Three have a key of their own."""
    written = {what: (block.entries[key], block.path_of(key)) for what, key in SCHEDULE_KEYS.items() if block.has(key)}
    others = Block(block.entries.get("option_schedules"), block.path_of("option_schedules"), block.problems)
    for what in filter(others.has, others.entries):
        if what == "lr" or what in written:
            text = f"is the same as {block.path_of(schedule_key(what))}. Write it there alone."
            block.problems.add(others.path_of(what), text)
        else:
            written[what] = others.entries[what], others.path_of(what)
    return written


class GroupReader:
    """Reads the top level, or a block below `top`: a group below the top level, or a tag below a group."""

    def __init__(self, block: Block, top: GroupReader | None) -> None:
        self.block = block
        self.sources: dict[str, str] = dict(top.sources) if top else {}
        self.sources.update({key: block.path_of(key) for key in INHERITED_KEYS if block.has(key)})
        self.parsed: dict[str, Any] = dict(top.parsed) if top else {}
        # Each block is in force for those below, which amend it.
        self.optimizer_block: Block | None = top.optimizer_block if top else None
        self._has_own_optimizer = top is None or block.has("optimizer")
        if self._has_own_optimizer:
            written = block.entries.get("optimizer")
            self.optimizer_block = typed_block(
                written, block.path_of("optimizer"), block.problems, self.optimizer_block
            )
        for key in ("lr", "weight_decay"):
            self._read_base(key, block)
        if self._own_optimizer:
            self.parsed["optimizer"] = read_optimizer(self._own_optimizer)
        self.schedule_blocks: dict[str, Block] = dict(top.schedule_blocks) if top else {}
        self.schedules: dict[str, Schedule | None] = dict(top.schedules) if top else dict.fromkeys(SCHEDULE_KEYS)
        for what, (written, path) in _written_schedules(block).items():
            self.schedule_blocks[what] = schedule_block(written, path, block.problems, self.schedule_blocks.get(what))
            self.schedules[what], self.sources[schedule_key(what)] = read_schedule(self.schedule_blocks[what]), path
        for key in [key for key in ("max_grad_norm", *PLAIN_CONTROLS) if key in INHERITED_KEYS and block.has(key)]:
            self.parsed[key] = block.get(key, INHERITED_KEYS[key])
        self.parsed["group_options"] = {**self.parsed.get("group_options", {}), **_group_options(block)}
        self._take_lr_from_schedule()
        self.top_lr: float | None = top.top_lr if top else self.parsed.get("lr")

    def _take_lr_from_schedule(self) -> None:
        """Use OneCycleLR's `max_lr` or CyclicLR's `base_lr` as the rate, where the config has no other."""
        schedule = self.schedules["lr"]
        is_open = self.sources.get("lr", "").endswith(PEAKS) or "lr" not in self.sources
        if is_open and schedule and (key := schedule.lr_argument) and isinstance(schedule.options.get(key), float):
            self.parsed["lr"], self.sources["lr"] = schedule.options[key], schedule.path_of(key)

    @property
    def _own_optimizer(self) -> Block | None:
        return self.optimizer_block if self._has_own_optimizer else None

    def _read_base(self, key: str, block: Block) -> None:
        """Read `lr` or `weight_decay`, which may stand beside the optimizer block or inside it."""
        inner = self._own_optimizer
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

    @property
    def names_a_class(self) -> bool:
        """Whether the block itself names an optimizer class, and not just options."""
        optimizer = self._own_optimizer
        return bool(optimizer and optimizer.has("type") and optimizer.path_of("type").startswith(optimizer.path))

    def group(self, name: str) -> Group | None:
        """Return the group, or None if the optimizer's type is wrong, which has been reported."""
        block = self.block if self.block.path else Block(None, "", self.block.problems)  # the top level has no own keys
        parsed = block.read({key: GROUP_KEYS[key] for key in GROUP_KEYS if key not in INHERITED_KEYS})
        entry = read_entry(name, block, parsed, None)
        for key in ("match", "exclude"):
            if name == DEFAULT and block.has(key):
                block.problems.add(block.path_of(key), "default takes what no other group does. Use another name.")
        written = frozenset(filter(block.has, GROUP_KEYS.keys() - SELECTING_KEYS))
        if name == DEFAULT and not written:
            entry["optional"] = True
        if self.parsed["optimizer"] is None:
            return None
        shared, each = self.parsed.get("max_grad_norm") or (None, None)
        controls = {name: key.as_kept(parsed.get(name, self.parsed.get(name))) for name, key in PLAIN_CONTROLS.items()}
        thaw = controls["frozen_until"]
        return Group(
            **entry,
            **controls,
            keep_tags=parsed["keep_tags"],
            written=written,
            lr=self.parsed.get("lr"),
            lr_like=self.parsed.get("lr_like"),
            weight_decay=self.parsed.get("weight_decay"),
            optimizer=self.parsed["optimizer"],
            schedules={what: _with_thaw(schedule, thaw) for what, schedule in self.schedules.items() if schedule},
            max_grad_norm=shared,
            max_grad_norm_each=each,
            clips_alone=block.has("max_grad_norm"),
            sources=self.sources,
            group_options=tuple(self.parsed["group_options"].items()),
            top_lr=self.top_lr,
            group_by=parsed["group_by"],
        )


def _with_thaw(schedule: Schedule, frozen_until: Duration) -> Schedule:
    """Put the group's `frozen_until` in place of `start: thaw`."""
    if schedule.own.get("start") != THAW:
        return schedule
    timing = {key: value for key, value in schedule.own.items() if key != "start"}
    if frozen_until:  # a plain number would count the schedule's intervals
        has_intervals = isinstance(frozen_until, int) and timing.get("interval", 1) != 1
        timing["start"] = parse.duration(f"{frozen_until} steps") if has_intervals else frozen_until
    if schedule.is_built_in:
        return dataclasses.replace(schedule, options=timing)
    return dataclasses.replace(schedule, beside=tuple(timing.items()))


def read_entry(name: str, block: Block, values: dict[str, Any], groups: Collection[str] | None) -> dict[str, Any]:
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


# Checks of values that are each valid, but wrong together.


def check_groups(groups: list[Group], problems: Problems) -> None:
    for group in groups:
        _check_weight_decay(group, problems)
        _check_momentum(group, problems)
        _check_group_options(group, problems)
    _check_shared_rates(groups, problems)
    _check_scheduled_options(groups, problems)
    decayed = [group for group in groups if "weight_decay" in group.schedules]
    if decayed and not any(group.base("weight_decay") for group in decayed):
        problems.warn(decayed[0].schedules["weight_decay"].path, "does nothing, as weight_decay is 0. Set it.")


def _check_weight_decay(group: Group, problems: Problems) -> None:
    if group.weight_decay and not group.optimizer.takes("weight_decay") and group.multipliers.get("weight_decay") != 0:
        problems.add(
            group.sources["weight_decay"],
            f"is {group.weight_decay}, but {group.optimizer.cls.__name__} has no weight decay. "
            f"Set {group.path}.weight_decay to 0.",
        )


def _check_group_options(group: Group, problems: Problems) -> None:
    optimizer = group.optimizer
    for key, _ in group.group_options:
        path = f"{group.sources['group_options']}.{key}"
        if key in optimizer.given or (optimizer.traits.is_torch and key in optimizer.values):
            problems.add(path, f"is an option of {optimizer.title}. Set it in the optimizer block alone.")


def _check_momentum(group: Group, problems: Problems) -> None:
    name = group.optimizer.cls.__name__
    schedule, lr_schedule = group.schedules.get("momentum"), group.schedules.get("lr")
    scheduled = schedule is not None and not schedule.is_flat
    for what in [what for what in ("beta1", "beta2") if what in group.schedules and group.base(what)]:
        if keys := _reaching_one(group.schedules[what], group.base(what) or 0):
            problems.add(group.schedules[what].path, f"takes {what} to 1 or above. Lower {' and '.join(keys)}.")
    if schedule and scheduled and (keys := _reaching_one(schedule, group.base("momentum") or 0)):
        problems.add(schedule.path, f"takes momentum to 1 or above. Lower {' and '.join(keys)}.")
    if lr_schedule and lr_schedule.may_cycle_momentum:
        path = lr_schedule.path_of("cycle_momentum")
        asked = lr_schedule.options.keys() & {"cycle_momentum", "base_momentum", "max_momentum"}
        if scheduled:
            problems.add(path, f"{lr_schedule.type.__name__} and momentum_schedule both set momentum. Set it to false.")
        elif not asked and group.optimizer.options.keys() & {"betas", "momentum"}:
            problems.warn(
                path,
                f"{lr_schedule.type.__name__} replaces the momentum given to {name}, {group.optimizer.momentum}, "
                "by its own cycle. Set it to false to keep yours, or to true to accept that.",
            )


def _check_scheduled_options(groups: list[Group], problems: Problems) -> None:
    """Refuse a schedule that no group can follow. One from the top level may pass some groups by."""
    heirs: dict[tuple[str, str], list[Group]] = defaultdict(list)
    for group in groups:
        for what, schedule in group.schedules.items():
            if what not in ("lr", "weight_decay") and not schedule.is_flat:
                heirs[what, group.sources[schedule_key(what)]].append(group)
        if {"momentum", "beta1"} <= group.schedules.keys() and "momentum" not in group.options:
            problems.add(group.sources[schedule_key("beta1")], "momentum_schedule drives beta1 too. Keep one of them.")
    for (what, path), followers in heirs.items():
        bases = [base for group in followers if (base := group.base(what)) is not None]
        if others := [group for group in followers if what in group.options and group.base(what) is None]:
            value, title = others[0].options[what], others[0].optimizer.title
            problems.add(path, f"{what} of {title} is {value!r}, and no number. Remove this.")
        elif not bases:
            known = [key for group in followers for key in group.options if group.base(key) is not None]
            titles = " or ".join(dict.fromkeys(group.optimizer.title for group in followers))
            problems.add(path, f"does nothing, as {titles} has no such option. {suggest(what, known)}")
        elif not any(bases) and what != "momentum":
            remedy = "Set it to the highest value, and write the start as warmup_from_value, or in phases."
            problems.add(path, f"multiplies {what}, which is 0. {remedy}")


def _reaching_one(schedule: Schedule, base: float) -> list[str]:
    scales = dict.fromkeys(("final_factor", "from", "to"), base)
    scales |= dict.fromkeys(("final_value", "warmup_from_value", "from_value", "to_value"), 1.0)
    blocks = [schedule.own, *schedule.phases.values()]
    return [key for key, scale in scales.items() if any(block.get(key, 0) * scale >= 1 for block in blocks)]


def _check_shared_rates(groups: list[Group], problems: Problems) -> None:
    sharers: dict[tuple[str, str, float], dict[str, float]] = defaultdict(dict)
    supplied: set[str] = set()  # the paths of arguments that each group's lr would fill in
    for group in groups:
        if group.lr and group.frozen is not True and (schedule := group.schedules.get("lr")):
            for key, value in [*((key, schedule.options.get(key)) for key in PEAKS), *schedule.floors()]:
                # transformers makes one factor of its min_lr and the optimizer's own rate.
                is_factor = key == "min_lr" and getattr(schedule.type, "__module__", "").startswith("transformers.")
                if isinstance(value, (int, float)) and not is_factor:
                    supplied.update([schedule.path_of(key)] if key == schedule.lr_argument else [])
                    sharers[key, schedule.path_of(key), value][group.name] = group.lr
    for (key, path, value), rates in sharers.items():
        if len(set(rates.values())) == 1:
            continue
        if key in PEAKS:
            listed = ", ".join(f"{name} {lr:g}" for name, lr in rates.items())
            remedy = "Remove it, or use lr_mult" if path in supplied else "Give them one lr, and use lr_mult"
            problems.add(path, f"would give one rate to groups that differ ({listed}). {remedy}.")
        elif below := [f"{name} ({lr:g})" for name, lr in rates.items() if lr < value]:
            remedy = "Use final_factor" if key == "final_value" else "Use a factor" if "." in key else "Lower it"
            problems.add(path, f"{value:g} is above the lr of {', '.join(below)}. {remedy}, or set it for each group.")


# Classes in a config, as text and back. A pickled factory holds plain data alone, and so does hydra-zen's YAML.


# The keys that take a class or a function by its dotted path too.
_TYPED = ("type", "_target_", *INNER_KEYS, *SCHEDULE_KEYS.values(), "schedulers")


def with_dotted_names(config: object, key: object = None) -> Any:
    """Return the config with dotted paths in place of classes. `key` is the one under which `config` stands."""
    if isinstance(config, dict):
        if isinstance(partial := config.get("type"), functools.partial):
            config = {**to_plain(partial.keywords, Problems()), **config, "type": partial.func}
        # Each entry of `option_schedules` is a schedule, whatever its name.
        return {
            name: with_dotted_names(value, "schedule" if key == "option_schedules" else name)
            for name, value in config.items()
        }
    if isinstance(config, list):
        return [with_dotted_names(item, key) for item in config]
    if isinstance(config, re.Pattern) and config == re.compile(config.pattern) and key in ("match", "exclude", "regex"):
        return config.pattern if key == "regex" else {"regex": config.pattern}
    if key in _TYPED and isinstance(config, functools.partial) and key != "type":
        return with_dotted_names({"type": config})
    if isinstance(config, type) and key in ("match", "exclude"):
        return with_dotted_names({"type": config})
    return dotted_name(config) if key in _TYPED and is_importable(config) else config


def is_importable(value: object) -> bool:
    try:
        return callable(value) and pkgutil.resolve_name(dotted_name(value)) is value
    except (ImportError, AttributeError, ValueError):
        return False


def with_objects(config: object, path: str, problems: Problems) -> Any:
    """Return the config with each class or function in place of the mapping that hydra-zen writes for it."""
    if isinstance(config, list):
        return [with_objects(item, join(path, index), problems) for index, item in enumerate(config)]
    if not isinstance(config, dict):
        return config
    if config.get("_target_") == "hydra_zen.funcs.get_obj":
        return Block(config, path, problems).get("path", lambda name: locate(name, {}))
    return {key: with_objects(value, join(path, key), problems) for key, value in config.items()}

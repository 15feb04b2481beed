"""Reads one group, which takes from the level above it what it leaves out."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

import torch

from . import values as parse
from .cuts import CUT_KEYS
from .keys import GROUP_KEYS, INHERITED_KEYS, SELECTING_KEYS
from .laws import MULTIPLIED, read_multiplier
from .optimizers import read_optimizer
from .read_schedule import read_schedule, schedule_block
from .schedules import PEAKS, SCHEDULE_KEYS, THAW, Schedule, schedule_key
from .selectors import read_selector
from .settings import DEFAULT, LABELS, Group
from .typed import as_option, typed_block
from .values import Block, Duration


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
        for key in filter(block.has, ("max_grad_norm", "precision", "on_resize")):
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
        own = block.read({key: GROUP_KEYS[key] for key in GROUP_KEYS if key not in INHERITED_KEYS})
        entry = read_entry(name, block, own, None)
        for key in ("match", "exclude"):
            if name == DEFAULT and block.has(key):
                block.problems.add(block.path_of(key), "default takes what no other group does. Use another name.")
        written = frozenset(filter(block.has, GROUP_KEYS.keys() - SELECTING_KEYS))
        if name == DEFAULT and not written:
            entry["optional"] = True
        if self.parsed["optimizer"] is None:
            return None
        shared, each = self.parsed.get("max_grad_norm") or (None, None)
        frozen_until = parse.plain_steps(own["frozen_until"]) or 0
        return Group(
            **entry,
            keep_tags=own["keep_tags"],
            written=written,
            lr=self.parsed.get("lr"),
            lr_like=self.parsed.get("lr_like"),
            weight_decay=self.parsed.get("weight_decay"),
            optimizer=self.parsed["optimizer"],
            schedules={
                what: _with_thaw(schedule, frozen_until) for what, schedule in self.schedules.items() if schedule
            },
            max_grad_norm=shared,
            max_grad_norm_each=each,
            clips_alone=block.has("max_grad_norm"),
            frozen_until=frozen_until,
            sources=self.sources,
            group_options=tuple(self.parsed["group_options"].items()),
            precision=self.parsed.get("precision"),
            on_resize=self.parsed.get("on_resize"),
            update_every=None if own["update_every"] == 1 else own["update_every"],
            frozen_after=parse.plain_steps(own["frozen_after"]),
            top_lr=self.top_lr,
            group_by=own["group_by"],
        )


def _with_thaw(schedule: Schedule, frozen_until: Duration) -> Schedule:
    """Put the group's `frozen_until` in place of `start: thaw`."""
    if schedule.own.get("start") != THAW:
        return schedule
    own = {key: value for key, value in schedule.own.items() if key != "start"}
    if frozen_until:  # a plain number would count the schedule's intervals
        has_intervals = isinstance(frozen_until, int) and own.get("interval", 1) != 1
        own["start"] = parse.duration(f"{frozen_until} steps") if has_intervals else frozen_until
    if schedule.is_built_in:
        return dataclasses.replace(schedule, options=own)
    return dataclasses.replace(schedule, beside=tuple(own.items()))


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

"""A plan as plain data."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from .._config import trials
from .._config.amending import has_a_class_of_its_own, sets
from .._config.keys import CONTROLS, FREEZE_TIMES, OPTIMIZER_KEYS
from .._config.schedules import SCHEDULE_KEYS, Schedule, schedule_key
from .._config.settings import IMPLEMENTATION, Group
from .._config.trials import Shape
from .._config.values import Amount, Duration
from .._errors import Problems
from .._helpers import plain_tensors
from .._planning.data import PlanData, PlannedGroup
from .._planning.limits import rounds_by_default
from .._runtime.groups import plain
from .._runtime.inner import maker_for, with_wrapped
from .._schedules.sizes import Sizes, each
from .._views.precision import averages_in
from .._views.showing import RESIDENT, try_stepping
from .._views.view import precision_for
from .text import plural


def elements(data: PlanData, indices: Iterable[int]) -> int:
    """Return the number of elements. Of a tensor with `rows`, only those count."""
    cuts = data.cuts
    return sum(math.prod(cuts[index].chosen_shape if index in cuts else data.shapes[index]) for index in indices)


def block_factors(data: PlanData, rule: str) -> dict[str, float]:
    rate = data.settings.rules[rule].layer_decay or 1
    return {block: rate**power for block, power in zip(data.blocks[rule], data.block_powers[rule])}


def _json(value: object) -> object:
    value = plain(value)
    if isinstance(value, tuple):
        return list(map(_json, value))
    return value if isinstance(value, (int, float, str, type(None))) else str(value)


def _dtype(data: PlanData, index: int) -> str:
    return str(data.dtypes[index]).removeprefix("torch.") if data.dtypes else ""


def torch_groups(data: PlanData) -> dict[str, dict[str, Any]]:
    timelines, meter = data.timelines(), Meter(data)
    durations = {group: group_durations(group, data.sizes) for group in data.groups}

    def describe(planned_group: PlannedGroup) -> dict[str, Any]:
        group = planned_group.group
        hidden = {"lr", "weight_decay", *IMPLEMENTATION} - group.optimizer.given.keys()
        wrapped = {link.inner_key: link.inner.cls.__name__ for link in group.optimizer.chain if link.inner}
        options = {**wrapped, **group.optimizer.values, **dict(group.group_options)}
        if "eps" in planned_group.multipliers:
            options["eps"] = float(f"{planned_group.base('eps'):.15g}")
        return {
            "group": group.name,
            "rules": list(planned_group.rules),
            "optimizer": group.optimizer.cls.__name__,
            "options": {key: _json(value) for key, value in options.items() if key not in hidden},
            "lr": planned_group.base("lr"),
            "weight_decay": planned_group.base("weight_decay") or 0.0,
            **{
                key: str(group.schedules[what]) if what in group.schedules else None
                for what, key in SCHEDULE_KEYS.items()
            },
            "durations": durations[group],
            **{name: key.default for name, key in CONTROLS.items() if hasattr(group, name)},
            **group.controls,
            **dict(zip(FREEZE_TIMES, timelines[group.name].freeze_steps)),
            "option_schedules": {
                what: str(schedule)
                for what, schedule in group.schedules.items()
                if what not in SCHEDULE_KEYS and group.base(what) is not None
            },
            "group_by": group.group_by,
            "dtypes": sorted({_dtype(data, index) for index in planned_group.indices.tolist()} - {""}),
            "bytes": meter.bytes_of(planned_group),
            "tensors": len(planned_group.indices),
            "elements": elements(data, planned_group.indices),
        }

    return {planned_group.name: describe(planned_group) for planned_group in data.planned_groups}


def to_dict(data: PlanData) -> dict[str, Any]:
    groups = torch_groups(data)
    tensors = {}
    for index in np.flatnonzero(data.is_first).tolist():
        planned_group = data.planned_group_of.get(index)
        tensors[data.names[index]] = {
            "shape": list(data.shapes[index]),
            "group": data.group_of(index).name,
            "rules": data.rules_of(index),
            "torch_group": planned_group and planned_group.name,
            **{key: planned_group and groups[planned_group.name][key] for key in ("optimizer", "lr", "weight_decay")},
            "frozen": planned_group is None,
            "tied": data.other_names(index),
            "cut": data.cuts[index].text if index in data.cuts else None,
            "parts": [name for name, indices in data.parts.items() if indices[index]] if planned_group else [],
        }
    return {
        "model": data.model_name,
        **data.sizes.named,
        **{name: data.settings.options.get(name, key.default) for name, key in OPTIMIZER_KEYS.items()},
        "torch_groups": groups,
        "tensors": tensors,
        "tags": tags_of(data),
        "layer_decay": {rule: block_factors(data, rule) for rule in data.blocks},
        "inferred": [
            {
                "what": what,
                "tensors": [data.names[index] for index in indices],
                "evidence": evidence,
                "override": override,
            }
            for what, indices, evidence, override in data.inferences
        ],
        "frozen_stats": [name for name, entry in data.frozen_stats if entry.frozen_stats],
        "notes": list(data.notes),
        "warnings": list(data.warnings),
    }


# Durations for a reader: in the unit that the config uses, and in steps.


class Unit(NamedTuple):
    name: str
    per_step: float


def units(data: PlanData) -> list[Unit]:
    """Return the units that the config counts in, with that of `total_steps` first."""
    sizes, written = data.sizes, [data.settings.total_steps]
    written += [duration for group in data.groups for duration in group.durations]
    used = dict.fromkeys(item.unit for value in written for item in each(value) if isinstance(item, Amount))
    known = {"epoch": sizes.steps_per_epoch and 1 / sizes.steps_per_epoch, "token": sizes.tokens_per_step}
    return [Unit(name, size) for name in used if (size := known.get(name))]


def length_in_words(data: PlanData) -> str:
    """Describe the length of the run, for the end of the headline."""
    sizes, total = data.sizes, data.sizes.total_steps
    rates = {
        "epoch": f"{plural(sizes.steps_per_epoch or 0, 'step')} per epoch",
        "token": f"{plural(sizes.tokens_per_step or 0, 'token')} per step",
    }
    if not total:
        return "".join(f", {rates[unit.name]}" for unit in units(data))
    others = [f" = {sizes.in_units(total, unit.name)} at {rates[unit.name]}" for unit in units(data)]
    return f", {plural(total, 'step')}{''.join(others)}"


def in_steps(written: Duration, steps: int) -> str:
    is_plain = isinstance(written, int) or (isinstance(written, Amount) and written.unit == "step")
    return plural(steps, "step") if is_plain else f"{written} = {plural(steps, 'step')}"


def schedule_durations(schedule: Schedule, sizes: Sizes) -> Iterator[str]:
    """Yield a line for each duration that is not written in steps."""
    steps, interval = sizes.steps_in(schedule, Problems()), schedule.own.get("interval", 1)
    for key, value in schedule.durations():
        texts, is_telling = [], False
        for item, count in zip(each(value), each(steps[key])):
            if isinstance(item, int) and key != "interval" and isinstance(interval, Amount):
                item = Amount(item * interval.count, interval.unit)
            texts.append(in_steps(item, count))
            is_telling |= count > 0 and item != count
        if is_telling:
            yield f"{key}: {', '.join(texts)}"


def group_durations(group: Group, sizes: Sizes) -> list[str]:
    schedules = [
        (what, schedule) for what, schedule in group.schedules.items() if group.base(what) and not schedule.is_flat
    ]
    return [
        f"{schedule_key(what)}.{line}" for what, schedule in schedules for line in schedule_durations(schedule, sizes)
    ]


def moment(duration: Duration, sizes: Sizes) -> str:
    """Return a point of the run, as it was written and as a step."""
    steps = sizes.steps(duration, "", Problems())
    return f"{steps:,}" if isinstance(duration, int) else in_steps(duration, steps)


# What became of a model's tags: what each covers, and what it lost to whom.


def tags_of(data: PlanData) -> dict[str, dict[str, Any]]:
    """Describe each name that an annotation gives. A mapping's key counts only if a group has its name."""
    annotations, settings = data.annotations, data.settings
    groups, first_of = list(settings.groups.values()), np.arange(len(data.names))
    for first, tied in data.ties.items():
        first_of[tied] = first
    found: dict[str, dict[str, Any]] = {}
    covered: dict[str, set[int]] = {}
    for position in np.unique(annotations.nearest).tolist():
        indices = first_of[annotations.nearest == position].tolist()
        for tag in reversed(list(annotations.chain(position))):
            for name in [name for name in tag.names if tag.source or name in settings.groups]:
                kind = "group" if name in settings.groups else "rule" if name in settings.rules else None
                found.setdefault(name, {"names": kind, "annotations": {}})["annotations"][str(tag)] = None
                covered.setdefault(name, set()).update(indices)
    for name, about in found.items():
        indices, is_group = sorted(covered[name]), about["names"] == "group"
        counts = Counter(groups[data.claims[claim].group_number] for claim in data.claim_of[indices].tolist())
        lost = {group: n for group, n in counts.items() if is_group and settings.groups[name] not in group.origins}
        about["annotations"] = list(about["annotations"])
        about["tensors"] = [data.names[index] for index in indices]
        about["groups"] = {group.name: n for group, n in counts.items() if group not in lost}
        about["lost_to"] = {group.name: n for group, n in lost.items()}
    return found


def tag_lines(data: PlanData) -> Iterator[str]:
    for name, about in tags_of(data).items():
        text = f"{name}: {plural(len(about['tensors']), 'tensor')}, by {' and '.join(about['annotations'][:3])}"
        if about["names"] == "group":
            places = [f"{count:,} in {group}" for group, count in about["groups"].items()]
            places += [f"{count:,} lost to {group}" for group, count in about["lost_to"].items()]
            yield f"{text}: {', '.join(places)}"
        else:
            yield f"{text}: {'a rule' if about['names'] else 'passed over, as the config does not name it'}"


def tag_reasons(data: PlanData, index: int, group: Group) -> Iterator[str]:
    """Say what became of each tag over one tensor, unless it is simply the tensor's group."""
    annotations, settings = data.annotations, data.settings
    over = (tag for name in data.ties.get(index, [index]) for tag in annotations.chain(annotations.nearest[name]))
    for tag in dict.fromkeys(over):
        for name in tag.names:
            if name in settings.groups and settings.groups[name] not in group.origins:
                yield f"tag: {name}, by {tag}, lost to {group.name}"
            elif tag.source and name not in settings.groups and name not in settings.rules:
                yield f"tag: {name}, by {tag}, passed over, as the config does not name it"
    if group.made_of and has_a_class_of_its_own(settings, group):
        taker, title = group.made_of[0].path, group.optimizer.title
        for of_tag in group.made_of[1:]:
            if sets(of_tag, "lr"):
                yield f"{of_tag.sources['lr']}: scales the lr of {taker} by its ratio to the top-level lr"
            for key in sorted(of_tag.written & {"optimizer", "group_options"}):
                yield f"{of_tag.path}.{key}: is for {of_tag.optimizer.title}, and does not pass to {title}"


# How many bytes each torch group will take, worked out from shapes and dtypes alone.


_TRIED_WITH_VALUES = 2**14  # elements. Some classes cannot step on the meta device.


class _State(NamedTuple):
    size: int
    narrowable: int  # the part that `stochastic` halves


class Meter:
    """Keeps what it has found out about each class, since a model repeats its shapes."""

    def __init__(self, data: PlanData) -> None:
        self._data = data
        self._states: dict[tuple[Group, Shape, torch.dtype], _State | None] = {}
        self._is_resident: dict[Group, bool] = {}

    def bytes_of(self, planned_group: PlannedGroup) -> dict[str, int | None] | None:
        """Return those of `weights`, `gradients` and `state`. The last is None where a class's cannot be told."""
        data, indices = self._data, planned_group.indices.tolist()
        if data.dtypes is None:
            return None
        weights = [math.prod(data.shapes[index]) * data.dtypes[index].itemsize for index in indices]
        dense = sum(size for size, index in zip(weights, indices) if not data.sparse[index])
        states: list[Any] = [self._state(planned_group.group, index, data.dtypes[index]) for index in indices]
        return {
            "weights": sum(weights),
            "gradients": 0 if data.settings.in_backward else dense,
            "state": None if None in states else sum(states),
        }

    def _state(self, group: Group, index: int, dtype: torch.dtype) -> int | None:
        cut = self._data.cuts.get(index)
        precision = precision_for(group.precision, rounds_by_default(group), torch.empty(0, dtype=dtype, device="meta"))
        shapes = cut.piece_shapes if cut else [tuple(self._data.shapes[index])]
        seen, total = torch.float32 if precision else dtype, 0
        for shape in shapes:
            if (group, shape, seen) not in self._states:
                self._states[group, shape, seen] = _class_state(group, shape, seen)
            if (state := self._states[group, shape, seen]) is None:
                return None
            total += state.size - state.narrowable // 2 * (precision == "stochastic")
        per_element = (2 if dtype == torch.bfloat16 else 4) if precision == "master" else 0
        if group.update_every:
            per_element += max(dtype.itemsize, 4)
        if cut or precision:
            if group not in self._is_resident:
                self._is_resident[group] = try_stepping([group]) == RESIDENT
            per_element += seen.itemsize * self._is_resident[group]
        return total + per_element * sum(map(math.prod, shapes))


def _class_state(group: Group, shape: Shape, dtype: torch.dtype) -> _State | None:
    traits, count = group.optimizer.traits, math.prod(shape)
    if traits.joint_state or traits.needs_closure:
        return None
    if traits.is_torch:
        moments = len(traits.moments) + sum(bool(group.options.get(option)) for option in traits.optional_moments)
        if traits.factored and len(shape) > 1:
            size = sum(count // shape[dim] for dim in traits.factored.values() if shape[dim]) * dtype.itemsize
            return _State(size + 4, 0)
        return _State(moments * count * dtype.itemsize + 4 * traits.counts_steps, moments * count * dtype.itemsize)
    return _tried(group, shape, dtype, "cpu" if count <= _TRIED_WITH_VALUES else "meta")


def _tried(group: Group, shape: Shape, dtype: torch.dtype, device: str) -> _State | None:
    if (entry := _first_entry(group, shape, dtype, device)) is None:
        return None
    narrowable = sum(
        holder[key].nbytes for holder, key in averages_in(entry, torch.Size(shape), group.optimizer.traits)
    )
    return _State(sum(tensor.nbytes for tensor in plain_tensors(entry)), narrowable)


def _first_entry(group: Group, shape: Shape, dtype: torch.dtype, device: str) -> dict[Any, Any] | None:
    """Return the state after two steps, for each optimizer in the chain. None if the class cannot take them."""
    with trials.attempt():
        param = torch.nn.Parameter(torch.ones(shape, dtype=dtype, device=device))
        optimizer = trials.trial(maker_for(group), [[param]], ([[torch.rand_like(param)]] for _ in range(2)))
        states = {id(holder.state): holder.state for holder in with_wrapped(optimizer)}
        return dict(enumerate(state.get(param, {}) for state in states.values()))
    return None

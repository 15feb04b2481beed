"""Reads a `schedule`, `weight_decay_schedule` or `momentum_schedule` block."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import Any

from torch.optim import lr_scheduler

from .._errors import Problems
from . import values as parse
from .schedules import BUILT_IN, COMMON_KEYS, DEFAULTS, DURATIONS, Schedule, arguments_of, takes_optimizer
from .trials import takes_keyword
from .typed import HYDRA_KEYS, IN_SCHEDULES, Signature, dotted_name, locate, nested_target, read_options, typed_block
from .values import Amount, Block, Duration, Invalid, Key

_TORCH = {name: getattr(lr_scheduler, name) for name in lr_scheduler.__all__ if name != "LRScheduler"}
_TYPES = {**{name: name for name in BUILT_IN}, **_TORCH}
# Pairs of keys that say one thing, relative to the base value or absolute.
_EITHER = (("final_factor", "final_value"), ("warmup_from", "warmup_from_value"))
# The mapping that Lightning's `configure_optimizers` returns as `lr_scheduler`, which many configs hold as it is.
LIGHTNING_KEYS = {
    "scheduler": Key("schedule", "The scheduler's block."),
    "interval": Key(parse.OneOf("step", "epoch"), "The unit in which the value moves.", "epoch"),
    "frequency": Key(parse.count, "The value moves once in this many units.", 1),
    "monitor": Key(parse.text, "The logged metric that a plateau scheduler follows."),
    "name": Key(parse.text, "The scheduler's name in Lightning's logs."),
    "strict": Key(parse.boolean, "Has no effect: a metric that is not logged is always an error."),
}


def schedule_block(value: object, path: str, problems: Problems, inherited: Block | None) -> Block:
    """Bring every spelling to `{type, ...options}`. A block without a type amends `inherited`."""
    if isinstance(value, dict) and value.get("scheduler") is not None and not value.keys() & {"type", "_target_"}:
        return _from_lightning(Block(value, path, problems))
    block = typed_block(value, path, problems, inherited)
    if inherited and "type" in block.inherited and isinstance(value, dict) and not value.get("_target_"):
        _drop_replaced(block.entries, value, _EITHER)
        if isinstance(phases := value.get("phases"), dict) and isinstance(
            theirs := inherited.entries.get("phases"), dict
        ):
            block.entries["phases"] = {
                name: _amended(theirs.get(name), phases.get(name)) for name in {**theirs, **phases}
            }
    return block


def _drop_replaced(entries: dict[Any, Any], written: dict[Any, Any], pairs: tuple[tuple[str, str], ...]) -> None:
    for pair in pairs:
        if len(given := [key for key in pair if written.get(key) is not None]) == 1:
            entries.pop(pair[pair[0] == given[0]], None)


def _amended(inherited: object, written: object) -> object:
    if not isinstance(inherited, dict) or not isinstance(written, dict):
        return inherited if written is None else written
    phase = {**inherited, **{key: value for key, value in written.items() if value is not None}}
    _drop_replaced(phase, written, (("from", "from_value"), ("to", "to_value")))
    return phase


def _from_lightning(outer: Block) -> Block:
    """Read a block in Lightning's form."""
    hints = dict.fromkeys(COMMON_KEYS, "Move it into scheduler.")
    outer.allow([*LIGHTNING_KEYS, *HYDRA_KEYS], "key beside scheduler", hints)
    given = outer.read(LIGHTNING_KEYS)
    block = typed_block(outer.entries["scheduler"], outer.path_of("scheduler"), outer.problems)
    unit = given["interval"] or LIGHTNING_KEYS["interval"].default
    block.entries[_outer("interval")] = f"{given['frequency'] or 1} {unit}"
    block.entries |= {_outer(key): given[key] for key in ("monitor", "name", "frequency")}
    block.entries[_outer("unit")] = unit
    block.inherited["interval"] = outer.path_of("interval")
    return block


def _outer(key: str) -> tuple[str, str]:
    return "lightning", key


def _schedule_type(value: object) -> Any:
    if isinstance(value, str) and value.lower() == "wsd":
        raise Invalid("wsd is a preset and not a type. Write {type: linear, warmup: 5%, decay: 20%}.")
    found = locate(value, _TYPES)
    if not (found in tuple(BUILT_IN) or callable(found)):
        raise Invalid(f"found {parse.show(value)}. Name a built-in type, a scheduler class or a function.")
    if isinstance(found, type) and not takes_optimizer(found) and not hasattr(found, "__float__"):
        raise Invalid(
            f"{found.__name__} takes no optimizer, so it is no torch scheduler. For one of fvcore's curves, write "
            "a built-in type, such as {type: cosine, final_value: 1e-8}, or name a function from the step to a factor."
        )
    return found


def read_schedule(block: Block) -> Schedule | None:
    if not block.has("type"):
        if any(map(block.has, block.entries)):
            remedies = [f"{key}: {IN_SCHEDULES[key]}" for key in block.entries if key in IN_SCHEDULES]
            remedy = " ".join([f"Add one of: {', '.join(BUILT_IN)}.", *remedies])
            block.problems.add(block.path, f"has no type, and inherits none. {remedy}")
        return None
    kind = block.get("type", _schedule_type)
    if kind is None:
        return None
    block = block.copy()  # groups amend the block as it was written
    outer = {key: value for key in (*LIGHTNING_KEYS, "unit") if (value := block.entries.pop(_outer(key), None))}
    ours = block.copy()
    if not isinstance(kind, str):
        ours.entries = {key: block.entries.pop(key) for key in _common_keys(kind, block)}
    if (interval := outer.pop("interval", None)) and not ours.has("interval"):
        ours.entries["interval"] = interval
    our_keys = _own_keys(kind if isinstance(kind, str) else "", ours)
    options = our_keys if isinstance(kind, str) else _arguments(kind, block)
    if kind == "phases" and not options.get("phases"):
        return None
    schedule = Schedule(
        type=kind,
        options=options,
        paths={key: block.path_of(key) for key in (*options, *our_keys)},
        path=block.path,
        beside=() if isinstance(kind, str) else tuple(our_keys.items()),
        for_lightning=tuple(outer.items()),
    )
    for key in options.keys() & {"milestones", "decay_t"}:
        _check_order(options[key], block.path_of(key), block)
    if not schedule.is_built_in:
        for name in arguments_of(kind).required:
            if not block.has(name) and name not in (schedule.lr_argument, *schedule.from_run):
                owner = dotted_name(kind).rpartition(".")[2]
                block.problems.add(block.path_of(name), f"{owner} needs this option. Give it a value.")
    return schedule


def _check_order(milestones: Sequence[int], path: str, block: Block) -> None:
    """Refuse milestones that fall, since YAML reads [12,500, 22,500] as four numbers."""

    def size(item: object) -> tuple[str, Any]:
        if isinstance(item, parse.Percent):
            return "%", item.share
        return (item.unit, item.count) if isinstance(item, Amount) else ("", parse.as_float(item) or 0)

    sizes = list(map(size, milestones)) if isinstance(milestones, tuple) else []
    if any(unit == other and first > second for (unit, first), (other, second) in pairwise(sizes)):
        text = (
            f"{parse.show(list(milestones))} are out of order. Write numbers without separators, and in rising order."
        )
        block.problems.add(path, text)


def _common_keys(kind: Callable[..., object], block: Block) -> list[str]:
    """Return the block's keys of `COMMON_KEYS` that the class or function does not take itself."""
    signature = arguments_of(kind)
    keys = [key for key in COMMON_KEYS if key in block.entries and key not in signature.defaults]
    if not signature.open:
        return keys
    if not isinstance(kind, type):
        return []
    # Durations are not in steps yet, so for the trial any small number stands for each.
    arguments: dict[str, Any] = dict.fromkeys(signature.required, 2)
    for key, value in block.entries.items():
        if key != "type" and value is not None:
            is_duration = isinstance(value, str) and value[:1].isdigit()
            arguments[key] = 2 if is_duration else value
    others = {key: value for key, value in arguments.items() if key not in keys}
    trials = {key: [{**others, key: arguments.get(key)}, arguments] for key in keys}
    return [key for key in keys if not any(takes_keyword(kind, key, given) for given in trials[key])]


@functools.cache
def _hints() -> dict[str, str]:
    """Return remedies for the keys of other types, which stay behind when a `type` is overridden."""
    owners: dict[str, list[str]] = {}
    for name, kind in _TYPES.items():
        for key in BUILT_IN[kind] if isinstance(kind, str) else arguments_of(kind).defaults:
            owners.setdefault(key, []).append(name)
    return {
        key: f"It belongs to: {', '.join([name for name in names if name in BUILT_IN] or names)}. Remove it."
        for key, names in owners.items()
    }


def _own_keys(kind: str, block: Block) -> dict[str, Any]:
    """Read the keys that every schedule has, and those of the built-in type `kind` if there is one."""
    keys: dict[str, Callable[[Any], Any]] = {**COMMON_KEYS, **BUILT_IN.get(kind, {})}
    block.allow(["type", *keys], f"key of a {kind} schedule", _hints() | IN_SCHEDULES)
    interval = block.get("interval", keys["interval"]) or 1

    def timed(parser: Callable[[object], Any], value: object) -> Any:
        value = parser([*map(fraction, value)] if isinstance(value, list) else fraction(value))
        if interval != 1:
            return value
        return tuple(map(parse.plain_steps, value)) if isinstance(value, tuple) else parse.plain_steps(value)

    fraction = functools.partial(_fraction_of, interval)
    keys |= {key: functools.partial(timed, keys[key]) for key in DURATIONS[1:] if key in keys}
    if kind == "phases":
        keys["phases"] = functools.partial(read_phases, block, functools.partial(timed, parse.duration))
    options = {key: value for key in keys if (value := block.get(key, keys[key])) is not None}

    def fault(key: str, text: str) -> None:
        block.problems.add(block.path_of(key), text)

    for key in ("gamma", "milestones", "phases"):
        if key in keys and not block.has(key):
            fault(key, f"a {kind} schedule needs this key. Give it a value.")
    if not block.has("warmup"):
        for key in options:
            if key.startswith("warmup_") and options[key] != DEFAULTS.get(key):
                fault(key, "does nothing without a warmup. Add its length.")
    for relative, absolute in _EITHER:
        if block.has(absolute) and options.get(relative):
            fault(absolute, f"{block.path_of(relative)} is set too. Keep one of the two.")
    if kind == "geometric" and not (options.get("final_factor") or options.get("final_value")):
        fault("final_value", "a geometric schedule cannot end at 0. Set final_value or final_factor above 0.")
    if kind == "inverse_sqrt" and not block.has("timescale") and parse.is_zero(options.get("warmup", 0)):
        fault("timescale", "inverse_sqrt needs a timescale or a warmup. Set one.")
    return options


def _fraction_of(interval: Duration, value: object) -> object:
    """Give a fraction of an interval its unit: `2.5` under `interval: epoch` becomes `2.5 epochs`."""
    number = parse.as_float(value)
    if interval == 1 or isinstance(interval, parse.Percent) or number is None or parse.number(value).is_integer():
        return value
    count, unit = (interval.count, interval.unit) if isinstance(interval, Amount) else (interval, "step")
    return f"{float(Fraction(str(number)) * count)} {unit}"


def _arguments(kind: Callable[..., object], block: Block) -> dict[str, Any]:
    """Read the arguments of a scheduler, or of a function of the step."""
    owner, signature = dotted_name(kind).rpartition(".")[2], arguments_of(kind)
    is_scheduler = takes_optimizer(kind)
    if is_scheduler:
        _drop_leftovers(block, signature)
    special: list[str] = [key for key in ("schedulers", "lr_lambda", "scale_fn") if key in signature.defaults]
    timed = [key for key in signature.counts if is_scheduler and _holds_unit(block.entries.get(key))]
    options = read_options(block, signature, owner, apart=("type", *special, *timed), hints=_hints())
    for key in special:
        if key == "schedulers" and isinstance(items := block.entries.get(key), list):
            options[key] = tuple(
                _member(owner, item, f"{block.path_of(key)}.{i}", block) for i, item in enumerate(items)
            )
        elif (function := block.get(key, _function)) is not None:
            options[key] = function
    for key in timed:
        is_list = isinstance(block.entries[key], list)
        options[key] = block.get(key, parse.Each(parse.duration) if is_list else parse.duration)
    for key, remedy in {"last_epoch": "Pass start_step to the factory.", "optimizer": "Remove this key."}.items():
        if options.pop(key, -1) != -1:
            block.problems.add(block.path_of(key), f"the factory sets this. {remedy}")
    for key in ("max_lr", "base_lr"):
        if key in options and (value := block.get(key, parse.number)) is not None:
            options[key] = value
    return options


def _holds_unit(value: object) -> bool:
    return any(map(parse.has_unit, value if isinstance(value, list) else [value]))


def _drop_leftovers(block: Block, signature: Signature) -> None:
    """Remove the keys that pasted blocks hold, and that mean nothing to the class."""
    if not block.has("optimizer"):
        block.entries.pop("optimizer", None)
    if "verbose" in block.entries and "verbose" not in signature.defaults and not signature.open:
        del block.entries["verbose"]


def _function(value: object) -> Any:
    return locate(nested_target(value) if isinstance(value, dict) else value, {})


def _member(owner: str, item: object, path: str, outer: Block) -> Schedule | None:
    inner = read_schedule(typed_block(item, path, outer.problems))
    if inner and not inner.is_scheduler:
        outer.problems.add(path, f"{owner} takes torch schedulers only. Name one.")
    elif inner and inner.beside:
        outer.problems.add(
            inner.path_of(inner.beside[0][0]), f"holds for a whole schedule. Move it up to {outer.path}."
        )
    return inner


# The `phases` of a schedule.


_PHASE_TYPES = (*(name for name, keys in BUILT_IN.items() if "decay" in keys), "constant")
_ENDS = ("to", "to_value")
PHASE_KEYS = {
    "type": Key(parse.OneOf(*_PHASE_TYPES), "The curve from the phase's start to its end. `constant` keeps the start."),
    "until": Key(
        parse.duration,
        "The phase's end, counted from step 0. That step belongs to the next phase. The last phase may go without.",
    ),
    "from": Key(parse.number, "The start, as a factor of the base value. Left out, the end of the phase before, or 1."),
    "from_value": Key(parse.number, "The start, as an absolute value."),
    "to": Key(parse.number, "The end, as a factor of the base value."),
    "to_value": Key(parse.number, "The end, as an absolute value."),
    "power": Key(parse.positive, "The exponent of `poly`.", 1.0),
}


def read_phases(schedule: Block, until: Callable[[Any], Duration], value: object) -> dict[str, dict[str, Any]]:
    """Return each phase's keys, by its name. One that is null is left out."""
    if not isinstance(value, dict) or not any(value.values()):
        raise Invalid(f"found {parse.show(value)}. Write a mapping from names to phases, such as {{rise: {{...}}}}.")
    path, problems = schedule.path_of("phases"), schedule.problems
    blocks = {str(name): Block(item, f"{path}.{name}", problems) for name, item in value.items() if item is not None}
    if len(open_ended := [name for name, block in blocks.items() if not block.has("until")]) > 1:
        problems.add(path, f"{' and '.join(open_ended)} have no until, and only the last phase may go without. Add it.")
    return {name: phase for name, block in blocks.items() if (phase := _read_phase(block, until))}


def _read_phase(block: Block, until: Callable[[Any], Duration]) -> dict[str, Any] | None:
    def fault(key: str, text: str) -> None:
        block.problems.add(block.path_of(key), text)

    if not block.has("type"):
        fault("type", f"is missing. Write one of: {', '.join(_PHASE_TYPES)}.")
    if (kind := block.get("type", PHASE_KEYS["type"])) is None:
        return None
    keys: dict[str, Callable[[Any], Any]] = {**PHASE_KEYS, "until": until}
    if kind == "constant":
        del keys["to"], keys["to_value"]
    if kind != "poly":
        del keys["power"]
    hints = {"power": "It belongs to poly. Remove it.", **dict.fromkeys(_ENDS, "It keeps its start. Write from.")}
    block.allow(keys, f"key of a {kind} phase", hints)
    for key in ("from", "to"):
        if block.has(key) and block.has(f"{key}_value"):
            fault(f"{key}_value", f"{block.path_of(key)} is set too. Keep one of the two.")
    if kind != "constant" and not any(map(block.has, _ENDS)):
        fault("to", f"a {kind} phase needs an end. Set to, a factor of the base value, or to_value.")
    return {key: value for key in keys if (value := block.get(key, keys[key])) is not None}

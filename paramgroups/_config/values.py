"""Turns a config into plain data, and parses its single values."""

from __future__ import annotations

import dataclasses
import enum
import math
import numbers
import re
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeVar

import torch
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from .._errors import Problems, config_error, suggest

MAX_DEPTH = 32
MAX_VALUES = 100_000
# Blocks whose values go to other people's code, and the keys in them that hold more of our config.
_FOREIGN = ("optimizer", "schedule", "weight_decay_schedule", "momentum_schedule", "group_options")
_OURS_AGAIN = ("phases", "scheduler", "schedulers", "optimizer", "base_optimizer")

KeyPath = tuple[Any, ...]


def join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def is_config(value: object) -> bool:
    """Return whether the value is a mapping, or a dataclass that is nothing but data."""
    return isinstance(value, Mapping) or (dataclasses.is_dataclass(value) and not callable(value))


def _within_block(keys: KeyPath) -> KeyPath:
    """Return the keys from the name of an optimizer's or a schedule's block on, or none outside such a block."""
    keys = keys[2:] if keys[:1] == ("groups",) else keys
    return keys if keys and keys[0] in _FOREIGN else ()


def to_plain(config: object, problems: Problems, root: str = "") -> Any:
    """Return a deep copy with interpolations resolved. With a `root`, it holds options for other people's code."""
    count = 0

    def convert(value: Any, path: str, keys: KeyPath) -> object:
        nonlocal count
        count += 1
        if len(keys) > MAX_DEPTH:
            raise config_error([(path, f"nested more than {MAX_DEPTH} deep. Does the config contain itself?")])
        if count > MAX_VALUES:
            raise config_error([(path, f"the config holds more than {MAX_VALUES:,} values. Use globs, not lists.")])
        if is_config(value) and not isinstance(value, Mapping) and not root:
            inside = _within_block(keys)[1:]
            if not inside or inside[0] in _OURS_AGAIN or hasattr(value, "_target_"):
                value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            return {key: item(value, key, path, keys) for key in value}
        if isinstance(value, (list, tuple, range)) or OmegaConf.is_config(value):
            return [item(value, index, path, keys) for index in range(len(value))]
        return value

    def item(container: Any, key: object, path: str, keys: KeyPath) -> object:
        # A structured config of a torch class leaves these open, for the caller to pass.
        is_for_us = key in ("params", "optimizer") and bool(_within_block(keys))
        try:
            value = container[key]
        except OmegaConfBaseException as error:
            if not (is_for_us and isinstance(error, MissingMandatoryValue)):
                problems.add(join(path, key), f"{str(error).splitlines()[0]}. Give it a value.")
            return None
        if is_for_us and isinstance(value, str) and value == MISSING:
            return None
        return convert(value, join(path, key), (*keys, key))

    return convert(config, root, ())


# Parsers for single values, and a reader that applies them to a mapping's keys.


T = TypeVar("T")

_repr = reprlib.Repr()
_repr.maxstring = _repr.maxother = 100
show = _repr.repr


class Invalid(Exception):
    """One value is wrong. The reader adds the key's path."""


class Stored(enum.Enum):
    """Which checkpoints have a key. A distributed one loads only if it has every key that the optimizer asks for."""

    ALWAYS = enum.auto()  # with its default where it is left out. No further key can have this.
    IF_SET = enum.auto()
    UNLESS_DISTRIBUTED = enum.auto()  # if set. So a run may set it at any resume.


@dataclass(frozen=True)
class Key:
    """A row in a table of keys. Calling it parses a value."""

    kind: Callable[[Any], Any] | str  # a parser, or the name of a kind of block, which has a reader of its own
    about: str  # what the key means, for the editor and the docs
    default: Any = None
    stored: Stored | None = None  # for a key of a group that acts during the run, and so stands in `configured`
    shown: str = "{name}: {value}"  # its line in the text of a plan
    changes_update: bool = False  # so that `compare` holds it against an optimizer that was built by hand

    def __call__(self, value: object) -> Any:
        assert callable(self.kind)
        return self.kind(value)

    def as_kept(self, parsed: object) -> Any:
        """Return what a group keeps of a parsed value. One that spells out the default counts as left out."""
        value = plain_steps(parsed)
        if value in (None, self.default):
            return self.default if self.stored is Stored.ALWAYS else None
        return value


def as_float(value: object) -> float | None:
    """Return the number that a value holds. Text counts, because PyYAML and `oc.env` deliver 1e-4 as text."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return float(value)
    if isinstance(value, bool) or not isinstance(value, (numbers.Real, str)):
        return None
    try:
        return float(value)
    except (ValueError, OverflowError):
        return None


def number(value: object, *, signed: bool = False) -> float:
    result = as_float(value)
    if result is None:
        comma = isinstance(value, str) and re.match(r"\s*\d+,\d", value)
        remedy = "Write a decimal point, not a comma, and no separators." if comma else "Write a number, such as 1e-4."
        raise Invalid(f"found {show(value)}. {remedy}")
    if not math.isfinite(result) or (result < 0 and not signed):
        raise Invalid(f"found {show(value)}. Write a finite number{'' if signed else ' that is not negative'}.")
    return result


def signed(value: object) -> float:
    return number(value, signed=True)


def positive(value: object) -> float:
    if number(value) == 0:
        raise Invalid("found 0. Write a number above 0.")
    return number(value)


def whole(value: object, *, signed: bool = False) -> int:
    if (as_float(value) is None and "," not in str(value)) or not number(value, signed=signed).is_integer():
        raise Invalid(f"found {show(value)}. Write a whole number.")
    return int(number(value, signed=signed))


def count(value: object) -> int:
    if whole(value) == 0:
        raise Invalid("found 0. Write a whole number above 0.")
    return whole(value)


def boolean(value: object) -> bool:
    if isinstance(value, (bool, str)) and str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    raise Invalid(f"found {show(value)}. Write true or false.")


def text(value: object) -> str:
    """Parse a name or pattern. YAML reads the name of a Sequential's child as a number."""
    if isinstance(value, bool) or not isinstance(value, (str, int)) or not str(value).strip():
        raise Invalid(f"found {show(value)}. Write a name, in quotes if YAML would read it as something else.")
    return str(value)


class OneOf:
    """Parses one of some words, in any letter case."""

    def __init__(self, *choices: str) -> None:
        self.choices = choices

    def __call__(self, value: object) -> str:
        if not isinstance(value, str) or value.lower() not in self.choices:
            raise Invalid(f"found {show(value)}. {suggest(value, self.choices)}")
        return value.lower()


class Each:
    """Parses one value, or a list of them, into a tuple."""

    def __init__(self, parse: Callable[[Any], Any]) -> None:
        self.parse = parse

    def __call__(self, value: object) -> tuple[Any, ...]:
        return tuple(map(self.parse, value if isinstance(value, list) else [value]))


@dataclass(frozen=True)
class Percent:
    # Exact, because 7% of 100 rounds up to 8 in floating point.
    share: Fraction

    def __repr__(self) -> str:
        return f"{float(self.share * 100):g}%"


@dataclass(frozen=True)
class Amount:
    count: Fraction
    unit: str  # step, epoch or token

    def __repr__(self) -> str:
        digits, _, exponent = f"{float(self.count):.11e}".partition("e")
        is_large = self.count >= 10**6
        text = f"{digits.rstrip('0').rstrip('.')}e{int(exponent)}" if is_large else f"{float(self.count):.12g}"
        return f"{text} {self.unit}" if self.count == 1 else f"{text} {self.unit}s"


# A plain number counts steps, or in a schedule its intervals.
Duration = int | Percent | Amount
_WITH_UNIT = re.compile(r"\s*(.*?\d\.?)\s*(%|step|epoch|token)s?\s*", re.IGNORECASE)


def has_unit(value: object) -> bool:
    return isinstance(value, str) and bool(_WITH_UNIT.fullmatch(value))


def duration(value: object) -> Duration:
    if isinstance(value, str) and (found := _WITH_UNIT.fullmatch(value)):
        amount = Fraction(str(number(found[1])))
        if found[2] == "%" and amount > 100:
            raise Invalid(f"found {show(value)}. Write at most 100%, or a number of steps.")
        return Percent(amount / 100) if found[2] == "%" else Amount(amount, found[2].lower())
    steps = as_float(value)
    if steps is not None and 0 < steps < 1:
        raise Invalid(f"found {show(value)}. Write a whole number of steps, or a percentage such as {steps * 100:g}%.")
    if steps is None and "," not in str(value):
        remedy = "Write a whole number of steps, a percentage such as 5%, or a count such as 3 epochs or 2e9 tokens."
        raise Invalid(f"found {show(value)}. {remedy}")
    return whole(value)


def is_zero(value: Duration) -> bool:
    return not (value.share if isinstance(value, Percent) else value.count if isinstance(value, Amount) else value)


def plain_steps(value: object) -> Any:
    """Turn `100 steps` into `100`, for the places where the two mean the same."""
    return math.ceil(value.count) if isinstance(value, Amount) and value.unit == "step" else value


def length(value: object) -> Duration:
    """Parse a duration above 0."""
    if is_zero(result := duration(value)):
        raise Invalid(f"found {show(value)}. Write a duration above 0.")
    return result


def run_length(value: object) -> int | Amount:
    if as_float(value) is None and not has_unit(value) and "," not in str(value):
        raise Invalid(f"found {show(value)}. Write a whole number of steps, or a count such as 3 epochs or 2e9 tokens.")
    if isinstance(result := length(value) if has_unit(value) else count(value), Percent):
        raise Invalid(f"found {show(value)}, but percentages are of this value. Write steps, epochs or tokens.")
    return plain_steps(result)


# The keys, and the factory's arguments, that say how long the run and its units are.
SIZES = {
    "total_steps": Key(run_length, "The length of the run: a number of updates, or such as `90 epochs`."),
    "steps_per_epoch": Key(count, "The updates in an epoch, so after gradient accumulation."),
    "tokens_per_step": Key(count, "The tokens in an update, over all processes."),
}


class Block:
    """A mapping of the config. A key that is null counts as left out, and faults go to `problems`."""

    def __init__(self, entries: object, path: str, problems: Problems) -> None:
        if entries is not None and not isinstance(entries, dict):
            problems.add(path, f"found {show(entries)}. Write a mapping of keys to values.")
            entries = None
        self.entries: dict[Any, Any] = dict(entries or {})
        self.path = path
        self.problems = problems
        self.inherited: dict[Any, str] = {}  # the paths of entries that were written elsewhere

    def copy(self) -> Block:
        block = Block(self.entries, self.path, self.problems)
        block.inherited = dict(self.inherited)
        return block

    def path_of(self, key: object) -> str:
        return self.inherited.get(key) or join(self.path, key)

    def has(self, key: str) -> bool:
        return self.entries.get(key) is not None

    def get(self, key: str, parse: Callable[[Any], T]) -> T | None:
        if not self.has(key):
            return None
        try:
            return parse(self.entries[key])
        except Invalid as error:
            self.problems.add(self.path_of(key), str(error))
            return None

    def read(self, keys: Mapping[str, Key]) -> dict[str, Any]:
        """Parse those of `keys` that hold a single value. One that is left out, or wrong, gives None."""
        return {name: self.get(name, key) for name, key in keys.items() if callable(key.kind)}

    def allow(self, keys: Collection[str], what: str, hints: dict[str, str] | None = None) -> None:
        """Report every key but `keys`. `hints` has remedies for real keys that do not belong here, unless null."""
        for key in self.entries:
            if key in keys or (hints and key in hints and not self.has(key)):
                continue
            if hints and key in hints:
                remedy = hints[key]
            elif not self.has(key) and re.match(r"\d", str(key)):  # {lr: 0,001} reads as two keys
                remedy = "Does it follow a decimal comma? Write a decimal point."
            else:
                remedy = suggest(key, keys)
            self.problems.add(self.path_of(key), f"unknown {what}. {remedy}")

"""What one torch group does to its tensors, read from its dict and from its optimizer."""

from __future__ import annotations

import dis
import inspect
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._classes.mentions import words_in
from .._classes.traits import INNER_KEYS, traits_of
from .._config.settings import IMPLEMENTATION, LABELS
from .._config.typed import REQUIRED, signature_of
from .._memo import by_class
from .._runtime.children import with_wrapped
from .._runtime.values import TorchGroup, is_builtin, key_of, plain

# What schedulers keep in a group.
SCHEDULERS_KEYS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr", "lr_scale")
_NO_OPTIONS = {"params", "lr", "weight_decay", *LABELS, *IMPLEMENTATION, *INNER_KEYS, "defaults"}
_ABSENT = object()


class Link(NamedTuple):
    """One class, which may wrap that of the next link."""

    cls: type
    options: dict[str, Any]  # its constructor's


@dataclass(frozen=True, eq=False)
class Treatment:
    """The values are those before any schedule."""

    chain: tuple[Link, ...]
    lr: float | None
    weight_decay: float
    group_options: dict[str, Any]  # what the class reads from the group, and its constructor does not name
    derived: dict[str, Any]  # the same, where the constructor has put it there
    unread: dict[str, Any]
    default_lr: Any  # what the constructor got

    @property
    def classes(self) -> tuple[type, ...]:
        return tuple(link.cls for link in self.chain)

    @property
    def options(self) -> dict[str, Any]:
        given = {key: value for link in self.chain for key, value in link.options.items()}
        return {**self.derived, **given, **self.group_options}


class Keys(NamedTuple):
    """What a class does with the keys of its groups."""

    named: dict[str, Any]  # by its constructor, with their defaults
    mentioned: set[str]  # in quotes, anywhere in its code
    written: set[str]  # while it trains


@by_class
def keys_of(cls: type) -> Keys:
    written = set()
    for base in (base for base in cls.__mro__ if not base.__module__.startswith("torch.")):
        for name, method in vars(base).items():
            if name not in ("__init__", "__setstate__", "add_param_group") and inspect.isfunction(method):
                pairs = pairwise(dis.get_instructions(inspect.unwrap(method)))
                written |= {a.argval for a, b in pairs if a.opname == "LOAD_CONST" and b.opname == "STORE_SUBSCR"}
    mentioned = {word[1:-1] for word in words_in(cls) if word.startswith("'")}
    return Keys(signature_of(cls).defaults, mentioned, written)


def number(value: Any) -> Any:
    """Turn tensors and numpy values into Python's, without the digits that float32 has added."""
    if isinstance(value, Tensor) and value.numel() == 1 and value.dtype == torch.float32:
        return float(f"{value.item():.7g}")
    if isinstance(value, (list, tuple)):
        return tuple(map(number, value))
    return value.item() if type(value).__module__ == "numpy" and not value.ndim else plain(value)


def read_treatment(cls: type, instance: Any, group: TorchGroup, lr: Any) -> Treatment:
    """Read what an optimizer does to one torch group. `cls` is the user's class, without our subclass."""
    holders = with_wrapped(instance)
    classes = [cls, *map(type, holders[1:])]
    if not inner_key(cls):
        holders, classes = holders[:1], classes[:1]  # it has made the other one itself
    defaults = {key: value for holder in reversed(holders) for key, value in getattr(holder, "defaults", {}).items()}
    written = set().union(*(keys_of(link).written for link in classes))
    values = dict(group)
    if "max_momentum" in group:  # a scheduler cycles it
        written = {*written, key_of(group, "momentum")}
    if instance.state or "max_momentum" in group:  # these have moved, and the defaults still have their start
        values |= {key: defaults[key] for key in written & defaults.keys() - {"weight_decay"}}
    chain = tuple(Link(link, _options(link, holder, values)) for link, holder in zip(classes, holders))

    named = _NO_OPTIONS.union(*(keys_of(link).named for link in classes))
    mentioned = set().union(*(keys_of(link).mentioned for link in classes))
    own, derived, unread = dict[str, Any](), dict[str, Any](), dict[str, Any]()
    for key, value in ((key, number(value)) for key, value in values.items() if key not in named | written):
        if key in defaults and (key in mentioned or not traits_of(cls).ignores_unknown_options):
            (derived if same(value, number(defaults[key])) else own)[key] = value
        elif key in mentioned and key not in SCHEDULERS_KEYS[:-1]:
            own[key] = value
        elif key not in SCHEDULERS_KEYS:
            unread[key] = value
    decay = values.get("weight_decay", getattr(holders[-1], "weight_decay", 0))
    return Treatment(chain, number(lr), number(decay) or 0.0, own, derived, unread, number(defaults.get("lr")))


def _options(cls: type, holder: Any, group: TorchGroup) -> dict[str, Any]:
    """Read a class's options from the group, or else from attributes. One that is in neither has its default."""
    found = {}
    for key, default in keys_of(cls).named.items():
        if key not in _NO_OPTIONS:
            kept = [number(vars(holder).get(name, _ABSENT)) for name in (key, f"_{key}")]
            value = number(group[key]) if key in group else next(filter(is_builtin, kept), number(default))
            if value is not REQUIRED:
                found[key] = value
    return found


def same(a: Any, b: Any) -> bool:
    """Return whether two values are equal, but for the rounding that another order of multiplying gives."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, (int, float)) and isinstance(b, (int, float)):
        return a == b or abs(a - b) <= 1e-9 * max(abs(a), abs(b))
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b)
    return a is b or bool(a == b)


def changed_options(link: Link) -> dict[str, Any]:
    """Return the options that differ from the class's defaults."""
    defaults = keys_of(link.cls).named
    return {key: value for key, value in link.options.items() if not same(value, number(defaults[key]))}


def inner_key(cls: type) -> str:
    """Return the argument through which the class takes another optimizer, or "" if it has none."""
    return next((key for key in INNER_KEYS if key in keys_of(cls).named or key == signature_of(cls).first), "")

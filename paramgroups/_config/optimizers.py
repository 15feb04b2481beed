"""The `optimizer` block."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch.optim import Optimizer

from .._errors import nearest_spelling, some
from . import trials
from .traits import INNER_KEYS, TORCH_OPTIMIZERS, Traits, traits_of
from .typed import IN_OPTIMIZERS, REQUIRED, Signature, locate, read_options, signature_of, typed_block
from .values import Block, Invalid, show

_APART = ("type", "lr", "weight_decay")


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    cls: type[Optimizer]
    options: dict[str, Any]  # those that the config gives, without lr and weight decay
    paths: dict[str, str]  # where each of them was written
    signature: Signature
    inner: OptimizerSettings | None = None  # the optimizer that this class wraps
    inner_key: str = ""  # the argument that takes it

    @property
    def traits(self) -> Traits:
        return traits_of(self.cls)

    @property
    def chain(self) -> list[OptimizerSettings]:
        """This class, and then each one that is wrapped inside it."""
        return [self, *(self.inner.chain if self.inner else ())]

    @property
    def groups_only(self) -> bool:
        """The constructor takes nothing but group dicts, so options go in those and cannot be checked."""
        return not self.signature.defaults and not self.signature.open and not self.inner

    @property
    def given(self) -> dict[str, Any]:
        """The options in the config, with those of a wrapped class."""
        return {**self.options, **(self.inner.given if self.inner else {})}

    @cached_property
    def values(self) -> dict[str, Any]:
        """Every option: as given, or else the class's default."""
        defaults = {key: value for key, value in self.signature.defaults.items() if value is not REQUIRED}
        defaults.pop(self.inner_key, None)
        return {**defaults, **self.options, **(self.inner.values if self.inner else {})}

    def takes(self, key: str) -> bool:
        """Return whether the class has any use for `lr` or `weight_decay`."""
        if self.inner:
            return self.inner.takes(key)
        if key == "lr" and self.values.get(self.traits.ignores_lr_under or ""):
            return False
        drops_others = self.traits.ignores_unknown_options and self.signature.first not in INNER_KEYS
        return key in self.signature.defaults or self.groups_only or (self.signature.open and not drops_others)

    @property
    def needs_lr(self) -> bool:
        """False for a class that takes none, or works one out by itself."""
        if self.inner:
            return self.inner.needs_lr
        # Through `**kwargs` a class may or may not take one, and it will say so itself.
        return self.groups_only or (self.signature.defaults.get("lr") is not None and self.takes("lr"))

    @property
    def momentum(self) -> float | None:
        values = self.values
        momentum: Any = values["betas"][0] if values.get("betas") else values.get("momentum")
        return float(momentum) if hasattr(momentum, "__float__") else None

    @property
    def title(self) -> str:
        return f"{self.cls.__name__} around {self.inner.title}" if self.inner else self.cls.__name__


def optimizer_class(value: object) -> type[Optimizer]:
    cls = locate(value, TORCH_OPTIMIZERS)
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)) or cls is Optimizer:
        raise Invalid(f"found {show(value)}. Name a subclass of torch.optim.Optimizer.")
    if reason := traits_of(cls).refused:
        raise Invalid(f"{cls.__name__} {reason}")
    if (signature := signature_of(cls)).first == "model" or "model" in signature.required:
        raise Invalid(f"{cls.__name__} takes the model itself, and not only its tensors. Construct it by hand.")
    return cls


def read_optimizer(block: Block) -> OptimizerSettings | None:
    cls = block.get("type", optimizer_class) if block.has("type") else torch.optim.Adam
    if cls is None:
        return None
    signature = signature_of(cls)
    block = block.copy()  # groups amend the block as it was written
    if (params := block.entries.pop("params", None)) is not None:
        block.problems.add(block.path_of("params"), _instead_of(params))
    inner_key = _inner_key(signature, block)
    inner = None
    if inner_key and not (inner := read_optimizer(_split_off_inner(block, inner_key, signature))):
        return None
    readable = signature if signature.defaults else Signature("", {}, frozenset(), open=True)
    options = read_options(block, readable, cls.__name__, apart=(*_APART, inner_key), hints=_hints())
    paths = {key: block.path_of(key) for key in options}
    settings = OptimizerSettings(
        cls=cls, options=options, paths=paths, signature=signature, inner=inner, inner_key=inner_key
    )
    for name in signature.required:
        if name not in _APART and not block.has(name):
            block.problems.add(block.path_of(name), f"{cls.__name__} needs this option. Give it a value.")
    if settings.traits.is_torch:
        _try_options(settings, block)
    elif signature.open:
        _check_spare_options(settings, block)
    return settings


def _instead_of(params: object) -> str:
    if isinstance(params, dict):
        return "write these options beside type, and not under a key of their own."
    groups = "For groups, write groups: {NAME: {match: ..., lr: ...}} beside the optimizer block."
    return f"the factory chooses the parameters. Remove this key. {groups}"


@cache
def _hints() -> dict[str, str]:
    """Return remedies for the options of other classes, which stay behind when a `type` is overridden."""
    owners: dict[str, list[str]] = {}
    for name, cls in TORCH_OPTIMIZERS.items():
        for key in signature_of(cls).defaults:
            owners.setdefault(key, []).append(name)
    return {key: f"It belongs to: {some(names, 4)}. Remove it." for key, names in owners.items()} | IN_OPTIMIZERS


def _inner_key(signature: Signature, block: Block) -> str:
    """Return the argument through which this block names a class to wrap, or "" if there is none."""
    for key in INNER_KEYS:
        default = signature.defaults.get(key)
        if isinstance(default, type) and issubclass(default, Optimizer) and not block.has(key):
            block.entries[key] = default
        if block.has(key) and (key == signature.first or key in signature.defaults):
            return key
    return ""


def _split_off_inner(block: Block, key: str, signature: Signature) -> Block:
    """Return the wrapped class's block, and move into it the options that the wrapper does not name."""
    inner = typed_block(block.entries[key], block.path_of(key), block.problems)
    for name in ("lr", "weight_decay"):
        if inner.has(name):
            block.problems.add(inner.path_of(name), "would be ignored here. Move it beside the optimizer block.")
    for name in [name for name in block.entries if name not in (*_APART, key, *signature.defaults)]:
        if (value := block.entries.pop(name)) is not None:
            inner.inherited[name], inner.entries[name] = block.path_of(name), value
    return inner


def _check_spare_options(settings: OptimizerSettings, block: Block) -> None:
    """Refuse options that a class with `**kwargs` accepts and never reads."""
    named = settings.signature.defaults
    drops_others = settings.traits.ignores_unknown_options and settings.signature.first not in INNER_KEYS
    spare = {key: value for key, value in settings.options.items() if key not in named}
    suspects = {key: value for key, value in spare.items() if drops_others or nearest_spelling(key, named)}
    others = {key: value for key, value in settings.options.items() if key not in suspects}

    def make_with(watched: dict[str, Any]) -> trials.Make:
        return lambda params: settings.cls([{"params": group} for group in params], **others, **watched)

    read = trials.keys_looked_up(make_with, suspects) if suspects else set()
    for key in suspects:
        near = nearest_spelling(key, named)
        if near if read is None else key not in read:
            remedy = f'Did you mean "{near}"?' if near else "Remove it."
            remedy += " A key that it does read from its groups goes in group_options."
            block.problems.add(block.path_of(key), f"{settings.cls.__name__} does not read this option. {remedy}")


def _try_options(settings: OptimizerSettings, block: Block) -> None:
    """Construct the class once, because torch checks values only there, and never in a group's dict."""

    def fault(options: dict[str, Any]) -> str | None:
        try:
            settings.cls([torch.zeros(1, 1, device="cpu")], **options)
        except (ValueError, RuntimeError, TypeError) as error:
            return str(error).rstrip(".")
        return None

    if message := fault(settings.options):
        alone = [key for key, value in settings.options.items() if fault({key: value}) == message]
        path = block.path_of(alone[0]) if alone else block.path
        block.problems.add(path, f"{settings.cls.__name__} says: {message}. Correct the value.")

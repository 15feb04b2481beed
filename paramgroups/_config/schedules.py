"""The `schedule`, `weight_decay_schedule` and `momentum_schedule` blocks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim import lr_scheduler

from . import values as parse
from .typed import dotted_name, locate, read_options, signature_of, typed_block
from .values import Block, Invalid

# Which value each block drives.
SCHEDULE_KEYS = {"lr": "schedule", "weight_decay": "weight_decay_schedule", "momentum": "momentum_schedule"}

_Keys = dict[str, Callable[[Any], Any]]
_ANY: _Keys = {
    "warmup": parse.duration,
    "warmup_from": parse.number,
    "warmup_curve": parse.one_of("linear", "sine"),
    "steps": parse.length,
}
_CLOSING: _Keys = {
    **_ANY,
    "decay": parse.duration,
    "final_factor": parse.number,
    "final_value": parse.number,
    "cycles": parse.count,
}
BUILT_IN: dict[str, _Keys] = {
    "linear": _CLOSING,
    "cosine": _CLOSING,
    "sqrt": _CLOSING,
    "poly": {**_CLOSING, "power": parse.positive},
    "geometric": _CLOSING,
    "constant": _ANY,
    "exponential": {**_ANY, "gamma": parse.number, "every": parse.length, "staircase": parse.boolean},
    "inverse_sqrt": {**_ANY, "timescale": parse.length},
    "multistep": {**_ANY, "gamma": parse.number, "milestones": parse.each(parse.duration)},
}
_TYPES = {
    **{name: name for name in BUILT_IN},
    **{name: getattr(lr_scheduler, name) for name in lr_scheduler.__all__ if name != "LRScheduler"},
}
# Arguments of torch's schedulers that come from the group when the block leaves them out.
_SUPPLIED = {lr_scheduler.OneCycleLR: "max_lr", lr_scheduler.CyclicLR: "base_lr"}


@dataclass(frozen=True, kw_only=True, eq=False)
class Schedule:
    type: Any  # a built-in's name, a torch scheduler, or a function of the step
    options: dict[str, Any]
    paths: dict[str, str]  # where each option was written
    path: str

    def path_of(self, key: str) -> str:
        return self.paths.get(key, f"{self.path}.{key}")

    def is_a(self, *classes: Any) -> bool:
        return isinstance(self.type, type) and issubclass(self.type, classes)

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.type, str)

    @property
    def is_closed(self) -> bool:
        """It has a closing phase, and so an end."""
        return self.is_built_in and "decay" in BUILT_IN[self.type]

    @property
    def is_scheduler(self) -> bool:
        return not self.is_built_in and _takes_optimizer(self.type)

    @property
    def is_flat(self) -> bool:
        return self.type == "constant" and not self.options.get("warmup")

    @property
    def lr_argument(self) -> str | None:
        return next((name for cls, name in _SUPPLIED.items() if self.is_a(cls)), None)

    @property
    def may_cycle_momentum(self) -> bool:
        return self.lr_argument is not None and self.options.get("cycle_momentum", True)

    def __repr__(self) -> str:
        """Also what a checkpoint keeps, to tell whether the schedule has changed."""

        def name(value: Any) -> str:
            return dotted_name(value).rpartition(".")[2] if callable(value) else str(value)

        options = ", ".join(f"{key}={name(value)}" for key, value in sorted(self.options.items()))
        return f"{name(self.type)}({options})" if options else name(self.type)


def _takes_optimizer(target: Any) -> bool:
    if isinstance(target, type) and issubclass(target, lr_scheduler.LRScheduler):
        return True
    return signature_of(target).first == "optimizer"


def _schedule_type(value: Any) -> Any:
    if isinstance(value, str) and value.lower() == "wsd":
        raise Invalid("wsd is a preset and not a type. Write {type: linear, warmup: 5%, decay: 20%}.")
    found = locate(value, _TYPES)
    if not (found in tuple(BUILT_IN) or callable(found)):
        raise Invalid(f"found {parse.show(value)}. Name a built-in type, a scheduler class or a function.")
    return found


def read_schedule(block: Block) -> Schedule | None:
    if not block.has("type"):
        if any(map(block.has, block.entries)):
            block.problems.add(block.path, f"has no type, and inherits none. Add one of: {', '.join(BUILT_IN)}.")
        return None
    kind = block.get("type", _schedule_type)
    if kind is None:
        return None
    options = _built_in_options(kind, block) if isinstance(kind, str) else _other_options(kind, block)
    paths = {key: block.path_of(key) for key in options}
    schedule = Schedule(type=kind, options=options, paths=paths, path=block.path)
    if not schedule.is_built_in:
        for name in signature_of(kind).required:
            if not block.has(name) and name not in (schedule.lr_argument, "optimizer"):
                block.problems.add(block.path_of(name), f"{kind.__name__} needs this option. Give it a value.")
    return schedule


def _built_in_options(kind: str, block: Block) -> dict[str, Any]:
    keys = BUILT_IN[kind]
    elsewhere = {
        key: f"It belongs to: {', '.join(name for name in BUILT_IN if key in BUILT_IN[name])}. Remove it."
        for other in BUILT_IN.values()
        for key in other
    }
    block.allow(["type", *keys], f"key of a {kind} schedule", elsewhere)
    options = {key: value for key in keys if (value := block.get(key, keys[key])) is not None}

    def fault(key: str, text: str) -> None:
        block.problems.add(block.path_of(key), text)

    for key in ("gamma", "milestones"):
        if key in keys and not block.has(key):
            fault(key, f"a {kind} schedule needs this key. Give it a value.")
    for key in ("warmup_from", "warmup_curve"):
        if block.has(key) and not block.has("warmup"):
            fault(key, "does nothing without a warmup. Add its length.")
    if block.has("final_factor") and block.has("final_value"):
        fault("final_value", f"{block.path_of('final_factor')} is set too. Keep one of the two.")
    if kind == "geometric" and not (options.get("final_factor") or options.get("final_value")):
        fault("final_value", "a geometric schedule cannot end at 0. Set final_value or final_factor above 0.")
    if kind == "inverse_sqrt" and not (block.has("timescale") or options.get("warmup")):
        fault("timescale", "inverse_sqrt needs a timescale or a warmup. Set one.")
    return options


def _other_options(kind: Any, block: Block) -> dict[str, Any]:
    owner = dotted_name(kind).rpartition(".")[2]
    signature = signature_of(kind)
    apart = ["type", *(key for key in ("schedulers", "lr_lambda", "scale_fn") if key in signature.defaults)]
    if kind is lr_scheduler.ChainedScheduler:
        apart.append("schedulers")
    options = read_options(block, signature, owner, apart=tuple(apart))
    for key in apart[1:]:
        if key == "schedulers" and isinstance(items := block.entries.get(key), list):
            blocks = [typed_block(item, f"{block.path_of(key)}.{i}", block.problems) for i, item in enumerate(items)]
            options[key] = tuple(map(read_schedule, blocks))
            for inner in options[key]:
                if inner and not inner.is_scheduler:
                    block.problems.add(inner.path, f"{owner} takes torch schedulers only. Name one.")
        elif (function := block.get(key, lambda value: locate(value, {}))) is not None:
            options[key] = function
    for key, remedy in {"last_epoch": "Pass start_step to the factory.", "optimizer": "Remove this key."}.items():
        if options.pop(key, -1) != -1:
            block.problems.add(block.path_of(key), f"the factory sets this. {remedy}")
    for key in ("max_lr", "base_lr"):
        if key in options and (value := block.get(key, parse.number)) is not None:
            options[key] = value
    return options

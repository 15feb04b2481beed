"""What a `schedule`, `weight_decay_schedule` or `momentum_schedule` block says."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.optim import lr_scheduler

from . import values as parse
from .typed import Signature, dotted_name, signature_of
from .values import Amount, Duration, Percent

# Which value each block drives.
SCHEDULE_KEYS = {"lr": "schedule", "weight_decay": "weight_decay_schedule", "momentum": "momentum_schedule"}


def schedule_key(what: str) -> str:
    """Return the key of the config whose schedule drives `what`, which may be any option."""
    return SCHEDULE_KEYS.get(what, f"option_schedules.{what}")


Keys = dict[str, Callable[[Any], Any]]


def _interval(value: Any) -> Duration:
    if isinstance(value, str) and value.strip().lower().removesuffix("s") in ("step", "epoch"):
        value = f"1 {value}"
    elif isinstance(value, str) and not value.strip()[:1].isdigit():
        raise parse.Invalid(f"found {parse.show(value)}. Write step, epoch or a whole number of steps.")
    return parse.plain_steps(parse.length(value))


# The keys that hold for every type: when the curve is read, and the warm-up in front of it.
ENVELOPE: Keys = {
    "interval": _interval,
    "offset": parse.duration,
    "steps": parse.length,
    "warmup": parse.duration,
    "warmup_from": parse.number,
    "warmup_from_value": parse.number,
    "warmup_curve": parse.one_of("linear", "sine"),
    "warmup_mode": parse.one_of("before", "replace", "blend", "multiply"),
    "warmup_offset": parse.duration,
}
_CLOSING: Keys = {
    "decay": parse.duration,
    "final_factor": parse.number,
    "final_value": parse.number,
    "cycles": parse.count,
}
# Each type's own keys.
BUILT_IN: dict[str, Keys] = {
    "linear": _CLOSING,
    "cosine": _CLOSING,
    "sqrt": _CLOSING,
    "poly": {**_CLOSING, "power": parse.positive},
    "geometric": _CLOSING,
    "constant": {},
    "exponential": {"gamma": parse.number, "every": parse.length, "staircase": parse.boolean},
    "inverse_sqrt": {"timescale": parse.length},
    "multistep": {"gamma": parse.number, "milestones": parse.each(parse.duration)},
    "phases": {"phases": dict},
}
DURATIONS = ("interval", "steps", "offset", "warmup", "warmup_offset", "decay", "every", "timescale", "milestones")
# What a key means when it is left out.
DEFAULTS = {
    **dict.fromkeys(("offset", "warmup", "warmup_offset"), 0),
    **dict.fromkeys(("warmup_from", "final_factor", "final_value"), 0.0),
    **dict.fromkeys(("interval", "cycles", "every"), 1),
    **{"warmup_curve": "linear", "warmup_mode": "before", "power": 1.0, "staircase": False},
}
# Absolute rates in a schedule: those that replace a group's lr, and those that it decays to.
PEAKS = ("max_lr", "base_lr")
FLOORS = ("final_value", "eta_min", "min_lr", "lr_min")
# Arguments of torch's schedulers that come from the group when the block leaves them out.
_SUPPLIED = {lr_scheduler.OneCycleLR: "max_lr", lr_scheduler.CyclicLR: "base_lr"}


@dataclass(frozen=True, kw_only=True, eq=False)
class Schedule:
    type: Any  # a built-in's name, a torch scheduler, or a function of the step
    options: dict[str, Any]  # all keys of a built-in type, or the arguments of any other
    paths: dict[str, str]  # where each key was written
    path: str
    beside: tuple[tuple[str, Any], ...] = ()  # the envelope's keys, beside a type that is not built in
    for_lightning: tuple[tuple[str, str], ...] = ()  # `monitor`, `name` and `unit`, from a block in Lightning's form

    def path_of(self, key: str) -> str:
        return self.paths.get(key, f"{self.path}.{key}")

    def is_a(self, *classes: Any) -> bool:
        return isinstance(self.type, type) and issubclass(self.type, classes)

    @property
    def own(self) -> dict[str, Any]:
        """The keys whose meaning is ours."""
        return self.options if self.is_built_in else dict(self.beside)

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.type, str)

    @property
    def is_closed(self) -> bool:
        """It has a closing phase that ends with the run."""
        if self.type == "phases":
            return any("until" not in phase and phase["type"] != "constant" for phase in self.phases.values())
        return self.is_built_in and "decay" in BUILT_IN[self.type]

    @property
    def is_scheduler(self) -> bool:
        return not self.is_built_in and takes_optimizer(self.type)

    @property
    def is_flat(self) -> bool:
        return self.type == "constant" and not self.options.get("warmup")

    @property
    def phases(self) -> dict[str, dict[str, Any]]:
        return self.options["phases"] if self.type == "phases" else {}

    @property
    def inner(self) -> tuple[Schedule, ...]:
        """The members of a SequentialLR or a ChainedScheduler."""
        return tuple(item for item in self.options.get("schedulers", ()) if isinstance(item, Schedule))

    @property
    def lr_argument(self) -> str | None:
        return next((name for cls, name in _SUPPLIED.items() if self.is_a(cls)), None)

    @property
    def may_cycle_momentum(self) -> bool:
        return self.lr_argument is not None and self.options.get("cycle_momentum", True)

    @property
    def from_run(self) -> dict[str, str]:
        """The arguments that the block leaves to us, each with the size that fills it in."""
        if not self.is_scheduler:
            return {}
        open_ = {*arguments_of(self.type).required, *(key for key, value in self.options.items() if value == -1)}
        given = {key for key, value in self.options.items() if value != -1}
        if self.is_a(lr_scheduler.OneCycleLR) and "total_steps" not in given:
            open_.add("steps_per_epoch" if "epochs" in given else "total_steps")
            open_.discard("total_steps" if "epochs" in given else "steps_per_epoch")
        return {key: size for key, size in FROM_RUN.items() if key in open_ - given}

    def durations(self) -> Iterator[tuple[str, Any]]:
        """Each key that holds a duration or a tuple of them, by its path within the block. `interval` comes first."""
        own = self.own
        yield from ((key, own[key]) for key in DURATIONS if key in own)
        yield from ((f"phases.{name}.until", phase["until"]) for name, phase in self.phases.items() if "until" in phase)
        for key, value in self.options.items() if not self.is_built_in else ():
            if any(isinstance(item, (Amount, Percent)) for item in (value if isinstance(value, tuple) else [value])):
                yield key, value
        for index, inner in enumerate(self.inner):
            yield from ((f"schedulers.{index}.{key}", value) for key, value in inner.durations())

    def floors(self) -> Iterator[tuple[str, float]]:
        """The absolute values that the curve goes to, each by its path within the block."""
        yield from ((key, self.options[key]) for key in FLOORS if isinstance(self.options.get(key), (int, float)))
        for name, phase in self.phases.items():
            yield from ((f"phases.{name}.{key}", phase[key]) for key in ("from_value", "to_value") if key in phase)

    def __repr__(self) -> str:
        """Also what a checkpoint keeps, to tell whether the schedule has changed."""
        options = {**self.options, **dict(self.beside)}
        if self.phases:
            options["phases"] = ", ".join(
                f"{name}: {_call(phase['type'], {key: item for key, item in phase.items() if key != 'type'})}"
                for name, phase in self.phases.items()
            ).join("[]")
        return _call(self.type, options)


# Arguments that training scripts fill in from their data, and the size that each of them is.
FROM_RUN = {"total_steps": "total_steps", "num_training_steps": "total_steps", "steps_per_epoch": "steps_per_epoch"}


def _name(value: Any) -> str:
    if written := getattr(value, "_written_as", None):
        return _call(*written)
    return dotted_name(value).rpartition(".")[2] if callable(value) else str(value)


def _call(target: Any, options: dict[str, Any]) -> str:
    listed = ", ".join(f"{key}={_name(value)}" for key, value in sorted(options.items()))
    return f"{_name(target)}({listed})" if listed else _name(target)


def takes_optimizer(target: Any) -> bool:
    if isinstance(target, type) and issubclass(target, lr_scheduler.LRScheduler):
        return True
    signature = signature_of(target)
    return "optimizer" in (signature.first, *signature.required)


def arguments_of(target: Any) -> Signature:
    """What a block may give a scheduler or a function of the step."""
    return signature_of(target, supplied="optimizer" if takes_optimizer(target) else "")

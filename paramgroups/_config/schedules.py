"""What a `schedule`, `weight_decay_schedule` or `momentum_schedule` block says."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.optim import lr_scheduler

from . import values as parse
from .typed import Signature, dotted_name, signature_of
from .values import Amount, Duration, Key, Percent

# Which value each block drives.
SCHEDULE_KEYS = {"lr": "schedule", "weight_decay": "weight_decay_schedule", "momentum": "momentum_schedule"}


def schedule_key(what: str) -> str:
    """Return the key of the config whose schedule drives `what`, which may be any option."""
    return SCHEDULE_KEYS.get(what, f"option_schedules.{what}")


def interval(value: object) -> Duration:
    if isinstance(value, str) and value.strip().lower().removesuffix("s") in ("step", "epoch"):
        value = f"1 {value}"
    elif isinstance(value, str) and not value.strip()[:1].isdigit():
        raise parse.Invalid(f"found {parse.show(value)}. Write step, epoch or a whole number of steps.")
    return parse.plain_steps(parse.length(value))


THAW = "thaw"


def start(value: object) -> Duration | str:
    if isinstance(value, str) and value.strip()[:1].isalpha():
        return parse.OneOf(THAW)(value.strip())
    return parse.duration(value)


# The keys that hold for every type: when the curve is read, and the warm-up in front of it.
COMMON_KEYS = {
    "interval": Key(
        interval,
        "The value moves once in each `step`, `epoch` or other duration. The block's plain numbers count intervals.",
        1,
    ),
    "start": Key(
        start,
        "Where the schedule begins: a duration, or `thaw` for the group's `frozen_until`. Its other durations count "
        "from there, and its percentages are of the rest of the run.",
        0,
    ),
    "offset": Key(parse.duration, "The whole schedule is read this far ahead. OLMo-core's is 1.", 0),
    "steps": Key(parse.length, "Where the curve ends, and its last value is held. Left out, `total_steps`."),
    "warmup": Key(parse.duration, "The duration of the warm-up.", 0),
    "warmup_from": Key(parse.number, "Where the warm-up starts, as a factor of the base value, also above 1.", 0.0),
    "warmup_from_value": Key(parse.number, "Where the warm-up starts, as an absolute value."),
    "warmup_curve": Key(parse.OneOf("linear", "sine"), "`linear`, or `sine` for a quarter wave.", "linear"),
    "warmup_mode": Key(
        parse.OneOf("before", "replace", "blend", "multiply"),
        "How the warm-up meets the curve: `before`, `replace`, `blend` or `multiply`.",
        "before",
    ),
    "warmup_offset": Key(
        parse.duration, "The warm-up alone is read this far ahead. It is 1 in torchtitan, nanochat and OpenCLIP.", 0
    ),
}
_CLOSING = {
    "decay": Key(parse.duration, "The duration of the closing fall. Left out, the whole curve falls."),
    "final_factor": Key(parse.number, "Where the curve ends, as a factor of the base value.", 0.0),
    "final_value": Key(parse.number, "Where the curve ends, as an absolute value.", 0.0),
    "cycles": Key(parse.count, "How many times the fall is run, with a hard restart between.", 1),
}
_GAMMA = Key(parse.number, "The factor by which the value falls.")
# Each type's own keys.
BUILT_IN: dict[str, dict[str, Key]] = {
    "linear": _CLOSING,
    "cosine": _CLOSING,
    "sqrt": _CLOSING,
    "poly": {**_CLOSING, "power": Key(parse.positive, "The exponent of `poly`.", 1.0)},
    "geometric": _CLOSING,
    "constant": {},
    "exponential": {
        "gamma": _GAMMA,
        "every": Key(parse.length, "The duration in which the value falls by `gamma`.", 1),
        "staircase": Key(parse.boolean, "`true` makes the value fall in jumps, one for each `every`.", False),
    },
    "inverse_sqrt": {"timescale": Key(parse.length, "The T in 1 / sqrt(1 + t / T). Left out, the warm-up's duration.")},
    "multistep": {
        "gamma": _GAMMA,
        "milestones": Key(parse.Each(parse.duration), "Where the value falls by `gamma`, counted from step 0."),
    },
    "phases": {"phases": Key("phases", "The phases by name. They run in the order of their `until`.")},
}
DURATIONS = (
    *("interval", "start", "steps", "offset", "warmup", "warmup_offset"),
    *("decay", "every", "timescale", "milestones"),
)
# What a key means when it is left out.
DEFAULTS = {
    name: key.default
    for keys in (COMMON_KEYS, *BUILT_IN.values())
    for name, key in keys.items()
    if key.default is not None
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
    beside: tuple[tuple[str, Any], ...] = ()  # those of `COMMON_KEYS`, beside a type that is not built in
    for_lightning: tuple[tuple[str, str], ...] = ()  # `monitor`, `name` and `unit`, from a block in Lightning's form

    def path_of(self, key: str) -> str:
        return self.paths.get(key, f"{self.path}.{key}")

    def is_a(self, *classes: type) -> bool:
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
        """The schedulers inside a SequentialLR or a ChainedScheduler."""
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
        # A function that chooses a scheduler by name has None there, since only some need the length.
        if "name" in self.options and arguments_of(self.type).defaults.get("num_training_steps", 0) is None:
            open_.update([] if self.options["name"] in _OPEN_ENDED else ["num_training_steps"])
        given = {key for key, value in self.options.items() if value != -1}
        if self.is_a(lr_scheduler.OneCycleLR) and "total_steps" not in given:
            open_.add("steps_per_epoch" if "epochs" in given else "total_steps")
            open_.discard("total_steps" if "epochs" in given else "steps_per_epoch")
        return {key: size for key, size in FROM_RUN.items() if key in open_ - given}

    def durations(self) -> Iterator[tuple[str, Any]]:
        """Yield each key that holds a duration or a tuple of them, by its path within the block.

        `interval` comes first, and then `start` and `steps`, on which the others depend.
        """
        our_keys = self.own
        yield from ((key, our_keys[key]) for key in DURATIONS if key in our_keys)
        yield from ((f"phases.{name}.until", phase["until"]) for name, phase in self.phases.items() if "until" in phase)
        if not self.is_built_in:
            for key, value in self.options.items():
                if any(
                    isinstance(item, (Amount, Percent)) for item in (value if isinstance(value, tuple) else [value])
                ):
                    yield key, value
        for index, inner in enumerate(self.inner):
            yield from ((f"schedulers.{index}.{key}", value) for key, value in inner.durations())

    def floors(self) -> Iterator[tuple[str, float]]:
        """Yield the absolute values that the curve goes to, each by its path within the block."""
        yield from ((key, self.options[key]) for key in FLOORS if isinstance(self.options.get(key), (int, float)))
        for name, phase in self.phases.items():
            yield from ((f"phases.{name}.{key}", phase[key]) for key in ("from_value", "to_value") if key in phase)

    def __repr__(self) -> str:
        """Describe the schedule. A checkpoint keeps this text, to tell whether the schedule has changed."""
        options = {**self.options, **dict(self.beside)}
        if self.phases:
            options["phases"] = ", ".join(
                f"{name}: {_call(phase['type'], {key: item for key, item in phase.items() if key != 'type'})}"
                for name, phase in self.phases.items()
            ).join("[]")
        return _call(self.type, options)


# The names for which `get_scheduler` of transformers and diffusers needs no length.
_OPEN_ENDED = ("constant", "constant_with_warmup", "piecewise_constant", "inverse_sqrt", "reduce_lr_on_plateau")
# Arguments that training scripts fill in from their data, and the size that each of them is.
FROM_RUN = {"total_steps": "total_steps", "num_training_steps": "total_steps", "steps_per_epoch": "steps_per_epoch"}


def _name(value: object) -> str:
    if written := getattr(value, "_written_as", None):
        return _call(*written)
    return dotted_name(value).rpartition(".")[2] if callable(value) else str(value)


def _call(target: object, options: dict[str, Any]) -> str:
    listed = ", ".join(f"{key}={_name(value)}" for key, value in sorted(options.items()))
    return f"{_name(target)}({listed})" if listed else _name(target)


def takes_optimizer(target: Callable[..., object]) -> bool:
    if isinstance(target, type) and issubclass(target, lr_scheduler.LRScheduler):
        return True
    signature = signature_of(target)
    return "optimizer" in (signature.first, *signature.required)


def arguments_of(target: Callable[..., object]) -> Signature:
    """Return what a block may give a scheduler or a function of the step."""
    return signature_of(target, supplied="optimizer" if takes_optimizer(target) else "")

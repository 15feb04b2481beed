"""Works out each torch group's schedule, and checks it against the scheduler's own values."""

from __future__ import annotations

import copy
import functools
import inspect
import math
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import numpy.typing as npt
from torch import Tensor
from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from .._config.read_schedule import read_schedule
from .._config.schedules import arguments_of
from .._config.typed import REQUIRED, dotted_name
from .._config.values import Block
from .._errors import Problems, warn
from .._planning.data import PlanData
from .._runtime.groups import base_rate, get_value, is_builtin
from .._runtime.inner import shallow_copy
from .._runtime.scheduler import GroupScheduler, scheduling_of
from .._schedules.curves import TimedCurve, between
from .._schedules.replay import is_plateau
from .._schedules.sizes import Sizes
from .._schedules.timeline import make_tracks
from .._torch import scheduler_arguments
from .._wrappers import innermost
from .compare import Difference
from .infer_groups import ABSOLUTE, public_name
from .observed import ObservedGroup, ObservedOptimizer, as_python, same, tidy

_WITHOUT_END = 1000  # the steps that are checked where nobody says how long the run is
_MOST_VALUES = 2_000_000  # that a scheduler is asked for, where its own class can give the rest


def find_schedules(
    setup: ObservedOptimizer, given: object, total_steps: int | None
) -> tuple[dict[ObservedGroup, ScheduleKeys], int | None]:
    """Return a block for each group whose rate moves, and the length of the run."""
    schedulers = [
        innermost(item) for item in (given if isinstance(given, (list, tuple)) else [given]) if item is not None
    ]
    by_optimizer: dict[int, list[Any]] = {}
    for scheduler in schedulers:
        if not hasattr(scheduler, "optimizer"):
            raise TypeError(f"Expected a scheduler or a list of them, not a {type(scheduler).__name__}.")
        if not isinstance(scheduler, GroupScheduler):  # whose schedules come from a config, and are not read back
            by_optimizer.setdefault(id(innermost(scheduler.optimizer)), []).append(scheduler)
        total_steps = total_steps or length_of(scheduler)
    observed_by_id = {id(observed.group): observed for observed in setup.groups}
    blocks: dict[ObservedGroup, ScheduleKeys] = {}
    for drivers in by_optimizer.values():
        groups = [observed_by_id.get(id(group)) for group in innermost(drivers[0].optimizer).param_groups]
        if not all(groups):
            raise ValueError(f"The {type(drivers[0]).__name__} drives another optimizer. Pass that one too.")
        blocks |= _Driver(drivers, [observed for observed in groups if observed], total_steps).blocks()
    return blocks, total_steps


def differences_in_time(
    setup: ObservedOptimizer, data: PlanData, schedules: dict[ObservedGroup, ScheduleKeys], total_steps: int | None
) -> list[Difference]:
    """Check at some steps that each tensor has got the right schedule. Each schedule itself was checked before."""
    end = total_steps or _WITHOUT_END
    steps = sorted({*range(3), *np.linspace(0, end - 1, 32).astype(int).tolist()} & {*range(end)}) if schedules else []
    ours = list(data.values_over(steps))
    curves: dict[str, list[float]] = {}
    found = []
    for observed in setup.groups:
        block, lr = schedules.get(observed), observed.settings.lr or 0
        if repr(block) not in curves:
            source = block and (sources_of(block, total_steps, {"momentum": 0.9}) or {}).get("lr")
            curves[repr(block)] = [source.at(step) if source else 1.0 for step in steps]
        for name, index in {
            data.planned_group_of[index].name: index for index in observed.indices if index in data.planned_group_of
        }.items():
            pairs = zip(steps, curves[repr(block)], (values[name]["lr"] for values in ours))
            wrong = [
                (step, lr * factor, value) for step, factor, value in pairs if lr and not close(factor, value / lr)
            ]
            found += [Difference(data.names[index], f"lr at step {step}", a, b) for step, a, b in wrong[:1]]
    return found


class _Driver:
    """The schedulers of one optimizer."""

    def __init__(self, schedulers: list[LRScheduler], groups: list[ObservedGroup], total_steps: int | None) -> None:
        self._schedulers, self._groups, self._total = schedulers, groups, total_steps
        self._first, self._title = schedulers[0], " and ".join(type(item).__name__ for item in schedulers)
        self._start = position(self._first)
        self._seen: dict[str, Samples] = {}
        self._known: dict[str, list[tuple[dict[str, Samples], ScheduleKeys]]] = {}  # by the scheduler's own block
        self._has_warned = False

    def blocks(self) -> dict[ObservedGroup, ScheduleKeys]:
        found = {
            observed: self._block(index, observed)
            for index, observed in enumerate(self._groups)
            if observed.indices and observed.settings.lr
        }
        return {observed: block for observed, block in found.items() if block != {"type": "constant"}}

    def _block(self, index: int, observed: ObservedGroup) -> ScheduleKeys:
        base = float(as_python(base_rate(observed.group, getattr(observed.instance, "defaults", {}))))
        blocks = [own_block(scheduler, index, base) for scheduler in self._schedulers]
        pasted = None if None in blocks else blocks[0]
        if pasted and len(blocks) > 1:
            pasted = {"type": "ChainedScheduler", "schedulers": blocks}
        if pasted and is_plateau(self._first):  # its values depend on the metrics, so only its arguments can be checked
            return pasted
        seen = self._rates_of(index, observed, base, whole=pasted is None)
        alike = self._known.setdefault(repr(pasted), [])
        for values, block in alike:
            if values.keys() == seen.keys() and all(
                np.shape(seen[k]) == np.shape(v) and close(seen[k], v).all() for k, v in values.items()
            ):
                return block
        alike.append((seen, block := self._checked(pasted, seen, index, observed, base)))
        return block

    def _rates_of(self, index: int, observed: ObservedGroup, base: float, *, whole: bool) -> dict[str, Samples]:
        """Return a group's values from the scheduler's present step on, with the lr as a multiple of the base."""
        steps = max((self._total or self._start + _WITHOUT_END) + 1 - self._start, 2)
        steps = steps if whole else min(steps, max(_MOST_VALUES // len(self._groups), _WITHOUT_END))
        if len(self._seen.get("lr", ())) < steps - 1:
            self._seen = run_on(self._schedulers, steps)
        rates, scale = self._seen["lr"][:, index] / base, float(observed.settings.lr or 0) / base
        if "lr_scale" in observed.group and hasattr(self._first, "update_groups"):  # timm's apply it
            rates = rates / scale
        elif not close(scale, 1) and not self._has_warned:
            self._has_warned = True
            warn(f"{self._title} does not apply the groups' lr_scale, but the config does, as a part of the rate.")
        return {
            "lr": rates,
            **({"momentum": self._seen["momentum"][:, index]} if "max_momentum" in observed.group else {}),
        }

    def _checked(
        self, pasted: ScheduleKeys | None, seen: dict[str, Samples], index: int, observed: ObservedGroup, base: float
    ) -> ScheduleKeys:
        defaults = {key: value for key, value in observed.options.items() if key in ("betas", "momentum")}
        sources = pasted and sources_of(pasted, self._total, defaults)
        steps = range(self._start, self._start + len(seen["lr"]))
        tolerance = 1e-6 if isinstance(observed.group["lr"], Tensor) else 1e-8  # float32 has rounded where it stands
        if sources and not all(close([sources[k].at(s) for s in steps], seen[k], tolerance).all() for k in seen):
            sources = None
        if self._total and len(seen) == 1:
            curve = None
            if sources:
                curve = np.array([sources["lr"].at(step) for step in range(self._total + 1)])
            elif self._start == 0:
                curve = self._rates_of(index, observed, base, whole=True)["lr"]
            if curve is not None and (built_in := fit(curve, self._total)):
                return built_in
        if pasted and sources:
            return pasted
        if not self._total:
            remedy = "Pass total_steps. The command takes --total-steps."
        elif self._start:
            remedy = "Pass a new one, at step 0."
        else:
            remedy = "Leave it out, and paste its block as schedule."
        raise ValueError(
            f"No built-in schedule gives the rates of {observed.settings.path} under {self._title}, and neither does "
            f"that class when it is built again from its attributes. {remedy}"
        )


# Reads a live scheduler without moving it: its values from here on, and the block that would build it again.


def takes_count(scheduler: LRScheduler) -> bool:
    """Return whether the scheduler is told the step at each call, as timm's are."""
    return hasattr(scheduler, "step_update")


def position(scheduler: LRScheduler) -> int:
    steps = [getattr(scheduler, key, None) for key in ("last_epoch", "last_step")]
    return 0 if takes_count(scheduler) else max(next((step for step in steps if isinstance(step, int)), 0), 0)


def length_of(scheduler: LRScheduler) -> int | None:
    """Return the length of the run, if the scheduler knows it."""
    if isinstance(scheduler, GroupScheduler):
        return scheduling_of(scheduler).schedules.sizes.total_steps
    for function in getattr(scheduler, "lr_lambdas", ()):
        if isinstance(function, functools.partial) and function.keywords.get("num_training_steps"):
            return int(function.keywords["num_training_steps"])
    return None


def run_on(schedulers: list[Any], steps: int) -> dict[str, Samples]:
    """Step copies of the schedulers, and return the lr and the momentum by step and group."""
    optimizer = innermost(schedulers[0].optimizer)
    groups = [
        {key: as_python(value) for key, value in group.items() if key != "params"} for group in optimizer.param_groups
    ]
    twin = shallow_copy(
        optimizer, type(optimizer), param_groups=[{**group, "params": []} for group in groups], state={}
    )
    rates = {
        id(lr): as_python(lr) for scheduler in schedulers for lr in getattr(scheduler, "base_lrs", ())
    }  # no tensors
    copies = copy.deepcopy(schedulers, {id(optimizer): twin, **rates})
    by_step = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the order of the calls
        for step in range(steps):
            try:
                for scheduler in copies:
                    if takes_count(scheduler):
                        scheduler.step(step)
                        scheduler.step_update(step)
                    elif step:
                        scheduler.step()
            except ValueError:  # OneCycleLR, past its end
                break
            by_step.append([[float(get_value(g, what) or 0) for g in twin.param_groups] for what in ("lr", "momentum")])
    for before, after in zip(groups, twin.param_groups):
        moved = [
            key
            for key in before
            if key not in ("lr", "momentum", "betas") and not same(before[key], as_python(after[key]))
        ]
        if moved:
            raise ValueError(f"The scheduler also moves {moved[0]}. Leave it out, and write the schedules by hand.")
    return dict(zip(("lr", "momentum"), np.array(by_step).transpose(1, 0, 2)))


def own_block(scheduler: LRScheduler, index: int, base: float) -> dict[str, Any] | None:
    """Write a scheduler as a block for one group, with rates as multiples of `base`. Return None if that fails."""
    cls, group = type(scheduler), innermost(scheduler.optimizer).param_groups[index]
    known = scheduler_arguments(scheduler, group, index)
    block: ScheduleKeys = {"type": public_name(cls)}
    for key, default in arguments_of(cls).defaults.items():
        if key == "last_epoch":
            continue
        value: Any = known.get(key, getattr(scheduler, key, default))
        if key not in known and isinstance(each := getattr(scheduler, f"{key}s", None), list):
            value = each[index]
        if key == "schedulers":
            value = [own_block(inner, index, base) for inner in value]
        if value is REQUIRED or (key == "schedulers" and None in value):
            return None
        value = sorted(value.elements()) if isinstance(value, Counter) else value
        # Stated even as the default, or a config with a momentum of its own would be warned of the cycle.
        if key == "cycle_momentum" or not same(as_python(value), as_python(default)):
            block[key] = value if key == "schedulers" else _written(value / base if key in ABSOLUTE else value)
    if isinstance(scheduler, (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)):  # the factory gives it the group's lr
        del block["max_lr" if isinstance(scheduler, lr_scheduler.OneCycleLR) else "base_lr"]
    return block


def _written(value: Any) -> object:
    is_partial = isinstance(value, functools.partial) and isinstance(public_name(value.func), str)
    if is_partial and not value.args and all(map(is_builtin, value.keywords.values())):
        return {"_target_": dotted_name(value.func), "_partial_": True, **value.keywords}
    if inspect.isfunction(value):
        return public_name(value)
    if isinstance(value, (list, tuple)):
        return [_written(item) for item in value]
    return tidy(value, 1e-13) if isinstance(value, float) else value


# Finds the built-in schedule that gives a curve's values.


Samples = npt.NDArray[np.float64]  # multiples of the base rate, by step
ScheduleKeys = dict[str, Any]
_CLOSING = ("linear", "cosine", "sqrt", "geometric")
_MOST_MILESTONES = 32


def close(a: npt.ArrayLike, b: npt.ArrayLike, tolerance: float = 1e-8) -> Any:
    return np.isclose(a, b, rtol=tolerance, atol=1e-11)


def sources_of(block: ScheduleKeys, total_steps: int | None, defaults: dict[str, Any]) -> dict[str, TimedCurve] | None:
    """Return the curves of a schedule block for a base rate of 1, or None if the block is not valid."""
    problems = Problems()
    schedule = read_schedule(Block(block, "schedule", problems))
    if schedule is None or problems.errors:
        return None
    tracks = make_tracks(schedule, "lr", 1.0, defaults, Sizes(total_steps), problems)
    return None if problems.errors or problems.warnings else {what: source for what, (source, _) in tracks.items()}


def fit(curve: Samples, total_steps: int) -> ScheduleKeys | None:
    """Find a built-in schedule with these values. A value past the run's end only hints at the final factor."""
    wanted = curve[:total_steps]
    probes = np.unique(np.linspace(0, len(wanted) - 1, 24).astype(int))
    for block in _guesses(curve, total_steps):
        if all(np.isfinite(value) and value >= 0 for value in block.values() if isinstance(value, float)):
            source = (sources_of(block, total_steps, {}) or {}).get("lr")
            tried = (probes.tolist(), range(len(wanted))) if source else ()  # a few steps first, for speed
            if source and all(close([source.at(step) for step in steps], wanted[list(steps)]).all() for steps in tried):
                return block
    return None


def _guesses(curve: Samples, total: int) -> Iterator[ScheduleKeys]:
    yield from _smooth(curve, total)
    jumps = np.flatnonzero(~close(curve[1:], curve[:-1])) + 1
    if (interval := math.gcd(*jumps.tolist())) > 1 and total % interval == 0:
        yield from ({**block, "interval": interval} for block in _smooth(curve[::interval], total // interval))


def _smooth(curve: Samples, total: int) -> Iterator[ScheduleKeys]:
    for warmup in _warm_ups(curve):
        length = warmup.get("warmup", 0)
        for mode in ("before", "replace", "blend") if length else ("before",):
            start = length if mode == "before" else 0
            for tail in _tails(curve, total, length, start) if length < len(curve) else [{"type": "constant"}]:
                yield {"type": tail["type"], **warmup, **({"warmup_mode": mode} if start < length else {}), **tail}


def _warm_ups(curve: Samples) -> Iterator[ScheduleKeys]:
    if close(curve[0], 1) or len(curve) < 2:
        yield {}
        return
    slope = curve[1] - curve[0]
    bent = np.flatnonzero(~close(curve, curve[0] + slope * np.arange(len(curve))))
    last = int(bent[0]) - 1 if len(bent) else len(curve) - 1
    if close(curve[0], slope):  # it counts from 1
        yield {"warmup": last + 1, "warmup_offset": 1}
    start = {"warmup_from": float(curve[0])} if curve[0] else {}
    yield from ({"warmup": length, **start} for length in (last, last + 1) if length)


def _tails(curve: Samples, total: int, warmup: int, start: int) -> Iterator[ScheduleKeys]:
    """Yield candidate schedules for the steps from `warmup` on, of a curve that counts from `start`."""
    below = np.flatnonzero(~close(curve[warmup:], 1)) + warmup
    if not len(below):
        yield {"type": "constant"}
        return
    first = int(below[0])
    jumps = (np.flatnonzero(~close(curve[warmup + 1 :], curve[warmup:-1])) + warmup + 1).tolist()
    value, since = float(curve[first]), first - start
    if len(jumps) > 1 and value > 0 and since > 0:
        if len(set(np.diff([start, *jumps]))) == 1 and since > 1 and jumps[-1] + since >= total:
            yield {"type": "exponential", "gamma": tidy(value), "every": since, "staircase": True}
        yield {"type": "exponential", "gamma": tidy(value ** (1 / since), 1e-14)}
        if value < 1:
            timescale = round(since / (value**-2 - 1))
            yield {"type": "inverse_sqrt", **({} if timescale == warmup else {"timescale": timescale})}
    if 0 < len(jumps) <= _MOST_MILESTONES and len(jumps) < jumps[-1] - warmup:
        yield {"type": "multistep", "gamma": tidy(value), "milestones": jumps}
    ends = [end for end in dict.fromkeys([total, jumps[-1] if jumps else total, total - 1, total + 1]) if end > first]
    holds = [start] if start < warmup else dict.fromkeys([warmup, max(first - 1, warmup)])
    for end, top in product(ends, holds):
        span = {**({"steps": end} if end != total else {}), **({"decay": end - top} if top != start else {})}
        yield from ({**closing, **span} for closing in _closings(curve, top, end))
        if restarts := int((np.diff(curve[top:end]) > 1e-9).sum()):
            final = {"final_factor": float(curve[end])} if end < len(curve) and curve[end] else {}
            yield from ({"type": kind, **final, "cycles": restarts + 1, **span} for kind in _CLOSING)


def _closings(curve: Samples, top: int, end: int) -> Iterator[ScheduleKeys]:
    """Yield the closing types that could fall from step `top` to `end`, each with the final factor that fits."""
    step = min(end, len(curve) - 1)
    progress, value = (step - top) / (end - top), float(curve[step])

    def keys(kind: str, final: float) -> ScheduleKeys:
        return {"type": kind, **({"final_factor": final} if abs(final) > 1e-11 else {})}

    if progress > 0:
        for kind in _CLOSING[:-1]:
            share = between(kind, 1.0, 0.0, progress, 1.0)
            yield keys(kind, (value - share) / (1 - share))
    if value > 0 and progress > 0:
        yield keys("geometric", value ** (1 / progress))
    middle, final = (top + step) // 2, value if step == end else 0.0
    if top < middle < end and 0 < (share := (float(curve[middle]) - final) / (1 - final or 1)) < 1:
        power = math.log(share) / math.log(1 - (middle - top) / (end - top))
        yield {**keys("poly", final), "power": tidy(power, 1e-8)}

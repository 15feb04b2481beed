"""Works out each torch group's schedule, and checks it against the scheduler's own values."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from .._errors import warn
from .._planning.layout import Layout
from .._runtime.lr_scale import base_rate
from .._runtime.scheduler import GroupScheduler
from .._schedules.replay import is_plateau
from .._wrappers import innermost
from .compare import Difference
from .fitting import Curve, Keys, close, fit, sources_of
from .held import Held, number
from .reading import Reading
from .schedulers import length_of, own_block, position, run_on

_WITHOUT_END = 1000  # the steps that are checked where nobody says how long the run is
_MOST_VALUES = 2_000_000  # that a scheduler is asked for, where its own class can give the rest


def find_schedules(reading: Reading, given: Any, total_steps: int | None) -> tuple[dict[Held, Keys], int | None]:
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
    held_by = {id(held.group): held for held in reading.groups}
    blocks: dict[Held, Keys] = {}
    for own in by_optimizer.values():
        groups = [held_by.get(id(group)) for group in innermost(own[0].optimizer).param_groups]
        if not all(groups):
            raise ValueError(f"The {type(own[0]).__name__} drives another optimizer. Pass that one too.")
        blocks |= _Driver(own, [held for held in groups if held], total_steps).blocks()
    return blocks, total_steps


def differences_in_time(
    reading: Reading, layout: Layout, schedules: dict[Held, Keys], total_steps: int | None
) -> list[Difference]:
    """Check at some steps that each tensor has got the right schedule. Each schedule itself was checked before."""
    end = total_steps or _WITHOUT_END
    steps = sorted({*range(3), *np.linspace(0, end - 1, 32).astype(int).tolist()} & {*range(end)}) if schedules else []
    ours = list(layout.values_over(steps))
    curves: dict[str, list[float]] = {}
    found = []
    for held in reading.groups:
        block, lr = schedules.get(held), held.settings.lr or 0
        if repr(block) not in curves:
            source = block and (sources_of(block, total_steps, {"momentum": 0.9}) or {}).get("lr")
            curves[repr(block)] = [source.at(step) if source else 1.0 for step in steps]
        for name, row in {layout.subgroup_of[row].name: row for row in held.rows if row in layout.subgroup_of}.items():
            pairs = zip(steps, curves[repr(block)], (values[name]["lr"] for values in ours))
            wrong = [
                (step, lr * factor, value) for step, factor, value in pairs if lr and not close(factor, value / lr)
            ]
            found += [Difference(layout.names[row], f"lr at step {step}", a, b) for step, a, b in wrong[:1]]
    return found


class _Driver:
    """The schedulers of one optimizer."""

    def __init__(self, schedulers: list[Any], groups: list[Held], total_steps: int | None) -> None:
        self._schedulers, self._groups, self._total = schedulers, groups, total_steps
        self._first, self._title = schedulers[0], " and ".join(type(item).__name__ for item in schedulers)
        self._start = position(self._first)
        self._seen: dict[str, Curve] = {}
        self._known: dict[str, list[tuple[dict[str, Curve], Keys]]] = {}  # by the scheduler's own block
        self._has_warned = False

    def blocks(self) -> dict[Held, Keys]:
        found = {
            held: self._block(index, held) for index, held in enumerate(self._groups) if held.rows and held.settings.lr
        }
        return {held: block for held, block in found.items() if block != {"type": "constant"}}

    def _block(self, index: int, held: Held) -> Keys:
        base = float(number(base_rate(held.group, getattr(held.instance, "defaults", {}))))
        blocks = [own_block(scheduler, index, base) for scheduler in self._schedulers]
        own = None if None in blocks else blocks[0]
        if own and len(blocks) > 1:
            own = {"type": "ChainedScheduler", "schedulers": blocks}
        if own and is_plateau(self._first):  # its values depend on the metrics, so only its arguments can be checked
            return own
        seen = self._rates_of(index, held, base, whole=own is None)
        alike = self._known.setdefault(repr(own), [])
        for values, block in alike:
            if values.keys() == seen.keys() and all(
                np.shape(seen[k]) == np.shape(v) and close(seen[k], v).all() for k, v in values.items()
            ):
                return block
        alike.append((seen, block := self._checked(own, seen, index, held, base)))
        return block

    def _rates_of(self, index: int, held: Held, base: float, *, whole: bool) -> dict[str, Curve]:
        """Return a group's values from the scheduler's present step on, with the lr as a multiple of the base."""
        steps = max((self._total or self._start + _WITHOUT_END) + 1 - self._start, 2)
        steps = steps if whole else min(steps, max(_MOST_VALUES // len(self._groups), _WITHOUT_END))
        if len(self._seen.get("lr", ())) < steps - 1:
            self._seen = run_on(self._schedulers, steps)
        rates, scale = self._seen["lr"][:, index] / base, float(held.settings.lr or 0) / base
        if "lr_scale" in held.group and hasattr(self._first, "update_groups"):  # timm's apply it
            rates = rates / scale
        elif not close(scale, 1) and not self._has_warned:
            self._has_warned = True
            warn(f"{self._title} does not apply the groups' lr_scale, but the config does, as a part of the rate.")
        return {"lr": rates, **({"momentum": self._seen["momentum"][:, index]} if "max_momentum" in held.group else {})}

    def _checked(self, own: Keys | None, seen: dict[str, Curve], index: int, held: Held, base: float) -> Keys:
        defaults = {key: value for key, value in held.options.items() if key in ("betas", "momentum")}
        sources = own and sources_of(own, self._total, defaults)
        steps = range(self._start, self._start + len(seen["lr"]))
        tolerance = 1e-6 if isinstance(held.group["lr"], Tensor) else 1e-8  # float32 has rounded where it stands
        if sources and not all(close([sources[k].at(s) for s in steps], seen[k], tolerance).all() for k in seen):
            sources = None
        if self._total and len(seen) == 1:
            curve = None
            if sources:
                curve = np.array([sources["lr"].at(step) for step in range(self._total + 1)])
            elif self._start == 0:
                curve = self._rates_of(index, held, base, whole=True)["lr"]
            if curve is not None and (built_in := fit(curve, self._total)):
                return built_in
        if own and sources:
            return own
        if not self._total:
            remedy = "Pass total_steps. The command takes --total-steps."
        elif self._start:
            remedy = "Pass a new one, at step 0."
        else:
            remedy = "Leave it out, and paste its block as schedule."
        raise ValueError(
            f"No built-in schedule gives the rates of {held.settings.path} under {self._title}, and neither does that "
            f"class when it is built again from its attributes. {remedy}"
        )

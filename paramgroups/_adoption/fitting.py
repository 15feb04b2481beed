"""Finds the built-in schedule that gives a curve's values."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import numpy.typing as npt

from .._config.read_schedule import read_schedule
from .._config.values import Block
from .._errors import Problems
from .._schedules.curves import between
from .._schedules.sizes import Sizes
from .._schedules.sources import make_tracks
from .._schedules.timed_curve import TimedCurve
from .numbers import tidy

Curve = npt.NDArray[np.float64]  # multiples of the base rate, by step
Keys = dict[str, Any]
_CLOSING = ("linear", "cosine", "sqrt", "geometric")
_MOST_MILESTONES = 32


def close(a: Any, b: Any, tolerance: float = 1e-8) -> Any:
    return np.isclose(a, b, rtol=tolerance, atol=1e-11)


def sources_of(block: Keys, total_steps: int | None, defaults: dict[str, Any]) -> dict[str, TimedCurve] | None:
    """Return the curves of a schedule block for a base rate of 1, or None if the block is not valid."""
    problems = Problems()
    schedule = read_schedule(Block(block, "schedule", problems))
    if schedule is None or problems.errors:
        return None
    tracks = make_tracks(schedule, "lr", 1.0, defaults, Sizes(total_steps), problems)
    return None if problems.errors or problems.warnings else {what: source for what, (source, _) in tracks.items()}


def fit(curve: Curve, total_steps: int) -> Keys | None:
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


def _guesses(curve: Curve, total: int) -> Iterator[Keys]:
    yield from _smooth(curve, total)
    jumps = np.flatnonzero(~close(curve[1:], curve[:-1])) + 1
    if (interval := math.gcd(*jumps.tolist())) > 1 and total % interval == 0:
        yield from ({**block, "interval": interval} for block in _smooth(curve[::interval], total // interval))


def _smooth(curve: Curve, total: int) -> Iterator[Keys]:
    for warmup in _warm_ups(curve):
        length = warmup.get("warmup", 0)
        for mode in ("before", "replace", "blend") if length else ("before",):
            start = length if mode == "before" else 0
            for tail in _tails(curve, total, length, start) if length < len(curve) else [{"type": "constant"}]:
                yield {"type": tail["type"], **warmup, **({"warmup_mode": mode} if start < length else {}), **tail}


def _warm_ups(curve: Curve) -> Iterator[Keys]:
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


def _tails(curve: Curve, total: int, warmup: int, start: int) -> Iterator[Keys]:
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
    for end, held in product(ends, holds):
        span = {**({"steps": end} if end != total else {}), **({"decay": end - held} if held != start else {})}
        yield from ({**closing, **span} for closing in _closings(curve, held, end))
        if restarts := int((np.diff(curve[held:end]) > 1e-9).sum()):
            final = {"final_factor": float(curve[end])} if end < len(curve) and curve[end] else {}
            yield from ({"type": kind, **final, "cycles": restarts + 1, **span} for kind in _CLOSING)


def _closings(curve: Curve, held: int, end: int) -> Iterator[Keys]:
    """Yield the closing types that could fall from step `held` to `end`, each with the final factor that fits."""
    step = min(end, len(curve) - 1)
    progress, value = (step - held) / (end - held), float(curve[step])

    def keys(kind: str, final: float) -> Keys:
        return {"type": kind, **({"final_factor": final} if abs(final) > 1e-11 else {})}

    if progress > 0:
        for kind in _CLOSING[:-1]:
            share = between(kind, 1.0, 0.0, progress, 1.0)
            yield keys(kind, (value - share) / (1 - share))
    if value > 0 and progress > 0:
        yield keys("geometric", value ** (1 / progress))
    middle, final = (held + step) // 2, value if step == end else 0.0
    if held < middle < end and 0 < (share := (float(curve[middle]) - final) / (1 - final or 1)) < 1:
        power = math.log(share) / math.log(1 - (middle - held) / (end - held))
        yield {**keys("poly", final), "power": tidy(power, 1e-8)}

"""Times pieces of work side by side."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

Work = Callable[[], Any]


def seconds(work: Work) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    result = work()  # held, so that freeing it is not timed
    wait()
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def compare(ours: Work, theirs: Work, rounds: int, before: Work = lambda: None) -> tuple[float, float, float]:
    """The median of our time over theirs in neighbouring runs, and each side's median time. `before` is not timed."""
    pairs = []
    gc.collect()
    for index in range(-1, rounds):  # the first round warms up
        times = {}
        for work in (ours, theirs) if index % 2 else (theirs, ours):
            before()
            times[work] = seconds(work)
        pairs.append((times[ours], times[theirs]))
    mine, other = zip(*pairs[1:])
    return statistics.median(a / b for a, b in pairs[1:]), statistics.median(mine), statistics.median(other)


def report(work: str, against: str, measured: tuple[float, float, float], at_most: float | None) -> None:
    ratio, ours, theirs = measured
    verdict = "" if at_most is None else f"{at_most:.2f} {'met' if ratio <= at_most else 'MISSED'}"
    print(f"| {work} | {against} | {_time(ours)} | {_time(theirs)} | {ratio:.2f} | {verdict} |", flush=True)


def _time(value: float) -> str:
    return f"{value * 1e6:.0f} µs" if value < 1e-3 else f"{value * 1e3:.1f} ms"

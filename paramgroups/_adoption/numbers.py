"""Numbers as a person would have written them."""

from __future__ import annotations

from collections.abc import Iterable


def digits(value: float, tolerance: float = 1e-12) -> int:
    """Return how many significant digits the value needs."""
    return next(n for n in range(1, 18) if abs(float(f"{value:.{n}g}") - value) <= tolerance * abs(value))


def tidy(value: float, tolerance: float = 1e-12) -> float:
    """Round off the last digits that arithmetic has left."""
    return float(f"{value:.{digits(value, tolerance)}g}")


def merged(values: Iterable[float]) -> dict[float, float]:
    """Map each value to the shortest among those that differ from it only by rounding."""
    runs: list[list[float]] = []
    for value in sorted(set(values)):
        if runs and value - runs[-1][0] <= 1e-10 * abs(value):
            runs[-1].append(value)
        else:
            runs.append([value])
    return {value: best for run in runs for best in [tidy(min(run, key=digits))] for value in run}

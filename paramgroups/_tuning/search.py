"""Which rates to try next. It knows nothing of models: a point is a power of 2 for each group's configured rate."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

Point = tuple[int, ...]
COARSE, FINE = 2, 1  # factors of 4 and of 2
_FARTHEST = 20  # a factor of a million from the configured rate
_FLAT = 0.005  # scores that differ by a smaller share give no direction
# One group's rate leaves the others' only for a gain of this share. Smaller gains are noise, or do not last.
_WORTHWHILE = 0.015


class Stop(Exception):
    """No further trial may run."""


def trials_needed(groups: int) -> int:
    """Return how many trials a search usually takes."""
    return 7 if groups == 1 else 5 + 5 * groups


class Search:
    """Moves all rates together, and then each by itself, for as long as the score falls."""

    def __init__(self, groups: int, run: Callable[[Point], float]) -> None:
        """Start at the configured rates. `run` returns a trial's score, inf if it diverged, or raises `Stop`."""
        self._run, self._everyone = run, range(groups)
        self.best: Point = (0,) * groups
        self.scores: dict[Point, float] = {}
        self._untrained = math.inf

    def move_together(self, untrained: Callable[[], float]) -> None:
        """Find the best common factor. `untrained` gives the score before any step, once a trial has run."""
        self._try(self.best)
        self._walk(self._everyone, COARSE)
        self._untrained = untrained()
        if self._is_lost():
            self._look_further()

    @property
    def has_learnt(self) -> bool:
        """Whether the best trial is clearly better than no training. If not, low rates win by doing nothing."""
        return self.scores[self.best] < self._untrained - _FLAT * abs(self._untrained) or self._untrained == math.inf

    def move_apart(self) -> None:
        """Move each group's rate by itself, until nothing improves."""
        for stride in (COARSE, FINE):
            for group in self._everyone:
                self._walk([group], stride)
        before = None
        while before != self.best:
            before = self.best
            for groups in (self._everyone, *([group] for group in self._everyone)):
                self._walk(groups, FINE)

    def for_the_whole_run(self, times_longer: float) -> Point:
        """Return the best point, lowered for a run that is so many times longer than a trial.

        Short runs favour high rates. The rate is halved for 8 times the steps, which suited three small tasks.
        A rate stays if no higher one was tried, as it may still be too low.
        """
        halvings = round(math.log2(times_longer) / 3)
        highest = map(max, zip(*self.scores))
        return tuple(power - halvings if power < most else power for power, most in zip(self.best, highest))

    def line_of(self, group: int) -> dict[int, float]:
        """Return scores by this group's power, from trials that differ in nothing else.

        Of several such lines it takes the one that shows most around the best power, and then the latest.
        """
        lines: dict[Point, dict[int, float]] = {}
        for point, score in self.scores.items():
            lines.setdefault(point[:group] + point[group + 1 :], {})[point[group]] = score
        best = self.best[group]

        def sides_shown(line: dict[int, float]) -> tuple[bool, int]:
            return best in line, (min(line) < best) + (max(line) > best)

        return max(reversed(lines.values()), key=sides_shown)

    def _try(self, point: Point, margin: float = 0) -> bool:
        """Return whether the point beats the best so far by more than `margin`, which it then becomes."""
        if max(map(abs, point)) > _FARTHEST:
            return False
        if point not in self.scores:
            self.scores[point] = self._run(point)
        if self.scores[point] + margin < self.scores[self.best]:
            self.best = point
            return True
        return False

    def _walk(self, groups: Sequence[int], stride: int) -> None:
        for signed in (stride, -stride) if self._is_up_likelier(groups) else (-stride, stride):
            start = self.best
            scores = [self.scores[start]]
            while self._try(_moved(self.best, groups, signed), self._margin(groups)):
                scores.append(self.scores[self.best])
                if signed < 0 and len(scores) > 2 and scores[-3] - scores[-1] < _FLAT * abs(scores[-1]):
                    break  # ever lower rates only come ever closer to no training
            if self.best != start:
                return

    def _margin(self, groups: Sequence[int]) -> float:
        best = self.scores[self.best]
        if len(groups) == len(self._everyone) or not math.isfinite(best):
            return 0
        # A score may hold a large constant, so what has been learnt is a limit too.
        return _WORTHWHILE * min(abs(best), abs(self._untrained - best))

    def _is_up_likelier(self, groups: Sequence[int]) -> bool:
        if len(groups) > 1:
            return math.isfinite(self.scores[self.best])
        line, power = self.line_of(groups[0]), self.best[groups[0]]
        return line.get(power + COARSE, -math.inf) <= line.get(power - COARSE, math.inf)

    def _is_lost(self) -> bool:
        """Return whether all trials did harm, or all did the same, as when the rates are far too high or too low."""
        best, worst = min(self.scores.values()), max(self.scores.values())
        return best >= self._untrained + _FLAT * abs(self._untrained) or worst - best <= _FLAT * abs(best)

    def _look_further(self) -> None:
        start = self.best
        for distance in range(2 * COARSE, _FARTHEST + 1, 2 * COARSE):
            for signed in (-distance, distance):
                self._try(_moved(start, self._everyone, signed))
            if self.has_learnt:
                break
        self._walk(self._everyone, COARSE)


def _moved(point: Point, groups: Sequence[int], stride: int) -> Point:
    return tuple(power + stride if group in groups else power for group, power in enumerate(point))

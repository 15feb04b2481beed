"""What `tune` returns."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field

from .._factory import OptimizerFactory, settings_of
from .._report.text import columns, figure, plural, wrap
from .rates import override_for


@dataclass(frozen=True)
class Trial:
    """One short run: each searched group's rate, the steps that it took, and its score, which is inf if it diverged."""

    rates: dict[str, float]
    steps: int
    score: float

    @property
    def diverged(self) -> bool:
        return self.score == math.inf


@dataclass(frozen=True, repr=False)
class TuneResult:
    """The rates that `tune` found. Print it for a table of how much each one mattered.

    Attributes:
        rates: the rate to use for each searched group. It allows for the run being longer than the trials.
        factory: the factory that was given, with those rates.
        trials: every short run in order, each with its `rates`, `steps`, `score` and `diverged`.
    """

    rates: dict[str, float]
    factory: OptimizerFactory
    trials: list[Trial]
    _best: dict[str, float] = field(default_factory=dict)  # the rates that did best in the trials
    _lines: dict[str, dict[float, float]] = field(default_factory=dict)  # scores by rate, where only that one differs
    _notes: list[str] = field(default_factory=list)

    def overrides(self, key: str = "optim") -> list[str]:
        """Return the rates as overrides for Hydra's command line, such as `++optim.groups.head.lr=0.004`.

        Args:
            key: where the factory's settings stand in your config. Pass "" if they stand at its root.
        """
        groups, written = settings_of(self.factory).groups, self.factory.to_config().get("groups") or {}
        as_written = {str(name): name for name in written}  # YAML may have read a name as a number
        prefix = f"{key}." if key else ""
        return [
            override_for(prefix, groups[name], as_written.get(name, name), rate) for name, rate in self.rates.items()
        ]

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the score against each group's rate. It needs matplotlib, which the `plot` extra installs.

        Args:
            path: the file to write. Its ending, such as .png or .svg, decides the format.
        """
        from .plot import plot_search

        ended = [(trial.rates, trial.score) for trial in self.trials if not trial.diverged]
        plot_search(self._best, ended, self._lines, path)

    def __repr__(self) -> str:
        rows, notes = [], []
        for name, rate in self._best.items():
            line = self._lines[name]
            lower, higher = [other for other in line if other < rate], [other for other in line if other > rate]
            sides = _change(line, rate, lower, rate / 4), _change(line, rate, higher, rate * 4)
            rows.append((name, figure(self.trials[0].rates[name]), figure(self.rates[name]), figure(rate), *sides))
            if not lower or not higher:
                untried = "other" if not lower and not higher else "higher" if lower else "lower"
                notes.append(f'"{name}" ended at the edge of the search: no {untried} rate was tried for it alone.')
        table = columns(("group", "was", "lr to use", "best in trials", "score if lower", "if higher"), rows)
        diverged = sum(trial.diverged for trial in self.trials)
        summary = f"{plural(len(self.trials), 'trial')}, of which {diverged} diverged."
        return "\n".join([table, "", *map(wrap, (summary, *notes, *self._notes))])


def _change(line: dict[float, float], best: float, others: list[float], wanted: float) -> str:
    """Say how much the score rose at the tried rate that is nearest to `wanted`."""
    if not others or not math.isfinite(line.get(best, math.inf)):
        return "not tried"
    other = min(others, key=lambda rate: abs(math.log(rate / wanted)))
    rise = line[other] - line[best]
    if rise == math.inf:
        amount = "diverged"
    else:
        amount = f"{rise / abs(line[best]):+.1%}" if abs(rise) < 10 * abs(line[best]) else f"{rise:+.3g}"
    return f"{amount} at {other / best:.0f}x" if other > best else f"{amount} at 1/{best / other:.0f}"

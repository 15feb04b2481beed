"""`tune`: checks its arguments, shares out the budget, and joins the search to the short runs."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from torch import Tensor, nn

from .._config import values as parse
from .._config.read import read_settings
from .._config.schedules import PEAKS
from .._config.settings import Group
from .._engines.fsdp import tree_to_train
from .._errors import ConfigError, Problems, config_error, quiet, suggest, warn
from .._factory import OptimizerFactory, plan_for, settings_of
from .._planner import make_plan
from .._planning.data import PlanData
from .._report.text import columns, figure, plural, printable, wrap
from .._roles.example import Example
from .._traverser import Model, Tree
from .search import Point, Runner, Search, Stop, spread_over, trials_needed

_FEWEST_STEPS = 5  # of a trial
_LONG_TRIALS = 4  # that share the rest of the budget, if short ones learn nothing


def tune(
    model: Model,
    factory: OptimizerFactory,
    loss: Callable[[int], Tensor],
    *,
    total_steps: int | str | None = None,
    score: Callable[[], float | Tensor] | None = None,
    budget: float = 3,
    groups: str | Sequence[str] | None = None,
    steps_per_epoch: int | None = None,
    tokens_per_step: int | None = None,
    example: Example | None = None,
    progress: bool = True,
) -> TuneResult:
    """Find each group's learning rate from short runs, and leave the model as it was.

    Every run starts from the same weights, sees the same batches, and goes through the whole schedule in fewer steps.
    After Ctrl-C it returns the best rates so far.

    Args:
        model: as for calling the factory. It is trained in the mode that it is in.
        factory: its rates are where the search starts. All its other settings stay in force.
        loss: takes a step, from 0 on, and returns the training loss on that step's batch, without calling `backward`.
        total_steps: the length of the real run, unless the config has it.
        score: returns what is to be minimised, such as a validation loss. Left out, it is the late training loss.
        budget: the cost, in whole runs. `loss` is called at most `budget * total_steps` times.
        groups: the groups whose rates are searched. Left out, those of all groups are.
        steps_per_epoch: as for calling the factory.
        tokens_per_step: as for calling the factory.
        example: as for calling the factory.
        progress: show each trial and the time left on stderr.

    >>> import torch
    >>> from paramgroups import OptimizerFactory, tune
    >>> model = torch.nn.ParameterDict({"x": torch.zeros(1)})
    >>> factory = OptimizerFactory(optimizer="SGD", lr=1 / 128)
    >>> result = tune(model, factory, lambda step: (model.x - 1).square().sum(), total_steps=12, progress=False)
    >>> result.overrides("optim")
    ['++optim.groups.default.lr=0.5']
    """
    budget = _check_arguments(factory, loss, score, budget)
    sizes: Any = dict(zip(parse.SIZES, (total_steps, steps_per_epoch, tokens_per_step)))
    tree, data = plan_for(factory, tree_to_train(model), example=example, **sizes)
    whole = _length_of_run(data, tree)
    config = factory.to_config()

    def plan(rates: dict[str, float]) -> PlanData:
        settings = read_settings(with_rates(config, data.settings.groups, rates))
        if settings.on_nonfinite != "skip":  # a trial may diverge
            settings = dataclasses.replace(settings, on_nonfinite=False)
        return make_plan(settings, tree, sizes)

    configured, left_out = choose_groups(data, groups, spread_over(whole, min(whole, 64)), plan)
    most_calls = int(budget * whole)
    steps = spread_over(whole, _length_of_trial(most_calls, whole, len(configured)))
    runner, trials = Runner(model, tree, loss, score, most_calls), list[Trial]()
    notes = [f'"{name}" was left out: {reason}.' for name, reason in left_out.items()]

    def rates_at(point: Point) -> dict[str, float]:
        return {name: rate * 2.0**power for (name, rate), power in zip(configured.items(), point)}

    def run(point: Point) -> float:
        try:
            planned = plan(rates_at(point))
        except ConfigError:  # such as a rate below the schedule's last one
            return math.inf
        value, taken = runner.run(planned, steps)
        trials.append(Trial(rates_at(point), taken, value))
        show(trials[-1])
        return value

    search, is_interrupted = Search(len(configured), run), False
    with contextlib.ExitStack() as stack:
        stack.enter_context(stopping_between_steps(runner))
        stack.callback(runner.restore)
        stack.enter_context(quiet())  # warnings would be about rates that the user never chose
        show = stack.enter_context(showing_progress(runner, progress))
        try:
            search.move_together(runner.untrained_score)
            longer = min(whole, runner.calls_left // _LONG_TRIALS)
            if not search.has_learnt and longer >= 2 * len(steps):
                notes.append(f"Trials of {len(steps):,} steps learnt nothing, so the rest went into longer ones.")
                steps, search = spread_over(whole, longer), Search(len(configured), run)
                search.move_together(runner.untrained_score)
            search.move_apart()
        except Stop:
            notes.append("The budget ended the search. A larger one gives longer trials.")
        except KeyboardInterrupt:
            if not any(map(math.isfinite, search.scores.values())):
                raise
            notes.append("The search was interrupted, and these are the best rates so far.")
            is_interrupted = True
    _check_outcome(trials)

    best, lines = rates_at(search.best), {}
    rates = best if is_interrupted else rates_at(search.for_the_whole_run(whole / len(steps)))
    try:
        plan(rates)
    except ConfigError:  # lower than the schedule allows
        rates = best
    for index, (name, rate) in enumerate(configured.items()):
        lines[name] = {rate * 2.0**power: value for power, value in search.line_of(index).items()}
    notes.append(f"The score went from {figure(trials[0].score)} to {figure(search.scores[search.best])}.")
    if not search.has_learnt:
        rates = configured
        notes.append("No trial did clearly better than no training, so the rates stay as they were. Raise the budget.")
        warn(notes[-1])
    elif len(steps) < whole:
        lowered = ", so the rates to use are lower than the trials' best" if rates != best else ""
        notes.append(
            f"Each trial had {len(steps):,} of the run's {whole:,} steps. Short runs can favour other rates than long "
            f"ones, mostly higher ones{lowered}. Watch the real run."
        )
    tuned = type(factory).from_config(with_rates(config, data.settings.groups, rates))
    return TuneResult(rates, tuned, trials, best, lines, notes)


def _check_arguments(factory: object, loss: object, score: object, budget: object) -> float:
    """Return the budget as a number."""
    problems = Problems()
    if not isinstance(factory, OptimizerFactory):
        problems.add("factory", f"found a {type(factory).__name__}. Pass OptimizerFactory.from_config(config).")
    if not callable(loss) or isinstance(loss, nn.Module):
        problems.add("loss", f"found a {type(loss).__name__}. Pass a function from a step to the loss on its batch.")
    if score is not None and not callable(score):
        problems.add("score", f"found a {type(score).__name__}. Pass a function that returns the number to minimise.")
    if budget is None:
        problems.add("budget", "is None. Pass the number of whole runs that the search may cost.")
    number = parse.Block({"budget": budget}, "", problems).get("budget", parse.positive)
    problems.raise_any()
    assert number
    return number


def _length_of_run(data: PlanData, tree: Tree) -> int:
    problems = Problems()
    if not data.sizes.total_steps:
        problems.add("total_steps", "is missing. Pass the length of the real run, by which the budget is counted.")
    if any(tensor.is_meta for tensor in tree.tensors):
        problems.add("model", "has tensors on the meta device, which cannot train. Give it real weights first.")
    problems.raise_any()
    return data.sizes.total_steps or 0


def _length_of_trial(most_calls: int, whole: int, groups: int) -> int:
    count = trials_needed(groups)
    if most_calls // count < min(_FEWEST_STEPS, whole):
        needed = math.ceil(10 * count * min(_FEWEST_STEPS, whole) / whole) / 10
        text = f"allows {most_calls} steps, which is too few for {count} trials. Raise it to {needed:g} or more"
        raise config_error([("budget", f"{text}, or search fewer groups." if groups > 1 else f"{text}.")])
    return min(whole, most_calls // count)


def _check_outcome(trials: list[Trial]) -> None:
    if not trials:
        text = "ended before the first trial did, since the optimizer calls loss several times a step. Raise it."
        raise config_error([("budget", text)])
    if all(trial.diverged for trial in trials):
        lowest = min(min(trial.rates.values()) for trial in trials)
        text = f"every trial diverged, down to a rate of {figure(lowest)}. Check that loss and score are finite."
        raise config_error([("loss", text)])


# Which groups have a rate to search, and how other rates are written into a config.


def keys_of_rate(group: Group) -> tuple[str, ...]:
    """Return where a group's rate is written. One in an optimizer's or a scheduler's block must be replaced there."""
    source = group.sources.get("lr", "")
    if source.startswith(f"{group.path}."):
        return "groups", group.name, *source.removeprefix(f"{group.path}.").split(".")
    if source.endswith(PEAKS):
        return "groups", group.name, "schedule", source.rpartition(".")[2]
    return "groups", group.name, "lr"


def override_for(prefix: str, group: Group, name: str | int, rate: float) -> str:
    """Return the override that gives a group this rate. `name` is its key in the config, which may be a number."""
    _, _, *inside = keys_of_rate(group)
    if isinstance(name, str) and re.fullmatch(r"[A-Za-z_][\w-]*", name, re.ASCII):
        return f"++{prefix}groups.{name}.{'.'.join(inside)}={rate!r}"
    # Hydra's paths take few characters, and the keys of its mappings some more.
    value: object = rate
    text = repr(rate)
    for key in reversed(inside):
        value, text = {key: value}, f"{{{key}:{text}}}"
    escaped = "".join(f"\\{char}" if char in "\\()[]{}:=, \t" else char for char in str(name))
    override = f"++{prefix}groups={{{escaped}:{text}}}"
    with contextlib.suppress(HydraException):
        if OverridesParser.create().parse_override(override).value() == {name: value}:
            return override
    raise ValueError(f"Hydra's overrides cannot name the group {name!r}. Rename it, or use this result's factory.")


def with_rates(config: Mapping[str, Any], groups: Mapping[str, Group], rates: Mapping[str, float]) -> dict[str, Any]:
    """Return a copy of the config in which these groups have these rates."""
    changed = dict(config)
    for name, rate in rates.items():
        *path, last = keys_of_rate(groups[name])
        block = changed
        for segment in path:
            key = next(
                (key for key in block if str(key) == segment), segment
            )  # YAML reads a name such as 0 as a number
            block[key] = copy.copy(block.get(key) or {})
            block = block[key]
        like = groups[name].lr_like
        block[last] = torch.tensor(rate, dtype=like[0], device=like[1]) if like else rate
    return changed


def choose_groups(
    data: PlanData, asked: str | Sequence[str] | None, steps: list[int], plan: Callable[[dict[str, float]], PlanData]
) -> tuple[dict[str, float], dict[str, str]]:
    """Return the configured rate of each group to search, and for the groups that cannot be searched, why not.

    `plan` gives the plan under other rates, and `steps` are some at which to compare the two.
    """
    known, problems = data.settings.written_groups, Problems()
    origins = {origin.name for group in data.groups for origin in group.origins}
    trained = [name for name in known if name in origins]
    names = trained if asked is None else [asked] if isinstance(asked, str) else list(asked)
    rates, left_out = {}, {}
    for name in names:
        if name not in known:
            problems.add("groups", f'there is no group "{name}". {suggest(name, known)}')
        elif name not in trained:
            left_out[name] = "it has nothing to train"
        elif not (rate := known[name].lr):
            left_out[name] = "it has no rate above 0 to start from"
        elif _has_effect(data, plan, {name: rate}, steps):
            left_out[name] = "it has no lr of its own, and its tensors take theirs from other groups"
        else:
            rates[name] = rate
    for name, rate in list(rates.items()):  # together, since a tag's lr replaces that of the group which it amends
        if not _has_effect(data, plan, {**rates, name: rate / 2}, steps):
            left_out[name] = "its schedule or a tag, and not its lr, decides its rate"
            del rates[name]
    if asked is not None or not rates:
        for name, reason in left_out.items():
            problems.add("groups", f'"{name}" cannot be searched: {reason}. Change its settings, or name other groups.')
    if not names:
        problems.add("groups", "is empty. Name the groups to search, or leave it out.")
    problems.raise_any()
    return rates, left_out


def _has_effect(
    data: PlanData, plan: Callable[[dict[str, float]], PlanData], rates: dict[str, float], steps: list[int]
) -> bool:
    try:
        return list(plan(rates).values_over(steps)) != list(data.values_over(steps))
    except ConfigError:  # the schedule names a rate of its own, which the new one contradicts
        return False


# What `tune` returns.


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
        from .._report.plot import plot_search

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


# What the user sees and can do while the search runs: a progress bar, and Ctrl-C.


@contextlib.contextmanager
def showing_progress(runner: Runner, is_wanted: bool) -> Iterator[Callable[[Trial], None]]:
    """Show a bar on stderr, and yield a function that prints a finished trial. A log file gets those lines alone."""
    from rich import console, progress  # slow to import

    distributed = torch.distributed
    if not is_wanted or (distributed.is_available() and distributed.is_initialized() and distributed.get_rank()):
        yield lambda trial: None
        return
    columns = progress.TextColumn("tune"), progress.BarColumn(), progress.TaskProgressColumn()
    terminal = console.Console(file=sys.stderr, markup=False, highlight=False, soft_wrap=True)
    bar = progress.Progress(
        *columns, progress.TimeRemainingColumn(), console=terminal, transient=True, redirect_stdout=False
    )
    task = bar.add_task("", total=runner.calls_left)
    runner.on_call = lambda: bar.advance(task)

    def show(trial: Trial) -> None:
        rates = ", ".join(f"{printable(name)} {figure(rate)}" for name, rate in trial.rates.items())
        outcome = "diverged" if trial.diverged else f"score {figure(trial.score)}"
        minutes, seconds = divmod(round(bar.tasks[0].time_remaining or 0), 60)
        terminal.print(f"tune: {rates}: {outcome} (up to {minutes}:{seconds:02} left)")

    with bar:
        yield show


@contextlib.contextmanager
def stopping_between_steps(runner: Runner) -> Iterator[None]:
    """Put Ctrl-C off until the end of a backward pass, where all processes can stop. A second one acts at once."""
    is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not is_usual or threading.current_thread() is not threading.main_thread():
        yield
        return

    def note(*_: object) -> None:
        runner.is_interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)

"""`tune`: checks its arguments, shares out the budget, and joins the search to the short runs."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from .._config import values as parse
from .._config.read import read_settings
from .._engines.fsdp import tree_to_train
from .._errors import ConfigError, Problems, config_error, quiet, warn
from .._factory import OptimizerFactory
from .._model.tree import Model, Tree
from .._planning.layout import Layout
from .._planning.planner import make_layout
from .._report.text import figure
from .._roles.example import Example, observed
from .progress import showing_progress, stopping_between_steps
from .rates import choose_groups, with_rates
from .result import Trial, TuneResult
from .search import Point, Search, Stop, trials_needed
from .trial import Runner, spread_over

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
    tree = observed(tree_to_train(model), example)
    layout = factory._layout(tree, total_steps, steps_per_epoch, tokens_per_step)  # noqa: SLF001
    whole = _length_of_run(layout, tree)
    config, sizes = factory.to_config(), dict(zip(parse.SIZES, (total_steps, steps_per_epoch, tokens_per_step)))

    def plan(rates: dict[str, float]) -> Layout:
        settings = read_settings(with_rates(config, layout.settings.groups, rates))
        if settings.on_nonfinite != "skip":  # a trial may diverge
            settings = dataclasses.replace(settings, on_nonfinite=False)
        return make_layout(settings, tree, sizes)

    configured, left_out = choose_groups(layout, groups, spread_over(whole, min(whole, 64)), plan)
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
    tuned = type(factory).from_config(with_rates(config, layout.settings.groups, rates))
    return TuneResult(rates, tuned, trials, best, lines, notes)


def _check_arguments(factory: Any, loss: Any, score: Any, budget: Any) -> float:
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


def _length_of_run(layout: Layout, tree: Tree) -> int:
    problems = Problems()
    if not layout.sizes.total_steps:
        problems.add("total_steps", "is missing. Pass the length of the real run, by which the budget is counted.")
    if any(tensor.is_meta for tensor in tree.tensors):
        problems.add("model", "has tensors on the meta device, which cannot train. Give it real weights first.")
    problems.raise_any()
    return layout.sizes.total_steps or 0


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

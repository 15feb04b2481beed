"""Holds `tune` against the best single rate, and against Optuna at the same cost.

python benchmarks/tuning.py [--seeds N] [TASK ...]

Each method picks rates, and a whole run with those gives the loss on held-out data that is compared.
"""

from __future__ import annotations

import argparse
import copy
import math
import statistics
from typing import Any

import optuna
import peers
import torch
from tuning_tasks import TASKS, Task

from paramgroups import OptimizerFactory, tune

BUDGET = 3  # whole runs. The single rate gets twice as many.
SINGLE_RATES = [3.0**power for power in range(-1, 5)]  # times the configured one


class Runs:
    """Trains by a plain loop, always from the same start."""

    def __init__(self, task: Task) -> None:
        self._task, self._start = task, copy.deepcopy(task.model.state_dict())

    def score(self, rates: dict[str, float], steps: int) -> float:
        task = self._task
        groups: dict[str, Any] = {name: {**task.config["groups"].get(name, {}), "lr": lr} for name, lr in rates.items()}
        optimizer, scheduler = OptimizerFactory(**{**task.config, "groups": groups})(task.model, total_steps=steps)
        torch.manual_seed(0)
        for step in range(steps):
            optimizer.zero_grad()
            task.loss(step).backward()
            optimizer.step()
            scheduler.step()
        with torch.no_grad():
            score = float(task.score())
        task.model.train().load_state_dict(self._start)
        return score if math.isfinite(score) else math.inf


def by_optuna(runs: Runs, task: Task, names: list[str], steps: int, seed: int) -> dict[str, float]:
    """Its default sampler gets trials as short as ours, and a range from a thirtieth to 300 times the rate."""
    lr = task.config["lr"]

    def objective(trial: optuna.Trial) -> float:
        return runs.score({name: trial.suggest_float(name, lr / 30, lr * 300, log=True) for name in names}, steps)

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.enqueue_trial(dict.fromkeys(names, lr))
    study.optimize(objective, n_trials=BUDGET * task.steps // steps)
    return study.best_params


def measure(name: str, seed: int) -> tuple[float, float, float]:
    """Return the final loss with the best single rate, with Optuna's rates and with ours."""
    torch.manual_seed(seed)
    task = TASKS[name](seed)
    task.model.train()
    runs, factory = Runs(task), OptimizerFactory(**task.config)
    ours = tune(task.model, factory, task.loss, score=task.score, total_steps=task.steps, budget=BUDGET, progress=False)
    names = list(ours.rates)
    single = min(runs.score(dict.fromkeys(names, task.config["lr"] * times), task.steps) for times in SINGLE_RATES)
    theirs = by_optuna(runs, task, names, ours.trials[0].steps, seed)
    return single, runs.score(theirs, task.steps), runs.score(ours.rates, task.steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"some of: {', '.join(TASKS)}")
    parser.add_argument("--seeds", type=int, default=3, metavar="N")
    args = parser.parse_args()
    peers.let_torchvision_import()
    torch.set_num_threads(1)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    print("| task | best single rate | Optuna | `tune` | `tune` / single, by seed | `tune` / Optuna, by seed |")
    print("|---" * 6 + "|")
    for name in args.tasks or TASKS:
        losses = [measure(name, seed) for seed in range(args.seeds)]
        means = [f"{statistics.fmean(column):.4g}" for column in zip(*losses)]
        ratios = [", ".join(f"{own[2] / own[other]:.3f}" for own in losses) for other in (0, 1)]
        print(f"| {name} | {' | '.join([*means, *ratios])} |", flush=True)


if __name__ == "__main__":
    main()

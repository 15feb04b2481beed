"""Runs every scheduler that torch, timm, transformers, diffusers and pytorch-optimizer ship, by hand and as a `type`.

Run it in the environment of scripts/benchmark.
"""

from __future__ import annotations

import inspect
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import peers
import torch

from paramgroups import ConfigError, OptimizerFactory

LR, COUNT, INTERVAL = 0.1, 20, 3
# A value for each argument that some scheduler requires, and for a few that bend its curve.
ARGUMENTS: dict[str, Any] = {
    **dict.fromkeys(("T_max", "t_initial", "t_max", "total_steps", "num_training_steps", "num_epochs"), COUNT + 2),
    **dict.fromkeys(("T_0", "step_size", "step_size_up", "first_cycle_steps", "num_stable_steps", "decay_t"), 6),
    **dict.fromkeys(("num_warmup_steps", "warmup_t", "warmup_steps"), 3),
    **{"num_decay_steps": 5, "gamma": 0.8, "decay_rate": 0.5, "milestones": [4, 9], "max_lr": LR, "base_lr": LR / 10},
    **{"lr_lambda": lambda step: 0.9, "patience": 1, "patience_t": 1, "name": "cosine", "step_rules": "1:5,0.1"},
    **{"min_lr": LR / 100, "cycle_min_lr": LR / 10, "cycle_max_lr": LR, "cycle_first_step_size": 6},
}
# Each key of these unequal groups is compared.
Groups = dict[str, dict[str, Any]]
GROUPS: Groups = {
    "first": {"weight_decay": 0.1, "betas": (0.9, 0.99)},
    "second": {"lr": LR / 4, "weight_decay": 0.0, "betas": (0.8, 0.95)},
    "third": {"lr": LR / 2, "weight_decay": 0.2, "betas": (0.7, 0.9)},
}
KEYS = ("lr", "weight_decay", "betas", "eps")
PEAK_OF = {torch.optim.lr_scheduler.OneCycleLR: "max_lr", torch.optim.lr_scheduler.CyclicLR: "base_lr"}


def shipped() -> Iterator[tuple[str, Any]]:
    peers.let_torchvision_import()
    import diffusers.optimization
    import pytorch_optimizer.lr_scheduler
    import timm.scheduler
    import transformers.optimization

    libraries = (timm.scheduler, transformers.optimization, diffusers.optimization, pytorch_optimizer.lr_scheduler)
    seen = set()
    for module in (torch.optim.lr_scheduler, *libraries):
        for name, value in vars(module).items():
            is_code = (inspect.isclass(value) or inspect.isfunction(value)) and not name.startswith("_")
            if is_code and value not in seen and "optimizer" in _parameters(value):
                seen.add(value)
                yield f"{module.__name__}.{name}", value


def _parameters(target: Any) -> Any:
    try:
        return inspect.signature(target).parameters
    except ValueError:
        return {}


def _values(optimizer: Any) -> list[dict[str, Any]]:
    return [{key: group[key] for key in KEYS} for group in optimizer.param_groups]


def by_hand(target: Any, options: dict[str, Any], given: Groups) -> list[Any]:
    groups = [{"params": [torch.ones(1, requires_grad=True)], **own} for own in given.values()]
    optimizer = torch.optim.Adam(groups, LR)
    if peak := PEAK_OF.get(target):  # the factory gives it each group's lr
        options = {**options, peak: [group["lr"] for group in optimizer.param_groups]}
    scheduler, values = target(optimizer=optimizer, **options), []
    scheduler = scheduler[0] if isinstance(scheduler, tuple) else scheduler
    for count in range(1, COUNT + 1):
        values += [_values(optimizer)] * INTERVAL
        optimizer.step()
        if type(scheduler).__module__.startswith("timm"):
            scheduler.step(count, 1.0)
            scheduler.step_update(count)
        else:
            scheduler.step(*[1.0] * ("metrics" in _parameters(scheduler.step)))
    return values


def through_factory(target: Any, options: dict[str, Any], given: Groups) -> list[Any]:
    groups = {
        name: {"lr": own.get("lr"), "weight_decay": own["weight_decay"], "optimizer": {"betas": own["betas"]}}
        for name, own in given.items()
    }
    options = {key: value for key, value in options.items() if key != PEAK_OF.get(target)}
    factory = OptimizerFactory(lr=LR, groups=groups, schedule={"type": target, **options, "interval": INTERVAL})
    model, values = {name: torch.ones(1, requires_grad=True) for name in GROUPS}, []
    optimizer, scheduler = factory(model)
    for step in range(COUNT * INTERVAL):
        values.append(_values(optimizer))
        scheduler.step(1.0)  # most read no metric, and warn
        if step == COUNT:  # the rest of the run is a resumed one
            state, (optimizer, scheduler) = scheduler.state_dict(), factory(model)
            scheduler.load_state_dict(state)
    return values


def outcome(target: Any, groups: Groups = GROUPS) -> str:
    options = {key: value for key, value in ARGUMENTS.items() if key in _parameters(target)}
    if target.__name__ == "MultiStepLRScheduler":
        options["decay_t"] = ARGUMENTS["milestones"]
    if "num_stable_steps" in options:
        options.pop("num_training_steps", None)
    try:
        expected = by_hand(target, options, groups)
    except Exception:
        return "not by hand"
    try:
        return "equal" if through_factory(target, options, groups) == expected else "different"
    except ConfigError as error:
        if "would give one rate" in str(error):
            at_one_rate = {name: {**own, "lr": LR} for name, own in groups.items()}
            return f"refused for groups of different rates, and else {outcome(target, at_one_rate)}"
        return "refused by name"


def main() -> None:
    warnings.simplefilter("ignore")
    outcomes = {name: outcome(target) for name, target in shipped()}
    print(*(f"{name}: {found}" for name, found in outcomes.items() if found != "equal"), sep="\n")
    print(", ".join(f"{count} {found}" for found, count in Counter(outcomes.values()).most_common()))


if __name__ == "__main__":
    main()

"""Checks of values that are each valid, but wrong together."""

from __future__ import annotations

from collections import defaultdict

from .._errors import Problems, suggest
from .schedules import PEAKS, Schedule, schedule_key
from .settings import Group


def check_groups(groups: list[Group], problems: Problems) -> None:
    for group in groups:
        _check_weight_decay(group, problems)
        _check_momentum(group, problems)
        _check_group_options(group, problems)
    _check_shared_rates(groups, problems)
    _check_scheduled_options(groups, problems)
    decayed = [group for group in groups if "weight_decay" in group.schedules]
    if decayed and not any(group.base("weight_decay") for group in decayed):
        problems.warn(decayed[0].schedules["weight_decay"].path, "does nothing, as weight_decay is 0. Set it.")


def _check_weight_decay(group: Group, problems: Problems) -> None:
    if group.weight_decay and not group.optimizer.takes("weight_decay") and group.multipliers.get("weight_decay") != 0:
        problems.add(
            group.sources["weight_decay"],
            f"is {group.weight_decay}, but {group.optimizer.cls.__name__} has no weight decay. "
            f"Set {group.path}.weight_decay to 0.",
        )


def _check_group_options(group: Group, problems: Problems) -> None:
    optimizer = group.optimizer
    for key, _ in group.group_options:
        path = f"{group.sources['group_options']}.{key}"
        if key in optimizer.given or (optimizer.traits.is_torch and key in optimizer.values):
            problems.add(path, f"is an option of {optimizer.title}. Set it in the optimizer block alone.")


def _check_momentum(group: Group, problems: Problems) -> None:
    name = group.optimizer.cls.__name__
    schedule, lr_schedule = group.schedules.get("momentum"), group.schedules.get("lr")
    scheduled = schedule is not None and not schedule.is_flat
    for what in [what for what in ("beta1", "beta2") if what in group.schedules and group.base(what)]:
        if keys := _reaching_one(group.schedules[what], group.base(what) or 0):
            problems.add(group.schedules[what].path, f"takes {what} to 1 or above. Lower {' and '.join(keys)}.")
    if schedule and scheduled and (keys := _reaching_one(schedule, group.base("momentum") or 0)):
        problems.add(schedule.path, f"takes momentum to 1 or above. Lower {' and '.join(keys)}.")
    if lr_schedule and lr_schedule.may_cycle_momentum:
        path = lr_schedule.path_of("cycle_momentum")
        asked = lr_schedule.options.keys() & {"cycle_momentum", "base_momentum", "max_momentum"}
        if scheduled:
            problems.add(path, f"{lr_schedule.type.__name__} and momentum_schedule both set momentum. Set it to false.")
        elif not asked and group.optimizer.options.keys() & {"betas", "momentum"}:
            problems.warn(
                path,
                f"{lr_schedule.type.__name__} replaces the momentum given to {name}, {group.optimizer.momentum}, "
                "by its own cycle. Set it to false to keep yours, or to true to accept that.",
            )


def _check_scheduled_options(groups: list[Group], problems: Problems) -> None:
    """Refuse a schedule that no group can follow. One from the top level may pass some groups by."""
    heirs: dict[tuple[str, str], list[Group]] = defaultdict(list)
    for group in groups:
        for what, schedule in group.schedules.items():
            if what not in ("lr", "weight_decay") and not schedule.is_flat:
                heirs[what, group.sources[schedule_key(what)]].append(group)
        if {"momentum", "beta1"} <= group.schedules.keys() and "momentum" not in group.options:
            problems.add(group.sources[schedule_key("beta1")], "momentum_schedule drives beta1 too. Keep one of them.")
    for (what, path), own in heirs.items():
        bases = [base for group in own if (base := group.base(what)) is not None]
        if others := [group for group in own if what in group.options and group.base(what) is None]:
            value, title = others[0].options[what], others[0].optimizer.title
            problems.add(path, f"{what} of {title} is {value!r}, and no number. Remove this.")
        elif not bases:
            known = [key for group in own for key in group.options if group.base(key) is not None]
            titles = " or ".join(dict.fromkeys(group.optimizer.title for group in own))
            problems.add(path, f"does nothing, as {titles} has no such option. {suggest(what, known)}")
        elif not any(bases) and what != "momentum":
            remedy = "Set it to the highest value, and write the start as warmup_from_value, or in phases."
            problems.add(path, f"multiplies {what}, which is 0. {remedy}")


def _reaching_one(schedule: Schedule, base: float) -> list[str]:
    scales = dict.fromkeys(("final_factor", "from", "to"), base)
    scales |= dict.fromkeys(("final_value", "warmup_from_value", "from_value", "to_value"), 1.0)
    blocks = [schedule.own, *schedule.phases.values()]
    return [key for key, scale in scales.items() if any(block.get(key, 0) * scale >= 1 for block in blocks)]


def _check_shared_rates(groups: list[Group], problems: Problems) -> None:
    sharers: dict[tuple[str, str, float], dict[str, float]] = defaultdict(dict)
    supplied: set[str] = set()  # the paths of arguments that each group's lr would fill in
    for group in groups:
        if group.lr and group.frozen is not True and (schedule := group.schedules.get("lr")):
            for key, value in [*((key, schedule.options.get(key)) for key in PEAKS), *schedule.floors()]:
                # transformers makes one factor of its min_lr and the optimizer's own rate.
                is_factor = key == "min_lr" and getattr(schedule.type, "__module__", "").startswith("transformers.")
                if isinstance(value, (int, float)) and not is_factor:
                    supplied.update([schedule.path_of(key)] if key == schedule.lr_argument else [])
                    sharers[key, schedule.path_of(key), value][group.name] = group.lr
    for (key, path, value), rates in sharers.items():
        if len(set(rates.values())) == 1:
            continue
        if key in PEAKS:
            listed = ", ".join(f"{name} {lr:g}" for name, lr in rates.items())
            remedy = "Remove it, or use lr_mult" if path in supplied else "Give them one lr, and use lr_mult"
            problems.add(path, f"would give one rate to groups that differ ({listed}). {remedy}.")
        elif below := [f"{name} ({lr:g})" for name, lr in rates.items() if lr < value]:
            remedy = "Use final_factor" if key == "final_value" else "Use a factor" if "." in key else "Lower it"
            problems.add(path, f"{value:g} is above the lr of {', '.join(below)}. {remedy}, or set it for each group.")

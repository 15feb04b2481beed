"""`infer_config`: the config that builds a given optimizer again."""

from __future__ import annotations

import contextlib
import copy
import functools
from typing import Any

from torch.optim import Optimizer

from .._config import values as parse
from .._config.read import read_settings
from .._errors import ConfigError, Problems, some, warn
from .._planner import make_plan
from .._planning.data import PlanData
from .._roles.example import Example, with_example
from .._roles.globs import with_safe_globs
from .._runtime.groups import is_builtin
from .._schedules.descriptions import sizes_used, sizes_used_by
from .._torch import StateDict
from .._traverser import Model, Tree
from .._wrappers import Optimizers, optimizers_in
from .compare import MEMBERS, ONE_SHAPE, Difference, differences, loop_warnings, needs_of, stepped_apart
from .infer_groups import Kind, Values, drafts
from .infer_schedules import differences_in_time, find_schedules
from .observed import ObservedGroup, ObservedOptimizer, as_python, read_optimizers, read_plan, same

_MOST_LABELS = 8  # values of one key, each of which needs a group


def infer_config(
    model: Model,
    optimizer: Optimizers,
    scheduler: Any = None,
    *,
    total_steps: int | None = None,
    example: Example | None = None,
) -> dict[str, Any]:
    """Return the config that gives each tensor what it gets now, as a dict for `OptimizerFactory.from_config`.

    It builds its answer and compares before it returns. What it cannot express is a ValueError that says what differs.
    For an optimizer that a factory has built, it is that factory's config.

    Args:
        model: the model that the optimizer trains. It may be on the meta device.
        optimizer: any torch optimizer, or a list of them. Nothing is changed.
        scheduler: its scheduler or a list of them, at any step.
        total_steps: how often the scheduler is stepped in the whole run. A built-in schedule is sought over that many.
        example: a function that runs one forward pass and returns its outputs. What only that pass shows is written
            out as `roles` and `layers`, so that the config holds without it.

    >>> import torch
    >>> from paramgroups import infer_config
    >>> model = torch.nn.Linear(2, 2)
    >>> groups = [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": 0}]
    >>> config = infer_config(model, torch.optim.AdamW(groups, lr=0.1))
    >>> config["rules"]
    {'no_decay': {'match': {'role': 'no_decay'}, 'weight_decay_mult': 0}}
    """
    problems = Problems()
    total_steps = parse.Block({"total_steps": total_steps}, "", problems).get("total_steps", parse.count)
    problems.raise_any()
    setup = read_optimizers(tree := Tree(model), optimizer)
    _refuse_misfits(setup)
    if original := _config_of_the_build(setup):
        return original
    schedules, total_steps = find_schedules(setup, scheduler, total_steps)
    wanted, by_shape = _wanted(setup, schedules)
    seen = ObservedOptimizer(with_example(Tree(model), example), setup.groups) if example else setup
    faults, warned = list[str](), None
    for config in drafts(seen.tree, wanted, stepped_apart(setup)):
        try:
            config = _without_need_of_example(with_safe_globs(config), seen.tree, tree)
            config, built, warnings, faults = _checked(config, by_shape, setup, schedules, total_steps)
        except ConfigError as error:
            faults = [f"{path}: {text}" for path, text in error.problems]
        if not faults and (warned is None or len(warnings) < warned[0]):
            warned = len(warnings), config, built
        if warned and not warned[0]:
            break
    if warned is None:
        shown = faults if len(faults) <= 8 else [*faults[:8], "..."]
        raise ValueError("No config gives what this optimizer does:\n  " + "\n  ".join(shown))
    for text in loop_warnings(setup, warned[2], has_scheduler=scheduler is not None):
        warn(text)
    return warned[1]


def _without_need_of_example(config: dict[str, Any], seen: Tree, unseen: Tree) -> dict[str, Any]:
    """Return the config with the `roles` and `layers` that the example has shown, unless a plan finds the same."""
    if not seen.observation:
        return config
    settings = read_settings({**config, "strict": False, "schedule": None, "total_steps": 10**6})
    data = make_plan(settings, seen, {})
    with contextlib.suppress(ConfigError):
        if _torch_groups(make_plan(settings, unseen, {})) == _torch_groups(data):
            return config
    config = copy.deepcopy(config)
    for path, value in data.keys_in_place_of_example.items():
        *outer, key = path.split(".")
        functools.reduce(lambda block, name: block.setdefault(name, {}), outer, config)[key] = value
    return with_safe_globs(config)


def _torch_groups(data: PlanData) -> dict[str, list[int]]:
    return {planned_group.name: planned_group.indices.tolist() for planned_group in data.planned_groups}


def _config_of_the_build(setup: ObservedOptimizer) -> dict[str, Any] | None:
    """Return the factory's own config, for an optimizer of ours that still does what that says."""
    runtime = setup.groups[0].runtime
    if not runtime or not runtime.model.to_config:
        return None
    config, tree = runtime.model.to_config(), copy.copy(setup.tree)
    tree.observation = runtime.model.observation and runtime.model.observation.for_names(tree.stored_names)
    sizes = {key: size for key, size in runtime.model.sizes.named.items() if size and not config.get(key)}
    try:
        data = make_plan(read_settings(config), tree, sizes)
    except ConfigError:  # the model has changed
        return None
    for key in [key for key in sizes if key in sizes_used_by(data.groups)]:
        config = _with(config, key, sizes[key])
    return None if differences(setup, read_plan(tree, data, range(len(tree)))) else config


def _refuse_misfits(setup: ObservedOptimizer) -> None:
    if unknown := [name for observed in setup.groups for name in observed.unknown]:
        raise ValueError(
            f"The optimizer has tensors that the model lacks: {some(unknown, 4)}. "
            'Pass a mapping that has them all, such as {"model": model, "loss": loss}.'
        )
    listed = {index: [observed.unit for observed in holders] for index, holders in setup.holders.items()}
    may_share = bool(stepped_apart(setup))
    if twice := [
        setup.tree.stored_names[index]
        for index, units in listed.items()
        if len(units) > (len({*units}) if may_share else 1)
    ]:
        raise ValueError(f"The optimizer lists {some(twice, 4)} twice, and updates them as often. List each once.")
    setup.refuse_if_empty()


def _wanted(
    setup: ObservedOptimizer, schedules: dict[ObservedGroup, dict[str, Any]]
) -> tuple[dict[int, Values], set[int]]:
    """Return each tensor's values, and the indices whose group must say `group_by: shape`."""
    kinds: dict[str, Kind] = {}
    wanted: dict[int, Values] = {}
    by_shape: set[int] = set()
    needs, labels = needs_of(setup), _labels(setup)
    for observed in setup.groups:
        labelled = {key: observed.unread[key] for key in labels if key in observed.unread}
        group_options = {**dict(observed.settings.group_options), **labelled}
        schedule = schedules.get(observed)
        rounded = {
            key: f"{value:.9g}" if isinstance(value, float) else value for key, value in (schedule or {}).items()
        }
        options = {
            key: f"{value:.11g}" if isinstance(value, float) else value
            for key, value in (observed.options | labelled).items()
        }
        has_one_shape = needs.get(observed) == ONE_SHAPE
        members = observed.indices if needs.get(observed) == MEMBERS else None
        kind = kinds.setdefault(
            repr((observed.classes, options, rounded, has_one_shape, members)), Kind(observed, group_options, schedule)
        )
        wanted |= dict.fromkeys(
            observed.indices, Values(kind, observed.settings.lr, observed.settings.weight_decay or 0.0)
        )
        by_shape.update(observed.indices if has_one_shape else ())
    return wanted, by_shape


def _labels(setup: ObservedOptimizer) -> list[str]:
    """Return the keys that the class does not read, and by whose few words a loop may tell the groups apart."""
    values: dict[Any, list[Any]] = {}
    for observed in setup.groups:
        for key, value in observed.unread.items():
            values.setdefault(key, []).append(value)
    labels = [key for key, found in values.items() if isinstance(key, str) and all(map(_is_a_word, found))]
    return [key for key in labels if len(set(values[key])) <= _MOST_LABELS]


def _is_a_word(value: object) -> bool:
    return isinstance(value, bool) or (isinstance(value, str) and parse.as_float(value) is None and "${" not in value)


def _checked(
    config: dict[str, Any],
    by_shape: set[int],
    setup: ObservedOptimizer,
    schedules: dict[ObservedGroup, dict[str, Any]],
    total_steps: int | None,
) -> tuple[dict[str, Any], ObservedOptimizer, tuple[str, ...], list[str]]:
    """Return the config with what it turns out to need, what it builds, its warnings, and its differences."""
    tree = setup.tree
    settings = read_settings(config)
    if any(
        "total_steps" in sizes_used(schedule) and schedule.is_built_in
        for g in settings.groups.values()
        for schedule in g.schedules.values()
    ):
        config = _with(config, "total_steps", total_steps)
        settings = read_settings(config)
    try:
        data = make_plan(settings, tree, {})
    except ConfigError:
        if not tree.annotated:
            raise
        config = _with(config, "strict", False)  # an annotation's key may name nothing
        data = make_plan(read_settings(config), tree, {})
    if names := [
        planned.group.name for planned in data.planned_groups if not by_shape.isdisjoint(planned.indices.tolist())
    ]:
        groups = config.get("groups", {})
        config = {**config, "groups": groups | {name: {**groups.get(name, {}), "group_by": "shape"} for name in names}}
        data = make_plan(read_settings(config), tree, {})
    built = read_plan(tree, data, range(len(tree)))
    found = [*differences(setup, built, only_lost_controls=True), *_in_attributes(setup, built)]
    found += differences_in_time(setup, data, schedules, total_steps)
    return config, built, data.warnings, list(map(str, found))


def _with(config: dict[str, Any], key: str, value: object) -> dict[str, Any]:
    """Return the config with one more key, placed in front of the groups and the rules."""
    first = {name: item for name, item in config.items() if name not in ("groups", "rules")}
    return {**first, key: value, **config}


def _in_attributes(setup: ObservedOptimizer, built: ObservedOptimizer) -> list[Difference]:
    """Compare the options that a class keeps as attributes. That works only before its first step."""
    pairs = {
        (id(a[0].instance), id(b[0].instance)): (index, a[0], b[0])
        for index, a in setup.holders.items()
        if (b := built.holders.get(index))
    }
    found = []
    for index, theirs, ours in pairs.values():
        if not theirs.instance.state and not theirs.live and theirs.classes == ours.classes:
            for key, value in vars(ours.instance).items():
                given = as_python(vars(theirs.instance).get(key, value))
                is_option = isinstance(value, (bool, float, str)) and not key.lstrip("_").startswith(
                    ("lr", "weight_decay", "step_supports")
                )
                if is_option and is_builtin(given) and not same(given, value):
                    found.append(Difference(setup.tree.stored_names[index], key, given, value))
    return found


# `named_state_dict`: any optimizer's state, in the form that loads by name.


def named_state_dict(model: Model, optimizer: Optimizers) -> StateDict:
    """Return the optimizer's state dict with `param_names`, which ours loads by name under any grouping.

    Like `state_dict()`, it shares its tensors with the optimizer.

    Args:
        model: the model that the optimizer trains.
        optimizer: any torch optimizer, or a list of them, whose state dicts are then joined.

    >>> import torch
    >>> from paramgroups import named_state_dict
    >>> model = torch.nn.Linear(2, 2)
    >>> named_state_dict(model, torch.optim.Adam([model.bias, model.weight]))["param_groups"][0]["param_names"]
    ['bias', 'weight']
    """
    tree, optimizers = Tree(model), optimizers_in(optimizer)
    name_of = tree.names_by_id()
    state_dicts = [_named(inner, name_of) for inner in optimizers]
    names = [
        name for state_dict in state_dicts for group in state_dict["param_groups"] for name in group["param_names"]
    ]
    if twice := [name for name in dict.fromkeys(names) if len(set(names)) < len(names) and names.count(name) > 1]:
        raise ValueError(f"{some(twice)} stand in several groups, with a state in each. List each tensor once.")
    return (
        state_dicts[0]
        if len(state_dicts) == 1
        else _joined(state_dicts, [type(inner).__name__ for inner in optimizers])
    )


def _named(optimizer: Optimizer, name_of: dict[int, str]) -> dict[str, Any]:
    state_dict = dict(optimizer.state_dict())
    if [len(group["params"]) for group in state_dict.get("param_groups", ())] != [
        len(group["params"]) for group in optimizer.param_groups
    ]:
        raise ValueError(
            f"{type(optimizer).__name__}'s state dict is not in torch's form. Pass the optimizer inside it."
        )
    groups = []
    for position, (group, stored) in enumerate(zip(optimizer.param_groups, state_dict["param_groups"])):
        if unknown := [str(tuple(param.shape)) for param in group["params"] if id(param) not in name_of]:
            raise ValueError(
                f"param_groups[{position}] has tensors that the model lacks, of the shapes {some(unknown, 4)}. "
                'Pass a mapping that has them all, such as {"model": model, "loss": loss}.'
            )
        named = dict(zip(stored["params"], (name_of[id(param)] for param in group["params"])))  # once each
        groups.append({**stored, "params": list(named), "param_names": list(named.values())})
    # Merely reading `optimizer.state[p]` leaves an empty entry, and a load would take that for lost state.
    state = {key: entry for key, entry in state_dict.get("state", {}).items() if not isinstance(entry, dict) or entry}
    return {**state_dict, "state": state, "param_groups": groups}


def _joined(state_dicts: list[dict[str, Any]], labels: list[str]) -> dict[str, Any]:
    """Join several state dicts, as a CombinedOptimizer stores those of its classes."""
    joined: dict[str, Any] = {"state": {}, "param_groups": []}
    count = 0
    for state_dict, label in zip(state_dicts, labels):
        state = dict(state_dict["state"])
        for group in state_dict["param_groups"]:
            indices = list(range(count, count := count + len(group["params"])))
            joined["state"].update({new: state.pop(old) for old, new in zip(group["params"], indices) if old in state})
            joined["param_groups"].append({**group, "params": indices})
        extras = {key: value for key, value in state_dict.items() if key not in ("state", "param_groups")}
        if extras := {**extras, **({"state": state} if state else {})}:
            if labels.count(label) > 1:
                raise ValueError(f"Each {label} has state of its own beside its tensors'. Move them over one by one.")
            joined.setdefault("extras", {})[label] = extras
    return joined

"""`add_param_group` on an optimizer of ours."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._config import values as parse
from .._config.optimizers import OptimizerSettings, optimizer_class, read_optimizer
from .._config.settings import LABELS, Group
from .._config.traits import traits_of
from .._config.typed import dotted_name
from .._errors import Problems, nearest_spelling, some, warn
from .._planner import torch_group
from .._planning.data import unique_name
from .._planning.limits import rounds_by_default
from .._torch import TorchGroup
from .._views.view import has_views
from .engine import Need
from .groups import LiveGroup, configured_as
from .inner import InnerOptimizer, Request, complete_state, construct, filled_in, place_groups, tensor_lr, with_wrapped
from .runtime import Runtime, at_work
from .scheduler import Scheduling
from .schedules import scale_of
from .snapshot import remember_optimizer, undone_on_error


def add_group(optimizer: Optimizer, runtime: Runtime, given: TorchGroup, subclass_of: Callable[[type], type]) -> None:
    """Check the group, have its class fill it in, and enter it. Only the new group costs any work in Python.

    `subclass_of` gives what to construct for a class that the optimizer does not have yet.
    """
    if not isinstance(given, dict) or "params" not in given:
        raise TypeError('add_param_group takes a dict with the key "params".')
    runtime.engine.require("add_param_group", Need.MODEL_TENSORS, Need.CHANGING_GROUPS)
    table, defaults, problems = runtime.table, runtime.defaults, Problems()
    live_groups = table.sync_tensors(optimizer.param_groups)
    taken: set[Any] = {*map(attrgetter("name"), live_groups), *map(dict.get, optimizer.param_groups, repeat("name"))}
    name = given.get("name") or unique_name("added", taken)
    if name in taken:
        problems.add("name", f'a group is called "{name}" already. Choose another name.')
    params, names = _named_params(runtime, given, name, problems)
    values = {key: value for key, value in given.items() if key not in ("params", *LABELS)}
    label, settings = _class_of(runtime, given.get("optimizer"), values, problems)
    if settings.optimizer.traits.matrices_only and (unfit := [n for n, p in zip(names, params) if p.ndim != 2]):
        text = f"{settings.optimizer.title} takes 2-D tensors only, and not {some(unfit)}. Name another optimizer."
        problems.add("params", text)
    problems.raise_any()

    runtime.do_deferred()
    scheduling = runtime.live_scheduling()
    instances = [
        optimizer,
        *(inner.instance for inner in runtime.inner_optimizers.values() if not inner.is_the_optimizer),
    ]
    with undone_on_error([remember_optimizer(holder) for instance in instances for holder in with_wrapped(instance)]):
        if inner := runtime.inner_optimizers.get(label):
            with at_work(inner, optimizer, []) as instance:
                group = filled_in(instance, inner.cls, {**dict(settings.group_options), **values, "params": params})
        else:
            inner = _new_inner(subclass_of(settings.optimizer.cls), settings, params, values)
            inner.take_back(optimizer)
            group = inner.instance.param_groups[0]
        if defaults.lr_like and not isinstance(group["lr"], Tensor):
            group["lr"] = tensor_lr(group["lr"], defaults.lr_like)
        name_of = dict(zip(params, names))
        live = LiveGroup(
            group=group,
            name=name,
            owner=given.get("group") or (defaults.name if defaults.clips_alone and defaults.path else name),
            optimizer=label,
            names=[name_of[param] for param in group["params"]],
            configured=configured_as(group, defaults.controls),
            rounds_by_default=rounds_by_default(settings),
            added=True,
        )
        if scheduling:
            scheduling.admit(live)
    runtime.inner_optimizers = {**runtime.inner_optimizers, label: inner}
    if inner.traits.is_torch and not has_views({}, live):
        complete_state(inner.traits, group, optimizer.state)
    table.add(live)
    place_groups(optimizer, table.groups)
    if scheduling:
        if "lr" in values and "initial_lr" not in values:
            _take_as_rate_in_force(scheduling, live)
        scheduling.write_only(live)


def _new_inner(cls: type, settings: Group, params: list[Tensor], values: dict[str, Any]) -> InnerOptimizer:
    instance = construct(cls, settings, [Request(settings, torch_group(settings, params, {}), extra=values)])
    for_trials = dataclasses.replace(settings, group_options=tuple(values.items()))
    return InnerOptimizer(settings.optimizer.cls, instance, for_trials)


def _take_as_rate_in_force(scheduling: Scheduling, live: LiveGroup) -> None:
    """Give the group the base value from which its schedule and the scales lead to its `lr` now.

    At step 0 `lr` is the base value, as for a group that a torch scheduler finds.
    """
    wanted, step = live.configured["values"]["lr"], scheduling.last_epoch
    if not live.configured["schedule"]:
        live.scaled_by = scale_of(scheduling.scales, live)
        return
    live.takes_stored_lr = True
    if step <= 0 or not (first := scheduling.rate_at(live, step, scheduling.by_tokens)) or first == wanted:
        return
    scheduling.set_base_of_added(live, guess := wanted * wanted / first)
    second = scheduling.rate_at(live, step, scheduling.by_tokens)
    if (
        second is not None and second != first and not math.isclose(second, wanted)
    ):  # a floor is not in proportion to the base value
        scheduling.set_base_of_added(live, max(guess + (wanted - second) * (guess - wanted) / (second - first), wanted))


def _named_params(
    runtime: Runtime, given: dict[str, Any], name: str, problems: Problems
) -> tuple[list[Tensor], list[str]]:
    if isinstance(given["params"], set):
        raise TypeError("The order of a set changes between runs. Pass the parameters as a list.")
    items = [given["params"]] if isinstance(given["params"], Tensor) else list(given["params"])
    pairs = [item if isinstance(item, tuple) else (f"{name}.{index}", item) for index, item in enumerate(items)]
    params, names = [param for _, param in pairs], list(given.get("param_names") or [key for key, _ in pairs])
    # `head.named_parameters()` gives "weight" for every head.
    if not set(names).isdisjoint(chain.from_iterable(map(attrgetter("names"), runtime.table.live_groups))):
        names = [f"{name}.{key}" for key in names]
    if not params:
        problems.add("params", "is empty. Pass at least one tensor.")
    if len(set(names)) != len(params):
        problems.add("param_names", "must hold one distinct name for each tensor.")
    listed = set()
    for key, param in zip(names, params):
        if id(param) in listed or runtime.table.has_tensor(param):
            problems.add("params", f"{key} would be in more than one parameter group, or twice in one. Leave it out.")
        listed.add(id(param))
    return params, names


def _class_of(runtime: Runtime, named: object, values: dict[str, Any], problems: Problems) -> tuple[str, Group]:
    """Return the group's `optimizer` key and its settings, with its values checked."""
    inner_optimizers, defaults = runtime.inner_optimizers, runtime.defaults
    block = parse.Block({**values, "optimizer": named}, "", problems)
    cls = (
        inner_optimizers[named].cls
        if named in inner_optimizers
        else block.get("optimizer", optimizer_class) or defaults.optimizer.cls
    )
    label = next((key for key, inner in inner_optimizers.items() if inner.cls is cls), None)
    if label is None and any(inner.is_the_optimizer for inner in inner_optimizers.values()):
        remedy = "Put the tensors in the model, name the class in the config and call factory.refresh."
        problems.add(
            "optimizer", f"this optimizer is one {', '.join(inner_optimizers)}, and has no {cls.__name__}. {remedy}"
        )
    elif traits_of(cls).joint_state:
        problems.add("optimizer", f"{cls.__name__} takes one group only. Build a second optimizer.")
    elif label is None and traits_of(cls).needs_closure:
        problems.add("optimizer", f"{cls.__name__} runs the closure itself. Build a second optimizer.")
    for key in ("lr", "weight_decay"):
        block.get(key, parse.number)

    settings: OptimizerSettings | None = defaults.optimizer
    if cls is not defaults.optimizer.cls:
        settings = read_optimizer(parse.Block({"type": cls}, "optimizer", Problems()))
    assert settings
    if settings.needs_lr and defaults.lr is None and label is None and "lr" not in values:
        problems.add("lr", "is missing. Give the group one.")
    known = settings.signature.defaults
    if settings.traits.is_torch:
        options = {
            key: list(value) if isinstance(value, tuple) else value for key, value in values.items() if key in known
        }
        read_optimizer(parse.Block({"type": cls, **options}, "", problems))
        for key in values.keys() - {*known, "initial_lr", *dict(defaults.group_options)}:
            if near := nearest_spelling(key, known):  # any other key is a label of the user's
                warn(f'{cls.__name__} does not read the group key "{key}". Did you mean "{near}"?')
    label = label or (dotted_name(cls) if cls.__name__ in inner_optimizers else cls.__name__)
    return label, dataclasses.replace(defaults, optimizer=settings, lr=values.get("lr", defaults.lr), lr_like=None)

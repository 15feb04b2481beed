"""`add_param_group` on an optimizer of ours."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._config import values as parse
from .._config.classes import traits_of
from .._config.optimizers import OptimizerSettings, optimizer_class, read_optimizer
from .._config.settings import LABELS, Group
from .._config.typed import dotted_name
from .._errors import Problems, nearest, some, warn
from .._planning.subgroups import unique_name
from .blanks import end_dummy_step
from .construct import Request, construct, filled_in, tensor_lr
from .members import Member, complete_state, place_groups
from .runtime import Runtime, refuse_flat, working
from .snapshot import all_or_nothing
from .table import new_record


def add_group(optimizer: Optimizer, runtime: Runtime, given: dict[str, Any]) -> None:
    if not isinstance(given, dict) or "params" not in given:
        raise TypeError('add_param_group takes a dict with the key "params".')
    refuse_flat(runtime, "add_param_group", or_shared=True)
    table, defaults, problems = runtime.table, runtime.defaults, Problems()
    records = table.follow_names(optimizer.param_groups)
    taken = {str(name) for record in records for name in (record.name, record.group.get("name"))}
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

    end_dummy_step(runtime)
    with all_or_nothing([(optimizer, None)]):
        if member := runtime.members.get(label):
            with working(member, optimizer, []) as instance:
                group = filled_in(instance, member.cls, {**dict(settings.group_options), **values, "params": params})
        else:
            member = Member(settings.optimizer.cls, construct(settings, [Request(settings, params, extra=values)]))
            (group,) = member.instance.param_groups
            member.take_back(optimizer)
        if defaults.lr_like and not isinstance(group["lr"], Tensor):
            group["lr"] = tensor_lr(group["lr"], defaults.lr_like)
        name_of = dict(zip(params, names))
        record = new_record(
            group,
            name=name,
            owner=given.get("group") or (defaults.name if defaults.clips_alone and defaults.path else name),
            optimizer=label,
            names=[name_of[param] for param in group["params"]],
            added=True,
            controls={"max_grad_norm": defaults.max_grad_norm, "clips_alone": defaults.clips_alone},
        )
        if scheduler := runtime.live_scheduler():
            scheduler._admit(record)
    runtime.members = {**runtime.members, label: member}
    if member.traits.is_torch:
        complete_state(member.traits, group, optimizer.state)
    table.add(record)
    place_groups(optimizer, table.groups)
    if scheduler:
        scheduler._write(record)


def _named_params(
    runtime: Runtime, given: dict[str, Any], name: str, problems: Problems
) -> tuple[list[Tensor], list[str]]:
    if isinstance(given["params"], set):
        raise TypeError("The order of a set changes between runs. Pass the parameters as a list.")
    items = [given["params"]] if isinstance(given["params"], Tensor) else list(given["params"])
    pairs = [item if isinstance(item, tuple) else (f"{name}.{index}", item) for index, item in enumerate(items)]
    params, names = [param for _, param in pairs], list(given.get("param_names") or [key for key, _ in pairs])
    listed = {key for record in runtime.table.records for key in record.ids}
    # `head.named_parameters()` gives "weight" for every head.
    if any(not set(names).isdisjoint(record.names) for record in runtime.table.records):
        names = [f"{name}.{key}" for key in names]
    if not params:
        problems.add("params", "is empty. Pass at least one tensor.")
    if len(set(names)) != len(params):
        problems.add("param_names", "must hold one distinct name for each tensor.")
    for key, param in zip(names, params):
        if id(param) in listed:
            problems.add("params", f"{key} would be in more than one parameter group, or twice in one. Leave it out.")
        listed.add(id(param))
    return params, names


def _class_of(runtime: Runtime, named: Any, values: dict[str, Any], problems: Problems) -> tuple[str, Group]:
    """The group's `optimizer` key and its settings, with its values checked."""
    members, defaults = runtime.members, runtime.defaults
    block = parse.Block({**values, "optimizer": named}, "", problems)
    cls = members[named].cls if named in members else block.get("optimizer", optimizer_class) or defaults.optimizer.cls
    label = next((key for key, member in members.items() if member.cls is cls), None)
    if label is None and any(member.instance is None for member in members.values()):
        remedy = "Put the tensors in the model, name the class in the config and call factory.refresh."
        problems.add("optimizer", f"this optimizer is one {', '.join(members)}, and has no {cls.__name__}. {remedy}")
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
            near = nearest(key, known)
            warn(f'{cls.__name__} does not read the group key "{key}".' + (f' Did you mean "{near}"?' if near else ""))
    label = label or (dotted_name(cls) if cls.__name__ in members else cls.__name__)
    return label, dataclasses.replace(defaults, optimizer=settings, lr=values.get("lr", defaults.lr), lr_like=None)

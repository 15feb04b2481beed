"""`add_param_group` on an optimizer of ours."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._config import values as parse
from .._config.optimizers import OptimizerSettings, optimizer_class, read_optimizer
from .._config.settings import Group
from .._config.typed import dotted_name
from .._errors import Problems, nearest, some, warn
from .._layout.units import unique_name
from .construct import Request, construct, filled_in, prime, tensor_lr
from .groups import LABELS, label

if TYPE_CHECKING:
    from .managed import Managed


def add_group(optimizer: Managed, given: dict[str, Any]) -> None:
    if not isinstance(given, dict) or "params" not in given:
        raise TypeError('add_param_group takes a dict with the key "params".')
    book, problems = optimizer._book, Problems()
    taken = {group.get("name", "") for group in optimizer.param_groups}
    name = given.get("name") or unique_name("added", taken)
    if name in taken:
        problems.add("name", f'a group is called "{name}" already. Choose another name.')
    params, names = _named_params(optimizer, given, name, problems)
    values = {key: value for key, value in given.items() if key not in ("params", *LABELS)}
    kind, settings = _class_of(optimizer, given.get("optimizer"), values, problems)
    if issubclass(settings.optimizer.cls, torch.optim.Muon) and (
        unfit := [n for n, p in zip(names, params) if p.ndim != 2]
    ):
        problems.add("params", f"Muon takes 2-D tensors only, and not {some(unfit)}. Name another optimizer.")
    problems.raise_any()

    members = optimizer._member_optimizers()
    if kind in members:
        group = filled_in(members[kind], book.classes[kind], {**values, "params": params})
    else:
        members[kind] = construct(settings, [Request(settings, params, extra=values)])
        book.classes[kind] = settings.optimizer.cls
        optimizer.state.update(members[kind].state)
        (group,) = members[kind].param_groups
    if book.home.lr_like and not isinstance(group["lr"], Tensor):
        group["lr"] = tensor_lr(group["lr"], book.home.lr_like)
    name_of = dict(zip(params, names))
    clipping = {"max_grad_norm": book.home.max_grad_norm, "clips_alone": book.home.clips_alone}
    owner = given.get("group") or (book.home.name if book.home.clips_alone and book.home.path else name)
    label(group, name=name, owner=owner, optimizer=kind, names=[name_of[p] for p in group["params"]], **clipping)
    prime(book.classes[kind], group, optimizer.state)
    optimizer.param_groups.append(group)
    book.added.add(name)
    book.fusion.steps = 0
    if scheduler := book.live_scheduler():
        scheduler._join(group)


def _named_params(
    optimizer: Managed, given: dict[str, Any], name: str, problems: Problems
) -> tuple[list[Tensor], list[str]]:
    if isinstance(given["params"], set):
        raise TypeError("The order of a set changes between runs. Pass the parameters as a list.")
    items = [given["params"]] if isinstance(given["params"], Tensor) else list(given["params"])
    pairs = [item if isinstance(item, tuple) else (f"{name}.{index}", item) for index, item in enumerate(items)]
    params, names = [param for _, param in pairs], list(given.get("param_names") or [key for key, _ in pairs])
    held = {id(param) for group in optimizer.param_groups for param in group["params"]}
    used = {key for group in optimizer.param_groups for key in group.get("param_names", ())}
    if used.intersection(names):  # `head.named_parameters()` gives "weight" for every head
        names = [f"{name}.{key}" for key in names]
    if not params:
        problems.add("params", "is empty. Pass at least one tensor.")
    if len(set(names)) != len(params):
        problems.add("param_names", "must hold one distinct name for each tensor.")
    for key, param in zip(names, params):
        if id(param) in held:
            problems.add("params", f"{key} would be in more than one parameter group, or twice in one. Leave it out.")
        held.add(id(param))
    return params, names


def _class_of(optimizer: Managed, named: Any, values: dict[str, Any], problems: Problems) -> tuple[str, Group]:
    """The group's `optimizer` key and its settings, with its values checked."""
    from .managed import needs_closure  # that module imports this one

    book, home = optimizer._book, optimizer._book.home
    block = parse.Block({**values, "optimizer": named}, "", problems)
    cls = book.classes.get(named) or block.get("optimizer", optimizer_class) or home.optimizer.cls
    kind = next((key for key, known in book.classes.items() if known is cls), None)
    if kind is None and optimizer in optimizer._member_optimizers().values():
        remedy = "Put the tensors in the model, name the class in the config and call factory.refresh."
        problems.add(
            "optimizer", f"this optimizer is one {', '.join(book.classes)}, and has no {cls.__name__}. {remedy}"
        )
    elif needs_closure(cls):
        problems.add("optimizer", f"{cls.__name__} takes one group only. Build a second optimizer.")
    for key in ("lr", "weight_decay"):
        block.get(key, parse.number)
    if home.lr is None and kind is None and "lr" not in values:
        problems.add("lr", "is missing. Give the group one.")

    settings: OptimizerSettings | None = home.optimizer
    if cls is not home.optimizer.cls:
        settings = read_optimizer(parse.Block({"type": cls}, "optimizer", Problems()))
    assert settings
    known = settings.signature.defaults
    if settings.is_torch:
        options = {
            key: list(value) if isinstance(value, tuple) else value for key, value in values.items() if key in known
        }
        read_optimizer(parse.Block({"type": cls, **options}, "", problems))
        for key in values.keys() - {*known, "initial_lr"}:
            near = nearest(key, known)
            warn(f'{cls.__name__} does not read the group key "{key}".' + (f' Did you mean "{near}"?' if near else ""))
    kind = kind or (dotted_name(cls) if cls.__name__ in book.classes else cls.__name__)
    return kind, dataclasses.replace(home, optimizer=settings, lr=values.get("lr", home.lr), lr_like=None)

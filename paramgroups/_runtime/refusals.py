"""Works out what cannot run: what each stage and each optimizer class needs, against what the engine lacks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from .._classes.trials import Groups, gives_the_same_in_parts
from .._config.settings import Group
from .._errors import Problems, some
from .._planning.layout import Subgroup
from .construct import Request, construct
from .engine import Engine, Need
from .forms.stepping import APART
from .update import Stage


def check_stages(engine: Engine, stages: Iterable[type[Stage]], problems: Problems) -> None:
    for stage in stages:
        if stage.key not in engine.does_itself and (text := engine.refusal(stage.key, stage.needs)):
            problems.add(stage.key, text)


def check_in_backward(
    stages: Iterable[type[Stage]],
    groups: Iterable[Group],
    stepping: Mapping[type, str],
    is_part: bool,
    problems: Problems,
) -> None:
    """Refuse all that needs more than one tensor's gradient. `stepping` has each class's way."""
    for stage in stages:
        if Need.ALL_GRADIENTS in stage.needs or Need.LATER_UPDATE in stage.needs:
            text = f"updates each tensor at once, and {stage.key} needs to wait for other gradients. Remove one."
            problems.add("in_backward", text)
    for group in groups:
        if stepping[group.optimizer.cls] != APART:
            problems.add(
                "in_backward",
                f"updates one tensor at a time, and {group.optimizer.title} then trains otherwise: it needs a closure, "
                "counts its calls, or looks at all tensors together. Use another class, or remove in_backward.",
            )
    if is_part:
        problems.add("in_backward", "would update a part in every backward pass, also in those of others. Remove it.")


def check_one_rate(subgroups: list[Subgroup], problems: Problems) -> None:
    """Refuse different rates under a class that reads only one. `subgroups` are all those of that class."""
    first = subgroups[0].group
    chain = [link.traits for link in first.optimizer.chain]
    if not any(traits.one_rate for traits in chain):
        return
    moving = [own for own in subgroups if own.base("lr") != 0 or not any(traits.rests_at_zero for traits in chain)]
    rates = {(own.base("lr"), str(own.group.schedules.get("lr"))): own for own in moving}
    if len(rates) > 1:
        listed = some([f"{subgroup.name} ({lr})" for (lr, _), subgroup in rates.items()], 4)
        problems.add(
            f"{first.path}.optimizer",
            f"{first.optimizer.title} steps all its groups at one rate, but these differ in lr or schedule: {listed}. "
            "Give them the same, or step them apart with factory.per_group.",
        )


def check_class(engine: Engine, group: Group, problems: Problems) -> None:
    if engine.lacks and (text := engine.refusal(group.optimizer.title, _needs_of_class(group, engine))):
        problems.add(f"{group.path}.optimizer".lstrip("."), text)


def _needs_of_class(group: Group, engine: Engine) -> list[Need]:
    """Return what the table says of the class, or else what a trial shows of the parts that this engine makes."""
    chain, needs = [link.traits for link in group.optimizer.chain], []
    if any(traits.needs_closure or traits.joint_state or traits.one_rate for traits in chain):
        needs.append(Need.ALL_TENSORS)
    if any(traits.needs_shapes or traits.sparse == "only" for traits in chain):
        needs.append(Need.WHOLE_TENSORS)
    is_known = len(chain) == 1 and chain[0].is_torch
    if is_known or not engine.divides or engine.refusal("", needs):
        return needs

    def make(params: Groups) -> Any:
        factors = {"lr": max(0.01 / (group.lr or 1), 1.0)}  # a rate that is far larger than the rounding of the weights
        return construct(group, [Request(group, own, factors) for own in params])

    flat = engine.divides == "elements"
    if not gives_the_same_in_parts(make, flat=flat):
        needs.append(Need.WHOLE_TENSORS if flat else Need.ALL_TENSORS)
    return needs

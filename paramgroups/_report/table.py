"""A plan as text for the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from .._config.schedules import SCHEDULE_KEYS
from .._config.settings import Group
from .._errors import some
from .._planning.layout import Layout
from .data import block_factors, elements, torch_groups
from .text import columns, figure, fold, plural, wrap

HEADER = ("torch group", "tensors", "elements", "optimizer", "lr", "weight decay")
_MOST_NAMES = 24  # in one list; `to_dict` has them all


def headline(layout: Layout) -> str:
    rows = [row for subgroup in layout.subgroups for row in subgroup.rows.tolist()]
    text = f"{layout.model_name}: {plural(elements(layout, rows), 'element')} to train in {plural(len(rows), 'tensor')}"
    if frozen := layout.frozen_rows:
        text += f", {elements(layout, frozen):,} frozen in {len(frozen):,}"
    return text + (f", {plural(layout.total_steps, 'step')}" if layout.total_steps else "")


def summary_rows(groups: dict[str, dict[str, Any]]) -> list[tuple[str, ...]]:
    return [
        (name, f"{g['tensors']:,}", f"{g['elements']:,}", g["optimizer"], figure(g["lr"]), figure(g["weight_decay"]))
        for name, g in groups.items()
    ]


def table(layout: Layout) -> str:
    groups = torch_groups(layout)
    sections = [wrap(headline(layout)), columns(HEADER, summary_rows(groups), left=(0, 3))]
    alike: dict[tuple[str, ...], dict[str, None]] = {}
    for subgroup in layout.subgroups:
        alike.setdefault(tuple(_settings(subgroup.group, groups[subgroup.name])), {})[subgroup.group.name] = None
    sections += [_section(f"Settings of {', '.join(names)}", lines) for lines, names in alike.items()]
    if layout.settings.on_nonfinite:
        sections.append(f"on_nonfinite: {layout.settings.on_nonfinite}")
    sections += [_layer_decay(layout, rule) for rule in layout.blocks]

    members: dict[str, list[int]] = {}
    for subgroup in layout.subgroups:  # without the depth, so that the blocks fold
        name = "/".join([subgroup.group.name, *(rule for rule in subgroup.rules if rule not in subgroup.depths)])
        members.setdefault(name, []).extend(subgroup.rows.tolist())
    for title, rows in [*((f"In {name}", rows) for name, rows in members.items()), ("Frozen", layout.frozen_rows)]:
        sections.append(_section(title, _first(fold(layout.names[row] for row in sorted(rows)))))
    tied = [f"{layout.names[row]} = {some(fold(layout.other_names(row)), 4)}" for row in layout.ties]
    sections += [_section("Tied", _first(tied)), _section("Warnings", layout.warnings)]
    return "\n\n".join(filter(None, sections))


def _section(title: str, lines: Sequence[str]) -> str:
    return "\n".join([wrap(title), *(wrap(line, 2) for line in lines)]) if lines else ""


def _first(lines: list[str]) -> list[str]:
    rest = len(lines) - _MOST_NAMES
    return lines if rest <= 1 else [*lines[:_MOST_NAMES], f"... and {rest:,} more lines"]


def is_coupled(group: Group) -> bool:
    """Its weight decay is an L2 term in the gradient, which an adaptive optimizer then rescales."""
    optimizer = group.optimizer
    decoupled = optimizer.traits.decoupled_decay or optimizer.values.get("decoupled_weight_decay")
    return optimizer.traits.is_torch and not decoupled


def _settings(group: Group, described: dict[str, Any]) -> Iterator[str]:
    given = {**group.optimizer.given, **dict(group.group_options)}
    # A default that is switched off tells nothing.
    options = {key: value for key, value in described["options"].items() if value or key in given}
    yield f"{described['optimizer']}({', '.join(f'{key}={value}' for key, value in options.items())})"
    if decay := group.base("weight_decay"):
        if group.weight_decay is None:
            yield f"weight decay {figure(decay)} is the default of {described['optimizer']}"
        if is_coupled(group):
            yield "weight decay is coupled L2: added to the gradient"
    for key in SCHEDULE_KEYS.values():
        if described[key]:
            yield f"{key}: {described[key]}"
    if group.max_grad_norm:
        yield f"max_grad_norm: {group.max_grad_norm:g}, {'by itself' if group.clips_alone else 'one shared norm'}"
    if described["frozen_until"]:
        yield f"frozen until step {described['frozen_until']:,}"


def _layer_decay(layout: Layout, rule: str) -> str:
    factors = block_factors(layout, rule)
    rate = layout.settings.rules[rule].layer_decay or 1
    rows = [("before the blocks", rate ** (len(factors) + 1)), *factors.items(), ("after the blocks", 1.0)]
    cells = [(f"layer{depth}", block, figure(factor)) for depth, (block, factor) in enumerate(rows)]
    return (
        f"{wrap(f'Layer decay {rate:g} of rule {rule}')}\n{columns(('depth', 'block', 'factor'), cells, left=(0, 1))}"
    )

"""A plan as text for the terminal."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .._config.schedules import SCHEDULE_KEYS, schedule_key
from .._config.settings import Group
from .._errors import some
from .._planning.layout import Layout
from .._roles.explaining import Inference
from .._schedules.sizes import Sizes
from .data import block_factors, elements, torch_groups
from .durations import moment, run_length
from .tags import tag_lines
from .text import WIDTH, columns, figure, fold, plural, wrap

HEADER = ("torch group", "tensors", "elements", "optimizer", "lr", "weight decay")
_DEPTH = re.compile(r"\blayer(\d+)\b")
_MOST_NAMES = 24  # in one list; `to_dict` has them all


def headline(layout: Layout) -> str:
    rows = [row for subgroup in layout.subgroups for row in subgroup.rows.tolist()]
    text = f"{layout.model_name}: {plural(elements(layout, rows), 'element')} to train in {plural(len(rows), 'tensor')}"
    if frozen := layout.frozen_rows:
        text += f", {elements(layout, frozen):,} frozen in {len(frozen):,}"
    return text + run_length(layout)


def summary_rows(layout: Layout, groups: dict[str, dict[str, Any]]) -> list[tuple[str, ...]]:
    """Return the table's rows. Torch groups that differ only in depth share one, with the range of their rates."""
    alike: dict[tuple[Any, ...], list[str]] = {}
    for subgroup in layout.subgroups:
        parts = subgroup.name.split("/")
        place = max((i for i, part in enumerate(parts) if subgroup.depths and _DEPTH.fullmatch(part)), default=None)
        others = [factor for factor in subgroup.factors if ".layer_decay" not in factor.source]
        key = (subgroup.name,) if place is None else (*parts[:place], None, *parts[place + 1 :], *others)
        alike.setdefault(key, []).append(subgroup.name)
    rows = []
    for names in alike.values():
        own = [groups[name] for name in names]
        rates = dict.fromkeys(figure(group["lr"]) for group in (own[0], own[-1]))
        (title,) = fold(_DEPTH.sub(r"layer.\1.", name) for name in names) if len(names) > 1 else names
        counts = [f"{sum(group[key] for group in own):,}" for key in ("tensors", "elements")]
        title = re.sub(r"layer\.\{([^/]*)\}\.", r"layer\1", title)
        rows.append((title, *counts, own[0]["optimizer"], "..".join(rates), figure(own[0]["weight_decay"])))
    return rows


def inferred(layout: Layout) -> list[str]:
    """Return one line for each inference."""
    lines = []
    for inference in layout.inferences:
        names = some(fold(_module_or_tensor(layout.names[row] for row in inference.rows)), 3) or "nothing"
        lines.append(f"{inference.subject}: {names}{grounds(inference)}")
    return lines


def grounds(inference: Inference) -> str:
    return f" ({inference.evidence}; override: {inference.override})"


def _module_or_tensor(names: Iterable[str]) -> Iterable[str]:
    return dict.fromkeys(re.sub(r"\.(weight|bias)$", "", name) for name in names)


def table(layout: Layout) -> str:
    groups = torch_groups(layout)
    summary = summary_rows(layout, groups)
    fits = sum(max(map(len, column)) + 2 for column in zip(HEADER, *summary)) <= WIDTH + 2
    sections = [wrap(headline(layout)), columns(HEADER if fits else (*HEADER[:-1], "decay"), summary, left=(0, 3))]
    alike: dict[tuple[str, ...], dict[str, None]] = {}
    for subgroup in layout.subgroups:
        # With an eps of its own, a torch group differs from the others of its group.
        name = subgroup.name if "eps" in subgroup.multipliers else subgroup.group.name
        alike.setdefault(tuple(_settings(subgroup.group, groups[subgroup.name], layout.sizes)), {})[name] = None
    sections += [_section(f"Settings of {some(list(names), _MOST_NAMES)}", lines) for lines, names in alike.items()]
    if layout.settings.on_nonfinite is not None:
        sections.append(f"on_nonfinite: {layout.settings.on_nonfinite or 'false'}")
    if layout.settings.in_backward:
        sections.append("in_backward: each tensor is updated as soon as its gradient is whole")
    sections += [_section("Rows and pieces", _first(_cuts(layout))), _memory(layout, groups)]
    sections += [_layer_decay(layout, rule) for rule in layout.blocks]
    sections += [_section("Tags", _first(list(tag_lines(layout)))), _section("Inferred", inferred(layout))]

    rows_by_group: dict[str, list[int]] = {}
    for subgroup in layout.subgroups:  # without the depth, so that the blocks fold
        name = "/".join([subgroup.group.name, *(rule for rule in subgroup.rules if rule not in subgroup.depths)])
        rows_by_group.setdefault(name, []).extend(subgroup.rows.tolist())
    for title, rows in [
        *((f"In {name}", rows) for name, rows in rows_by_group.items()),
        ("Frozen", layout.frozen_rows),
    ]:
        sections.append(_section(title, _first(fold(layout.names[row] for row in sorted(rows)))))
    for part, mask in layout.parts.items():
        sections.append(
            _section(f"In part {part}", _first(fold(layout.names[r] for r in sorted(layout.subgroup_of) if mask[r])))
        )
    tied = [f"{layout.names[row]} = {some(fold(layout.other_names(row)), 4)}" for row in layout.ties]
    kept = fold(name for name, entry in layout.frozen_stats if entry.frozen_stats)
    sections += [_section("Frozen statistics", _first(kept)), _section("Tied", _first(tied))]
    sections += [_section("Notes", layout.notes), _section("Warnings", layout.warnings)]
    return "\n\n".join(filter(None, sections))


def _cuts(layout: Layout) -> list[str]:
    alike: dict[str, list[str]] = {}
    for row, cut in sorted(layout.cuts.items()):
        alike.setdefault(cut.text, []).append(layout.names[row])
    return [f"{some(fold(names), 4)}: {text}" for text, names in alike.items()]


def _memory(layout: Layout, groups: dict[str, dict[str, Any]]) -> str:
    """Return a table with a row for each group of the config."""
    if layout.dtypes is None:
        return ""
    owned: dict[str, list[dict[str, Any]]] = {}
    for group in groups.values():
        owned.setdefault(group["group"], []).append(group)
    if len(owned) > 1:
        owned["all together"] = list(groups.values())
    rows = []
    for name, own in owned.items():
        sizes = [[group["bytes"][key] for group in own] for key in ("weights", "gradients", "state")]
        dtypes = ", ".join(sorted({dtype for group in own for dtype in group["dtypes"]}))
        rows.append((name, dtypes, *("unknown" if None in size else _bytes(sum(size)) for size in sizes)))
    if frozen := sum(elements(layout, [row]) * layout.dtypes[row].itemsize for row in layout.frozen_rows):
        rows.append(("frozen tensors", "", _bytes(frozen), "", ""))
    return columns(("memory of", "dtype", "weights", "gradients", "state"), rows, left=(0, 1))


def _bytes(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.4g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _section(title: str, lines: Sequence[str]) -> str:
    return "\n".join([wrap(title), *(wrap(line, 2) for line in lines)]) if lines else ""


def _first(lines: list[str]) -> list[str]:
    rest = len(lines) - _MOST_NAMES
    return lines if rest <= 1 else [*lines[:_MOST_NAMES], f"... and {rest:,} more lines"]


def is_coupled(group: Group) -> bool:
    """Return whether a group's weight decay is an L2 term in the gradient, which an adaptive optimizer rescales."""
    optimizer = group.optimizer
    decoupled = optimizer.traits.decoupled_decay or optimizer.values.get("decoupled_weight_decay")
    return optimizer.traits.is_torch and not decoupled


def _settings(group: Group, described: dict[str, Any], sizes: Sizes) -> Iterator[str]:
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
    yield from (f"{schedule_key(what)}: {text}" for what, text in described["option_schedules"].items())
    yield from described["durations"]
    if group.max_grad_norm_each:
        yield f"max_grad_norm: {group.max_grad_norm_each:g}, each tensor by itself"
    if group.update_every:
        yield f"updated once in {group.update_every} steps, on the mean gradient"
    if group.precision is not None:
        yield f"precision: {str(group.precision).lower()}"
    if group.frozen_after:
        yield f"frozen after {_when(group.frozen_after, sizes)}"
    if group.max_grad_norm:
        yield f"max_grad_norm: {group.max_grad_norm:g}, {'by itself' if group.clips_alone else 'one shared norm'}"
    if described["frozen_until"]:
        yield f"frozen until {_when(group.frozen_until, sizes)}"


def _when(duration: Any, sizes: Any) -> str:
    text = moment(duration, sizes)
    return f"step {text}" if isinstance(duration, int) else text


def _layer_decay(layout: Layout, rule: str) -> str:
    factors = block_factors(layout, rule)
    rate = layout.settings.rules[rule].layer_decay or 1
    powers = layout.block_powers.get(rule) or list(range(len(factors), 0, -1))
    last = max(powers) + 1
    rows = [("before the blocks", last), *zip(factors, powers), ("after the blocks", 0)]
    cells = [(f"layer{last - power}", block, figure(rate**power)) for block, power in rows]
    return (
        f"{wrap(f'Layer decay {rate:g} of rule {rule}')}\n{columns(('depth', 'block', 'factor'), cells, left=(0, 1))}"
    )

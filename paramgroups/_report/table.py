"""A plan as text: the table of its groups, and why one tensor gets what it does."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .._config import values as parse
from .._config.keys import CONTROLS, GROUP_KEYS
from .._config.laws import Law, Multiplier, Term, terms
from .._config.schedules import SCHEDULE_KEYS, schedule_key
from .._config.selectors import describe
from .._config.settings import Group
from .._errors import config_error, some, suggest
from .._planning.data import Layout, Subgroup
from .._roles.depth import Inference
from .._schedules.sizes import Sizes
from .data import block_factors, elements, group_durations, moment, run_length, tag_lines, tag_reasons, torch_groups
from .text import WIDTH, columns, figure, fold, plural, shown, wrap

# A plan as text for the terminal.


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


# Which annotation or key decided each value of one tensor.


def why(layout: Layout, name: str) -> str:
    # Several tensors may stand for one name: `weight:g` and `weight:v`.
    rows = [row for row, stored in enumerate(layout.names) if stored == name or stored.startswith(f"{name}:")]
    if not rows:
        below = [stored for stored in layout.names if stored.startswith(f"{name}.")]
        remedy = f"It is a module: ask about one of {some(below, 4)}." if below else suggest(name, layout.names)
        raise config_error([(str(name), f"the plan has no parameter of this name. {remedy}")])
    first_of = {row: first for first, tied in layout.ties.items() for row in tied}
    return "\n\n".join(explain(layout, first_of.get(row, row)) for row in rows)


def explain(layout: Layout, row: int) -> str:
    title = f"{layout.names[row]} {tuple(layout.shapes[row])}"
    return "\n".join([wrap(title), *(wrap(line, 2) for line in reasons(layout, row))])


def reasons(layout: Layout, row: int) -> Iterator[str]:
    group, rules = layout.group_of(row), [layout.settings.rules[name] for name in layout.rules_of(row)]
    if others := layout.other_names(row):
        yield f"tied to: {some(others)}"
    yield f"group: {group.name}, as {layout.claims[layout.winner[row]].reason}"
    yield from tag_reasons(layout, row, group)
    annotations = layout.annotations
    tags = [tag for name in layout.ties.get(row, [row]) for tag in annotations.chain(annotations.nearest[name])]
    for name, rows in layout.excluded.items():
        if rows[row] and (entry := layout.settings.groups.get(name) or layout.settings.rules[name]).exclude:
            yield f"not in {name}: {entry.path}.exclude: {describe(entry.exclude)}"
    for rule in rules:
        if tag := next((tag for tag in tags if tag.source and rule.name in tag.names), None):
            yield f"rule: {rule.name}, as {tag} names it"
        else:
            reason = f"{rule.path}.match: {describe(rule.match)}" if rule.match else "it applies everywhere"
            yield f"rule: {rule.name}, as {reason}"
    yield from (
        f"inferred: {inference.subject}{grounds(inference)}" for inference in layout.inferences if row in inference.rows
    )
    for layer, deciding in layout.frozen_stats:
        if deciding.frozen_stats and layer == layout.names[row].rpartition(".")[0]:
            yield f"running statistics: frozen, by {deciding.path_of('frozen_stats')}"
    subgroup = layout.subgroup_of.get(row)
    switches = [entry.path_of("frozen") for entry in (group, *rules) if entry.frozen is (subgroup is None)]
    if group.frozen and not any(origin.frozen for origin in group.origins):
        switches[0] = "a frozen_after that comes no later than frozen_until"
    if subgroup is None:
        cause = "no optimizer has it" if layout.arrived_trainable[row] else "it arrived with requires_grad=False"
        yield f"frozen: {'by ' + ' and '.join(switches) if switches else cause}"
        return
    if not layout.arrived_trainable[row]:
        yield f"unfrozen: by {' and '.join(switches)}"
    yield from _values(layout, subgroup, row)


def _values(layout: Layout, subgroup: Subgroup, row: int) -> Iterator[str]:
    group, sources = subgroup.group, subgroup.group.sources
    name = group.optimizer.title

    def origin(key: str) -> str:
        return sources[key] if "." in sources[key] else f"top-level {key}"

    yield f"torch group: {subgroup.name}"
    yield f"optimizer: {name}, {'from ' + origin('optimizer') if 'optimizer' in sources else 'the default'}"
    for link in group.optimizer.chain:
        yield from (f"{key}: {value}, from {link.paths[key]}" for key, value in link.options.items())
    yield from (f"{key}: {value}, from group_options" for key, value in group.group_options)
    entries = [*group.origins, *map(layout.settings.rules.__getitem__, subgroup.rules)]
    for what in subgroup.multipliers:
        if group.base(what) is None:
            continue
        base = f"from {origin(what)}" if what in sources else f"the default of {name}"
        base = (
            "given above" if what == "eps" and what in {**group.optimizer.given, **dict(group.group_options)} else base
        )
        factors = "".join(f" x {figure(f.value)} ({f.source})" for f in subgroup.factors if f.what == what)
        text = f" = {figure(group.base(what))} ({base}){factors}" if factors else f", {base}"
        coupled = "; coupled L2" if what == "weight_decay" and subgroup.base(what) and is_coupled(group) else ""
        yield f"{what}: {figure(subgroup.base(what))}{text}{coupled}"
        for entry in entries:
            if any(isinstance(term, Law) for term in terms(entry.multipliers.get(what, 1.0))):
                yield f"{entry.path}.{what}_mult: {_filled_in(layout, entry.multipliers[what], row)}"
    for what, schedule in group.schedules.items():
        if what in SCHEDULE_KEYS or group.base(what) is not None:
            yield f"{schedule_key(what)}: {schedule}, from {origin(schedule_key(what))}"
    yield from group_durations(group, layout.sizes)
    for key in [key for key in (*CONTROLS, "group_by") if key in GROUP_KEYS and hasattr(group, key)]:
        if key in sources or getattr(group, key):
            yield f"{key}: {_control(layout, group, key)}, from {origin(key) if key in sources else group.path_of(key)}"
    for key, value in layout.settings.options.items():
        yield f"{key}: {shown(value)}, from top-level {key}"
    if cut := layout.cuts.get(row):
        keys = [f"{entry.path}.{key}" for entry in entries for key, _ in entry.cut_keys]
        yield f"the class sees {cut.text}, by {' and '.join(keys)}" if keys else f"the class sees {cut.text}"
    if parts := [part for part, rows in layout.parts.items() if rows[row]]:
        yield f"parts: {', '.join(parts)}"


def _control(layout: Layout, group: Group, key: str) -> str:
    value = getattr(group, key)
    if GROUP_KEYS[key].kind in (parse.duration, parse.length):
        return moment(value, layout.sizes)
    if key == "max_grad_norm" and group.max_grad_norm_each:
        return f"{group.max_grad_norm_each} for each tensor"
    return shown(value)


def _filled_in(layout: Layout, multiplier: Multiplier, row: int) -> str:
    def text(term: Term) -> str:
        if not isinstance(term, Law):
            return "a function" if callable(term) else figure(term)
        of, base = layout.fans.numbers(term, row) if layout.fans else (term.of, term.base)
        labels = [f"{key} " if isinstance(key, str) else "" for key in (term.of, term.base)]
        return f"({labels[0]}{of:.10g} / {labels[1]}{base:.10g}) ^ {term.power:g}"

    return " x ".join(map(text, terms(multiplier)))

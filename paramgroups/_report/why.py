"""Which annotation or key decided each value of one tensor."""

from __future__ import annotations

from collections.abc import Iterator

from .._config import values as parse
from .._config.keys import CONTROLS, GROUP_KEYS
from .._config.laws import Law, Multiplier, Term, terms
from .._config.schedules import SCHEDULE_KEYS, schedule_key
from .._config.selectors import describe
from .._config.settings import Group
from .._errors import config_error, some, suggest
from .._planning.layout import Layout, Subgroup
from .durations import group_durations, moment
from .table import grounds, is_coupled
from .tags import tag_reasons
from .text import figure, shown, wrap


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

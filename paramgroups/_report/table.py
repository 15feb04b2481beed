"""A plan as text: the table of its groups, and why one tensor gets what it does."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .._config.keys import CONTROLS, FREEZE_TIMES, GROUP_KEYS, OPTIMIZER_KEYS, PLAIN_CONTROLS
from .._config.laws import Law, Multiplier, Term, terms
from .._config.schedules import SCHEDULE_KEYS, schedule_key
from .._config.selectors import selector_text
from .._config.settings import Group
from .._config.values import Duration
from .._errors import config_error, some, suggest
from .._planning.data import PlanData, PlannedGroup
from .._roles.depth import Inference
from .._schedules.sizes import Sizes
from .data import elements, group_durations, length_in_words, moment, tag_lines, tag_reasons, torch_groups
from .text import WIDTH, columns, figure, fold, plural, shown, wrap

HEADER = ("torch group", "tensors", "elements", "optimizer", "lr", "weight decay")
_DEPTH = re.compile(r"\blayer(\d+)\b")
_MOST_NAMES = 24  # in one list; `to_dict` has them all


def headline(data: PlanData) -> str:
    indices = [index for planned_group in data.planned_groups for index in planned_group.indices.tolist()]
    text = (
        f"{data.model_name}: {plural(elements(data, indices), 'element')} to train in {plural(len(indices), 'tensor')}"
    )
    if frozen := data.frozen_indices:
        text += f", {elements(data, frozen):,} frozen in {len(frozen):,}"
    return text + length_in_words(data)


def summary_rows(data: PlanData, groups: dict[str, dict[str, Any]]) -> list[tuple[str, ...]]:
    """Return the table's rows. Torch groups that differ only in depth share one, with the range of their rates."""
    alike: dict[tuple[Any, ...], list[str]] = {}
    for planned_group in data.planned_groups:
        segments = planned_group.name.split("/")
        place = max(
            (i for i, segment in enumerate(segments) if planned_group.depths and _DEPTH.fullmatch(segment)),
            default=None,
        )
        others = [factor for factor in planned_group.factors if not factor.path.endswith(".layer_decay")]
        key = (planned_group.name,) if place is None else (*segments[:place], None, *segments[place + 1 :], *others)
        alike.setdefault(key, []).append(planned_group.name)
    rows = []
    for names in alike.values():
        described = [groups[name] for name in names]
        rates = dict.fromkeys(figure(group["lr"]) for group in (described[0], described[-1]))
        (title,) = fold(_DEPTH.sub(r"layer.\1.", name) for name in names) if len(names) > 1 else names
        counts = [f"{sum(group[key] for group in described):,}" for key in ("tensors", "elements")]
        title = re.sub(r"layer\.\{([^/]*)\}\.", r"layer\1", title)
        rows.append((title, *counts, described[0]["optimizer"], "..".join(rates), figure(described[0]["weight_decay"])))
    return rows


def inferred(data: PlanData) -> list[str]:
    """Return one line for each inference."""
    lines = []
    for inference in data.inferences:
        names = some(fold(_module_or_tensor(data.names[index] for index in inference.indices)), 3) or "nothing"
        lines.append(f"{inference.subject}: {names}{grounds(inference)}")
    return lines


def grounds(inference: Inference) -> str:
    return f" ({inference.evidence}; override: {inference.override})"


def _module_or_tensor(names: Iterable[str]) -> Iterable[str]:
    return dict.fromkeys(re.sub(r"\.(weight|bias)$", "", name) for name in names)


def table(data: PlanData) -> str:
    groups = torch_groups(data)
    summary = summary_rows(data, groups)
    fits = sum(max(map(len, column)) + 2 for column in zip(HEADER, *summary)) <= WIDTH + 2
    sections = [wrap(headline(data)), columns(HEADER if fits else (*HEADER[:-1], "decay"), summary, left=(0, 3))]
    alike: dict[tuple[str, ...], dict[str, None]] = {}
    for planned_group in data.planned_groups:
        # With an eps of its own, a torch group differs from the others of its group.
        name = planned_group.name if "eps" in planned_group.multipliers else planned_group.group.name
        alike.setdefault(tuple(_settings(planned_group.group, groups[planned_group.name], data.sizes)), {})[name] = None
    sections += [_section(f"Settings of {some(list(names), _MOST_NAMES)}", lines) for lines, names in alike.items()]
    for name, value in data.settings.options.items():
        if value != (key := OPTIMIZER_KEYS[name]).default:
            sections.append(wrap(key.shown.format(name=name, value=shown(value))))
    sections += [_section("Rows and pieces", _first(_cuts(data))), _memory(data, groups)]
    sections += [_layer_decay(data, rule) for rule in data.blocks]
    sections += [_section("Tags", _first(list(tag_lines(data)))), _section("Inferred", inferred(data))]

    indices_by_group: dict[str, list[int]] = {}
    for planned_group in data.planned_groups:  # without the depth, so that the blocks fold
        name = "/".join(
            [planned_group.group.name, *(rule for rule in planned_group.rules if rule not in planned_group.depths)]
        )
        indices_by_group.setdefault(name, []).extend(planned_group.indices.tolist())
    for title, indices in [
        *((f"In {name}", indices) for name, indices in indices_by_group.items()),
        ("Frozen", data.frozen_indices),
    ]:
        sections.append(_section(title, _first(fold(data.names[index] for index in sorted(indices)))))
    for part, mask in data.parts.items():
        sections.append(
            _section(f"In part {part}", _first(fold(data.names[r] for r in sorted(data.planned_group_of) if mask[r])))
        )
    tied = [f"{data.names[index]} = {some(fold(data.other_names(index)), 4)}" for index in data.ties]
    kept = fold(name for name, entry in data.frozen_stats if entry.frozen_stats)
    sections += [_section("Frozen statistics", _first(kept)), _section("Tied", _first(tied))]
    sections += [_section("Notes", data.notes), _section("Warnings", data.warnings)]
    return "\n\n".join(filter(None, sections))


def _cuts(data: PlanData) -> list[str]:
    alike: dict[str, list[str]] = {}
    for index, cut in sorted(data.cuts.items()):
        alike.setdefault(cut.text, []).append(data.names[index])
    return [f"{some(fold(names), 4)}: {text}" for text, names in alike.items()]


def _memory(data: PlanData, groups: dict[str, dict[str, Any]]) -> str:
    """Return a table with a row for each group of the config."""
    if data.dtypes is None:
        return ""
    owned: dict[str, list[dict[str, Any]]] = {}
    for group in groups.values():
        owned.setdefault(group["group"], []).append(group)
    if len(owned) > 1:
        owned["all together"] = list(groups.values())
    rows = []
    for name, described in owned.items():
        sizes = [[group["bytes"][key] for group in described] for key in ("weights", "gradients", "state")]
        dtypes = ", ".join(sorted({dtype for group in described for dtype in group["dtypes"]}))
        rows.append((name, dtypes, *("unknown" if None in size else _bytes(sum(size)) for size in sizes)))
    if frozen := sum(elements(data, [index]) * data.dtypes[index].itemsize for index in data.frozen_indices):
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
    yield from (f"{name}: {described[name]}" for name in SCHEDULE_KEYS.values() if described[name])
    yield from (f"{schedule_key(what)}: {text}" for what, text in described["option_schedules"].items())
    yield from described["durations"]
    if group.max_grad_norm_each:
        yield f"max_grad_norm: {group.max_grad_norm_each:g}, each tensor by itself"
    if group.max_grad_norm:
        yield f"max_grad_norm: {group.max_grad_norm:g}, {'by itself' if group.clips_alone else 'one shared norm'}"
    for name, key in PLAIN_CONTROLS.items():
        if (value := getattr(group, name)) != key.as_kept(None):
            yield key.shown.format(name=name, value=_when(value, sizes) if name in FREEZE_TIMES else shown(value))


def _when(duration: Duration, sizes: Sizes) -> str:
    text = moment(duration, sizes)
    return f"step {text}" if isinstance(duration, int) else text


def _layer_decay(data: PlanData, rule: str) -> str:
    rate, powers = data.settings.rules[rule].layer_decay or 1, data.block_powers[rule]
    last = max(powers) + 1
    places = [("before the blocks", last), *zip(data.blocks[rule], powers), ("after the blocks", 0)]
    rows = [(f"layer{last - power}", block, figure(rate**power)) for block, power in places]
    return (
        wrap(f"Layer decay {rate:g} of rule {rule}") + "\n" + columns(("depth", "block", "factor"), rows, left=(0, 1))
    )


# Which annotation or key decided each value of one tensor.


def why(data: PlanData, name: str) -> str:
    # Several tensors may stand for one name: `weight:g` and `weight:v`.
    indices = [index for index, stored in enumerate(data.names) if stored == name or stored.startswith(f"{name}:")]
    if not indices:
        below = [stored for stored in data.names if stored.startswith(f"{name}.")]
        remedy = f"It is a module: ask about one of {some(below, 4)}." if below else suggest(name, data.names)
        raise config_error([(str(name), f"the plan has no parameter of this name. {remedy}")])
    first_of = {index: first for first, tied in data.ties.items() for index in tied}
    return "\n\n".join(_why_one(data, first_of.get(index, index)) for index in indices)


def _why_one(data: PlanData, index: int) -> str:
    title = f"{data.names[index]} {tuple(data.shapes[index])}"
    return "\n".join([wrap(title), *(wrap(line, 2) for line in reasons(data, index))])


def reasons(data: PlanData, index: int) -> Iterator[str]:
    group, rules = data.group_of(index), [data.settings.rules[name] for name in data.rules_of(index)]
    if others := data.other_names(index):
        yield f"tied to: {some(others)}"
    yield f"group: {group.name}, as {data.claims[data.claim_of[index]].reason}"
    yield from tag_reasons(data, index, group)
    annotations = data.annotations
    tags = [tag for name in data.ties.get(index, [index]) for tag in annotations.chain(annotations.nearest[name])]
    for name, indices in data.excluded.items():
        if indices[index] and (entry := data.settings.groups.get(name) or data.settings.rules[name]).exclude:
            yield f"not in {name}: {entry.path}.exclude: {selector_text(entry.exclude)}"
    for rule in rules:
        if tag := next((tag for tag in tags if tag.source and rule.name in tag.names), None):
            yield f"rule: {rule.name}, as {tag} names it"
        else:
            reason = f"{rule.path}.match: {selector_text(rule.match)}" if rule.match else "it applies everywhere"
            yield f"rule: {rule.name}, as {reason}"
    yield from (
        f"inferred: {inference.subject}{grounds(inference)}"
        for inference in data.inferences
        if index in inference.indices
    )
    for layer, deciding in data.frozen_stats:
        if deciding.frozen_stats and layer == data.names[index].rpartition(".")[0]:
            yield f"running statistics: frozen, by {deciding.path_of('frozen_stats')}"
    planned_group = data.planned_group_of.get(index)
    switches = [entry.path_of("frozen") for entry in (group, *rules) if entry.frozen is (planned_group is None)]
    if group.frozen and not any(origin.frozen for origin in group.origins):
        switches[0] = "a frozen_after that comes no later than frozen_until"
    if planned_group is None:
        cause = "no optimizer has it" if data.arrived_trainable[index] else "it arrived with requires_grad=False"
        yield f"frozen: {'by ' + ' and '.join(switches) if switches else cause}"
        return
    if not data.arrived_trainable[index]:
        yield f"unfrozen: by {' and '.join(switches)}"
    yield from _values(data, planned_group, index)


def _values(data: PlanData, planned_group: PlannedGroup, index: int) -> Iterator[str]:
    group, sources = planned_group.group, planned_group.group.sources
    name = group.optimizer.title

    def origin(key: str) -> str:
        return sources[key] if "." in sources[key] else f"top-level {key}"

    yield f"torch group: {planned_group.name}"
    yield f"optimizer: {name}, {'from ' + origin('optimizer') if 'optimizer' in sources else 'the default'}"
    for link in group.optimizer.chain:
        yield from (f"{key}: {value}, from {link.paths[key]}" for key, value in link.options.items())
    yield from (f"{key}: {value}, from group_options" for key, value in group.group_options)
    entries = [*group.origins, *map(data.settings.rules.__getitem__, planned_group.rules)]
    for what in planned_group.multipliers:
        if group.base(what) is None:
            continue
        base = f"from {origin(what)}" if what in sources else f"the default of {name}"
        base = (
            "given above" if what == "eps" and what in {**group.optimizer.given, **dict(group.group_options)} else base
        )
        factors = "".join(f" x {figure(f.value)} ({f.source})" for f in planned_group.factors if f.what == what)
        text = f" = {figure(group.base(what))} ({base}){factors}" if factors else f", {base}"
        coupled = "; coupled L2" if what == "weight_decay" and planned_group.base(what) and is_coupled(group) else ""
        yield f"{what}: {figure(planned_group.base(what))}{text}{coupled}"
        for entry in entries:
            if any(isinstance(term, Law) for term in terms(entry.multipliers.get(what, 1.0))):
                yield f"{entry.path}.{what}_mult: {_filled_in(data, entry.multipliers[what], index)}"
    for what, schedule in group.schedules.items():
        if what in SCHEDULE_KEYS or group.base(what) is not None:
            yield f"{schedule_key(what)}: {schedule}, from {origin(schedule_key(what))}"
    yield from group_durations(group, data.sizes)
    for key in [key for key in (*CONTROLS, "group_by") if key in GROUP_KEYS and hasattr(group, key)]:
        if key in sources or getattr(group, key):
            yield f"{key}: {_control(data, group, key)}, from {origin(key) if key in sources else group.path_of(key)}"
    for key, value in data.settings.options.items():
        yield f"{key}: {shown(value)}, from top-level {key}"
    if cut := data.cuts.get(index):
        keys = [f"{entry.path}.{key}" for entry in entries for key, _ in entry.cut_keys]
        yield f"the class sees {cut.text}, by {' and '.join(keys)}" if keys else f"the class sees {cut.text}"
    if parts := [part for part, indices in data.parts.items() if indices[index]]:
        yield f"parts: {', '.join(parts)}"


def _control(data: PlanData, group: Group, key: str) -> str:
    value = getattr(group, key)
    if key in FREEZE_TIMES:
        return moment(value, data.sizes)
    if key == "max_grad_norm" and group.max_grad_norm_each:
        return f"{group.max_grad_norm_each} for each tensor"
    return shown(value)


def _filled_in(data: PlanData, multiplier: Multiplier, index: int) -> str:
    def text(term: Term) -> str:
        if not isinstance(term, Law):
            return "a function" if callable(term) else figure(term)
        of, base = data.fans.numbers(term, index) if data.fans else (term.of, term.base)
        labels = [f"{key} " if isinstance(key, str) else "" for key in (term.of, term.base)]
        return f"({labels[0]}{of:.10g} / {labels[1]}{base:.10g}) ^ {term.power:g}"

    return " x ".join(map(text, terms(multiplier)))

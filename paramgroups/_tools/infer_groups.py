"""Turns what each tensor gets into few groups and rules."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from .._annotations import read_annotations
from .._config.optimizers import OptimizerSettings
from .._config.read import is_importable
from .._config.traits import TORCH_OPTIMIZERS
from .._config.typed import dotted_name, signature_of
from .._errors import Problems
from .._grouping import named_by_annotations
from .._roles.example import Bits, indices_in
from .._roles.roles import Roles
from .._traverser import Tree
from .infer_selectors import (
    CLASS,
    Candidate,
    Coverer,
    Rates,
    bits_at,
    bits_of,
    exact_name,
    find_factor,
    find_layer_decay,
    spelt,
    vocabulary,
)
from .observed import ObservedGroup, digits, merged, tidy

_ENTRY = 1.5  # what one more group or rule costs, beside its selectors
_TOPS_TRIED = 4


class Values(NamedTuple):
    kind: Kind
    lr: float | None
    weight_decay: float


class Draft(NamedTuple):
    config: dict[str, Any]
    cost: float


def drafts(tree: Tree, wanted: dict[int, Values], parts: list[set[int]]) -> Iterator[dict[str, Any]]:
    """Yield configs from the plainest to the most literal. The caller checks each, since ties may spoil one."""
    roles = Roles(tree)
    sure = vocabulary(roles, with_heads=False)
    for terms in (vocabulary(roles, with_heads=True), sure):
        grouper = Grouper(roles, wanted, terms, sure)
        yield {**grouper.best(), **grouper.parts(parts)}
    grouper = Grouper(roles, wanted, [], [])
    yield {**grouper.literal(), **grouper.parts(parts)}


class Grouper:
    """No two of its groups select one tensor, so their order does not matter."""

    def __init__(self, roles: Roles, wanted: dict[int, Values], terms: list[Candidate], sure: list[Candidate]) -> None:
        """Keep the terms to select with.

        `sure` has those that need no forward pass, which alone may freeze or make parts.
        """
        self._roles, self._tree, self._wanted = roles, roles.tree, wanted
        self._terms, self._coverer, self._sure = terms, Coverer(roles.tree, terms), Coverer(roles.tree, sure)
        self._trained = bits_at(wanted)
        self._annotations = read_annotations(roles.tree, Problems())
        self._annotated = sorted(named_by_annotations(self._annotations))

    def best(self) -> dict[str, Any]:
        rates = {index: values.lr for index, values in self._wanted.items() if values.lr is not None}
        decays, left = find_layer_decay(self._roles, rates, self._coverer)
        options = [self._draft(decays, left)] if decays else []
        if not decays or len(set(rates.values())) <= 8:  # a few blocks with rates of their own may look like a decay
            options.append(self._draft([], rates))
        return min(options, key=lambda draft: draft.cost).config

    def parts(self, parts: list[set[int]]) -> dict[str, Any]:
        named, taken = {}, set[str]()
        for bits in map(bits_at, parts):
            terms = self._sure.union(bits, self._trained & ~bits)
            named[_unique(_name(terms), taken)] = spelt(terms)
        return {"parts": named} if named else {}

    def literal(self) -> dict[str, Any]:
        """Return a config that names each tensor, and spells out all values of each group."""
        cells = self._cells(self._wanted)
        first = next(iter(cells))
        top: dict[str, Any] = {**values_of(*first), "group_options": {}}
        groups = {
            f"group{number}": {
                "match": [exact_name(self._tree, index) for index in indices_in(bits)],
                **in_a_group(values_of(*values, literal=True), top, literal=True),
            }
            for number, (values, bits) in enumerate(cells.items())
        }
        rules = {**self._frozen(), **dict.fromkeys(self._annotated)}
        return {**at_the_top(top, first.kind), "groups": groups, **({"rules": rules} if rules else {})}

    def _draft(self, decays: list[dict[str, Any]], rates: Rates) -> Draft:
        rules: list[tuple[str, dict[str, Any]]] = [("depth", rule) for rule in decays]
        wanted = {index: values._replace(lr=rates.get(index)) for index, values in self._wanted.items()}
        kinds = [term for term in self._terms if term.cost < CLASS][:64]
        while found := find_factor(rates, {index: values.kind for index, values in wanted.items()}, kinds):
            term, ratio, rates = found
            rules.append((_name([term]), {"match": term.selector, "lr_mult": ratio}))
            wanted = {index: values._replace(lr=rates.get(index)) for index, values in wanted.items()}
        wanted = _merged(wanted)
        cost = (_ENTRY + 1) * len(rules)
        plain = self._with_groups(wanted, rules, cost)
        spared, filled = self._without_spared(wanted)
        if not spared:
            return plain
        cover = self._coverer.cover(spared, bits_at(index for index, values in wanted.items() if values.weight_decay))
        rules = [*rules, ("no_decay", {**cover.keys(), "weight_decay_mult": 0})]
        # A rule goes on holding when somebody adds a group, so it is worth a little more.
        ruled = self._with_groups(filled, rules, cost + _ENTRY + cover.cost - 0.5)
        return min(ruled, plain, key=lambda draft: draft.cost)

    def _without_spared(self, wanted: dict[int, Values]) -> tuple[Bits, dict[int, Values]]:
        """Return the tensors that are spared from weight decay, and all values as if they were not."""
        counts: dict[tuple[Any, ...], Counter[float]] = {}
        for values in wanted.values():
            if values.weight_decay:
                for key in (values[:2], values[:1]):
                    counts.setdefault(key, Counter())[values.weight_decay] += 1
        filled = {}
        with_matrices = {values[:2] for index, values in wanted.items() if not self._roles.no_decay[index]}
        for index, values in wanted.items():
            # Biases at a rate of their own have no neighbour with a decay, and are spared all the same.
            keys = (values[:2],) if values[:2] in with_matrices else (values[:1],)
            if not values.weight_decay and (found := next(filter(None, map(counts.get, keys)), None)):
                filled[index] = values._replace(weight_decay=found.most_common(1)[0][0])
        return bits_at(filled), wanted | filled

    def _cells(self, wanted: dict[int, Values]) -> dict[Values, Bits]:
        """Sort the tensors into sets with equal values, the largest first."""
        cells: dict[Values, Bits] = {}
        for index in sorted(wanted):
            cells[wanted[index]] = cells.get(wanted[index], 0) | 1 << index
        return dict(sorted(cells.items(), key=lambda item: -item[1].bit_count()))

    def _with_groups(self, wanted: dict[int, Values], rules: list[tuple[str, dict[str, Any]]], cost: float) -> Draft:
        cells = self._cells(wanted)
        # The top level should have few keys of group_options that others lack.
        tops = sorted(cells, key=lambda values: len(values.kind.group_options))
        tops = [top for top in tops if top.kind.group_options.keys() <= tops[0].kind.group_options.keys()]
        tried = [self._under(top, cells, rules, cost) for top in tops[: _TOPS_TRIED if len(cells) < 32 else 1]]
        return min(tried, key=lambda draft: draft.cost)

    def _under(
        self, top: Values, cells: dict[Values, Bits], rules: list[tuple[str, dict[str, Any]]], cost: float
    ) -> Draft:
        common = values_of(*top)
        # A group cannot take a key away, so those that some lack stand in `default`, and not at the top.
        options = common["group_options"]
        shared = {key for key in options if all(key in values.kind.group_options for values in cells)}
        common["group_options"] = {key: value for key, value in options.items() if key in shared}
        claimed = self._claimed_by_annotations(cells)
        groups = {name: in_a_group(values_of(*values), common) for name, (values, _) in claimed.items()}
        if own_options := {key: value for key, value in options.items() if key not in shared}:
            groups["default"] = {"group_options": own_options}
        settled = sum(bits for _, bits in claimed.values())
        taken = {"default", *self._annotated}
        for values, bits in cells.items():
            if values != top and (unsettled := bits & ~settled):
                cover = self._coverer.cover(unsettled, self._trained & ~bits)
                name = _unique(_name(cover.match), taken)
                groups[name] = {**cover.keys(), **in_a_group(values_of(*values), common)}
                cost += _ENTRY + cover.cost
        named = {_unique(name, taken): rule for name, rule in [*self._frozen().items(), *rules]}
        # An annotation must name something, and a rule that is null does nothing.
        off = dict.fromkeys(name for name in self._annotated if name not in claimed)
        sections = {"groups": groups, "rules": {**named, **off}}
        config = {**at_the_top(common, top.kind), **{key: section for key, section in sections.items() if section}}
        for group in groups.values():  # where the top level states it, it holds for another class too
            if "weight_decay" in group and group["weight_decay"] == config.get("weight_decay"):
                del group["weight_decay"]
        if not top.weight_decay and any(values.weight_decay and values[:2] == top[:2] for values in cells):
            cost += _ENTRY  # people state the decay, and then its exceptions
        # On a tie, the top level has the values that the optimizer's constructor got.
        return Draft(config, cost - 0.25 * (top.lr == top.kind.observed.default_lr))

    def _claimed_by_annotations(self, cells: dict[Values, Bits]) -> dict[str, tuple[Values, Bits]]:
        """Return the model's own groups, if the tensors of each get the same."""
        tags, indices = self._annotations.tags, dict[str, list[int]]()
        if not self._annotated or any(len(tag.names) > 1 for tag in tags):
            return {}
        for index in indices_in(self._trained):
            tag = tags[self._annotations.nearest[index]]
            if tag.source and tag.names[0] in self._annotated:
                indices.setdefault(tag.names[0], []).append(index)
        found = {name: bits_at(tagged) for name, tagged in indices.items()}
        claimed = {
            name: (values, of_tag)
            for name, of_tag in found.items()
            for values, bits in cells.items()
            if not of_tag & ~bits
        }
        return claimed if len(claimed) == len(found) else {}

    def _frozen(self) -> dict[str, dict[str, Any]]:
        tree = self._tree
        can_train = np.array([tensor.is_floating_point() or tensor.is_complex() for tensor in tree.tensors])
        frozen = bits_of(tree, can_train) & ~self._trained
        return {"frozen": {**self._sure.cover(frozen, self._trained).keys(), "frozen": True}} if frozen else {}


def _merged(wanted: dict[int, Values]) -> dict[int, Values]:
    rates = merged(values.lr for values in wanted.values() if values.lr is not None)
    decays = merged(values.weight_decay for values in wanted.values())
    return {index: Values(kind, lr and rates[lr], decays[decay]) for index, (kind, lr, decay) in wanted.items()}


def _name(terms: list[Candidate]) -> str:
    selector = terms[0].selector
    conditions = selector.items() if isinstance(selector, dict) else [("name", selector)]
    words = []
    for key, value in conditions:
        if key == "name":
            named = [
                segment
                for segment in re.sub(r"[^\w.]", "", value.replace(":", "_")).split(".")
                if segment not in ("", "weight")
            ]
            words += named[-2:] if named and named[-1].isdecimal() else named[-1:]
        else:
            words.append("vectors" if value == [0, 1] else str(value) if isinstance(value, str) else key)
    name = "_".join(words).strip("_") or "rest"
    return f"part_{name}" if name[0].isdecimal() else name


def _unique(name: str, taken: set[str]) -> str:
    found, number = name, 1
    while found in taken:
        number += 1
        found = f"{name}_{number}"
    taken.add(found)
    return found


# Writes what tensors get as the blocks of a config: in full at the top, and as differences in a group.


# Keys of a schedule that are rates. While the config is being worked out, they hold multiples of the base rate.
ABSOLUTE = ("eta_min", "min_lr", "lr_min", "warmup_lr_init", "max_lr", "base_lr")
_EITHER = {"final_factor": "final_value", "warmup_from": "warmup_from_value"}


@dataclass(frozen=True, eq=False)
class Kind:
    """All that a tensor gets but its lr and its weight decay."""

    observed: ObservedGroup  # the first torch group of this kind
    group_options: dict[str, Any]  # with the labels that a loop may read
    schedule: dict[str, Any] | None


def public_name(target: Callable[..., object]) -> str | Callable[..., object]:
    """Return the shortest dotted path of a class or function, or the object itself if it has none."""
    if target in TORCH_OPTIMIZERS.values() or getattr(target, "__module__", "") == "torch.optim.lr_scheduler":
        return target.__name__
    if not is_importable(target) or target.__module__ == "__main__":
        return target
    segments = target.__module__.split(".")
    for module in (".".join(segments[:end]) for end in range(1, len(segments))):
        names = [name for name, value in vars(sys.modules[module]).items() if value is target]
        if names:
            return f"{module}.{target.__name__ if target.__name__ in names else names[0]}"
    return dotted_name(target)


def written(value: object) -> object:
    if isinstance(value, (tuple, list)):
        return [written(item) for item in value]
    if isinstance(value, torch.dtype) or (callable(value) and is_importable(value) and value.__module__ != "__main__"):
        return {"_target_": "hydra.utils.get_object", "path": dotted_name(value) if callable(value) else str(value)}
    return tidy(value) if isinstance(value, float) and abs(value) < float("inf") else value


def _optimizer(settings: OptimizerSettings) -> dict[str, Any]:
    options = {key: written(value) for key, value in settings.options.items()}
    inner = {settings.inner_key: short(_optimizer(settings.inner))} if settings.inner else {}
    return {"type": public_name(settings.cls), **options, **inner}


def short(block: dict[str, Any]) -> object:
    return block["type"] if [*block] == ["type"] else block


def _schedule(block: dict[str, Any], lr: float) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in block.items():
        if key == "schedulers":
            found[key] = [_schedule(inner, lr) for inner in value]
        elif key in ABSOLUTE:
            found[key] = tidy(value * lr, 1e-10)
        elif key in _EITHER and digits(value * lr, 1e-9) < digits(value, 1e-9):
            found[_EITHER[key]] = tidy(value * lr, 1e-9)
        else:
            found[key] = tidy(value, 1e-9) if key in _EITHER else value
    return found


def values_of(kind: Kind, lr: float | None, weight_decay: float, *, literal: bool = False) -> dict[str, Any]:
    """Return the config keys for one kind of group.

    With `literal`, include what the class's constructor has derived.
    """
    group_options = {**(kind.observed.derived if literal else {}), **kind.group_options}
    return {
        "optimizer": _optimizer(kind.observed.settings.optimizer),
        "lr": lr,
        "weight_decay": weight_decay or 0,
        "group_options": {key: written(value) for key, value in group_options.items()},
        "schedule": _schedule(kind.schedule, lr or 0) if kind.schedule else {"type": "constant"},
    }


def at_the_top(values: dict[str, Any], kind: Kind) -> dict[str, Any]:
    named = signature_of(kind.observed.classes[-1]).defaults
    default = named.get("weight_decay", 0 if named else True)  # a class that takes only groups has no default
    left_out = {
        "lr": None,
        "weight_decay": None if default else 0,
        "group_options": {},
        "schedule": {"type": "constant"},
    }
    found = {key: value for key, value in values.items() if key not in left_out or value != left_out[key]}
    return {key: short(value) if key in ("optimizer", "schedule") else value for key, value in found.items()}


def in_a_group(values: dict[str, Any], top: dict[str, Any], *, literal: bool = False) -> dict[str, Any]:
    """Return the values that differ from `top`. A block amends the top's, unless it would have to take a key away."""
    found = {}
    for key, value in values.items():
        if key in ("optimizer", "schedule", "group_options") and (literal or value != top[key]):
            amends = value.get("type") == top[key].get("type") and value.keys() >= top[key].keys() and not literal
            differing = {name: item for name, item in value.items() if not amends or top[key].get(name) != item}
            found.update({key: short(differing)} if differing else {})
        elif value != top[key] or (key == "weight_decay" and values["optimizer"]["type"] != top["optimizer"]["type"]):
            found[key] = value
    return found

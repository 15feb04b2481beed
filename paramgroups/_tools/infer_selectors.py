"""Finds short selectors, and the rules that multiply, for `infer_config`."""

from __future__ import annotations

import contextlib
import glob
import heapq
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise, permutations, takewhile
from typing import Any, NamedTuple

import numpy as np

from .._config.read import read_settings
from .._errors import ConfigError, Problems
from .._roles.depth import Depths, find_depths
from .._roles.example import Bits, indices_in
from .._roles.globs import globs_for
from .._roles.roles import Roles
from .._roles.stacks import Stack, counted, stacks_among
from .._schedules.sizes import each
from .._traverser import Mask, Tree
from .._wrappers import class_of
from .observed import digits, merged, tidy

# The selectors that a person might write for a model, each with the tensors that it selects.


# What a reader has to take in, and how likely it is to fail on a deeper model.
ROLE, NAME, PATTERN, CLASS, BLOCKS, INDEXED = 1.0, 1.05, 1.2, 1.5, 1.6, 3.0


class Candidate(NamedTuple):
    selector: Any
    bits: Bits
    cost: float


def bits_of(tree: Tree, mask: Mask) -> Bits:
    return int.from_bytes(np.packbits(tree.under_any_name(mask) & tree.is_first, bitorder="little").tobytes(), "little")


def bits_at(indices: Iterable[int]) -> Bits:
    return sum(1 << index for index in set(indices))


def exact_name(tree: Tree, index: int) -> str:
    """Return the name, with what tells it from other tensors under that name, as `:g` does in a weight norm."""
    return glob.escape(tree.stored_names[index])


def vocabulary(roles: Roles, *, with_heads: bool) -> list[Candidate]:
    """Return all selectors worth trying, and of equal ones the cheapest. `with_heads` adds `head` and `hidden`."""
    kinds, names = list(_kinds(roles, with_heads)), _names(roles)
    terms = [*kinds, *names, *_classes(roles), *_blocks(roles)]
    places = _cheapest(term for term in names if term.cost < INDEXED and term.bits.bit_count() > 1)
    terms += [
        Candidate({**kind.selector, "name": place.selector}, kind.bits & place.bits, kind.cost + place.cost - 0.4)
        for kind in _cheapest(kinds)
        for place in places
    ]
    return _cheapest(terms)


def _cheapest(terms: Iterable[Candidate]) -> list[Candidate]:
    found: dict[Bits, Candidate] = {}
    for term in sorted(terms, key=lambda term: term.cost):
        found.setdefault(term.bits, term)
    return [term for term in found.values() if term.bits]


def _kinds(roles: Roles, with_heads: bool) -> Iterator[Candidate]:
    tree = roles.tree
    for role in ("no_decay", "norm", "bias", "embedding", *(("hidden", "head", "expert") if with_heads else ())):
        with contextlib.suppress(ConfigError):  # nothing shows this model's head
            yield Candidate({"role": role}, bits_of(tree, getattr(roles, role)), ROLE)
    yield Candidate({"ndim": [0, 1]}, bits_of(tree, tree.ndims <= 1), ROLE + 0.1)
    for ndim in (1, 2, 4):  # vectors, matrices and convolutions. Three dimensions say nothing of a tensor.
        yield Candidate({"ndim": ndim}, bits_of(tree, tree.ndims == ndim), CLASS)
    yield Candidate({"attr": "_no_weight_decay"}, bits_of(tree, roles.with_attribute("_no_weight_decay")), ROLE + 0.1)


def _names(roles: Roles) -> list[Candidate]:
    """Return globs for the beginnings of names, with or without indices, and for runs of words within names."""
    tree, names = roles.tree, roles.names
    beginnings: dict[str, Bits] = {"*": bits_at(tree.first_indices.tolist())}
    patterns: set[str] = set()
    for name, first in zip(tree.names, tree.first_indices.tolist()):
        parts = [glob.escape(segments) for segments in name.split(".")]
        starred = ["*" if segment.isdecimal() else segment for segment in parts]
        for end in range(1, len(parts) + 1):
            prefix = ".".join(parts[:end])
            beginnings[prefix] = beginnings.get(prefix, 0) | 1 << first
            if "*" in starred[: end - 1] and starred[end - 1] != "*":
                patterns.add(".".join(starred[:end]))
            # An index may be a block's, or a place within one, as in a Sequential.
            for start in range(max(end - 3, 1), end):
                if not parts[start].isdecimal() and parts[start] != "default":  # which is PEFT's name for any adapter
                    patterns.add("*." + ".".join(parts[start:end]))
            if (position := starred.index("*") if "*" in starred[: end - 1] else -1) >= 0:
                patterns.add(".".join([*starred[: position + 1], *parts[position + 1 : end]]))
        for segment in parts:
            if found := re.match(r"(lora|adapter|prompt)_|.*?(norm|gamma|bias|embed|token|scale)", segment):
                patterns.add(f"*.{found[0]}*" if found[1] else f"*{found[2]}*")
    terms = [Candidate(text, bits, _cost(text, NAME)) for text, bits in beginnings.items()]
    if magnitudes := [index for index, name in enumerate(tree.stored_names) if name.endswith(":g")]:
        terms.append(Candidate("*:g", bits_at(tree.first_indices[magnitudes].tolist()), PATTERN))
    return terms + [
        Candidate(text, bits_of(tree, names.matching(text)), _cost(text, PATTERN)) for text in sorted(patterns)
    ]


def _cost(text: str, least: float) -> float:
    segments = text.split(".")
    first_index = next((segment for segment in segments[1:] if segment.isdecimal() or segment == "*"), segments[0])
    is_pinned = first_index.isdecimal() or segments[0].isdecimal()
    return (INDEXED if is_pinned else least) + 0.02 * len(segments) + 0.1 * bool(re.search(r"\w\*|\*\w", text))


def _classes(roles: Roles) -> Iterator[Candidate]:
    for name in sorted({class_of(module).__name__ for module in roles.tree.modules[1:]}):
        indices = roles.of_type(lambda cls, name=name: any(base.__name__ == name for base in cls.__mro__))  # type: ignore[misc]
        yield Candidate({"type": name}, bits_of(roles.tree, indices), CLASS)


def _blocks(roles: Roles) -> Iterator[Candidate]:
    tree = roles.tree
    places = {"": ~tree.nothing()}
    places |= {path: roles.names.matching(path) for stack in roles.stacks if (path := _path(tree, stack.holder))}
    for path, among in places.items():
        stacks = stacks_among(tree, roles.stacks, among)
        blocks = counted(tree, stacks[0].blocks, among) if len(stacks) == 1 else []
        for key, order in (("first_blocks", blocks), ("last_blocks", blocks[::-1])):
            indices = tree.nothing()
            for count, block in enumerate(order[:-1], 1):
                indices[tree.indices(block)] = True
                selector = {**({"name": path} if path else {}), key: count}
                yield Candidate(selector, bits_of(tree, indices & among), BLOCKS + 0.1 * bool(path))


def _path(tree: Tree, node: int) -> str:
    return glob.escape(tree.prefixes[node][:-1])


# Finds a short `match` and `exclude` for a set of tensors.


_TRIED = 12  # selectors that take too much, and are tried with an `exclude`


class Cover(NamedTuple):
    match: list[Candidate]
    exclude: list[Candidate]

    @property
    def cost(self) -> float:
        return sum(term.cost for term in (*self.match, *self.exclude)) + 0.3 * bool(self.exclude)

    def keys(self) -> dict[str, Any]:
        return {key: spelt(terms) for key, terms in self._asdict().items() if terms}


def spelt(terms: list[Candidate]) -> object:
    """Write the terms as one selector, with all roles in one mapping."""
    roles = [
        term.selector["role"] for term in terms if isinstance(term.selector, dict) and [*term.selector] == ["role"]
    ]
    selectors = [term.selector for term in terms if term.selector not in [{"role": role} for role in roles]]
    if roles:
        selectors.insert(0, {"role": roles[0] if len(roles) == 1 else sorted(roles)})
    return selectors[0] if len(selectors) == 1 else selectors


class Coverer:
    def __init__(self, tree: Tree, terms: list[Candidate]) -> None:
        self._tree, self._terms = tree, terms
        self._known: dict[tuple[Bits, Bits], Cover] = {}

    def cover(self, wanted: Bits, unwanted: Bits) -> Cover:
        """Find a short selector for the `wanted` tensors that takes none of the `unwanted`."""
        if (wanted, unwanted) not in self._known:
            self._known[wanted, unwanted] = self._cover(wanted, unwanted)
        return self._known[wanted, unwanted]

    def _cover(self, wanted: Bits, unwanted: Bits) -> Cover:
        near = [term for term in self._terms if term.bits & wanted]
        best = Cover(self.union(wanted, unwanted, near), [])
        if best.cost < 2.4 or wanted.bit_count() == 1:
            return best
        wide = [term for term in near if term.bits & unwanted]
        wide = heapq.nsmallest(
            _TRIED, wide, key=lambda t: (-(t.bits & wanted).bit_count(), (t.bits & unwanted).bit_count(), t.cost)
        )
        for term in wide:
            rest = self.union(wanted & ~term.bits, unwanted, near)
            other = Cover([term, *rest], self.union(term.bits & unwanted, wanted))
            best = min(best, other, key=lambda cover: cover.cost)
        return best

    def union(self, wanted: Bits, unwanted: Bits, among: list[Candidate] | None = None) -> list[Candidate]:
        """Choose terms greedily until all `wanted` tensors are covered. Then drop the needless ones."""
        terms = [term for term in among or self._terms if term.bits & wanted and not term.bits & unwanted]
        # A term's gain only ever falls, so one that is still the best after a recount is the best.
        queue = [(-_gain(term, wanted), position) for position, term in enumerate(terms)]
        heapq.heapify(queue)
        chosen, left = [], wanted
        while left and queue:
            position = heapq.heappop(queue)[1]
            if (gain := _gain(terms[position], left)) and queue and (-gain, position) > queue[0]:
                heapq.heappush(queue, (-gain, position))
            elif gain:
                chosen.append(terms[position])
                left &= ~terms[position].bits
        chosen += [Candidate(exact_name(self._tree, index), 1 << index, 2 * INDEXED) for index in indices_in(left)]
        if len(chosen) < 32:
            for term in sorted(chosen, key=lambda term: -term.cost):
                others = 0
                for other in chosen:
                    others |= other.bits if other is not term else 0
                if not wanted & ~others:
                    chosen.remove(term)
        return chosen


def _gain(term: Candidate, wanted: Bits) -> float:
    # The root of the cost, because one term fewer is worth more than a slightly plainer one.
    return float((term.bits & wanted).bit_count() / term.cost**0.5)


# Finds the rules that multiply: layer decay, and one factor for all tensors of a kind.


Rates = dict[int, float]  # by the first index of each tensor


class Decay(NamedTuple):
    rule: dict[str, Any]
    rates: Rates  # without it
    reach: Bits


def find_layer_decay(roles: Roles, rates: Rates, coverer: Coverer) -> tuple[list[dict[str, Any]], Rates]:
    """Return a rule for each stack whose rates fall geometrically, and the rates that remain."""
    rules, taken = [], 0
    decaying = [stack for stack in roles.stacks if _rate(roles, stack, rates)]
    for stack in sorted(decaying, key=lambda stack: -len(stack.blocks)):
        if (rate := _rate(roles, stack, rates)) is None:  # an earlier rule has covered it
            continue
        scopes = _scopes(roles, stack, [other for other in decaying if other is not stack])
        tried = [_try(roles, {**scope, "layer_decay": rate}, rates, coverer) for scope in scopes]
        tried = [decay for decay in tried if decay and not _takes_from_others(roles, decay, stack, decaying)]
        if fitting := [decay for decay in tried if decay and not decay.reach & taken and _is_one_chain(roles, decay)]:
            best = min(fitting, key=lambda decay: (*_clutter(decay.rates), len(decay.rule)))
            # Another tower may still have all the rates that this rule has explained.
            before, after = ({index: side[index] for index in indices_in(best.reach)} for side in (rates, best.rates))
            is_plainer = _clutter(best.rates) < _clutter(rates) or _clutter(best.rates)[0] == 1
            if is_plainer or (len(decaying) > 1 and _clutter(after) < _clutter(before)):
                rules.append(best.rule)
                rates, taken = best.rates, taken | best.reach
    return rules, rates


def _clutter(rates: Rates) -> tuple[int, int]:
    distinct = set(merged(rates.values()).values())
    return len(distinct), sum(map(digits, distinct))


def _rate(roles: Roles, stack: Stack, rates: Rates) -> float | None:
    """Return the ratio between the same tensors of neighbouring blocks, if most have one and the same."""
    tree, by_name = roles.tree, dict[str, list[tuple[int, float]]]()
    for depth, block in enumerate(stack.blocks):
        for index in range(len(tree))[tree.indices(block)]:
            if rates.get(index):
                by_name.setdefault(tree.names[index][len(tree.prefixes[block]) :], []).append((depth, rates[index]))
    ratios = [(a / b) ** (1 / (j - i)) for found in by_name.values() for (i, a), (j, b) in pairwise(found)]
    counts = Counter(map(merged(ratios).__getitem__, ratios)).most_common(1)
    return counts[0][0] if counts and counts[0][0] != 1 and 2 * counts[0][1] > len(ratios) else None


def _is_one_chain(roles: Roles, decay: Decay) -> bool:
    """Return whether each stack of the rule goes on where the one before ends. Two towers each start anew."""
    layers, tree = decay.rule.get("layers"), roles.tree
    layers = layers["blocks"] if isinstance(layers, dict) else layers
    if not isinstance(layers, list):
        return True
    stacks = [stack for stack in roles.stacks if stack.glob in layers]
    indices = [
        [index for index in range(len(tree))[tree.indices(stack.blocks[0])] if index in decay.rates] for stack in stacks
    ]
    found = [{f"{decay.rates[index]:.8g}" for index in in_block} for in_block in indices if in_block]
    return not found or bool(set.intersection(*found))


def _takes_from_others(roles: Roles, decay: Decay, stack: Stack, decaying: list[Stack]) -> bool:
    """Return whether the rule reaches a tensor that lies nearer to a stack outside it.

    Where two towers are equally deep, as in CLIP ViT-B-32, either's rule fits the other's tables by coincidence.
    """
    tree = roles.tree
    outside = [
        other for other in decaying if not decay.reach & bits_at(range(len(tree))[tree.indices(other.blocks[0])])
    ]
    inside = [other for other in decaying if other not in outside] or [stack]

    def nearness(name: str, other: Stack) -> tuple[int, int]:
        path = other.glob.split(".")
        return len(list(takewhile(bool, map(str.__eq__, name.split("."), path)))), -len(path)

    names = [tree.names[index] for index in indices_in(decay.reach)] if outside else []
    return any(
        max(nearness(name, candidate) for candidate in outside) > max(nearness(name, candidate) for candidate in inside)
        for name in names
    )


def _scopes(roles: Roles, stack: Stack, others: list[Stack]) -> Iterator[dict[str, Any]]:
    """Yield the selectors that a rule for this stack could have, from the whole model inward."""
    segments = roles.tree.prefixes[stack.blocks[0]].split(".")[:-2]
    paths = [
        ".".join(segments[:end]) for end in range(len(segments) + 1) if not any(map(str.isdecimal, segments[:end]))
    ]
    beside = [other.glob for other in roles.stacks if other.holder == stack.holder]
    every = [other.glob for other in roles.stacks]
    lists = [stack.glob, *([globs for globs in (beside, every) if len(globs) > 1])]
    for layers in ({}, *({"layers": globs} for globs in lists)):
        yield from ({**({"match": glob.escape(path)} if path else {}), **layers} for path in paths)
    # A tower whose tables lie at the top of the model is all that the other towers leave.
    towers = sorted({other.glob.partition(".")[0] for other in others} - {stack.glob.partition(".")[0]})
    if towers:
        yield {"layers": stack.glob, "exclude": towers[0] if len(towers) == 1 else towers}


def _try(roles: Roles, rule: dict[str, Any], rates: Rates, coverer: Coverer) -> Decay | None:
    """Divide the rates by the factors that planning gives this rule. Return None if the rule does not fit."""
    tree = roles.tree
    selected = tree.under_any_name(roles.names.matching(rule.get("match", "*")))
    excluded = each(tuple(given) if isinstance(given := rule.get("exclude", ()), list) else given)
    for tower in excluded:
        selected &= ~tree.under_any_name(roles.names.matching(tower))
    trained = tree.nothing()
    trained[list(rates)] = True
    trained = tree.under_any_name(trained)
    depths = _depths(roles, rule, selected, trained)
    if depths is None and "layers" in rule:
        rule = _with_sides(roles, rule, rates, selected, trained)
        depths = _depths(roles, rule, selected, trained)
    if depths is None:
        return None
    powers = {index: int(depths.powers[index]) for index in rates if selected[index]}
    factors = {index: rule["layer_decay"] ** power for index, power in powers.items() if power}
    if not all(1e-300 < factor < 1e300 for factor in factors.values()):
        return None
    left = {index: rate / factors.get(index, 1) for index, rate in rates.items()}
    # Some recipes leave the embeddings alone. To undo the decay by a factor would fit this depth only.
    inside = set(np.flatnonzero(depths.in_blocks(tree)).tolist())
    common = {f"{left[index]:.10g}" for index in left if index in inside or index not in factors}

    def oddness(rate: float) -> int:
        return 0 if f"{rate:.10g}" in common else digits(rate, 1e-10)

    spared = [index for index in factors if index not in inside and oddness(rates[index]) < oddness(left[index])]
    reach = bits_at(factors) & ~bits_at(spared)
    if spared:
        terms = [*(Candidate(tower, 0, 0) for tower in excluded), *coverer.union(bits_at(spared), reach)]
        rule = {**rule, "exclude": spelt(terms)}
    return Decay(rule, left | {index: rates[index] for index in spared}, reach)


def _depths(roles: Roles, rule: dict[str, Any], selected: Mask, trained: Mask) -> Depths | None:
    problems = Problems()
    try:
        entry = read_settings({"lr": 1, "rules": {"depth": rule}}).rules["depth"]
    except ConfigError:
        return None
    depths = find_depths(entry, selected, trained, roles, problems)
    return None if problems.errors else depths


def _with_sides(roles: Roles, rule: dict[str, Any], rates: Rates, selected: Mask, trained: Mask) -> dict[str, Any]:
    """Return the rule with `before` and `after`, as the rates show them, for a model that has no forward pass."""
    tree = roles.tree
    depths = _depths(roles, {**rule, "layers": {"blocks": rule["layers"], "after": "*"}}, selected, trained)
    if depths is None:
        return rule
    outside, before = selected & trained & ~depths.in_blocks(tree), tree.nothing()
    factor = rule["layer_decay"] ** (depths.levels + 1)
    for index in [index for index in rates if outside[index] and 1e-300 < factor < 1e300]:
        before[index] = digits(rates[index] / factor, 1e-10) < digits(rates[index], 1e-10)
    sides = {
        "before": globs_for(tree, before & ~roles.embedding),
        "blocks": rule["layers"],
        "after": globs_for(tree, outside & ~tree.under_any_name(before | roles.embedding)),
    }
    return {**rule, "layers": {key: globs for key, globs in sides.items() if globs}}


def find_factor(values: Rates, others: dict[int, Any], terms: list[Candidate]) -> tuple[Candidate, float, Rates] | None:
    """Find a term whose tensors have a multiple of their neighbours' value, if a rule for it shortens the config.

    `others` has all else in which the tensors differ.
    """

    def count(found: Rates) -> int:
        return len({(others[index], f"{value:.10g}") for index, value in found.items()})

    distinct, most = set(merged(values.values()).values()) - {0}, count(values) - 2
    if most < 2 or len(distinct) > 16:
        return None
    best = None
    ratios = sorted({tidy(a / b) for a, b in permutations(distinct, 2)}, key=digits)
    for term in terms:
        indices = set(indices_in(term.bits))
        inside = {(others[index], value) for index, value in values.items() if index in indices}
        outside = {(others[index], f"{value:.10g}") for index, value in values.items() if index not in indices}
        for ratio in ratios:
            if (size := len(outside | {(other, f"{value / ratio:.10g}") for other, value in inside})) <= most:
                best, most = (term, ratio, indices), size - 1
    if best is None:
        return None
    term, ratio, indices = best
    return term, ratio, {index: value / ratio if index in indices else value for index, value in values.items()}

"""Finds the rules that multiply: layer decay, and one factor for all tensors of a kind."""

from __future__ import annotations

import glob
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise, permutations, takewhile
from typing import Any, NamedTuple

import numpy as np

from .._config.read import read_settings
from .._errors import ConfigError, Problems
from .._model.tree import Mask
from .._roles.depth import Depths, find_depths
from .._roles.roles import Roles
from .._roles.spelling import globs_for
from .._roles.stacks import Stack
from .._roles.tracing import rows_in
from .._schedules.sizes import each
from .cover import Coverer, spelt
from .numbers import digits, merged, tidy
from .vocabulary import Bits, Term, bits_at

Rates = dict[int, float]  # by the first row of each tensor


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
            before, after = ({row: own[row] for row in rows_in(best.reach)} for own in (rates, best.rates))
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
        for row in range(len(tree))[tree.rows(block)]:
            if rates.get(row):
                by_name.setdefault(tree.names[row][len(tree.prefixes[block]) :], []).append((depth, rates[row]))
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
    rows = [[row for row in range(len(tree))[tree.rows(stack.blocks[0])] if row in decay.rates] for stack in stacks]
    found = [{f"{decay.rates[row]:.8g}" for row in own} for own in rows if own]
    return not found or bool(set.intersection(*found))


def _takes_from_others(roles: Roles, decay: Decay, stack: Stack, decaying: list[Stack]) -> bool:
    """Return whether the rule reaches a tensor that lies nearer to a stack outside it.

    Where two towers are equally deep, as in CLIP ViT-B-32, either's rule fits the other's tables by coincidence.
    """
    tree = roles.tree
    outside = [other for other in decaying if not decay.reach & bits_at(range(len(tree))[tree.rows(other.blocks[0])])]
    inside = [other for other in decaying if other not in outside] or [stack]

    def nearness(name: str, other: Stack) -> tuple[int, int]:
        path = other.glob.split(".")
        return len(list(takewhile(bool, map(str.__eq__, name.split("."), path)))), -len(path)

    names = [tree.names[row] for row in rows_in(decay.reach)] if outside else []
    return any(
        max(nearness(name, own) for own in outside) > max(nearness(name, own) for own in inside) for name in names
    )


def _scopes(roles: Roles, stack: Stack, others: list[Stack]) -> Iterator[dict[str, Any]]:
    """Yield the selectors that a rule for this stack could have, from the whole model inward."""
    parts = roles.tree.prefixes[stack.blocks[0]].split(".")[:-2]
    paths = [".".join(parts[:end]) for end in range(len(parts) + 1) if not any(map(str.isdecimal, parts[:end]))]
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
    powers = {row: int(depths.powers[row]) for row in rates if selected[row]}
    factors = {row: rule["layer_decay"] ** power for row, power in powers.items() if power}
    if not all(1e-300 < factor < 1e300 for factor in factors.values()):
        return None
    left = {row: rate / factors.get(row, 1) for row, rate in rates.items()}
    # Some recipes leave the embeddings alone. To undo the decay by a factor would fit this depth only.
    inside = set(np.flatnonzero(depths.in_blocks(tree)).tolist())
    common = {f"{left[row]:.10g}" for row in left if row in inside or row not in factors}

    def oddness(rate: float) -> int:
        return 0 if f"{rate:.10g}" in common else digits(rate, 1e-10)

    spared = [row for row in factors if row not in inside and oddness(rates[row]) < oddness(left[row])]
    reach = bits_at(factors) & ~bits_at(spared)
    if spared:
        terms = [*(Term(tower, 0, 0) for tower in excluded), *coverer.union(bits_at(spared), reach)]
        rule = {**rule, "exclude": spelt(terms)}
    return Decay(rule, left | {row: rates[row] for row in spared}, reach)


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
    for row in [row for row in rates if outside[row] and 1e-300 < factor < 1e300]:
        before[row] = digits(rates[row] / factor, 1e-10) < digits(rates[row], 1e-10)
    sides = {
        "before": globs_for(tree, before & ~roles.embedding),
        "blocks": rule["layers"],
        "after": globs_for(tree, outside & ~tree.under_any_name(before | roles.embedding)),
    }
    return {**rule, "layers": {key: globs for key, globs in sides.items() if globs}}


def find_factor(values: Rates, others: dict[int, Any], terms: list[Term]) -> tuple[Term, float, Rates] | None:
    """Find a term whose tensors have a multiple of their neighbours' value, if a rule for it shortens the config.

    `others` has all else in which the tensors differ.
    """

    def count(found: Rates) -> int:
        return len({(others[row], f"{value:.10g}") for row, value in found.items()})

    distinct, most = set(merged(values.values()).values()) - {0}, count(values) - 2
    if most < 2 or len(distinct) > 16:
        return None
    best = None
    ratios = sorted({tidy(a / b) for a, b in permutations(distinct, 2)}, key=digits)
    for term in terms:
        rows = set(rows_in(term.bits))
        inside = {(others[row], value) for row, value in values.items() if row in rows}
        outside = {(others[row], f"{value:.10g}") for row, value in values.items() if row not in rows}
        for ratio in ratios:
            if (size := len(outside | {(other, f"{value / ratio:.10g}") for other, value in inside})) <= most:
                best, most = (term, ratio, rows), size - 1
    if best is None:
        return None
    term, ratio, rows = best
    return term, ratio, {row: value / ratio if row in rows else value for row, value in values.items()}

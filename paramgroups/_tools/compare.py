"""`compare`: where two set-ups treat a tensor differently."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from .._checkpoint.resize import keys_after_a_step
from .._config import trials
from .._config.keys import CONTROLS, OPTIMIZER_KEYS
from .._config.traits import traits_of
from .._config.typed import dotted_name
from .._errors import some, warn
from .._factory import OptimizerFactory, settings_of
from .._freezing import bind
from .._plan import Plan, data_of
from .._planner import make_plan
from .._runtime.inner import maker_for
from .._runtime.runtime import runtime_of
from .._schedules.descriptions import same_description
from .._schedules.sizes import Sizes
from .._traverser import Model, Tree
from .._views.view import precision_for
from .._wrappers import Optimizers, optimizers_in
from .observed import ObservedGroup, ObservedOptimizer, read_optimizers, read_plan, same

# For a factory that leaves its sizes to the call, where the other side has none either.
ANY_SIZES = Sizes(10**9, 1000, 1000)


class Difference(NamedTuple):
    """One thing that `compare` found.

    Attributes:
        name: the tensor's name.
        key: what differs, such as `lr` or `frozen`.
        a: its value in the first set-up.
        b: its value in the second.

    >>> from paramgroups import Difference
    >>> print(Difference("head.bias", "lr", 0.1, 0.2))
    head.bias: lr 0.1 -> 0.2
    """

    name: str
    key: str
    a: Any
    b: Any

    def __str__(self) -> str:
        return f"{self.name}: {self.key} {self.a} -> {self.b}"


def compare(
    model: Model, a: Optimizers | Plan | OptimizerFactory, b: Optimizers | Plan | OptimizerFactory
) -> list[Difference]:
    """List where two set-ups treat a tensor differently, as named tuples of `name`, `key`, `a` and `b`.

    It compares whether each tensor is `frozen`, its `optimizer` class and every option, with `lr` and `weight_decay` as
    they are before any schedule. Schedules and clipping count only where both sides are ours. Which tensors
    share a group counts where the class depends on it. What only a loop could read gets a warning.
    Numbers may differ by one part in a billion, and kernels do not count.

    Args:
        model: the model that both are for. It is left as it is.
        a: any torch optimizer or a list of them, a `Plan`, or an `OptimizerFactory`.
        b: the same.

    >>> import torch
    >>> from paramgroups import OptimizerFactory, compare
    >>> model = torch.nn.Linear(2, 2)
    >>> factory = OptimizerFactory(optimizer="SGD", lr=0.1, groups={"fast": {"match": "bias", "lr": 0.2}})
    >>> compare(model, torch.optim.SGD(model.parameters(), lr=0.1), factory)
    [Difference(name='bias', key='lr', a=0.1, b=0.2)]
    """
    tree = Tree(model)
    first, second = _read(tree, a, b), _read(tree, b, a)
    for text in (*loop_warnings(first, second), *loop_warnings(second, first)):
        warn(text)
    return differences(first, second)


def _read(tree: Tree, given: object, other: object) -> ObservedOptimizer:
    if isinstance(given, Plan):
        return read_plan(tree, data_of(given), bind(data_of(given), tree))
    if isinstance(given, OptimizerFactory):
        settings, known = settings_of(given), (_sizes_of(other) or Sizes()).named
        data = make_plan(settings, tree, {key: known[key] or size for key, size in ANY_SIZES.named.items()})
        made_up = frozenset(key for key in known if not known[key] and not getattr(settings, key))
        return read_plan(tree, replace(data, sizes=replace(data.sizes, made_up=made_up)), range(len(tree)))
    return read_optimizers(tree, given)


def _sizes_of(given: object) -> Sizes | None:
    if isinstance(given, (Plan, OptimizerFactory)):
        return data_of(given).sizes if isinstance(given, Plan) else None
    if not (runtime := runtime_of(optimizers_in(given)[0])):
        return None
    return scheduling.schedules.sizes if (scheduling := runtime.live_scheduling()) else runtime.model.sizes


def differences(a: ObservedOptimizer, b: ObservedOptimizer, *, only_lost_controls: bool = False) -> list[Difference]:
    """List them all. With `only_lost_controls`, `b` may have schedules and the like which `a` gets from elsewhere."""
    found = []
    known: dict[tuple[ObservedGroup, ObservedGroup], list[tuple[str, Any, Any]]] = {}
    for name, index_a, index_b in common_tensors(a.tree, b.tree):
        first, second = a.holders.get(index_a, []), b.holders.get(index_b, [])
        if bool(first) != bool(second):
            found.append(Difference(name, "frozen", not first, not second))
        elif len(first) != len(second):
            found.append(Difference(name, "times listed", len(first), len(second)))
        for pair in zip(first, second):
            if pair not in known:
                controls = [control for control in _of_controls(*pair) if control[1] or not only_lost_controls]
                known[pair] = [*_of_groups(*pair), *controls]
            found += [Difference(name, *rest) for rest in known[pair]]
            mine, theirs = _features_of(a, *pair, index_a), _features_of(b, *pair[::-1], index_b)
            keys = [key for key in {**mine, **theirs} if mine.get(key) != theirs.get(key)]
            found += [Difference(name, key, mine.get(key), theirs.get(key)) for key in keys]
    if a.tree.stored_names == b.tree.stored_names:
        found += {
            (name, key): Difference(name, key, *rest) for name, key, *rest in differences_in_company(a, b)
        }.values()
    found += _of_statistics(a, b)
    left, right = ([name for observed in side.groups for name in observed.unknown] for side in (a, b))
    found += [Difference(name, "frozen", False, True) for name in left if name not in right]
    return found + [Difference(name, "frozen", True, False) for name in right if name not in left]


def common_tensors(a: Tree, b: Tree) -> list[tuple[str, int, int]]:
    """Return the name of each tensor that both models have, and its index in each."""
    in_b = dict(zip(b.stored_names, b.first_indices.tolist()))
    indices = np.flatnonzero(a.is_first).tolist()
    return [(name, index, in_b[name]) for index in indices if (name := a.stored_names[index]) in in_b]


def _of_groups(a: ObservedGroup, b: ObservedGroup) -> Iterator[tuple[str, Any, Any]]:
    if a.classes != b.classes:
        names = [" around ".join(cls.__name__ for cls in side.classes) for side in (a, b)]
        if names[0] == names[1]:
            names = [" around ".join(map(dotted_name, side.classes)) for side in (a, b)]
        yield "optimizer", names[0], names[1]
    left, right = (
        {"lr": side.settings.lr, "weight_decay": side.settings.weight_decay, **side.options} for side in (a, b)
    )
    for key in {**left, **right}:
        is_comparable = a.classes == b.classes or (key in left and key in right)
        if is_comparable and not same(left.get(key), right.get(key)):
            yield key, left.get(key), right.get(key)


def _of_controls(first: ObservedGroup, second: ObservedGroup) -> Iterator[tuple[str, Any, Any]]:
    if first.live and second.live:
        for key in [name for name, key in CONTROLS.items() if not key.changes_update]:
            a, b = first.live.configured.get(key), second.live.configured.get(key)
            if not same_description(a, b, (*first.live.defaults, *second.live.defaults)):
                yield key, a, b
        for key in {**first.unread, **second.unread}:  # `group_options` that may be for the user's loop
            if not same(first.unread.get(key), second.unread.get(key)):
                yield key, first.unread.get(key), second.unread.get(key)
    if first.runtime and second.runtime:
        for key, described in OPTIMIZER_KEYS.items():
            a, b = (runtime.options.get(key, described.default) for runtime in (first.runtime, second.runtime))
            if a != b:
                yield key, a, b


def _of_statistics(a: ObservedOptimizer, b: ObservedOptimizer) -> list[Difference]:
    """Return the layers whose statistics only one side keeps, if both are ours."""
    first, second = (next((observed.runtime for observed in side.groups), None) for side in (a, b))
    if not first or not second:
        return []
    kept = first.model.frozen_stats
    return [
        Difference(name, "frozen_stats", name in kept, name not in kept)
        for name in sorted(kept ^ second.model.frozen_stats)
    ]


def _features_of(setup: ObservedOptimizer, observed: ObservedGroup, other: ObservedGroup, index: int) -> dict[str, Any]:
    """Return the keys that change one tensor's update, and that a hand-built optimizer lacks."""
    if not observed.live or not observed.runtime:
        return {}
    cut = observed.runtime.model.cuts.get(setup.tree.stored_names[index])
    # Against a hand-built optimizer, the default's rounding is the same update, only more exact.
    is_default = observed.live.rounds_by_default and other.runtime is not None
    features = {name: observed.live.configured.get(name) for name, key in CONTROLS.items() if key.changes_update}
    features["precision"] = precision_for(features["precision"], is_default, setup.tree.tensors[index])
    features["rows and pieces"] = cut and cut.text
    return {key: value for key, value in features.items() if value}


# Finds out by trial whether it matters to a class which tensors share a torch group.


ONE_SHAPE = "one shape"  # it stacks a group's tensors
MEMBERS = "members"  # each tensor's update depends on the others in its group


def needs_of(setup: ObservedOptimizer) -> dict[ObservedGroup, str]:
    """Return what each group needs of its tensors, for the groups that need anything."""
    found: dict[str, str | None] = {}
    needs = {}
    for observed in setup.groups:
        if not observed.indices or traits_of(observed.classes[0]).is_torch:
            continue
        # Numbers, which may differ from group to group, do not choose between algorithms.
        kind = repr((observed.classes, [item for item in observed.options.items() if not isinstance(item[1], float)]))
        if kind not in found:
            found[kind] = _tried(observed)
        if need := found[kind]:
            needs[observed] = need
    return needs


def _tried(observed: ObservedGroup) -> str | None:
    together, apart = _change(observed, [[(8, 4), (8, 4)]]), _change(observed, [[(8, 4)], [(8, 4)]])
    if together is None or apart is None:
        return None
    if (together - apart).norm() > 0.05 * apart.norm():  # a batched product may round otherwise
        return MEMBERS
    return ONE_SHAPE if _change(observed, [[(8, 4), (4, 6)]]) is None else None


def _change(observed: ObservedGroup, shapes: Sequence[Sequence[trials.Shape]]) -> torch.Tensor | None:
    """Return the change of the weights, or None if the class cannot train groups of these shapes."""
    with trials.attempt(), trials.isolated():
        torch.manual_seed(0)
        params, gradients = trials.trial_data(shapes, steps=3)
        for grads in gradients:
            grads[-1][-1] *= 8  # so that a norm over both differs from each one's own
        start = trials.flattened(params)
        trials.trial(maker_for(observed.settings), params, gradients)
        return trials.flattened(params) - start
    return None


def differences_in_company(a: ObservedOptimizer, b: ObservedOptimizer) -> Iterator[tuple[str, str, Any, Any]]:
    """Yield a tensor's name, a key and the two sides, where the update differs because the groups do."""
    tree = a.tree
    for side, other in ((a, b), (b, a)):
        for observed, need in needs_of(side).items():
            for theirs in dict.fromkeys(
                holders[0] for index in observed.indices if (holders := other.holders.get(index))
            ):
                if theirs.classes != observed.classes or set(theirs.indices) == set(observed.indices):
                    continue
                pair = (observed, theirs) if side is a else (theirs, observed)
                name = tree.stored_names[min(set(observed.indices) & set(theirs.indices))]
                shapes = [len({tuple(tree.shapes[index]) for index in side.indices}) for side in pair]
                if need == MEMBERS:
                    yield (
                        name,
                        "tensors in its group",
                        *([tree.stored_names[index] for index in side.indices] for side in pair),
                    )  # type: ignore[misc]
                elif shapes[0] != shapes[1]:
                    yield name, "shapes in its group", shapes[0], shapes[1]


# Warns of what makes no difference to the update, but may to the loop around an optimizer that was built by hand.


_ADDRESSED = 8  # with more groups than this, no loop goes by their positions


def stepped_apart(setup: ObservedOptimizer) -> list[set[int]]:
    """Return the indices of each optimizer, if two have one class. Those of different classes just share the work."""
    indices: dict[object, set[int]] = {}
    classes: dict[object, tuple[type, ...]] = {}
    for observed in [observed for observed in setup.groups if observed.indices]:
        indices.setdefault(observed.unit, set()).update(observed.indices)
        classes[observed.unit] = observed.classes
    return list(indices.values()) if max(Counter(classes.values()).values(), default=0) > 1 else []


def loop_warnings(old: ObservedOptimizer, new: ObservedOptimizer, *, has_scheduler: bool = False) -> list[str]:
    """Return warnings about what only a training loop could notice: merged optimizers, lost keys and moved groups."""
    if any(observed.live for observed in old.groups) or not all(observed.live for observed in new.groups):
        return []
    return [text for text in (_merged(old, new), _gone(old, new, has_scheduler), _moved(old, new)) if text]


def _merged(old: ObservedOptimizer, new: ObservedOptimizer) -> str | None:
    apart, units = stepped_apart(old), dict[object, set[int]]()
    for observed in new.groups:
        units.setdefault(observed.unit, set()).update(observed.indices)
    if apart and any(not any(indices & set().union(*apart) <= unit for unit in apart) for indices in units.values()):
        return "The optimizers can be stepped apart, and in the config they cannot. Write parts, and call per_part."
    return None


def _gone(old: ObservedOptimizer, new: ObservedOptimizer, has_scheduler: bool) -> str | None:
    keys: dict[str, None] = {}
    tried: dict[str, set[str]] = {}  # one trial serves all groups with the same classes and options
    for observed in old.groups:
        heirs = [holders[0].group for index in observed.indices if (holders := new.holders.get(index))]
        unread = dict(observed.unread)
        if unread and not traits_of(observed.classes[0]).is_torch:
            # Some classes keep running values in their groups through helper functions, which only a trial shows.
            kind = repr((observed.classes, observed.options))
            if kind not in tried:
                tried[kind] = keys_after_a_step(observed.settings, (4, 4))[1]
            unread = {key: value for key, value in unread.items() if key not in tried[kind]}
        if observed.group.get("lr_scale", 1) != 1 and not has_scheduler and "lr_scale" not in observed.options:
            unread["lr_scale"] = observed.group["lr_scale"]
        if "name" in observed.group:
            unread["name"] = observed.group["name"]
        keys.update({str(key): None for key, value in unread.items() for heir in heirs if not _has(heir, key, value)})
    if not keys:
        return None
    text = (
        f"The groups hold {some(list(keys))}, which the optimizer does not read and the config leaves out. If your "
        "loop reads them, move what it does into the config."
    )
    if "lr_scale" in keys:
        text += " lr_scale is a part of each group's lr now, so a loop that sets lr erases it."
    if "name" in keys:
        text += " A group's name comes from the config."
    return text


def _has(group: dict[str, object], key: str, value: object) -> bool:
    return key in group and (group[key] is value or (isinstance(value, (str, int, float)) and group[key] == value))


def _moved(old: ObservedOptimizer, new: ObservedOptimizer) -> str | None:
    if not 1 < len(old.groups) <= _ADDRESSED or len({observed.unit for observed in old.groups}) > 1:
        return None
    moves = []
    for index, observed in enumerate(old.groups):
        places = [
            place
            for place, candidate in enumerate(new.groups)
            if not set(candidate.indices).isdisjoint(observed.indices)
        ]
        if len(places) > 1:
            moves.append(f"[{index}] is spread over {places}")
        elif places and set(new.groups[places[0]].indices) != set(observed.indices):
            moves.append(f"[{index}] is a part of {places}")
        elif places and places != [index]:
            moves.append(f"[{index}] is {places}")
    if not moves:
        return None
    remedy = 'If your loop reads groups by position, go by their "name".'
    return f"In param_groups, the positions have moved: {', '.join(moves)}. {remedy}"

"""Reports settings that are valid, and that do not do on this model what their author would expect."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from itertools import pairwise, takewhile

import numpy as np
from torch.optim import lr_scheduler

from .._config.schedules import Schedule, arguments_of, schedule_key
from .._config.selectors import BLOCK_COUNTS, Test, tests_of
from .._config.settings import DEFAULT, Group, Settings
from .._errors import Problems, some
from .._grouping import Claims, Contest, Membership
from .._roles.globs import Names, as_yaml, globs_for
from .._roles.maps import layer_weights
from .._roles.selection import Selection
from .._schedules.replay import Replay
from .._schedules.sizes import Sizes, each
from .._schedules.timeline import Timeline
from .._traverser import Mask

# Reports a `match` that takes tensors from a tag or an earlier match, and so would drop that group's settings.


def check_overlaps(claims: Claims, selection: Selection, trainable: Mask, problems: Problems) -> None:
    tree, losses = selection.tree, dict[tuple[Group, Group, bool], list[int]]()
    for position in np.flatnonzero(np.bincount(claims.contest_of)).tolist():
        for taker, loser, is_tag in _takings(claims.contests[position]):
            if loser.written and not taker.frozen:
                losses.setdefault((taker, loser, is_tag), []).append(position)

    @functools.cache
    def on_purpose(taker: Group, sets_the_same: bool) -> Mask:
        """Return the indices that the match selects in a way that leaves no doubt."""
        indices = tree.nothing()
        for alternative in taker.match or ():
            kinds = {test.kind for tests in alternative for test in tests}
            if kinds & set(BLOCK_COUNTS) or (sets_the_same and kinds & {"name", "regex"}):
                indices |= selection.mask((alternative,), taker)
            elif kinds == {"name"}:
                indices |= np.logical_or.reduce([_in_one_place(selection, test) for test in alternative[0]])
        return indices

    for (taker, loser, is_tag), contests in losses.items():
        indices = np.isin(claims.contest_of, contests) & (trainable | (loser.frozen is False))
        if indices.any() and (indices := indices & ~on_purpose(taker, loser.written <= taker.written)).any():
            names = [tree.stored_names[index] for index in np.flatnonzero(indices)]
            problems.add(f"{taker.path}.match", _message(taker, loser, is_tag, names))


def _takings(contest: Contest) -> Iterator[tuple[Group, Group, bool]]:
    """Yield each group that takes the tensor, the one that it takes it from, and whether that had it by a tag."""
    matches, tags = [bid.group for bid in contest.matches], [bid.group for bid in contest.kept_tags]
    for later, earlier in pairwise(matches):
        if earlier not in tags or later.keep_tags is None:
            yield later, earlier, earlier in tags
    dropping = list(takewhile(lambda group: not group.keep_tags, matches))
    if dropping and all(group.keep_tags is None for group in dropping):
        yield from ((dropping[-1], tag, True) for tag in tags if tag not in dropping)


def _in_one_place(selection: Selection, test: Test) -> Mask:
    """Return the indices below the modules that a glob matches, if those are one module or the children of one."""
    tree = selection.tree
    hits = np.flatnonzero(Names([prefix[:-1] for prefix in tree.prefixes]).matching(test.value)).tolist()
    matched = {tree.prefixes[node][:-1] for node in hits}
    parents = {name.rpartition(".")[0] for name in matched} - matched
    return selection.roles.below(hits) if len(parents) <= 1 else tree.nothing()


def _message(taker: Group, loser: Group, is_tag: bool, names: list[str]) -> str:
    text = f"takes {some(names, 3)} from {loser.path}, and they would lose its {', '.join(sorted(loser.written))}."
    if is_tag:
        return f'{text} Set {taker.path}.keep_tags to true to apply the tag "{loser.name}" too, or to false to drop it.'
    return (
        f"{text} To apply both, write {taker.name} as a rule. Or say which group has them: with {loser.path}.exclude, "
        f"with {taker.path}.exclude, or by the other order."
    )


# Warns where a role has less than a recipe's user would expect.


def check_roles(membership: Membership, trainable: Mask, problems: Problems) -> None:
    used, roles = membership.selection.roles_used, membership.selection.roles
    if "hidden" in used:
        _check_experts(membership, trainable, problems)
    if "head" in used and not roles.given("head").any() and any(entry.frozen for entry in membership.masks):
        _check_frozen_head_layers(membership, trainable, problems)


def _check_experts(membership: Membership, trainable: Mask, problems: Problems) -> None:
    roles = membership.selection.roles
    tree, trained = roles.tree, trainable & roles.tree.is_first
    takers = [
        entry
        for entry in membership.masks
        if entry.name not in membership.ruled
        and any(test.kind == "role" and test.value == "hidden" for test in tests_of(entry.match))
    ]
    left = roles.expert & trained & membership.selection.mask_of_group[DEFAULT]
    if takers and left.any():
        sizes = np.array([math.prod(shape) for shape in tree.shapes], float)
        names = some([tree.names[index] for index in np.flatnonzero(left)], 2)
        problems.warn(
            takers[0].path,
            f"the role hidden has no 3-D experts, so {100 * sizes[left].sum() / sizes[trained].sum():.1f}% of the "
            f"trainable elements stay in default: {names}. Give them a group with match: {{role: expert}}.",
        )


def _check_frozen_head_layers(membership: Membership, trainable: Mask, problems: Problems) -> None:
    """Warn if the config freezes Linears beside the head and after the blocks, since the role has only the last."""
    roles = membership.selection.roles
    tree, frozen = roles.tree, roles.tree.nothing()
    in_blocks = roles.below([node for stack in roles.stacks if not stack.is_simple for node in stack.blocks])
    for node in set(tree.owners[roles.head & trainable].tolist()):
        while tree.parent(node) and not in_blocks[tree.indices(tree.parent(node))].any():
            node = tree.parent(node)
        if not roles.head[tree.indices(node)].all() and layer_weights(tree)[: tree.starts[node]].any():
            frozen[tree.indices(node)] = True
        for beside in tree.children(tree.parent(node)) if in_blocks.any() else ():
            frozen[tree.own_indices(beside)] |= not in_blocks[tree.starts[beside] :].any()
    frozen &= layer_weights(tree) & (tree.ndims == 2) & tree.requires_grad & ~trainable
    if layers := globs_for(tree, roles.below(tree.owners[frozen].tolist())):
        problems.warn(
            "roles.head",
            f"the head's last layer trains, but the config freezes the layers before it, which may be untrained: "
            f"{some(layers, 4)}. To train them, write {as_yaml([{'role': 'head'}, *layers])} here. "
            "To keep them frozen, write {role: head}.",
        )


# Notes on values of a config that reach no tensor. A sweep over one of them would repeat one run.


def notes_on_unused_values(settings: Settings, groups: list[Group]) -> Iterator[str]:
    """Note top-level values that reach no tensor. They are no warnings, since a config cannot remove a preset's lr."""
    for key in ("lr", "weight_decay"):
        path = settings.top.sources.get(key)
        heirs = [group for group in groups if group.sources.get(key) == path]
        if path and not heirs:
            yield f"the top-level {key} reaches no tensor, since each group has its own. To move all, use {key}_mult."
        elif path and key == "lr" and all(peak_paths := [_peak_in_place_of_lr(group) for group in heirs]):
            yield f"the top-level lr reaches no tensor, since {peak_paths[0]} takes its place. Remove one of the two."


def _peak_in_place_of_lr(group: Group) -> str | None:
    schedule = group.schedules.get("lr")
    if not schedule or schedule.lr_argument not in schedule.options:
        return None
    path = schedule.path_of(str(schedule.lr_argument))
    return None if path == group.sources["lr"] else path


# Tells a pasted scheduler that was written for one step in each epoch.


# Arguments that say how long the whole curve is.
_LENGTHS = ("T_max", "t_initial", "milestones", "max_epochs", "num_epochs", "total_epochs", "epochs")
# Those that may be short on purpose: a first cycle, or a warm-up.
_PARTS = ("T_0", "total_iters", "warmup_epochs")


def check_interval(schedule: Schedule, sizes: Sizes, problems: Problems) -> None:
    per_epoch = sizes.steps_per_epoch or 1
    has_units = any(key not in schedule.own for key, _ in schedule.durations())
    if per_epoch > 1 and schedule.is_scheduler and "interval" not in schedule.own and not has_units:
        last = schedule.inner[-1] if schedule.inner else schedule
        if sign := _sign(last, per_epoch, sizes.total_steps):
            problems.add(
                schedule.path,
                f"{sign} looks written in epochs, but the scheduler moves at every update, {per_epoch} times an epoch. "
                "Add `interval: epoch` to the block, or `interval: step` if that is meant.",
            )


def _sign(schedule: Schedule, per_epoch: int, total: int | None) -> str | None:
    """Return the argument that suits a count of epochs better than one of steps."""
    values = {**arguments_of(schedule.type).defaults, **schedule.options}
    if values.get("t_in_epochs") is False or "steps_per_epoch" in values:
        return None
    numbers = {
        key: max(items)
        for key, value in values.items()
        if (items := each(value)) and all(type(item) in (int, float) and item > 0 for item in items)
    }
    epochs = math.ceil(total / per_epoch) if total else per_epoch - 1
    halfway = math.sqrt(epochs * total) if total else epochs  # between the two counts, on a logarithmic scale
    lengths = [*_LENGTHS, "total_iters"] if schedule.is_a(lr_scheduler.PolynomialLR) else list(_LENGTHS)
    if key := next((key for key in lengths if key in numbers), None):
        return f"{key}={values[key]}" if numbers[key] <= halfway else None
    if 0 < (gamma := numbers.get("gamma", numbers.get("decay_rate", 1))) < 1 and not schedule.lr_argument:
        key = next((key for key in ("step_size", "decay_t") if key in numbers), "")
        period, run = numbers.get(key, 1), total or epochs * per_epoch
        gone_after = period * math.log(0.01) / math.log(gamma)  # steps until a hundredth is left
        suits_epochs = gamma ** (epochs / period) < 0.9
        is_early = period <= 2 * epochs and gone_after <= (run if suits_epochs and total else run / 4)
        return (f"{key}={values[key]}" if key else f"gamma={gamma}") if is_early else None
    short = [key for key in _PARTS if key in numbers and numbers[key] <= epochs and numbers[key] % per_epoch]
    return f"{short[0]}={values[short[0]]}" if short else None


# Reports where a pasted scheduler, which drives each group by itself, cannot do what was meant.


_MOST_STEPS = 2**14  # that are replayed for a check


def check_pasted(timelines: Mapping[Group, Timeline], total_steps: int | None, problems: Problems) -> None:
    sharers: dict[str, dict[Group, Replay]] = {}
    for group, timeline in timelines.items():
        if not (replay := timeline.replay) or replay.is_torchs:
            continue
        schedule = replay.schedule
        title = getattr(schedule.type, "__name__", "it")
        for what in replay.written & {"beta1" if option == "momentum" else option for option in group.schedules}:
            key = "momentum_schedule" if what == "beta1" and "momentum" in group.schedules else schedule_key(what)
            problems.warn(schedule.path, f"{title} sets {what}, and {key} overrides that. Remove one of the two.")
        sharers.setdefault(f"{schedule.path} {schedule}", {})[group] = replay
    for replays in [replays for replays in sharers.values() if len(replays) > 1]:
        (group, first), *others = replays.items()
        other = next((other for other, _ in others if other.lr != group.lr), None)
        if first.goes_by_position():
            text = f"{first.schedule} treats groups by their position, and here each is its first."
            problems.add(first.schedule.path, f"{text} Give each group a schedule of its own.")
        elif other and _give_the_same(first, replays[other], min(total_steps or _MOST_STEPS, _MOST_STEPS)):
            text = f"{first.schedule} sets absolute rates, so {group.name} and {other.name} would get the same."
            problems.add(first.schedule.path, f"{text} Give them one lr, and set the ratio with lr_mult.")


def _give_the_same(first: Replay, second: Replay, end: int) -> bool:
    if first.takes_metric:
        return False
    steps = itertools.takewhile(lambda step: step < end, (2**power for power in itertools.count()))
    try:
        return all(first.at(step) == second.at(step) for step in steps) and end > 2
    except Exception:  # other people's code, perhaps past its own end
        return True

"""Layer decay: the power of the rate that each tensor gets. It is the number of blocks from there to the outputs."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from .._config.selectors import selector_text
from .._config.settings import Rule, Settings
from .._errors import Problems, some
from .._traverser import Component, Ints, Mask, Observation, Tree
from .blocks import find_blocks
from .example import indices_in, union
from .globs import Names, as_yaml, components_within, exact_glob, globs_for, nearest_glob
from .maps import layer_weights, matrices
from .own_pass import own_pass
from .refusing import unknown_order, unknown_place
from .roles import Roles
from .stacks import counted

_UNKNOWN = -1


class DepthBlock(NamedTuple):
    components: list[Component]
    power: int


class Depths(NamedTuple):
    powers: Ints  # by index: N + 1 before the first of N blocks, and 0 after the last
    blocks: list[DepthBlock]
    evidence: list[tuple[Mask, str]]  # for the tensors that no key of the config has placed

    @property
    def levels(self) -> int:
        """The number of levels. Blocks that run side by side share one."""
        return max(block.power for block in self.blocks)

    def block_names(self, tree: Tree) -> list[str]:
        return [" + ".join(map(tree.path, block.components)) for block in self.blocks]

    def in_blocks(self, tree: Tree) -> Mask:
        indices = tree.nothing()
        for component in (component for block in self.blocks for component in block.components):
            indices[component.indices] = True
        return indices


def find_depths(rule: Rule, selected: Mask, trainable: Mask, roles: Roles, problems: Problems) -> Depths | None:
    """Return None for a rule that has nothing to decay, or whose problem has been reported."""
    tree, wanted = roles.tree, selected & trainable
    blocks = _given_blocks(rule, tree, selected, problems) if rule.layers is not None else []
    if not wanted.any():
        return None
    if rule.layers is None:
        blocks = _seen_blocks(rule, selected, trainable, roles, problems)
    if not blocks:
        return None

    powers, evidence = np.full(len(tree), _UNKNOWN), []
    before = max(block.power for block in blocks) + 1

    def place(mask: Mask, power: int | Ints, why: str = "") -> Mask:
        """Place those of the indices that have no place yet. Return those that still need one."""
        mask = mask & (powers == _UNKNOWN) & (power != _UNKNOWN)
        np.copyto(powers, power, where=mask)
        evidence.extend([(mask & wanted, why)] if why else [])
        return wanted & ~tree.under_any_name(powers != _UNKNOWN)

    for block in blocks:
        for component in block.components:
            powers[component.indices] = block.power
    place(_named(rule.before, "before", rule, tree, problems), before)
    place(_named(rule.after, "after", rule, tree, problems), 0)
    left = place(roles.given("embedding"), before)
    if rule.layers is not None:
        place(roles.embedding, before, "an embedding table")
        left = place(roles.given("head"), 0)
    seen = roles.seen(selected, may_miss=True) if left.any() else ""
    if not isinstance(seen, str):
        place(~tree.nothing(), _as_seen(tree, seen, blocks, rule), f"seen in {_pass_of(tree)}")
        place(roles.embedding, before, "an embedding table")
        left = place(~tree.nothing(), _as_their_neighbours(tree, powers, left), "as the tensors beside it")
    if tree.observation and (left & ~matrices(tree)).any():  # a mask token, say, which only training uses
        ours = own_pass(tree, selected, may_miss=True)
        if not isinstance(ours, str):
            left = place(
                left & ~matrices(tree), _as_seen(tree, ours, blocks, rule), "seen in a pass on the meta device"
            )
    if left.any() and roles.found_head.indices is not None:
        left = place(roles.head, 0, "the head")
    if left.any():
        reason = seen if isinstance(seen, str) else f"{_pass_of(tree)} does not use them"
        problems.add(*unknown_place(tree, rule, left, reason))
        return None
    for tied in tree.ties.values():
        powers[tied] = powers[tied].max()
    return Depths(np.maximum(powers, 0), blocks, evidence)


def _pass_of(tree: Tree) -> str:
    return "the example" if tree.observation else "a pass on the meta device"


def _seen_blocks(rule: Rule, selected: Mask, trainable: Mask, roles: Roles, problems: Problems) -> list[DepthBlock]:
    tree, seen = roles.tree, roles.seen(selected, may_miss=True)
    blocks = seen if isinstance(seen, str) else find_blocks(tree, seen, selected, trainable)
    if isinstance(blocks, str):
        stacks = [stack for stack in roles.stacks if any(selected[tree.indices(node)].any() for node in stack.blocks)]
        problems.add(*unknown_order(tree, rule.path, stacks, blocks))
        return []
    return [DepthBlock([tree.component(node) for node in block.nodes], block.height) for block in blocks]


def _as_seen(tree: Tree, seen: Observation, blocks: list[DepthBlock], rule: Rule) -> Ints:
    """Return the power of each tensor that has run: that of the next block, or one more if no block comes before it."""
    feeds: dict[int, int] = {}  # by index, the power of the highest block that depends on it
    in_blocks = found = 0
    for block in sorted(blocks, key=lambda block: -block.power):
        indices = [index for component in block.components for index in tree.first_indices[component.indices].tolist()]
        upstream = union(seen.upstream.get(index, 0) for index in indices)
        feeds.update(dict.fromkeys(indices_in(upstream & ~found), block.power))
        found |= upstream
        # A tensor that the blocks share with others, such as a table of positions, says nothing of the order.
        in_blocks |= union(1 << index for index in [index for index in indices if index not in tree.ties] or indices)
    powers, count = np.full(len(tree), _UNKNOWN), max(block.power for block in blocks)
    powers[seen.reached & ~seen.weights & (tree.ndims == 0)] = 0  # returned for the loss, as a temperature is
    for index, upstream in seen.upstream.items():
        powers[index] = feeds.get(index, 0)
        if powers[index] and not upstream & in_blocks & ~(1 << index):
            powers[index] = powers[index] + 1 if rule.layers is None else count + 1
    return powers[tree.first_indices]


def _as_their_neighbours(tree: Tree, powers: Ints, mask: Mask) -> Ints:
    """Return, for a tensor that has not run, the one power of its module's other tensors. A mask token is such."""
    found = np.full(len(tree), _UNKNOWN)
    for node in set(tree.owners[mask].tolist()):
        beside, below = (
            set(powers[span].tolist()) - {_UNKNOWN} for span in (tree.own_indices(node), tree.indices(node))
        )
        if len(known := beside or below) == 1:
            found[tree.own_indices(node)] = known.pop()
    return found


# The key `layers`


def _named(globs: tuple[str, ...], key: str, rule: Rule, tree: Tree, problems: Problems) -> Mask:
    indices = tree.nothing()
    for glob in globs:
        found = Names(tree.stored_names if ":" in glob else tree.names).matching(glob)
        if not found.any() and not rule.optional:
            problems.add(f"{rule.path}.layers.{key}", f'"{glob}" matches no parameter. {_hint(glob, tree)}Correct it.')
        indices |= found
    return indices


def _hint(glob: str, tree: Tree) -> str:
    near = nearest_glob(glob.removesuffix(".*"), tree.names)
    return f'Did you mean "{near}{".*" if glob.endswith(".*") else ""}"? ' if near else ""


def _given_blocks(rule: Rule, tree: Tree, selected: Mask, problems: Problems) -> list[DepthBlock]:
    items, path = rule.layers or (), f"{rule.path}.layers"
    globs = [item for item in items if isinstance(item, str)]
    item_of = dict(_outermost_matches(globs, tree, rule, problems))
    nodes = counted(tree, list(item_of), selected)
    if item_of and not nodes:
        problems.add(path, "matches only modules without parameters. Write a glob like blocks.*")
    is_a_list = len(items) == len(nodes) == 1 and isinstance(tree.modules[nodes[0]], (nn.ModuleList, nn.Sequential))
    if is_a_list and len(list(tree.children(nodes[0]))) > 1:
        problems.add(path, f'makes one block of a whole list. Did you mean "{tree.prefixes[nodes[0]]}*"?')

    place = {item: index for index, item in reversed(list(enumerate(items)))}
    levels = [(place[item_of[node]], [tree.component(node)]) for node in nodes]
    do_interleave = len(list(groupby(item_of.values()))) > len(set(item_of.values()))
    for item in [item for item in items if isinstance(item, tuple)]:
        levels.append((place[item], list(components_within(tree, _named(item, "blocks", rule, tree, problems)))))
    levels = [(index, components) for index, components in levels if components]
    levels.sort(key=lambda level: level[1][0].indices.start if do_interleave else level[0])
    return [DepthBlock(components, len(levels) - index) for index, (_, components) in enumerate(levels)]


def _outermost_matches(globs: list[str], tree: Tree, rule: Rule, problems: Problems) -> Iterator[tuple[int, str]]:
    """Yield each module that a glob matches and that lies in no other such module, with the first of those globs."""
    patterns = {glob: re.compile(fnmatch.translate(f"{glob}." if glob[:2] == "*." else f".{glob}.")) for glob in globs}
    unused, node = dict.fromkeys(globs), 1
    while node < len(tree.modules):
        hits = [glob for glob, pattern in patterns.items() if pattern.match(f".{tree.prefixes[node]}")]
        for glob in hits:
            unused.pop(glob, None)
        if hits:
            yield node, hits[0]
        node = tree.after.get(node, node + 1) if hits else node + 1
    for glob in unused if not rule.optional else ():
        text = f'"{glob}" matches no module outside the other blocks. {_hint(glob, tree)}Write a glob like blocks.*'
        problems.add(f"{rule.path}.layers", text)


def as_layers(depths: Depths, mask: Mask, roles: Roles, *, head: Mask) -> object:
    """Return the value of `layers` that gives the same depths without a pass. `head` is in `roles.head`."""
    tree, powers = roles.tree, depths.powers
    alone = {block.power: block.components[0] for block in depths.blocks if len(block.components) == 1}
    inside = depths.in_blocks(tree)
    levels: list[Component | list[str]] = []
    for power in range(depths.levels, 0, -1):
        level, component = (powers == power) & (mask | inside), alone.get(power)
        is_one_module = component and level[component.indices].sum() == level.sum() and mask[component.indices].any()
        levels.append(component if component and is_one_module else globs_for(tree, level))
    blocks = list(_with_whole_lists(tree, levels))
    outside = mask & ~inside & tree.is_first
    before = outside & (powers > depths.levels) & ~roles.embedding
    after = outside & (powers == 0) & ~(head & ~roles.embedding)
    sides = {"before": globs_for(tree, before), "blocks": blocks, "after": globs_for(tree, after)}
    return {key: globs for key, globs in sides.items() if globs} if before.any() or after.any() else blocks


def _with_whole_lists(tree: Tree, levels: list[Component | list[str]]) -> Iterator[str | list[str]]:
    """Yield an item for each level, and one glob for the levels that are all of one module's children in turn."""
    index = 0
    siblings_of: dict[int | None, list[Component]] = {}  # listed once for all of a module's children
    while index < len(levels):
        level, siblings = levels[index], []
        if isinstance(level, Component) and level.node:
            if level.node not in siblings_of:
                children = tree.components(tree.parent(level.node))
                siblings_of.update({child.node: children for child in children})
            siblings = siblings_of[level.node]
        if len(siblings) > 1 and level == siblings[0] and levels[index : index + len(siblings)] == siblings:
            yield exact_glob(tree, siblings[0]).rpartition(".")[0] + ".*" if "." in tree.path(siblings[0]) else "*"
            index += len(siblings)
        else:
            yield exact_glob(tree, level) if isinstance(level, Component) else level
            index += 1


# What a plan says of the roles and depths that its config uses: the evidence, and how to do without the example.


class Inference(NamedTuple):
    subject: str  # `role head`, `before the blocks of depth`
    indices: Ints
    evidence: str
    override: str  # the key that replaces it


def explain_roles(settings: Settings, roles: Roles, used: Collection[str]) -> Iterator[Inference]:
    evidence = {role: selector_text(selector) for role, selector in settings.roles}
    if "head" in used or ("hidden" in used and "hidden" not in evidence):
        evidence.setdefault("head", roles.found_head.evidence)
    if "hidden" in used:
        evidence.setdefault("hidden", "they are the 2-D weights of linear maps, and no head")
    if "expert" in used and roles.expert.any():
        evidence.setdefault("expert", "they are 3-D, and called experts or beside a router")
    for role, text in evidence.items():
        yield Inference(f"role {role}", np.flatnonzero(getattr(roles, role)), text, f"roles.{role}")


def explain_depths(rule: Rule, depths: Depths, roles: Roles) -> Iterator[Inference]:
    key = f"{rule.path}.layers"
    if rule.layers is None:
        inside = depths.in_blocks(roles.tree)
        evidence = f"they run in turn in {_pass_of(roles.tree)}"
        yield Inference(f"the blocks of {rule.name}", np.flatnonzero(inside), evidence, key)
    is_before, is_after = depths.powers > depths.levels, depths.powers == 0
    for where, side in (("before", is_before), ("between", ~is_before & ~is_after), ("after", is_after)):
        for indices, evidence in depths.evidence:
            if (indices & side).any():
                yield Inference(f"{where} the blocks of {rule.name}", np.flatnonzero(indices & side), evidence, key)


def keys_in_place_of_example(
    settings: Settings, roles: Roles, used: Collection[str], depths: dict[str, Depths], ruled: dict[str, Mask]
) -> dict[str, Any]:
    """Return, by their dotted paths, the keys that give the same plan without the example."""
    tree, keys = roles.tree, dict[str, Any]()
    if not tree.observation:
        return keys
    head = roles.given("head")
    if "head" in used or ("hidden" in used and not roles.given("hidden").any()):
        keys["roles.head"] = globs_for(tree, head := roles.head)
    if "hidden" in used:
        others = tree.under_any_name(roles.norm | roles.embedding | roles.bias | head)
        left = (tree.ndims == 2) & matrices(tree) & ~others
        if (left & ~layer_weights(tree)).any() or (left != roles.hidden).any():
            keys["roles.hidden"] = globs_for(tree, roles.hidden)
    for name, found in depths.items():
        keys[f"{settings.rules[name].path}.layers"] = as_layers(found, ruled[name], roles, head=head)
    return keys


def notes_on_example(roles: Roles, trainable: Mask, keys: dict[str, Any]) -> Iterator[str]:
    tree = roles.tree
    if not (tree.observation and keys):
        return
    if names := [
        tree.stored_names[index] for index in np.flatnonzero(trainable & tree.is_first & ~tree.observation.reached)
    ]:
        yield f"the example does not reach {some(names, 4)}, so they are neither head nor hidden."
    yield "to do without the example, write " + "; ".join(f"{path}: {as_yaml(value)}" for path, value in keys.items())

"""Layer decay by an example: a tensor's factor follows from the number of blocks between it and the outputs."""

from __future__ import annotations

import glob
import json
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from .._config.settings import Rule
from .._model.guess import Guess
from .._model.placement import placements
from .._model.roles import Roles
from .._model.stacks import Stack
from .._model.tracing import Bits, rows_in, union
from .._model.tree import Ints, Mask, Tree
from .blocks import counted, stacks_among
from .depth import Depths

_SEEN = "seen in the example"


@dataclass(eq=False)
class _Block:
    nodes: list[int]
    rows: list[int]  # the first row of each tensor
    bits: Bits
    upstream: Bits  # all tensors that it depends on, and its own
    turn: int  # in the pass. It is -1 for a block that did not run.
    height: int = 1  # the blocks from here to the outputs, itself included
    followers: list[_Block] = field(default_factory=list)  # its neighbours, where the pass has dropped one

    def leads_to(self, later: _Block) -> bool:
        return later in self.followers or bool(later.upstream & self.bits)


class _Flow:
    def __init__(self, roles: Roles) -> None:
        assert roles.tree.observation
        self.roles, self.tree, self.seen = roles, roles.tree, roles.tree.observation
        self._turns = {row: turn for turn, row in enumerate(self.seen.upstream)}

    def block(self, nodes: list[int]) -> _Block:
        firsts = self.tree.first_rows
        rows = list(dict.fromkeys(row for node in nodes for row in firsts[self.tree.rows(node)].tolist()))
        ran = [row for row in rows if row in self._turns]
        # A tensor that all blocks share, such as a table of positions, says nothing of their order.
        own = [row for row in ran if row not in self.tree.ties] or ran
        upstream = union(self.seen.upstream[row] for row in ran)
        return _Block(
            nodes, rows, union(1 << row for row in own), upstream, min(map(self._turns.__getitem__, own), default=-1)
        )

    def in_series(self, stack: Stack) -> bool:
        """Return whether its blocks mostly follow each other. Heads, experts and branches do not."""
        blocks = _in_turn([self.block([node]) for node in stack.blocks])
        follows = [bool(later.upstream & earlier.bits) for earlier, later in pairwise(blocks)]
        return bool(blocks) and 2 * sum(follows) >= len(follows)

    def attends(self, block: _Block) -> bool:
        return bool(self.seen.attending[block.rows].any())

    def layers_in(self, rows: list[int] | slice) -> int:
        return int((self.seen.weights & (self.tree.ndims > 1))[rows].sum())


def observed_depths(rule: Rule, given: list[int], selected: Mask, roles: Roles) -> Depths | None:
    """Return the depths that the pass shows, or None if it shows too little. `given` has the blocks from `layers`."""
    flow, tree = _Flow(roles), roles.tree
    if given:
        blocks = [flow.block([node]) for node in given]
        for height, block in enumerate(reversed(blocks), 1):
            block.height = height
    else:
        blocks = _find_blocks(flow, selected)
    if not any(block.turn >= 0 for block in blocks):
        return None
    count = max(block.height for block in blocks)
    powers, inside = _powers(flow, blocks, count, is_one_chain=bool(given))
    depths = count + 1 - powers
    guesses = (
        [] if given else [Guess(f"the blocks of {rule.name}", np.flatnonzero(inside), _SEEN, f"{rule.path}.layers")]
    )
    outside = selected & ~inside
    for where, rows in (("before or between", powers > 0), ("after", powers == 0)):
        for evidence, own in (
            (_SEEN, flow.seen.reached),
            ("a guess, as the example does not reach it", ~flow.seen.reached),
        ):
            if (found := np.flatnonzero(outside & rows & own)).size:
                guesses.append(Guess(f"{where} the blocks of {rule.name}", found, evidence, f"{rule.path}.exclude"))
    named = {" + ".join(tree.prefixes[node][:-1] for node in block.nodes): block.height for block in blocks}
    return Depths(depths, count, guesses, named, "" if given else _to_paste(rule, blocks, roles))


def _find_blocks(flow: _Flow, selected: Mask) -> list[_Block]:
    """Return the blocks in the order in which they ran, each with its height."""
    roles, tree = flow.roles, flow.tree
    reached = selected & flow.seen.reached & tree.is_first
    layers = flow.layers_in(np.flatnonzero(reached & ~roles.head).tolist())
    holding = [stack for stack in roles.stacks if any(reached[tree.rows(node)].any() for node in stack.blocks)]
    blocks: list[_Block] = []
    for stacks in (stacks_among(roles, reached), holding):
        serial = [stack for stack in stacks if flow.in_series(stack)]
        lists = [[flow.block([node]) for node in counted(tree, stack.blocks, selected)] for stack in serial]
        lists = [_in_pairs(flow, _with_turns(own)) for own in _side_by_side_joined(flow, lists)]
        blocks = [block for own in lists for block in own]
        blocks += _between(flow, lists, reached)
        if 2 * sum(flow.layers_in(block.rows) for block in blocks) >= layers and len(blocks) > 1:
            break
    else:  # little repeats, so each layer is a block
        rows = np.flatnonzero(reached & flow.seen.weights & ~tree.under_any_name(roles.head))
        nodes = dict.fromkeys(_outermost_adapted(tree, node) for node in tree.owners[rows].tolist())
        blocks = [flow.block([node]) for node in nodes if node not in tree.after or node in tree.adapted]
    blocks = sorted(blocks, key=lambda block: block.turn)
    needs: list[Bits] = [0]  # by height: all that the later blocks of that height depend on
    for block in reversed(blocks):
        highest = next((height for height in reversed(range(len(needs))) if needs[height] & block.bits), 0)
        block.height = 1 + max([highest, *(later.height for later in block.followers)])
        needs += [0] * (block.height + 1 - len(needs))
        needs[block.height] |= block.upstream
    return blocks


def _outermost_adapted(tree: Tree, node: int) -> int:
    return min((other for other in tree.adapted if other <= node < tree.after.get(other, other + 1)), default=node)


def _in_turn(blocks: list[_Block]) -> list[_Block]:
    return sorted((block for block in blocks if block.turn >= 0), key=lambda block: block.turn)


def _with_turns(blocks: list[_Block]) -> list[_Block]:
    """Put a block that the pass has dropped at random between its neighbours."""
    for earlier, later in pairwise(blocks):
        if min(earlier.turn, later.turn) < 0:
            earlier.followers.append(later)
    for earlier, later in pairwise(blocks):
        later.turn = earlier.turn if later.turn < 0 else later.turn
    return sorted(blocks, key=lambda block: block.turn)


def _side_by_side_joined(flow: _Flow, lists: list[list[_Block]]) -> list[list[_Block]]:
    """Join lists that take turns, such as one of attention layers and one of feed-forward layers."""
    joined: list[list[_Block]] = []
    for own in lists:
        for index, other in enumerate(joined):
            pairs = [sorted((a.turn, b.turn)) for a, b in zip(own, other)]
            turns = [turn for pair in pairs for turn in pair]
            is_tied = all(a.upstream & b.bits or b.upstream & a.bits for a, b in zip(own, other))
            if len(own) == len(other) > 1 and turns == sorted(turns) and turns[0] >= 0 and is_tied:
                joined[index] = [flow.block([*a.nodes, *b.nodes]) for a, b in zip(other, own)]
                break
        else:
            joined.append(own)
    return joined


def _in_pairs(flow: _Flow, blocks: list[_Block]) -> list[_Block]:
    """Join each attention layer with the feed-forward layer behind it, where a list has the two apart."""
    if len(blocks) < 4 or any(block.turn < 0 or block.followers for block in blocks):
        return blocks
    for period in (2, 3):  # with cross-attention there are three
        pattern = [*[True] * (period - 1), False] * (len(blocks) // period)
        has_only_attention = all(flow.layers_in(block.rows) <= 4 for block in blocks[::period])
        if list(map(flow.attends, blocks)) == pattern and has_only_attention:
            parts = [blocks[start : start + period] for start in range(0, len(blocks), period)]
            return [flow.block([node for block in own for node in block.nodes]) for own in parts]
    return blocks


def _between(flow: _Flow, lists: list[list[_Block]], reached: Mask) -> list[_Block]:
    """Return the modules of several layers that run between two lists of blocks, as the middle of a U-Net does."""
    tree, blocks = flow.tree, [block for own in lists for block in own]
    if len(lists) < 2:
        return []
    inside = flow.roles.below([node for block in blocks for node in block.nodes])
    found = []
    for placed in placements(flow.roles, [node for block in blocks for node in block.nodes], inside):
        part = placed.part
        if part.node in tree.after and reached[part.rows].any() and flow.layers_in(part.rows) > 1:
            own = flow.block([part.node or 0])
            before = [index for index, others in enumerate(lists) if others and own.upstream & others[-1].bits]
            after = [index for index, others in enumerate(lists) if others and others[0].upstream & own.bits]
            takes_turns = any(own.upstream & block.bits and block.upstream & own.bits for block in blocks)
            if before and set(after) - set(before) and not takes_turns:
                found.append(own)
    return found


def _powers(flow: _Flow, blocks: list[_Block], count: int, *, is_one_chain: bool) -> tuple[Ints, Mask]:
    """Return each row's power of the rate, and the rows of the blocks."""
    tree, roles = flow.tree, flow.roles
    nodes = [node for block in blocks for node in block.nodes]
    inside, powers = roles.below(nodes), np.zeros(len(tree), np.int64)
    for placed in placements(roles, nodes, inside):  # for what the pass does not reach
        is_early = placed.is_before or (placed.is_before is None and placed.part.rows.start < inside.argmax())
        powers[placed.part.rows] = (count + 1) * is_early
    all_bits = union(block.bits for block in blocks)
    heights, taken = dict[int, int](), 0  # by row, the height of the highest block that depends on it
    for block in sorted(blocks, key=lambda block: -block.height):
        heights.update(dict.fromkeys(rows_in(block.upstream & ~taken), block.height))
        taken |= block.upstream
    for row, upstream in flow.seen.upstream.items():
        next_height = heights.get(row, 0)
        if not next_height or upstream & all_bits & ~(1 << row):
            powers[row] = next_height
        else:
            powers[row] = count + 1 if is_one_chain else next_height + 1
    powers = np.where(flow.seen.reached, powers[tree.first_rows], powers)
    powers[roles.given("embedding")] = count + 1
    for block in blocks:
        for node in block.nodes:
            powers[tree.rows(node)] = block.height
    for tied in tree.ties.values():
        powers[tied] = powers[tied].max()
    return powers, inside


def _to_paste(rule: Rule, blocks: list[_Block], roles: Roles) -> str:
    """Return the `layers` that count the same blocks. Blocks of several modules have no such list."""
    towers: list[list[_Block]] = []
    for block in blocks:
        tower = next((own for own in towers if own[-1].leads_to(block) and own[-1].height == block.height + 1), None)
        if tower is None:
            towers.append(tower := [])
        tower.append(block)
    if any(len(block.nodes) > 1 for block in blocks) or len(towers) > 4:
        return ""
    lists = [json.dumps(_globs(roles.tree, [block.nodes[0] for block in tower], roles.stacks)) for tower in towers]
    if len(lists) == 1:
        return f"{rule.path}.layers: {lists[0]}"
    return "one rule for each tower, with " + " and with ".join(f"layers: {own}" for own in lists)


def _globs(tree: Tree, nodes: list[int], stacks: list[Stack]) -> list[str]:
    """Return a stack's glob for each run of nodes that is that whole stack, and the names of the others."""
    found, place = [], 0
    while place < len(nodes):
        whole = next((stack for stack in stacks if nodes[place : place + len(stack.blocks)] == stack.blocks), None)
        found.append(whole.glob if whole else glob.escape(tree.prefixes[nodes[place]][:-1]))
        place += len(whole.blocks) if whole else 1
    return found

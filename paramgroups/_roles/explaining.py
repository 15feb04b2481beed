"""What a plan says of the roles and depths that its config uses: the evidence, and how to do without the example."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._config.selectors import describe
from .._config.settings import Rule, Settings
from .._errors import some
from .._model.tree import Ints, Mask
from .depth import Depths, as_layers
from .maps import layer_weights, matrices
from .roles import Roles
from .spelling import as_yaml, globs_for


class Inference(NamedTuple):
    subject: str  # `role head`, `before the blocks of depth`
    rows: Ints
    evidence: str
    override: str  # the key that replaces it


def explain_roles(settings: Settings, roles: Roles, used: Collection[str]) -> Iterator[Inference]:
    evidence = {role: describe(selector) for role, selector in settings.roles}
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
        evidence = "they run in turn in " + ("the example" if roles.tree.observation else "a pass on the meta device")
        yield Inference(f"the blocks of {rule.name}", np.flatnonzero(inside), evidence, key)
    is_before, is_after = depths.powers > depths.levels, depths.powers == 0
    for where, side in (("before", is_before), ("between", ~is_before & ~is_after), ("after", is_after)):
        for rows, evidence in depths.evidence:
            if (rows & side).any():
                yield Inference(f"{where} the blocks of {rule.name}", np.flatnonzero(rows & side), evidence, key)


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
    for name, own in depths.items():
        keys[f"{settings.rules[name].path}.layers"] = as_layers(own, ruled[name], roles, head=head)
    return keys


def notes_on_example(roles: Roles, trainable: Mask, keys: dict[str, Any]) -> Iterator[str]:
    tree = roles.tree
    if not (tree.observation and keys):
        return
    if names := [
        tree.stored_names[row] for row in np.flatnonzero(trainable & tree.is_first & ~tree.observation.reached)
    ]:
        yield f"the example does not reach {some(names, 4)}, so they are neither head nor hidden."
    yield "to do without the example, write " + "; ".join(f"{path}: {as_yaml(value)}" for path, value in keys.items())

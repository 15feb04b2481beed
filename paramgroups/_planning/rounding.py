"""Where half-precision weights are rounded at random by default, and where the config has to choose."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from .._classes.traits import Traits
from .._config.optimizers import OptimizerSettings
from .._config.settings import Group
from .._errors import Problems, some
from .._model.tree import Tree
from .layout import Subgroup

HALVES = (torch.float16, torch.bfloat16)
_REMEDIES = re.compile(r"kahan|stochastic_(round|fp)|master_weight", re.IGNORECASE)  # in the names of options


def has_own_remedy(chain: Iterable[Traits], options: Mapping[str, Any]) -> bool:
    """Return whether a class keeps the updates that half precision would round away."""
    switches = [value for key, value in options.items() if _REMEDIES.search(str(key)) and isinstance(value, bool)]
    return any(switches) if switches else any(traits.rounds_by_itself for traits in chain)


def rounds_by_default(group: Group) -> bool:
    """Return whether a group leaves it to us how its half-precision tensors are rounded."""
    if group.precision is not None:
        return False
    chain = [link.traits for link in group.optimizer.chain]
    return chain[0].is_torch or not has_own_remedy(chain, {**group.optimizer.values, **dict(group.group_options)})


def require_key(optimizer: OptimizerSettings, halves: Mapping[str, torch.dtype], problems: Problems) -> None:
    """Report the half-precision tensors that the default cannot round. `halves` has their dtypes by name."""
    remedy = "Set precision to master, which keeps a float32 value of each, or to false to lose small updates."
    chain = [link.traits for link in optimizer.chain]
    if halves and any(traits.needs_graph for traits in chain):
        text = f"{some(list(halves), 4)} are in half precision, and {optimizer.title} cannot be given float32 copies."
        problems.add("precision", f"is missing. {text} Keep them in float32, or set it to false to lose small updates.")
    elif names := [name for name, dtype in halves.items() if dtype == torch.float16]:
        problems.add("precision", f"is missing, and {some(names, 4)} are float16. {remedy}")
    elif halves and any(traits.reads_weight_changes for traits in chain):
        text = f"{some(list(halves), 4)} are bfloat16, whose random rounding would mislead {optimizer.title}."
        problems.add("precision", f"is missing. {text} {remedy}")


def check_precision(subgroups: tuple[Subgroup, ...], tree: Tree, dtypes: list[torch.dtype], problems: Problems) -> None:
    for subgroup in subgroups:
        if subgroup.group.precision != "stochastic":
            continue
        optimizer, rows = subgroup.group.optimizer, subgroup.rows.tolist()
        if any(link.traits.reads_weight_changes for link in optimizer.chain) and any(dtypes[r] in HALVES for r in rows):
            text = f"{optimizer.title} learns from how the weights move, and random rounding misleads it. Write master."
            problems.add(subgroup.group.sources["precision"], text)
        if unfit := [tree.stored_names[row] for row in rows if dtypes[row] == torch.float16]:
            text = f"stochastic is for bfloat16, and {some(unfit, 4)} are float16. Write master for those."
            problems.add(subgroup.group.sources["precision"], text)


def notes_on_rounding(subgroups: tuple[Subgroup, ...], dtypes: list[torch.dtype]) -> Iterator[str]:
    if set(dtypes).isdisjoint(HALVES):
        if any(subgroup.group.precision for subgroup in subgroups):
            yield (
                "precision does nothing while no weight is bfloat16 or float16. Under autocast, and under FSDP's mixed "
                "precision, the float32 weights are the masters already."
            )
        return
    left = {dtypes[row] for own in subgroups if rounds_by_default(own.group) for row in own.rows.tolist()}
    if torch.bfloat16 in left:
        yield "bfloat16 weights are rounded at random, so that small updates are not lost. precision chooses otherwise."
    if torch.float16 in left:
        yield "float16 weights need precision: master. Without the key, the build refuses them, except under DeepSpeed."

"""Several optimizers behind one."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch.optim import Optimizer

from .book import Book
from .groups import TorchGroup, set_momentum
from .managed import Managed, own_step
from .resume import extras_of


class CombinedOptimizer(Managed):
    """The optimizer that the factory returns when groups name different classes. Do not construct it yourself.

    `param_groups` and `state` are the only copies: the optimizers inside are pointed at them before every step.
    """

    def __init__(self, members: dict[str, Optimizer], groups: list[TorchGroup], book: Book) -> None:
        state = defaultdict(dict, {key: entry for member in members.values() for key, entry in member.state.items()})
        self.__setstate__(
            {"defaults": {}, "state": state, "param_groups": groups, "_optimizers": members, "_book": book}
        )
        self._set_defaults()

    _optimizers: dict[str, Optimizer]

    def _set_defaults(self) -> None:
        """What all classes have. torch's schedulers read it to learn which key holds the momentum."""
        first, *others = (member.defaults for member in self._optimizers.values())
        self.defaults = {key: value for key, value in first.items() if all(key in other for other in others)}
        self.defaults.update(differentiable=False, foreach=None, fused=None)
        moving = [defaults for defaults in (first, *others) if defaults.keys() & {"betas", "momentum"}]
        if moving and "betas" not in self.defaults:
            self.defaults["momentum"] = moving[0]["betas"][0] if "betas" in moving[0] else moving[0]["momentum"]

    def _member_optimizers(self) -> dict[str, Optimizer]:
        for label, member in self._optimizers.items():
            member.param_groups, member.state = self._groups_labelled(label, self.param_groups), self.state
        return self._optimizers

    def _groups_labelled(self, label: str, groups: list[TorchGroup]) -> list[TorchGroup]:
        return [group for group in groups if group.get("optimizer") == label]

    def _passes_closure(self) -> bool:
        return False

    def _step_groups(self, groups: list[TorchGroup]) -> None:
        for step, member in self._deal_out(groups):
            step(member)

    @torch._disable_dynamo
    def _deal_out(self, groups: list[TorchGroup]) -> list[tuple[Any, Optimizer]]:
        """Point each optimizer at its share of the groups. Gives those that have one, with their step."""
        shares: dict[str, list[TorchGroup]] = {label: [] for label in self._optimizers}
        for group in groups:
            if group.get("optimizer") not in shares:
                raise ValueError(
                    f"Group {group.get('name')!r} has the optimizer {group.get('optimizer')!r}, which is none of "
                    f"{', '.join(shares)}. Add groups with add_param_group, and leave their optimizer key alone."
                )
            shares[group["optimizer"]].append(group)
            if "max_momentum" in group and "betas" in group and "momentum" in group:
                set_momentum(group, group["momentum"])  # from a OneCycleLR or CyclicLR on top: see `_set_defaults`
        for label, member in self._optimizers.items():
            member.param_groups, member.state = shares[label], self.state
        return [(own_step(type(member)), member) for member in self._optimizers.values() if member.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """One flat state dict, as from a single optimizer."""
        state_dict = super().state_dict()
        extras = {label: found for label, member in self._member_optimizers().items() if (found := extras_of(member))}
        return {**state_dict, "extras": extras} if extras else state_dict

    def train(self) -> None:
        """Passed on to the classes that have modes, such as the schedule-free ones. Trainers call it."""
        self._forward("train")

    def eval(self) -> None:
        """The counterpart of `train`."""
        self._forward("eval")

    def _forward(self, method: str) -> None:
        for member in self._member_optimizers().values():
            if callable(getattr(member, method, None)):
                getattr(member, method)()

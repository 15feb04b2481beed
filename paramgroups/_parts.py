"""`GroupOptimizers`: one optimizer and scheduler for each part or group, stepped apart."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ._checkpoint.load import prepare_parts
from ._checkpoint.match import LoadReport, warn_of
from ._errors import some, suggest, warn
from ._runtime.scheduler import GroupScheduler, scheduling_of
from ._runtime.snapshot import all_or_nothing
from ._torch import StateDict

PartNames = str | Sequence[str] | None
# The updates of every other part after which we warn of one that has gradients and has never been stepped.
_PATIENCE = 8


class GroupOptimizers(Mapping[str, tuple[Optimizer, GroupScheduler]]):
    """What `factory.per_part` and `factory.per_group` return: each part's name -> (optimizer, scheduler).

    Its methods act on the part or the list of parts that they are given by name, or on all.

    >>> import torch
    >>> from paramgroups import OptimizerFactory
    >>> gan = {"generator": torch.nn.Linear(2, 2), "critic": torch.nn.Linear(2, 1)}
    >>> parts = OptimizerFactory(lr=1e-4, groups={"generator": {}, "critic": {"optimizer": "SGD"}}).per_group(gan)
    >>> gan["critic"](torch.ones(2)).backward()
    >>> parts.step("critic")
    >>> parts
    GroupOptimizers(generator: Adam, critic: SGD)
    """

    __module__ = "paramgroups"

    def __init__(self, pairs: dict[str, tuple[Optimizer, GroupScheduler]]) -> None:
        self._pairs = pairs

    def __getitem__(self, name: str) -> tuple[Optimizer, GroupScheduler]:
        if name not in self._pairs:
            raise KeyError(f'There is no part "{name}". {suggest(name, self._pairs)}')
        return self._pairs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._pairs)

    def __len__(self) -> int:
        return len(self._pairs)

    def __repr__(self) -> str:
        return f"GroupOptimizers({', '.join(f'{name}: {type(pair[0]).__name__}' for name, pair in self.items())})"

    def _chosen(self, name: PartNames) -> list[tuple[Optimizer, GroupScheduler]]:
        names = list(self) if name is None else [name] if isinstance(name, str) else dict.fromkeys(name)
        return [self[part_name] for part_name in names]

    @property
    def is_by_part(self) -> bool:
        return scheduling_of(next(iter(self.values()))[1]).schedules.part is not None

    def _warn_of_idle_parts(self) -> None:
        """Warn of a part that is never stepped.

        Under `per_group`, an override can add one that the loop does not know.
        """
        if self.is_by_part or vars(self).get("_has_warned"):
            return
        updates = {name: scheduling_of(scheduler).runtime.clock.updates for name, (_, scheduler) in self.items()}
        if min(filter(None, updates.values()), default=0) < _PATIENCE:
            return
        if idle := [name for name, count in updates.items() if not count and _waits_for_a_step(*self[name])]:
            self._has_warned = True
            warn(
                f"The part {some(idle)} keeps getting gradients and is never stepped. Each group is a part of its own: "
                "step it too, or say what steps together in parts, and call factory.per_part.",
                callers=1,
            )

    def step(self, name: PartNames = None, *, scaler: torch.amp.GradScaler | None = None) -> None:
        """Step the optimizers that have a gradient.

        Args:
            name: the part, or a list of parts. Left out, all.
            scaler: a GradScaler to step through. Call its `update` afterwards.
        """
        for optimizer, _ in self._chosen(name):
            if not _has_gradient(optimizer):
                continue
            if scaler is None:
                optimizer.step()
            else:
                scaler.step(optimizer)
        self._warn_of_idle_parts()

    def zero_grad(self, name: PartNames = None) -> None:
        """Clear the gradients.

        Args:
            name: the part, or a list of parts. Left out, all.
        """
        for optimizer, _ in self._chosen(name):
            optimizer.zero_grad()

    def step_schedulers(
        self, name: PartNames = None, *, metric: float | Tensor | None = None, tokens: int | Tensor | None = None
    ) -> None:
        """Advance the schedulers by one step.

        Args:
            name: the part, or a list of parts. Left out, all.
            metric: it goes to the schedulers that read one.
            tokens: as for a scheduler's `step`.
        """
        schedulers = [scheduler for _, scheduler in self._chosen(name)]
        if metric is None and any(scheduling_of(scheduler).needs_metric() for scheduler in schedulers):
            raise TypeError("A part's schedule is ReduceLROnPlateau. Call step_schedulers(metric=...).")
        for scheduler in schedulers:
            scheduler.step(metric, tokens=tokens)
        self._warn_of_idle_parts()

    def state_dict(self) -> StateDict:
        """Return the state dicts of each part's `optimizer` and `scheduler`, by the part's name."""
        return {name: {"optimizer": o.state_dict(), "scheduler": s.state_dict()} for name, (o, s) in self.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> LoadReport:
        """Load every part, or raise and change none.

        Args:
            state_dict: what `state_dict` gave, with the same parts.
        """
        if not isinstance(state_dict, Mapping) or set(state_dict) != set(self):
            found = list(state_dict) if isinstance(state_dict, Mapping) else type(state_dict).__name__
            raise ValueError(
                f"The state has the parts {found}, and these optimizers are {list(self)}. "
                "Load the common parts one by one, or use save_state and load_state, which allow parts to change."
            )
        with all_or_nothing(self.values()):
            load = prepare_parts(self._pairs, state_dict, from_file=False)
            load.commit()
        warn_of(load.report)
        return load.report


def pairs_of(parts: GroupOptimizers) -> dict[str, tuple[Optimizer, GroupScheduler]]:
    """Return the dict that a refresh changes."""
    return parts._pairs  # noqa: SLF001


def _has_gradient(optimizer: Optimizer) -> bool:
    return any(param.grad is not None for group in optimizer.param_groups for param in group["params"])


def _waits_for_a_step(optimizer: Optimizer, scheduler: GroupScheduler) -> bool:
    runtime = scheduling_of(scheduler).runtime
    return _has_gradient(optimizer) and not all(
        live.is_frozen_at(runtime.clock.step) for live in runtime.table.live_groups
    )

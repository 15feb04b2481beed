"""One optimizer and scheduler for each group, stepped apart."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._errors import suggest, warn
from .managed import Managed
from .resume import Load, LoadReport, prepare_load
from .rollback import all_or_nothing
from .scheduler import GroupScheduler, read_position
from .stored import read_stored


class GroupOptimizers(Mapping[str, tuple[Optimizer, GroupScheduler]]):
    """What `factory.per_group` returns: each group's name -> (optimizer, scheduler).

    Its methods act on the group that they are given by name, or else on all.
    """

    def __init__(self, pairs: dict[str, tuple[Managed, GroupScheduler]]) -> None:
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

    def _chosen(self, name: str | None) -> list[tuple[Optimizer, GroupScheduler]]:
        return list(self.values()) if name is None else [self[name]]

    def step(self, name: str | None = None, *, scaler: Any = None) -> None:
        """Step the optimizers that have a gradient. After stepping through a GradScaler, call its `update`."""
        for optimizer, _ in self._chosen(name):
            if not any(param.grad is not None for group in optimizer.param_groups for param in group["params"]):
                continue
            if scaler is None:
                optimizer.step()
            else:
                scaler.step(optimizer)

    def zero_grad(self, name: str | None = None) -> None:
        for optimizer, _ in self._chosen(name):
            optimizer.zero_grad()

    def step_schedulers(self, name: str | None = None, *, metric: float | Tensor | None = None) -> None:
        """`metric` goes to the schedulers that read one."""
        schedulers = [scheduler for _, scheduler in self._chosen(name)]
        wanted = any(scheduler._takes_metric for scheduler in schedulers)
        if wanted and metric is None:
            raise TypeError("A part's schedule is ReduceLROnPlateau. Call step_schedulers(metric=...).")
        if metric is not None and not any(scheduler._takes_metric for _, scheduler in self.values()):
            warn("step_schedulers was given a metric, but no part's schedule reads one. Call it without.")
        for scheduler in schedulers:
            scheduler.step(metric if scheduler._takes_metric else None)

    def state_dict(self) -> dict[str, Any]:
        return {name: {"optimizer": o.state_dict(), "scheduler": s.state_dict()} for name, (o, s) in self.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> LoadReport:
        """Load every part, or raise and change none."""
        if not isinstance(state_dict, Mapping) or set(state_dict) != set(self):
            found = list(state_dict) if isinstance(state_dict, Mapping) else type(state_dict).__name__
            raise ValueError(
                f"The state has the parts {found}, and these optimizers are {list(self)}. "
                "Load the common parts one by one, or use save_state and load_state, which allow parts to change."
            )
        load = prepare_parts(self._pairs, state_dict, copies=True)
        with all_or_nothing(self.values()):
            load.commit()
        load.report._warn()
        return load.report


def prepare_parts(pairs: Mapping[str, tuple[Managed, Any]], state_dict: Mapping[str, Any], *, copies: bool) -> Load:
    """A tensor finds its state in whichever part it was saved. A scheduler may be None, to leave it out."""
    for name, part in state_dict.items():
        if not isinstance(part, Mapping) or not {"optimizer", "scheduler"} <= part.keys():
            raise ValueError(f'The state of part "{name}" lacks its optimizer or its scheduler.')
    named = [read_stored(part["optimizer"]).named for part in state_dict.values()]
    pool = {name: record for records in named for name, record in (records or {}).items()}
    loads, positions = [], []
    for name, (optimizer, scheduler) in pairs.items():
        part = state_dict.get(name, {"optimizer": {"state": {}, "param_groups": []}})
        loads.append(prepare_load(optimizer, part["optimizer"], pool=None if None in named else pool, copies=copies))
        if scheduler is not None:
            # A part that is new joins the schedule where the others are.
            stored = (
                [part["scheduler"]] if name in state_dict else [other["scheduler"] for other in state_dict.values()]
            )
            positions.append((scheduler, max(stored, key=lambda state: read_position(state)[0])))
    used = set().union(*(load.used for load in loads))

    def commit() -> None:
        for load in loads:
            load.commit()
        for scheduler, position in positions:
            scheduler.load_state_dict(position)

    report = LoadReport(
        new=[name for load in loads for name in load.report.new],
        dropped=[name for name in pool if name not in used],
        changed=[line for load in loads for line in load.report.changed],
    )
    return Load(report, used, commit)

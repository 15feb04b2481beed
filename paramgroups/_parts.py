"""`GroupOptimizers`: one optimizer and scheduler for each group, stepped apart."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ._checkpoint.parts import prepare_parts
from ._checkpoint.report import LoadReport, warn_of
from ._errors import suggest, warn
from ._runtime.scheduler import GroupScheduler
from ._runtime.snapshot import all_or_nothing


class GroupOptimizers(Mapping[str, tuple[Optimizer, GroupScheduler]]):
    """What `factory.per_group` returns: each group's name -> (optimizer, scheduler).

    Its methods act on the part that they are given by name, or else on all.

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

    def _chosen(self, name: str | None) -> list[tuple[Optimizer, GroupScheduler]]:
        return list(self.values()) if name is None else [self[name]]

    def step(self, name: str | None = None, *, scaler: Any = None) -> None:
        """Step the optimizers that have a gradient.

        Args:
            name: the part. Left out, all.
            scaler: a GradScaler to step through. Call its `update` afterwards.
        """
        for optimizer, _ in self._chosen(name):
            if not any(param.grad is not None for group in optimizer.param_groups for param in group["params"]):
                continue
            if scaler is None:
                optimizer.step()
            else:
                scaler.step(optimizer)

    def zero_grad(self, name: str | None = None) -> None:
        """Clear the gradients.

        Args:
            name: the part. Left out, all.
        """
        for optimizer, _ in self._chosen(name):
            optimizer.zero_grad()

    def step_schedulers(self, name: str | None = None, *, metric: float | Tensor | None = None) -> None:
        """Advance the schedulers by one step.

        Args:
            name: the part. Left out, all.
            metric: it goes to the schedulers that read one.
        """
        schedulers = [scheduler for _, scheduler in self._chosen(name)]
        if metric is None and any(scheduler._needs_metric() for scheduler in schedulers):
            raise TypeError("A part's schedule is ReduceLROnPlateau. Call step_schedulers(metric=...).")
        if metric is not None and not any(scheduler._takes_metric for _, scheduler in self.values()):
            warn("step_schedulers was given a metric, but no part's schedule reads one. Call it without.")
        for scheduler in schedulers:
            scheduler.step(metric if scheduler._takes_metric else None)

    def state_dict(self) -> dict[str, Any]:
        """By each part's name, the state dicts of its `optimizer` and its `scheduler`."""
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

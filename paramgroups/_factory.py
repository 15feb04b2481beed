"""`OptimizerFactory`: the way in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from ._collector import collector_paused
from ._config.read import read_settings
from ._errors import warn
from ._layout.planner import make_layout
from ._model.tree import Model, Tree
from ._optim.build import build
from ._optim.parts import GroupOptimizers
from ._optim.refresh import transplant
from ._optim.scheduler import GroupScheduler
from ._optim.unwrap import unwrap
from ._plan import Plan


class OptimizerFactory:
    """Turns a model into an optimizer and a scheduler, as its settings say.

    The settings are the top-level keys of the YAML schema. All that needs no model is checked here.

    >>> import torch
    >>> factory = OptimizerFactory(optimizer="AdamW", lr=1e-3, groups={"biases": {"match": "*.bias", "lr": 1e-2}})
    >>> optimizer, scheduler = factory(torch.nn.Linear(2, 2))
    >>> [(group["name"], group["lr"]) for group in optimizer.param_groups]
    [('default', 0.001), ('biases', 0.01)]
    """

    def __init__(self, /, **settings: Any) -> None:
        self._settings = read_settings(settings)

    @classmethod
    def from_config(cls, mapping: Mapping[str, Any]) -> OptimizerFactory:
        """From a dict or a DictConfig, which is left as it is. Hydra's own keys, such as `_target_`, may be in it."""
        factory = cls.__new__(cls)
        factory._settings = read_settings(mapping)
        return factory

    def __call__(
        self,
        model: Model,
        *,
        total_steps: int | None = None,
        only: str | Sequence[str] | None = None,
        start_step: int = 0,
    ) -> tuple[Optimizer, GroupScheduler]:
        """Plan, freeze and build. With `only`, the pair covers just the groups of that name or those names."""
        return self.plan(model, total_steps=total_steps).build(model, only=only, start_step=start_step)

    def plan(self, model: Model, *, total_steps: int | None = None) -> Plan:
        """Work out what each tensor gets. It changes nothing, and works on the meta device."""
        with collector_paused():
            layout = make_layout(self._settings, Tree(model), total_steps)
        for message in layout.warnings:
            warn(message)
        return Plan(layout)

    def per_group(self, model: Model, *, total_steps: int | None = None) -> GroupOptimizers:
        """An independent optimizer and scheduler for each group that has something to train."""
        return self.plan(model, total_steps=total_steps)._parts(model)

    def refresh(self, model: Model, optimizer: Optimizer, scheduler: GroupScheduler) -> None:
        """Update a pair in place after parameters were unfrozen, added, removed or replaced.

        A tensor whose name and shape remain keeps its state. `requires_grad` is left alone, and says what is trained.
        """
        inner, ours = unwrap(optimizer), unwrap(scheduler)
        if not isinstance(ours, GroupScheduler) or ours.optimizer is not inner:
            raise TypeError("refresh takes an optimizer and the scheduler that the factory returned with it.")
        tree = Tree(model)
        layout = make_layout(self._settings, tree, self._settings.total_steps or ours._run_length, freezes=False)
        transplant(inner, ours, *build(layout, tree, list(range(len(tree))), ours._only, 0), tree)
        for message in layout.warnings:
            warn(message)

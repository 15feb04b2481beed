"""What `GroupMonitor` does in a step: samples each group's rate, gradient norm, weight norm and update."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .engine import Engine, Need, Slice
from .groups import TorchGroup
from .norms import NormMeter
from .update import Stage, Update

_ORDER = ("lr", "grad_norm", "weight_norm", "update_ratio")


class Monitor(Stage):
    """Watches one optimizer. For one that is not ours, hooks call `begin`, `look_at_gradients` and `end`."""

    key = "GroupMonitor"
    needs = (Need.MODEL_TENSORS,)

    def __init__(self, named_groups: Callable[[], dict[str, TorchGroup]], every: int) -> None:
        self.steps = 0
        self.sample: dict[str, float] = {}
        self.without_gradient: list[tuple[str, Tensor]] = []
        self._named_groups, self._every = named_groups, every
        self._had_gradient = WeakIdKeyDictionary()
        self._figures: dict[str, float] = {}  # of the sample that is being taken
        self._weights: dict[str, list[Tensor]] = {}
        self._engine = Engine()
        self._update: Callable[[], Update | None] = lambda: None  # weak, since it holds the gradients
        self._goes_on = False  # the step has further calls: SAM's second half, or other tensors' hooks
        self._squares: dict[int, float] = {}  # of the gradients that hooks have freed, by the id of their group's list

    def select(self, update: Update) -> None:
        # It is called again after each closure, and for SAM's second half, when the weights have been moved already.
        if update is not self._update() and not self._goes_on:
            self.begin(update.runtime.engine)
        self._update, self._goes_on = weakref.ref(update), False

    def before(self, update: Update) -> None:
        self.look_at_gradients(update)

    def after(self, update: Update) -> None:
        self._goes_on = not update.has_gradients or update.only is not None
        if not self._goes_on:
            self.end()

    def tolerates_inf(self) -> bool:
        return not self._weights  # a sampled step waits for the device anyway

    @torch.no_grad()
    def begin(self, engine: Engine) -> None:
        """Count a step, and if it is to be sampled, copy the weights."""
        is_sampled = self.steps % self._every == 0
        self.steps += 1
        self._engine, self._figures, self._weights, self._squares = engine, {}, {}, {}
        if not is_sampled:
            return
        self.without_gradient = []  # from the groups again, as a refresh may have changed them
        for name, group in self._named_groups().items():
            if group.get("lr") is not None:
                self._figures[f"lr/{name}"] = float(group["lr"])
            if engine.refusal(self.key, self.needs):
                continue
            params = group["params"]
            names = group.get("param_names") or [f"{name}[{index}]" for index in range(len(params))]
            waiting = [(key, param) for key, param in zip(names, params) if param not in self._had_gradient]
            self.without_gradient += [(key, param) for key, param in waiting if param.numel()]
            self._weights[name] = [param.detach().clone() for param in params]
            self._figures[f"weight_norm/{name}"] = self._norm(params, self._weights[name])

    @torch.no_grad()
    def look_at_gradients(self, update: Update | None = None) -> None:
        if update and update.only:
            return self._look_at_one(update.only)
        # A hook zeroes a frozen group's gradients, but some engines do not run it.
        frozen = set()
        if update and self._weights:
            frozen = {id(info.group["params"]) for info in update.infos if info.is_frozen_at(update.step)}
        for name, params in self._sampled_groups():
            if id(params) in frozen:
                self._figures[f"grad_norm/{name}"] = 0.0
            elif f"grad_norm/{name}" not in self._figures:  # LBFGS calls its closure several times
                grads = [update.true_gradient(param.grad) if update else param.grad for param in params]
                freed = self._squares.get(id(params), 0.0)
                self._figures[f"grad_norm/{name}"] = math.sqrt(freed + self._norm(params, grads) ** 2)
        for _, param in self.without_gradient:
            if param.grad is not None:
                self._had_gradient[param] = True
        self.without_gradient = [pair for pair in self.without_gradient if pair[1] not in self._had_gradient]

    def _look_at_one(self, only: Slice) -> None:
        self._had_gradient[only.params[0]] = True
        if self._weights:
            key = id(only.info.group["params"])
            self._squares[key] = self._squares.get(key, 0.0) + self._norm(only.params, only.grads) ** 2

    @torch.no_grad()
    def end(self) -> None:
        for name, params in self._sampled_groups():
            moved = self._norm(params, [old.sub_(param) for old, param in zip(self._weights[name], params)])
            weight = self._figures[f"weight_norm/{name}"]
            self._figures[f"update_ratio/{name}"] = moved / weight if weight else 0.0
        if self._figures:
            self.sample = dict(sorted(self._figures.items(), key=lambda item: _ORDER.index(item[0].partition("/")[0])))
        self._figures, self._weights = {}, {}

    def _sampled_groups(self) -> list[tuple[str, list[Tensor]]]:
        if not self._weights:
            return []
        return [(name, group["params"]) for name, group in self._named_groups().items() if name in self._weights]

    def _norm(self, params: list[Tensor], tensors: list[Any]) -> float:
        return float(self._engine.norm(params, tensors, NormMeter(in_float32=True)))

"""Figures for loggers, from a running optimizer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from .._optim.clipping import whole_norm
from .._optim.unwrap import named_groups, optimizers_in


def learning_rates(optimizer: Optimizer | Mapping[str, Any]) -> dict[str, float]:
    """Each torch group's name -> the lr in force. It also takes what `factory.per_group` returned."""
    return {name: float(group["lr"]) for name, group in named_groups(optimizer).items()}


class GroupMonitor:
    """Samples each torch group's lr, gradient norm, weight norm and update-to-weight ratio.

    It hooks into the steps of any torch optimizer, or of what `factory.per_group` returned, and samples the first and
    then one in `every`. A sampled step holds a copy of the weights; the others touch no tensor's data.
    """

    def __init__(self, optimizer: Optimizer | Mapping[str, Any], *, every: int = 100) -> None:
        if type(every) is not int or every < 1:
            raise ValueError(f"every is {every!r}. Pass a whole number of steps above 0.")
        self._watchers = [_Watcher(inner, every) for inner in optimizers_in(optimizer)]

    def read(self) -> dict[str, float]:
        """The newest sample, once: keys such as `grad_norm/backbone`. Empty if there has been none since."""
        sample: dict[str, float] = {}
        for watcher in self._watchers:
            sample.update(watcher.sample)
            watcher.sample = {}
        return sample

    def without_gradient(self) -> list[str]:
        """The names of the tensors that have had no gradient in any step so far."""
        return [name for watcher in self._watchers if watcher.steps for name, _ in watcher.unseen]

    def close(self) -> None:
        """Remove the hooks."""
        for watcher in self._watchers:
            for handle in watcher.handles:
                handle.remove()


class _Watcher:
    def __init__(self, optimizer: Optimizer, every: int) -> None:
        self.every, self.steps = every, 0
        self.sample: dict[str, float] = {}
        self.unseen: list[tuple[str, Tensor]] = []
        self._seen = WeakIdKeyDictionary()
        self._taking: dict[str, float] = {}
        self._weights: dict[str, list[Tensor]] = {}
        self.handles = [optimizer.register_step_pre_hook(self._before), optimizer.register_step_post_hook(self._after)]

    @torch._disable_dynamo
    def _before(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        sampled = self.steps % self.every == 0
        self.steps += 1
        if not sampled and not self.unseen:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return self._look(optimizer, sampled)

        def watched() -> Any:  # the gradients exist only once the closure has run
            loss = closure()
            self._look(optimizer, sampled and not self._weights)
            return loss

        return ((args[0], watched, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": watched})

    @torch.no_grad()
    def _look(self, optimizer: Optimizer, sampled: bool) -> None:
        if sampled:
            self.unseen = []  # from the groups again, as a refresh may have changed them
            for name, group in named_groups(optimizer).items():
                params = group["params"]
                names = group.get("param_names") or [f"{name}[{index}]" for index in range(len(params))]
                self.unseen += [(key, p) for key, p in zip(names, params) if p not in self._seen and p.numel()]
                self._weights[name] = [param.detach().clone() for param in params]
                self._taking[f"lr/{name}"] = float(group["lr"])
                self._taking[f"grad_norm/{name}"] = _norm(optimizer, params, [param.grad for param in params])
                self._taking[f"weight_norm/{name}"] = _norm(optimizer, params, self._weights[name])
        for _, param in self.unseen:
            if param.grad is not None:
                self._seen[param] = True
        self.unseen = [(name, param) for name, param in self.unseen if param.grad is None]

    @torch._disable_dynamo
    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._weights:
            return
        for name, group in named_groups(optimizer).items():
            updates = [before.sub_(param.detach()) for before, param in zip(self._weights[name], group["params"])]
            update, weight = _norm(optimizer, group["params"], updates), self._taking[f"weight_norm/{name}"]
            self._taking[f"update_ratio/{name}"] = update / weight if weight else 0.0
        self.sample, self._taking, self._weights = self._taking, {}, {}


def _norm(optimizer: Any, params: list[Tensor], tensors: list[Any]) -> float:
    return float(whole_norm(params, tensors, optimizer._book.shard_groups if hasattr(optimizer, "_book") else {}))

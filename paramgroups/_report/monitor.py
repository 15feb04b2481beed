"""Figures for loggers, from a running optimizer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from .._runtime.clipping import TOTAL
from .._runtime.norms import whole_norm
from .._runtime.runtime import runtime_of
from .._runtime.unwrap import named_groups, optimizers_in
from .._torch import never_compiled


def learning_rates(optimizer: Optimizer | Mapping[str, Any]) -> dict[str, float]:
    """Each torch group's name -> the lr in force. A group whose class works without an lr is left out.

    Args:
        optimizer: any torch optimizer, or what `factory.per_group` returned.

    >>> import torch
    >>> from paramgroups import OptimizerFactory, learning_rates
    >>> optimizer, _ = OptimizerFactory(lr=0.1, groups={"biases": {"match": "bias", "lr": 0.5}})(torch.nn.Linear(2, 2))
    >>> learning_rates(optimizer)
    {'default': 0.1, 'biases': 0.5}
    """
    return {name: float(group["lr"]) for name, group in named_groups(optimizer).items() if group.get("lr") is not None}


def gradient_norms(optimizer: Optimizer | Mapping[str, Any]) -> dict[str, Tensor]:
    """The norms that the last step measured before it clipped, as 0-D tensors. It does not wait for the device.

    A group that is clipped by itself has its norm under its name. `total` is the one that the other clipped groups
    share, or without any such groups the norm over all that were clipped. It is empty where nothing clips.

    Args:
        optimizer: what the factory returned. For what `per_group` did, each part is clipped by itself.

    >>> import torch
    >>> from paramgroups import OptimizerFactory, gradient_norms
    >>> weight = torch.ones(4, requires_grad=True)
    >>> optimizer, _ = OptimizerFactory(lr=0.1, max_grad_norm=1.0)({"weight": weight})
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> gradient_norms(optimizer)
    {'total': tensor(2.)}
    """
    norms: dict[str, Tensor] = {}
    parts = list(optimizer) if isinstance(optimizer, Mapping) else [TOTAL]
    for part, inner in zip(parts, optimizers_in(optimizer)):
        runtime = runtime_of(inner)
        norms.update(
            {part if name == TOTAL else name: norm for name, norm in (runtime.norms if runtime else {}).items()}
        )
    if norms and TOTAL not in norms:
        norms = {TOTAL: torch.nn.utils.get_total_norm(list(norms.values())), **norms}
    return norms


class GroupMonitor:
    """Samples each torch group's lr, gradient norm, weight norm and update-to-weight ratio.

    A sampled step holds a copy of the weights. The other steps touch no tensor's data.

    Args:
        optimizer: any torch optimizer, or what `factory.per_group` returned.
        every: it samples the first step, and then one in this many.

    >>> import torch
    >>> from paramgroups import GroupMonitor
    >>> weight = torch.ones(4, requires_grad=True)
    >>> optimizer = torch.optim.SGD([{"params": [weight], "name": "all"}], lr=0.5)
    >>> monitor = GroupMonitor(optimizer, every=10)
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> monitor.read()
    {'lr/all': 0.5, 'grad_norm/all': 2.0, 'weight_norm/all': 2.0, 'update_ratio/all': 0.5}
    """

    __module__ = "paramgroups"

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

    @never_compiled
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
                if group.get("lr") is not None:
                    self._taking[f"lr/{name}"] = float(group["lr"])
                self._taking[f"grad_norm/{name}"] = _norm(optimizer, params, [param.grad for param in params])
                self._taking[f"weight_norm/{name}"] = _norm(optimizer, params, self._weights[name])
        for _, param in self.unseen:
            if param.grad is not None:
                self._seen[param] = True
        self.unseen = [(name, param) for name, param in self.unseen if param.grad is None]

    @never_compiled
    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._weights:
            return
        for name, group in named_groups(optimizer).items():
            updates = [before.sub_(param.detach()) for before, param in zip(self._weights[name], group["params"])]
            update, weight = _norm(optimizer, group["params"], updates), self._taking[f"weight_norm/{name}"]
            self._taking[f"update_ratio/{name}"] = update / weight if weight else 0.0
        self.sample, self._taking, self._weights = self._taking, {}, {}


def _norm(optimizer: Any, params: list[Tensor], tensors: list[Any]) -> float:
    runtime = runtime_of(optimizer)
    return float(whole_norm(params, tensors, runtime.model.shard_groups if runtime else {}))

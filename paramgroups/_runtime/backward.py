"""What happens as soon as a tensor's gradient is whole: what does not train is zeroed, and `in_backward` updates it."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._errors import warn
from .._torch import gradient_hooks, is_dtensor, never_compiled
from .engine import Need
from .forms.pieces import without_other_rows
from .group_info import GroupInfo
from .runtime import Runtime, runtime_of
from .stages.in_backward import InBackward
from .step import take_step_of_one

IN_REPLICAS = (
    "in_backward would update a tensor before the processes have averaged its gradient. "
    "It works in one process, and under fully_shard."
)
TakenHook = tuple[dict[int, Any], int, Any]  # the hooks of a tensor, and the key and the hook that were among them
_MOST_PASSES = 1000  # over which anybody accumulates gradients


class Hooks:
    """Keeps a hook on each of an optimizer's tensors that needs one."""

    def __init__(self) -> None:
        self._installed_for: object = None
        self._places: dict[int, tuple[GroupInfo, str]] = {}
        self._may_be_replica = False
        self._passes: dict[int, tuple[int, int]] = {}  # by a frozen tensor's id: the last update, and the passes since

    def install(self, optimizer: Optimizer, runtime: Runtime) -> None:
        """Install the hooks if the tensors have changed. They replace those of any earlier optimizer."""
        if self._installed_for == runtime.table.version:
            return
        self._installed_for, self._places = runtime.table.version, {}
        in_backward, cuts = runtime.options.get("in_backward"), runtime.model.cuts
        params = [param for info in runtime.table.infos for param in info.group["params"]]
        take_off_hooks(params)
        if not needs_gradient_hooks(runtime):
            return
        hook, self._may_be_replica = _Hook(optimizer), not any(map(is_dtensor, params))
        for info in runtime.table.infos:
            for name, param in zip(info.names, info.group["params"]):
                has_rows = name in cuts and cuts[name].rows is not None
                if param.requires_grad and (in_backward or has_rows or name in runtime.model.frozen_at_times):
                    self._places[id(param)] = info, name
                    param.register_post_accumulate_grad_hook(hook)

    def on_gradient(self, optimizer: Optimizer, runtime: Runtime, param: Tensor) -> None:
        stage = runtime.instance_of(InBackward) if runtime.options.get("in_backward") else None
        if stage and not stage.updated:  # the first of this step, so the user may have edited the groups
            if self._may_be_replica and has_other_processes():
                raise RuntimeError(IN_REPLICAS)
            runtime.do_deferred()
            runtime.table.sync_tensors(optimizer.param_groups)
            if self._installed_for != runtime.table.version:
                self._find_places(runtime)
        if id(param) not in self._places or param.grad is None or not needs_gradient_hooks(runtime):
            return
        info, name = self._places[id(param)]
        if stage:
            stage.note_gradient(name, param)
            take_step_of_one(optimizer, runtime, info, name, param)
            param.grad = None
        elif name in runtime.model.frozen_at_times and self._is_frozen(runtime, info, param):
            # Zeros and not None, which DDP would refuse. They count in nobody's clipping, and hold no inf.
            param.grad = torch.zeros_like(param.grad) if param.grad.requires_grad else param.grad.zero_()
        elif (cut := runtime.model.cuts.get(name)) and cut.rows is not None and cut.shape == param.shape:
            param.grad = without_other_rows(cut, param.grad)  # if it was resized, the step says so

    def _is_frozen(self, runtime: Runtime, info: GroupInfo, param: Tensor) -> bool:
        """Return False also where another optimizer seems to have taken over, which needs the gradient."""
        if not info.is_frozen_at(runtime.clock.reading):
            return False
        updates, passes = self._passes.get(id(param), (None, 0))
        passes = passes + 1 if updates == runtime.clock.updates else 1
        self._passes[id(param)] = runtime.clock.updates, passes
        if passes == _MOST_PASSES:
            warn(
                f'Group "{info.name}" is frozen in an optimizer that has not stepped for {passes} backward passes. Its '
                "gradients were zeroed until now. If another optimizer trains it, delete the old one and its scheduler."
            )
        return passes < _MOST_PASSES

    def _find_places(self, runtime: Runtime) -> None:
        infos = runtime.table.infos
        self._places = {id(p): (info, name) for info in infos for name, p in zip(info.names, info.group["params"])}


def needs_gradient_hooks(runtime: Runtime) -> bool:
    if Need.MODEL_TENSORS in runtime.engine.lacks:  # such an engine takes the gradients away, and zeroes them itself
        return False
    return bool(runtime.model.cuts or runtime.model.frozen_at_times or runtime.options.get("in_backward"))


def take_off_hooks(params: Iterable[Tensor]) -> list[TakenHook]:
    """Remove the hooks of any optimizer of ours from these tensors, and return them."""
    taken = []
    for hooks in filter(None, map(gradient_hooks, params)):
        for key in [key for key, hook in hooks.items() if isinstance(hook, _Hook)]:
            taken.append((hooks, key, hooks.pop(key)))
    return taken


def put_back_hooks(taken: list[TakenHook]) -> None:
    for hooks, key, hook in taken:
        hooks[key] = hook


def has_other_processes() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


@never_compiled
def sync_gradient_hooks(optimizer: Any) -> None:
    """Bring the hooks up to date after the optimizer's tensors have changed."""
    if runtime := runtime_of(optimizer):
        runtime.table.sync_tensors(optimizer.param_groups)
        runtime.instance_of(Hooks).install(optimizer, runtime)


class _Hook:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)

    @never_compiled
    @torch.no_grad()
    def __call__(self, param: Tensor) -> None:
        if (optimizer := self._optimizer()) and (runtime := runtime_of(optimizer)):
            runtime.instance_of(Hooks).on_gradient(optimizer, runtime, param)

"""What happens as soon as a tensor's gradient is whole: what does not train is zeroed, and `in_backward` updates it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from .._torch import HOOKS_COME_EARLY, gradient_hooks, is_dtensor, never_compiled
from .._views.tensors import is_offloaded, without_other_rows
from .._wrappers import innermost
from .engine import Need
from .groups import LiveGroup
from .runtime import Runtime, runtime_of
from .stages import InBackward
from .step import take_step_of_one

IN_REPLICAS = (
    "in_backward would update a tensor before the processes have averaged its gradient. "
    "It works in one process, and under fully_shard."
)
TakenHook = tuple[dict[int, Any], int, Any]  # the hooks of a tensor, and the key and the hook that were among them


class Hooks:
    """Keeps a hook on each of an optimizer's tensors that needs one."""

    def __init__(self) -> None:
        self._installed_for: object = None
        self._places: dict[int, tuple[LiveGroup, str]] = {}
        self._may_be_replica = False
        self._optimizer: weakref.ref[Optimizer] | None = None
        # The other optimizers that have been looked through, with the sizes that their groups had.
        self._seen: weakref.WeakKeyDictionary[Optimizer, list[int]] = weakref.WeakKeyDictionary()

    def install(self, optimizer: Optimizer, runtime: Runtime) -> None:
        """Install the hooks if the tensors have changed. They replace those of any earlier optimizer."""
        if self._installed_for == runtime.table.version:
            return
        self._installed_for, self._places = runtime.table.version, {}
        in_backward, cuts = runtime.options.get("in_backward"), runtime.model.cuts
        params = [param for live in runtime.table.live_groups for param in live.group["params"]]
        take_off_hooks(params, keep=lambda other: other is not runtime and _are_parts_of_one(runtime, other))
        if not needs_gradient_hooks(runtime):
            STEP_HOOK.stop(self)
            return
        self._optimizer = weakref.ref(optimizer)
        self._seen.clear()
        hook, self._may_be_replica = _Hook(optimizer), not any(map(is_dtensor, params))
        for live in runtime.table.live_groups:
            for name, param in zip(live.names, live.group["params"]):
                has_rows = name in cuts and cuts[name].rows is not None
                if param.requires_grad and (in_backward or has_rows or name in runtime.model.frozen_at_times):
                    self._places[id(param)] = live, name
                    param.register_post_accumulate_grad_hook(hook)
        if self._places:
            STEP_HOOK.listen(self)

    def before_any_step(self, optimizer: Optimizer) -> None:
        """Take our hooks off the tensors that another optimizer steps. It needs their gradients whole."""
        ours = self._optimizer() if self._optimizer else None
        if optimizer is ours or ours is None or not (runtime := runtime_of(ours)) or runtime.class_is_stepping:
            return
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        if self._seen.get(optimizer) == sizes or _are_parts_of_one(runtime, runtime_of(innermost(optimizer))):
            return
        self._seen[optimizer] = sizes
        group_ids = set(map(id, ours.param_groups))  # a wrapper around ours shows these too
        params = [param for group in optimizer.param_groups if id(group) not in group_ids for param in group["params"]]
        take_off_hooks(params, keep=lambda other: other is not runtime)

    def is_frozen(self, runtime: Runtime, param: Tensor) -> bool:
        return id(param) in self._places and self._places[id(param)][0].is_frozen_at(runtime.clock.step_in_force)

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
        live, name = self._places[id(param)]
        if HOOKS_COME_EARLY and is_offloaded(param):
            torch.accelerator.synchronize()
        if stage:
            stage.note_gradient(name, param)
            take_step_of_one(optimizer, runtime, live, name, param)
            param.grad = None
        elif name in runtime.model.frozen_at_times and _is_frozen_in_all_parts(param):
            # Zeros and not None, which DDP would refuse. They count in nobody's clipping, and hold no inf.
            param.grad = torch.zeros_like(param.grad) if param.grad.requires_grad else param.grad.zero_()
        elif (cut := runtime.model.cuts.get(name)) and cut.rows is not None and cut.shape == param.shape:
            param.grad = without_other_rows(cut, param.grad)  # if it was resized, the step says so

    def _find_places(self, runtime: Runtime) -> None:
        live_groups = runtime.table.live_groups
        self._places = {
            id(p): (live, name) for live in live_groups for name, p in zip(live.names, live.group["params"])
        }


def needs_gradient_hooks(runtime: Runtime) -> bool:
    if Need.MODEL_TENSORS in runtime.engine.lacks:  # such an engine takes the gradients away, and zeroes them itself
        return False
    return bool(runtime.model.cuts or runtime.model.frozen_at_times or runtime.options.get("in_backward"))


def _are_parts_of_one(runtime: Runtime, other: Runtime | None) -> bool:
    return other is not None and other.model.order is runtime.model.order


def _our_hooks(param: Tensor) -> dict[int, _Hook]:
    return {key: hook for key, hook in (gradient_hooks(param) or {}).items() if isinstance(hook, _Hook)}


def _is_frozen_in_all_parts(param: Tensor) -> bool:
    runtimes = list(filter(None, (hook.runtime for hook in _our_hooks(param).values())))
    return bool(runtimes) and all(runtime.instance_of(Hooks).is_frozen(runtime, param) for runtime in runtimes)


@torch.no_grad()
def zero_frozen_gradients(params: Iterable[Tensor]) -> None:
    """Do what the hooks do for a frozen tensor, where autograd does not call them."""
    for param in params:
        if param.grad is not None and _is_frozen_in_all_parts(param):
            param.grad.zero_()


def take_off_hooks(params: Iterable[Tensor], keep: Callable[[Runtime], bool] | None = None) -> list[TakenHook]:
    """Remove the hooks of our optimizers from these tensors, and return them. `keep` says whose stay."""
    taken = []
    for param in filter(gradient_hooks, params):
        for key, hook in _our_hooks(param).items():
            if not (keep and hook.runtime and keep(hook.runtime)):
                taken.append((gradient_hooks(param), key, gradient_hooks(param).pop(key)))
    return taken


def put_back_hooks(taken: list[TakenHook]) -> None:
    for hooks, key, hook in taken:
        hooks[key] = hook


def has_other_processes() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


@never_compiled
def sync_gradient_hooks(optimizer: Optimizer) -> None:
    """Bring the hooks up to date after the optimizer's tensors have changed."""
    if runtime := runtime_of(optimizer):
        runtime.table.sync_tensors(optimizer.param_groups)
        runtime.instance_of(Hooks).install(optimizer, runtime)


class _Hook:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)

    @property
    def runtime(self) -> Runtime | None:
        optimizer = self._optimizer()
        return None if optimizer is None else runtime_of(optimizer)

    @never_compiled
    @torch.no_grad()
    def __call__(self, param: Tensor) -> None:
        if (optimizer := self._optimizer()) and (runtime := runtime_of(optimizer)):
            runtime.instance_of(Hooks).on_gradient(optimizer, runtime, param)


# The one process-wide step hook, through which we learn that some optimizer is about to step.


class Listener(Protocol):
    def before_any_step(self, optimizer: Optimizer) -> None: ...


class _StepHook:
    """It is registered only while somebody listens, since it breaks the graph of every compiled step."""

    def __init__(self) -> None:
        self._listeners: dict[weakref.ref[Listener], None] = {}
        self._handle: RemovableHandle | None = None
        self._is_running = False

    def listen(self, listener: Listener) -> None:
        """Call the listener before each step of any optimizer, for as long as it lives."""
        self._listeners[weakref.ref(listener, self._forget)] = None
        self._handle = self._handle or register_optimizer_step_pre_hook(self._call)

    def stop(self, listener: Listener) -> None:
        self._forget(weakref.ref(listener))

    def _forget(self, reference: weakref.ref[Listener]) -> None:
        self._listeners.pop(reference, None)
        if self._handle and not self._listeners and not self._is_running:  # torch is looping over its hooks then
            self._handle.remove()
            self._handle = None

    @never_compiled
    def _call(self, optimizer: Optimizer, *_: object) -> None:
        self._is_running = True
        try:
            for reference in list(self._listeners):
                if listener := reference():
                    listener.before_any_step(optimizer)
        finally:
            self._is_running = False


STEP_HOOK = _StepHook()

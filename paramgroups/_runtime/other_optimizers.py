"""The one process-wide step hook, through which we learn that some optimizer is about to step."""

from __future__ import annotations

import weakref
from typing import Any, Protocol

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._torch import never_compiled


class Listener(Protocol):
    def before_any_step(self, optimizer: Optimizer) -> None: ...


class _StepHook:
    """It is registered only while somebody listens, since it breaks the graph of every compiled step."""

    def __init__(self) -> None:
        self._listeners: dict[weakref.ref[Listener], None] = {}
        self._handle: Any = None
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
    def _call(self, optimizer: Optimizer, *_: Any) -> None:
        self._is_running = True
        try:
            for reference in list(self._listeners):
                if listener := reference():
                    listener.before_any_step(optimizer)
        finally:
            self._is_running = False


STEP_HOOK = _StepHook()

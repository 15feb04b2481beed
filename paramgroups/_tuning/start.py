"""The state that every trial starts from, and that the model is left in."""

from __future__ import annotations

from .._binding import FROZEN_STATS_METHODS
from .._model.keeping import OnTheHost, Surroundings
from .._model.tree import Tree
from .._runtime.backward import put_back_hooks, take_off_hooks


class Start:
    """Keeps the weights on the host, with all else that building an optimizer or training changes."""

    def __init__(self, tree: Tree) -> None:
        modules = {inner for module in tree.modules for inner in module.modules()}
        self._trainable = {param: param.requires_grad for param in tree.tensors}
        self._weights = OnTheHost(self._trainable)
        self._surroundings = Surroundings(modules, self._trainable)
        self._methods = {
            module: {name: vars(module)[name] for name in FROZEN_STATS_METHODS if name in vars(module)}
            for module in modules
        }
        self._hooks = take_off_hooks(self._trainable)  # of an optimizer that the user has built already

    def begin_trial(self) -> None:
        self._go_back()
        self._surroundings.clear_gradients()

    def restore(self) -> None:
        self._go_back()
        put_back_hooks(self._hooks)

    def _go_back(self) -> None:
        take_off_hooks(self._trainable)
        for param, is_trainable in self._trainable.items():
            param.requires_grad_(is_trainable)
        for module, methods in self._methods.items():
            for name in FROZEN_STATS_METHODS:
                vars(module).pop(name, None)
            vars(module).update(methods)
        self._weights.restore()
        self._surroundings.restore()

"""Stands in for the private modules that the pickles of version 1 name, and that are gone."""

from __future__ import annotations

import pkgutil
import sys
from types import ModuleType
from typing import Any

from .._pickles import class_of


class Attributes:
    """Stands for a class that is gone, and takes the attributes of its instance."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments  # where it was pickled as a call of its constructor


_GONE = f"{__name__}:Attributes"
# For each name in each module: a kind of record of `_pickles`, or the path of what takes its place.
_MODULES = {
    "_layout.claims": {"Claim": "claim"},
    "_layout.curves": {"Curve": _GONE},
    "_layout.layout": {"Factor": "factor", "Layout": _GONE, "Unit": "subgroup"},
    "_layout.replay": {"CycledMomentum": "cycled momentum", "Function": "function", "Replay": _GONE},
    "_optim.book": {"Book": _GONE},
    "_optim.combined": {"CombinedOptimizer": "paramgroups:CombinedOptimizer"},
    "_optim.compiling": {"CompileGuard": _GONE},
    "_optim.kernels": {"FusionGuard": _GONE},
    "_optim.managed": {"_blank": "paramgroups:CombinedOptimizer.unpickle"},
    "_optim.parts": {"GroupOptimizers": "paramgroups:GroupOptimizers"},
    "_optim.resume": {"LoadReport": "paramgroups:LoadReport"},
    "_optim.scheduler": {"GroupScheduler": "paramgroups:GroupScheduler"},
}


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        target = _MODULES[self.__name__.partition(".")[2]].get(name)
        if target is None:
            raise AttributeError(name)
        return pkgutil.resolve_name(target) if ":" in target else class_of(target)


def stand_in_for(package: str) -> None:
    """Make the modules of a package importable. Its file in `modules` calls this when pickle imports it."""
    for name in [f"paramgroups.{module}" for module in _MODULES]:
        if name.startswith(f"{package}."):
            sys.modules[name] = _OldModule(name)

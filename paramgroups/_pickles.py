"""Keeps private names out of new pickles, and finds today's classes for the private names in old ones."""

from __future__ import annotations

import dataclasses
import importlib
import sys
from types import ModuleType
from typing import Any

# Where each class that a pickle may hold lives today. When one moves, only its line here changes.
_HOMES = {
    name: module
    for module, names in {
        "_config.laws": "Law",
        "_config.optimizers": "OptimizerSettings",
        "_config.schedules": "Schedule",
        "_config.selectors": "Test",
        "_config.settings": "Group Rule Settings",
        "_config.typed": "Signature",
        "_config.values": "Amount Percent",
        "_model.annotations": "Annotations Tag",
        "_model.guess": "Guess",
        "_schedules.curves": "Curve Phase Phases",
        "_schedules.envelope": "Envelope",
        "_schedules.sizes": "Sizes",
        "_schedules.replay": "CycledMomentum Function Replay",
        "_schedules.timeline": "Timeline",
        "_planning.claims": "Claim",
        "_planning.scaling": "Fans",
        "_planning.layout": "Factor Layout Subgroup",
        "_runtime.progress": "Progress",
        "_runtime.released": "Attributes",
        "_runtime.runtime": "ModelFacts",
        "_runtime.scheduler": "GroupScheduler",
        "_runtime.schedules": "Schedules",
        "_runtime.table": "Record",
        "_checkpoint.report": "LoadReport",
        "_optimizer": "CombinedOptimizer empty_optimizer",
        "_parts": "GroupOptimizers",
    }.items()
    for name in names.split()
}
# The modules of 0.1.0 that are gone, each with the names that its pickles use: `old`, or `old=today's`.
_GONE = {
    "_layout": "",
    "_layout.claims": "Claim",
    "_layout.curves": "Curve=Attributes",
    "_layout.layout": "Factor Layout Unit=Subgroup",
    "_layout.replay": "CycledMomentum Function Replay=Attributes",
    "_optim": "",
    "_optim.book": "Book=Attributes",
    "_optim.combined": "CombinedOptimizer",
    "_optim.compiling": "CompileGuard=Attributes",
    "_optim.kernels": "FusionGuard=Attributes",
    "_optim.managed": "_blank=empty_optimizer",
    "_optim.parts": "GroupOptimizers",
    "_optim.resume": "LoadReport",
    "_optim.scheduler": "GroupScheduler",
}
_KIND = "paramgroups kind"


def _find(name: str) -> Any:
    return getattr(importlib.import_module(f"{__package__}.{_HOMES[name]}"), name)


class _GoneModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        for entry in _GONE[self.__name__.partition(".")[2]].split():
            if entry.partition("=")[0] == name:
                return _find(entry.rpartition("=")[2])
        raise AttributeError(name)


def register_old_modules() -> None:
    for module in _GONE:
        sys.modules.setdefault(f"{__package__}.{module}", _GoneModule(f"{__package__}.{module}"))


def pack(value: Any, done: dict[int, Any] | None = None) -> Any:
    """`value` with a dict in place of each of our private records. What was one object stays one."""
    done = {} if done is None else done
    kind = type(value)
    if kind is dict:
        return {key: pack(item, done) for key, item in value.items()}
    if kind in (list, tuple):
        return kind([pack(item, done) for item in value])
    if not kind.__module__.startswith(f"{__package__}._"):
        return value
    if id(value) not in done:
        names = getattr(value, "_fields", None) or [field.name for field in dataclasses.fields(value)]
        done[id(value)] = {_KIND: kind.__name__, **{name: pack(getattr(value, name), done) for name in names}}
    return done[id(value)]


def unpack(value: Any, done: dict[int, Any] | None = None) -> Any:
    """The reverse of `pack`."""
    done = {} if done is None else done
    if type(value) in (list, tuple):
        return type(value)([unpack(item, done) for item in value])
    if type(value) is not dict:
        return value
    if id(value) not in done:
        items = {key: unpack(item, done) for key, item in value.items()}
        done[id(value)] = _find(items.pop(_KIND))(**items) if _KIND in items else items
    return done[id(value)]

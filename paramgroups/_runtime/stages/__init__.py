"""The features of the step, one in each file."""

from __future__ import annotations

from typing import Any

from ..._config.settings import Group, Settings
from ..runtime import Runtime
from ..update import Stage
from .clipping import Clipping
from .freezing import Freezing
from .nonfinite import NonFinite

# In the order in which they run before the update.
STAGES: list[type[Stage]] = [Freezing, NonFinite, Clipping]


def stage_keys(settings: Settings | Group) -> dict[str, Any]:
    """Return the stages' keys that the top level or a group sets, with their values."""
    return {stage.key: value for stage in STAGES if (value := getattr(settings, stage.key, None))}


def stages_set_by(settings: Settings, groups: list[Group]) -> list[type[Stage]]:
    """Return the stages whose key a config sets, at the top level or in one of `groups`."""
    keys = set(stage_keys(settings)).union(*map(stage_keys, groups))
    return [stage for stage in STAGES if stage.key in keys]


def stages_set_in(runtime: Runtime) -> list[type[Stage]]:
    """Return the stages whose key a running optimizer has, at the top level or in some group."""
    settings = [runtime.options, *(info.configured for info in runtime.table.infos)]
    keys = {stage.key for stage in STAGES if any(values.get(stage.key) for values in settings)}
    return [stage for stage in STAGES if stage.key in keys or stage.key in runtime.peers.stage_keys]


class ActiveStages:
    """Finds the stages that take part, anew only when the groups or the engine have changed."""

    def __init__(self) -> None:
        self._found_for: object = None
        self._stages: list[Stage] = []

    def of(self, runtime: Runtime) -> list[Stage]:
        engine = runtime.engine
        if self._found_for != (runtime.table.version, engine):
            self._found_for = runtime.table.version, engine
            ours = [stage for stage in stages_set_in(runtime) if stage.key not in engine.does_itself]
            self._stages = list(map(runtime.kept, ours))
        # A watcher sees the gradients before any stage has changed them, and the weights after all have.
        return [*runtime.watchers, *self._stages]

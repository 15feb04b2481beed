"""The features of the step, one in each file."""

from __future__ import annotations

from ..._config.settings import Group, Settings
from ..runtime import Runtime
from ..update import Stage
from .clipping import Clipping
from .clipping_each import ClippingEach
from .freezing import Freezing, Stopping
from .gathering import Gathering
from .in_backward import InBackward
from .nonfinite import NonFinite
from .precision import Precision
from .rows import Rows

# In the order in which they run before the update.
STAGES: list[type[Stage]] = [
    InBackward,
    Freezing,
    Stopping,
    Rows,
    Precision,
    NonFinite,
    Gathering,
    Clipping,
    ClippingEach,
]


def stages_set_by(settings: Settings, groups: list[Group]) -> list[type[Stage]]:
    """Return the stages whose key a config sets, at the top level or in one of `groups`."""
    given = [settings.options, *(group.controls for group in groups)]
    keys = {key for values in given for key, value in values.items() if value}
    if any(entry.cut_keys for entry in (*groups, *settings.rules.values())):
        keys.add(Rows.key)
    return [stage for stage in STAGES if stage.key in keys]


def stages_set_in(runtime: Runtime) -> list[type[Stage]]:
    """Return the stages whose key a running optimizer has, at the top level or in some group."""
    settings = [runtime.options, *(info.configured for info in runtime.table.infos)]
    keys = {stage.key for stage in STAGES if any(values.get(stage.key) for values in settings)}
    if runtime.model.cuts:
        keys.add(Rows.key)
    return [stage for stage in STAGES if stage.key in keys or stage.key in runtime.peers.stage_keys]


class ActiveStages:
    """Finds the stages that take part, anew only when the groups or the engine have changed."""

    def __init__(self) -> None:
        self._found_for: object = None
        self._stages: list[Stage] = []
        self._with_halves: list[Stage] = []

    def stages_for(self, runtime: Runtime, has_halves: bool = False) -> list[Stage]:
        engine = runtime.engine
        if self._found_for != (runtime.table.version, engine):
            self._found_for = runtime.table.version, engine
            chosen = stages_set_in(runtime)
            self._stages, self._with_halves = (
                [runtime.instance_of(own) for own in STAGES if own in wanted and own.key not in engine.does_itself]
                for wanted in (chosen, [*chosen, Precision])
            )
        # A watcher sees the gradients before any stage has changed them, and the weights after all have.
        return [*runtime.watchers, *(self._with_halves if has_halves else self._stages)]

"""PyTorch optimizers and schedules for each parameter group, from module annotations and Hydra YAML."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "CombinedOptimizer",
    "ConfigError",
    "GroupMonitor",
    "GroupOptimizers",
    "GroupScheduler",
    "LoadReport",
    "OptimizerFactory",
    "Plan",
    "annotate",
    "audit",
    "learning_rates",
    "load_state",
    "save_state",
]

if TYPE_CHECKING:
    from ._errors import ConfigError
    from ._factory import OptimizerFactory
    from ._model.annotations import annotate
    from ._optim.combined import CombinedOptimizer
    from ._optim.parts import GroupOptimizers
    from ._optim.resume import LoadReport
    from ._optim.scheduler import GroupScheduler
    from ._plan import Plan
    from ._report.audit import audit
    from ._report.monitor import GroupMonitor, learning_rates
    from ._state.checkpoints import load_state, save_state
else:
    # Imported on first use, so that `paramgroups --help` and Hydra's search for presets do not wait for torch.
    _HOMES = {
        "CombinedOptimizer": "_optim.combined",
        "ConfigError": "_errors",
        "GroupMonitor": "_report.monitor",
        "GroupOptimizers": "_optim.parts",
        "GroupScheduler": "_optim.scheduler",
        "LoadReport": "_optim.resume",
        "OptimizerFactory": "_factory",
        "Plan": "_plan",
        "annotate": "_model.annotations",
        "audit": "_report.audit",
        "learning_rates": "_report.monitor",
        "load_state": "_state.checkpoints",
        "save_state": "_state.checkpoints",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})

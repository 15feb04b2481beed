"""PyTorch optimizers and schedules for each parameter group, from module annotations and Hydra YAML."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# Old pickles name packages that are gone. Their stand-ins lie out of the way, and only such a pickle imports them.
__path__.append(os.path.join(__path__[0], "_stored", "modules"))

__version__ = "0.4.0"

__all__ = [
    "CombinedOptimizer",
    "ConfigError",
    "Difference",
    "Finding",
    "GroupMonitor",
    "GroupOptimizers",
    "GroupScheduler",
    "LoadReport",
    "OptimizerFactory",
    "ParamGroupsWarning",
    "Plan",
    "annotate",
    "audit",
    "compare",
    "describe",
    "gradient_norms",
    "infer_config",
    "learning_rates",
    "lint",
    "load_state",
    "named_state_dict",
    "save_state",
    "tune",
]

if TYPE_CHECKING:
    from ._annotations import annotate
    from ._checkpoint.directories import load_state, save_state
    from ._checkpoint.match import LoadReport
    from ._errors import ConfigError, ParamGroupsWarning
    from ._factory import OptimizerFactory
    from ._optimizer import CombinedOptimizer
    from ._parts import GroupOptimizers
    from ._plan import Plan
    from ._report.monitor import GroupMonitor, gradient_norms, learning_rates
    from ._runtime.scheduler import GroupScheduler
    from ._tools.compare import Difference, compare
    from ._tools.infer import infer_config, named_state_dict
    from ._tools.lint import Finding, audit, describe, lint
    from ._tools.tune import tune
else:
    # Imported on first use, so that `paramgroups --help` and Hydra's search for presets do not wait for torch.
    _HOMES = {
        "CombinedOptimizer": "_optimizer",
        "ConfigError": "_errors",
        "Difference": "_tools.compare",
        "Finding": "_tools.lint",
        "GroupMonitor": "_report.monitor",
        "GroupOptimizers": "_parts",
        "GroupScheduler": "_runtime.scheduler",
        "LoadReport": "_checkpoint.match",
        "OptimizerFactory": "_factory",
        "ParamGroupsWarning": "_errors",
        "Plan": "_plan",
        "annotate": "_annotations",
        "audit": "_tools.lint",
        "compare": "_tools.compare",
        "describe": "_tools.lint",
        "gradient_norms": "_report.monitor",
        "infer_config": "_tools.infer",
        "learning_rates": "_report.monitor",
        "lint": "_tools.lint",
        "load_state": "_checkpoint.directories",
        "named_state_dict": "_tools.infer",
        "save_state": "_checkpoint.directories",
        "tune": "_tools.tune",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})

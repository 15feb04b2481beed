"""Checks that a trainer's library is one that our integration can work with."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import Any

from torch.torch_version import TorchVersion

# Below these, an integration is known to fail, or has never been run.
_LOWEST = {
    "accelerate": "1.15",
    "deepspeed": "0.20",
    "lightning": "2.6",
    "lightning_fabric": "2.6",
    "pytorch_lightning": "2.6",
    "transformers": "5.3",
}


def require_version(package: str) -> None:
    found = importlib.import_module(package).__version__
    if TorchVersion(found) < f"{_LOWEST[package]}.dev0":
        raise ImportError(f"paramgroups needs {package} {_LOWEST[package]} or newer, and this is {found}. Upgrade it.")


def require_library_of(instance: Any, names: Iterable[str] = ()) -> None:
    """Check the library that defines the instance's class or a base, and that the instance has these private names."""
    for cls in type(instance).__mro__:
        if (package := cls.__module__.partition(".")[0]) in _LOWEST:
            require_version(package)
            return require_names(package, instance, names)


def require_names(package: str, owner: Any, names: Iterable[str]) -> None:
    """Raise if the library has dropped a name that we read or override. An override would just never be called."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        found = importlib.import_module(package).__version__
        raise ImportError(
            f"paramgroups relies on {', '.join(missing)} of {package}, which version {found} lacks. "
            f"Upgrade paramgroups, or install an earlier {package}."
        )

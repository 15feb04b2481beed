"""Checks that a trainer's library has the private names that our integration works with."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import Any


def require_names(package: str, owner: Any, names: Iterable[str]) -> None:
    """Raise if the library has dropped a name that we read or override. An override would just never be called."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        found = importlib.import_module(package).__version__
        raise ImportError(
            f"paramgroups relies on {', '.join(missing)} of {package}, which version {found} lacks. "
            f"Upgrade paramgroups, or install an earlier {package}."
        )

"""What a config imports or calls goes past Hydra, which from 1.4 on may hold it against an allow-list."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from .values import Invalid


@contextlib.contextmanager
def _hydra() -> Iterator[Any]:
    import hydra.utils  # slow to import, and most configs name nothing by a dotted path

    with warnings.catch_warnings():
        # An app without an allow-list has been told so by its own call of `instantiate`.
        warnings.filterwarnings("ignore", message=r"(?s).*whitelist")
        yield hydra.utils


def check_allowed(path: str) -> None:
    """Raise if Hydra's allow-list forbids a dotted path. Call it before the import."""
    with _hydra() as utils:
        if not hasattr(utils, "execution_whitelist"):
            return
        try:
            utils.instantiate({"_target_": path.replace(":", "."), "_partial_": True})
        except Exception as error:
            if not str(error).startswith(("Error locating target", "Expected a callable")):  # the caller words those
                raise Invalid(f"Hydra does not allow it. {' '.join(str(error).split())}") from None


def call_target(target: Any, *arguments: Any, **options: Any) -> Any:
    if not isinstance(target, str):
        return target(*arguments, **options)
    with _hydra() as utils:
        return utils.instantiate({"_target_": target, "_convert_": "all"}, *arguments, **options)

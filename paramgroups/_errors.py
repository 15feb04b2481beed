"""Errors and warnings, and the helpers that word them."""

from __future__ import annotations

import contextlib
import contextvars
import difflib
import logging
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence

LOGGER = logging.getLogger("paramgroups")
LOGGER.addHandler(logging.NullHandler())  # or a program without a log would show each warning twice
_is_quiet = contextvars.ContextVar("is_quiet", default=False)


class ConfigError(ValueError):
    """The settings are wrong, or do not fit the model. The message lists every problem found.

    >>> from paramgroups import ConfigError, OptimizerFactory
    >>> try:
    ...     OptimizerFactory(lr=0.1, shedule="cosine")
    ... except ConfigError as error:
    ...     print(error)
    1 problem
      shedule: unknown key. Did you mean "schedule"?
    """

    __module__ = "paramgroups"

    problems: Sequence[tuple[str, str]] = ()  # the key and the text of each

    def __repr__(self) -> str:
        # Hydra's instantiate quotes the repr, which would otherwise put all problems on one line.
        return f"ConfigError: {self}"


class ParamGroupsWarning(UserWarning):
    """Something is probably a mistake, but training can go on.

    >>> import warnings
    >>> from paramgroups import ParamGroupsWarning
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", ParamGroupsWarning)  # so that no run starts with a doubt
    """

    __module__ = "paramgroups"


def config_error(problems: Sequence[tuple[str, str]]) -> ConfigError:
    lines = [f"{len(problems)} problem{'s' if len(problems) > 1 else ''}"]
    lines += [f"  {path}: {text}" for path, text in problems]
    error = ConfigError("\n".join(lines))
    error.problems = tuple(problems)
    return error


def warn(message: str, callers: int = 0) -> None:
    """Warn at the user's line, and in the log. `callers` counts our frames above the function that calls this one."""
    if not _is_quiet.get():
        LOGGER.warning("%s", message)  # Python shows a warning once in a process, and a sweep has many runs in one
        warnings.warn(message, ParamGroupsWarning, stacklevel=3 + callers)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Neither warn nor log, for work on a set-up that is not the user's run."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def is_logging() -> bool:
    """Return whether a line at INFO is wanted from this process. In a distributed run it is from the first alone."""
    from torch import distributed  # here, as `paramgroups --help` does without torch

    is_running = distributed.is_available() and distributed.is_initialized()
    # A launcher sets RANK before the program has joined its process group.
    rank = distributed.get_rank() if is_running else int(os.environ.get("RANK", 0))
    return not rank and LOGGER.isEnabledFor(logging.INFO) and not _is_quiet.get()


class Problems:
    """Collects what is wrong, so that one error can list it all."""

    def __init__(self, *, strict: bool = True) -> None:
        self.strict = strict
        self.errors: list[tuple[str, str]] = []
        self.warnings: list[str] = []

    def add(self, path: str, text: str) -> None:
        if (path, text) not in self.errors:  # an inherited block is checked once for each group
            self.errors.append((path, text))

    def warn(self, path: str, text: str) -> None:
        if f"{path}: {text}" not in self.warnings:
            self.warnings.append(f"{path}: {text}")

    def add_if_strict(self, path: str, text: str) -> None:
        (self.add if self.strict else self.warn)(path, text)

    def raise_any(self) -> None:
        if self.errors:
            raise config_error(self.errors)


def nearest_spelling(word: object, valid: Iterable[str]) -> str | None:
    by_lower = {name.lower(): name for name in valid}
    found = difflib.get_close_matches(str(word).lower(), by_lower, n=1)
    return by_lower[found[0]] if found else None


def suggest(word: object, valid: Iterable[str]) -> str:
    """Return a sentence with the nearest valid name, or else with the valid names."""
    names = list(dict.fromkeys(valid))
    if near := nearest_spelling(word, names):
        return f'Did you mean "{near}"?'
    return f"Choose from: {some(names, 24)}." if names else "There is none to choose from."


def some(names: Sequence[str], most: int = 8) -> str:
    """Return the first few names, and a count of the rest."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest

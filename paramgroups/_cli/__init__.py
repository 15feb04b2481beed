"""The `paramgroups` command."""

from __future__ import annotations

import contextlib
import pkgutil
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Mistake(Exception):
    """The user's, and so reported without a traceback."""


# The user's functions that flags name, and their tracebacks.


_PACKAGE = Path(__file__).parent.parent


def named_function(flag: str, spec: str | None) -> Callable[..., Any] | None:
    if spec is None:
        return None
    if ":" not in spec:
        raise Mistake(f"{flag} {spec}: write module:callable, such as train:{flag.removeprefix('--')}.")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            found = pkgutil.resolve_name(spec)
    except Exception as error:  # importing runs the user's own code
        raise Mistake(f"{flag} {spec}: {type(error).__name__}: {error}") from None
    if not callable(found):
        raise Mistake(f"{flag} {spec} is a {type(found).__name__}. Name a function that takes the model.")
    return found


def print_users_traceback(error: BaseException) -> None:
    """Print the exception that caused this error, from the first frame that is not ours."""
    if (cause := error.__cause__) is None:
        return
    frames = cause.__traceback__
    while frames and Path(frames.tb_frame.f_code.co_filename).is_relative_to(_PACKAGE):
        frames = frames.tb_next
    traceback.print_exception(type(cause), cause, frames)

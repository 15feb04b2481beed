"""Matches globs against many dotted names at once."""

from __future__ import annotations

import fnmatch
import re
from functools import cached_property
from itertools import repeat
from operator import contains

import numpy as np
import numpy.typing as npt

from .._errors import nearest

_WILDCARD = re.compile(r"\[.+?\]|[*?]")


class Names:
    def __init__(self, names: list[str]) -> None:
        self.names = names

    @cached_property
    def _dotted(self) -> list[str]:
        # With a dot at each end, a whole part of a name looks the same wherever it stands.
        return [f".{name}." for name in self.names]

    def matching(self, glob: str) -> npt.NDArray[np.bool_]:
        """Return a mask of the names that `glob` matches, or that lie below something it matches."""
        pattern = f"{glob}.*" if glob.startswith("*.") else f".{glob}.*"
        # A search for plain text is several times faster than the pattern, and rules out most names.
        text = max(_WILDCARD.split(pattern), key=len)
        mask = np.fromiter(map(contains, self._dotted, repeat(text)), bool, len(self.names))
        if pattern != f"*{text}*":
            match = re.compile(fnmatch.translate(pattern)).match
            rows = np.flatnonzero(mask)
            mask[rows] = list(map(bool, map(match, map(self._dotted.__getitem__, rows.tolist()))))
        return mask


def nearest_glob(glob: str, names: list[str]) -> str | None:
    """Return the name most like `glob`, or the `*.` form of the most similar ending."""
    wanted = glob.removeprefix("*.")
    size = wanted.count(".") + 1
    paths = [name.split(".") for name in (*names[:5000], *names[-5000:])]
    starts = {".".join(parts[:size]) for parts in paths}
    inner = {".".join(parts[index : index + size]) for parts in paths for index in range(1, len(parts))}
    near = nearest(wanted, sorted(starts | inner))
    return near if near is None or (near in starts and wanted == glob) else f"*.{near}"

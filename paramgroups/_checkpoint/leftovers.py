"""The scratch folder of a save, and the removal of what killed or overtaken saves have left behind."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from .index import INDEX_NAME, TENSORS_NAME, read_index

if sys.platform != "win32":
    import fcntl

SCRATCH = ".saving-"
NEW_INDEX = "index"  # while it is in the scratch folder, the save may still finish
_OWNER = "owner"  # locked by the saving process, and holding the name of its machine
_ABANDONED_AFTER = 3600  # seconds
# Listing a directory at every save would take quadratic time, so a large one is listed once in several saves.
_FILES_FOR_EACH_SAVE = 64
_saves_to_wait: dict[Path, int] = {}


@contextlib.contextmanager
def scratch_folder(directory: Path) -> Iterator[tuple[Path, str]]:
    """Make a folder for one save, and yield it with a token that no other save has."""
    token = secrets.token_hex(8)
    (scratch := directory / f"{SCRATCH}{token}").mkdir()
    try:
        with open(scratch / _OWNER, "w", encoding="utf-8") as owner:
            if _lock(owner.fileno(), wait=True):
                owner.write(socket.gethostname())
                owner.flush()
            yield scratch, token
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _lock(descriptor: int, *, wait: bool) -> bool:
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        return False
    return True


def _is_abandoned(scratch: Path) -> bool:
    """Return whether the save that made this folder has died. Its lock tells only on the same machine."""
    with contextlib.suppress(OSError), open(scratch / _OWNER, "r+", encoding="utf-8") as owner:
        if _lock(owner.fileno(), wait=False) and owner.read() == socket.gethostname():
            return True
    return all(map(_is_old, (scratch, *scratch.iterdir())))


def _is_old(path: Path) -> bool:
    return time.time() - path.stat().st_mtime > _ABANDONED_AFTER


def clear_leftovers(directory: Path) -> None:
    if _saves_to_wait.get(directory):
        _saves_to_wait[directory] -= 1
        return
    names = os.listdir(directory)
    _saves_to_wait.pop(directory, None)
    if len(names) >= _FILES_FOR_EACH_SAVE:
        _saves_to_wait[directory] = len(names) // _FILES_FOR_EACH_SAVE
    scratches = [directory / name for name in names if name.startswith(SCRATCH)]
    abandoned = []
    for scratch in scratches:
        with contextlib.suppress(OSError):  # its save has just finished
            if _is_abandoned(scratch):
                (scratch / NEW_INDEX).unlink(missing_ok=True)  # first, so that the save cannot finish after all
                abandoned.append(scratch)
    with contextlib.suppress(OSError, ValueError):  # a damaged index may name any of the files
        for path in _unnamed_tensors(directory, names, {scratch.name for scratch in abandoned}):
            path.unlink(missing_ok=True)
    for scratch in abandoned:
        shutil.rmtree(scratch, ignore_errors=True)


def _unnamed_tensors(directory: Path, names: list[str], abandoned: set[str]) -> list[Path]:
    """Return the tensor files that no index names, and that none will."""
    files: dict[str, list[str]] = {name.removesuffix(".json"): [] for name in names if INDEX_NAME.fullmatch(name)}
    indexed = set(files)
    for name in filter(TENSORS_NAME.fullmatch, names):
        files.setdefault(name.partition(".")[0], []).append(name)
    odd = {stem: own for stem, own in files.items() if len(own) != 1 or stem not in indexed}
    candidates = []
    for stem, own in odd.items():
        for name in own:
            scratch = f"{SCRATCH}{name.split('.')[1]}"
            # A lone file without an index may be the first of two that somebody is copying.
            is_done = stem in indexed or scratch in abandoned or _is_old(directory / name)
            if is_done and not (directory / scratch / NEW_INDEX).exists():
                candidates.append(name)
    # Read only now, when the saves that wrote the candidates are known to be over.
    indexes = [directory / f"{stem}.json" for stem in odd] if candidates else []
    named = {read_index(index)["tensors"] for index in indexes if index.exists()}
    return [directory / name for name in candidates if name not in named]

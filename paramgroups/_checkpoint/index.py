"""The JSON file of a step. It is written last, so a step exists exactly when this file does. Needs no torch."""

from __future__ import annotations

import json
import os
import re
import zlib
from pathlib import Path
from typing import Any

FORMAT = "paramgroups"
VERSION = 2
INDEX_NAME = re.compile(r"step_(\d{8}|[1-9]\d{8,})\.json", re.ASCII)
TENSORS_NAME = re.compile(r"step_\d+\.[0-9a-f]{8,16}\.safetensors", re.ASCII)
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:/")  # a Path keeps only one slash, and one letter is a drive


def local_folder(directory: str | os.PathLike[str]) -> Path:
    """Return the folder that the user means. Raise for a URL, which would be taken for a folder such as `s3:`."""
    if _URL.match(text := os.fspath(directory)):
        raise ValueError(
            f"{text} is a URL, and state files need a folder of a file system. Mount the store, or save to a local "
            "folder and copy that."
        )
    return Path(text).expanduser()


def index_path(directory: Path, step: int) -> Path:
    return directory / f"step_{step:08d}.json"


def steps_in(directory: Path) -> list[int]:
    if not directory.exists():
        return []
    return sorted(int(match[1]) for path in directory.iterdir() if (match := INDEX_NAME.fullmatch(path.name)))


def damaged(path: Path, what: str) -> ValueError:
    return ValueError(f"{path} {what}. Restore it from a copy, or load another step.")


def _dumps(content: object) -> str:
    return json.dumps(content, separators=(",", ":"), allow_nan=False)


def index_text(content: dict[str, Any]) -> str:
    """Return the file's text. Its `crc32` is that of the content, as ASCII JSON without spaces."""
    text = _dumps(content)
    return f'{{"format": "{FORMAT}", "version": {VERSION}, "crc32": {zlib.crc32(text.encode())}, "content": {text}}}\n'


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"is truncated or corrupt ({error})") from None


def read_index(path: Path) -> dict[str, Any]:
    """Read and check an index, and return its content with the tensors still encoded."""
    index = read_json(path)
    if not isinstance(index, dict) or index.get("format") != FORMAT or type(index.get("version")) is not int:
        raise damaged(path, "was not written by save_state, or is corrupt")
    if index["version"] > VERSION:
        raise ValueError(
            f"{path} has format version {index['version']}, and this release reads up to {VERSION}. "
            "It was written by a newer paramgroups: upgrade to load it."
        )
    content = index.get("content")
    try:
        intact = index["version"] >= 1 and zlib.crc32(_dumps(content).encode()) == index.get("crc32")
    except (ValueError, RecursionError):
        intact = False
    if not intact or not isinstance(content, dict) or not TENSORS_NAME.fullmatch(str(content.get("tensors"))):
        raise damaged(path, "is corrupt: its content does not match its checksum")
    return content

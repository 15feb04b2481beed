"""Reads one YAML file, and words its faults for the person who typed it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from . import Mistake
from .limits import check_bytes, check_nodes


@dataclass(frozen=True)
class YamlFile:
    path: Path
    text: str
    places: dict[str, tuple[int, str]]  # for each key's path: its line, and its value as typed if that has no quotes


def read_yaml(path: Path, *, limited: bool = False, as_config: bool = False) -> YamlFile:
    """Read a YAML file. With `as_config`, also find the faults that only OmegaConf does, such as a duplicate key."""
    if limited:
        check_bytes(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start] + b".").splitlines())
        raise Mistake(
            f"{path}, line {line}: this is not UTF-8, the only encoding that Hydra reads. Save it so."
        ) from None
    try:
        if limited:
            check_nodes(path, text)
        root = yaml.compose(text, yaml.SafeLoader)
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise Mistake(f"{path}, line {root.start_mark.line + 1}: expected keys and values, such as lr: 1e-4.")
        places: dict[str, tuple[int, str]] = {}
        _note_places(root, "", places)
        if as_config:
            OmegaConf.create(text)
        return YamlFile(path, text, places)
    except yaml.MarkedYAMLError as error:
        raise Mistake(f"{path}, {_explain(error, text)}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise Mistake(
            f"{path}, line {line}: YAML does not allow the character U+{error.character:04X}. Remove it."
        ) from None


def _note_places(node: Any, path: str, places: dict[str, tuple[int, str]]) -> None:
    if isinstance(node, yaml.CollectionNode):
        for index, item in enumerate(node.value):
            key, value = item if isinstance(node, yaml.MappingNode) else (None, item)
            # As it will be read: the 001 of {lr: 0,001} is the key 1.
            name = index if key is None else re.sub(r"^0+(?=\d+$)", "", str(key.value))
            inner = f"{path}.{name}" if path else str(name)
            typed = value.value if isinstance(value, yaml.ScalarNode) and not value.style else ""
            places[inner] = ((key or value).start_mark.line + 1, typed)
            _note_places(value, inner, places)


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    mark = error.problem_mark or error.context_mark
    said = f"{error.context or ''} {error.problem or ''}".strip()
    number = mark.line + 1 if mark else 1
    lines = dict(enumerate(text.splitlines()))  # YAML breaks lines at more than \n
    line = lines.get(number - 1, "")
    # A first key whose colon is not seen makes the file one text, and YAML then marks only the line of the next key.
    first = next((index for index, own in lines.items() if re.match(r"(?!---)\s*[^\s#]", own)), 0)
    start = error.context_mark.line if error.context_mark else first
    if "\\t" in said:
        said = "there is a tab, which YAML does not allow here. Use spaces"
    elif "\xa0" in lines.get(start, ""):
        number = start + 1
        said = "there is a no-break space, which YAML does not count as a space. Type it again"
    elif re.search("undefined alias|scanning an alias", said):
        glob = match[0] if (match := re.search(r"\*[^\s,\]}]*", line)) else "*.bias"
        said = f'YAML reads an unquoted leading * as an alias. Put it in quotes: "{glob}"'
    elif "duplicate key" in said:
        said = f"{error.problem}. Keep one of the two"
    return f"line {number}: {said}."

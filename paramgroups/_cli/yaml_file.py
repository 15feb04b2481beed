"""Reads one YAML file, and words its faults for the person who typed it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from . import Mistake

MAX_BYTES = 1_000_000
MAX_NODES = 20_000  # keys and values, with aliases and interpolations expanded
MAX_DEPTH = 32


@dataclass(frozen=True)
class YamlFile:
    path: Path
    text: str
    config: Any
    places: dict[str, tuple[int, str]]  # for each key's path: its line, and its value as typed if that has no quotes


def read_yaml(path: Path) -> YamlFile:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise Mistake(f"{path} is larger than the limit of {MAX_BYTES:,} bytes. Is it a config?")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Mistake(
            f"{path}, line {line}: this is not UTF-8, the only encoding that Hydra reads. Save it so."
        ) from None
    try:
        _check_size(path, text)
        root = yaml.compose(text, yaml.SafeLoader)
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise Mistake(f"{path}, line {root.start_mark.line + 1}: expected keys and values, such as lr: 1e-4.")
        places: dict[str, tuple[int, str]] = {}
        _note_places(root, "", places)
        return YamlFile(path, text, OmegaConf.create(text), places)
    except yaml.MarkedYAMLError as error:
        raise Mistake(f"{path}, {_explain(error, text)}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise Mistake(
            f"{path}, line {line}: YAML does not allow the character U+{error.character:04X}. Remove it."
        ) from None


def _check_size(path: Path, text: str) -> None:
    """On the stream of events, before anything is built: a few aliases can stand for billions of values."""
    count, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = MAX_NODES  # an alias inside its own anchor never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else isinstance(event, yaml.NodeEvent)
        if len(opened) > MAX_DEPTH or count > MAX_NODES:
            line = event.start_mark.line + 1 if event.start_mark else 1
            limit = (
                f"{MAX_NODES:,} keys and values, with aliases expanded"
                if count > MAX_NODES
                else f"{MAX_DEPTH} levels of nesting"
            )
            raise Mistake(f"{path}, line {line}: the config is past the limit of {limit}.")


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
    line = (text.split("\n") + [""] * 2)[number - 1]
    if "\\t" in said:
        said = "there is a tab, which YAML does not allow here. Use spaces"
    elif "\xa0" in text.split("\n")[error.context_mark.line if error.context_mark else 0]:
        number = error.context_mark.line + 1 if error.context_mark else 1
        said = "there is a no-break space, which YAML does not count as a space. Type it again"
    elif "alias" in said:
        glob = match[0] if (match := re.search(r"\*[^\s,\]}]*", line)) else "*.bias"
        said = f'YAML reads an unquoted leading * as an alias. Put it in quotes: "{glob}"'
    elif "duplicate key" in said:
        said = f"{error.problem}. Keep one of the two"
    return f"line {number}: {said}."

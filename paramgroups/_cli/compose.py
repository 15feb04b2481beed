"""Composes a user's config with Hydra, as their own program would."""

from __future__ import annotations

import re
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from hydra import compose, version
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from . import Mistake
from .yaml_file import MAX_NODES, YamlFile, read_yaml


class _CheckedFiles(FileConfigSource):
    """Hydra's own source of files, except that each goes through `read_yaml`."""

    primary: ClassVar[Path]
    read: ClassVar[dict[Path, YamlFile]]

    @staticmethod
    def scheme() -> str:
        return "checked"

    def _file(self, config_path: str) -> Path:
        # The primary config may have any ending, where Hydra would add .yaml.
        name = config_path if config_path == self.primary.name else self._normalize_file_name(config_path)
        return self.primary.parent / name

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path).is_file()

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        if path not in self.read:
            self.read[path] = read_yaml(path)
        header = self._get_header_dict(self.read[path].text[:512])
        return ConfigResult(
            config=self.read[path].config.copy(), path=self.full_path(), provider=self.provider, header=header
        )


@dataclass(frozen=True)
class Composed:
    config: DictConfig
    files: list[YamlFile]  # the primary one first
    overrides: list[str]

    def place(self, path: str, text: str) -> str:
        """Where a key was written, for a message about it that says `text`. Empty if that is not known."""
        if any(item.lstrip("+").partition("=")[0] == path for item in self.overrides):
            return "command line"
        # A file of a config group knows only the end of the path. Among several, the message quotes the right one.
        found = [
            (local.count("."), bool(typed) and typed in text, -index, f"{file.path}, line {line}")
            for index, file in enumerate(self.files)
            for local, (line, typed) in file.places.items()
            if path == local or (index and path.endswith(f".{local}"))
        ]
        return max(found)[-1] if found else ""


def compose_file(path: Path, overrides: list[str]) -> Composed:
    if not path.is_file():
        raise Mistake(f"{path} is not a file. Pass the path of a YAML config.")
    _CheckedFiles.primary, _CheckedFiles.read = path, {}
    Plugins.instance().register(_CheckedFiles)
    version.setbase("1.3")
    GlobalHydra.instance().clear()
    Hydra.create_main_hydra2("paramgroups", create_config_search_path(f"checked://{path.parent.resolve()}"))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*Defaults list is missing `_self_`")
            config = compose(path.name, overrides, return_hydra_config=True)
        HydraConfig.instance().set_config(config)  # for ${hydra:runtime.cwd}
    except (HydraException, OmegaConfBaseException, ValueError, RecursionError) as error:
        cause = f"\n{error.__cause__}" if error.__cause__ else ""
        raise Mistake(f"cannot compose {' '.join([str(path), *overrides])}: {error}{cause}") from None
    finally:
        GlobalHydra.instance().clear()
    files = list(_CheckedFiles.read.values())
    for file in files:
        if file.text.startswith("# @package") and file.path.read_bytes().startswith(b"\xef\xbb\xbf"):
            text = "starts with a byte-order mark, and so Hydra itself will miss its @package line. Save it without."
            print(f"paramgroups: warning: {file.path} {text}", file=sys.stderr)
    _check_interpolations(path, OmegaConf.to_container(config))
    return Composed(config, files, overrides)


def _check_interpolations(path: Path, root: Any) -> None:
    """Like aliases, interpolations that each use the last one twice stand for billions of values."""
    sizes: dict[tuple[str, ...], int] = {}

    def size(keys: tuple[str, ...], depth: int) -> int:
        if keys not in sizes:
            sizes[keys] = 1  # OmegaConf reports a cycle itself
            value = root
            for key in keys:
                items = dict(enumerate(value)) if isinstance(value, list) else value if isinstance(value, dict) else {}
                value = items.get(key, items.get(int(key)) if key.isdecimal() else None)
            inner = (
                [(*keys, str(key)) for key in (value if isinstance(value, dict) else range(len(value)))]
                if isinstance(value, (dict, list))
                else []
            )
            for dots, name in re.findall(r"\$\{\s*(\.*)([^:${}\s]+)\s*\}", value) if isinstance(value, str) else ():
                inner.append((*(keys[: -len(dots)] if dots else ()), *re.findall(r"[^.\[\]]+", name)))
            sizes[keys] = 1 + sum(size(other, depth + 1) for other in inner) if depth < 200 else MAX_NODES * 5
        return sizes[keys]

    if size((), 0) > 5 * MAX_NODES:
        raise Mistake(
            f"{path}: with its interpolations expanded, the config is past the limit of {5 * MAX_NODES:,} values."
        )

"""Composes a user's config with Hydra, as their own program would."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from . import Mistake
from .limits import check_interpolations
from .yaml_file import YamlFile, read_yaml


@dataclass(frozen=True)
class Composed:
    config: DictConfig
    files: list[YamlFile]  # the primary one first
    overrides: list[str]

    def place(self, path: str, text: str) -> str:
        """Return where a key was written, for a message that says `text`. Return "" if that is not known."""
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
    primary, name = read_yaml(path, limited=True), path.name
    try:
        if path.suffix != ".yaml":  # which Hydra would add to the name
            ConfigStore.instance().store(name := "paramgroups_primary", node=OmegaConf.create(primary.text))
        GlobalHydra.instance().clear()
        with initialize_config_dir(str(path.parent.resolve()), version_base="1.3"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*Defaults list is missing `_self_`")
            config = compose(name, overrides, return_hydra_config=True)
        HydraConfig.instance().set_config(config)  # for ${hydra:runtime.cwd}
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError, RecursionError) as error:
        _read_the_faulty_file(error, path)
        cause = f"\n{error.__cause__}" if error.__cause__ else ""
        raise Mistake(f"cannot compose {' '.join([str(path), *overrides])}: {error}{cause}") from None
    chosen = [f"{group.partition('@')[0]}/{option}" for group, option in config.hydra.runtime.choices.items()]
    files = {path: primary}
    for other in [*_included(primary, path.parent), *(path.parent / f"{option}.yaml" for option in chosen)]:
        _add(files, other, path.parent)
    for file in files.values():
        if file.text.startswith("# @package") and file.path.read_bytes().startswith(b"\xef\xbb\xbf"):
            text = "starts with a byte-order mark, and so Hydra misses its @package line. Save it without."
            print(f"paramgroups: warning: {file.path} {text}", file=sys.stderr)
    check_interpolations(path, OmegaConf.to_container(config))
    return Composed(config, list(files.values()), overrides)


def _read_the_faulty_file(error: Exception, path: Path) -> None:
    """Read the file that Hydra failed on, to raise an error with its name, its line and a remedy."""
    source = getattr(getattr(error, "problem_mark", None), "name", None) or getattr(error, "name", None)
    if isinstance(error, yaml.YAMLError) and source and Path(source).is_file():
        read_yaml(Path(source), as_config=True)
    elif isinstance(error, yaml.YAMLError):
        read_yaml(path, as_config=True)
    elif isinstance(error, UnicodeDecodeError):  # it does not say which file, but it quotes it
        for other in path.parent.rglob("*.yaml"):
            if other.is_file() and error.object in other.read_bytes():
                read_yaml(other)


def _add(files: dict[Path, YamlFile], path: Path, root: Path) -> None:
    if path not in files and path.is_file():
        files[path] = read_yaml(path)
        for other in _included(files[path], root):
            _add(files, other, root)


def _included(file: YamlFile, root: Path) -> Iterator[Path]:
    """Yield the files that its defaults list names by themselves, and not as the option of a group."""
    for key, (_, typed) in file.places.items():
        if key.startswith("defaults.") and key.count(".") == 1 and typed:
            name = typed.partition("@")[0].removesuffix(".yaml") + ".yaml"
            yield root / name[1:] if name.startswith("/") else file.path.parent / name

"""Composes a user's config with Hydra, as their own program would."""

from __future__ import annotations

import warnings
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
from .limits import check_bytes, check_interpolations, check_nodes


def compose_file(path: Path, overrides: list[str]) -> DictConfig:
    if not path.is_file():
        raise Mistake(f"{path} is not a file. Pass the path of a YAML config.")
    check_bytes(path)
    name = path.name
    try:
        check_nodes(path, path.read_text(encoding="utf-8"))
        if path.suffix != ".yaml":  # which Hydra would add to the name
            ConfigStore.instance().store(name := "paramgroups_primary", node=OmegaConf.load(path))
        GlobalHydra.instance().clear()
        with initialize_config_dir(str(path.parent.resolve()), version_base="1.3"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*Defaults list is missing `_self_`")
            config = compose(name, overrides, return_hydra_config=True)
        HydraConfig.instance().set_config(config)  # for ${hydra:runtime.cwd}
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError, RecursionError) as error:
        cause = f"\n{error.__cause__}" if error.__cause__ else ""
        raise Mistake(f"cannot compose {' '.join([str(path), *overrides])}: {error}{cause}") from None
    check_interpolations(path, OmegaConf.to_container(config))
    return config

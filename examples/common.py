"""What the trainer examples have in common: the settings of conf/, and a data set."""

import sys
from pathlib import Path
from typing import Any

import hydra
from omegaconf import DictConfig
from text import load_tokens, windows


def load_config() -> DictConfig:
    """With the overrides on the command line."""
    with hydra.initialize_config_dir(str(Path(__file__).resolve().parent / "conf"), version_base="1.3"):
        return hydra.compose("config", ["steps=100", *sys.argv[1:]])


def dataset(cfg: DictConfig) -> Any:
    return list(windows(load_tokens(cfg.tokenizer)[0], cfg.steps * cfg.batch_size, cfg.context, cfg.seed))

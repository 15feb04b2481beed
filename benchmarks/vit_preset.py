"""Counts the vision models of timm, torchvision and transformers that the `vit` preset can plan.

.venv-benchmark/bin/python benchmarks/vit_preset.py
"""

from __future__ import annotations

import os
import re
import warnings
from collections import Counter

import torch
from guesses import printed_rules
from hydra import compose, initialize_config_module
from hydra.utils import instantiate
from model_zoo import LIBRARIES
from omegaconf import DictConfig, OmegaConf
from torch import nn

from paramgroups import ConfigError

OUTCOMES = ("unaided", "with the printed rules", "refused")
MODELS = {"timm": r"timm [^,]*", "torchvision": r".*", "transformers": r".*ForImageClassification\w*"}


def outcome(config: DictConfig, model: nn.Module) -> str:
    """The rules that an error prints are merged into the preset, as a config that builds on it would."""
    for result in OUTCOMES[:2]:
        try:
            instantiate(config).plan(model, total_steps=100)
        except ConfigError as error:
            if not (printed := printed_rules(error)):
                break
            config = DictConfig(OmegaConf.merge(OmegaConf.to_container(config), printed))
        else:
            return result
    return "refused"


def main() -> None:
    os.environ.update(HF_HUB_OFFLINE="1")  # some default configs would fetch a backbone
    import peers

    peers.let_torchvision_import()
    warnings.simplefilter("ignore")
    with initialize_config_module("paramgroups.configs", version_base="1.3"):
        config = compose(overrides=["+optim=vit"]).optim
    for library, pattern in MODELS.items():
        counts = Counter[str]()
        for name, build in (subject for subject in LIBRARIES[library]() if re.fullmatch(pattern, subject[0])):
            try:
                with torch.device("meta"):
                    model, _ = build()
            except Exception:
                continue
            counts[result := outcome(config, model)] += 1
            if result == "refused":
                print(f"{name}: refused", flush=True)
        print(f"{library}, {counts.total()} models: {', '.join(f'{counts[key]} {key}' for key in OUTCOMES)}")


if __name__ == "__main__":
    main()

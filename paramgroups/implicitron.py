"""A drop-in for the optimizer factory of pytorch3d's Implicitron trainer. It needs no pytorch3d."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ._config.read import read_settings
from ._errors import Problems, config_error, suggest, warn
from ._factory import OptimizerFactory
from ._plan import Plan
from ._planner import make_plan
from ._planning.data import PlanData
from ._runtime.scheduler import GroupScheduler
from ._traverser import Tree
from ._wrappers import unwrap

__all__ = ["ImplicitronOptimizerFactory"]

_BREEDS = ("Adam", "SGD", "Adagrad")
_POLICIES = ("MultiStepLR", "Exponential", "LinearExponential")


@dataclass
class ImplicitronOptimizerFactory:
    """Has the fields and the call of pytorch3d's class of this name. A step of its scheduler is an epoch.

    `breed` is Adam, SGD or Adagrad, and `lr_policy` is MultiStepLR, Exponential or LinearExponential. A model's own
    `_get_param_groups(lr, wd=...)` replaces its annotations.
    """

    betas: Sequence[float] = (0.9, 0.999)
    breed: str = "Adam"
    exponential_lr_step_size: int = 250
    gamma: float = 0.1
    lr: float = 0.0005
    lr_policy: str = "MultiStepLR"
    momentum: float = 0.9
    multistep_lr_milestones: Sequence[int] = ()
    weight_decay: float = 0.0
    linear_exponential_lr_milestone: int = 200
    linear_exponential_start_gamma: float = 0.1
    foreach: bool | None = True
    group_learning_rates: Mapping[str, float] = field(default_factory=dict)

    def to_config(self) -> dict[str, Any]:
        """Return the same settings, for `OptimizerFactory.from_config`."""
        problems = Problems()
        breed, policy = str(self.breed).lower(), str(self.lr_policy).lower()
        for key, value, valid in (("breed", self.breed, _BREEDS), ("lr_policy", self.lr_policy, _POLICIES)):
            if str(value).lower() not in map(str.lower, valid):
                problems.add(key, f"found {value!r}. {suggest(value, valid)}")
        problems.raise_any()
        options: dict[str, Any] = {"adam": {"betas": list(self.betas)}, "sgd": {"momentum": self.momentum}}
        schedule = {"type": "exponential", "gamma": self.gamma, "every": self.exponential_lr_step_size}
        if policy == "multisteplr":
            schedule = {"type": "multistep", "gamma": self.gamma, "milestones": list(self.multistep_lr_milestones)}
        elif policy == "linearexponential":
            schedule.update(
                warmup=self.linear_exponential_lr_milestone, warmup_from=self.linear_exponential_start_gamma
            )
        return {
            "optimizer": {"type": self.breed, **options.get(breed, {}), "foreach": self.foreach},
            "lr": self.lr,
            "weight_decay": self.weight_decay,
            "schedule": schedule,
            "groups": {name: {"lr": lr} for name, lr in self.group_learning_rates.items() if name != "default"},
            "strict": False,
        }

    def __call__(
        self,
        last_epoch: int,
        model: nn.Module,
        accelerator: object = None,
        exp_dir: str | os.PathLike[str] | None = None,
        resume: bool = True,
        resume_epoch: int = -1,
        **kwargs: object,
    ) -> tuple[Optimizer, GroupScheduler]:
        """Return the optimizer and scheduler at `last_epoch`, with the state found in `exp_dir` if `resume` is set.

        It reads `model_epoch_NNNNNNNN_opt.pth` with `weights_only=True`: that of `resume_epoch` if that is above 0, or
        else the latest, if there is one. State goes to each parameter's own device, so `accelerator` is not needed.
        It and `kwargs` are accepted because Implicitron's trainer passes them.
        """
        config, target = self.to_config(), unwrap(model)
        if "default" in self.group_learning_rates:
            warn("group_learning_rates.default: is unused, as the default group takes lr. Set that.")
        checkpoint = _find_checkpoint(Path(exp_dir), resume_epoch) if exp_dir is not None and resume else None
        if own_groups := getattr(target, "_get_param_groups", None):
            if self.group_learning_rates:
                warn("group_learning_rates: is unused, as the model has a _get_param_groups of its own.")
            tensors, config["groups"], names = _translate(own_groups(self.lr, wd=self.weight_decay), Tree(model))
            optimizer, scheduler = OptimizerFactory(**config)(tensors, start_step=last_epoch)
        else:
            data = make_plan(read_settings(config), Tree(model), {})
            _require_rates(data)
            for message in data.warnings:
                warn(message)
            planned_groups = sorted(
                data.planned_groups, key=lambda planned_group: planned_group.indices[0]
            )  # in order of first appearance
            names = [[data.names[index] for index in planned_group.indices] for planned_group in planned_groups]
            optimizer, scheduler = Plan(data).build(model, start_step=last_epoch)
        if checkpoint:
            _resume(optimizer, checkpoint, names)
            scheduler.load_state_dict(scheduler.state_dict())  # the schedule sets the rates, not the checkpoint
        optimizer.zero_grad()
        return optimizer, scheduler


def _require_rates(data: PlanData) -> None:
    """Raise for an annotated group without a rate, as the original does. `strict: false` would only warn."""
    problems = Problems()
    for index in np.unique(data.annotations.nearest[data.trainable]):
        tag = data.annotations.tags[index]
        for name in set(tag.names) - data.settings.groups.keys():
            problems.add(str(tag), f'names the group "{name}", which has no rate. Add it to group_learning_rates.')
    problems.raise_any()


def _translate(listed: Any, tree: Tree) -> tuple[dict[str, Tensor], dict[str, Any], list[list[str]]]:
    """Turn a model's own torch groups into a mapping of their tensors, our groups, and each group's names."""
    groups = list(listed)
    name_of = dict(zip(map(id, reversed(tree.tensors)), reversed(tree.stored_names)))
    tensors: dict[str, Tensor] = {}
    config: dict[str, Any] = {}
    names = []
    for number, group in enumerate(groups if groups and isinstance(groups[0], dict) else [{"params": groups}]):
        params = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        named = {name_of.get(id(param), f"group{number}.{index}"): param for index, param in enumerate(params)}
        if twice := named.keys() & tensors.keys():
            raise config_error([("_get_param_groups", f"lists {min(twice)} in two groups. Keep it in one.")])
        tensors.update(named)
        names.append(list(named))
        ids = set(map(id, params))
        config[str(group.get("name", f"group{number}"))] = {
            "match": lambda _, tensor, ids=ids: id(tensor) in ids,
            "optional": True,
            "keep_tags": False,  # a tensor may have the name of a group
            "optimizer": {key: value for key, value in group.items() if key not in ("params", "name")},
        }
    return tensors, config, names


def _find_checkpoint(exp_dir: Path, epoch: int) -> Path | None:
    """Return the optimizer's file beside the chosen or the latest model file."""
    if epoch > 0:
        model = exp_dir / f"model_epoch_{epoch:08d}.pth"
        if not model.is_file():
            raise FileNotFoundError(f"Cannot resume from epoch {epoch}: {model} does not exist.")
    elif found := [path for path in exp_dir.glob("*.pth") if re.fullmatch(r"model_epoch_\d{8}", path.stem)]:
        model = max(found)
    else:
        return None
    path = model.with_name(f"{model.stem}_opt.pth")
    if not path.is_file():
        raise FileNotFoundError(f"The optimizer's state {path} does not exist. Pass resume=False to start afresh.")
    return path


def _resume(optimizer: Optimizer, path: Path, names: list[list[str]]) -> None:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        groups = state["param_groups"]
        if not all("param_names" in group for group in groups):  # else one of our optimizers wrote it
            for group in groups:  # the original lists a shared module's tensors once for each parent
                group["params"] = list(dict.fromkeys(group["params"]))
            stored, expected = [len(group["params"]) for group in groups], list(map(len, names))
            if stored != expected:
                raise ValueError(
                    f"its groups hold {stored} tensors, and the model's {expected}. Restore the annotations."
                )
            for group, group_names in zip(groups, names):
                group["param_names"] = group_names
        optimizer.load_state_dict(state)
    except Exception as error:  # torch.load raises many kinds
        raise ValueError(f"Cannot resume from {path}: {error}") from error

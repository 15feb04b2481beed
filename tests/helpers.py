"""Small models and loops that many tests use."""

import re
import subprocess
import sys
from pathlib import Path

import hydra
import omegaconf
import pytest
import torch
from processes import launcher
from torch import nn

from paramgroups import ConfigError, OptimizerFactory

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
HYDRA_WRAPS_ERRORS = hydra.__version__.startswith("1.3")
LONGEST_LIST = 19_000 if omegaconf.__version__.startswith("2.3") else 9_000  # OmegaConf 2.4 stops at 10,000 nodes
NO_DECAY = {"no_decay": {"match": {"role": "no_decay"}, "weight_decay_mult": 0}}
MUON = {"hidden": {"match": {"role": "hidden"}, "optimizer": "Muon", "lr": 0.02}}


def box(tags=None, **members):
    """A plain module with these members. A tuple stands for a parameter of that shape, filled with ones."""
    module = nn.Module()
    for name, member in members.items():
        setattr(module, name, nn.Parameter(torch.ones(member)) if isinstance(member, tuple) else member)
    if tags is not None:
        module.param_groups = tags
    return module


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.fc = nn.Linear(width, width)

    def forward(self, x):
        return x + self.fc(self.norm(x)).tanh()


class Net(nn.Module):
    """Always starts from the same weights."""

    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(10, 8, sparse=sparse)
        self.blocks = nn.Sequential(Block(8), Block(8))
        self.head = nn.Linear(8, 10)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def batch(step, size=8):
    return torch.randint(10, (size,), generator=torch.Generator().manual_seed(step))


def loss_of(model, tokens):
    return nn.functional.cross_entropy(model(tokens), (tokens * 3 + 1) % 10)


def train(model, optimizers, schedulers=(), steps=range(5), before_step=None):
    """One optimizer and scheduler, or lists of them."""
    optimizers, schedulers = (item if isinstance(item, (list, tuple)) else [item] for item in (optimizers, schedulers))
    for step in steps:
        model.zero_grad()
        loss_of(model, batch(step)).backward()
        if before_step:
            before_step()
        for stepper in (*optimizers, *schedulers):
            stepper.step()
    return model


def set_grads(model, value):
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, value)


def assert_same_weights(a, b, atol=0.0):
    torch.testing.assert_close(dict(a.named_parameters()), dict(b.named_parameters()), rtol=0, atol=atol)


def build(model, total_steps=None, **settings):
    return OptimizerFactory(**{"lr": 0.1, **settings})(model, total_steps=total_steps)


def by_name(optimizer, key):
    """A key of each tensor's torch group, by the tensor's name."""
    return {name: group[key] for group in optimizer.param_groups for name in group["param_names"]}


def values(model, key, **settings):
    return by_name(build(model, **settings)[0], key)


def selected(model, match, **more):
    rules = {"probe": {"match": match, "lr_mult": 2, **more}}
    return {name for name, lr in values(model, "lr", lr=1, rules=rules).items() if lr == 2}


def problem(model=None, total_steps=None, **settings):
    """The text of the ConfigError that these settings give. Without a model, the factory alone must raise it."""
    with pytest.raises(ConfigError) as caught:
        factory = OptimizerFactory(**{"lr": 0.1, "total_steps": total_steps, **settings})
        if model is not None:
            factory(model)
    return str(caught.value)


def course(optimizer, scheduler, steps, key="lr", group=0):
    """The values that the first `steps` updates would use."""
    found = []
    for _ in range(steps):
        found.append(optimizer.param_groups[group][key])
        scheduler.step()
    return found


def python(*args, cwd=None, env=None, warns=False):
    done = subprocess.run(
        [sys.executable, *map(str, args)], cwd=cwd, env=env, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    # Scripts, examples and the commands in the docs are sound runs, so a warning of ours is a fault.
    assert ("ParamGroupsWarning: " in done.stderr) == warns, done.stderr[-6000:]
    assert not re.search(r'Exception ignored.*\n.*\n(  .*\n)*  File ".*/paramgroups/', done.stderr), done.stderr[-6000:]
    return done.stdout


def torchrun(*args, cwd=None, processes=2):
    """On loopback."""
    return python(*launcher(processes), *args, cwd=cwd)

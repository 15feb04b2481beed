"""Writes everything that users store, with the release that is imported: `samples.py DIRECTORY`.

Each run is stored at two steps, beside the weights at which it ends when it is not stopped. To pin a release, run this
with that release first on PYTHONPATH. A directory is written once, and never again.
"""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from hydra import compose, initialize_config_module
from hydra.utils import instantiate
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

from paramgroups import OptimizerFactory, __version__, save_state

STEPS, STOPS = 8, (2, 4)  # before and after the late group thaws
LATE = {"late": {"match": "late", "frozen_until": 3, "max_grad_norm": 0.5}}
COSINE = {"type": "cosine", "warmup": "25%", "final_value": 1e-3}
CONFIGS = {
    "one": {
        "optimizer": "AdamW",
        "schedule": COSINE,
        "weight_decay_schedule": "linear",
        "max_grad_norm": 1.0,
        "groups": LATE,
        "rules": {"vectors": {"match": {"ndim": 1}, "weight_decay_mult": 0}},
    },
    "combined": {
        "optimizer": {"type": "SGD", "momentum": 0.9},
        "schedule": {"type": "OneCycleLR", "cycle_momentum": True},
        "groups": {"matrix": {"match": "matrix", "optimizer": "Adagrad", "schedule": COSINE}, **LATE},
    },
    "outside": {"optimizer": "third_party.Counting", "schedule": "samples.halving", "groups": LATE},
    "added": {"optimizer": "NAdam", "schedule": "linear"},
    "parts": {"schedule": {"type": "ReduceLROnPlateau", "patience": 0}, "groups": {"matrix": {"match": "matrix"}}},
}
IN_VERSION_1 = list(CONFIGS)
PHASES = {"rise": {"type": "linear", "until": "1 epoch", "from": 0.5, "to": 1}, "fall": {"type": "cosine", "to": 0.1}}
CONFIGS |= {
    "units": {
        "optimizer": {"type": "Rprop"},
        "steps_per_epoch": 2,
        "schedule": {"type": "phases", "phases": PHASES},
        "on_nonfinite": "skip",
        "base_shapes": {"matrix": [3, 1], "vector": [3], "late": [2, 2], "rare": [2]},
        "groups": {"late": {"match": "late", "frozen_until": "1.5 epochs"}, "tagged": {"lr": 0.05}},
        "rules": {
            "wide": {"match": "matrix", "lr_mult": {"of": "fan_in", "base": "base_shapes", "power": -1}},
            "tables": {"match": {"role": "head"}, "optional": True, "lr_mult": 0.5},
        },
    },
    "published": {"optimizer": "pytorch_optimizer.Lamb", "schedule": "linear", "groups": LATE},
    "wrapped": {"optimizer": {"type": "pytorch_optimizer.Lookahead", "k": 3, "optimizer": "Adam"}},
}
IN_VERSION_2 = list(CONFIGS)
ADAMW = {"optimizer": "AdamW", "schedule": "linear"}
CONFIGS |= {
    "master": {**ADAMW, "precision": "master", "groups": LATE},
    "stochastic": {**ADAMW, "precision": "stochastic", "groups": LATE},
    "bfloat16": {**ADAMW, "groups": LATE},
    "rows": {**ADAMW, "groups": {"matrix": {"match": "matrix", "rows": [0, 2]}, **LATE}},
    "split": {**ADAMW, "groups": {"matrix": {"match": "matrix", "optimizer": "Muon", "split": 3}, **LATE}},
    "every": {**ADAMW, "groups": {"default": {"update_every": 3}, "late": {"match": "late", "frozen_after": 3}}},
    "tokens": {
        "schedule": {"type": "cosine", "warmup": "25 tokens"},
        "total_steps": "80 tokens",
        "tokens_per_step": 10,
        "groups": {"late": {"match": "late", "frozen_until": "30 tokens"}},
    },
    "shared": {**ADAMW, "groups": LATE, "parts": {"first": ["matrix", "vector"], "second": ["vector", "late", "rare"]}},
    "tagged": {},  # see `new_factory`
}
HALF = ("master", "stochastic", "bfloat16")
IN_PARTS = ("parts", "shared")
DISTRIBUTED = [
    (kind, flat)
    for kind in CONFIGS
    for flat in (False, True)
    if kind not in ("outside", "added", "parts", "wrapped")
    and not (flat and kind in ("stochastic", "rows", "split"))  # torch cannot flatten the text in their state
]


def halving(step):
    return 0.5**step


def new_model(kind):
    if kind == "tagged":
        return tagged_model()
    shapes = {"matrix": (3, 2), "vector": (3,), "late": (2, 2), "rare": (2,)}
    model = nn.ParameterDict({name: torch.ones(shape) for name, shape in shapes.items()})
    if kind == "one":  # no kernel takes it together with the others
        model["wave"] = torch.ones(2, 2, dtype=torch.complex64)
    if kind == "units":
        model.param_groups = {
            "vector": "tagged",
            **({"matrix": "head"} if __version__ >= "0.4" else {}),
        }  # they guessed
    return model.bfloat16() if kind in HALF else model


def tagged_model():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 2))
    model.param_groups = {"0": "encoder"}
    for tensor in model.parameters():
        nn.init.ones_(tensor)
    return model


def new_factory(kind):
    if kind == "tagged":
        # The recipe of whichever release is imported. From 0.4 on, the last override is the changelog's upgrade step.
        overrides = ["+optim=muon", "optim.lr=0.1", f"optim.total_steps={STEPS}", "+optim.groups.encoder={}"]
        overrides += [] if __version__ == "0.3.0" else ["optim.groups.hidden.keep_tags=false"]
        with initialize_config_module("paramgroups.configs", version_base="1.3"):
            return instantiate(compose(None, overrides).optim)
    return OptimizerFactory(**{"lr": 0.1, "total_steps": STEPS, **CONFIGS[kind]})


def start(kind, factory):
    """The model, and what save_state takes."""
    model = new_model(kind)
    apart = {"parts": factory.per_group, "shared": factory.per_part}
    stateful = (apart[kind](model),) if kind in IN_PARTS else factory(model)
    if kind == "added":
        model["extra"] = torch.ones(2)
        stateful[0].add_param_group({"params": [model["extra"]], "lr": 0.3})
    if kind == "units":
        stateful[1].scale(0.5, "tagged")
    return model, stateful


def advance(kind, model, stateful, steps):
    for step in steps:
        for index, (name, tensor) in enumerate(model.named_parameters()):
            waves = torch.arange(tensor.numel()).add(3 * step + index).sin().view(tensor.shape)
            tensor.grad = None if name == "rare" and step < 5 else waves.to(tensor.dtype)
        stateful[0].step()
        if kind in IN_PARTS:
            stateful[0].step_schedulers(metric=float(step % 3) if kind == "parts" else None)
        else:
            stateful[1].step(tokens=6 + step if kind == "tokens" else None)
        model.zero_grad()
    return model.state_dict()


def pairs_in(stateful):
    """Each optimizer with its scheduler, by the prefix of their keys in a distributed checkpoint."""
    return {"": stateful} if len(stateful) == 2 else {f"{name}_": pair for name, pair in stateful[0].items()}


def for_dcp(model, stateful, flat):
    options, state = StateDictOptions(flatten_optimizer_state_dict=flat), {}
    for prefix, (optimizer, scheduler) in pairs_in(stateful).items():
        state[f"{prefix}optimizer"] = get_optimizer_state_dict(model, optimizer, options=options)
        state[f"{prefix}scheduler"] = scheduler.state_dict()
    return state


def write(directory):
    for kind in CONFIGS:
        (folder := directory / kind).mkdir(parents=True)
        factory = new_factory(kind)
        torch.save({"factory": factory, "plan": factory.plan(new_model(kind))}, folder / "factory.pt")
        torch.save(advance(kind, *start(kind, factory), range(STEPS)), folder / "final.pt")
        for stop in STOPS:
            model, stateful = start(kind, factory)
            weights = advance(kind, model, stateful, range(stop))
            save_state(folder / "files", *stateful)
            torch.save((weights, [item.state_dict() for item in stateful]), folder / f"state_dicts_{stop}.pt")
            torch.save((model, stateful), folder / f"pickle_{stop}.pt")
            for flat in (flat for own, flat in DISTRIBUTED if own == kind):
                path = folder / f"dcp_{'flat_' * flat}{stop}"
                dcp.save(for_dcp(model, stateful, flat), checkpoint_id=path)


if __name__ == "__main__":
    write(Path(sys.argv[1]))

"""Each key that changes an update is set in turn, and must show wherever a set-up is reported."""

import warnings

import pytest
import torch
from helpers import Net, train
from omegaconf import OmegaConf

from paramgroups import OptimizerFactory, compare
from paramgroups._cli.main import main
from paramgroups._config.keys import GROUP_KEYS, OPTIMIZER_KEYS, SELECTING_KEYS

FALLING = {"type": "linear", "final_factor": 0.5}
# For each key, a value, and the word that a report of its change must hold.
VALUES = {
    "lr": (0.5, "lr"),
    "weight_decay": (0.5, "weight_decay"),
    "optimizer": ({"eps": 0.5}, "eps"),
    "schedule": (FALLING, "schedule"),
    "weight_decay_schedule": (FALLING, "weight_decay_schedule"),
    "momentum_schedule": (FALLING, "momentum_schedule"),
    "option_schedules": ({"eps": FALLING}, "option_schedules"),
    "max_grad_norm": (0.5, "max_grad_norm"),
    "group_options": ({"label": "mine"}, "label"),
    "precision": ("master", "precision"),
    "on_resize": ("reset", "on_resize"),
    "lr_mult": (2, "lr"),
    "weight_decay_mult": (2, "weight_decay"),
    "eps_mult": (2, "eps"),
    "frozen": (True, "frozen"),
    "frozen_until": (2, "frozen_until"),
    "frozen_after": (8, "frozen_after"),
    "update_every": (2, "update_every"),
    "rows": ("1:", "rows"),
    "split": ({"size": 1}, "pieces"),
    "on_nonfinite": ("skip", "on_nonfinite"),
    "skip_spikes": (True, "skip_spikes"),
    "monitor": ({"every": 5}, "monitor"),
    "in_backward": (True, "in_backward"),
}
# These need a model or a class of their own, and have their own tests.
OTHERS = {"frozen_stats", "split_dim", "as_matrices", "group_by"}


def in_halves():
    return Net().bfloat16()


def config(key=None):
    own = {key: VALUES[key][0]} if key else {}
    top, group = (own, {}) if key in OPTIMIZER_KEYS else ({}, own)
    groups = {"top": {"match": "head.weight", **group}}
    return {"optimizer": "AdamW", "lr": 0.1, "total_steps": 10, "groups": groups, **top}


def test_no_key_is_left_out():
    assert VALUES.keys() | OTHERS == {*GROUP_KEYS, *OPTIMIZER_KEYS} - SELECTING_KEYS


@pytest.mark.parametrize("key", VALUES)
def test_why_names_it(key):
    assert key in OptimizerFactory(**config(key)).plan(in_halves()).why("head.weight")


@pytest.mark.parametrize("key", VALUES)
def test_compare_and_diff_show_it(key, tmp_path, capsys):
    word = VALUES[key][1]
    found = compare(in_halves(), OptimizerFactory(**config()), OptimizerFactory(**config(key)))
    assert any(word in difference.key for difference in found if difference.name == "head.weight")
    for name, own in (("a", config()), ("b", config(key))):
        OmegaConf.save(own, tmp_path / f"{name}.yaml")
    assert main(["diff", str(tmp_path / "a.yaml"), str(tmp_path / "b.yaml"), "--model", f"{__name__}:in_halves"]) == 0
    assert word in capsys.readouterr().out


@pytest.mark.parametrize("key", [key for key in VALUES if key in GROUP_KEYS])
def test_a_resume_reports_it(key):
    torch.manual_seed(0)
    train(model := Net(), *(old := OptimizerFactory(**config(key))(model)), range(4))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        report = OptimizerFactory(**config())(Net())[0].load_state_dict(old[0].state_dict())
    text = " ".join(report.changed) + " frozen" * bool(report.new)
    assert VALUES[key][1] in text

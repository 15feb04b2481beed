"""Hydra as people use it: a sweep, a factory below `model`, and hydra-zen."""

import json

import hydra_zen
import pytest
import torch
from helpers import Net, by_name, python
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate

from paramgroups import OptimizerFactory, annotate
from paramgroups._cli.main import main

APP = """
import hydra, torch

@hydra.main(config_path=".", config_name="app", version_base="1.3")
def main(cfg):
    hydra.utils.instantiate(cfg.optim)(torch.nn.Linear(2, 2))

main()
"""


def test_each_job_of_a_sweep_has_its_plan_and_its_warnings_in_its_log(preset, tmp_path):  # the fixture writes app.yaml
    (tmp_path / "app.py").write_text(APP)
    overrides = ["optim.lr=0.11,0.22,0.33,0.44", "+optim.rules.idle.match=bias", "hydra.sweep.dir=jobs"]
    python("app.py", "--multirun", *overrides, cwd=tmp_path, warns=True)
    for job, lr in enumerate(("0.11", "0.22", "0.33", "0.44")):
        log = (tmp_path / "jobs" / str(job) / "app.log").read_text()
        assert f"AdamW {lr} 0.01" in " ".join(log.split()) and "[WARNING] - rules.idle: does nothing" in log


class Holder(torch.nn.Module):
    def __init__(self, net, optimizer):
        super().__init__()
        self.net, self.factory = annotate(net, {"blocks.0": "encoder"}), optimizer


@pytest.fixture
def project(tmp_path):
    """The layout of lightning-hydra-template: the optimizer's config is an argument of the model's."""
    files = {
        "train": "defaults: [_self_, {model: net}, {experiment: null}]\n"
        "hydra: {searchpath: [pkg://paramgroups.configs]}",
        "model/net": f"defaults: [{{/optim@optimizer: base}}, _self_]\n_target_: {__name__}.Holder\n"
        "net: {_target_: helpers.Net}",
        "model/mapping": "defaults: [{/optim@optimizer: base}, _self_]\nnet: {_target_: helpers.Net}",
        "experiment/slow": "# @package _global_\ndefaults: [{override /optim@model.optimizer: muon}]\n"
        "model: {optimizer: {total_steps: 100, groups: {encoder: {lr: 3e-5}}}}",
        "experiment/frozen": "# @package _global_\ndefaults: [{override /optim@model.optimizer: muon}]\n"
        "model: {optimizer: {total_steps: 100, groups: {encoder: {frozen: true}}}}",
    }
    for name, text in files.items():
        (path := tmp_path / "configs" / f"{name}.yaml").parent.mkdir(exist_ok=True)
        path.write_text(text)
    return tmp_path / "configs"


def test_a_recipe_below_the_model(project):
    with initialize_config_dir(str(project), version_base="1.3"):
        model = instantiate(compose("train", ["experiment=slow"]).model)
    rates = by_name(model.factory(model, start_step=50)[0], "lr")
    assert [rates[f"net.blocks.{index}.fc.weight"] for index in (0, 1)] == pytest.approx([0.002, 0.02])


@pytest.mark.parametrize("model", ["net", "mapping"])
def test_explain_finds_a_factory_below_the_model(project, capsys, model):
    assert main(["explain", str(project / "train.yaml"), f"model={model}", "model.optimizer.lr=0.5", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tensors"]["net.head.bias"]["lr"] == 0.5


def test_diff_compares_two_experiments(project, capsys):
    first, second = ["experiment=slow", "model.optimizer.lr=3e-3"], ["experiment=frozen", "model.optimizer.lr=3e-3"]
    assert main(["diff", str(project / "train.yaml"), *first, "--vs", *second]) == 0
    output = capsys.readouterr().out
    assert "4 of 11 tensors changed" in output and "frozen: false -> true" in output and "lr:" not in output


def test_hydra_zen_finds_the_keys_and_refuses_a_typo():
    config = hydra_zen.builds(OptimizerFactory, populate_full_signature=True)
    assert config.max_grad_norm is None
    assert hydra_zen.instantiate(config, lr=0.5)(Net())[0].param_groups[0]["lr"] == 0.5
    with pytest.raises(TypeError, match="shedule"):
        hydra_zen.builds(OptimizerFactory, lr=0.1, shedule="cosine", populate_full_signature=True)


@pytest.mark.parametrize("recursive", [None, False])
def test_hydra_zen_passes_classes(recursive):
    norms = {"match": torch.nn.LayerNorm, "optimizer": hydra_zen.builds(torch.optim.Adam, eps=0.1, zen_partial=True)}
    settings = {"lr": 0.1, "optimizer": torch.optim.SGD, "groups": {"norms": norms}}
    config = hydra_zen.builds(OptimizerFactory, **settings, populate_full_signature=True, hydra_recursive=recursive)
    groups = hydra_zen.instantiate(config)(Net())[0].param_groups
    assert [(group["optimizer"], group.get("eps")) for group in groups] == [("SGD", None), ("Adam", 0.1)]

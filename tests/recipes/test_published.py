"""Against values that other projects' own code computed. Each entry of the data names its source."""

import json

import pytest
import zoo
from helpers import DATA
from omegaconf import OmegaConf
from torch import nn

from paramgroups import OptimizerFactory

CURVES = json.loads((DATA / "curves.json").read_text())
RECIPES = json.loads((DATA / "recipes.json").read_text())
MODELS = {
    "bert_layer_decay": zoo.bert,
    "detr_backbone": zoo.detr,
    "dinov2": zoo.dinov2,
    "hf_trainer_gpt2": zoo.gpt2,
    "hf_trainer_llama": zoo.llama,
    "loraplus_llama": zoo.lora_llama,
    "mae_layer_decay_vit": zoo.vit_classifier,
    "mamba_tags": zoo.mamba,
    "mmengine_resnet": zoo.resnet,
    "muon_adamw_llama": zoo.llama,
    "nanogpt_ndim_gpt2": zoo.gpt2,
    "pytorch3d_precedence": zoo.precedence,
    "timm_layer_decay_vit": zoo.vit_classifier,
}


def close(value):
    return pytest.approx(value, rel=1e-9, abs=1e-15)


@pytest.mark.parametrize("name", RECIPES)
def test_every_tensor_gets_the_peers_values(name):
    model, recipe = MODELS[name](), RECIPES[name]
    optimizer, scheduler = OptimizerFactory.from_config(OmegaConf.create(recipe["config"]))(model)
    group_of = {tensor: group for group in optimizer.param_groups for tensor in group["params"]}
    assert len(group_of) == sum(len(group["params"]) for group in optimizer.param_groups)
    assert {name for _, _, names in recipe["values"] for name in names} == dict(model.named_parameters()).keys()
    for step, expected, names in recipe["values"]:
        while scheduler.last_epoch < step:
            scheduler.step()
        for tensor in map(model.get_parameter, names):
            if expected is None:
                assert tensor not in group_of and not tensor.requires_grad
            else:
                found = [group_of[tensor][key] for key in ("optimizer", "lr", "weight_decay")]
                assert found == [expected[0], *map(close, expected[1:])]


@pytest.mark.parametrize("name", CURVES)
def test_curves_by_stepping_by_starting_late_and_in_the_plan(name):
    curve, model = CURVES[name], nn.Linear(2, 2)
    factory = OptimizerFactory(**curve["config"])
    optimizer, scheduler = factory(model)
    for step, lr in ((int(step), lr) for step, lr in curve["lr"].items()):
        while scheduler.last_epoch < step:
            scheduler.step()
        assert optimizer.param_groups[0]["lr"] == close(lr)
        assert factory(model, start_step=step)[1].get_last_lr() == [close(lr)]
        assert factory.plan(model).values_at(step)["default"]["lr"] == close(lr)
        if "beta1" in curve:
            assert optimizer.param_groups[0]["betas"][0] == close(curve["beta1"][str(step)])

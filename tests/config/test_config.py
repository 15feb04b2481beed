import copy
import functools
import io
import math
import pickle

import pytest
import torch
import yaml
from helpers import HYDRA_WRAPS_ERRORS, Net, build, by_name, problem, train, values
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import OmegaConf

from paramgroups import ConfigError, OptimizerFactory


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"weight_decy": 0}, 'weight_decy: unknown key. Did you mean "weight_decay"?'),
        ({"betas": [0, 0]}, "betas: unknown key. It belongs in the optimizer block"),
        ({"lr": None}, "lr: is missing"),
        ({"lr": "0,001"}, "decimal point"),
        ({"lr": math.inf}, "lr: found inf"),
        ({"strict": "maybe"}, "strict: found 'maybe'. Write true or false"),
        ({"total_steps": 1.5}, "total_steps: found 1.5. Write a whole number"),
        ({"max_grad_norm": 0}, "Write false for no clipping"),
        ({"optimizer": "AdamV"}, 'optimizer.type: unknown type "AdamV". Did you mean'),
        ({"optimizer": "no.such.Class"}, 'cannot import "no.such.Class"'),
        ({"optimizer": "torch.nn.Linear"}, "Name a subclass of torch.optim.Optimizer"),
        ({"optimizer": "torch.distributed.optim.ZeroRedundancyOptimizer"}, "fully_shard"),
        ({"optimizer": {"beta": [0, 0]}}, 'optimizer.beta: unknown option of Adam. Did you mean "betas"?'),
        ({"optimizer": {"betas": 0.9}}, "optimizer.betas: found 0.9. Write a list of 2"),
        ({"optimizer": {"eps": -1}}, "optimizer.eps: found -1"),
        ({"optimizer": {"amsgrad": 2}}, "optimizer.amsgrad: found 2"),
        ({"optimizer": {"lr": 0.2}}, "optimizer.lr: is 0.2, but lr is 0.1"),
        ({"optimizer": {"type": "SGD", "_target_": "torch.optim.Adam"}}, "both type and _target_"),
        ({"optimizer": "Rprop", "weight_decay": 0.1}, "Rprop has no weight decay"),
        ({"groups": {"a": {"optimizer": {"betas": [1.5, 0.9]}}}}, "groups.a.optimizer.betas: Adam says: Invalid beta"),
        ({"groups": {"a": {"layer_decay": 0.5}}}, "groups.a.layer_decay: unknown key of a group. It belongs in a rule"),
        ({"groups": ["a"]}, "groups: found ['a']. Write a mapping"),
        ({"groups": {"a": 0.1}}, "groups.a: found 0.1. Write a mapping"),
        ({"groups": {"a.b": {}}}, "groups.a.b: a name cannot"),
        ({"groups": {"default": {"match": "x"}}}, "groups.default.match"),
        ({"groups": {"a": {"match": {"group": "a"}}}}, "only a rule can select by group"),
        ({"groups": {"a": {"match": {"role": "norms"}}}}, "groups.a.match.role: found 'norms'. Did you mean \"norm\"?"),
        ({"groups": {"a": {"match": {"regex": "*x"}}}}, "not a regular expression"),
        ({"groups": {"a": {"match": {}}}}, "groups.a.match: is empty"),
        ({"groups": {"a": {"match": True}}}, "groups.a.match: found True"),
        ({"groups": {"a": {}}, "rules": {"a": {"frozen": True}}}, "share their names"),
        ({"rules": {"r": {"lr": 1}}}, "A rule has lr_mult"),
        ({"rules": {"r": {"layers": "x"}}}, "does nothing without layer_decay"),
        ({"rules": {"r": {"match": {"group": "defualt"}}}}, 'Did you mean "default"?'),
        ({"schedule": "cosin"}, 'Did you mean "cosine"?'),
        ({"schedule": {"warmup": 1}}, "schedule: has no type"),
        ({"schedule": {"type": "cosine", "warmup": 0.05}}, "a percentage such as 5%"),
        ({"schedule": {"type": "cosine", "warmup": "105%"}}, "at most 100%"),
        ({"schedule": {"type": "cosine", "gamma": 0.1}}, "It belongs to: exponential, multistep"),
        ({"schedule": {"type": "cosine", "final_factor": 0.1, "final_value": 0}}, "Keep one"),
        ({"schedule": {"type": "cosine", "warmup_from": 0.1}}, "does nothing without a warmup"),
        ({"schedule": "exponential"}, "schedule.gamma"),
        ({"schedule": "geometric"}, "cannot end at 0"),
        ({"schedule": "inverse_sqrt"}, "needs a timescale or a warmup"),
        ({"schedule": "StepLR"}, "schedule.step_size: StepLR needs this option"),
        ({"schedule": {"type": "StepLR", "step_size": 1, "gama": 1}}, 'Did you mean "gamma"?'),
        ({"momentum_schedule": {"type": "cosine", "final_value": 1}}, "momentum to 1 or above"),
        ({"schedule": "OneCycleLR", "momentum_schedule": "cosine"}, "both set momentum"),
    ],
)
def test_bad_settings_fail_without_a_model(settings, text):
    assert text in problem(**settings)


@pytest.mark.parametrize("bad", ["fast", "true", "-1", ".nan"])
def test_a_bad_lr_fails_with_its_path(bad):
    assert "\n  lr: found" in problem(**yaml.safe_load(f"lr: {bad}"))
    assert "\n  groups.head.lr: found" in problem(**yaml.safe_load(f"groups: {{head: {{lr: {bad}}}}}"))


def test_all_problems_come_at_once_and_the_error_pickles():
    with pytest.raises(ValueError) as caught:
        OptimizerFactory(lr=-1, optimizer="nope", groups={"a": {"lrr": 1}}, rules={"r": {"lr_mult": "x"}})
    assert str(caught.value).startswith("4 problems")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_misspelt_length_of_the_run_is_told_of_the_units():
    assert "such as 3 epochs or 2e9 tokens" in problem(total_steps="10 epcohs")


def test_hydra_shows_each_problem_on_its_own_line():
    kind = InstantiationException if HYDRA_WRAPS_ERRORS else ConfigError
    with pytest.raises(kind, match="2 problems\n  strict: .*\n  lr: "):
        instantiate({"_target_": "paramgroups.OptimizerFactory", "lr": -1, "strict": 3})


def test_numbers_as_people_and_parsers_deliver_them():
    text = """
    lr: 1e-4
    optimizer: {type: adamw, eps: 1e-8, betas: [0, 0.99]}
    total_steps: 1e2
    groups:
    schedule: {type: Linear, warmup: 7 %}
    """
    optimizer, _ = OptimizerFactory(**yaml.safe_load(text))(Net(), start_step=7)
    assert [optimizer.param_groups[0][key] for key in ("lr", "eps", "betas")] == [1e-4, 1e-8, (0.0, 0.99)]
    assert type(optimizer.param_groups[0]["betas"][0]) is float


def test_missing_values_and_endless_configs():
    with pytest.raises(ConfigError, match=r"(?s)lr: Missing mandatory.*weight_decay: Interpolation key"):
        OptimizerFactory.from_config(OmegaConf.create({"lr": "???", "weight_decay": "${nowhere}"}))
    endless = {}
    endless["a"] = endless
    assert "nested more than 32 deep" in problem(groups=endless)
    wide = ["x"]
    for _ in range(20):
        wide = [wide] * 10
    assert "more than 100,000 values" in problem(groups={"a": {"match": wide}})


def test_a_block_with_a_type_replaces_and_one_without_amends():
    groups = {
        "amends": {"match": "embed", "optimizer": {"betas": [0.5, 0.6], "eps": None}},
        "replaces": {"match": "head", "optimizer": "AdamW", "lr": None},
    }
    optimizer, _ = build(Net(), optimizer={"type": "AdamW", "eps": 1e-3}, groups=groups)
    found = [(group["lr"], group["betas"], group["eps"], group["weight_decay"]) for group in optimizer.param_groups]
    assert found == [(0.1, (0.9, 0.999), 1e-3, 0.01), (0.1, (0.5, 0.6), 1e-3, 0.01), (0.1, (0.9, 0.999), 1e-8, 0.01)]


def test_a_rule_multiplies_the_class_default_weight_decay_once():
    found = values(Net(), "weight_decay", optimizer="AdamW", rules={"r": {"match": "head", "weight_decay_mult": 3}})
    assert (found["head.bias"], found["embed.weight"]) == (0.03, 0.01)


def test_lr_may_be_left_out_at_the_top_only_if_nothing_needs_it():
    assert set(values(Net(), "lr", lr=None, groups={"all": {"match": "*", "lr": 1}}).values()) == {1}
    assert "no group claims embed.weight" in problem(Net(), lr=None, groups={"head": {"match": "head", "lr": 1}})


def test_the_configs_total_steps_wins_with_a_warning():
    with pytest.warns(UserWarning, match="config's 10, and ignoring the call's 20") as caught:
        _, scheduler = OptimizerFactory(lr=1, schedule="linear", total_steps=10)(Net(), total_steps=20, start_step=5)
    assert scheduler.get_last_lr() == [0.5] and caught[0].filename == __file__


@pytest.mark.parametrize("spelling", [{"_recursive_": False}, {}], ids=["not_recursive", "partial"])
@pytest.mark.parametrize("name", ["AdamW", "NAdam"])
def test_hydras_containers_stop_at_the_door(spelling, name):
    block = {
        "_target_": f"torch.optim.{name}",
        "lr": 0.5,
        "betas": [0.8, 0.9],
        **({} if spelling else {"_partial_": True}),
    }
    schedule = {"type": "multistep", "milestones": [1, 2], "gamma": 0.5}
    groups = {"head": {"match": ["head"], "optimizer": {"betas": "${betas}"}}}
    optim = {
        "_target_": "paramgroups.OptimizerFactory",
        **spelling,
        "optimizer": block,
        "schedule": schedule,
        "groups": groups,
    }
    config = OmegaConf.create({"note": "MARKER", "betas": [0.1, 0.2], "optim": optim})
    before, model = copy.deepcopy(config), Net()
    optimizer, scheduler = instantiate(config.optim)(model)
    assert config == before
    assert all(type(group) is dict for group in optimizer.param_groups)
    assert optimizer.param_groups[1]["params"][0] is model.head.weight
    assert by_name(optimizer, "betas")["head.bias"] == (0.1, 0.2) and optimizer.param_groups[0]["lr"] == 0.5
    train(model, optimizer, scheduler)
    torch.save([optimizer.state_dict(), scheduler.state_dict()], file := io.BytesIO())
    assert b"MARKER" not in file.getvalue()
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True)[1]["last_epoch"] == 5


def test_a_class_or_a_partial_from_python():
    assert isinstance(build(Net(), optimizer=torch.optim.RMSprop)[0], torch.optim.RMSprop)
    optimizer, _ = build(Net(), optimizer=functools.partial(torch.optim.SGD, momentum=0.5, weight_decay=0.25))
    assert (optimizer.param_groups[0]["momentum"], optimizer.param_groups[0]["weight_decay"]) == (0.5, 0.25)


@pytest.mark.parametrize(
    ("settings", "hint"),
    [
        ({"optimizer_in_bwd": True}, "Call it in_backward"),
        ({"sched": {"name": "CosineAnnealing"}}, "Call it schedule"),
        ({"optimizer": {"type": "AdamW", "sched": {"name": "CosineAnnealing"}}}, "beside the optimizer block"),
    ],
)
def test_the_keys_of_torchtune_and_nemo_lead_to_ours(settings, hint):
    assert hint in problem(**settings)

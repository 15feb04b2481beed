import copy
import json

import pytest
import torch
from helpers import DATA, Net, assert_same_weights, by_name, course, train
from hydra.utils import instantiate
from torch import optim

from paramgroups import OptimizerFactory
from paramgroups.implicitron import ImplicitronOptimizerFactory

SETTINGS = {
    "multistep_lr_milestones": (2, 6),
    "group_learning_rates": {"late": 0.02, "early": 0.01},
    "weight_decay": 0.1,
}


class Tagged(Net):
    param_groups = {"embed": "early", "head": "late"}


class OwnGroups(Net):
    def _get_param_groups(self, lr, wd):
        return [
            {"params": self.head.parameters(), "lr": 2 * lr, "weight_decay": 0},
            {"params": self.blocks.parameters()},
        ]


def original(model, breed="Adam"):
    """What pytorch3d builds: groups in order of first appearance, and without names."""
    groups = [
        {"params": model.embed.parameters(), "lr": 0.01},
        {"params": model.blocks.parameters()},
        {"params": model.head.parameters(), "lr": 0.02},
    ]
    if isinstance(model, OwnGroups):
        groups = model._get_param_groups(0.0005, 0.1)
    optimizer = getattr(optim, breed)(
        groups, lr=0.0005, weight_decay=0.1, foreach=True, **({"momentum": 0.9} if breed == "SGD" else {})
    )
    return optimizer, optim.lr_scheduler.MultiStepLR(optimizer, (2, 6), 0.1)


def checkpoint(directory, epoch, optimizer):
    (directory / f"model_epoch_{epoch:08d}.pth").touch()
    torch.save(optimizer.state_dict(), directory / f"model_epoch_{epoch:08d}_opt.pth")


@pytest.mark.parametrize(
    ("policy", "curve"), [("exponential", "exponential"), ("LinearExponential", "linear_exponential")]
)
def test_the_originals_curves(policy, curve):
    factory = instantiate({"_target_": "paramgroups.implicitron.ImplicitronOptimizerFactory", "lr_policy": policy})
    for epoch, lr in json.loads((DATA / "curves.json").read_text())[f"pytorch3d_{curve}"]["lr"].items():
        assert factory(int(epoch), Net())[1].get_last_lr() == [pytest.approx(lr, rel=1e-9)]


@pytest.mark.parametrize("breed", ["Adam", "SGD", "Adagrad"])
@pytest.mark.parametrize("cls", [Tagged, OwnGroups])
def test_it_resumes_the_originals_run_without_decaying_twice(tmp_path, breed, cls):
    model = cls()
    old = original(model, breed)
    checkpoint(tmp_path, 0, old[0])
    resumed = copy.deepcopy(train(model, *old, range(4)))
    checkpoint(tmp_path, 3, old[0])
    settings = {**SETTINGS, "group_learning_rates": {}} if cls is OwnGroups else SETTINGS
    new = ImplicitronOptimizerFactory(breed=breed, **settings)(4, resumed, exp_dir=str(tmp_path), something_else=1)
    assert resumed.head.weight.grad is None
    assert_same_weights(train(resumed, *new), train(model, *old), atol=1e-7)


def test_which_checkpoint_is_taken(tmp_path):
    model, factory = Tagged(), ImplicitronOptimizerFactory(**SETTINGS)

    def steps(**options):
        return factory(0, model, exp_dir=tmp_path, **options)[0].state[model.head.bias].get("step")

    assert steps() is None
    optimizer, scheduler = factory(0, model)
    for epoch in (1, 2):
        train(model, optimizer, scheduler, [epoch])
        checkpoint(tmp_path, epoch, optimizer)
    assert (steps(), steps(resume_epoch=1), steps(resume_epoch=0), steps(resume=False)) == (2, 1, 2, None)
    with pytest.raises(FileNotFoundError, match="epoch 5"):
        steps(resume_epoch=5)
    torch.save({"state": {}, "param_groups": [], "code": Tagged()}, path := tmp_path / "model_epoch_00000002_opt.pth")
    with pytest.raises(ValueError, match=r"(?s)00000002_opt.pth.*weights_only"):
        steps()
    path.unlink()
    with pytest.raises(FileNotFoundError, match="00000002_opt.pth"):
        steps()


def test_what_is_an_error_and_what_only_warns():
    with pytest.raises(ValueError, match='"late", which has no rate'):
        ImplicitronOptimizerFactory(group_learning_rates={"early": 1})(0, Tagged())
    with pytest.raises(ValueError, match=r"(?s)breed.*lr_policy"):
        ImplicitronOptimizerFactory(breed="Lion", lr_policy="x")(0, Net())
    model = Net()
    model.param_groups = {"dead": "unused"}
    with pytest.warns(UserWarning) as caught:
        optimizer, _ = ImplicitronOptimizerFactory(group_learning_rates={"unused": 1})(0, model)
    assert len(caught) == 2 and set(by_name(optimizer, "lr").values()) == {0.0005}


def test_to_config_builds_the_same():
    factory = ImplicitronOptimizerFactory(**SETTINGS)
    config = json.loads(json.dumps(factory.to_config()))
    assert course(*OptimizerFactory.from_config(config)(Tagged()), 8, group=2) == pytest.approx(
        [0.01] * 2 + [0.001] * 4 + [0.0001] * 2
    )

import copy
import functools
import inspect
import io
import pickle
import pickletools
import re

import pytest
import samples
import torch
from helpers import DATA, MUON, Net, assert_same_weights, build, python, train
from torch import nn

import paramgroups
from paramgroups import OptimizerFactory
from paramgroups._stored import records as _pickles

IN_EVERY_RELEASE = ("paramgroups._factory.OptimizerFactory", "paramgroups._plan.Plan")


def our_names_in(value):
    texts = [str(argument) for code, argument, _ in pickletools.genops(pickle.dumps(value, 2)) if code.name == "GLOBAL"]
    return {text.replace(" ", ".") for text in texts if text.startswith("paramgroups")}


@pytest.mark.parametrize("kind", samples.CONFIGS)
def test_pickles_name_public_things_only_also_when_they_come_from_old_ones(kind):
    factory = samples.new_factory(kind)
    model, stateful = samples.start(kind, factory)
    samples.advance(kind, model, stateful, range(2))
    folders = sorted(DATA.glob(f"version_*/{kind}"))
    old = [
        torch.load(folder / name, weights_only=False) for folder in folders for name in ("factory.pt", "pickle_2.pt")
    ]
    everything = [factory, factory.plan(samples.new_model(kind)), stateful, old, paramgroups.LoadReport()]
    names = our_names_in(everything)
    assert len(names) >= 5 and names <= {*(f"paramgroups.{name}" for name in paramgroups.__all__), *IN_EVERY_RELEASE}
    again = pickle.loads(pickle.dumps(everything))
    assert str(again[1]) == str(everything[1]) == str(again[3][0]["factory"].plan(samples.new_model(kind)))


def test_a_factory_loads_under_weights_only():
    factory = OptimizerFactory(
        optimizer=functools.partial(torch.optim.SGD, momentum=0.9),
        lr=torch.tensor(0.1),
        schedule={"type": torch.optim.lr_scheduler.StepLR, "step_size": 2},
        groups={"a": {"match": [nn.LayerNorm, re.compile("head")], "optimizer": torch.optim.AdamW}, **MUON},
    )
    torch.save({"factory": factory}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["factory"]
    assert loaded.plan(Net()).to_dict() == factory.plan(Net()).to_dict()


@pytest.mark.parametrize("folder", sorted(DATA.glob("version_[23]/*/factory.pt"))[::4])
def test_so_does_one_of_an_earlier_release(folder):
    factory = torch.load(folder, weights_only=False)["factory"]
    stored = pickle.dumps(factory, 2).replace(b"paramgroups._factory\n", b"paramgroups\n")
    assert torch._weights_only_unpickler.load(io.BytesIO(stored)).to_config() == factory.to_config()


def test_loading_a_factory_imports_nothing_that_its_config_names(tmp_path):
    torch.save(OptimizerFactory(optimizer="third_party.Sign", lr=0.1), path := tmp_path / "factory.pt")
    code = "import sys, torch; from paramgroups import OptimizerFactory; torch.load(sys.argv[1])"
    assert python("-c", f"{code}; print('third_party' in sys.modules)", path) == "False\n"


def test_an_optimizer_pickles_without_a_schedule_that_cannot():
    optimizer, _ = build(Net(), schedule=lambda step: 0.5)
    assert pickle.loads(pickle.dumps(optimizer)).param_groups[0]["lr"] == 0.05


def test_sgd_beside_adagrad_is_copied_after_a_load():
    model = Net()
    run = (
        model,
        *build(
            model, optimizer={"type": "SGD", "momentum": 0.9}, groups={"h": {"match": "head", "optimizer": "Adagrad"}}
        ),
    )
    train(*run)
    run[1].load_state_dict(run[1].state_dict())
    assert_same_weights(train(*copy.deepcopy(run)), train(*run))


@pytest.mark.parametrize("kind", _pickles.RECORDS)
def test_a_record_stores_every_field_that_cannot_be_worked_out_again(kind):
    cls = _pickles.record_class(kind)
    left_out = set(inspect.signature(cls).parameters) ^ set(_pickles.attributes_of(kind).values())
    unstored = {
        "torch group": {"group", "identities", "seen", "former_names", "is_at_zero"},
        "settings": {"readers"},
        "layout": {"to_config", "keys_in_place_of_example"},
    }
    assert left_out == unstored.get(kind, set())


def test_a_pickle_of_a_later_format_says_so(monkeypatch):
    factory = OptimizerFactory(lr=0.1)
    for value in (factory, factory.plan(Net()), *factory(Net())):
        with monkeypatch.context() as patch:
            patch.setattr(_pickles, "VERSION", 4)
            data = pickle.dumps(value)
        with pytest.raises(ValueError, match="format 4.*Upgrade paramgroups"):
            pickle.loads(data)

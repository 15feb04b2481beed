"""What differs between Hydra 1.3 and 1.4. `scripts/test` runs this folder on both."""

import contextlib
import inspect
import sys

import hydra.utils
import pytest
from helpers import Net
from omegaconf import OmegaConf

import paramgroups

HAS_ALLOW_LIST = hasattr(hydra.utils, "execution_whitelist")


def made(allowed, **settings):
    config = OmegaConf.create({"_target_": "paramgroups.OptimizerFactory", "_recursive_": False, "lr": 1, **settings})
    allowed = ["paramgroups.OptimizerFactory", *allowed]
    with hydra.utils.execution_whitelist(allowed) if HAS_ALLOW_LIST else contextlib.nullcontext():
        return hydra.utils.instantiate(config)


@pytest.mark.parametrize(
    "settings",
    [
        {"schedule": "a_module_of_mine.flat"},
        {"schedule": {"type": "LambdaLR", "lr_lambda": {"_target_": "a_module_of_mine.flat", "_partial_": True}}},
        {"optimizer": {"_target_": "a_module_of_mine.Mine"}},
        {"rules": {"r": {"match": {"type": "a_module_of_mine.Layer"}, "lr_mult": 2, "optional": True}}},
    ],
)
def test_an_allow_list_holds_for_what_we_import(tmp_path, monkeypatch, settings):
    code = "import torch\nclass Mine(torch.optim.SGD): ...\nclass Layer(torch.nn.Module): ...\ndef flat(step): return 1"
    (tmp_path / "a_module_of_mine.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    sys.modules.pop("a_module_of_mine", None)
    with pytest.raises(Exception, match="Hydra does not allow it") if HAS_ALLOW_LIST else contextlib.nullcontext():
        made([], **settings)
    assert ("a_module_of_mine" in sys.modules) != HAS_ALLOW_LIST
    assert made(["a_module_of_mine.*"], **settings)(Net())[1].get_last_lr() == [1]


def test_tuples_reserved_keys_and_the_names_of_torchs_classes_need_nothing():
    reserved = {"_isolate_": True, "_convert_": "all"}
    factory = made(
        [], optimizer={"type": "AdamW", "betas": (0.5, 0.6), **reserved}, schedule={"type": "StepLR", "step_size": 1}
    )
    assert factory(Net())[0].param_groups[0]["betas"] == (0.5, 0.6)
    assert paramgroups.OptimizerFactory.from_config({"lr": 1, "_execution_whitelist_": [], **reserved})


def test_the_source_of_the_factory_and_the_plan_can_be_read():
    assert inspect.getsource(paramgroups.OptimizerFactory).startswith("class OptimizerFactory")
    assert inspect.getsource(paramgroups.Plan).startswith("class Plan")

"""What the code assumes of torch and Hydra. If one of these fails on a new release, a workaround can go."""

import pytest
import torch
from helpers import box
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from torch import nn, optim


def after_a_step(cls, fused, tensor, grad):
    parameter = nn.Parameter(tensor.clone())
    parameter.grad = grad
    cls([parameter], lr=0.1, fused=fused).step()
    return parameter


def test_fused_kernels_pair_elements_by_their_place_in_memory():
    tensor, grad = torch.randn(6, 5), torch.randn(5, 6).t()
    assert not torch.allclose(*(after_a_step(optim.AdamW, fused, tensor, grad) for fused in (True, False)))


def test_fused_sgd_is_wrong_in_bfloat16_on_the_cpu_before_torch_2_14():
    ones = torch.ones(64, dtype=torch.bfloat16)
    right = torch.equal(*(after_a_step(optim.SGD, fused, ones, ones) for fused in (True, False)))
    assert right == (torch.__version__ >= "2.14")


def test_fused_sgd_fails_on_a_late_first_gradient():
    model = box(a=(1,), b=(1,))
    optimizer = optim.SGD(model.parameters(), momentum=0.9, fused=True)
    with pytest.raises((RuntimeError, TypeError)):
        for parameter in model.parameters():
            parameter.grad = torch.ones(1)
            optimizer.step()


def test_torch_does_not_check_a_groups_dict():
    assert optim.Adam([{"params": box(a=(1,)).parameters(), "lr": -1, "epss": 1}]).param_groups[0]["lr"] == -1


def test_torch_loads_by_position_and_casts_state():
    first, second = (optim.Adam(box(**dict.fromkeys(names, (1,))).named_parameters()) for names in ("xy", "yx"))
    first.state[first.param_groups[0]["params"][0]] = {"step": torch.tensor(1.0), "code": torch.ones(1).byte()}
    second.load_state_dict(first.state_dict())
    assert second.state[second.param_groups[0]["params"][0]]["code"].dtype == torch.float32


def test_hydra_builds_a_nested_target_unless_told_not_to():
    with pytest.raises(InstantiationException, match="params"):
        instantiate({"_target_": "paramgroups.OptimizerFactory", "lr": 1, "optimizer": {"_target_": "torch.optim.SGD"}})

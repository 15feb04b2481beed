"""A fixed sample of `scripts/sweep forms`: other people's classes under precision, in_backward, rows and split."""

import pkgutil

import forms
import pytest
import torch
from optimizers import EQUAL, REFUSED

from paramgroups import OptimizerFactory

pytestmark = pytest.mark.slow

# One of each way of stepping: a tensor at a time, all in one call, and with tensors that the class holds on to.
SAMPLE = [
    "torch.optim.NAdam",
    "pytorch_optimizer.Lion",
    "pytorch_optimizer.MADGRAD",
    "pytorch_optimizer.SAM",
    "prodigyopt.Prodigy",
    "schedulefree.AdamWScheduleFree",
]
CANNOT = {
    *((path, "in_backward") for path in SAMPLE[1:]),  # they count their calls, or need all tensors
    *(("prodigyopt.Prodigy", mode) for mode in ("stochastic", "bfloat16")),
}


@pytest.mark.parametrize("mode", forms.MODES)
@pytest.mark.parametrize("path", SAMPLE)
def test_each_class_equals_the_run_by_hand_or_is_refused_by_name(path, mode):
    outcomes = forms.form_outcomes(path, pkgutil.resolve_name(path), mode)
    if (path, mode) in CANNOT:
        assert outcomes == {"trains": REFUSED}
    else:
        others = {"combines": REFUSED} if path.endswith("SAM") else {}
        assert len(outcomes) > 1 and outcomes == dict.fromkeys(outcomes, EQUAL) | others


class KeepsStateById(torch.optim.Optimizer):
    """SGD with a momentum that it keeps beside `state`, as pytorch-optimizer's Magma keeps its own."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.sums = {}

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                self.sums[id(param)] = self.sums.get(id(param), 0) + param.grad
                param -= group["lr"] * self.sums[id(param)]


def test_a_class_that_keeps_state_by_id_is_right_in_every_build():
    """Python gives the id of a freed tensor to a later one, so such a class could pass a trial by luck."""
    for _ in range(300):
        weight = torch.zeros(2, 1, requires_grad=True)
        factory = OptimizerFactory(optimizer=KeepsStateById, lr=1, rules={"halves": {"match": "*", "split": 2}})
        optimizer, _ = factory({"weight": weight})
        for _ in range(3):
            weight.grad = torch.tensor([[1.0], [10.0]])
            optimizer.step()
        assert weight.flatten().tolist() == [-6, -60]

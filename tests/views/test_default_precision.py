"""Half-precision weights under a config that leaves `precision` out."""

import copy
import functools
import types

import pytest
import pytorch_optimizer
import torch
from fixed_gradients import WAYS_TO_RESUME, as_own_parameters, backward, resumed, run, state_bytes, weights
from helpers import Net, assert_same_weights, build, problem, train
from torch import nn, optim

from paramgroups import ConfigError, OptimizerFactory, compare, lint

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
BF16 = torch.bfloat16
TORCHS = ["AdamW", "SGD", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "Adafactor", "Muon"]


def share_of_the_way(model, expected, start):
    """Project the model's change onto the expected one."""
    found, expected, start = (nn.utils.parameters_to_vector(m.parameters()).double() for m in (model, expected, start))
    return float(((found - start) @ (expected - start) / (expected - start).square().sum()).detach())


def ones(dtype=BF16):
    return nn.ParameterDict({"w": torch.ones(128, 128, dtype=dtype)})


@pytest.mark.parametrize("cls", [*(getattr(optim, name) for name in TORCHS), pytorch_optimizer.Lion])
def test_updates_far_below_the_last_place_arrive_as_in_float32(cls):
    lr = 1e-5 if cls is optim.Rprop else 1e-3 if cls is optim.Muon else 2e-4
    model, exact, plain = ones(), ones(torch.float32), ones()
    ours = OptimizerFactory(optimizer=cls, lr=lr)(model)[0]  # and its scheduler is never stepped
    for own, optimizer in ((model, ours), *((own, cls(own.parameters(), lr=lr)) for own in (exact, plain))):
        for _ in range(20):
            backward(own, 0)
            optimizer.step()
            optimizer.zero_grad()
    assert share_of_the_way(model, exact, ones()) == pytest.approx(1, abs=0.1)
    assert share_of_the_way(plain, exact, ones()) < 0.6


@pytest.mark.parametrize("name", TORCHS[:-2])
def test_a_checkpoint_has_the_keys_and_the_size_of_one_by_hand(name):
    model, plain = ones(), ones()
    optimizer, scheduler = build(model, optimizer=name)
    run(model, optimizer, scheduler, range(2))
    by_hand = getattr(optim, name)(plain.parameters(), lr=0.1)
    run(plain, by_hand, types.SimpleNamespace(step=lambda: None), range(2))
    assert [set(own) for own in optimizer.state.values()] == [set(own) for own in by_hand.state.values()]
    assert state_bytes(optimizer) == state_bytes(by_hand) and "precision" not in str(optimizer.state_dict())


@pytest.mark.parametrize("way", WAYS_TO_RESUME)
@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adagrad", "Adafactor", "Muon", "pytorch_optimizer.Lion"])
def test_a_resume_is_exact(name, way, tmp_path):
    factory = OptimizerFactory(optimizer=name, lr=1e-3, groups={"late": {"match": "b", "frozen_until": 5}})
    pair = factory(model := weights(BF16, a=(16, 16), b=(8, 8)))
    other = resumed(way, factory, run(model, *pair, range(3)), *pair, tmp_path)
    assert_same_weights(run(*other, range(3, 9)), run(model, *pair, range(3, 9)))


@pytest.mark.parametrize("cls", [optim.AdamW, pytorch_optimizer.Lion, pytorch_optimizer.CAME, pytorch_optimizer.Conda])
def test_a_checkpoint_of_plain_bfloat16_goes_on(cls):
    model = weights(BF16, w=(64, 64))
    start, make = copy.deepcopy(model), functools.partial(cls, lr=0.05)
    run(model, by_hand := make(model.named_parameters()), types.SimpleNamespace(step=lambda: None), range(4))
    optimizer, scheduler = build(model, optimizer=cls, lr=0.05)
    optimizer.load_state_dict(by_hand.state_dict())
    run(model, optimizer, scheduler, range(4, 8))
    assert share_of_the_way(model, as_own_parameters(start, make, range(8)), start) == pytest.approx(1, abs=0.03)


def test_it_goes_by_the_dtype_at_the_step_also_in_an_added_group():
    model, added = ones(torch.float32), ones()
    optimizer, scheduler = build(model, optimizer="SGD", lr=1e-4)
    run(model, optimizer, scheduler, range(1))
    nn.init.ones_(model.bfloat16().w)
    optimizer.add_param_group({"params": [added.w]})
    for own in (model, added):
        own.w.grad = torch.ones_like(own.w)
    optimizer.step()
    assert [1 - own.w.double().mean().item() for own in (model, added)] == pytest.approx([1e-4] * 2, rel=0.2)
    model.half()
    with pytest.raises(ConfigError, match="precision: is missing, and w are float16"):
        optimizer.step()


def test_where_the_default_cannot_round_the_build_asks_for_the_key():
    assert "are float16. Set precision to master" in problem(Net().half())
    assert "would mislead LBFGS" in problem(ones(), optimizer="LBFGS")
    assert "would mislead Prodigy" in problem(ones(), optimizer="prodigyopt.Prodigy", lr=1)
    assert "Keep them in float32" in problem(ones(), optimizer="pytorch_optimizer.AdaHessian")
    for precision in ("master", False):
        build(Net().half(), precision=precision)
    model = Net()
    model.embed.half().requires_grad_(False)
    train(model.head, *build(model), steps=())


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_a_class_with_its_own_remedy_is_left_alone(dtype):
    model, expected = weights(dtype, w=(32, 32)), weights(dtype, w=(32, 32))
    by_hand = pytorch_optimizer.StableAdamW(expected.parameters(), lr=1e-3, kahan_sum=True)
    run(expected, by_hand, types.SimpleNamespace(step=lambda: None), range(9))
    assert_same_weights(run(model, *build(model, optimizer=pytorch_optimizer.StableAdamW, lr=1e-3), range(9)), expected)
    without = {"type": pytorch_optimizer.StableAdamW, "kahan_sum": False}
    model = ones()
    assert (run(model, *build(model, optimizer=without, lr=1e-4), range(3)).w != 1).any()


def test_state_that_a_class_keeps_in_bfloat16_by_choice_stays_so():
    cls, model = functools.partial(pytorch_optimizer.AdaFactor, lr=0.01, relative_step=False), ones()
    run(model, *build(model, optimizer={"type": cls.func, "relative_step": False}, lr=0.01), range(9))
    expected = as_own_parameters(ones(torch.float32), cls, range(9))
    assert share_of_the_way(model, expected, ones()) == pytest.approx(1, abs=0.05)


def test_false_is_the_step_by_hand():
    model, expected = Net().bfloat16(), Net().bfloat16()
    train(expected, optim.RAdam(expected.parameters(), lr=1e-2))
    assert_same_weights(train(model, *build(model, optimizer="RAdam", lr=1e-2, precision=False)), expected)


def test_lint_finds_lost_updates_only_by_hand():
    model = Net().bfloat16()
    assert {finding.kind for finding in lint(model, optim.Adam(model.parameters(), lr=1e-5))} == {"rounding"}
    assert lint(model, build(model, lr=1e-5)[0]) == []


def test_a_compiled_step_says_once_that_it_is_not_compiled():
    model, expected = Net().bfloat16(), Net().bfloat16()
    optimizer, scheduler = build(model)
    compiled = types.SimpleNamespace(step=torch.compile(optimizer.step, backend="eager"))
    with pytest.warns(UserWarning, match="torch.compile leaves this step as it is") as caught:
        train(model, compiled, scheduler)
    assert len([own for own in caught if "torch.compile leaves" in str(own.message)]) == 1
    assert_same_weights(model, train(expected, *build(expected)))


KEYS = [
    {},
    {"max_grad_norm": 1.0},
    {"max_grad_norm": {"each": 1.0}},
    {"on_nonfinite": "skip"},
    {"in_backward": True},
    {"optimizer": "Muon"},
    {"optimizer": "pytorch_optimizer.Lion"},
    {"optimizer": {"type": "SGD", "momentum": 0.9}},
    *({"groups": {"default": own}} for own in ({"update_every": 2}, {"rows": "8:"}, {"split": 2}, {"frozen_until": 2})),
]


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="torch before 2.10 has no grad_dtype")
@pytest.mark.parametrize("precision", [None, "master"])
@pytest.mark.parametrize("keys", KEYS, ids=str)
def test_float32_gradients_work_with_every_key(keys, precision, tmp_path):
    factory = OptimizerFactory(**{"lr": 3e-3, "precision": precision, **keys})
    model, start = weights(BF16, w=(64, 64)), weights(BF16, w=(64, 64))
    exact = copy.deepcopy(model).float()
    model.w.grad_dtype = torch.float32
    optimizer, scheduler = factory(model)
    run(model, optimizer, scheduler, range(3))
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    run(model, optimizer, scheduler, range(3, 8))
    run(exact, *factory(exact), range(8))
    assert model.w.grad is None or model.w.grad.dtype == torch.float32
    expected = exact if precision is None else copy.deepcopy(exact).bfloat16()
    assert share_of_the_way(model, expected, start) == pytest.approx(1, abs=0.1)


def test_compare_tells_the_default_from_false_and_takes_it_for_the_run_by_hand():
    model, default = Net().bfloat16(), OptimizerFactory(lr=0.1)
    assert {own.key for own in compare(model, build(model, precision=False)[0], default)} == {"precision"}
    assert compare(model, optim.Adam(model.parameters(), lr=0.1), default) == []


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "pytorch_optimizer.Lion"])
def test_a_cast_in_the_middle_of_a_run_keeps_the_moments(name):
    model, exact = ones(torch.float32), ones(torch.float32)
    run(exact, *build(exact, optimizer=name, lr=0.01), range(8))
    run(model, *(pair := build(model, optimizer=name, lr=0.01)), range(4))
    run(model.bfloat16(), *pair, range(4, 8))
    assert share_of_the_way(model, exact, ones()) == pytest.approx(1, abs=0.02)

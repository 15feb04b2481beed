import contextlib
import copy
import functools
import math

import pytest
import torch
from fixed_gradients import (
    WAYS_TO_RESUME,
    as_own_parameters,
    backward,
    gradient,
    miss,
    resumed,
    run,
    state_bytes,
    weights,
)
from helpers import Net, assert_same_weights, problem
from torch import nn, optim

from paramgroups import GroupMonitor, OptimizerFactory, compare, gradient_norms, infer_config

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
BF16, FP16 = torch.bfloat16, torch.float16


def share_equal(a, b):
    return torch.cat([(one == other).flatten() for one, other in zip(a.parameters(), b.parameters())]).float().mean()


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adagrad", "NAdam", "Rprop", "Adafactor", "Muon"])
def test_the_weights_are_hand_written_masters_rounded(name, dtype):
    model, make = weights(dtype, a=(24, 16), b=(16, 16)), functools.partial(getattr(optim, name), lr=5e-4)
    expected = as_own_parameters(model, make, range(40), clip=20)
    assert share_equal(model, expected) < 0.99
    run(model, *OptimizerFactory(optimizer=name, lr=5e-4, max_grad_norm=20, precision="master")(model), range(40))
    assert model.a.dtype == dtype and share_equal(model, expected) > 0.99


def test_a_master_keeps_each_bit_of_float32_also_at_ties_and_around_zero():
    start = torch.tensor([1.0, -1.0, 1.0078125, 0.0, -0.0, 2**-126, 3e38, 2**-9])
    model, exact = nn.ParameterDict({"w": start.to(BF16)}), start.to(BF16).float()
    optimizer, _ = OptimizerFactory(optimizer="SGD", lr=1, precision="master")(model)
    for change in [2**-9] * 9 + [-(2**-8)] * 9 + [2**-20, -(2**-23)]:
        model.w.grad = torch.full_like(model.w, change)
        optimizer.step()
        exact -= change
        assert torch.equal(model.w, exact.to(BF16))


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("value", [0.0, 3.0, -1e-3])
def test_a_weight_that_is_set_from_outside_wins(dtype, value):
    model = weights(dtype, w=(512,))
    pair = OptimizerFactory(optimizer="SGD", lr=1e-3, precision="master")(model)
    run(model, *pair, range(3))
    nn.init.constant_(model.w, value)
    model.w.grad = torch.zeros_like(model.w)
    pair[0].step()
    assert torch.equal(model.w, torch.full_like(model.w, value))


def test_float32_tensors_and_groups_that_opt_out_are_stepped_as_by_hand():
    model = nn.ParameterDict({**weights(BF16, own=(8, 8), out=(8, 8)), **weights(full=(8,))})
    expected = copy.deepcopy(model)
    by_hand = optim.AdamW(expected.parameters(), lr=0.1)
    run(expected, by_hand, optim.lr_scheduler.ConstantLR(by_hand, 1.0), range(4))
    groups = {"out": {"match": "out", "precision": False}}
    optimizer, scheduler = OptimizerFactory(optimizer="AdamW", lr=0.1, precision="master", groups=groups)(model)
    run(model, optimizer, scheduler, range(4))
    torch.testing.assert_close((model.out, model.full), (expected.out, expected.full), rtol=0.02, atol=0.02)
    assert set(optimizer.state[model.out]) == set(optimizer.state[model.full]) == {"step", "exp_avg", "exp_avg_sq"}
    assert [optimizer.state[p]["exp_avg"].dtype for p in (model.own, model.out)] == [torch.float32, BF16]


@pytest.mark.parametrize("start", [1.0, -0.37, 100.0])
def test_stochastic_rounding_has_no_bias_in_weights_or_moments(start):
    model = nn.ParameterDict({"w": torch.full((20_000,), start, dtype=BF16)})
    exact, lr = nn.Parameter(model.w[:1].detach().float()), abs(start) * 2e-4
    ours, _ = OptimizerFactory(optimizer="AdamW", lr=lr, weight_decay=0, precision="stochastic")(model)
    theirs, first, generator = optim.AdamW([exact], lr=lr, weight_decay=0), exact.item(), torch.get_rng_state()
    for step in range(300):
        model.w.grad, exact.grad = (torch.full_like(p, 4.0 if step < 100 else 1.0) for p in (model.w, exact))
        ours.step()
        theirs.step()
    assert model.w.float().mean().item() - first == pytest.approx(exact.item() - first, rel=0.02)
    second = ours.state[model.w]["exp_avg_sq"]
    assert second.dtype == BF16
    assert second.float().mean().item() == pytest.approx(theirs.state[exact]["exp_avg_sq"].item(), rel=0.005)
    assert torch.equal(generator, torch.get_rng_state())


def test_stochastic_rounding_draws_anew_for_each_tensor_and_step_and_keeps_inf_and_nan():
    model = nn.ParameterDict({name: torch.ones(4096, dtype=BF16) for name in "ab"})
    optimizer, moved = OptimizerFactory(optimizer="SGD", lr=2**-9, precision="stochastic")(model)[0], []
    for _ in range(2):
        for param in model.values():
            nn.init.ones_(param).grad = torch.ones_like(param)
        optimizer.step()
        moved += [(param != 1).float() for param in model.values()]
    assert (torch.corrcoef(torch.stack(moved)) - torch.eye(4)).abs().max() < 0.08
    model.a.grad[:3] = torch.tensor([math.inf, -math.inf, math.nan])
    optimizer.step()
    assert model.a[:2].tolist() == [-math.inf, math.inf] and model.a[2].isnan()


def test_what_precision_cannot_do_is_refused_by_name():
    assert "w" in problem(weights(FP16, w=(2,)), precision="stochastic")
    assert "master" in problem(precision="mastre")
    assert "LBFGS" in problem(weights(BF16, w=(2,)), precision="stochastic", optimizer="LBFGS")


@pytest.mark.parametrize("stop", [0, 3])
@pytest.mark.parametrize("way", WAYS_TO_RESUME)
@pytest.mark.parametrize("precision, dtype", [("master", BF16), ("master", FP16), ("stochastic", BF16)])
def test_a_resume_is_exact(precision, dtype, way, stop, tmp_path):
    groups = {"late": {"match": "c", "frozen_until": 5}, "other": {"match": "b", "optimizer": "RMSprop"}}
    factory = OptimizerFactory(optimizer="AdamW", lr=1e-3, precision=precision, groups=groups)
    model = weights(dtype, a=(16, 16), b=(64,), c=(64,))
    pair = factory(model)
    other = resumed(way, factory, run(model, *pair, range(stop)), *pair, tmp_path)
    assert_same_weights(run(*other, range(stop, 20)), run(model, *pair, range(stop, 20)))


@pytest.mark.parametrize("way", ["state_dict", "files"])
@pytest.mark.parametrize("before", [None, False, "master", "stochastic"])
@pytest.mark.parametrize("after", [None, False, "master", "stochastic"])
def test_precision_may_change_at_a_resume_and_the_moments_stay(before, after, way, tmp_path):
    factories = [OptimizerFactory(optimizer="AdamW", lr=0.05, precision=precision) for precision in (before, after)]
    model = weights(BF16, w=(32, 32))
    start, expected = copy.deepcopy(model), as_own_parameters(model, lambda p: optim.AdamW(p, lr=0.05), range(8))
    pair = factories[0](model)
    told = pytest.warns(UserWarning, match=f"precision {before} -> {after}")
    with told if before != after else contextlib.nullcontext():
        new, optimizer, scheduler = resumed(way, factories[1], run(model, *pair, range(4)), *pair, tmp_path)
    assert miss(run(new, optimizer, scheduler, range(4, 8)), expected, start) < 0.06
    assert state_bytes(optimizer) == 4 + 1024 * (10 if after == "master" else 4)


def test_a_model_that_is_cast_after_the_build_or_before_a_refresh_gets_masters():
    factory, make = OptimizerFactory(lr=1e-3, precision="master"), functools.partial(optim.Adam, lr=1e-3)
    model = weights(w=(32, 32))
    pair = factory(model)
    expected = as_own_parameters(model.bfloat16(), make, range(20))
    run(model, *pair, range(10))
    model["new"] = torch.ones(4, dtype=BF16)
    factory.refresh(model, *pair)
    assert (run(model, *pair, range(10, 20)).w == expected.w).float().mean() > 0.99


@pytest.mark.parametrize("clip", [None, 1.0])
def test_float16_masters_under_a_scaler(clip):
    model = weights(FP16, w=(32, 32))
    steps = [step for step in range(12) if step != 4]
    expected = as_own_parameters(model, lambda p: optim.AdamW(p, lr=1e-3), steps, clip=clip)
    optimizer, _ = OptimizerFactory(optimizer="AdamW", lr=1e-3, precision="master", max_grad_norm=clip)(model)
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
    for step in range(12):
        optimizer.zero_grad()
        loss = (model.w.float() * gradient("w", model.w, step)).sum()
        scaler.scale(loss * math.inf if step == 4 else loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 128 and share_equal(model, expected) > 0.99


def test_norms_and_the_monitor_work_in_float32():
    model = weights(BF16, w=(64, 64))
    optimizer, _ = OptimizerFactory(optimizer="SGD", lr=0.5, precision="master", max_grad_norm=1e3)(model)
    monitor, before = GroupMonitor(optimizer, every=1), model.w.detach().double()
    backward(model, 0)
    optimizer.step()
    norm, sample = model.w.grad.double().norm().item(), monitor.read()
    assert [float(value) for value in gradient_norms(optimizer).values()] == pytest.approx([norm], rel=1e-5)
    assert sample["grad_norm/default"] == pytest.approx(norm, rel=1e-5)
    assert sample["update_ratio/default"] == pytest.approx(0.5 * norm / before.norm().item(), rel=1e-3)


def test_compare_and_infer_config_know_of_precision():
    model = Net().bfloat16()
    factory = OptimizerFactory(lr=0.1, precision="master", groups={"out": {"match": "head", "precision": False}})
    optimizer, _ = factory(model)
    assert {difference.key for difference in compare(model, optim.Adam(model.parameters(), lr=0.1), factory)} == {
        "precision"
    }
    assert compare(model, optimizer, OptimizerFactory.from_config(infer_config(model, optimizer))) == []


# The plan's bytes


@pytest.mark.parametrize(
    "settings",
    [
        *({"precision": precision} for precision in (None, False, "master", "stochastic")),
        {"optimizer": "SGD"},
        {"optimizer": {"type": "SGD", "momentum": 0.9}, "precision": "master"},
        {"optimizer": {"type": "Adam", "amsgrad": True}, "precision": "stochastic", "in_backward": True},
        {"optimizer": "Adafactor", "precision": "master"},
        {"optimizer": "Muon", "rules": {"heads": {"match": "a", "split": 4}}},
        {"optimizer": "pytorch_optimizer.Lion", "precision": "stochastic"},
        {"optimizer": "pytorch_optimizer.CAME", "precision": "master"},
        {"optimizer": "bitsandbytes.optim.AdamW8bit", "precision": "master"},
        {"rules": {"some": {"match": "a", "rows": "-8:"}}, "precision": "master"},
        {"groups": {"seldom": {"match": "a", "update_every": 2}}},
    ],
    ids=str,
)
def test_the_plan_of_a_meta_model_has_the_bytes_that_are_then_allocated(settings):
    factory, model = OptimizerFactory(lr=0.1, **settings), weights(BF16, a=(512, 256), b=(128, 384))
    groups = factory.plan(copy.deepcopy(model).to("meta")).to_dict()["torch_groups"].values()
    optimizer, scheduler = factory(model)
    run(model, optimizer, scheduler, range(2))
    found = {
        "weights": sum(param.nbytes for param in model.parameters()),
        "gradients": sum(param.grad.nbytes for param in model.parameters() if param.grad is not None),
        "state": state_bytes(optimizer),
    }
    assert {key: sum(group["bytes"][key] for group in groups) for key in found} == pytest.approx(found, rel=0.02)


def test_the_plan_sizes_a_model_of_70_billion_parameters():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8)).bfloat16()
    plan = OptimizerFactory(optimizer="AdamW", lr=1e-5, precision="master").plan(model)
    (group,) = plan.to_dict()["torch_groups"].values()
    assert sum(group["bytes"].values()) == pytest.approx(14 * 70.55e9, rel=1e-3) and "bfloat16" in str(plan)

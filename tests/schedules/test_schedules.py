import copy
import math
import pickle

import pytest
import torch
from helpers import Net, box, build, course, problem, set_grads, train
from pytest import approx
from torch import nn
from torch.optim import lr_scheduler

from paramgroups import OptimizerFactory, learning_rates

TWO = {"fast": {"match": "b", "lr": 0.01}}


def rates(steps, total_steps=None, /, lr=1, **schedule):
    return course(*build(nn.Linear(1, 1), total_steps, lr=lr, schedule=schedule), steps)


def pair(total_steps=10, **settings):
    return build(box(a=(1,), b=(1,)), total_steps, **{"lr": 0.001, "groups": TWO, **settings})


def halve(step, every=1):
    return 0.5 ** (step // every)


def test_the_edges_of_the_warm_up():
    assert rates(7, lr=0.2, type="constant", warmup=5) == approx([0, 0.04, 0.08, 0.12, 0.16, 0.2, 0.2])
    assert rates(5, lr=0.2, type="constant", warmup=4, warmup_from=0.2) == approx([0.04, 0.08, 0.12, 0.16, 0.2])
    for kind in ("linear", "cosine", "sqrt", "poly"):
        assert rates(5, 2, type=kind, warmup="100%") == [0, 0.5, 1, 1, 1]
    with pytest.warns(UserWarning, match="4 steps outlast the run's 2"):
        assert rates(4, 2, type="linear", warmup=4) == [0, 0.25, 0.5, 0.5]


def test_durations():
    assert rates(9, 100, type="constant", warmup="7%")[6:] == [6 / 7, 1, 1]  # 0.07 * 100 is above 7 in floats
    assert rates(6, 8, type="linear", steps="50%") == [1, 0.75, 0.5, 0.25, 0, 0]
    assert rates(4, 3, type="linear", warmup="10%", decay="90%") == [0, 1, 0.5, 0]
    assert rates(5, 4, type="multistep", milestones=["75%", 1], gamma=0.5) == [1, 0.5, 0.5, 0.25, 0.25]
    assert rates(5, type="exponential", gamma=0.5, every=2, staircase=True) == [1, 1, 0.5, 0.5, 0.25]
    assert rates(4, type="inverse_sqrt", timescale=1, steps=2) == approx([1, 2**-0.5, 3**-0.5, 3**-0.5])
    with pytest.warns(UserWarning, match="6 steps do not fit"):
        assert rates(4, 4, type="linear", warmup=2, decay=6) == [0, 0.5, 1, 0.5]


@pytest.mark.parametrize("schedule", ["cosine", "OneCycleLR", {"type": "constant", "warmup": "5%"}])
def test_a_schedule_that_needs_total_steps_says_so(schedule):
    assert "needs total_steps" in problem(Net(), schedule=schedule)


def test_weight_decay_and_momentum_follow_their_own_schedules_and_zero_stays_zero():
    settings = {
        "weight_decay": 0.1,
        "weight_decay_schedule": {"type": "linear", "final_value": 0.3},
        "momentum_schedule": {"type": "linear", "final_value": 0.5},
        "groups": {"other": {"match": "b", "weight_decay": 0, "optimizer": {"type": "SGD", "momentum": 0.7}}},
    }
    assert course(*pair(2, **settings), 3, "weight_decay") == approx([0.1, 0.2, 0.3])
    assert course(*pair(2, **settings), 3, "weight_decay", group=1) == [0, 0, 0]
    assert course(*pair(2, **settings), 3, "betas") == [approx((beta, 0.999)) for beta in (0.9, 0.7, 0.5)]
    assert course(*pair(2, **settings), 3, "momentum", group=1) == approx([0.7, 0.6, 0.5])


def test_a_group_amends_or_replaces_the_schedule():
    groups = {"x": {"match": "a", "schedule": {"final_factor": 0.5}}, "y": {"match": "b", "schedule": "constant"}}
    optimizer, scheduler = pair(2, lr=1, schedule={"type": "linear", "warmup": 1}, groups=groups)
    assert learning_rates(optimizer) == {"x": 0, "y": 1}
    course(optimizer, scheduler, 2)
    assert learning_rates(optimizer) == {"x": 0.5, "y": 1}


def test_one_cycle_keeps_the_ratio_between_groups():
    assert [course(*pair(schedule="OneCycleLR"), 3, group=index)[::2] for index in (0, 1)] == [
        approx([0.00004, 0.001]),
        approx([0.0004, 0.01]),
    ]
    assert len(set(course(*pair(schedule="OneCycleLR"), 14)[10:])) == 1
    assert course(*pair(optimizer="Adagrad", schedule="OneCycleLR"), 3)[2] == approx(0.001)
    with pytest.warns(UserWarning, match="replaces the momentum given to Adam"):
        pair(optimizer={"betas": [0, 0.9]}, schedule="OneCycleLR")


@pytest.mark.parametrize(
    "schedule",
    [
        {"type": "OneCycleLR", "max_lr": 0.1},
        {"type": "cosine", "final_value": 0.002},
        {"type": "CosineAnnealingLR", "T_max": 5, "eta_min": 0.002},
    ],
)
def test_one_absolute_rate_may_not_flatten_the_groups(schedule):
    assert f"schedule.{list(schedule)[-1]}: " in problem(lr=0.001, groups=TWO, schedule=schedule)


TORCH = {
    "StepLR": {"step_size": 2, "gamma": 0.5},
    "MultiStepLR": {"milestones": [2, 5]},
    "ConstantLR": {"factor": 0.5, "total_iters": 3},
    "LinearLR": {"total_iters": 4},
    "ExponentialLR": {"gamma": 0.9},
    "PolynomialLR": {"power": 2},
    "CosineAnnealingLR": {"T_max": 6, "eta_min": 1e-5},
    "CosineAnnealingWarmRestarts": {"T_0": 3, "T_mult": 2},
    "CyclicLR": {"base_lr": 0.1, "max_lr": 0.5, "step_size_up": 2},
    "OneCycleLR": {"max_lr": 0.5, "epochs": 2, "steps_per_epoch": 5},
    "LambdaLR": {"lr_lambda": halve},
    "MultiplicativeLR": {"lr_lambda": halve},
}


@pytest.mark.parametrize("name", [*TORCH, "SequentialLR", "ChainedScheduler"])
def test_torch_schedulers_by_name_give_torchs_values(name):
    plain = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=0.1)
    plain.step()
    if name in TORCH:
        options = TORCH[name]
        theirs = getattr(lr_scheduler, name)(plain, **options)
    else:
        inner, extra = ("LinearLR", "StepLR"), {"milestones": [4]} if name == "SequentialLR" else {}
        options = {"schedulers": [{"type": kind, **TORCH[kind]} for kind in inner], **extra}
        schedulers = [getattr(lr_scheduler, kind)(plain, **TORCH[kind]) for kind in inner]
        theirs = getattr(lr_scheduler, name)(optimizer=plain, schedulers=schedulers, **extra)
    plain.step()
    expected = course(plain, theirs, 10)
    factory = OptimizerFactory(optimizer="SGD", lr=0.1, schedule={"type": name.lower(), **options})
    assert course(*factory(Net()), 10) == expected
    assert course(*factory(Net(), start_step=6), 4) == expected[6:]


def test_functions_by_object_and_by_dotted_path():
    assert rates(3, type=halve) == [1, 0.5, 0.25]
    assert rates(3, type="test_schedules.halve", every=2) == [1, 1, 0.5]
    assert rates(3, type="transformers.get_constant_schedule_with_warmup", num_warmup_steps=2) == [0, 0.5, 1]
    with pytest.raises(ValueError, match="factor -1.0 at step 2"):
        rates(3, type=lambda step: 1 - step)


def test_a_metric_reaches_plateau_groups_only():
    plateau = {"type": "ReduceLROnPlateau", "patience": 0, "factor": 0.5}
    optimizer, scheduler = pair(lr=1, schedule="linear", groups={"p": {"match": "b", "schedule": plateau}})
    for metric in (3.0, 2.0, torch.tensor(2.5), math.nan):
        scheduler.step(metric)
    assert learning_rates(optimizer) == approx({"default": 0.6, "p": 0.25})
    with pytest.raises(TypeError, match=r"scheduler.step\(metric\)"):
        scheduler.step()
    assert scheduler.last_epoch == 4
    pair()[1].step(1.0)  # a loop may pass one to every schedule


def test_a_late_start_does_not_replay_the_steps():
    _, scheduler = OptimizerFactory(lr=1, schedule="linear")(Net(), total_steps=4 * 10**12, start_step=10**12)
    assert isinstance(scheduler, lr_scheduler.LRScheduler) and scheduler.get_last_lr() == [0.75]


def test_a_value_without_a_schedule_is_left_to_the_user():
    optimizer, scheduler = pair(schedule="constant")
    optimizer.param_groups[0]["lr"] = 7.0
    assert course(optimizer, scheduler, 2) == [7, 7]


def test_a_tensor_lr_is_cloned_for_each_group_and_filled():
    given = torch.tensor(1.0)
    optimizer, scheduler = pair(4, lr=given, schedule="linear", groups={"half": {"match": "b", "lr_mult": 0.5}})
    tensors = [group["lr"] for group in optimizer.param_groups]
    scheduler.step()
    assert [tensor.item() for tensor in (given, *tensors)] == [1, 0.75, 0.375]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_of_the_pair_goes_its_own_way(clone):
    original = pair(schedule="OneCycleLR")
    course(*original, 2)
    copied = clone(original)
    assert course(*copied, 5) == course(*original, 5)


def test_a_scheduler_that_never_moves_is_warned_of_once():
    model = Net()
    optimizer, _ = build(model, schedule={"type": "constant", "warmup": 5})
    set_grads(model, 1)
    with pytest.warns(UserWarning, match="has not moved and holds the lr of default at 0") as caught:
        train(model, optimizer, steps=range(20))
    assert len(caught) == 1


def step_in_ratio(optimizer, scheduler, calls, every):
    for call in range(1, calls + 1):
        if call % every == 0:
            optimizer.step()
        scheduler.step()


def test_updates_at_a_rate_of_zero_after_the_end_are_told_once_with_both_counts():
    with pytest.warns(UserWarning, match="at step 111 of 100, and this optimizer has made 28 updates") as caught:
        step_in_ratio(*build(Net(), 100, schedule="cosine"), calls=400, every=4)
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_a_slower_network_a_floor_and_a_step_too_many_are_sound():
    step_in_ratio(*(pair := build(Net(), 100, schedule="cosine")), calls=100, every=5)
    step_in_ratio(*pair, calls=1, every=1)
    step_in_ratio(*(floor := build(Net(), 10, schedule={"type": "cosine", "final_value": 0.01})), calls=40, every=1)
    assert (pair[1].get_last_lr(), floor[1].get_last_lr()) == ([0], [approx(0.01)])

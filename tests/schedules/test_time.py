"""Units, warm-ups, intervals and phases. Expected values are worked out by hand, or come from torch's schedulers."""

import copy
import math
import pickle
import random

import pytest
import torch
from helpers import Net, box, course, problem, set_grads, train
from pytest import approx
from torch import nn
from torch.optim import lr_scheduler

from paramgroups import OptimizerFactory, learning_rates, load_state, save_state


def pair(schedule, total_steps=None, per_epoch=None, **settings):
    factory = OptimizerFactory(**{"lr": 1, "schedule": schedule, **settings})
    return factory(nn.Linear(1, 1), total_steps=total_steps, steps_per_epoch=per_epoch)


def rates(steps, total_steps=None, per_epoch=None, /, **schedule):
    return approx(course(*pair(schedule, total_steps, per_epoch), steps))


def halve(step):
    return 0.5**step


@pytest.mark.parametrize(
    ("written", "steps"),
    [
        *[("7 steps", 7), ("7steps", 7), ("1 step", 1), ("2.5 steps", 3), ("7 %", 70), ("1_0 Steps", 10)],
        *[("3 epochs", 30), ("1epoch", 10), ("0.25 epochs", 3), ("0.7 epochs", 7), ("1.1 epochs", 11)],
        *[("2e9 tokens", 500), ("4000001 tokens", 2), ("1 token", 1)],
    ],
)
def test_a_duration_holds_wherever_one_stands(written, steps):
    def plan(**settings):
        factory = OptimizerFactory(lr=1, **settings)
        return factory.plan(box(a=(1,)), total_steps=1000, steps_per_epoch=10, tokens_per_step=4e6)

    warm = plan(schedule={"type": "constant", "warmup": written})
    assert [warm.values_at(step)["default"]["lr"] for step in (steps - 1, steps)] == [(steps - 1) / steps, 1]
    late = plan(groups={"late": {"match": "a", "frozen_until": written}})
    assert late.to_dict()["torch_groups"]["late"]["frozen_until"] == steps
    if "%" not in written:
        factory = OptimizerFactory(lr=1, steps_per_epoch=10, tokens_per_step=4e6)
        assert factory.plan(box(a=(1,)), total_steps=written).to_dict()["total_steps"] == steps


@pytest.mark.parametrize(
    ("settings", "path", "size"),
    [
        ({"total_steps": "3 epochs", "schedule": "cosine"}, "total_steps", "steps_per_epoch"),
        ({"schedule": {"type": "constant", "warmup": "1e6 tokens"}}, "schedule.warmup", "tokens_per_step"),
        ({"schedule": {"type": "StepLR", "step_size": 2, "interval": "epoch"}}, "schedule.interval", "steps_per_epoch"),
        ({"schedule": {"type": "StepLR", "step_size": "2 epochs"}}, "schedule.step_size", "steps_per_epoch"),
        ({"groups": {"a": {"match": "head", "frozen_until": "1 epoch"}}}, "groups.a.frozen_until", "steps_per_epoch"),
    ],
)
def test_a_unit_whose_size_nobody_gave_names_both_keys(settings, path, size):
    text = problem(Net(), **settings)
    assert text.startswith(f"1 problem\n  {path}: ") and f"needs {size}" in text


@pytest.mark.parametrize(
    ("schedule", "text"),
    [
        ({"warmup": "5 epocs"}, "such as 3 epochs"),
        ({"warmup": "2B tokens"}, "2e9 tokens"),
        ({"warmup": "1,5 epochs"}, "decimal point"),
        ({"warmup": "-1 epochs"}, "not negative"),
        ({"interval": "batch"}, "Write step, epoch or"),
        ({"interval": 0}, "above 0"),
        ({"warmup_mode": "blend"}, "without a warmup"),
        ({"warmup": 2, "warmup_from": 0.1, "warmup_from_value": 0.1}, "Keep one"),
    ],
)
def test_bad_values(schedule, text):
    assert text in problem(schedule={"type": "cosine", **schedule})


def test_the_configs_sizes_hold_over_the_calls():
    factory = OptimizerFactory(lr=1, total_steps="2 epochs", steps_per_epoch=5)
    assert factory.plan(Net(), total_steps=10, steps_per_epoch=5).to_dict()["total_steps"] == 10
    with pytest.warns(UserWarning, match="steps_per_epoch: using the config's 5, and ignoring the call's 4"):
        assert factory.plan(Net(), steps_per_epoch=4).to_dict()["total_steps"] == 10
    assert "percentages are of this value" in problem(total_steps="50%")


def test_the_modes_of_the_warm_up():
    line = {"type": "linear", "warmup": 2, "warmup_from": 0.5}
    assert rates(5, 4, **line) == [0.5, 0.75, 1, 0.5, 0]
    assert rates(5, 4, **line, warmup_mode="replace") == [0.5, 0.75, 0.5, 0.25, 0]
    assert rates(5, 4, **line, warmup_mode="blend") == [0.5, 0.5, 0.5, 0.25, 0]
    assert rates(5, 4, **line, warmup_mode="multiply") == [0.5, 0.75 * 0.75, 0.5, 0.25, 0]
    assert rates(4, type="constant", warmup=2, warmup_from_value=3) == [3, 2, 1, 1]
    assert rates(5, 4, type="linear", warmup=2, warmup_offset=1) == [0.5, 1, 1, 0.5, 0]
    assert rates(5, 4, type="linear", warmup=2, offset=1) == [0.5, 1, 0.5, 0, 0]


def test_plain_numbers_count_intervals():
    assert rates(6, type="exponential", gamma=0.5, interval=2) == [1, 1, 0.5, 0.5, 0.25, 0.25]
    assert rates(6, None, 2, type="multistep", gamma=0.5, milestones=[2], interval="epoch") == [1, 1, 1, 1, 0.5, 0.5]
    assert rates(5, None, 2, type="constant", warmup=2, warmup_offset=1, interval="epoch") == [0.5, 0.5, 1, 1, 1]
    smooth = {"type": "constant", "interval": "epoch", "warmup_mode": "multiply"}
    assert rates(4, None, 2, **smooth, warmup=1.5) == rates(4, None, 2, **smooth, warmup="3 steps").expected
    assert rates(4, None, 2, **smooth, warmup=1.5) == [0, 1 / 3, 2 / 3, 1]


@pytest.mark.parametrize("warmup, steps", [("2 steps", 2), ("6 steps", 6), ("50%", 6), (0.5, 2), ("0.5 epochs", 2)])
def test_a_warm_up_moves_at_every_step_unless_it_is_written_in_whole_intervals(warmup, steps):
    block = {"type": "constant", "interval": "epoch"}
    assert rates(9, 12, 4, **block, warmup=warmup) == [min(step / steps, 1) for step in range(9)]
    assert rates(9, 12, 4, **block, warmup="2 epochs") == [0] * 4 + [0.5] * 4 + [1]


@pytest.mark.parametrize("seed", range(40))
def test_one_timing_for_each_kind_of_curve_and_each_value(seed):
    draw = random.Random(seed)
    interval, warmup, offset, ahead = draw.choice([1, 3]), draw.randrange(1, 4), draw.randrange(2), draw.randrange(2)
    mode, start = draw.choice(["before", "replace", "blend", "multiply"]), draw.random()
    key = draw.choice(["warmup_from", "warmup_from_value"])
    timing = {"interval": interval, "warmup": warmup, "offset": offset, "warmup_offset": ahead, "warmup_mode": mode}

    def by_hand(step):
        count = step // interval + offset
        if count >= warmup:
            return 0.8 * halve(count - warmup * (mode == "before"))
        rise = min(((step / interval + offset if mode == "multiply" else count) + ahead) / warmup, 1)
        goal = 0.8 * {"blend": halve(warmup), "multiply": halve(count)}.get(mode, 1)
        first = start if key == "warmup_from_value" else start * (goal if mode == "multiply" else 0.8)
        return first + (goal - first) * rise

    for curve in ({"type": "exponential", "gamma": 0.5}, {"type": "ExponentialLR", "gamma": 0.5}, {"type": halve}):
        block = {**curve, **timing, key: start}
        settings = {"lr": 0.8, "weight_decay": 0.8, "optimizer": {"type": "SGD", "momentum": 0.8}}
        blocks = dict.fromkeys(("schedule", "weight_decay_schedule", "momentum_schedule"), block)
        factory = OptimizerFactory(**settings, **blocks)
        for what in ("lr", "weight_decay", "momentum"):
            assert course(*factory(box(a=(1,))), 16, what) == approx([by_hand(step) for step in range(16)])
        assert factory(box(a=(1,)), start_step=7)[1].get_last_lr() == approx([by_hand(7)])


def takes_warmup(step, warmup):
    return warmup


def takes_anything(step, **options):
    return options["interval"]


def test_a_key_that_the_type_takes_stays_its_own():
    assert rates(2, type=takes_warmup, warmup=0.25) == [0.25, 0.25]
    assert rates(2, type=takes_anything, interval=0.5) == [0.5, 0.5]


def test_one_cycle_fills_the_intervals_after_the_warm_up():
    optimizer = torch.optim.Adam(nn.Linear(1, 1).parameters())
    theirs = lr_scheduler.OneCycleLR(optimizer, 1, total_steps=10)
    optimizer.step()
    expected = [(value,) * 2 for value in course(optimizer, theirs, 9, "betas")]
    ours = pair({"type": "OneCycleLR", "interval": 2, "warmup": 1}, 22)
    assert course(*ours, 20, "betas")[2:] == [value for both in expected for value in both]


PHASES = {
    "last": {"type": "linear", "to": 0},
    "fall": {"type": "geometric", "until": 6, "to_value": 0.25},
    "rise": {"type": "linear", "until": 2, "from": 0, "to": 1},
    "hold": {"type": "constant", "until": 4},
    "jump": {"type": "constant", "until": "70%", "from": 0.75},
}


def test_phases_run_in_the_order_of_their_ends():
    assert rates(12, 10, type="phases", phases=PHASES) == [0, 0.5, 1, 1, 1, 0.5, 0.75, 0.75, 0.5, 0.25, 0, 0]
    square = {"only": {"type": "poly", "power": 2, "until": 4, "to": 0.2}}
    assert rates(6, type="phases", phases=square, warmup=2) == [0, 0.5, 1, 0.4, 0.2, 0.2]
    assert rates(5, None, 2, type="phases", interval="epoch", phases=square) == [1, 1, 0.65, 0.65, 0.4]


def test_a_group_amends_one_phase_and_its_own_start_replaces_the_inherited_one():
    own = {"phases": {"fall": {"to": 0.04}, "jump": {"from_value": 0.5}}}
    groups = {"default": {"schedule": own}}
    assert course(*pair({"type": "phases", "phases": PHASES}, 10, groups=groups), 7)[4:] == approx([1, 0.2, 0.5])
    groups = {"default": {"schedule": {"warmup_from_value": 2}}}
    assert course(*pair({"type": "constant", "warmup": 2, "warmup_from": 0.5}, groups=groups), 3) == [2, 1.5, 1]


@pytest.mark.parametrize(
    ("phases", "text"),
    [
        ([{"type": "constant"}], "phases: found [{"),
        ({"a": {"type": "constant"}, "b": {"type": "constant"}}, "a and b have no until"),
        ({"a": {"until": 3}}, "phases.a.type: is missing"),
        ({"a": {"type": "multistep"}}, "phases.a.type: found"),
        ({"a": {"type": "cosine"}}, "phases.a.to: a cosine phase needs an end"),
        ({"a": {"type": "constant", "to": 1}}, "It keeps its start"),
        ({"a": {"type": "linear", "to": 1, "to_value": 1}}, "Keep one"),
        ({"a": {"type": "linear", "to": 0, "untill": 3}}, 'Did you mean "until"?'),
        ({"a": {"type": "geometric", "to": 0, "until": 3}}, "cannot start or end at 0"),
        ({"a": {"type": "linear", "to": 0}}, "needs total_steps"),
    ],
)
def test_bad_phases(phases, text):
    assert text in problem(Net(), schedule={"type": "phases", "phases": phases})


def test_phases_that_do_not_fit_the_run_warn():
    with pytest.warns(UserWarning, match="phases.a.until: step 20 lies beyond"):
        pair({"type": "phases", "phases": {"a": {"type": "linear", "until": 20, "to": 0}}}, 10)
    with pytest.warns(UserWarning, match="phases.a: has no step of its own"):
        pair({"type": "phases", "warmup": 5, "phases": {"a": {"type": "linear", "until": 3, "to": 0}}}, 10)
    high = {"type": "phases", "phases": {"a": {"type": "linear", "to_value": 1}}}
    assert "Lower to_value" in problem(momentum_schedule=high)


PLATEAU = {"type": "ReduceLROnPlateau", "patience": 0, "factor": 0.5}


def fed(optimizer, scheduler, metrics):
    found = []
    for metric in metrics:
        found.append(learning_rates(optimizer))
        scheduler.step(metric)
    return found


def test_each_plateau_hears_metrics_once_its_own_warm_up_is_over(tmp_path):
    groups = {"slow": {"match": "bias", "schedule": {"warmup": 4}}}
    expected = [
        {"default": a, "slow": b} for a, b in zip([0, 0.5, 1, 1, 0.5, 0.25, 0.125], [0, 0.25, 0.5, 0.75, 1, 1, 0.5])
    ]
    first = pair({**PLATEAU, "warmup": 2}, groups=groups)
    assert fed(*first, [None, None, 1, 1]) == expected[:4]
    with pytest.raises(TypeError, match="needs a metric"):
        first[1].step()
    save_state(tmp_path, *first)
    load_state(tmp_path, *(resumed := pair({**PLATEAU, "warmup": 2}, groups=groups)))
    for other in (resumed, pickle.loads(pickle.dumps(first)), first):
        assert fed(*other, [1, 1, 1]) == expected[4:]


@pytest.mark.parametrize("metrics", [[None, None, 1] * 3, [9, 8, 1, 7, 6, 1, 5, 4, 1]])
def test_a_plateau_hears_one_metric_in_each_interval(metrics):
    optimizer, scheduler = pair({**PLATEAU, "interval": "epoch"}, None, 3)
    assert [lr["default"] for lr in fed(optimizer, scheduler, [*metrics, None])] == [1] * 6 + [0.5] * 3 + [0.25]
    with pytest.raises(TypeError, match="needs a metric"):
        fed(optimizer, scheduler, [None] * 6)


def test_stepping_once_an_epoch_under_a_schedule_in_epochs_stops_the_run():
    model = Net()
    optimizer, scheduler = OptimizerFactory(lr=0.1, schedule={"type": "StepLR", "step_size": 1, "interval": "epoch"})(
        model, steps_per_epoch=4
    )
    train(model, optimizer, steps=range(4))
    with pytest.raises(RuntimeError, match="Call it after every update"):
        scheduler.step()


def changes(before, after, per_epoch=(4, 4), total_steps=40):
    old, new = (pair(block, total_steps, size)[0] for block, size in zip((before, after), per_epoch))
    return new.load_state_dict(old.state_dict()).changed


@pytest.mark.parametrize(
    ("plain", "spelt"),
    [
        ({"type": "cosine"}, {"warmup": 0, "warmup_from": 0, "final_factor": 0, "cycles": 1, "interval": "step"}),
        ({"type": "poly", "warmup": 3}, {"warmup": "3 steps", "power": 1, "warmup_mode": "before", "offset": 0}),
        ({"type": "StepLR", "step_size": 30}, {"gamma": 0.1, "last_epoch": -1, "warmup": 0, "verbose": False}),
    ],
)
def test_a_spelt_out_default_is_no_change_on_resume(plain, spelt):
    assert changes(plain, {**plain, **spelt}) == changes({**plain, **spelt}, plain) == []
    with pytest.warns(UserWarning, match="warmup=1"):
        changes(plain, {**plain, "warmup": 1})


def test_a_resume_with_another_batch_size_reports_it_where_it_matters():
    block = {"type": "multistep", "gamma": 0.1, "milestones": ["3 epochs"]}
    with pytest.warns(UserWarning, match="with steps_per_epoch 4 -> .* with steps_per_epoch 8"):
        changes(block, block, (4, 8))
    assert changes({"type": "cosine"}, {"type": "cosine"}, (4, 8)) == []


def test_the_sizes_last_through_a_copy_a_refresh_and_an_added_group():
    factory, model = OptimizerFactory(lr=1, schedule={"type": "linear", "interval": "epoch"}), box(a=(1,))
    model, optimizer, scheduler = copy.deepcopy((model, *factory(model, total_steps="2 epochs", steps_per_epoch=2)))
    factory.refresh(model, optimizer, scheduler)
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], "lr": 4})
    assert course(optimizer, scheduler, 5, group=1) == [4, 4, 2, 2, 0]


def in_sequence(place, ours):
    """One of torch's chainable schedulers, with ours or its equal in first or second place."""
    model = box(a=(1,))
    if ours:
        optimizer, member = OptimizerFactory(optimizer="SGD", lr=1, schedule={"type": "exponential", "gamma": 0.5})(
            model
        )
    else:
        optimizer = torch.optim.SGD(model.parameters(), 1)
        member = lr_scheduler.LambdaLR(optimizer, halve)
    members = [lr_scheduler.LinearLR(optimizer, 0.2, total_iters=3)]
    members.insert(place, member)
    set_grads(model, 1)
    return model, optimizer, lr_scheduler.SequentialLR(optimizer, members, [3])


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("stop", range(7))
def test_ours_in_a_sequential_lr_trains_and_resumes_as_lambda_lr_does(place, stop):
    def run(model, optimizer, scheduler, steps):
        for _ in range(steps):
            optimizer.step()
            scheduler.step()
        return model.a.item()

    first, second = in_sequence(place, True), in_sequence(place, True)
    run(*first, stop)
    for new, old in zip(second, first):
        new.load_state_dict(old.state_dict())
    assert math.isclose(run(*second, 8 - stop), run(*in_sequence(place, False), 8), rel_tol=1e-6)

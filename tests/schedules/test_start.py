"""`start`: a schedule that begins later, against torch's schedulers that are made at that step."""

import pytest
import torch
from helpers import box, course, problem
from pytest import approx
from torch.optim import lr_scheduler

from paramgroups import OptimizerFactory


def pair(group, total_steps=20, top=None, **sizes):
    factory = OptimizerFactory(lr=1.0, schedule=top, groups={"late": {"match": "late", **group}})
    return factory(box(early=(1,), late=(1,)), total_steps=total_steps, **sizes)


def rates(group, **more):
    return course(*pair(group, **more), 20, group=1)


def of_torch(make, steps):
    optimizer = torch.optim.SGD([torch.ones(1)], lr=1.0)
    optimizer.step()
    return course(optimizer, make(optimizer), steps)


def warm_cosine(optimizer):
    members = [lr_scheduler.LambdaLR(optimizer, lambda step: step / 3), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    return lr_scheduler.SequentialLR(optimizer, members, [3])


@pytest.mark.parametrize("until", [8, "40%", "2 epochs"])
@pytest.mark.parametrize("warmup", [3, "25%"])
def test_a_schedule_runs_from_the_thaw_to_the_end(until, warmup):
    schedule = {"type": "cosine", "warmup": warmup, "start": "thaw"}
    found = rates({"frozen_until": until, "schedule": schedule}, steps_per_epoch=4)
    assert found == approx([0] * 8 + of_torch(warm_cosine, 12))


def test_each_group_starts_an_inherited_schedule_at_its_own_thaw():
    optimizer, scheduler = pair({"frozen_until": 8}, top={"type": "linear", "start": "thaw"})
    course(optimizer, scheduler, 14)
    assert scheduler.get_last_lr() == approx([0.3, 0.5])


def test_until_its_start_a_schedule_holds_its_first_value():
    schedule = {"type": "multistep", "milestones": [2], "gamma": 0.1, "start": "50%"}
    assert rates({"schedule": schedule}) == approx([1] * 12 + [0.1] * 8)


def test_a_pasted_scheduler_starts_late_and_gets_the_length_that_is_left():
    found = rates({"frozen_until": 8, "schedule": {"type": "OneCycleLR", "cycle_momentum": False, "start": "thaw"}})
    expected = of_torch(lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1, 12, cycle_momentum=False), 12)
    assert found == approx([0] * 8 + expected)


def test_the_thaw_counts_steps_under_an_interval_too():
    schedule = {"type": "StepLR", "step_size": 1, "gamma": 0.5, "interval": "epoch", "start": "thaw"}
    found = rates({"frozen_until": 8, "schedule": schedule}, steps_per_epoch=4)
    assert found == approx([0] * 8 + [1] * 4 + [0.5] * 4 + [0.25] * 4)


def test_a_thaw_in_tokens_follows_the_real_count():
    late = {"frozen_until": "80 tokens", "schedule": {"type": "linear", "warmup": "40 tokens", "start": "thaw"}}
    optimizer, scheduler = pair(late, "200 tokens", tokens_per_step=10)
    found = []
    for _ in range(10):
        found.append(optimizer.param_groups[1]["lr"])
        scheduler.step(tokens=20)
    assert found == approx([0, 0, 0, 0, 0, 0.5, 1, 0.75, 0.5, 0.25])


def test_a_groups_own_warm_up_must_not_end_before_its_thaw():
    late = {"match": "late", "frozen_until": 8, "schedule": {"type": "constant", "warmup": 3}}
    text = problem(box(late=(1,)), groups={"late": late})
    assert "groups.late.schedule.warmup: ends at step 3" in text and "groups.late.schedule.start to thaw" in text
    assert rates({"frozen_until": 8}, top={"type": "constant", "warmup": 3}) == [0] * 8 + [1] * 12


def test_a_misspelt_start_is_an_error():
    assert 'Did you mean "thaw"' in problem(schedule={"type": "linear", "start": "thawed"})

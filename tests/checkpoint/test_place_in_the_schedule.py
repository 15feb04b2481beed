"""A resumed run goes on where it was, also if its scheduler's state is missing or is that of torch's scheduler."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import Net, assert_same_weights, batch, build, loss_of, train
from torch import optim
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.optim import lr_scheduler

from paramgroups import OptimizerFactory, learning_rates, load_state, save_state

RUN = {"schedule": {"type": "cosine", "warmup": 3}, "groups": {"late": {"match": "head", "frozen_until": 4}}}


def resumed(stop=6, before=None, **changes):
    """Return a new run that has loaded only the optimizer of one that has taken `stop` steps."""
    model = Net()
    old, scheduler = build(model, 12, **RUN)
    train(model, old, scheduler, range(stop))
    if before:
        before(scheduler)
    start_step = changes.pop("start_step", None)
    new = OptimizerFactory(**{"lr": 0.1, "total_steps": 12, **RUN, **changes})(model, start_step=start_step)
    new[0].load_state_dict(copy.deepcopy(old.state_dict()))
    return model, *new


def unbroken():
    model = Net()
    return train(model, *build(model, 12, **RUN), range(12))


@pytest.mark.parametrize("stop", [1, 4, 6])
def test_the_optimizers_state_is_enough(stop):
    assert_same_weights(train(*resumed(stop), range(stop, 12)), unbroken())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("flat", [False, True])
def test_so_is_a_distributed_checkpoint_of_it(tmp_path, flat):
    model, options = Net(), StateDictOptions(flatten_optimizer_state_dict=flat)
    train(model, *(old := build(model, 12, **RUN)), range(6)).zero_grad()
    dcp.save(get_optimizer_state_dict(model, old[0], options=options), checkpoint_id=tmp_path)
    optimizer, scheduler = build(model, 12, **RUN)
    dcp.load(state := get_optimizer_state_dict(model, optimizer, options=options), checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, optimizer, state, options=options)
    assert_same_weights(train(model, optimizer, scheduler, range(6, 12)), unbroken())


def test_a_loop_that_steps_its_scheduler_up_to_the_checkpoint_is_not_put_ahead():
    model, optimizer, scheduler = resumed()
    for _ in range(6):
        scheduler.step()
    assert_same_weights(train(model, optimizer, scheduler, range(6, 12)), unbroken())


def test_an_update_that_a_scaler_skips_at_the_resume_counts_as_a_step():
    model, optimizer, scheduler = resumed()
    scheduler.step()
    train(model, optimizer, scheduler, [0])
    assert scheduler.last_epoch == 8


def test_start_step_0_keeps_the_moments_and_starts_the_schedule_again():
    model, optimizer, scheduler = resumed(start_step=0)
    assert learning_rates(optimizer) == {"default": 0, "late": 0}
    train(model, optimizer, scheduler, [0])
    assert scheduler.last_epoch == 1 and optimizer.state[model.embed.weight]["step"] == 7


def test_counted_tokens_come_back_too():
    def start():
        return OptimizerFactory(lr=0.1, schedule="linear", total_steps="100 tokens")(model, tokens_per_step=10)

    def step(optimizer, scheduler):
        optimizer.step()
        scheduler.step(tokens=25)

    model = Net()
    step(*(old := start()))
    (new := start())[0].load_state_dict(old[0].state_dict())
    step(*new)
    assert new[1].get_last_lr() == [pytest.approx(0.05)]


@pytest.mark.filterwarnings("ignore:The checkpoint differs")
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"total_steps": 20}, "the schedule of default, late has changed"),
        ({"stop": 12}, "the schedule has ended"),
        ({"schedule": "ReduceLROnPlateau"}, "needs the metrics"),
        ({"before": lambda scheduler: scheduler.scale(0.1)}, "0.0075 was stored"),
    ],
)
def test_where_the_step_alone_could_be_wrong_the_first_update_raises(changes, reason):
    model, optimizer, scheduler = resumed(**changes)
    before = copy.deepcopy(model)
    loss_of(model, batch(0)).backward()
    with pytest.raises(RuntimeError, match=f"{reason}.* start_step"):
        optimizer.step()
    assert_same_weights(model, before)
    scheduler.load_state_dict({"last_epoch": 6, "metrics": []})
    optimizer.step()


@pytest.mark.parametrize("optimizer_first", [True, False])
@pytest.mark.parametrize("stop", [20, 23])
def test_a_step_that_counted_epochs_becomes_one_of_updates(optimizer_first, stop):
    def by_hand(steps):
        for step in steps:
            train(theirs, plain, steps=[step])
            if step % 4 == 3:
                by_epoch.step()

    theirs = Net()
    plain = optim.Adam(theirs.named_parameters(), lr=0.1)
    by_epoch = lr_scheduler.StepLR(plain, 2, 0.5)
    by_hand(range(stop))
    model, schedule = copy.deepcopy(theirs), {"type": "StepLR", "step_size": 2, "gamma": 0.5, "interval": "epoch"}
    pair = OptimizerFactory(lr=0.1, schedule=schedule)(model, steps_per_epoch=4)
    for ours, old in list(zip(pair, (plain, by_epoch)))[:: 1 if optimizer_first else -1]:
        ours.load_state_dict(copy.deepcopy(old.state_dict()))
    by_hand(range(stop, 34))
    assert_same_weights(train(model, *pair, range(stop, 34)), theirs, atol=1e-5)


def test_torchs_plateau_scheduler_is_taken_over_with_its_cuts_its_best_and_its_counts(tmp_path):
    def rates(optimizer, scheduler, metrics):
        return [(scheduler.step(metric), [group["lr"] for group in optimizer.param_groups])[1] for metric in metrics]

    def start():
        groups = {"top": {"match": "head", "lr": 0.01}}
        return build(model, schedule={"type": "ReduceLROnPlateau", **options}, groups=groups)

    model, options = Net(), {"patience": 2, "factor": 0.5, "cooldown": 1, "min_lr": 0.003}
    named = list(model.named_parameters())
    plain = optim.Adam([{"params": named[:-2]}, {"params": named[-2:], "lr": 0.01}], lr=0.1)
    theirs = lr_scheduler.ReduceLROnPlateau(plain, **options)
    rates(plain, theirs, [1.0] + [2.0] * 9)
    optimizer, scheduler = start()
    optimizer.load_state_dict(plain.state_dict())
    scheduler.load_state_dict(theirs.state_dict())
    expected = torch.tensor(rates(plain, theirs, [1.5] * 8))
    found = rates(optimizer, scheduler, [1.5] * 3)
    save_state(tmp_path, optimizer, scheduler)
    load_state(tmp_path, *(again := start()))
    torch.testing.assert_close(torch.tensor(found + rates(*again, [1.5] * 5)), expected)
    with pytest.raises(ValueError, match="does not say how far it has cut the rates"):
        scheduler.load_state_dict({"last_epoch": 3, "best": 1.0})

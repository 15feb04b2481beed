"""Pasted schedulers that read or write more than a group's lr, and torch's handles on a base rate."""

import pickle

import pytest
import transformers
from helpers import Net, build, course, problem, train
from processes import Checks, allow_deepspeed_on_the_cpu, main
from torch import optim
from torch.optim import lr_scheduler

from paramgroups import ConfigError, OptimizerFactory, named_state_dict

pytestmark = pytest.mark.slow

TWO_RATES = {"optimizer": "AdamW", "lr": 0.1, "groups": {"top": {"match": "head", "lr": 0.001}}}
with_deepspeed = Checks("deepspeed", __file__, allow_deepspeed_on_the_cpu, processes=0)


def two_rates_by_hand(**keys_of_top):
    model = Net()
    rest = [*model.embed.parameters(), *model.blocks.parameters()]
    return optim.AdamW([{"params": rest}, {"params": model.head.parameters(), "lr": 0.001, **keys_of_top}], lr=0.1)


def all_values(optimizer, scheduler, steps=12):
    found = []
    for _ in range(steps):
        found += [
            value for group in optimizer.param_groups for value in (group["lr"], group["weight_decay"], *group["betas"])
        ]
        optimizer.step()
        scheduler.step()
    return found


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "target",
    [
        *(lr_scheduler.OneCycleLR, lr_scheduler.ReduceLROnPlateau),
        transformers.optimization.get_cosine_with_min_lr_schedule_with_warmup,
        transformers.optimization.get_polynomial_decay_schedule_with_warmup,
    ],
)
def test_a_sample_of_the_sweep(target):
    import schedulers as sweep

    assert sweep.outcome(target) == "equal"


def test_a_floor_that_transformers_turns_into_a_factor_may_lie_above_a_groups_rate():
    make, by_hand = transformers.optimization.get_cosine_with_min_lr_schedule_with_warmup, two_rates_by_hand()
    pair = build(Net(), 10, **TWO_RATES, schedule={"type": make, "num_warmup_steps": 2, "min_lr": 0.01})
    assert all_values(*pair) == pytest.approx(all_values(by_hand, make(by_hand, 2, 10, min_lr=0.01)))


class Meddling(lr_scheduler.LRScheduler):
    """It spares a group that has a key, and moves other options too."""

    def get_lr(self):
        groups = self.optimizer.param_groups
        for group in groups:
            group.update(weight_decay=0.1 * self.last_epoch, betas=(0.9 - 0.01 * self.last_epoch, group["betas"][1]))
        return [
            base * (1 if group.get("steady") else 0.5**self.last_epoch) for base, group in zip(self.base_lrs, groups)
        ]


@pytest.mark.parametrize("resumes", [False, True])
def test_a_scheduler_reads_and_writes_any_key_of_its_group(resumes):
    groups = {"top": {**TWO_RATES["groups"]["top"], "group_options": {"steady": True}}}
    pair, by_hand = build(Net(), **{**TWO_RATES, "groups": groups}, schedule=Meddling), two_rates_by_hand(steady=True)
    theirs = Meddling(by_hand)
    assert all_values(*pair, 3) == pytest.approx(all_values(by_hand, theirs, 3))
    pair = pickle.loads(pickle.dumps(pair)) if resumes else pair
    assert all_values(*pair, 5) == pytest.approx(all_values(by_hand, theirs, 5))


@with_deepspeed
def deepspeeds_one_cycle_moves_the_betas(folder):
    from deepspeed.runtime.lr_schedules import OneCycle

    options = {"cycle_min_lr": 0.01, "cycle_max_lr": 0.1, "cycle_first_step_size": 4}
    by_hand = optim.AdamW(Net().parameters(), lr=0.1)
    pair = build(Net(), optimizer="AdamW", schedule={"type": OneCycle, **options})
    assert all_values(*pair) == pytest.approx(all_values(by_hand, OneCycle(by_hand, **options)))


class Absolute(lr_scheduler.LRScheduler):
    def get_lr(self):
        return [(self.last_epoch + 1) ** -0.5 for _ in self.base_lrs]


class ByPosition(lr_scheduler.LRScheduler):
    def get_lr(self):
        return [base * 0.5 ** (index + self.last_epoch) for index, base in enumerate(self.base_lrs)]


class Late(lr_scheduler.LRScheduler):
    def get_lr(self):
        if self.last_epoch > 5:
            self.optimizer.param_groups[0]["eps"] = 1e-3
        return self.base_lrs


@pytest.mark.parametrize(
    "schedule, text",
    [
        (Absolute, "Absolute sets absolute rates, so default and top would get the same"),
        (ByPosition, "ByPosition treats groups by their position"),
    ],
)
def test_what_cannot_be_had_is_refused(schedule, text):
    assert text in problem(Net(), 20, **{**TWO_RATES, "schedule": schedule})


def test_what_a_scheduler_begins_to_set_late_arrives():
    assert course(*build(Net(), 20, schedule=Late), 8, "eps") == [1e-8] * 6 + [1e-3] * 2


def test_a_value_that_two_schedules_set_is_told():
    settings = {"schedule": Meddling, "weight_decay_schedule": "linear"}
    with pytest.warns(UserWarning, match="Meddling sets weight_decay, and weight_decay_sch"):
        course(*build(Net(), 20, **{**TWO_RATES, **settings}), 8)


def test_absolute_rates_keep_a_ratio_through_lr_mult():
    optimizer, scheduler = build(Net(), schedule=Absolute, groups={"top": {"match": "head", "lr_mult": 0.1}})
    assert course(optimizer, scheduler, 4, group=1)[-1] == pytest.approx(0.05)


def test_one_cycle_takes_its_rate_from_max_lr():
    by_hand = optim.AdamW(Net().parameters())
    pair = OptimizerFactory(optimizer="AdamW", schedule={"type": "OneCycleLR", "max_lr": 0.3})(Net(), total_steps=12)
    assert all_values(*pair) == pytest.approx(
        all_values(by_hand, lr_scheduler.OneCycleLR(by_hand, 0.3, total_steps=12))
    )


def test_a_rate_that_overflows_names_gamma():
    with pytest.warns(UserWarning, match="schedule.gamma: multiplies the value by 1e3010"):
        _, scheduler = build(Net(), 10_000, schedule={"type": "exponential", "gamma": 2})
    with pytest.raises(ConfigError, match="gamma"):
        scheduler.load_state_dict({"last_epoch": 5000})


class Progress:
    def __init__(self, start_value, end_value):
        pass


@pytest.mark.parametrize(
    "settings, text",
    [
        *(({"schedule": {"type": "cosine", key: 5}}, "Write warmup") for key in ("warmup_steps", "warmup_epochs")),
        *(({"schedule": {"type": "cosine", key: 0.1}}, "Write final_value") for key in ("min_lr", "eta_min")),
        ({"schedule": {"type": Progress, "start_value": 1, "end_value": 0}}, "Progress takes no optimizer"),
        ({"schedule": {"class_path": "StepLR", "init_args": {"step_size": 1}}}, "class_path: Write the class as type"),
        ({"optimizer": {"class_path": "SGD", "init_args": {"lr": 1}}}, "Write these options beside type"),
        ({"optimizer": {"_component_": "torch.optim.SGD"}}, "Write the class as type"),
        ({"optimizer": {"type": "SGD", "params": [{"lr": 1}]}}, "write groups: {NAME"),
        ({"optimizer": {"type": "Adam", "beta2": 0.9}}, "Write betas"),
        ({"grad_clip": 1.0}, "max_grad_norm"),
    ],
    ids=str,
)
def test_other_libraries_spellings_lead_to_ours(settings, text):
    assert text in (found := problem(**settings)) and "warmup_offset" not in found


# The base rate


@pytest.mark.parametrize("how", ["item", "assignment", "product"])
@pytest.mark.parametrize("schedule", ["linear", None])
def test_an_edit_of_base_lrs_acts_as_by_hand_and_is_stored(how, schedule):
    def edited(optimizer, scheduler):
        values = course(optimizer, scheduler, 2)
        if how == "item":
            scheduler.base_lrs[0] = 0.05
        elif how == "product":
            scheduler.base_lrs[0] *= 5
            scheduler.base_lrs[0] *= 0.1
        else:
            scheduler.base_lrs = [0.05, scheduler.base_lrs[1]]
        return [*values, *course(optimizer, scheduler, 3), *scheduler.get_last_lr(), *scheduler.base_lrs]

    by_hand = two_rates_by_hand()
    by_hand.step()
    rules = {"slow": {"match": "head", "lr_mult": 0.01}}  # its torch group comes from the same group of the config
    pair, again = (build(Net(), 10, schedule=schedule, rules=rules) for _ in range(2))
    theirs = lr_scheduler.LambdaLR(by_hand, lambda step: 1 - step / 10 if schedule else 1)
    assert edited(*pair) == pytest.approx(edited(by_hand, theirs))
    for new, old in zip(again, pair):
        new.load_state_dict(old.state_dict())
    assert again[1].get_last_lr() == pytest.approx(theirs.get_last_lr())


def test_edits_that_do_nothing_are_told():
    optimizer, scheduler = build(Net(), 10, schedule="linear")
    with pytest.warns(UserWarning, match="base_lrs=.0.5.*scheduler.scale"):
        scheduler.load_state_dict({**scheduler.state_dict(), "base_lrs": [0.5]})
    state = optimizer.state_dict()
    state["param_groups"][0]["initial_lr"] = 0.5
    optimizer.load_state_dict(state)
    with pytest.warns(UserWarning, match="initial_lr of default was edited.*scheduler.scale"):
        scheduler.step()
    with pytest.raises(ValueError, match="one rate for each"):
        scheduler.base_lrs = [1, 2]


# Another scheduler's step


def moved_job(old_steps, *, loads_scheduler=True, every=1, steps=2):
    """The old run has taken 60 updates. Its scheduler stood at `old_steps`, and ours is stepped once in `every`."""
    model = Net()
    old = optim.Adam(model.parameters(), lr=0.1)
    train(model, old, steps=range(60))
    optimizer, scheduler = build(model, 200, schedule="linear")
    optimizer.load_state_dict(named_state_dict(model, old))
    if loads_scheduler:
        scheduler.load_state_dict({"last_epoch": old_steps, "base_lrs": [0.1]})
    for _ in range(steps):
        train(model, optimizer, steps=range(every))
        scheduler.step()
    return scheduler


@pytest.mark.parametrize("old_steps", [6, 120])  # it counted epochs, or batches with accumulation
def test_a_step_in_another_unit_stops_the_run(old_steps):
    with pytest.raises(RuntimeError, match=f'resumed at step {old_steps}.* at 60.*start_step.*"last_epoch": 60'):
        moved_job(old_steps)


@pytest.mark.parametrize("old_steps, every", [(60, 1), (59, 1), (75, 1), (6, 10)])
def test_skipped_updates_and_a_loop_that_goes_on_stepping_by_epoch_are_no_cause_for_that(old_steps, every):
    assert moved_job(old_steps, every=every, steps=3).last_epoch == old_steps + 3


def test_a_checkpoint_by_hand_without_its_scheduler_must_have_the_schedules_rate():
    with pytest.raises(RuntimeError, match="resumed from step 60.* 0.07 there, and 0.1 was stored.*start_step"):
        moved_job(0, loads_scheduler=False)


test_with_deepspeed = with_deepspeed.as_test()

if __name__ == "__main__":
    main(with_deepspeed)

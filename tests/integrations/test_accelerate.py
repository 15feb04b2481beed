"""Accelerate keeps global state, so the checks run in processes of their own: this file, as a script."""

import copy
import math
from unittest import mock

import engines
import pytest
import torch
import trainers
from accelerate import Accelerator
from accelerate.utils.dataclasses import FP8BackendType
from helpers import Net, assert_same_weights, loss_of
from processes import Checks, main, start_nothing
from trainers import STEPS, TOKENS, plain_loop

from paramgroups import OptimizerFactory, learning_rates, load_state, save_state
from paramgroups.integrations.accelerate import prepare

pytestmark = pytest.mark.slow


in_one, in_two = (Checks(f"in_{count or 1}", __file__, start_nothing, count) for count in (0, 2))


def checks(*variants):
    def register(function):
        for launch in (in_one, in_two):
            (launch.each(*variants) if variants else launch)(function)

    return register


def run(factory, updates, total_steps=STEPS, accumulation=1, load=None, save=None):
    """Gives the model, and the rate that each update used."""
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    model, optimizer, scheduler = prepare(accelerator, Net(), factory, total_steps=total_steps)
    if load:
        accelerator.load_state(load)
    rates = []
    for update in updates:
        for tokens in TOKENS.split(8)[update][accelerator.process_index :: accelerator.num_processes].chunk(
            accumulation
        ):
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, tokens))
                rates += [learning_rates(optimizer)["default"]] * accelerator.sync_gradients
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
    if save:
        accelerator.save_state(save)
        save_state(f"{save}/ours", optimizer, scheduler)
        assert load_state(f"{save}/ours", optimizer, scheduler).step == len(updates)
        accelerator.wait_for_everyone()
    return accelerator.unwrap_model(model), rates


@checks()
def a_skipped_step_does_not_move_the_schedule(folder):
    accelerator = Accelerator(cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu")  # it makes its own only on a GPU
    model, optimizer, scheduler = prepare(
        accelerator,
        Net(),
        OptimizerFactory(optimizer={"type": "Adam", "fused": True}, lr=0.1, schedule="linear"),
        total_steps=4,
    )
    for factor, expected in ((1, 0.075), (torch.inf, 0.075), (1, 0.05)):
        accelerator.backward(loss_of(model, TOKENS) * factor)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        assert scheduler.get_last_lr() == [pytest.approx(expected)]


@checks()
def transformer_engine_may_replace_the_layers(folder):
    """That library needs a GPU. Its stand-in replaces each Linear with a new one, as the real conversion does."""

    def convert(model):
        for parent in list(model.modules()):
            for name, child in parent.named_children():
                if isinstance(child, torch.nn.Linear):
                    setattr(parent, name, copy.deepcopy(child))

    stand_ins = {"convert_model": convert, "is_transformer_engine_available": lambda: True}
    with (
        mock.patch.multiple("accelerate.accelerator", **stand_ins, apply_fp8_autowrap=lambda model, _: model),
        mock.patch.object(Accelerator, "fp8_backend", FP8BackendType.TE),
    ):
        engines.assert_close(run(engines.factory(), range(STEPS))[0].state_dict(), engines.by_hand())


def check_epochs(config, expected, metric=None):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=5)
    loader = accelerator.prepare(torch.utils.data.DataLoader(trainers.ODD_TOKENS, 4))
    sizes = {"total_steps": "4 epochs", "steps_per_epoch": math.ceil(len(loader) / 5)}
    model, optimizer, scheduler = prepare(accelerator, Net(), OptimizerFactory(**config), **sizes)
    rates = []
    for _ in range(4):
        for tokens in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, tokens))
                rates += [learning_rates(optimizer)["default"]] * accelerator.sync_gradients
                optimizer.step()
                scheduler.step(metric)
                optimizer.zero_grad()
    assert rates == [lr for lr in expected for _ in range(3 if accelerator.num_processes == 1 else 2)], rates


@checks(1, 2)
def the_schedule_moves_once_an_update(accumulation, folder):
    _, rates = run(OptimizerFactory(lr=0.1, schedule="linear"), range(4), 4, accumulation)
    assert rates == pytest.approx([0.1, 0.075, 0.05, 0.025]), rates


@checks()
def schedules_by_epoch(folder):
    check_epochs(trainers.BY_EPOCH, [1, 0.75, 0.5, 0.25])
    plateau = {"type": "ReduceLROnPlateau", "patience": 0, "factor": 0.5, "interval": "epoch"}
    check_epochs({"lr": 1, "schedule": plateau}, [1, 1, 0.5, 0.25], metric=1.0)


@checks(*trainers.TOLERANCE)
def it_trains_as_a_plain_loop_and_resumes(kind, folder):
    factory = trainers.factory(kind)
    unbroken, _ = run(factory, range(STEPS))
    assert_same_weights(unbroken, plain_loop(kind), trainers.TOLERANCE[kind])
    for stop in (2, 4):
        run(factory, range(stop), save=(path := f"{folder}/{stop}"))
        assert_same_weights(run(factory, range(stop, STEPS), load=path)[0], unbroken)


@checks()
def clipping_and_freezing_are_as_by_hand(folder):
    engines.assert_close(run(engines.factory(), range(STEPS))[0].state_dict(), engines.by_hand())


test_in_one_process, test_in_two_processes = in_one.as_test(), in_two.as_test()

if __name__ == "__main__":
    main(in_one, in_two)

"""Programs that work on a hand-built optimizer. Each runs twice, with torch's constructor and with the factory."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import Net, assert_same_weights, box, build, set_grads, train
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
KINDS = {
    "AdamW": {"eps": 1e-3},
    "NAdam": {"eps": 1e-3},
    "ASGD": {},
    "Rprop": {},
    "SGD": {"momentum": 0.9, "dampening": 0.5},
    "RMSprop": {"eps": 1e-3},
}


def plain(model, kind="AdamW"):
    return getattr(optim, kind)(model.parameters(), lr=0.01, **KINDS[kind])


def ours(model, kind="AdamW"):
    return build(model, optimizer={"type": kind, **KINDS[kind]}, lr=0.01)[0]


def assert_as_by_hand(program, kind="AdamW", make=Net):
    """`program(model, construct)` trains the model, with optimizers from `construct(model)`."""
    models = make(), make()
    for model, construct in zip(models, (plain, ours)):
        program(model, lambda model: construct(model, kind))  # noqa: B023
    assert_same_weights(*models, atol=2e-6)


def step_at_a_rate_of_zero_on_zeros(model, optimizer):
    (group,) = optimizer.param_groups
    group["lr"], lr = 0.0, group["lr"]
    set_grads(model, 0)
    optimizer.step()
    group["lr"] = lr


@pytest.mark.parametrize("kind", KINDS)
def test_a_distributed_checkpoint_is_loaded_in_place(tmp_path, kind):
    def program(model, construct):
        train(model, first := construct(model))
        dcp.save(get_optimizer_state_dict(model, first), checkpoint_id=(path := tmp_path / str(id(model))))
        model.zero_grad()
        dcp.load(get_optimizer_state_dict(model, second := construct(model)), checkpoint_id=path)
        train(model, second, steps=range(5, 8))
        assert second.state[model.head.bias].get("step", 8) == 8

    assert_as_by_hand(program, kind)


@pytest.mark.parametrize("primer", [step_at_a_rate_of_zero_on_zeros, get_optimizer_state_dict])
def test_a_warm_start_fills_the_state_of_a_priming_step(primer):
    def program(model, construct):
        primer(model, optimizer := construct(model))
        for entry in optimizer.state.values():
            for key, value in {"step": 5, "exp_avg": 0.1, "exp_avg_sq": 0.2}.items():
                entry[key].fill_(value)
        train(model, optimizer, steps=range(3))
        assert optimizer.state[model.head.bias]["step"] == 8

    assert_as_by_hand(program)


@pytest.mark.parametrize("kind", ["AdamW", "NAdam", "SGD"])
def test_a_first_step_at_a_rate_of_zero_on_zeros_counts(kind):
    def program(model, construct):
        step_at_a_rate_of_zero_on_zeros(model, optimizer := construct(model))
        train(model, optimizer)

    assert_as_by_hand(program, kind)


@pytest.mark.parametrize("kind", KINDS)
def test_a_plain_optimizer_goes_on_from_a_state_dict_with_idle_tensors(kind):
    def program(model, construct):
        train(model, first := construct(model), before_step=model.head.zero_grad)
        state_dict = first.state_dict()
        assert len(state_dict["state"]) == len(first.state) == len(list(model.parameters())) - 2
        (second := plain(model, kind)).load_state_dict(state_dict)
        train(model, second, steps=range(5, 8))

    assert_as_by_hand(program, kind)


def test_a_large_tensor_that_waits_adds_nothing_to_a_state_dict():
    model = box(small=(4,), table=(1000, 1000))
    optimizer, _ = build(model, groups={"late": {"match": "table", "frozen_until": 9}})
    set_grads(model, 1)
    optimizer.step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    assert file.tell() < 10_000 and list(optimizer.state) == [model.small]


class Averaging(optim.AdamW):
    """Its step has an effect outside `state`, as a running average of the weights or a collective call has."""

    calls = []

    def step(self, closure=None):
        self.calls.append(self)
        return super().step(closure)


def test_taking_a_state_dict_never_steps_the_class():
    model = Net()
    optimizer, _ = build(model, optimizer=Averaging, groups={"late": {"match": "head", "frozen_until": 9}})
    train(model, optimizer, steps=range(2))
    Averaging.calls.clear()
    optimizer.state_dict()
    assert Averaging.calls == []
    assert "head.bias" in get_optimizer_state_dict(model, optimizer)["state"]
    assert optimizer not in Averaging.calls and model.head.bias not in optimizer.state


def test_a_state_dict_loads_after_its_state_was_grown_with_the_table():
    def program(model, construct):
        train(model, first := construct(model))
        saved = copy.deepcopy(first.state_dict())
        for key in ("exp_avg", "exp_avg_sq"):
            saved["state"][0][key] = nn.functional.pad(saved["state"][0][key], (0, 0, 0, 2))
        model.embed.weight = nn.Parameter(nn.functional.pad(model.embed.weight.detach(), (0, 0, 0, 2)))
        (second := construct(model)).load_state_dict(saved)
        train(model, second, steps=range(5, 8))

    assert_as_by_hand(program)


@pytest.mark.parametrize("kind", KINDS)
def test_loading_the_live_groups_without_state_is_a_reset(kind):
    def program(model, construct):
        train(model, optimizer := construct(model))
        optimizer.load_state_dict({"state": {}, "param_groups": optimizer.param_groups})
        assert not optimizer.state
        train(model, optimizer, steps=range(5, 8))

    assert_as_by_hand(program, kind)


def test_a_rollback_in_inference_mode():
    def program(model, construct):
        train(model, optimizer := construct(model))
        saved = copy.deepcopy(optimizer.state_dict())
        train(model, optimizer, steps=range(5, 7))
        with torch.inference_mode():
            optimizer.load_state_dict(saved)
        train(model, optimizer, steps=range(5, 8))

    assert_as_by_hand(program)


@pytest.mark.parametrize("kind", ["AdamW", "NAdam", "RMSprop"])
def test_an_integer_tensor_as_the_count(kind):
    def program(model, construct):
        train(model, optimizer := construct(model))
        for entry in optimizer.state.values():
            entry["step"] = entry["step"].long()
        train(model, optimizer, steps=range(5, 8))

    assert_as_by_hand(program, kind)


def test_only_a_kernel_that_the_user_chose_is_in_groups_and_state_dicts():
    for option, expected in [({}, None), ({"fused": True}, True)]:
        optimizer, _ = build(model := Net(), optimizer={"type": "AdamW", **option})
        train(model, optimizer)
        for (group,) in (optimizer.param_groups, optimizer.state_dict()["param_groups"]):
            assert (group["fused"], group["foreach"]) == (expected, None)


def test_sgd_on_our_groups_moves_bfloat16_weights():
    model = box(weight=(64, 64)).bfloat16()
    optimizer = optim.SGD(build(model, optimizer="Adam", lr=0.5)[0].param_groups)
    set_grads(model, 1)
    optimizer.step()
    assert model.weight.eq(0.5).all()


def test_a_plain_optimizer_in_channels_last_goes_on_from_our_state_dict():
    def convolution():
        torch.manual_seed(0)
        return nn.Conv2d(3, 4, 3)

    def program(model, construct):
        def fit(optimizer):
            for images in torch.arange(3 * 3 * 25.0).sin().view(3, 1, 3, 5, 5):
                optimizer.zero_grad()
                model(images).square().mean().backward()
                optimizer.step()

        fit(first := construct(model))
        (second := plain(model.to(memory_format=torch.channels_last))).load_state_dict(first.state_dict())
        fit(second)

    assert_as_by_hand(program, make=convolution)

"""A tensor that gets gradients and that nobody trains stops the run. One that somebody else trains does not."""

import copy
import gc
import weakref

import pytest
import torch
from helpers import Net, assert_same_weights, batch, build, loss_of, python, train
from torch import nn, optim

from paramgroups import OptimizerFactory

REMEDY = "no optimizer trains them.* factory.refresh"
FROZEN_EMBED = {"embed": {"match": "embed", "frozen": True}}


def with_frozen_table():
    model = Net()
    model.embed.requires_grad_(False)
    return model


CHANGES = {
    "unfrozen": (lambda model: model.embed.requires_grad_(True), "embed.weight"),
    "a new head": (lambda model: setattr(model, "head", nn.Linear(8, 10)), "head.weight, head.bias"),
    "a copied head": (lambda model: setattr(model, "head", copy.deepcopy(model.head)), "head.weight, head.bias"),
    "added": (lambda model: model.blocks.append(nn.Linear(8, 8)), "blocks.2.weight"),
    "assigned": (lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True), "blocks.0.norm"),
    "normalised": (lambda model: nn.utils.parametrizations.weight_norm(model.head), "head.parametrizations"),
}


@pytest.mark.parametrize("at", range(6))
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed_within_five_updates_and_refresh_mends_it(change, at):
    model, factory = with_frozen_table(), OptimizerFactory(lr=0.1)
    train(model, *(pair := factory(model)), range(at))
    CHANGES[change][0](model)
    with pytest.raises(RuntimeError, match=f"^{CHANGES[change][1]}.*{REMEDY}"):
        train(model, *pair, range(5))
    factory.refresh(model, *pair)
    before = copy.deepcopy(model.state_dict())
    train(model, *pair, range(10))
    assert not any(torch.equal(before[name], own) for name, own in model.named_parameters() if own.requires_grad)


def test_what_the_config_has_frozen_and_the_loop_unfreezes_later():
    model = Net()
    train(model, *(pair := build(model, groups=FROZEN_EMBED)))
    with pytest.raises(RuntimeError, match=REMEDY):
        train(model.requires_grad_(True), *pair)


def test_a_bare_tensor_of_a_mapping():
    tensors = {"a": nn.Parameter(torch.ones(1)), "b": nn.Parameter(torch.ones(1), requires_grad=False)}
    optimizer, _ = build(dict(tensors))
    optimizer.step()
    tensors["b"].requires_grad_(True).sum().backward()
    with pytest.raises(RuntimeError, match=f"^b .*{REMEDY}"):
        for _ in range(5):
            optimizer.step()


def test_a_module_that_was_made_long_before_it_is_added_is_found_in_the_end():
    model, layer = Net(), nn.Linear(8, 8)
    train(model, *(pair := build(model)))
    model.blocks.append(layer)
    with pytest.raises(RuntimeError, match=f"blocks.2.weight.*{REMEDY}"):
        train(model, *pair, range(1024))


def test_a_loop_that_switches_the_whole_model_on_before_each_pass_leaves_the_config_in_force():
    model, expected = Net(), with_frozen_table()
    pair = build(model, groups=FROZEN_EMBED)
    for step in range(12):
        train(model.requires_grad_(True), *pair, [step])
    assert_same_weights(model, train(expected, optim.Adam(expected.parameters(), lr=0.1), steps=range(12)), atol=1e-5)


def test_another_optimizer_may_train_it_however_late_that_begins():
    model = with_frozen_table()
    pair, other = build(model), optim.SGD(model.embed.parameters(), lr=0.1)
    train(model.requires_grad_(True), *pair, range(20))
    assert not torch.equal(train(model, [pair[0], other]).embed.weight, Net().embed.weight)


def test_so_may_code_without_an_optimizer():
    model = with_frozen_table()
    pair, weight = build(model), model.embed.weight
    train(model.requires_grad_(True), *pair, range(20), before_step=lambda: weight.data.sub_(weight.grad))
    assert not torch.equal(weight, Net().embed.weight)


def test_groups_that_were_left_out_added_or_replaced_by_hand_are_the_users_business():
    model = with_frozen_table()
    optimizer, scheduler = OptimizerFactory(lr=0.1, groups={"top": {"match": "head"}})(model, only="top")
    optimizer.add_param_group({"params": model.embed.requires_grad_(True).weight})
    model.head.weight = optimizer.param_groups[0]["params"][0] = nn.Parameter(torch.zeros(10, 8))
    assert train(model, optimizer, scheduler, range(20)).head.weight.any()


def test_a_saliency_map_between_two_updates_is_no_change():
    model = with_frozen_table()
    pair = build(model)
    for step in range(12):
        loss_of(model.requires_grad_(True), batch(0)).backward()
        model.embed.requires_grad_(False)
        train(model, *pair, [step])
    assert torch.equal(model.embed.weight, Net().embed.weight)


def test_the_optimizer_keeps_no_frozen_module_alive():
    model = with_frozen_table()
    train(model, *(pair := build(model)))
    table = weakref.ref(model.embed.weight)
    del model.embed
    gc.collect()
    pair[0].step()
    assert table() is None


@pytest.mark.slow
def test_a_script_that_keeps_its_model_in_a_global_exits_without_a_traceback():
    script = """
import torch, paramgroups
model = torch.nn.Sequential(torch.nn.Linear(1, 1))
factory = lambda: paramgroups.OptimizerFactory(lr=1)  # a function keeps the script's names alive until late in the exit
optimizer, scheduler = factory()(model)
optimizer.step()
print("done")
"""
    assert python("-c", script) == "done\n"  # it also looks at stderr

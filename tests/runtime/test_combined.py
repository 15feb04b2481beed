import copy
import pickle

import pytest
import third_party
import torch
from helpers import MUON, Net, assert_same_weights, batch, box, build, by_name, loss_of, problem, set_grads, train
from torch import nn, optim
from torch.optim import lr_scheduler

from paramgroups import CombinedOptimizer, ConfigError, OptimizerFactory, learning_rates

WSD = {"type": "linear", "warmup": 2, "decay": 4}


def wsd(step):
    return min(step / 2, 1, (8 - step) / 4)


def muon_by_hand(model):
    hidden = [block.fc.weight for block in model.blocks]
    rest = [parameter for parameter in model.parameters() if parameter not in set(hidden)]
    return [optim.AdamW(rest, lr=0.1, fused=True), optim.Muon(hidden, lr=0.02)]


def muon(model, **more):
    return build(model, 8, optimizer="AdamW", groups=MUON, **more)


def test_muon_beside_adamw_equals_the_two_by_hand():
    ours, theirs = Net(), Net()
    optimizer, scheduler = muon(ours, schedule=WSD)
    assert type(optimizer) is CombinedOptimizer and isinstance(optimizer, optim.Optimizer)
    plain = muon_by_hand(theirs)
    train(theirs, plain, [lr_scheduler.LambdaLR(each, wsd) for each in plain], range(8))
    assert_same_weights(train(ours, optimizer, scheduler, range(8)), theirs)
    assert set(optimizer.state) == set(ours.parameters())
    assert sorted(optimizer.state_dict()["state"]) == list(range(11))


def test_sparse_adam_beside_adam():
    ours, theirs = Net(sparse=True), Net(sparse=True)
    optimizer, _ = build(ours, groups={"tables": {"match": {"role": "embedding"}, "optimizer": "SparseAdam"}})
    table, *rest = theirs.parameters()
    train(theirs, [optim.SparseAdam([table], lr=0.1), optim.Adam(rest, lr=0.1, fused=True)])
    assert_same_weights(train(ours, optimizer), theirs)


@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 5),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=10),
        lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.05, step_size_up=2),
    ],
)
def test_any_torch_scheduler_on_top(make):
    ours, theirs = Net(), Net()
    optimizer, plain = muon(ours)[0], muon_by_hand(theirs)
    assert_same_weights(train(ours, optimizer, make(optimizer)), train(theirs, plain, list(map(make, plain))))


@pytest.mark.parametrize("after_a_load", [False, True])
@pytest.mark.parametrize("groups", [MUON, {"hidden": {"match": {"role": "hidden"}}}])
def test_an_edit_of_a_rate_reaches_the_weights(after_a_load, groups):
    model = Net()
    optimizer, scheduler = build(model, groups=groups)
    train(model, optimizer, scheduler)
    if after_a_load:
        optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[1]["lr"] = 0.0
    before = copy.deepcopy(model)
    train(model, optimizer, scheduler)
    assert torch.equal(model.blocks[0].fc.weight, before.blocks[0].fc.weight)
    assert not torch.equal(model.head.weight, before.head.weight)


def test_the_closure_and_the_hooks_run_once():
    model, calls = Net(), []
    optimizer, _ = muon(model)
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))

    def closure():
        calls.append("closure")
        loss = loss_of(model, batch(0))
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == loss_of(Net(), batch(0))
    assert calls == ["closure", "hook"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("groups", [MUON, {}])
def test_a_copy_clips_holds_and_schedules_as_the_original(clone, groups):
    model = Net()
    held = {"late": {"match": "embed", "frozen_until": 4}}
    run = (model, *build(model, 8, schedule=WSD, max_grad_norm=0.1, groups={**groups, **held}))
    train(*run, range(2))
    copied = clone(run)
    assert type(copied[1]) is type(run[1])
    assert_same_weights(train(*copied, range(2, 8)), train(*run, range(2, 8)))


def test_grad_scaler_with_an_idle_class():
    model, scaler = box(a=(1,), b=(1,)), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer, _ = build(model, optimizer="SGD", groups={"b": {"match": "b", "optimizer": "Adam"}})
    for loss, scale in ((model.a.sum(), 1024), (model.a.sum() + model.b.sum() * torch.inf, 512)):
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (model.a.item(), model.b.item(), scaler.get_scale()) == (pytest.approx(0.9), 1, scale)


@pytest.mark.parametrize(
    "block",
    [
        {"type": "third_party.Sign"},
        {"type": "third_party.ExactKeys", "use_sign": True},
        {"type": "third_party.FlatSorted"},
    ],
)
def test_third_party_classes(block):
    ours, theirs = Net(), Net()
    groups = {"odd": {"match": lambda name, _: name.startswith("blocks"), "optimizer": block}}
    optimizer, _ = build(ours, groups=groups, rules={"same": {"match": "blocks.1", "lr_mult": 1}})
    for group in optimizer.param_groups:
        assert [id(ours.get_parameter(name)) for name in group["param_names"]] == list(map(id, group["params"]))
    rest = [*theirs.embed.parameters(), *theirs.head.parameters()]
    train(theirs, [third_party.Sign(theirs.blocks.parameters()), optim.Adam(rest, lr=0.1, fused=True)])
    assert_same_weights(train(ours, optimizer), theirs)
    tensors = OptimizerFactory(lr=1, groups=groups).plan(ours).to_dict()["tensors"]
    assert tensors["blocks.0.fc.bias"]["optimizer"] == block["type"].split(".")[1]


def test_two_classes_of_one_name_and_options_behind_kwargs():
    groups = {"head": {"match": "head", "optimizer": {"type": third_party.AdamW, "momentum": 0.5}}}
    assert set(by_name(build(Net(), optimizer="AdamW", groups=groups)[0], "optimizer").values()) == {
        "AdamW",
        "third_party.AdamW",
    }
    assert 'Did you mean "momentum"?' in problem(optimizer={"type": third_party.AdamW, "momentun": 0.5})


@pytest.mark.parametrize(
    ("sparse", "settings", "text"),
    [
        (True, {"optimizer": "AdamW"}, "AdamW cannot take the sparse gradients of: embed.weight"),
        (True, {"optimizer": "SGD", "weight_decay": 0.1}, "cannot add weight decay to the sparse gradients of: embed"),
        (True, {"optimizer": "SparseAdam"}, "dense ones: blocks.0.norm.weight"),
        (
            False,
            {"groups": {"x": {"match": "head", "optimizer": "LBFGS"}}},
            "groups.x.optimizer: LBFGS runs the closure",
        ),
        (False, {"optimizer": "LBFGS", "groups": {"x": {"match": "head"}}}, "LBFGS takes one torch group"),
        (False, {"optimizer": "third_party.ExactKeys"}, "ExactKeys refused"),
        (
            False,
            {"optimizer": "third_party.Sign", "groups": {"x": {"match": "head", "optimizer": {"scale": 2}}}},
            "keeps one scale",
        ),
    ],
)
def test_what_a_class_cannot_take_fails_at_build_time(sparse, settings, text):
    assert text in problem(Net(sparse), **settings)


@pytest.mark.parametrize("groups", [MUON, {}])
def test_an_added_group_is_stepped_clipped_and_joins_the_schedule(groups):
    model, extra = Net(), box(w=(4,))
    optimizer, scheduler = build(model, 4, optimizer="SGD", schedule="linear", max_grad_norm=1, groups=groups)
    train(model, optimizer, scheduler, range(2))
    optimizer.zero_grad()
    optimizer.add_param_group({"params": extra.parameters(), "lr": 0.5})
    set_grads(extra, 3)
    optimizer.step()
    scheduler.step()
    assert extra.w.tolist() == pytest.approx([1 - 0.5 * 0.5] * 4)
    assert learning_rates(optimizer)["added"] == 0.25


def test_an_added_group_names_its_class():
    optimizer, _ = muon(Net())
    matrix, vector = nn.Linear(2, 2, bias=False), box(w=(1,))
    optimizer.add_param_group({"params": matrix.named_parameters("extra"), "optimizer": "Muon", "name": "m"})
    optimizer.add_param_group({"params": vector.w, "optimizer": optim.SGD, "lr": 0.5})
    set_grads(matrix, 1)
    set_grads(vector, 1)
    optimizer.step()
    assert "momentum_buffer" in optimizer.state[matrix.weight] and vector.w.item() == 0.5
    assert by_name(optimizer, "name")["extra.weight"] == "m"


@pytest.mark.parametrize(
    ("group", "text"),
    [
        ({"lr": -1}, "lr: found -1"),
        ({"betas": (2.0, 0.9)}, "Invalid beta"),
        ({"name": "default"}, "already"),
        ({"optimizer": "Muon"}, "2-D tensors only"),
        ({"optimizer": "LBFGS"}, "one group only"),
        ({"params": "head"}, "more than one parameter group"),
    ],
)
def test_a_bad_added_group_changes_nothing(group, text):
    model = Net()
    optimizer, _ = muon(model)
    with pytest.raises(ConfigError, match=text):
        optimizer.add_param_group({**group, "params": model.head.bias if "params" in group else box(w=(1,)).w})
    assert len(optimizer.param_groups) == 2

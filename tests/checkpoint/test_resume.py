import copy
import importlib.util
import io
import sys
import types

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.distributed.checkpoint.state_dict as dcp_functions
from helpers import MUON, NO_DECAY, Net, assert_same_weights, box, build, course, set_grads, train
from pytest import approx
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.optim import lr_scheduler

from paramgroups import OptimizerFactory, learning_rates


def stored(*stateful):
    torch.save([item.state_dict() for item in stateful], file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def carry_over(old, new, path, flatten, functions=dcp_functions):
    """By a distributed checkpoint. Each run is a model, an optimizer and a scheduler."""
    options = functions.StateDictOptions(flatten_optimizer_state_dict=flatten)

    def state_of(model, optimizer, scheduler):
        moments = functions.get_optimizer_state_dict(model, optimizer, options=options)
        return {"optimizer": moments, "scheduler": scheduler.state_dict()}

    dcp.save(state_of(*old), checkpoint_id=path)
    dcp.load(state := state_of(*new), checkpoint_id=path)
    functions.set_optimizer_state_dict(new[0], new[1], state["optimizer"], options=options)
    new[2].load_state_dict(state["scheduler"])


def stepped(model, **settings):
    optimizer, _ = build(model, **settings)
    for index, parameter in enumerate(model.parameters()):
        parameter.grad = torch.full_like(parameter, index + 1)
    optimizer.step()
    return optimizer


def test_state_follows_the_name_and_not_the_position():
    (state,) = stored(stepped(box(x=(1,), y=(1,))))
    model = box(y=(1,), x=(1,))
    optimizer, _ = build(model, groups={"other": {"match": "x"}})
    optimizer.load_state_dict(state)
    assert [optimizer.state[parameter]["exp_avg"].item() for parameter in (model.x, model.y)] == approx([0.1, 0.2])
    assert [(group["name"], group["param_names"]) for group in optimizer.param_groups] == [
        ("default", ["y"]),
        ("other", ["x"]),
    ]
    state["state"][0]["exp_avg"].zero_()
    assert optimizer.state[model.x]["exp_avg"].item() != 0


@pytest.mark.parametrize("kind", ["Adam", "SGD", "Adafactor"])
def test_a_changed_shape_fails_by_name_and_changes_nothing(kind):
    (state,) = stored(stepped(box(x=(1,), y=(2, 2)), optimizer=kind, lr=0.5))
    optimizer, _ = build(box(y=(3, 2), x=(1,)), optimizer=kind)
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match=r"y has the shape \(3, 2\), but its state is for \(2, 2\)"):
        optimizer.load_state_dict(state)
    assert optimizer.state_dict() == before


def test_a_tied_tensor_is_found_under_any_name():
    shared = nn.Parameter(torch.ones(1))
    optimizer, _ = build(box(b=shared, a=shared))
    assert optimizer.load_state_dict(stepped(box(a=shared, b=shared)).state_dict()).new == []
    assert optimizer.state[shared]["step"] == 1


def test_a_tensor_that_moved_to_another_class_starts_afresh():
    model = box(x=(1,), y=(1,))
    optimizer, _ = build(model, groups={"moved": {"match": "y", "optimizer": "NAdam"}})
    with pytest.warns(UserWarning, match="moved: optimizer Adam -> NAdam"):
        report = optimizer.load_state_dict(stepped(box(x=(1,), y=(1,))).state_dict())
    assert report.new == ["y"] and set(optimizer.state) == {model.x}


@pytest.mark.parametrize("scheduler_first", [False, True])
@pytest.mark.parametrize(
    "schedule",
    [
        {"type": "exponential", "gamma": 0.5, "every": 2, "staircase": True},
        {"type": "StepLR", "step_size": 2, "gamma": 0.5},
    ],
)
def test_a_new_lr_wins_and_the_moments_are_kept(scheduler_first, schedule):
    model = Net()
    old = build(model, schedule=schedule)
    train(model, *old, range(4))
    new = build(model, lr=0.01, schedule=schedule)
    with pytest.warns(UserWarning, match=r"default: lr 0.1 -> 0.01"):
        for target, state in list(zip(new, stored(*old)))[:: -1 if scheduler_first else 1]:
            target.load_state_dict(state)
    assert course(*new, 3) == approx([0.0025, 0.0025, 0.00125])
    assert torch.equal(new[0].state[model.head.bias]["exp_avg"], old[0].state[model.head.bias]["exp_avg"])


def test_other_changed_values_win_and_hand_edits_stay():
    old = build(Net(), 10, optimizer={"eps": 1e-3}, schedule="linear")
    course(*old, 5)
    old[0].param_groups[0]["weight_decay"] = 0.25
    optimizer, _ = build(Net(), optimizer={"eps": 1e-4}, max_grad_norm=2)
    with pytest.warns(UserWarning, match="taken from the config"):
        report = optimizer.load_state_dict(old[0].state_dict())
    assert [line.split()[1] for line in report.changed] == ["eps", "schedule", "max_grad_norm"]
    assert [optimizer.param_groups[0][key] for key in ("lr", "eps", "weight_decay")] == [0.1, 1e-4, 0.25]


CONFIGS = {
    "one": {"optimizer": "AdamW", "rules": NO_DECAY},
    "combined": {"groups": MUON, "max_grad_norm": 0.1},
    "held": {
        "groups": {"late": {"match": "embed", "frozen_until": 3}},
        "weight_decay": 0.1,
        "weight_decay_schedule": "linear",
    },
    "adagrad": {"optimizer": "Adagrad", "groups": MUON},
    "third_party": {"optimizer": "third_party.Sign"},
    "own_state_dict": {"optimizer": "third_party.Counting"},
    "own_state_dict_combined": {"optimizer": "third_party.Counting", "groups": MUON},
    "tensor_lr": {"lr": torch.tensor(0.1)},
}


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("stop", [0, 2, 3, 4])
@pytest.mark.parametrize("order", ["optimizer first", "scheduler first", "start_step"])
def test_a_resumed_run_equals_an_unbroken_one_in_any_order(config, stop, order):
    factory = OptimizerFactory(
        **{"lr": 0.1, **CONFIGS[config]}, schedule={"type": "cosine", "warmup": 3}, total_steps=8
    )
    model = Net()
    old = factory(model)
    resumed = copy.deepcopy(train(model, *old, range(stop)))
    new = factory(resumed, start_step=stop if order == "start_step" else 0)
    loads = list(zip(new, stored(*old)))
    for target, state in {"optimizer first": loads, "scheduler first": loads[::-1], "start_step": loads[:1]}[order]:
        target.load_state_dict(state)
    assert_same_weights(train(resumed, *new, range(stop, 8)), train(model, *old, range(stop, 8)))


@pytest.mark.parametrize("groups", [{}, MUON])
@pytest.mark.parametrize("scheduler_first", [False, True])
@pytest.mark.parametrize(
    "make", [lambda o: lr_scheduler.StepLR(o, 2), lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=9)]
)
def test_under_a_scheduler_that_is_not_ours(groups, scheduler_first, make):
    def start(model):
        optimizer, _ = build(model, groups=groups)
        return optimizer, make(optimizer)

    model = Net()
    old = start(model)
    resumed = copy.deepcopy(train(model, *old, range(3)))
    new = start(resumed)
    for target, state in list(zip(new, stored(*old)))[:: -1 if scheduler_first else 1]:
        target.load_state_dict(state)
    assert_same_weights(train(resumed, *new), train(model, *old))


def test_under_another_scheduler_a_new_lr_scales_the_stored_one():
    model = Net()
    old, new = build(model)[0], build(model, lr=0.01)[0]
    train(model, old, lr_scheduler.StepLR(old, 2, 0.5), range(4))
    with pytest.warns(UserWarning, match="lr 0.1 -> 0.01"):
        new.load_state_dict(old.state_dict())
    assert learning_rates(new) == approx({"default": 0.0025})


def test_a_hand_written_runs_checkpoint_loads_where_it_fits():
    model = Net()
    plain = optim.AdamW(model.parameters(), lr=0.1, fused=True)
    old = (plain, lr_scheduler.LambdaLR(plain, lambda step: 1 - step / 16))
    resumed = copy.deepcopy(train(model, *old))
    new = build(resumed, 16, optimizer="AdamW", schedule="linear")
    with pytest.warns(UserWarning, match="by position.* embed.weight, blocks.0.norm.weight.*named_state_dict"):
        for target, state in zip(new, stored(*old)):
            target.load_state_dict(state)
    assert_same_weights(train(resumed, *new), train(model, *old))


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (
            lambda model: optim.Adam([{"params": [p]} for p in model.parameters()]),
            "no parameter names.*11 group.*named_state_dict",
        ),
        (lambda model: optim.Adam(list(model.parameters())[::-1]), "embed.weight has the shape.*named_state_dict"),
        (lambda model: optim.SGD(model.parameters(), momentum=0.9), "saved from a class without"),
        (lambda model: optim.Adam(model.blocks[0].fc.named_parameters("module")), "none of this optimizer's"),
    ],
)
def test_a_plain_checkpoint_that_does_not_fit_says_why(make, text):
    model = Net()
    train(model, plain := make(model))
    with pytest.raises(ValueError, match=text):
        build(model)[0].load_state_dict(plain.state_dict())


@pytest.mark.parametrize("state", [None, {}, {"state": {}, "param_groups": [{}]}, {"last_epoch": 1}])
def test_what_is_no_state_dict(state):
    with pytest.raises(ValueError, match="no optimizer's state dict"):
        build(Net())[0].load_state_dict(state)


def test_state_takes_its_parameters_layout_and_follows_a_cast():
    source, target = nn.Conv2d(3, 4, 2), nn.Conv2d(3, 4, 2).to(torch.float64, memory_format=torch.channels_last)
    old, new = build(source)[0], build(target)[0]
    source(torch.randn(1, 3, 4, 4)).square().sum().backward()
    old.step()
    new.load_state_dict(old.state_dict())
    moment = new.state[target.weight]["exp_avg"]
    assert moment.stride() == target.weight.stride() and torch.equal(
        moment, old.state[source.weight]["exp_avg"].double()
    )


def test_load_hooks_run_once():
    for kind in ("Adam", "third_party.Counting"):
        optimizer, calls = stepped(box(x=(1,)), optimizer=kind), []
        optimizer.register_load_state_dict_pre_hook(lambda *_, calls=calls: calls.append("pre"))
        optimizer.register_load_state_dict_post_hook(lambda *_, calls=calls: calls.append("post"))
        optimizer.load_state_dict(state_dict=optimizer.state_dict())
        assert calls == ["pre", "post"]


def test_a_class_whose_own_load_fails_leaves_all_as_it_was():
    optimizer = stepped(box(x=(1,)), optimizer="third_party.Counting")
    state = copy.deepcopy(optimizer.state_dict())
    del state["calls"]
    state["param_groups"][0]["lr"], state["state"][0]["count"] = 5.0, 99
    with pytest.raises(KeyError):
        optimizer.load_state_dict(state)
    assert optimizer.param_groups[0]["lr"] == 0.1 and optimizer.state_dict()["state"][0]["count"] == 1


def test_no_group_is_empty_and_distributed_get_and_set_keep_the_state():
    model = nn.Linear(2, 2, bias=False)
    optimizer, fresh = stepped(model, rules=NO_DECAY), build(model, rules=NO_DECAY)[0]
    model.zero_grad()
    assert len(optimizer.param_groups) == 1
    set_optimizer_state_dict(model, fresh, get_optimizer_state_dict(model, optimizer))
    torch.testing.assert_close(fresh.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("stop", [0, 2, 4])
@pytest.mark.parametrize("kind", ["AdamW", "Adagrad", "SGD"])
def test_distributed_checkpoints_with_tensors_that_have_no_state_yet(tmp_path, flatten, stop, kind):
    groups = {
        **MUON,
        "table": {"match": "embed", "optimizer": "SparseAdam"},
        "late": {"match": "head", "frozen_until": 3},
    }

    def start(model):
        model.unused = nn.Parameter(torch.ones(1))
        return (model, *build(model, 8, optimizer=kind, schedule="linear", groups=groups))

    old, unbroken = start(Net(sparse=True)), train(*start(Net(sparse=True)), range(8))
    new = start(copy.deepcopy(train(*old, range(stop))))
    carry_over(old, new, tmp_path, flatten)
    assert_same_weights(train(*new, range(stop, 8)), unbroken)
    assert_same_weights(train(*old, range(stop, 8)), unbroken)


TORCHTITAN = "torchtitan.components.optimizer.utils"


@pytest.fixture
def own_copy(monkeypatch):
    """torch's checkpoint functions in the module where torchtitan keeps its copy of them."""
    spec = importlib.util.spec_from_file_location(TORCHTITAN, dcp_functions.__file__)
    monkeypatch.setitem(sys.modules, TORCHTITAN, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("leftover_gradients", [False, True])
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("stop", [2, 4])
def test_a_copy_of_the_checkpoint_functions_around_a_thaw(tmp_path, own_copy, stop, flatten, leftover_gradients):

    def start(model):
        return (model, *build(model, 8, schedule="linear", groups={"late": {"match": "head", "frozen_until": 3}}))

    old = start(Net())
    new = start(copy.deepcopy(train(*old, range(stop))))
    if leftover_gradients:  # with which torch takes no dummy step
        set_grads(new[0], 1)
    carry_over(old, new, tmp_path / "saved", flatten, own_copy)
    assert_same_weights(train(*new, range(stop, 8)), train(*start(Net()), range(8)))


@pytest.mark.parametrize("stop", [0, 2])
def test_a_state_dict_that_was_handed_out_keeps_its_entries(stop):
    optimizer, scheduler = build(model := Net(), groups={"late": {"match": "head", "frozen_until": 3}})
    train(model, optimizer, scheduler, range(stop))
    handed_out = get_optimizer_state_dict(model, optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, scheduler, range(stop, 5))
    keys = [set(entry) for entry in handed_out["state"].values()]
    assert keys == [{"step", "exp_avg", "exp_avg_sq"}] * len(list(model.parameters()))


def test_lbfgs_refuses_a_history_over_other_tensors():
    model = box(x=(1,), y=(1,))
    optimizer, _ = build(model, optimizer="LBFGS")
    set_grads(model, 1)
    optimizer.step(lambda: model.x.sum())
    build(model, optimizer="LBFGS")[0].load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="one history"):
        build(box(y=(1,), x=(1,)), optimizer="LBFGS")[0].load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("edited", [0, 1])
def test_an_edit_of_one_group_does_not_spread_when_groups_are_merged(edited):
    old = stepped(box(x=(1,), y=(1,)), groups={"other": {"match": "y"}})
    old.param_groups[edited]["lr"] = 0.0
    optimizer, _ = build(box(x=(1,), y=(1,)))
    with pytest.warns(UserWarning, match=r"default: lr 0.\d in default, 0.\d in other -> 0.1"):
        optimizer.load_state_dict(old.state_dict())
    assert learning_rates(optimizer) == {"default": 0.1}


@pytest.mark.parametrize("built_first", [True, False])
def test_another_order_of_groups_is_told_under_a_scheduler_that_goes_by_position(built_first):
    groups = {"x": {"match": "x"}, "y": {"match": "y", "lr": 1}}
    old, new = (build(box(x=(1,), y=(1,)), groups=own)[0] for own in (groups, dict(reversed(groups.items()))))
    new.load_state_dict(old.state_dict())
    for optimizer in (old, new) if built_first else (old,):
        lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    tells, kind = (pytest.raises, ValueError) if built_first else (pytest.warns, UserWarning)
    with tells(kind, match=r"\[x, y\] -> \[y, x\].*by position"):
        new.load_state_dict(old.state_dict())


@pytest.mark.parametrize(
    ("kind", "option", "key"),
    [
        ("Adam", "amsgrad", "max_exp_avg_sq"),
        ("RMSprop", "momentum", "momentum_buffer"),
        ("RMSprop", "centered", "grad_avg"),
    ],
)
def test_an_option_that_is_switched_on_starts_its_state_at_zero(kind, option, key):
    value, theirs = 0.5 if option == "momentum" else True, Net()
    train(theirs, plain := getattr(optim, kind)(theirs.named_parameters(), lr=0.01))
    optimizer, _ = build(ours := copy.deepcopy(theirs), optimizer={"type": kind, option: value}, lr=0.01)
    with pytest.warns(UserWarning, match=f"{option} .* -> {value}"):
        optimizer.load_state_dict(plain.state_dict())
    plain.param_groups[0][option] = value
    for parameter, entry in plain.state.items():
        entry[key] = torch.zeros_like(parameter)
    assert_same_weights(train(ours, optimizer), train(theirs, plain), atol=1e-5)


def test_an_entry_that_comes_empty_is_warned_of_but_reading_the_state_makes_none():
    optimizer, _ = build(model := box(x=(1,), y=(1,)))
    model.x.grad = torch.ones(1)
    optimizer.step()
    assert optimizer.state[model.y] == {}
    optimizer.load_state_dict(state := optimizer.state_dict())
    state["state"][0] = {}
    with pytest.warns(UserWarning, match="starting afresh: x$"):
        optimizer.load_state_dict(state)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("stop", [1, 3])
def test_a_distributed_checkpoint_keeps_scales_zero_gradients_and_momentum_that_warms_up(tmp_path, flatten, stop):
    warming = {
        "match": "head",
        "optimizer": {"type": "SGD", "momentum": 0.9},
        "momentum_schedule": {"type": "constant", "warmup": 2},
    }

    def start(model):
        return (model, *build(model, 8, schedule={"type": "linear", "warmup": 2}, groups={"head": warming}))

    old = start(Net())
    old[2].scale(0.5, "head")
    train(*old, [0], before_step=lambda: old[0].embed.weight.grad.zero_())  # as LoRA's first matrix begins
    new = start(copy.deepcopy(train(*old, range(1, stop))))
    carry_over(old, new, tmp_path, flatten)
    assert_same_weights(train(*new, range(stop, 8)), train(*old, range(stop, 8)))


def late_run(model):
    return (model, *build(model, 8, schedule="linear", groups={"late": {"match": "head", "frozen_until": 3}}))


def test_a_group_that_has_thawed_and_loads_without_state_is_refused():
    train(*(old := late_run(Net())))
    (state,) = stored(old[1])
    for index in state["param_groups"][1]["params"]:
        del state["state"][index]
    with pytest.raises(ValueError, match="late had begun to train by step 5, but no state came"):
        late_run(Net())[1].load_state_dict(state)


@pytest.mark.parametrize("stop", [2, 3, 5])
def test_a_group_that_has_had_no_gradient_loads_without_a_warning(stop):
    old = late_run(model := Net())
    train(*old, range(stop), before_step=model.head.zero_grad)
    report = late_run(Net())[1].load_state_dict(*stored(old[1]))
    assert (report.new, report.dropped, report.changed) == ([], [], [])


# The three functions below have the names that torchtitan gives to its own.
def init_optim_state(model, optimizer):
    if not optimizer.state:
        set_grads(model, 0)
        optimizer.step()
        optimizer.zero_grad()


def get_flat_optim_state_dict(optimizer):
    state_dict, flat = optimizer.state_dict(), {}
    for group in state_dict["param_groups"]:
        for index, name in zip(group["params"], group["param_names"]):
            flat.update({f"{name}:{key}": value for key, value in state_dict["state"].get(index, {}).items()})
    return flat


def load_flat_optim_state_dict(optimizer, flat):
    state, groups = {}, []
    for group in optimizer.param_groups:
        groups.append({**group, "params": group["param_names"]})
        for name, param in zip(group["param_names"], group["params"]):
            state[name] = {key: flat[f"{name}:{key}"] for key in optimizer.state[param]}
    optimizer.load_state_dict({"state": state, "param_groups": groups})


FLAT_FUNCTIONS = init_optim_state, get_flat_optim_state_dict, load_flat_optim_state_dict


def test_the_name_of_a_users_function_changes_no_step_and_no_state_dict():
    def get_optim_state_dict(optimizer):
        return optimizer.state_dict()

    model = box(w=(1,))
    optimizer, _ = build(model, optimizer="SGD", weight_decay=1.0)
    init_optim_state(model, optimizer)
    assert model.w.item() == pytest.approx(0.9)
    assert get_optim_state_dict(optimizer) == optimizer.state_dict()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("stop", [0, 2, 3, 4])
def test_checkpoint_functions_of_torchtitans_kind(tmp_path, stop):
    init_optim_state, get_flat_optim_state_dict, load_flat_optim_state_dict = (
        types.FunctionType(function.__code__, {**globals(), "__name__": TORCHTITAN}) for function in FLAT_FUNCTIONS
    )
    old = late_run(Net())
    new = late_run(copy.deepcopy(train(*old, range(stop))))
    for model, optimizer, _ in (old, new):
        init_optim_state(model, optimizer)
    dcp.save(get_flat_optim_state_dict(old[1]), checkpoint_id=tmp_path)
    dcp.load(flat := get_flat_optim_state_dict(new[1]), checkpoint_id=tmp_path)
    load_flat_optim_state_dict(new[1], flat)
    new[2].load_state_dict(old[2].state_dict())
    for run in (old, new):
        assert_same_weights(train(*run, range(stop, 8)), train(*late_run(Net()), range(8)))

"""What users, callbacks and other schedulers do to a running optimizer's groups."""

import copy

import pytest
import torch
from helpers import MUON, Net, assert_same_weights, box, build, course, set_grads, train
from pytest import approx
from torch.optim import lr_scheduler, swa_utils

from paramgroups import OptimizerFactory, learning_rates, load_state, save_state

HALVING = {"type": "exponential", "gamma": 0.5}
TWO = {"a": {"match": "a"}, "b": {"match": "b", "lr": 0.2}}


def two():
    return box(a=(1,), b=(1,))


@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.1)])
def test_an_edit_of_a_scheduled_rate_is_overwritten_and_warns_once(lr):
    optimizer, scheduler = build(two(), lr=lr, schedule=HALVING)
    group = optimizer.param_groups[0]
    scheduler.step()
    group["lr"] *= 3
    optimizer.step()
    with pytest.warns(UserWarning, match='lr of group "default" was edited.*scheduler.scale') as caught:
        scheduler.step()
    group["lr"] *= 3
    scheduler.step()
    assert float(group["lr"]) == approx(0.0125) and caught[0].filename == __file__


@pytest.mark.parametrize(("key", "value"), [("weight_decay", 0.3), ("betas", (0.5, 0.999))])
def test_so_is_an_edit_of_any_other_scheduled_value(key, value):
    optimizer, scheduler = build(two(), 4, weight_decay=0.1, weight_decay_schedule="linear", momentum_schedule="linear")
    optimizer.param_groups[0].update(lr=5.0, eps=1.0)  # these have no schedule
    scheduler.step()
    optimizer.param_groups[0][key] = value
    with pytest.warns(UserWarning, match="was edited"):
        scheduler.step()


@pytest.mark.parametrize("schedule", [HALVING, None])
@pytest.mark.parametrize("way", ["optimizer first", "scheduler first", "scheduler alone", "files", "copy", "refresh"])
def test_a_scale_lasts_and_is_applied_once(tmp_path, schedule, way):
    factory, model = OptimizerFactory(lr=0.1, schedule=schedule, groups=TWO), two()
    old, new = factory(model), factory(model)
    old[1].scale(0.5)
    old[1].step()
    old[1].scale(0.1, "b")
    loads = [(target, source.state_dict()) for target, source in zip(new, old)]
    for target, state in {"optimizer first": loads, "scheduler first": loads[::-1], "scheduler alone": loads[1:]}.get(
        way, ()
    ):
        target.load_state_dict(state)
    if way == "files":
        save_state(tmp_path, *old)
        load_state(tmp_path, *new)
    elif way in ("copy", "refresh"):
        factory.refresh(model, *old) if way == "refresh" else None
        new = copy.deepcopy(old)
    new[1].step()
    new[1].scale(2, "a")
    curve = 0.25 if schedule else 1
    assert learning_rates(new[0]) == approx({"a": 0.1 * curve, "b": 0.01 * curve})


def test_a_scale_reaches_all_torch_groups_of_a_group_and_groups_that_come_later():
    optimizer, scheduler = build(
        Net(), lr=1, groups={"head": {"match": "head"}}, rules={"b": {"match": "*.bias", "lr_mult": 2}}
    )
    scheduler.scale(0.5, "head")
    scheduler.scale(3, "default/b")
    scheduler.scale(0.1)
    optimizer.add_param_group({"params": box(w=(1,)).w})
    assert learning_rates(optimizer) == approx(
        {"default": 0.1, "default/b": 0.6, "head": 0.05, "head/b": 0.1, "added": 0.1}
    )
    for arguments, text in (((2, "haed"), 'Did you mean "head"'), ((-1,), "not negative"), ((torch.nan,), "finite")):
        with pytest.raises(ValueError, match=text):
            scheduler.scale(*arguments)


@pytest.mark.parametrize("groups", [TWO, {**TWO, "b": {**TWO["b"], "optimizer": "SGD"}}])
@pytest.mark.parametrize("edit", ["rename", "swap names", "strip labels", "reverse", "new dicts"])
def test_a_group_keeps_its_schedule_whatever_happens_to_its_dict(groups, edit):
    model = two()
    optimizer, scheduler = build(model, schedule=HALVING, groups=groups)
    a, b = optimizer.param_groups
    if edit in ("rename", "swap names"):
        a["name"], b["name"] = ("x", "x") if edit == "rename" else ("b", "a")
    elif edit == "strip labels":
        del a["name"], b["configured"], b["optimizer"], a["param_names"]
    elif edit == "reverse":
        optimizer.param_groups.reverse()
    else:
        optimizer.param_groups = [{key: value for key, value in group.items() if key != "name"} for group in (b, a)]
    set_grads(model, 1)
    scheduler.step()
    optimizer.step()
    assert (model.a.item(), model.b.item()) == approx((0.95, 0.9))
    assert build(model, schedule=HALVING, groups=groups)[0].load_state_dict(optimizer.state_dict()).new == []


@pytest.mark.filterwarnings("ignore:The optimizer has made 3 updates")
def test_a_scheduler_that_moves_once_an_epoch_is_not_taken_for_replaced():
    model, moved = two(), []
    optimizer, scheduler = build(model, groups={"late": {"match": "b", "frozen_until": 3}})
    set_grads(model, 1)
    for length in (4, 4, 5, 4):
        for _ in range(length):
            optimizer.param_groups[0]["lr"] *= 0.99  # by hand
            optimizer.step()
        scheduler.step()
        moved.append(model.b.item() != 1)
    assert moved == [False, False, False, True]


@pytest.mark.parametrize(
    "schedule",
    [
        {"type": "OneCycleLR", "max_lr": 0.1, "cycle_momentum": False},
        {"type": "cosine", "final_value": 0.01},
        {"type": "CosineAnnealingLR", "T_max": 10, "eta_min": 0.01},
    ],
)
def test_an_added_group_does_not_climb_to_a_rate_that_is_meant_for_the_others(schedule):
    optimizer, scheduler = build(two(), 10, schedule=schedule)
    optimizer.add_param_group({"params": box(w=(1,)).w, "lr": 1e-5})
    for _ in range(10):
        assert optimizer.param_groups[1]["lr"] == approx(optimizer.param_groups[0]["lr"] * 1e-4)
        scheduler.step()


@pytest.mark.parametrize("groups", [{}, MUON])
@pytest.mark.parametrize("of_the_model", [True, False])
def test_a_tensor_that_was_appended_by_hand_is_saved_and_loaded(tmp_path, groups, of_the_model):
    def start(appends):
        model = Net()
        model.embed.requires_grad_(not appends)
        optimizer, _ = build(model if of_the_model else {"blocks": model.blocks, "head": model.head}, groups=groups)
        if appends:
            optimizer.param_groups[0]["params"].append(model.embed.weight.requires_grad_())
        return model, optimizer

    old, new = start(True), start(not of_the_model)
    new[0].load_state_dict(train(*old).state_dict())
    save_state(tmp_path, old[1])
    load_state(tmp_path, new[1], strict=True)
    assert_same_weights(train(*new), train(*old))


def test_a_dict_that_was_put_straight_into_param_groups_is_stepped_and_saved():
    model, extra = two(), box(w=(1,))
    optimizer, _ = build(model, optimizer="SGD")
    optimizer.param_groups.append({**optimizer.defaults, "params": [extra.w], "lr": 0.5})
    set_grads(extra, 1)
    optimizer.step()
    assert extra.w.item() == 0.5 and optimizer.load_state_dict(optimizer.state_dict()).new == []


def test_rmsprop_under_a_momentum_warm_up_from_zero():
    ours, theirs = Net(), Net()
    warm_up = {"type": "constant", "warmup": 4}
    pair = build(ours, optimizer={"type": "RMSprop", "momentum": 0.8}, lr=0.01, momentum_schedule=warm_up)
    plain = torch.optim.RMSprop(theirs.parameters(), lr=0.01, momentum=0.8)
    for step in range(6):
        plain.param_groups[0]["momentum"] = 0.8 * min(step / 4, 1)
        train(theirs, plain, steps=[step])
        for entry in plain.state.values():
            entry.setdefault("momentum_buffer", torch.zeros_like(entry["square_avg"]))
    assert_same_weights(train(ours, *pair, range(6)), theirs, atol=1e-6)
    assert course(*pair, 1, "momentum") == [0.8]


def trade_two_tensors(model, optimizer):
    first, second = (group["params"] for group in optimizer.param_groups)
    first[2], second[1] = second[1], first[2]


def reverse_a_group(model, optimizer):
    optimizer.param_groups[0]["params"].reverse()


def train_another_layer(model, optimizer):
    params = optimizer.param_groups[0]["params"]
    del optimizer.state[params[0].requires_grad_(False)]
    params[0] = model.blocks[0].fc.bias.requires_grad_(True)


@pytest.mark.parametrize("edit", [trade_two_tensors, reverse_a_group, train_another_layer])
def test_a_name_stays_with_its_tensor_when_a_group_keeps_its_length(edit):
    model, groups = Net(), {"top": {"match": "head"}}
    model.blocks[0].fc.bias.requires_grad_(False)
    optimizer, _ = build(model, groups=groups)
    edit(train(model, optimizer), optimizer)
    train(model, optimizer)
    resumed, _ = build(model, groups=groups)
    resumed.load_state_dict(optimizer.state_dict())
    for group in optimizer.param_groups:
        for name, param in zip(group["param_names"], group["params"], strict=True):
            assert param is model.get_parameter(name)
            assert torch.equal(resumed.state[param]["exp_avg"], optimizer.state[param]["exp_avg"])


@pytest.mark.parametrize("keys", [None, ("lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize")])
def test_the_pieces_of_a_group_keep_its_schedule_and_its_freezing(keys):
    model = box(a=(1,), b=(1,), c=(1,), d=(1,))
    top = {"match": ["c", "d"], "lr": 2, "schedule": {"type": "exponential", "gamma": 0.5}, "frozen_until": 2}
    optimizer, scheduler = build(model, 10, optimizer="SGD", lr=1, schedule="linear", groups={"top": top})
    optimizer.param_groups = [
        {**optimizer.defaults, **{key: group[key] for key in keys or group}, "params": [param]}
        for group in optimizer.param_groups
        for param in group["params"]
    ]
    for _ in range(3):
        set_grads(model, 1)
        optimizer.step()
        scheduler.step()
    assert [group["lr"] for group in optimizer.param_groups] == approx([0.7, 0.7, 0.25, 0.25])
    assert [param.item() for param in model.parameters()] == approx([-1.7, -1.7, 0.5, 0.5])


def test_a_group_that_is_added_at_a_decayed_rate_goes_on_from_there():
    optimizer, scheduler = build(Net(), optimizer="SGD", lr=1, schedule={"type": "ExponentialLR", "gamma": 0.5})
    course(optimizer, scheduler, 3)
    optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))], "lr": 0.125, "initial_lr": 1})
    optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))], "lr": 0.125})
    scheduler.step()
    assert [group["lr"] for group in optimizer.param_groups] == approx([0.5**4, 0.5**4, 0.5**4])


@pytest.mark.parametrize("scheduler_first", [False, True])
@pytest.mark.parametrize("schedule", [None, {"type": "exponential", "gamma": 0.5}])
def test_a_scale_follows_a_group_that_the_config_renames(schedule, scheduler_first):
    old, new = (build(Net(), lr=1, schedule=schedule, groups={name: {"match": "head"}}) for name in ("head", "top"))
    old[1].scale(0.1, "head")
    for index in (1, 0) if scheduler_first else (0, 1):
        new[index].load_state_dict(old[index].state_dict())
    new[1].step()
    assert learning_rates(new[0]) == approx({"default": 0.5, "top": 0.05} if schedule else {"default": 1, "top": 0.1})


@pytest.mark.parametrize("after", [0, 2])
@pytest.mark.parametrize("key", ["frozen_until", "frozen_after"])
@pytest.mark.parametrize("make", [lambda o: swa_utils.SWALR(o, 0.05), lambda o: lr_scheduler.StepLR(o, 100)])
def test_timed_freezing_under_a_scheduler_that_has_replaced_ours_stops_the_run_when_it_is_due(after, key, make):
    optimizer, scheduler = OptimizerFactory(lr=0.1, groups={"late": {"match": "b", key: 5}})(model := two())
    set_grads(model, 1)
    for step in range(5):
        scheduler = make(optimizer) if step == after else scheduler
        optimizer.step()
        scheduler.step()
    with pytest.raises(RuntimeError, match="frozen_until and frozen_after of late .* Step it after every update"):
        optimizer.step()


def lrs(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


def test_once_it_has_thawed_a_rate_without_a_schedule_is_the_users():
    optimizer, scheduler = build(two(), groups={"late": {"match": "b", "frozen_until": 2, "frozen_after": 6}})
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    assert course(optimizer, scheduler, 3, group=1) == [0, 0, 0.1]
    plateau.step(1.0)
    plateau.step(1.0)
    scheduler.scale(0.5)
    resumed = build(two(), groups={"late": {"match": "b", "frozen_until": 2, "frozen_after": 6}})
    for new, old in zip(resumed, (optimizer, scheduler)):
        new.load_state_dict(old.state_dict())
    assert course(optimizer, scheduler, 4, group=1) == course(*resumed, 4, group=1) == [0.025, 0.025, 0.025, 0]


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("StepLR", {"step_size": 2}),
        ("ExponentialLR", {"gamma": 0.5}),
        ("CosineAnnealingLR", {"T_max": 10}),
        ("ReduceLROnPlateau", {"patience": 1}),
    ],
)
def test_an_edit_of_lr_lasts_under_a_pasted_scheduler_that_multiplies_the_present_rate(kind, options, resumes):
    def start():
        return build(model, schedule={"type": kind, **options}, groups={"b": {"match": "b", "lr": 0.01}})

    def steps(optimizer, scheduler, count):
        for _ in range(count):
            scheduler.step(*[1.0] * (kind == "ReduceLROnPlateau"))
        return lrs(optimizer)

    model = two()
    plain = torch.optim.Adam([{"params": [model.a]}, {"params": [model.b], "lr": 0.01}], lr=0.1)
    theirs, ours = (plain, getattr(lr_scheduler, kind)(plain, **options)), start()
    for pair in (theirs, ours):
        steps(*pair, 2)
        pair[0].param_groups[0]["lr"] *= 0.3
    if resumes:
        stored, ours = [own.state_dict() for own in ours], start()
        for own, state in zip(ours, stored):
            own.load_state_dict(state)
    assert steps(*ours, 5) == approx(steps(*theirs, 5))


@pytest.mark.parametrize("floor", [0, 0.001])
def test_an_added_group_begins_at_its_lr_and_resumes_when_it_is_added_before_the_load(floor):
    def start():
        return build(Net(), 10, schedule={"type": "linear", "final_value": floor})

    (optimizer, scheduler), resumed = start(), start()
    course(optimizer, scheduler, 5)
    for own in (optimizer, resumed[0]):
        own.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))], "lr": 0.011})
    for new, old in zip(resumed, (optimizer, scheduler)):
        new.load_state_dict(old.state_dict())
    expected = [0.011 + (floor - 0.011) * step / 5 for step in range(6)]
    assert course(optimizer, scheduler, 6, group=1) == approx(expected) == course(*resumed, 6, group=1)


def test_a_label_on_an_added_group_is_no_mistake_but_a_near_miss_is_told():
    optimizer, _ = build(Net())
    optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))], "stage": 2})
    with pytest.warns(UserWarning, match='Did you mean "weight_decay"'):
        optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))], "weightdecay": 0})

"""The step, loads and saves on CUDA, against hand-written torch. They run in a process of their own."""

import copy
import functools
import itertools
import weakref
from unittest import mock

import gpu
import pytest
import torch
from fixed_gradients import gradient, weights
from gpu import allocated, captured, waits_of, without_collector
from helpers import MUON, Net, assert_same_weights, batch, box, build, loss_of
from processes import Checks, main
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.testing._internal.distributed.fake_pg import FakeStore

from paramgroups import GroupMonitor, OptimizerFactory, load_state, save_state

pytestmark = [pytest.mark.slow, gpu.needs_a_device]
checks = Checks("cuda", __file__, gpu.start, processes=0)
OPTIONS = {"AdamW": {"eps": 1e-3}, "SGD": {"momentum": 0.9}, "RMSprop": {"eps": 1e-3}, "Adagrad": {"eps": 1e-3}}


def backward(model, step, scale=lambda loss: loss):
    """The gradients stay the tensors that they were, as a captured step needs."""
    model.zero_grad(set_to_none=False)
    scale(loss_of(model, batch(step).to(model.head.weight.device))).backward()


def train(model, step, steps, after=lambda: None, before=lambda: None):
    """Return how often each step waited for the device."""
    waits = []
    for number in steps:
        backward(model, number)
        before()
        waits.append(waits_of(lambda: (step(), after())))
    return waits


def pair(name="AdamW", settings=None, **options):
    """Return a model with our optimizer and scheduler, and one with torch's optimizer."""
    ours, theirs, options = Net().cuda(), Net().cuda(), {**OPTIONS[name], **options}
    built = build(ours, 12, optimizer={"type": name, **options}, **{"lr": 0.01, **(settings or {})})
    return ours, *built, theirs, getattr(optim, name)(theirs.parameters(), lr=0.01, **options)


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


# Waits


@checks.each(*itertools.product(("AdamW", "SGD", "RMSprop"), (0, 3, 9), (None, "master", "default")))
def one_nan_under_clipping_stops_the_run_without_a_wait(name, at, precision, folder):
    model = Net().cuda().to(torch.bfloat16 if precision else torch.float32)
    keys = {"precision": "master"} if precision == "master" else {}
    optimizer, _ = build(model, optimizer={"type": name, **OPTIONS[name]}, max_grad_norm=0.1, **keys)
    waits = train(model, optimizer.step, range(at))
    before = copy.deepcopy(model)
    waits += train(model, optimizer.step, [at], before=lambda: model.head.bias.grad.fill_(torch.nan))
    with pytest.raises(FloatingPointError, match=f"In step {at}, the gradients held inf or NaN"):
        for _ in range(9):
            waits += train(model, optimizer.step, [0])
            model.head.bias.sum().item()  # as a loop that logs its loss, so that the host is not far ahead
    assert not any(waits[1:])
    if name != "RMSprop":  # which has no fused kernel
        assert_same_weights(model, before)


@checks
def a_state_dict_is_not_given_after_a_nan_under_clipping(folder):
    model, optimizer, *_ = pair(settings={"max_grad_norm": 0.1})
    train(model, optimizer.step, [0], before=lambda: model.head.bias.grad.fill_(torch.nan))
    with pytest.raises(FloatingPointError, match="on_nonfinite"):
        optimizer.state_dict()


@checks.each(*OPTIONS)
def a_clipped_run_resumes_and_never_waits(name, folder):
    ours, optimizer, _, theirs, plain = pair(name, {"max_grad_norm": 0.1})
    assert train(ours, optimizer.step, range(3)) == [0] * 3
    save_state(folder, optimizer)
    optimizer, _ = build(ours, optimizer={"type": name, **OPTIONS[name]}, lr=0.01, max_grad_norm=0.1)
    load_state(folder, optimizer)
    assert train(ours, optimizer.step, range(3, 6)) == [0] * 3
    train(theirs, plain.step, range(6), before=lambda: clip(theirs))
    assert_same_weights(ours, theirs, atol=1e-5)


@checks.each(*itertools.product(("AdamW", "SGD", "RMSprop"), (False, True)))
def a_spike_is_skipped_without_a_wait_on_fused_kernels(name, has_scaler, folder):
    options = {"fused": True} if has_scaler and name != "RMSprop" else {}
    settings = {"skip_spikes": {"window": 8}, "max_grad_norm": 0.1}
    ours, optimizer, _, theirs, plain = pair(name, settings, **options)
    scaler, waits = torch.amp.GradScaler("cuda", init_scale=256.0, enabled=has_scaler), []
    for step in range(12):
        backward(ours, step, lambda loss, step=step: scaler.scale(loss * (1000 if step == 9 else 1)))
        if has_scaler and step == 7:
            ours.head.bias.grad.fill_(torch.inf)
        waits.append(waits_of(functools.partial(scaler.step, optimizer)))
        scaler.update()
    kept = [step for step in range(12) if step != 9 and (step != 7 or not has_scaler)]
    train(theirs, plain.step, kept, before=lambda: clip(theirs))
    assert_same_weights(ours, theirs, atol=1e-5)
    assert any(waits[1:]) == (name == "RMSprop")


def scaled_run(model, optimizer, before=lambda scaler: None):
    """The second and the fifth step overflow. Return the waits of each."""
    scaler, waits = torch.amp.GradScaler("cuda", init_scale=256.0), []
    for step in range(7):
        backward(model, step, scaler.scale)
        if step in (1, 4):
            model.head.bias.grad.fill_(torch.inf)
        before(scaler)
        waits.append(waits_of(functools.partial(scaler.step, optimizer)))
        scaler.update()
    return waits


@checks.each(*((name, clips, fused) for name in ("AdamW", "SGD") for clips in (0, 0.1) for fused in (True, None)))
def a_scaler_waits_no_more_than_by_hand(name, clips, fused, folder):
    ours, optimizer, _, theirs, plain = pair(name, {"max_grad_norm": clips or None}, fused=fused)
    expected = scaled_run(theirs, plain, lambda scaler: clips and (scaler.unscale_(plain), clip(theirs)))
    assert scaled_run(ours, optimizer)[1:] == expected[1:] == [0 if fused else 1] * 6
    assert_same_weights(ours, theirs, atol=1e-5)


@checks.each("two_classes", "on_nonfinite", "monitor", "other_layout", "frozen_until", "first_step_overflows")
def a_scaler_with_fused_kernels_and(variant, folder):
    """Against the same config on torch's default kernel, which the table holds against torch alone."""
    models = Net().cuda(), Net().cuda()
    for model, fused in zip(models, (True, False)):
        sgd = {"match": "head", "optimizer": {"type": "SGD", "momentum": 0.9, "fused": fused}}
        settings = {"two_classes": {"groups": {"top": sgd}}, "on_nonfinite": {"on_nonfinite": "error"}}.get(variant, {})
        if variant == "frozen_until":
            settings = {"groups": {"top": {"match": "head", "frozen_until": 9}}, "max_grad_norm": 0.1}
        block = (
            sgd["optimizer"] if variant == "first_step_overflows" else {"type": "AdamW", "eps": 1e-3, "fused": fused}
        )
        optimizer, scheduler = build(model, optimizer=block, lr=0.01, **settings)
        monitor = GroupMonitor(optimizer, every=2) if variant == "monitor" else None

        def spoil(scaler, model=model, scheduler=scheduler):
            scheduler.step()
            if variant == "other_layout":
                model.head.weight.grad = model.head.weight.grad.t().contiguous().t()
            if variant == "first_step_overflows" and scaler.get_scale() == 256:
                model.head.bias.grad.fill_(torch.inf)

        waits = scaled_run(model, optimizer, spoil)
        assert not fused or variant not in ("two_classes", "frozen_until") or waits[1:] == [0] * 6
        assert not monitor or monitor.read()["grad_norm/default"] < 10
    assert_same_weights(*models, atol=1e-5)


@checks
def fused_adagrad_is_fused(folder):
    ours, optimizer, _, theirs, plain = pair("Adagrad", fused=True)
    with mock.patch("torch._fused_adagrad_", wraps=torch._fused_adagrad_) as kernel:
        waits = train(ours, optimizer.step, range(3))
    assert kernel.call_count == 3 and waits == train(theirs, plain.step, range(3))
    assert_same_weights(ours, theirs)


@checks.each(0, 2)
def a_fallback_from_the_fused_kernel_never_waits_and_does_not_last(when, folder):
    ours, optimizer, _, theirs, plain = pair()
    waits = train(ours, optimizer.step, range(when))
    backward(ours, when)
    ours.head.weight.grad = ours.head.weight.grad.t().contiguous().t()
    waits.append(waits_of(optimizer.step))
    ours.zero_grad()
    with mock.patch("torch._fused_adamw_", wraps=torch._fused_adamw_) as kernel:
        waits += train(ours, optimizer.step, range(when + 1, 5))
    assert waits == [0] * 5 and len(kernel.call_args.args[0]) == len(list(ours.parameters()))
    train(theirs, plain.step, range(5))
    assert_same_weights(ours, theirs, atol=1e-5)


@checks
def leaving_the_fused_kernel_by_hand_waits_once(folder):
    ours, optimizer, _, theirs, plain = pair()
    train(ours, optimizer.step, range(2))
    optimizer.param_groups[0]["fused"] = False
    assert train(ours, optimizer.step, range(2, 5))[1:] == [0, 0]
    train(theirs, plain.step, range(5))
    assert_same_weights(ours, theirs, atol=1e-5)


@checks
def bfloat16_moments_of_float32_weights_train_and_resume(folder):
    ours, optimizer, _, theirs, plain = pair(fused=True)
    for model, own in ((ours, optimizer), (theirs, plain)):
        for param in model.parameters():
            moments = {key: torch.zeros_like(param, dtype=torch.bfloat16) for key in ("exp_avg", "exp_avg_sq")}
            own.state[param].update(step=torch.zeros((), device="cuda"), **moments)
        train(model, own.step, range(3))
    save_state(folder, optimizer)
    load_state(folder, optimizer)
    train(ours, optimizer.step, range(3, 5))
    train(theirs, plain.step, range(3, 5))
    assert_same_weights(ours, theirs)


# Half precision


@checks.each(*itertools.product(OPTIONS, (None, "stochastic", "master"), (0.1, "each")))
def half_precision_never_waits_and_trains_as_on_the_cpu(name, precision, limit, folder):
    limit = {"each": 0.1} if limit == "each" else limit
    settings = {"optimizer": {"type": name, **OPTIONS[name]}, "precision": precision, "max_grad_norm": limit}
    models = [weights(torch.bfloat16, a=(300, 300), b=(9,)).to(device) for device in ("cuda", "cpu")]
    for model in models:
        optimizer, scheduler = build(model, lr=1e-3, **settings)
        for step in range(4):
            for key, param in model.items():
                param.grad = gradient(key, param, step).to(param.device)
            assert not waits_of(optimizer.step) or step < 2  # a compiled kernel is tried in the second
            scheduler.step()
    assert (models[0].a.cpu() == models[1].a).float().mean() > 0.99


@checks.each(None, "master")
def half_precision_needs_little_memory_beside_a_large_table(precision, folder):
    model = box(table=(2**13, 2**11), **{f"w{index}": (2**11, 2**11) for index in range(8)}).bfloat16().cuda()
    count, before = sum(map(torch.numel, model.parameters())), allocated()
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer, _ = build(model, precision=precision, max_grad_norm=1.0)
    peak = gpu.peak_of(lambda: (optimizer.step(), optimizer.step()))
    assert (peak - before) / count + 2 < 1.15 * (14 if precision else 8)


@checks
def the_default_draws_anew_in_each_replay_or_is_refused(folder):
    model = box(w=(128, 128)).bfloat16().cuda()
    model.w.grad = torch.ones_like(model.w)
    optimizer, _ = build(model, optimizer={"type": "Adam", "capturable": True}, lr=1e-4)
    optimizer.step()
    replay = captured(optimizer.step)
    for _ in range(18):
        replay()
    # With the same draws, the same 2.6% of the weights would move in each step.
    assert (model.w != 1).float().mean() > 0.3 and 1 - model.w.double().mean().item() == pytest.approx(2e-3, rel=0.05)
    optimizer, _ = build(model, optimizer="SGD")
    with pytest.raises(RuntimeError, match="same draws"):
        captured(optimizer.step)


@checks.each(("AdamW", "rows"), ("AdamW", "split"), ("Muon", "split"), ("AdamW", "in_backward"))
def shards_that_are_offloaded_stay_on_the_host(name, key, folder):
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    mesh, start = DeviceMesh.from_group(torch.distributed.group.WORLD, "cuda"), torch.randn(8, 4)
    own = {"rows": "2:5"} if key == "rows" else {"split": 2} if key == "split" else {}
    tensors = start.clone(), DTensor.from_local(start.clone(), mesh, [Shard(0)]).cpu()
    with (
        mock.patch("paramgroups._runtime.backward.HOOKS_COME_EARLY", True),
        mock.patch("torch.accelerator.synchronize") as wait,
    ):
        for tensor in (tensors := list(map(nn.Parameter, tensors))):
            optimizer, _ = build({"w": tensor}, optimizer=name, groups={"default": own}, in_backward=not own)
            for _ in range(2):
                optimizer.zero_grad()
                tensor.backward(tensor.detach() * 2)
                optimizer.step()
    torch.distributed.destroy_process_group()
    assert torch.allclose(tensors[1]._local_tensor, tensors[0]) and not torch.equal(tensors[0], start)
    state = [getattr(own, "_local_tensor", own) for own in optimizer.state[tensors[1]].values() if torch.is_tensor(own)]
    assert all(own.is_cpu for own in state)
    assert wait.call_count == 2 * (key != "split")  # before torch 2.13 a hook waits for the copy; pieces have none


# CUDA graphs


def replayed(model, optimizer, after=lambda: None, start=2):
    train(model, optimizer.step, range(start), after)
    backward(model, start)
    replay = captured(optimizer.step)
    after()
    train(model, replay, range(start + 1, 12), after)
    return model


@checks.each("AdamW", "RMSprop", "SGD")
def a_captured_step_follows_the_schedule(name, folder):
    settings = {"schedule": "linear", "max_grad_norm": 0.1, "groups": {"top": {"match": "head", "frozen_until": 1}}}
    if name == "SGD":  # it has no option `capturable`
        ours, optimizer, scheduler, theirs, plain = pair(name, {**settings, "lr": torch.tensor(0.01, device="cuda")})
    else:
        settings["groups"]["top"]["lr"] = 0.01
        ours, optimizer, scheduler, theirs, plain = pair(name, settings, capturable=True)
    assert all(group["lr"].is_cuda for group in optimizer.param_groups)
    for step in range(12):
        backward(theirs, step)
        if step < 1:
            theirs.head.zero_grad()
        clip(theirs)
        plain.param_groups[0]["lr"] = 0.01 * (1 - step / 12)
        plain.step()
    assert_same_weights(replayed(ours, optimizer, scheduler.step), theirs, atol=1e-5)


@checks
def sgd_at_a_constant_rate_is_captured(folder):
    ours, optimizer, _, theirs, plain = pair("SGD")
    assert_same_weights(replayed(ours, optimizer), replayed(theirs, plain), atol=1e-5)


REFUSED = {
    "frozen_until": ({"groups": {"top": {"match": "head", "frozen_until": 5}}}, "frozen_until: no replay.* top"),
    "weight_decay": ({"weight_decay": 0.1, "weight_decay_schedule": "linear"}, "weight_decay_schedule: every replay"),
    "cycled_momentum": ({"schedule": "OneCycleLR"}, "present momentum of default"),
    "on_nonfinite": ({"on_nonfinite": "skip"}, "on_nonfinite decides anew"),
    "monitor": ({}, "GroupMonitor decides anew"),
    "number_as_rate": ({"schedule": "linear"}, "schedule: every replay.*Set capturable: true"),
    "first_step": ({}, "create the state of embed.weight"),
}


@checks.each(*REFUSED)
def a_capture_refuses_by_name(variant, folder):
    settings, text = REFUSED[variant]
    model, optimizer, scheduler, *_ = pair(settings=settings, capturable=variant != "number_as_rate")
    if variant == "monitor":
        GroupMonitor(optimizer)
    with pytest.raises(RuntimeError, match=f"(?s)cannot be captured in a CUDA graph.*{text}"):
        replayed(model, optimizer, scheduler.step, start=0 if variant == "first_step" else 2)


@checks
def capturable_rates_follow_a_late_move_and_are_stored_as_numbers(folder):
    model, block = Net(), {"type": "AdamW", "capturable": True}
    optimizer, scheduler = build(model, 10, optimizer=block, schedule="linear")
    train(model.cuda(), optimizer.step, range(2), scheduler.step)
    optimizer.add_param_group({"params": [torch.ones(1, device="cuda", requires_grad=True)]})
    assert train(model, optimizer.step, range(2, 5), scheduler.step) == [0] * 3
    assert all(group["lr"].is_cuda for group in optimizer.param_groups)
    rates = [group["lr"] for group in optimizer.state_dict()["param_groups"]]
    assert rates == pytest.approx([0.05] * 2) and set(map(type, rates)) == {float}


# Memory


@checks.each(("cuda", "cpu"), ("cpu", "cuda"))
def state_loads_onto_each_parameters_device(source, target, folder):
    model = Net().to(source)
    old, _ = build(model, lr=0.01, groups=MUON)
    train(model, old.step, range(3))
    save_state(folder, old)
    (moved := Net()).load_state_dict(model.state_dict())
    new, _ = build(moved.to(target), lr=0.01, groups=MUON)
    load_state(folder, new)
    assert {tensor.device.type for entry in new.state.values() for tensor in entry.values()} == {target}
    train(moved, new.step, [3])
    train(model, old.step, [3])
    assert_same_weights(moved.cpu(), model.cpu(), atol=1e-3)


def large():
    model = box(**{f"w{index}": (256, 256) for index in range(8)}).cuda()
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    return model


def stepped(model):
    optimizer, _ = build(model)
    optimizer.step()
    return optimizer


STATE = 2 * 8 * 256 * 256 * 4  # bytes


@checks.each("dropped", "kept")
def a_load_from_the_device_copies_only_what_its_owner_keeps(fate, folder):
    model = large()
    saved, (optimizer, _) = copy.deepcopy(stepped(model).state_dict()), build(model)
    with without_collector():
        before, peak = allocated(), []
        optimizer.register_load_state_dict_post_hook(lambda _: peak.append(allocated()))
        optimizer.load_state_dict(saved)
        assert peak[0] - before < 0.01 * STATE, (peak[0] - before) / STATE
        if fate == "dropped":
            del saved
        optimizer.step()
        assert (allocated() - before) / STATE == pytest.approx(float(fate == "kept"), abs=0.01)
    assert optimizer.state[model.w0]["exp_avg"][0, 0].item() == pytest.approx(0.19)
    assert fate == "dropped" or saved["state"][0]["exp_avg"][0, 0].item() == pytest.approx(0.1)


@checks
def an_optimizer_that_goes_on_does_not_write_into_one_that_has_loaded_from_it(folder):
    model = large()
    (old := optim.AdamW(model.named_parameters(), lr=0.1)).step()
    new, _ = build(model, optimizer="AdamW")
    new.load_state_dict(old.state_dict())
    old.step()
    new.step()
    assert [own.state[model.w0]["exp_avg"][0, 0].item() for own in (old, new)] == pytest.approx([0.19] * 2)
    assert not _global_optimizer_pre_hooks


@checks
def a_distributed_load_holds_the_state_once(folder):
    model = large()
    state = get_optimizer_state_dict(model, stepped(model))
    saved, _ = state.pop("state"), model.zero_grad()
    with without_collector():
        before = allocated()
        state = get_optimizer_state_dict(model, optimizer := build(model)[0])
        for name, entry in state["state"].items():
            for key, tensor in entry.items():
                tensor.copy_(saved[name][key])
        set_optimizer_state_dict(model, optimizer, state)
        model.w0.grad = torch.ones_like(model.w0)
        optimizer.step()
        assert (allocated() - before) / STATE == pytest.approx(1 + 1 / 16, abs=0.01)  # with the gradient
    assert optimizer.state[model.w0]["step"] == 2


@checks
def a_refresh_frees_what_was_removed(folder):
    model, factory = large(), OptimizerFactory(lr=0.1)
    optimizer, scheduler = factory(model)
    optimizer.step()
    with without_collector():
        before = allocated()
        del model.w0
        factory.refresh(model, optimizer, scheduler)
        assert (before - allocated()) / STATE == pytest.approx(4 / 16, abs=0.01)  # weight, gradient and two moments


@checks
def save_state_has_one_copy_of_the_state_on_the_host(folder):
    optimizer, copies, most = stepped(large()), weakref.WeakValueDictionary(), []
    to_host = torch.Tensor.cpu

    def counted(tensor):
        copies[len(most)] = on_host = to_host(tensor)
        most.append(sum(own.nbytes for own in copies.values()))
        return on_host

    with mock.patch.object(torch.Tensor, "cpu", counted):
        save_state(folder, optimizer)
    assert max(most) / STATE == pytest.approx(1, abs=0.01) and not copies


test_on_cuda = checks.as_test()

if __name__ == "__main__":
    main(checks)

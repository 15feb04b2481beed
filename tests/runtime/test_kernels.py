"""Whatever happens to tensors, groups and state between steps, the update is that of torch's default kernel."""

import contextlib
import copy
import pickle
import weakref
from unittest import mock

import pytest
import safetensors.torch
import torch
import zoo
from helpers import NO_DECAY, Net, assert_same_weights, box, build, set_grads, train
from torch import nn, optim

from paramgroups import OptimizerFactory, _torch, audit
from paramgroups._runtime import kernel_check
from paramgroups._runtime import kernels as fused

CLASSES = {
    "AdamW": {},
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "SGD": {"momentum": 0.9},
    "Adagrad": {},
    "RMSprop": {},
}


def convolutions():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 2), nn.Conv2d(4, 4, 2))


def run(model, optimizer, change, when):
    for step in range(22):
        optimizer.zero_grad()
        batch = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(step))
        model(batch.to(model[0].weight.dtype)).square().mean().backward()
        if step == when:
            change(model, optimizer)
        optimizer.step()
    return model


def both(name, change, when, **keys):
    ours, theirs, options = convolutions(), convolutions(), CLASSES[name]
    run(ours, build(ours, optimizer={"type": name, **options}, lr=0.01, **keys)[0], change, when)
    return ours, run(theirs, getattr(optim, name)(theirs.parameters(), lr=0.01, **options), change, when)


def moments(model, optimizer):
    entry = optimizer.state[model[0].weight]
    return [(entry, key) for key in entry if key != "step"]


def relay_gradient(model, optimizer):
    model[0].weight.grad = model[0].weight.grad.contiguous(memory_format=torch.channels_last)


def expand_gradient(model, optimizer):
    model[0].weight.grad = torch.ones(()).expand_as(model[0].weight)


def swap_data(model, optimizer):
    model[1].weight.data = model[1].weight.data.transpose(0, 1)


def take_a_slice(model, optimizer):
    model[0].bias.data = torch.arange(8.0)[::2] / 10


def replace_moments(model, optimizer):
    for entry, key in moments(model, optimizer):
        entry[key] = entry[key] * 2


def relay_moments_in_place(model, optimizer):
    for entry, key in moments(model, optimizer):
        entry[key].data = entry[key].data.contiguous(memory_format=torch.channels_last)


def replace_the_count(model, optimizer):
    if "step" in (entry := optimizer.state[model[0].weight]):
        entry["step"] = torch.tensor(100.0, dtype=torch.float64)


def swap_the_counts_data(model, optimizer):
    if "step" in (entry := optimizer.state[model[0].weight]):
        entry["step"].data = torch.tensor(2.0)


def reset_a_count_in_place(model, optimizer):
    if "step" in (entry := optimizer.state[model[1].weight]):
        entry["step"].zero_()


def replace_the_state(model, optimizer):
    optimizer.state = type(optimizer.state)(dict)


def move_a_tensor_to_the_end(model, optimizer):
    params = optimizer.param_groups[0]["params"]
    params.append(params.pop(0))


def list_a_tensor_twice(model, optimizer):
    optimizer.param_groups[0]["params"].append(model[0].bias)


def edit_options(model, optimizer):
    optimizer.param_groups[0].update(eps=0.1, weight_decay=0.2, maximize=True, lr=torch.tensor(0.001))


CHANGES = {
    **{f.__name__: f for f in (relay_gradient, expand_gradient, swap_data, take_a_slice, replace_moments)},
    **{f.__name__: f for f in (relay_moments_in_place, replace_the_count, replace_the_state, edit_options)},
    **{
        f.__name__: f
        for f in (move_a_tensor_to_the_end, list_a_tensor_twice, swap_the_counts_data, reset_a_count_in_place)
    },
    "channels_last": lambda model, _: model.to(memory_format=torch.channels_last),
    "delete_an_entry": lambda model, optimizer: optimizer.state.pop(model[0].weight, None),
    "skip_a_tensor": lambda model, _: setattr(model[1].bias, "grad", None),
}


@pytest.mark.parametrize("when", [0, 18])
@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_on_any_step(change, name, when):
    if name == "Adagrad" and change in ("replace_the_state", "delete_an_entry") and torch.__version__ < "2.13":
        pytest.xfail("by hand, older versions fail on this")
    assert_same_weights(*both(name, CHANGES[change], when), atol=2e-5)


@pytest.mark.parametrize("when", [0, 18])
def test_sgd_after_a_cast_to_bfloat16(when):
    assert_same_weights(
        *both("SGD", lambda model, _: model.bfloat16(), when, precision=False), atol=1e-2 if when else 0
    )
    model = box(w=(64,))
    optimizer, _ = build(model, optimizer="SGD", lr=0.25)
    for step in range(20):
        set_grads(model.bfloat16() if step == 19 else model, step == 19)
        optimizer.step()
    assert model.w.tolist() == [0.75] * 64


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adagrad", "RMSprop"])
def test_resized_embeddings_are_an_error_and_a_finding_until_the_refresh(name):
    model, factory = zoo.gpt2(), OptimizerFactory(optimizer={"type": name, **CLASSES[name]}, lr=0.1, max_grad_norm=1)
    optimizer, scheduler = factory(model)
    for _ in range(3):
        set_grads(model, 1)
        optimizer.step()
    optimizer.zero_grad()
    model.resize_token_embeddings(20_000, mean_resizing=False)
    assert [finding[:2] for finding in audit(model, optimizer)] == [("stale", "transformer.wte.weight")]
    set_grads(model, 1)
    before = [parameter.clone() for parameter in model.parameters()]
    if name != "RMSprop":  # whose tensors are too large here for us to choose its kernel
        with pytest.raises(RuntimeError, match=r"transformer.wte.weight has the shape \(20000.*refresh"):
            optimizer.step()
    assert all(map(torch.equal, before, model.parameters())) and model.lm_head.weight.grad.min() == 1
    assert factory.refresh(model, optimizer, scheduler).dropped == ["transformer.wte.weight"]
    optimizer.step()
    assert audit(model, optimizer) == [] and not any(map(torch.equal, before, model.parameters()))


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize("steps", [1, 3])
def test_autograd_sees_that_a_step_changed_the_weights(name, steps):
    model = convolutions()
    optimizer, _ = build(model, optimizer=name)
    for _ in range(steps):
        (loss := model(torch.ones(1, 3, 4, 4)).sum()).backward(retain_graph=True)
        optimizer.step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.skipif(torch.__version__ < "2.10", reason="grad_dtype came with torch 2.10")
@pytest.mark.parametrize("name", CLASSES)
def test_a_grad_dtype_of_its_own(name):
    def outcome(make):
        model = box(w=(4,))
        model.w.grad_dtype = torch.float64
        optimizer = make(model)
        with contextlib.suppress(RuntimeError):  # Adam cannot, by hand either
            for _ in range(3):
                model.w.square().sum().backward()
                optimizer.step()
            return model.w

    ours = outcome(lambda model: build(model, optimizer={"type": name, **CLASSES[name]})[0])
    torch.testing.assert_close(ours, outcome(lambda m: getattr(optim, name)(m.parameters(), lr=0.1, **CLASSES[name])))
    assert (ours is None) == name.startswith("Adam")


def test_complex_adam_with_a_tensor_lr():
    ours, theirs = (box(w=nn.Parameter(torch.full((3,), 1 + 2j))) for _ in range(2))
    optimizers = build(ours, lr=torch.tensor(0.1))[0], optim.Adam(theirs.parameters(), lr=torch.tensor(0.1))
    for model, optimizer in [*zip((ours, theirs), optimizers)] * 3:
        set_grads(model, 1 - 1j)
        optimizer.step()
    assert_same_weights(ours, theirs)


def test_state_that_was_left_on_another_device_is_an_error_by_name():
    model = box(w=(4,))
    optimizer, _ = build(model)
    set_grads(model, 1)
    optimizer.step()
    optimizer.state[model.w]["exp_avg"] = torch.zeros(4, device="meta")
    with pytest.raises(RuntimeError, match="w is on cpu, but its state is on meta.*refresh"):
        optimizer.step()


@contextlib.contextmanager
def steps_of_the_class(cls):
    """Counts the groups that the class's own step has been given."""
    with mock.patch.object(cls, "_init_group", autospec=True, side_effect=cls._init_group) as spy:
        yield spy


@pytest.mark.parametrize("name", ["AdamW", "Adam", "SGD"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("lr", [0.01, torch.tensor(0.01)])
def test_direct_calls_equal_torchs_fused_step_bit_for_bit_with_tensors_that_skip_steps(name, dtype, lr):
    ours, theirs, cls = Net().to(dtype), Net().to(dtype), getattr(optim, name)
    rules = {"depth": {"layer_decay": 0.5}, **NO_DECAY}
    optimizer, _ = build(ours, optimizer={"type": name, **CLASSES[name]}, lr=lr, weight_decay=0.1, rules=rules)
    groups = [
        {
            "params": list(map(theirs.get_parameter, group["param_names"])),
            **{k: group[k] for k in ("lr", "weight_decay")},
        }
        for group in optimizer.param_groups
    ]
    plain = cls(groups, fused=True, **CLASSES[name])

    def idle(model):
        turns = iter(range(100))
        return lambda: setattr(list(model.parameters())[next(turns) % 7], "grad", None)

    train(theirs, plain, steps=[0])
    train(theirs, plain, steps=range(1, 12), before_step=idle(theirs))
    train(ours, optimizer, steps=[0])
    with steps_of_the_class(cls) as spy:
        train(ours, optimizer, steps=range(1, 12), before_step=idle(ours))
    assert not spy.called
    assert_same_weights(ours, theirs)
    torch.testing.assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"], rtol=0, atol=0)


@pytest.mark.parametrize("has_layout_test", [True, False])
def test_tensors_are_judged_again_only_when_something_has_changed(monkeypatch, has_layout_test):
    monkeypatch.setattr(kernel_check, "has_layout_test", lambda: has_layout_test)
    model, turns = Net(), iter(range(100))
    model.unused = nn.Linear(2, 2)
    train(model, optimizer := build(model)[0], steps=range(2))
    with mock.patch.object(kernel_check, "judge", side_effect=kernel_check.judge) as spy:
        train(model, optimizer, before_step=lambda: setattr(list(model.parameters())[next(turns)], "grad", None))
        assert not spy.called
        model.head.weight.data = model.head.weight.data.t().contiguous().t()
        train(model, optimizer, steps=[0])
        assert spy.called


def test_step_counts_are_saved_copied_and_shared_as_torchs_own():
    model = Net()
    train(model, optimizer := build(model)[0])
    steps = {str(key): entry["step"] for key, entry in optimizer.state_dict()["state"].items()}
    copies = [
        copy.deepcopy(steps),
        safetensors.torch.load(safetensors.torch.save(steps)),
        pickle.loads(pickle.dumps(steps)),
    ]
    steps["0"].share_memory_()
    train(model, optimizer)
    assert [set(map(float, own.values())) for own in (steps, *copies)] == [{10}, {5}, {5}, {5}] and steps[
        "0"
    ].is_shared()


@pytest.mark.parametrize("first", [0, 2])
def test_a_step_in_inference_mode(first):
    ours, theirs = Net(), Net()
    for model, optimizer in (
        (ours, build(ours, max_grad_norm=1e9)[0]),
        (theirs, optim.Adam(theirs.parameters(), lr=0.1)),
    ):
        for step in range(5):
            set_grads(model, step + 1)
            with torch.inference_mode(step >= first):
                optimizer.step()
    assert_same_weights(ours, theirs, atol=1e-6)


@pytest.fixture
def untried():
    """Forget the outcome of the kernels' trials, before and after."""
    for trial in (fused.options_for_direct_call, _torch.has_layout_test):
        trial.cache_clear()
    yield
    for trial in (fused.options_for_direct_call, _torch.has_layout_test):
        trial.cache_clear()


def test_a_version_of_torch_that_nobody_has_seen_gets_the_direct_calls(monkeypatch, untried):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.99.0"))
    train(model := Net(), optimizer := build(model, optimizer="AdamW")[0], steps=[0])
    with steps_of_the_class(optim.AdamW) as spy:
        train(model, optimizer)
    assert not spy.called and _torch.has_layout_test()


def with_other_arguments(name):
    return lambda *_, **__: getattr(torch, f"_fused_{name}_")()


def with_another_meaning(name):
    return lambda *columns, eps, **options: getattr(torch, f"_fused_{name}_")(*columns, eps=eps**2, **options)


@pytest.mark.parametrize("kernel", [with_other_arguments, with_another_meaning])
def test_a_kernel_that_has_changed_is_left_to_the_class_with_the_same_checks(monkeypatch, untried, kernel):
    monkeypatch.setattr(fused, "fused_kernel", kernel)
    assert fused.options_for_direct_call(optim.AdamW) is None
    with steps_of_the_class(optim.AdamW) as spy:
        assert_same_weights(*both("AdamW", relay_gradient, 18), atol=2e-5)
    assert spy.call_count == 22 + 23  # ours splits the group on one step


def test_the_trial_of_a_kernel_leaves_the_random_generator_alone(untried):
    optimizer, _ = build(model := Net(), optimizer="AdamW")
    before = torch.get_rng_state()
    train(model, optimizer)
    assert torch.equal(before, torch.get_rng_state())


def test_the_step_keeps_no_gradient_and_no_moment_alive():
    model = Net()
    train(model, optimizer := build(model, max_grad_norm=1)[0])
    references = [weakref.ref(model.head.bias.grad), weakref.ref(optimizer.state[model.head.bias]["exp_avg"])]
    optimizer.zero_grad()
    optimizer.state.clear()
    references.append(weakref.ref(optimizer))
    del optimizer
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.parametrize("edit", [lambda params: params.pop(0), lambda params: params.append(params.pop(0))])
def test_a_closure_may_change_the_groups(edit):
    def run(model, optimizer):
        train(model, optimizer)
        optimizer.step(lambda: edit(optimizer.param_groups[0]["params"]))
        return model

    ours, theirs = Net(), Net()
    run(ours, build(ours, optimizer="AdamW")[0])
    assert_same_weights(ours, run(theirs, optim.AdamW(theirs.parameters(), lr=0.1, fused=True)))


def test_a_compiled_model_in_a_closure_is_still_compiled():
    graphs, model = [], nn.Linear(2, 2)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    build(model)[0].step(lambda: compiled(torch.ones(2)).sum().backward())
    assert len(graphs) == 1


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_plan_names_the_torch_groups_that_the_build_makes(device):
    def make():
        return box(
            odd=nn.Parameter(torch.ones(2, dtype=torch.complex64)), usual=(3,), table=nn.Embedding(2, 2, sparse=True)
        )

    with torch.device(device):
        plan = OptimizerFactory(optimizer="SGD", lr=1).plan(make())
    built = {group["name"]: group["param_names"] for group in plan.build(make())[0].param_groups}
    assert built == {"default": ["usual"], "default/2": ["odd", "table.weight"]}
    assert {name: tensor["torch_group"] for name, tensor in plan.to_dict()["tensors"].items()} == {
        name: group for group, names in built.items() for name in names
    }
    assert list(plan.values_at(0)) == list(built) and "default/2" in str(plan)

"""`max_grad_norm` and `frozen_until`."""

import pytest
import torch
from helpers import MUON, Net, assert_same_weights, box, build, course, problem, set_grads, train
from pytest import approx
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_

from paramgroups import OptimizerFactory, gradient_norms


def moved(settings, grads, step=lambda optimizer, backward: (backward(), optimizer.step())):
    """How far one step of SGD at lr 1 moves tensors with these gradients."""
    model = box(**dict.fromkeys(grads, (1,)))
    optimizer, _ = build(model, **{"optimizer": "SGD", "lr": 1, **settings})
    step(optimizer, lambda scale=1: sum(getattr(model, name) * grad * scale for name, grad in grads.items()).backward())
    return [1 - parameter.item() for parameter in model.parameters()]


def test_it_equals_clip_grad_norm_bit_for_bit_across_groups():
    ours, theirs = Net(), Net()
    optimizer, _ = build(ours, max_grad_norm=0.05, groups={"biases": {"match": "*.bias"}})
    plain = optim.Adam(theirs.parameters(), lr=0.1, fused=True)
    train(theirs, plain, steps=range(20), before_step=lambda: clip_grad_norm_(theirs.parameters(), 0.05))
    assert_same_weights(train(ours, optimizer, steps=range(20)), theirs)


def test_shared_alone_and_not_at_all():
    groups = {
        "b": {"match": "b", "optimizer": "third_party.AdamW"},
        "c": {"match": "c", "max_grad_norm": 1},
        "d": {"match": "d", "max_grad_norm": False},
    }
    assert moved({"max_grad_norm": 1, "groups": groups}, {"a": 3, "b": 4, "c": 12, "d": 7}) == approx([0.6, 0.8, 1, 7])
    assert moved({"max_grad_norm": 10}, {"a": 3, "b": 4}) == [3, 4]


def test_it_comes_after_the_closure_and_after_unscaling():
    def scaled(optimizer, backward):
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        backward(scaler.scale(torch.tensor(1.0)))
        scaler.step(optimizer)

    settings = {"optimizer": {"type": "SGD", "fused": True}, "max_grad_norm": 10}
    assert moved(settings, {"a": 3, "b": 4}, scaled) == [3, 4]
    for step in (scaled, lambda optimizer, backward: optimizer.step(backward)):
        assert moved(settings, {"a": 30, "b": 40}, step) == approx([6, 8])


def test_a_class_that_calls_the_closure_itself_sees_clipped_gradients():
    class Twice(optim.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params, {"lr": lr})

        def step(self, closure):
            for _ in range(2):
                self.zero_grad()
                closure()
                for param in self.param_groups[0]["params"]:
                    param.data -= param.grad

    assert moved(
        {"optimizer": Twice, "max_grad_norm": 1}, {"a": 3, "b": 4}, lambda o, backward: o.step(backward)
    ) == approx([1.2, 1.6])


def test_sparse_gradients_count_once_coalesced():
    model = box(table=nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False, sparse=True), w=(1,))
    optimizer, _ = build(model, optimizer="SGD", lr=1, max_grad_norm=1)
    (model.table(torch.tensor([1, 1, 1])).sum() + 4 * model.w.sum()).backward()
    optimizer.step()
    assert [*model.table.weight.flatten().tolist(), model.w.item()] == approx([0, -0.6, 0.2], abs=1e-6)


def test_a_held_group_is_outside_the_norm():
    groups = {"late": {"match": "c", "frozen_until": 1}}
    assert moved({"max_grad_norm": 1, "groups": groups}, {"a": 3, "b": 4, "c": 100}) == approx([0.6, 0.8, 0])


@pytest.mark.parametrize("other", ["AdamW", "RMSprop"])
def test_a_held_group_takes_no_update_and_no_state_until_it_thaws(other):
    model = box(a=(1,), b=(1,))
    groups = {"late": {"match": "b", "frozen_until": "20%", "optimizer": "AdamW"}}
    optimizer, scheduler = build(model, 10, optimizer=other, weight_decay=0.5, groups=groups)
    set_grads(model, 1)
    for _ in range(2):
        optimizer.step()
        assert model.b.item() == 1 and model.b not in optimizer.state and scheduler.get_last_lr() == [0.1, 0]
        assert 1 not in optimizer.state_dict()["state"]
        scheduler.step()
    optimizer.step()
    assert model.b.item() == approx(0.85) and optimizer.state[model.b]["step"] == 1


def test_a_thawed_group_joins_the_common_curve():
    factory = OptimizerFactory(lr=1, schedule="linear", total_steps=4, groups={"default": {"frozen_until": 2}})
    assert course(*factory(Net()), 4) == [0, 0, 0.5, 0.25]
    assert course(*factory(Net(), start_step=2), 2) == [0.5, 0.25]
    model = Net()
    assert_same_weights(train(model, *factory(model), range(2)), Net())


def test_a_group_that_would_never_thaw_is_warned_of():
    with pytest.warns(UserWarning, match="never trains"):
        build(Net(), 10, groups={"late": {"match": "head", "frozen_until": 10}})


def test_gradient_norms_are_those_before_clipping():
    groups = {"c": {"match": "c", "max_grad_norm": 1}, "d": {"match": "d", "max_grad_norm": False}}
    model = box(**dict.fromkeys("abcd", (1,)))

    def norms(optimizer):
        for parameter, grad in zip(model.parameters(), (3.0, 4.0, 12.0, 7.0)):
            parameter.grad = torch.tensor([grad])
        assert gradient_norms(optimizer) == {}
        optimizer.step()
        assert all(norm.ndim == 0 for norm in gradient_norms(optimizer).values())
        return {name: norm.item() for name, norm in gradient_norms(optimizer).items()}

    assert norms(build(model, max_grad_norm=1, groups=groups)[0]) == {"total": 5, "c": 12}
    assert norms(build(model, groups=groups)[0]) == {"total": 12, "c": 12}
    parts = OptimizerFactory(lr=1, max_grad_norm=1, groups=groups).per_group(model)
    assert norms(parts) == {"total": 13, "default": 5, "c": 12}
    assert norms(build(model, on_nonfinite="skip")[0]) == norms(optim.SGD(model.parameters())) == {}


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("by_closure", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"max_grad_norm": 0.1}, {"groups": MUON}, {"optimizer": "pytorch_optimizer.Lamb"}], ids=range(4)
)
def test_a_step_with_inf_or_nan_leaves_no_trace_and_warns_once(settings, value, by_closure):
    ours, theirs = Net(), Net()
    optimizer, plain = build(ours, on_nonfinite="skip", **settings)[0], build(theirs, **settings)[0]

    def spoil():
        set_grads(ours, 1)
        ours.head.bias.grad[3] = value
        return "the loss"

    def spoilt_step():
        assert optimizer.step(spoil) == "the loss" if by_closure else spoil() and optimizer.step() is None

    with pytest.warns(UserWarning, match="head.bias hold inf or NaN"):
        spoilt_step()
    train(ours, optimizer, steps=range(2))
    spoilt_step()
    assert_same_weights(train(ours, optimizer, steps=range(2, 5)), train(theirs, plain))


def test_on_nonfinite_error_names_the_tensors_and_not_those_that_are_merely_large_or_frozen():
    model = box(a=(2,), b=(2,), c=(2,))
    groups = {"c": {"match": "c", "frozen_until": 9}}
    optimizer, scheduler = build(model, optimizer="SGD", on_nonfinite="error", groups=groups)
    scheduler.step()
    set_grads(model, 3e38)
    with pytest.raises(FloatingPointError, match="norm of the gradients overflows"):
        optimizer.step()
    set_grads(model, 1e18)
    model.c.grad.fill_(torch.nan)
    optimizer.step()
    model.a.grad.fill_(3e38)
    model.b.grad[0], before = torch.inf, model.a.clone()
    with pytest.raises(FloatingPointError, match="gradients of b hold"):
        optimizer.step()
    assert torch.equal(model.a, before) and before[0] < -1e16
    assert "too late to skip" in problem(model, optimizer="LBFGS", on_nonfinite="skip")
    assert 'Did you mean "skip"' in problem(on_nonfinite="skipp")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("threads", [1, 2])
def test_many_small_tensors_are_clipped_bit_for_bit_as_by_torch(dtype, threads, request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(threads)
    shapes = [(), (1,), (3,), (17,), (8, 8), (5, 7, 3), (2, 3, 2, 2), (32, 64), (100, 100), (0,)] * 20
    ours, theirs = (nn.ParameterList(torch.zeros(shape, dtype=dtype) for shape in shapes) for _ in range(2))
    optimizer, _ = build(
        ours, optimizer="SGD", max_grad_norm=1, groups={"vectors": {"match": {"ndim": 1}}}, precision=False
    )
    for step in range(8):
        for a, b in zip(ours, theirs):
            grad = torch.randn_like(a) * torch.rand(()).item() ** 4
            a.grad = grad.t().contiguous().t() if step == 4 and a.ndim == 2 else grad
            b.grad = a.grad.clone()
        ours[3].grad, theirs[3].grad = (None, None) if step == 5 else (ours[3].grad, theirs[3].grad)
        optimizer.step()
        assert gradient_norms(optimizer)["total"] == clip_grad_norm_(theirs.parameters(), 1)
        torch.testing.assert_close(*([p.grad for p in model] for model in (ours, theirs)), rtol=0, atol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "clipping",
    [{"max_grad_norm": 1}, {"max_grad_norm": {"each": 1}}, {"groups": {"b": {"match": "b", "max_grad_norm": 1}}}],
)
def test_clipping_stops_at_inf_and_nan_unless_on_nonfinite_is_false(clipping, bad):
    def step(**settings):
        optimizer, _ = build(model, optimizer="SGD", **clipping, **settings)
        set_grads(model, 3)
        model.b.grad[0] = bad
        optimizer.step()

    model = box(a=(2,), b=(2,))
    with pytest.raises(FloatingPointError, match="gradients of b hold inf or NaN, and nothing.* on_nonfinite"):
        step()
    assert model.a.tolist() == model.b.tolist() == [1, 1] and model.a.grad.tolist() == [3, 3]
    step(on_nonfinite=False)
    assert model.b[0].isnan()


@pytest.mark.parametrize("fused", [None, True])
def test_under_a_scaler_clipping_leaves_inf_to_the_scaler(fused):
    model, scaler = box(a=(2,)), torch.amp.GradScaler("cpu")
    optimizer, _ = build(model, optimizer={"type": "AdamW", "fused": fused}, max_grad_norm=1)
    scaler.scale(model.a.sum() * torch.inf).backward()
    scaler.step(optimizer)
    assert model.a.tolist() == [1, 1]


def test_the_error_gives_the_step_and_first_the_layer_where_the_nan_began():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(12)))
    optimizer, _ = build(model, on_nonfinite="error", groups={"first": {"match": "0", "lr": 0.01}})
    for _ in range(3):
        optimizer.step()
    model[8].register_forward_hook(lambda layer, args, out: out + (out * 0).sqrt())  # finite, but its gradient is not
    model(torch.ones(2, 4)).sum().backward()
    with pytest.raises(FloatingPointError, match=r"In step 3, the gradients of 8\.bias, 8\.weight, 7\.bias"):
        optimizer.step()


@pytest.mark.filterwarnings("ignore:.*so this step is skipped")
def test_only_a_hundred_skips_in_a_row_end_the_run():
    model = nn.ParameterDict({"w": torch.zeros(1)})
    optimizer, _ = build(model, optimizer="SGD", lr=1, on_nonfinite="skip")
    for value in [*[torch.nan] * 99, 1.0, *[torch.inf] * 99]:
        model.w.grad = torch.tensor([value])
        optimizer.step()
    with pytest.raises(FloatingPointError, match="gradients of w .* 100th such step in a row"):
        optimizer.step()
    assert model.w.item() == -1

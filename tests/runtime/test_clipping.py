"""`max_grad_norm` and `frozen_until`."""

import pytest
import torch
from helpers import Net, assert_same_weights, box, build, course, set_grads, train
from pytest import approx
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_

from paramgroups import OptimizerFactory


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
        assert list(optimizer.state_dict()["state"]) == [0]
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

"""Training equals the same groups written by hand, on whichever kernel."""

import copy
import pickle

import pytest
import torch
from helpers import Net, assert_same_weights, batch, box, build, loss_of, problem, train
from torch import nn, optim
from torch.optim.lr_scheduler import LambdaLR

from paramgroups._runtime.runtime import runtime_of

CLASSES = [value for value in vars(optim).values() if isinstance(value, type) and value is not optim.Optimizer]
GENERAL = [cls for cls in CLASSES if cls not in (optim.LBFGS, optim.Muon, optim.SparseAdam)]


def kernels(optimizer):
    groups = [live.with_kernel() for live in runtime_of(optimizer).table.live_groups]
    return [{key: group[key] for key in ("fused", "foreach") if group.get(key)} for group in groups]


@pytest.mark.parametrize("cls", GENERAL)
@pytest.mark.parametrize("same_kernel", [True, False])
def test_every_class_trains_as_by_hand(cls, same_kernel):
    ours, theirs = Net(), Net()
    decay = {} if cls is optim.Rprop else {"weight_decay": 0.1}
    optimizer, scheduler = build(
        ours,
        8,
        optimizer=cls.__name__.upper(),
        lr=0.01,
        schedule="linear",
        groups={"head": {"match": "head", "lr": 0.03, **decay}},
    )
    assert isinstance(optimizer, cls) and type(optimizer).__name__ == cls.__name__
    groups = [
        {"params": [*theirs.embed.parameters(), *theirs.blocks.parameters()]},
        {"params": theirs.head.parameters(), "lr": 0.03, **decay},
    ]
    plain = cls(groups, lr=0.01, **(kernels(optimizer)[0] if same_kernel else {}))
    train(ours, optimizer, scheduler, range(8))
    train(theirs, plain, LambdaLR(plain, lambda step: 1 - step / 8), range(8))
    assert_same_weights(ours, theirs, atol=0 if same_kernel else 1e-5)
    assert not torch.equal(ours.head.weight, Net().head.weight)


@pytest.mark.parametrize("clone", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_lbfgs_gets_its_closure_also_in_a_copy(clone):
    def run(model, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, batch(0))
            loss.backward()
            return loss

        return [optimizer.step(closure).item() for _ in range(2)]

    ours, theirs = Net(), Net()
    ours, optimizer = clone((ours, build(ours, optimizer={"type": "lbfgs", "max_iter": 3})[0]))
    assert run(ours, optimizer) == run(theirs, optim.LBFGS(theirs.parameters(), lr=0.1, max_iter=3))
    assert_same_weights(ours, theirs)


def test_which_kernel_is_chosen():
    assert kernels(build(Net(), optimizer="AdamW")[0]) == [{"fused": True}]
    assert kernels(build(Net(), optimizer="RMSprop")[0]) == [{"foreach": True}]
    assert kernels(build(nn.Linear(200, 200), optimizer="RMSprop")[0]) == [{}]
    assert kernels(build(Net(), optimizer={"foreach": True})[0]) == [{"foreach": True}]
    assert kernels(build(Net(), optimizer={"fused": False})[0]) == [{}]
    optimizer, _ = build(Net(), optimizer={"fused": True})
    assert kernels(optimizer) == [{"fused": True}] and optimizer._step_supports_amp_scaling


ODD = {
    "bfloat16": lambda: torch.randn(40, 33).bfloat16(),
    "complex": lambda: torch.randn(4, 3, dtype=torch.complex64),
    "strided": lambda: torch.randn(8, 6)[::2, ::2],
    "transposed": lambda: torch.randn(8, 6).t(),
    "channels_last": lambda: torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("kind", ODD)
@pytest.mark.parametrize("cls", [optim.SGD, optim.AdamW, optim.Adagrad])
@pytest.mark.parametrize("by_autograd", [True, False])
def test_odd_tensors_and_hand_set_gradients_update_as_on_the_plain_kernel(kind, cls, by_autograd):
    results = []
    for make in (
        lambda model: build(model, optimizer=cls, precision=False)[0],
        lambda model: cls(model.parameters(), lr=0.1),
    ):
        torch.manual_seed(0)
        model = box(odd=nn.Parameter(ODD[kind]()), usual=(3,))
        optimizer = make(model)
        for _ in range(20):
            optimizer.zero_grad()
            for parameter in model.parameters():
                grad = torch.randn(parameter.shape).to(parameter.dtype)
                parameter.backward(grad) if by_autograd else setattr(parameter, "grad", grad)
            optimizer.step()
        results.append(model)
    # The fused kernels round once a step in bfloat16, and the plain ones after each operation.
    assert_same_weights(*results, atol=0.2 if kind == "bfloat16" and cls is not optim.SGD else 1e-5)


def test_tensors_that_cannot_share_a_kernel_are_split_and_a_forced_one_is_refused():
    model = box(odd=nn.Parameter(ODD["complex"]()), usual=(3,))
    assert [(g["name"], g["param_names"]) for g in build(model)[0].param_groups] == [
        ("default", ["usual"]),
        ("default/2", ["odd"]),
    ]
    assert "optimizer.fused: the fused kernel would fail or be wrong: odd is torch.complex64" in problem(
        model, optimizer={"fused": True}
    )


def test_sgd_with_a_late_gradient_a_sparse_one_and_a_cast_after_the_build():
    results = []
    for make in (
        lambda m: build(m, optimizer={"type": "SGD", "momentum": 0.5}, precision=False)[0],
        lambda m: optim.SGD(m.parameters(), 0.1, 0.5),
    ):
        model = box(early=(64,), late=(64,), table=(4, 2))
        optimizer = make(model)
        model.bfloat16()
        for step in range(8):
            optimizer.zero_grad()
            rows = nn.functional.embedding(torch.tensor([1]), model.table, sparse=True)
            (model.early.sum() + rows.sum() + (model.late.sum() if step > 5 else 0)).backward()
            optimizer.step()
        results.append(model)
    assert_same_weights(*results)


def test_fused_sgd_with_a_late_gradient():
    model = box(early=(1,), late=(1,))
    optimizer, _ = build(model, optimizer={"type": "SGD", "momentum": 0.5})
    for step in range(8):
        (model.early + (model.late if step == 6 else 0)).sum().backward()
        optimizer.step()
    assert model.late.item() == pytest.approx(1 - 0.1 - 0.15)


def test_adagrads_accumulator_starts_at_each_groups_own_value():
    model = box(a=(1,), b=(1,))
    optimizer, _ = build(
        model, optimizer="Adagrad", groups={"b": {"match": "b", "optimizer": {"initial_accumulator_value": 2}}}
    )
    assert [optimizer.state[parameter]["sum"].item() for parameter in model.parameters()] == [0, 2]


def test_hooks_run_once_a_step():
    optim.AdamW(Net().parameters())  # torch wraps the class's step at its first use
    model, calls = Net(), []
    optimizer, _ = build(model, optimizer="AdamW")
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))
    train(model, optimizer, steps=[0])
    assert calls == ["pre", "post"]


def test_groups_hold_only_tensors_and_built_in_types():
    def check(value):
        assert type(value) in (dict, list, tuple, str, int, float, bool, type(None), nn.Parameter)
        for item in value.values() if type(value) is dict else value if type(value) in (list, tuple) else ():
            check(item)

    rules = {"depth": {"layer_decay": 0.9}, "f": {"match": "*", "lr_mult": lambda *_: 2}}
    check(build(Net(), 10, schedule={"type": "cosine", "warmup": "10%"}, rules=rules)[0].param_groups)

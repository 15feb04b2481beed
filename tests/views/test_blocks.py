"""The half-precision step in blocks, its draws, and the compiled kernel that does the same."""

import copy
import functools
import math

import pytest
import torch
from fixed_gradients import as_own_parameters, gradient, run, weights
from helpers import assert_same_weights, build
from torch import nn, optim
from torch._inductor import metrics

from paramgroups._views import halves, one_kernel
from paramgroups._views import precision as draws

pytestmark = pytest.mark.slow

BF16 = torch.bfloat16
CLASSES = [
    ("AdamW", {}),
    ("Adam", {"amsgrad": True, "maximize": True, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    ("Adagrad", {"initial_accumulator_value": 0.1}),
    ("RMSprop", {"centered": True, "momentum": 0.5}),
    *((name, {}) for name in ("SGD", "Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop")),
]


def ragged(dtype=BF16):
    """One tensor of several blocks, one that lies otherwise in memory, small ones and an empty one."""
    model = weights(dtype, table=(701, 401), kernel=(8, 5, 3, 3), small=(7,), scalar=(), empty=(0, 3))
    model.kernel.data = model.kernel.data.to(memory_format=torch.channels_last)
    return model


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize(("name", "options"), CLASSES, ids=str)
def test_masters_in_blocks_are_masters_by_hand(name, options, dtype):
    model = ragged(dtype)
    expected = as_own_parameters(model, functools.partial(getattr(optim, name), lr=0.01, **options), range(4), clip=100)
    pair = build(model, optimizer={"type": name, **options}, lr=0.01, max_grad_norm=100, precision="master")
    run(model, *pair, range(4))
    assert_same_weights(model, expected, atol=0.04)
    assert (model.table == expected.table).float().mean() > 0.999
    assert all(float(own.get("step", 4)) == 4 for own in pair[0].state.values())


@pytest.mark.parametrize(("name", "options"), CLASSES, ids=str)
def test_a_rounded_weight_is_one_of_the_two_neighbours_of_the_exact_one(name, options):
    model = ragged()
    exact = [nn.Parameter(param.detach().float()) for param in model.values()]
    for (key, param), own in zip(model.items(), exact):
        own.grad = gradient(key, param, 0).float()
    getattr(optim, name)(exact, lr=0.01, **options).step()
    run(model, *build(model, optimizer={"type": name, **options}, lr=0.01), range(1))
    torch.testing.assert_close(list(model.float().values()), exact, rtol=2**-7, atol=1e-5)


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
@pytest.mark.parametrize("more", [{"in_backward": True}, {"groups": {"own": {"match": "small"}}}], ids=str)
def test_the_draws_do_not_depend_on_what_is_stepped_together(name, more):
    models = ragged(), ragged()
    for model, own in zip(models, ({}, more)):
        run(model, *build(model, optimizer=name, lr=1e-3, **own), range(3))
    assert_same_weights(*models)


def test_the_draws_are_exactly_uniform_and_unrelated_to_their_neighbours():
    places = torch.arange(draws.PERIOD)
    table = draws.draws_at(places)
    assert table.bincount().tolist() == [16] * 2**16
    strides = [1, 2, 4096, draws.PER_COLUMN, draws.PER_PERIOD, *(draws.PER_COUNT * count for count in range(1, 9))]
    for view in (table.float(), (table < 655).float()):  # the second: whether a small update moves the weight
        moved = torch.stack([view, *(view[(places + stride) % draws.PERIOD] for stride in strides)])
        assert torch.corrcoef(moved)[0, 1:].abs().max() < 0.02


@pytest.mark.parametrize("precision", [None, "master"])
def test_a_nan_of_any_bits_stays_one(precision):
    model = nn.ParameterDict({"w": torch.ones(64, dtype=BF16)})
    optimizer, _ = build(model, optimizer={"type": "Adam", "amsgrad": True}, precision=precision)
    for _ in range(3):
        model.w.grad = torch.full_like(model.w, math.nan)
        optimizer.step()
        assert model.w.isnan().all()


@pytest.fixture
def compiled(monkeypatch):
    """Has Inductor compile the kernel for the CPU, where it is otherwise not used."""
    monkeypatch.setattr(halves, "has_compiler", lambda device: True)
    monkeypatch.setattr(one_kernel, "KERNELS", {})


def train_large(settings):
    model = weights(BF16, a=(300, 301), b=(1100, 1000), small=(9,))
    return run(model, *build(model, 4, **{"lr": 0.01, "schedule": "linear", **settings}), range(4))


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "AdamW", "max_grad_norm": 1.0},
        {"optimizer": "AdamW", "precision": "master"},
        {"optimizer": {"type": "SGD", "momentum": 0.9, "nesterov": True}, "weight_decay": 0.1},
    ],
    ids=str,
)
def test_the_compiled_kernel_gives_what_the_blocks_give(settings, request):
    expected = train_large(settings)
    request.getfixturevalue("compiled")
    metrics.reset()
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        model = train_large(settings)
    assert metrics.generated_kernel_count == 1  # for all sizes and all rates
    assert [kernel is not None for kernel in one_kernel.KERNELS.values()] == [True]
    assert (model.b == expected.b).float().mean() > 0.999
    assert_same_weights(model, expected, atol=0.04)


@pytest.mark.parametrize("fault", ["wrong", "broken"])
def test_a_kernel_that_fails_its_trial_is_not_used(fault, compiled, monkeypatch):
    def faulty(switches, numbers, step, grad, value, *moments):
        return [value - 1.1 * numbers[0] * grad] if fault == "wrong" else None

    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(one_kernel, "_is_compiled", lambda: True)
    monkeypatch.setattr(one_kernel, "_sgd", faulty)
    model = train_large({"optimizer": "SGD"})
    monkeypatch.undo()
    assert_same_weights(model, train_large({"optimizer": "SGD"}))


@pytest.mark.parametrize("has_masters", [False, True])
@pytest.mark.parametrize(("kind", "moments"), [("adam", 2), ("adam", 3), ("sgd", 0), ("sgd", 1)])
@pytest.mark.parametrize("switch", [False, True])
def test_each_variant_passes_its_trial_uncompiled(kind, moments, has_masters, switch):
    switches = {"maximize": switch, "nesterov": switch and moments == 1, "decoupled_weight_decay": not switch}
    more = (torch.float32 if switch else BF16, switch, switch, kind == "adam" and switch, torch.device("cpu"))
    variant = one_kernel.Variant(kind, tuple(switches.items()), moments, has_masters, *more)
    assert one_kernel._agrees(functools.partial(one_kernel._kernel, variant), variant)


def test_a_copy_of_the_model_draws_as_the_model_does():
    model = ragged()
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    run(model, *build(model, lr=1e-3), range(2))
    assert_same_weights(run(twin, *build(twin, lr=1e-3), range(2)), model)


@pytest.mark.parametrize("precision", [None, "master"])
def test_a_process_whose_shards_are_all_empty_counts_its_steps(precision):
    model = weights(BF16, empty=(0, 3))
    optimizer, scheduler = build(model, precision=precision)
    run(model, optimizer, scheduler, range(3))
    assert optimizer.state[model.empty]["step"] == 3

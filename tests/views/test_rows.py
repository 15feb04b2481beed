"""`rows`, `split` and `as_matrices`, against the same pieces as parameters of their own."""

import copy
import functools

import pytest
import torch
from fixed_gradients import (
    WAYS_TO_RESUME,
    as_own_parameters,
    backward,
    gradient,
    miss,
    resumed,
    run,
    state_bytes,
    weights,
)
from helpers import Net, assert_same_weights, box, build, problem, train, values
from torch import nn, optim

from paramgroups import OptimizerFactory, compare, infer_config, lint

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def rule(match, **keys):
    return {"rules": {"cut": {"match": match, **keys}}}


def check(model, keys, pieces, name="Adafactor", tolerance=1e-4, **more):
    """Adafactor's update depends on each tensor's whole shape, so a wrong cut shows."""
    start, make = copy.deepcopy(model), functools.partial(getattr(optim, name), lr=0.02, weight_decay=0.1)
    expected = as_own_parameters(model, make, range(5), pieces, more.get("max_grad_norm"))
    assert miss(as_own_parameters(model, make, range(5)), expected, start) > 5 * tolerance
    settings = {"optimizer": name, "lr": 0.02, "weight_decay": 0.1, **rule("*", **keys), **more}
    optimizer, scheduler = build(model, **settings)
    assert miss(run(model, optimizer, scheduler, range(5)), expected, start) < tolerance
    assert [p for group in optimizer.param_groups for p in group["params"]] == list(model.parameters())
    return optimizer


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adafactor"])
@pytest.mark.parametrize(
    "rows, chosen",
    [("17:", slice(17, None)), ("-3:", slice(17, None)), (":3", slice(3)), ([2, -2, 10], slice(2, None, 8))],
)
def test_the_other_rows_keep_every_bit_have_no_state_and_count_in_no_norm(rows, chosen, name):
    model = weights(table=(20, 8))
    before = model.table.detach().clone()
    optimizer = check(model, {"rows": rows}, lambda _, tensor: [tensor[chosen]], name, max_grad_norm=1.0)
    assert (model.table != before).any(1).nonzero().flatten().tolist() == list(range(20)[chosen])
    assert state_bytes(optimizer) <= 2 * 3 * 8 * 4 + 4


def test_the_other_rows_gradient_is_zero_after_backward_also_when_it_accumulates():
    model = weights(table=(6, 4))
    _pair = build(model, **rule("table", rows=[1, 4]))
    for step in range(2):
        backward(model, step)
    expected = torch.zeros(6, 4)
    expected[[1, 4]] = sum(gradient("table", model.table, step) for step in range(2))[[1, 4]]
    assert torch.equal(model.table.grad, expected)


@pytest.mark.parametrize(
    "split, sizes", [(3, 8), ([4, 1, 1], [16, 4, 4]), ([12, 8, 4], [12, 8, 4]), ({"size": 6}, 6)], ids=str
)
@pytest.mark.parametrize("name, tolerance", [("Adafactor", 1e-4), ("Muon", 0.03)])  # Muon works in bfloat16
def test_each_piece_is_a_tensor_of_its_own(split, sizes, name, tolerance):
    check(weights(qkv=(24, 12)), {"split": split}, lambda _, tensor: tensor.split(sizes), name, tolerance)


def test_rows_are_taken_first_and_then_split():
    check(weights(w=(24, 12)), {"rows": "8:", "split": 2}, lambda _, tensor: tensor[8:].chunk(2))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("split", [1, 2])
def test_a_kernel_is_one_matrix_in_any_memory_format(layout, split):
    model = nn.Conv2d(4, 16, 3, bias=False)
    start, keys = copy.deepcopy(model), {"as_matrices": True, "split": split}
    make = functools.partial(optim.Muon, lr=0.1)
    expected = as_own_parameters(model, make, range(5), lambda _, tensor: tensor.view(16, -1).chunk(split))
    model.to(memory_format=layout)
    run(model, *build(model, optimizer="Muon", **rule("weight", **keys)), range(5))
    assert miss(model, expected, start) < 0.03 and model.weight.is_contiguous(memory_format=layout)


def test_the_outputs_of_transformers_conv1d_and_of_transposed_convolutions_lie_in_dimension_1():
    from transformers.pytorch_utils import Conv1D

    check(Conv1D(12, 4), {"split": 3}, lambda _, tensor: tensor.chunk(3, -1))
    check(Conv1D(12, 4), {"rows": "9:"}, lambda _, tensor: [tensor[..., 9:]])
    check(nn.ConvTranspose1d(4, 6, 3, bias=False), {"split": 2}, lambda _, tensor: tensor.chunk(2, 1))


def experts_of(family):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 4, "num_local_experts": 3}
    if family == "qwen3":
        config = transformers.Qwen3MoeConfig(hidden_size=8, moe_intermediate_size=4, num_experts=3)
        module = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeExperts(config)
    elif family == "gpt_oss":
        module = transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts(transformers.GptOssConfig(**sizes))
    else:
        module = transformers.models.llama4.modeling_llama4.Llama4TextExperts(transformers.Llama4TextConfig(**sizes))
    for name in [name for name, _ in module.named_parameters() if name != "gate_up_proj"]:
        delattr(module, name)
    nn.init.normal_(module.gate_up_proj)
    return module


@pytest.mark.parametrize(
    "family, gate_and_up",  # as each `forward` takes them apart. The matrices are square, so shapes do not tell.
    [
        ("qwen3", lambda matrix: matrix.chunk(2, 0)),
        ("llama4", lambda matrix: matrix.chunk(2, 1)),
        ("gpt_oss", lambda matrix: [matrix[:, ::2], matrix[:, 1::2]]),
    ],
)
def test_fused_experts_are_cut_the_way_that_their_model_reads_them(family, gate_and_up):
    keys = {"as_matrices": True, "split": 2}
    check(experts_of(family), keys, lambda _, stack: [piece for matrix in stack for piece in gate_and_up(matrix)])


def test_a_stack_of_unknown_layout_needs_split_dim():
    assert "split_dim" in problem(weights(stack=(3, 8, 8)), **rule("stack", as_matrices=True, split=2))
    keys = {"as_matrices": True, "split": 2, "split_dim": 1}
    check(weights(stack=(3, 8, 8)), keys, lambda _, stack: [piece for matrix in stack for piece in matrix.chunk(2, 1)])


def test_an_annotation_asks_for_a_split_by_a_rules_name():
    model = box({"qkv": "fused"}, qkv=(6, 2), out=(6, 2))
    tensors = OptimizerFactory(lr=0.1, rules={"fused": {"split": 3}}).plan(model).to_dict()["tensors"]
    assert [tensors[name].get("cut") for name in ("qkv", "out")] == ["3 pieces of 2x2 from 6x2", None]


@pytest.mark.parametrize("name", ["SparseAdam", "SGD", "Adagrad"])
@pytest.mark.parametrize("keys", [{"rows": "6:"}, {"rows": [1, 7, 8]}, {"split": 2}], ids=str)
def test_sparse_gradients(name, keys):
    model, expected = Net(sparse=True), Net(sparse=True)
    for own in (model, expected):
        own.requires_grad_(False).embed.requires_grad_(True)
    start, by_hand = model.embed.weight.detach().clone(), getattr(optim, name)([expected.embed.weight], lr=0.1)
    others = [] if "split" in keys else sorted({*range(10)} - {*(range(6, 10) if keys["rows"] == "6:" else (1, 7, 8))})
    for step in range(5):  # without decay, and with these classes, each row goes its own way
        train(expected, by_hand, steps=[step]).embed.weight.detach()[others] = start[others]
    assert_same_weights(train(model, *build(model, optimizer=name, **rule("embed", **keys))), expected, atol=1e-6)


@pytest.mark.parametrize("match", ["embed", "head.weight"])
@pytest.mark.parametrize("more", [{}, {"in_backward": True}], ids=str)
def test_a_tied_tensor_has_its_rows_under_either_name(match, more):
    model, expected = Net(), Net()
    for own in (model, expected):
        own.head.weight = own.embed.weight
    start, by_hand = model.embed.weight.detach().clone(), optim.AdamW(expected.parameters(), lr=0.1)
    for step in range(5):
        train(expected, by_hand, steps=[step]).embed.weight.detach()[:7] = start[:7]
    train(model, *build(model, optimizer="AdamW", **rule(match, rows="7:"), **more))
    assert_same_weights(model, expected, atol=1e-5)


@pytest.mark.parametrize("precision", ["master", "stochastic"])
def test_rows_and_pieces_in_half_precision(precision):
    model = weights(torch.bfloat16, w=(24, 256))
    start, make = copy.deepcopy(model), functools.partial(optim.Adafactor, lr=0.02)
    expected = as_own_parameters(model, make, range(20), lambda _, tensor: tensor[8::2].chunk(2), clip=1.0)
    settings = {"optimizer": "Adafactor", "lr": 0.02, "max_grad_norm": 1.0, "precision": precision}
    run(model, *build(model, **settings, **rule("w", rows=list(range(8, 24, 2)), split=2)), range(20))
    assert miss(model, expected, start) < (0.01 if precision == "master" else 0.2)
    assert torch.equal(model.w[:8], start.w[:8]) and torch.equal(model.w[9::2], start.w[9::2])


CUTS = {
    "some": {"match": "a", "rows": [1, 5]},
    "fused": {"match": "b", "split": [2, 1]},
    "stack": {"match": "c", "as_matrices": True},
}


def cut_model():
    return weights(a=(8, 4), b=(6, 4), c=(2, 4, 4))


@pytest.mark.parametrize("stop", [0, 3])
@pytest.mark.parametrize("way", WAYS_TO_RESUME)
@pytest.mark.parametrize("optimizer", ["AdamW", "Muon", "Adafactor", "pytorch_optimizer.SOAP"])
def test_a_resume_is_exact(optimizer, way, stop, tmp_path):
    factory, model = OptimizerFactory(optimizer=optimizer, lr=0.01, rules=CUTS), cut_model()
    pair = factory(model)
    other = resumed(way, factory, run(model, *pair, range(stop)), *pair, tmp_path)
    assert_same_weights(run(*other, range(stop, 7)), run(model, *pair, range(stop, 7)))


@pytest.mark.parametrize(
    "change, name",
    [
        ({"some": {"match": "a", "rows": [1, 6]}}, "a"),
        ({"some": None}, "a"),
        ({"fused": {"match": "b", "split": [1, 2]}}, "b"),
        ({"fused": None}, "b"),
    ],
    ids=str,
)
@pytest.mark.parametrize("backwards", [False, True])
def test_a_checkpoint_of_another_cut_starts_that_tensor_afresh_and_says_so(change, name, backwards):
    before, after = [CUTS, {**CUTS, **change}][:: -1 if backwards else 1]
    model = cut_model()
    old, scheduler = build(model, rules=before)
    run(model, old, scheduler, range(2))
    new, _ = build(model, rules=after)
    with pytest.warns(UserWarning, match=name):
        report = new.load_state_dict(old.state_dict())
    assert report.new == [name] and model[name] not in new.state and model.c in new.state


@pytest.mark.parametrize(
    "rules",
    [
        {"a": {"rows": [12]}},
        {"a": {"rows": "5:20"}},
        {"a": {"rows": "12:"}},
        {"a": {"rows": []}},
        {"a": {"rows": [1, -11]}},
        {"a": {"split": 5}},
        {"a": {"split": [3, 2]}},
        {"a": {"split": {"size": 5}}},
        {"a": {"split_dim": 1}},
        {"a": {"split": 2}, "b": {"split": 3}},
        {"a": {"rows": "1:"}, "b": {"rows": "2:"}},
    ],
    ids=str,
)
def test_what_does_not_fit_names_the_tensor_and_its_shape(rules):
    rules = {name: {"match": "qkv", **keys} for name, keys in rules.items()}
    assert "qkv (12, 6)" in problem(weights(qkv=(12, 6)), rules=rules)


def test_a_bare_number_of_rows_is_told_its_cause():
    assert "unquoted 10:20" in problem(**rule("w", rows=620))


def test_a_resize_after_the_build_is_told_to_refresh():
    model = weights(table=(6, 2))
    pair = build(model, **rule("table", rows="4:"))
    model.table.data = torch.zeros(8, 2)
    with pytest.raises(RuntimeError, match="table has the shape.*refresh"):
        run(model, *pair, range(1))


def test_the_plan_shows_the_cuts_and_counts_only_what_trains():
    plan = OptimizerFactory(lr=0.1, rules=CUTS).plan(cut_model())
    assert sum(group["elements"] for group in plan.to_dict()["torch_groups"].values()) == 2 * 4 + 24 + 32
    assert "rows [1, 5]" in plan.why("a") and "rules.some" in plan.why("a") and "4x4, 2x4" in plan.why("b")
    assert "rows [1, 5]" in str(plan)


def test_scaling_laws_use_the_fans_of_the_piece():
    law = {"of": "fan_out", "power": -1, "base": 1}
    assert values(weights(qkv=(12, 6)), "lr", lr=1, **rule("qkv", split=3, lr_mult=law)) == {"qkv": 0.25}


def test_compare_and_infer_config_know_of_cuts():
    model, factory = cut_model(), OptimizerFactory(lr=0.1, rules=CUTS)
    assert {difference.name for difference in compare(model, optim.Adam(model.parameters(), 0.1), factory)} == {*"abc"}
    optimizer, _ = factory(model)
    assert compare(model, optimizer, OptimizerFactory.from_config(infer_config(model, optimizer))) == []


@pytest.mark.parametrize("decay, kinds", [(0.1, ["masked"]), (0.0, [])])
def test_lint_finds_a_decayed_table_whose_gradient_is_masked(decay, kinds):
    model = Net()
    model.embed.weight.register_hook(lambda grad: grad * (torch.arange(10) > 7)[:, None])
    findings = lint(model, optim.AdamW(model.embed.parameters(), weight_decay=decay))
    assert [finding.kind for finding in findings if finding.name == "embed.weight"] == kinds

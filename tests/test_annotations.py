import copy
import gc
import weakref

import pytest
import torch
from helpers import box, build, by_name, problem, set_grads, values
from torch import nn

from paramgroups import ConfigError, OptimizerFactory, annotate

A = {"a": {"lr": 1}}
AB = {"a": {"lr": 1}, "b": {"lr": 2}}


def groups_of(model, groups=A, **more):
    return values(model, "group", groups=groups, **more)


def test_class_attribute_instance_attribute_and_property():
    class ByClass(nn.Linear):
        param_groups = {"bias": "a"}

    class ByProperty(nn.Linear):
        @property
        def param_groups(self):
            return {"weight" if self.in_features == 1 else "bias": "a"}

    overridden = ByClass(1, 1)
    overridden.param_groups = {"weight": "a"}
    model = nn.Sequential(ByClass(1, 1), overridden, ByClass(1, 1), ByProperty(1, 1), ByProperty(2, 1))
    assert [name for name, group in groups_of(model).items() if group == "a"] == [
        *("0.bias", "1.weight", "2.bias", "3.weight", "4.bias")
    ]


def test_annotate_adds_to_one_instance_only():
    class Tagged(nn.Linear):
        param_groups = {"bias": "a"}

    first = annotate(Tagged(1, 1), {"weight": "b"})
    annotate(copy.copy(first), {"bias": "b"})
    model = nn.Sequential(first, Tagged(1, 1), copy.deepcopy(first))
    assert Tagged.param_groups == {"bias": "a"}
    assert groups_of(model, AB) == {
        **{"0.weight": "b", "0.bias": "a", "1.weight": "default", "1.bias": "a", "2.weight": "b", "2.bias": "a"}
    }
    with pytest.raises(ConfigError, match="found 3"):
        annotate(first, {"weight": 3})


def test_child_dot_self_is_the_member_called_self_if_there_is_one():
    model = box({"attention.self": "a"}, attention=box(self=box(w=(1,)), output=box(w=(1,))))
    assert groups_of(model) == {"attention.self.w": "a", "attention.output.w": "default"}


def test_a_rule_in_an_annotation_leaves_the_group_alone_and_reaches_all_below():
    model = box({"self": ["a", "slow"], "x": "slow"}, x=box(w=(1,)), y=box({"self": "default"}, w=(1,)))
    optimizer, _ = build(model, groups=A, rules={"slow": {"lr_mult": 0.5}})
    assert by_name(optimizer, "lr") == {"x.w": 0.5, "y.w": 0.05}
    assert values(model, "lr", groups=A, rules={"slow": None}) == {"x.w": 1, "y.w": 0.1}


def test_members_that_are_none_may_be_named():
    model = box(
        {"head": "a", "head.weight": "a", "fc.bias": "a", "w": "a"}, head=None, fc=nn.Linear(1, 1, bias=False), w=(1,)
    )
    assert groups_of(model) == {"w": "a", "fc.weight": "default"}


def test_parameter_lists_and_dicts():
    two = [nn.Parameter(torch.ones(1)) for _ in range(4)]
    model = box(
        {"list.1": "a", "dict": "b"},
        list=nn.ParameterList(two[:2]),
        dict=nn.ParameterDict({"x": two[2], "param_groups": two[3]}),
    )
    assert groups_of(model, AB) == {"list.0": "default", "list.1": "a", "dict.x": "b", "dict.param_groups": "b"}


def test_a_mapping_is_a_model_and_its_keys_annotate():
    model = {
        "a": nn.Linear(1, 1, bias=False),
        "train": [torch.ones(1, requires_grad=True)],
        "b": nn.Parameter(torch.ones(1)),
    }
    assert groups_of(model, AB) == {"a.weight": "a", "train.0": "default", "b": "b"}
    named = dict(box(x=nn.Linear(1, 1)).named_parameters())
    assert groups_of(named, {"a": {"match": "x.bias"}}) == {"x.weight": "default", "x.bias": "a"}


@pytest.mark.parametrize(
    ("model", "text"),
    [
        (nn.Linear(1, 1).parameters(), "Pass the module itself"),
        ({"x": nn.Linear(1, 1).parameters()}, "model['x']: found a generator"),
        ({"x": torch.ones(1, requires_grad=True) * 2}, "computed from other tensors"),
        ({"x.weight": nn.Parameter(torch.ones(1)), "x": nn.Linear(1, 1)}, "two tensors get one name"),
        (nn.ReLU(), "nothing is left to train"),
        (nn.Linear(1, 1).requires_grad_(False), "nothing is left to train"),
        (nn.LazyLinear(2), "lazy parameters have no shape yet: weight, bias. Run one forward pass"),
    ],
)
def test_what_is_no_model_to_train(model, text):
    assert text in problem(model)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_shared_module_is_stepped_once(frozen):
    shared = box(w=(1,)).requires_grad_(not frozen)
    model = box(a=box(own=box(w=(1,)), shared=shared), b=box(own=box(w=(1,)), shared=shared))
    optimizer, _ = build(model, optimizer="SGD")
    set_grads(model, 1)
    optimizer.step()
    assert shared.w.item() == pytest.approx(1 if frozen else 0.9)


def test_annotation_mistakes_are_listed_together_with_the_nearest_names():
    model = box({"bakbone": "a", "head": "haed"}, backbone=box(w=(1,)), head=box(w=(1,)))
    text = problem(model, groups={"a": {"optional": True}, "head": {}})
    assert text.startswith("3 problems")
    assert 'no module or parameter "bakbone". Did you mean "backbone"?' in text
    assert 'neither a group nor a rule. Did you mean "head"?' in text
    assert 'groups.head: no parameter is in this group. Module.param_groups names "haed"' in text
    with pytest.warns(UserWarning) as caught:
        assert set(groups_of(model, {"a": {"optional": True}, "head": {}}, strict=False).values()) == {"default"}
    assert len(caught) == 3


def test_malformed_annotations():
    class Broken(nn.Linear):
        @property
        def param_groups(self):
            return self.missing

    assert "has no attribute 'missing'" in problem(Broken(1, 1))
    assert "is a list. Make it a mapping" in problem(box(["a"], w=(1,)))
    assert "names the groups a and b" in problem(box({"w": ["a", "b"]}, w=(1,)), groups=AB)


def test_a_cycle_and_deep_nesting_are_refused():
    model = box(a=box(w=(1,)))
    model.a.parent = model
    assert '"a.parent" is its own ancestor' in problem(model)
    model = box(w=(1,))
    for depth in range(1, 202):
        model = box(inner=model)
        if depth == 200:
            assert len(groups_of(model, {})) == 1
    assert "depth of more than 200" in problem(model)


def test_nested_sharing_is_planned_or_refused_but_never_hangs():
    model = box(w=(1,))
    for depth in range(1, 61):
        model = box(a=model, b=model)
        if depth == 16:
            assert groups_of(model, {"x": {"match": "b.b"}}) == {"a." * 16 + "w": "x"}
    assert "shared modules have more than 500,000 names" in problem(model)


def test_a_plan_holds_no_tensor_or_module():
    model = box({"w": "a"}, w=(1,), x=nn.Linear(1, 1))
    gone = [weakref.ref(model), weakref.ref(model.w)]
    plan = OptimizerFactory(lr=1, groups=A).plan(model)
    del model
    assert gc.isenabled()
    gc.collect()
    assert [ref() for ref in gone] == [None, None] and "x.bias" in str(plan)


def test_a_method_that_is_called_param_groups_is_no_annotation():
    class OfAnotherLibrary(nn.Linear):
        def param_groups(self, base_lr=5e-4):
            return [{"params": self.parameters(), "lr": base_lr}]

    assert values(annotate(OfAnotherLibrary(1, 1), {"bias": "a"}), "lr", lr=1, groups={"a": {"lr": 2}}) == {
        "weight": 1,
        "bias": 2,
    }

"""`roles`, `first_blocks` and `last_blocks`, and what the reports say of what was inferred."""

import pickle

import pytest
import transformers as hf
import zoo
from helpers import Block, box, problem, selected, values
from torch import nn

from paramgroups import OptimizerFactory


def tower(count):
    return box(embed=nn.Embedding(5, 2), blocks=nn.ModuleList(Block(2) for _ in range(count)), norm=nn.LayerNorm(2))


def under(model, *paths):
    return {name for name, _ in model.named_parameters() if name.startswith(tuple(f"{path}." for path in paths))}


def having(model, role, roles):
    rates = values(model, "lr", lr=1, roles=roles, rules={"probe": {"match": {"role": role}, "lr_mult": 2}})
    return {name for name, lr in rates.items() if lr == 2}


def test_the_roles_that_build_on_a_given_one_follow():
    model = box({"head": "head"}, a=nn.Linear(2, 2), b=nn.Linear(2, 2), head=nn.Linear(2, 3))
    assert having(model, "head", {"head": "a"}) == under(model, "a")
    assert having(model, "hidden", {"head": "a"}) == {"b.weight", "head.weight"}
    assert having(model, "head", {"head": [{"role": "head"}, "b"]}) == under(model, "b", "head")
    for role in ("norm", "embedding", "expert", "bias"):
        assert having(model, "hidden", {role: "a"}) == {"b.weight"}
    for role in ("norm", "bias"):
        assert "a.weight" in having(model, "no_decay", {role: "a"})


def test_faults_in_roles():
    assert 'roles.haed: unknown role. Did you mean "head"?' in problem(roles={"haed": "a"})
    assert 'roles.head: "haed" matches no parameter. Did you mean "head"?' in problem(
        box(head=nn.Linear(1, 1)), roles={"head": "haed"}
    )
    assert "only a rule can select by group" in problem(roles={"head": {"group": "default"}})


def test_first_and_last_blocks():
    model = box(text=tower(3), vision=tower(4))
    assert selected(model, {"name": "vision", "last_blocks": 2}) == under(model, "vision.blocks.2", "vision.blocks.3")
    assert selected(model, {"name": "text", "first_blocks": 1, "ndim": 2}) == {"text.blocks.0.fc.weight"}
    assert selected(model.text, {"first_blocks": 2, "last_blocks": 2}) == under(model.text, "blocks.1")
    assert selected(model.text, {"first_blocks": 0}) == set()


def test_blocks_are_counted_through_stages_and_frozen_or_not():
    model = zoo.resnet((2, 1)).requires_grad_(False)
    trained = values(model, "lr", rules={"top": {"match": {"last_blocks": 2}, "frozen": False}})
    assert set(trained) == under(model, "resnet.encoder.stages.0.layers.1", "resnet.encoder.stages.1")


@pytest.mark.parametrize(
    ("model", "count", "text"),
    [
        (box(a=tower(2), b=tower(3)), 1, 'there are 2 stacks of blocks: "a.blocks.*" (2 blocks), "b.blocks.*"'),
        (tower(2), 3, "is 3, but there are 2 blocks"),
        (nn.Linear(1, 1), 1, "no stack of repeated blocks"),
        (None, 1.5, "found 1.5. Write a whole number"),
    ],
)
def test_blocks_that_cannot_be_counted(model, count, text):
    found = problem(model, groups={"top": {"match": {"last_blocks": count}}})
    assert found.startswith(f"1 problem\n  groups.top.match.last_blocks: {text}")


def test_a_tied_table_gets_the_smallest_factor_of_two_rules():
    model = hf.T5Model(hf.T5Config(d_model=4, d_kv=2, d_ff=4, num_layers=2, num_heads=2, vocab_size=9))
    rules = {"encoder": {"match": "encoder", "layer_decay": 0.5}, "decoder": {"match": "decoder", "layer_decay": 0.25}}
    assert values(model, "lr", lr=1, rules=rules)["shared.weight"] == 0.25**3


def test_the_order_of_layers_holds_unless_they_interleave():
    def order(model, layers):
        plan = OptimizerFactory(lr=1, rules={"depth": {"layer_decay": 0.5, "layers": layers}}).plan(model)
        return list(plan.to_dict()["layer_decay"]["depth"])

    assert order(box(a0=Block(2), a1=Block(2), b0=Block(2)), ["b?", "a?"]) == ["b0", "a0", "a1"]
    assert order(box(a0=Block(2), b0=Block(2), a1=Block(2)), ["b?", "a?"]) == ["a0", "b0", "a1"]


def test_the_reports_show_an_inference_with_its_evidence_and_its_key():
    factory = OptimizerFactory(lr=1, groups={"top": {"match": {"role": "head"}}}, rules={"depth": {"layer_decay": 0.5}})
    plan = pickle.loads(pickle.dumps(factory.plan(zoo.llama())))
    grounds = "(it is the only layer outside base_model; override: roles.head)"
    for text in (str(plan), plan.why("lm_head.weight"), plan._repr_html_()):
        assert grounds in " ".join(text.split())
    assert "before the blocks of depth (seen in a pass on the meta device;" in plan.why("model.embed_tokens.weight")
    assert plan.to_dict()["inferred"][0]["tensors"] == ["lm_head.weight"]

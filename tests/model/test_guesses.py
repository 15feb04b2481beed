"""The inferred head, hidden matrices and depth, against the autograd graph of real forward passes."""

import copy

import guesses
import pytest
import torch
import transformers as hf
import zoo
from flow import trace
from helpers import DATA, Block, box
from model_zoo import Assembled, data, transformers_models
from torch import nn

from paramgroups import OptimizerFactory


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(24, 8)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def stack(count=3):
    return nn.Sequential(*(Residual() for _ in range(count)))


class Body(nn.Module):
    def __init__(self, classes=0):
        super().__init__()
        self.stem, self.blocks, self.norm = nn.Linear(5, 8), stack(), nn.LayerNorm(8)
        self.head = nn.Linear(8, classes) if classes else nn.Identity()

    def get_classifier(self):
        return self.head

    def features(self, x):
        return self.norm(self.blocks(self.stem(x)))

    def forward(self, x):
        return self.head(self.features(x))


def chain(order, **members):
    """The members are declared as given, and run in `order`."""

    def run(model, x):
        for name in order.split():
            x = getattr(model, name)(x)
        return x

    return Assembled(run, **members)


def with_teacher():
    student = chain("backbone fc", backbone=Body(), fc=nn.Linear(8, 3))
    return chain("student", student=student, slow=copy.deepcopy(student).requires_grad_(False))


def detector():
    def run(m, x):
        x = m.layers(m.input_proj(x))
        return m.class_embed(x), m.bbox_embed(x)

    boxes = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4))
    return Assembled(run, class_embed=nn.Linear(8, 7), bbox_embed=boxes, input_proj=nn.Linear(5, 8), layers=stack())


def unet():
    halves = {"down_blocks": stack(2), "up_blocks": stack(2), "mid_block": Residual()}
    order = "conv_in down_blocks mid_block up_blocks conv_out"
    return chain(order, conv_in=nn.Linear(5, 8), **halves, conv_out=nn.Linear(8, 5))


def two_towers():
    def run(m, x):
        words = m.ln_final(m.text(m.token_embedding(torch.ones(2, dtype=torch.long)) + m.positional_embedding))
        return words @ m.text_projection, m.visual(x)

    tensors = {"positional_embedding": (2, 8), "text_projection": (8, 6)}
    tensors = {name: nn.Parameter(torch.ones(shape)) for name, shape in tensors.items()}
    text = {"text": chain("layers", layers=stack()), "token_embedding": nn.Embedding(9, 8), "ln_final": nn.LayerNorm(8)}
    return Assembled(run, **tensors, visual=Body(6), **text)


MODELS = {
    "headless backbone": lambda: chain("backbone fc", backbone=Body(), fc=nn.Linear(8, 3)),
    "old head feeds": lambda: chain("backbone fc", backbone=Body(20), fc=nn.Linear(20, 3)),
    "old head unused": lambda: Assembled(
        lambda m, x: m.fc(m.backbone.features(x)), backbone=Body(20), fc=nn.Linear(8, 3)
    ),
    "head first": lambda: chain("stem blocks head", head=nn.Linear(8, 3), blocks=stack(), stem=nn.Linear(5, 8)),
    "closing embedding": lambda: chain("trunk embedding", trunk=Body(), embedding=nn.Linear(8, 6)),
    "frozen teacher": with_teacher,
    "detector": detector,
    "unet": unet,
    "two towers": two_towers,
}


@pytest.mark.parametrize("name", MODELS)
def test_models_as_people_assemble_them(name):
    model = MODELS[name]()
    verdicts = guesses.judge(model, trace(model, model(data(2, 5))))
    assert {what: (v.faults, v.said) for what, v in verdicts.items()} == dict.fromkeys(
        ("head", "hidden", "depth"), ([], [])
    )


def test_the_judge_finds_a_wrong_guess():
    model = chain("head blocks stem", stem=nn.Linear(8, 8), blocks=stack(), head=nn.Linear(5, 8))
    verdicts = guesses.judge(model, trace(model, model(data(2, 5))))
    assert verdicts["head"].faults == ["-stem.weight", "+head.weight"]
    assert "stem.weight comes after the blocks" in verdicts["depth"].faults


def test_a_sample_of_transformers():
    names = (DATA / "transformers_sample.txt").read_text().splitlines()  # every 17th of version 5.27
    traced = guesses.traced(model for model in transformers_models() if model[0] in names)
    outcomes = {(name, what): v.outcome for name, *rest, _ in traced for what, v in guesses.judge(*rest).items()}
    assert len(outcomes) > 75
    assert [key for key, outcome in outcomes.items() if outcome == "silently wrong"] == []
    assert list(outcomes.values()).count("right") > 0.9 * len(outcomes)


def plan(model, role, **settings):
    with pytest.warns(UserWarning) as caught:
        OptimizerFactory(lr=1, groups={"chosen": {"match": {"role": role}}}, **settings).plan(model)
    return " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("model", "role", "doubt"),
    [
        (box(net=Body(20), fc=nn.Linear(8, 3)), "head", "net.head may be an old head"),
        (box(blocks=stack(), a=nn.Linear(8, 2), b=nn.Linear(8, 8)), "head", "b may give an output too"),
        (box(blocks=stack(), heads=nn.ModuleList(nn.Linear(8, 4) for _ in range(3))), "head", "heads.0 is one of a"),
        (box(blocks=stack(), thing=(8, 8), head=nn.Linear(8, 3)), "hidden", "not tables: thing"),
    ],
)
def test_a_doubt_warns_until_roles_settles_it(model, role, doubt):
    assert doubt in (said := plan(model, role)) and f"roles.{role}" in said
    OptimizerFactory(lr=1, groups={"chosen": {"match": {"role": role}}}, roles={role: {"role": role}}).plan(model)


def test_a_doubtful_depth_warns_until_it_is_settled():
    model = box(blocks=nn.ModuleList([Block(2), Block(2)]), pre_norm=nn.LayerNorm(2))

    def factor(roles=None, **rule):
        factory = OptimizerFactory(lr=1, roles=roles, rules={"depth": {"layer_decay": 0.5, **rule}})
        return factory.plan(model).to_dict()["tensors"]["pre_norm.weight"]["lr"]

    with pytest.warns(UserWarning, match="it is a guess that pre_norm comes before the blocks"):
        assert factor() == 0.125
    assert (factor(roles={"embedding": "pre_norm"}), factor(exclude="pre_norm")) == (0.125, 1)


def mixtral():
    config = hf.MixtralConfig(**zoo.SMALL, num_key_value_heads=1, num_hidden_layers=2, num_local_experts=4)
    return hf.MixtralForCausalLM(config)


def test_experts_that_hidden_leaves_behind():
    model = mixtral()
    sizes = {name: tensor.numel() for name, tensor in model.named_parameters()}
    experts = {name for name in sizes if ".experts." in name}
    assert f"{100 * sum(map(sizes.get, experts)) / sum(sizes.values()):.1f}%" in plan(model, "hidden")
    for match in ({"role": "expert"}, "*.experts"):
        groups = {"hidden": {"match": {"role": "hidden"}}, "moe": {"match": match}}
        tensors = OptimizerFactory(lr=1, groups=groups).plan(model).to_dict()["tensors"]
        assert {name for name, tensor in tensors.items() if tensor["group"] == "moe"} == experts

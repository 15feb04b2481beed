"""The head, the hidden matrices and the depths without an example, against the autograd graph of real passes."""

import copy
import random
import threading

import pytest
import roles
import torch
import transformers as hf
import zoo
from flow import trace
from helpers import DATA, Net, box, problem, selected, values
from model_zoo import KNOWN, Assembled, Known, data, transformers_models
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

from paramgroups import ConfigError, OptimizerFactory, annotate

pytestmark = pytest.mark.slow

DEPTH = {"depth": {"layer_decay": 0.5}}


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


# A pass of ours does not reach all their matrices.
REFUSED = ("old head unused",)


@pytest.mark.parametrize("name", MODELS)
def test_models_as_people_assemble_them(name):
    model = MODELS[name]()
    flow = trace(model, model(data(2, 5)))
    unaided = {verdict.outcome for verdict in roles.judge(model, flow).values()}
    assert unaided == {"refused" if name in REFUSED else "right"} or (
        name in ("head first", "detector", "two towers") and "wrong" not in unaided
    )
    verdicts = roles.judge(model, flow, example=lambda: model(data(2, 5)))
    assert {what: verdict for what, verdict in verdicts.items() if verdict.outcome != "right"}.keys() == (
        {"depth"} if name == "old head unused" else set()
    )


def test_the_judge_finds_a_wrong_plan():
    model = chain("head blocks stem", stem=nn.Linear(8, 8), blocks=stack(), head=nn.Linear(8, 8))
    flow = trace(model, model(data(2, 8)))
    verdicts = roles.judge(model, flow, Known(set(), 4), lambda: model.head(model.blocks(model.stem(data(2, 8)))))
    assert verdicts["head"] == ("wrong", ["-stem.weight", "+head.weight"])
    assert {"stem.weight comes after the blocks", "3 levels, for a depth of 4"} <= set(verdicts["depth"].details)


def test_a_sample_of_transformers():
    names = (DATA / "transformers_sample.txt").read_text().splitlines()  # every 17th of version 5.27
    traced = roles.traced(model for model in transformers_models() if model[0] in names)
    outcomes = {
        (name, what): verdict.outcome
        for name, model, flow, _ in traced
        for what, verdict in roles.judge(model, flow, KNOWN.get(name, roles.NOTHING_KNOWN)).items()
    }
    assert len(outcomes) > 75
    assert [key for key, outcome in outcomes.items() if outcome == "wrong"] == []
    assert list(outcomes.values()).count("right") > 0.8 * len(outcomes)


class Meter:
    total = 0

    def __init__(self):
        self.seen, self.lock = [], threading.Lock()


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)
        self.calls, self.meter, self.cache = 0, Meter(), {}
        self.count = lambda: setattr(self, "calls", self.calls + 1)

    def forward(self, x):
        self.count()
        self.cache["x"] = x = self.norm(self.first(x)) * random.random() * torch.rand(())
        self.meter.seen.append(x)
        print("running")
        assert (x == x).all() and not x.isnan().any()
        return self.last(x)


def test_our_pass_touches_nothing_of_the_users(capsys):
    model, hooked = Restless().eval(), []
    model.first.register_forward_hook(lambda *_: hooked.append(True))
    before, states = copy.deepcopy(model.state_dict()), (torch.get_rng_state(), random.getstate())
    assert selected(model, {"role": "head"}) == {"last.weight", "last.bias"}
    assert (model.calls, model.meter.seen, model.cache, hooked, model.training) == (0, [], {}, [], False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert capsys.readouterr().out == ""


def test_a_config_that_needs_no_pass_runs_none(monkeypatch):
    calls = []
    monkeypatch.setattr(Net, "forward", lambda *_: calls.append(True))
    selected(Net(), {"role": ["no_decay", "embedding", "expert"]})
    values(
        Net(),
        "lr",
        roles={"head": "head"},
        groups={"m": {"match": {"role": "hidden"}}},
        rules={"d": {"layer_decay": 0.5, "layers": "blocks.*"}},
    )
    assert not calls
    assert "roles.head" in problem(Net(), groups={"m": {"match": {"role": "hidden"}}}) and calls


def test_a_loop_that_waits_for_a_value_ends():
    class Waiting(Restless):
        def forward(self, x):
            while not x.isnan().any():
                x = x.detach()

    model = Waiting()
    model.example_input_array = torch.ones(2, 5)
    assert "does not end without real values" in problem(model, groups={"top": {"match": {"role": "head"}}})


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.out, self.body = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)), Body()

    def forward(self, x, time):
        return self.out(self.body(x) + time)


def test_each_remedy_of_the_error_works():
    head = {"role": "head"}
    text = problem(TwoInputs(), groups={"top": {"match": head}})
    for line in (
        "roles: {head: [LAYER]}",
        'param_groups = {"LAYER": "head"}   # in class TwoInputs',
        "factory(model, ..., example=lambda: model(x, time))",
    ):
        assert f"\n      {line}" in text
    assert "Its parts are out, body." in text and "missing 1 required positional argument" in text
    assert selected(annotate(TwoInputs(), {"out": "head"}), head) == {
        f"out.{i}.{own}" for i in "01" for own in ("weight", "bias")
    }
    model = TwoInputs()
    model.example_input_array = {"x": torch.ones(2, 5), "time": torch.ones(())}
    assert selected(model, head) == {"out.1.weight", "out.1.bias"}


def test_a_bare_matrix_needs_a_pass_or_a_key():
    model = box({"out": "head"}, fc=nn.Linear(2, 2), weight_table=(2, 2), out=nn.Linear(2, 2))
    text = problem(model, groups={"inner": {"match": {"role": "hidden"}}})
    assert "linear maps or tables: weight_table." in text and 'roles: {hidden: ["fc.weight"]}' in text


def test_get_classifier_counts_only_where_no_other_layer_has_its_width():
    class Declaring(nn.Module):
        pretrained_cfg = {}

        def __init__(self, width):
            super().__init__()
            self.a, self.b = nn.Linear(8, 3), nn.Linear(8, width)

        def get_classifier(self):
            return self.a

    assert selected(Declaring(8), {"role": "head"}) == {"a.weight", "a.bias"}
    assert "roles.head" in problem(Declaring(3), groups={"top": {"match": {"role": "head"}}})


def test_adapters_and_wrappers_need_no_example():
    plain = values(zoo.llama(), "lr", lr=1, rules=DEPTH)
    model = get_peft_model(zoo.llama(), LoraConfig(r=2, target_modules="all-linear", modules_to_save=["lm_head"]))
    layers = model.base_model.model.model.layers
    layers[0], layers[1] = checkpoint_wrapper(layers[0]), torch.compile(layers[1])
    found = values(model, "lr", lr=1, rules=DEPTH)
    assert len(found) == 29 and all(
        lr == plain[name.partition(".lora")[0].removesuffix(".weight") + ".weight"] for name, lr in found.items()
    )
    assert selected(model, {"role": "hidden"}) == found.keys() - {"lm_head.weight"}
    prompted = get_peft_model(zoo.llama(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert selected(prompted, {"role": "head"}) == set()


def test_a_quantised_model_needs_no_example():
    import bitsandbytes

    model = zoo.llama()
    for layer in model.model.layers:
        layer.mlp.up_proj = bitsandbytes.nn.Linear4bit(16, 32, bias=False).to("cpu")
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    found = values(get_peft_model(model, LoraConfig(r=2, target_modules=["up_proj"])), "lr", lr=1, rules=DEPTH)
    assert list(found.values()) == [0.25, 0.25, 0.5, 0.5]


def test_levels_count_blocks_whatever_their_lists_are_called():
    class Stage(nn.Module):
        def __init__(self, count):
            super().__init__()
            self.shrink, self.things = Residual(), nn.Sequential()
            for index in range(count):
                self.things.add_module(f"thing_{'abc'[index]}", zoo.ViTBlock())

        def forward(self, x):
            return self.things(self.shrink(x))

    model = chain(
        "entry parts out", entry=nn.Linear(5, 8), parts=nn.Sequential(*map(Stage, (1, 3, 2))), out=nn.Linear(8, 2)
    )
    found = values(model, "lr", lr=1, rules=DEPTH)
    names = ["entry", "parts.0.things.thing_a.norm1", "parts.1.shrink.up", "parts.1.things.thing_a.norm1", "out"]
    assert [found[f"{name}.weight"] for name in names] == [2**-7, 2**-6, 2**-5, 2**-5, 1]


def test_attention_with_a_layer_for_each_head_is_one_block_with_its_feed_forward():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads, self.out = nn.ModuleList(nn.Linear(8, 12) for _ in range(4)), nn.Linear(16, 8)

        def forward(self, x):
            parts = [head(x).chunk(3, -1) for head in self.heads]
            return x + self.out(torch.cat([(q @ k.mT).softmax(-1) @ v for q, k, v in parts], -1))

    layers = nn.Sequential(*(kind() for _ in range(3) for kind in (Attention, Residual)))
    model = chain("entry layers out", entry=nn.Embedding(5, 8), layers=layers, out=nn.Linear(8, 2))
    found = values(model, "lr", lr=1, rules=DEPTH)
    assert [found[f"layers.{name}.weight"] for name in ("0.out", "1.up", "4.out", "5.up")] == [2**-3] * 2 + [0.5] * 2


def test_lists_of_bare_matrices_that_take_turns_are_no_blocks():
    class Crossing(nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.up = (nn.ParameterList(torch.ones(8, 8) for _ in range(3)) for _ in range(2))
            self.out = nn.Linear(8, 2)

        def forward(self, x):
            for down, up in zip(self.down, self.up):
                x = (x @ down).tanh() @ up
            return self.out(x)

    with pytest.raises(ConfigError, match="other layers run between those of down, up"):
        OptimizerFactory(lr=1, rules=DEPTH).plan(Crossing())


def test_a_frozen_part_that_does_not_run_counts_unless_it_is_a_copy():
    model = chain("body", body=Body(), classifier=nn.Linear(8, 3).requires_grad_(False))
    assert "does not reach classifier.weight" in problem(model, groups={"top": {"match": {"role": "head"}}})


def test_a_pooler_whose_result_is_dropped_needs_no_example():
    def run(m, tokens):
        return m.tags(m.bert(tokens).last_hidden_state)

    model = Assembled(run, bert=hf.BertModel(hf.BertConfig(**zoo.SMALL, num_hidden_layers=2)), tags=nn.Linear(16, 3))
    assert selected(model, {"role": "head"}) == {"tags.weight", "tags.bias"}
    found = values(model, "lr", lr=1, rules=DEPTH)
    assert [found[f"bert.{name}.dense.weight"] for name in ("encoder.layer.0.output", "pooler")] == [0.25, 1]


def test_a_model_of_transformers_that_has_run_before_needs_no_example():
    model = hf.SegformerForSemanticSegmentation(hf.SegformerConfig())
    model(torch.ones(2, 3, 32, 32))
    assert selected(model, {"role": "head"}) == {"decode_head.classifier.weight", "decode_head.classifier.bias"}


def test_a_tower_that_does_not_run_is_in_the_way_only_if_it_trains():
    model = chain("text out", text=Body(), vision=chain("a b", a=stack(2), b=nn.Linear(8, 8)), out=nn.Linear(8, 2))
    assert "a pass on the meta device does not use them: vision." in problem(model, rules=DEPTH)
    model.vision.requires_grad_(False)
    found = values(model, "lr", lr=1, rules=DEPTH)
    assert [found[f"{name}.weight"] for name in ("text.stem", "text.blocks.2.up", "out")] == [2**-4, 0.5, 1]


def test_our_pass_places_the_mask_token_that_an_example_in_evaluation_mode_leaves_out():
    def run(m, x):
        x = m.stem(x)
        return m.out(m.blocks(x + m.token if m.training else x))

    model = Assembled(run, token=nn.Parameter(torch.ones(8)), stem=nn.Linear(5, 8), blocks=stack(), out=nn.Linear(8, 2))
    plan = OptimizerFactory(lr=1, rules=DEPTH).plan(model.eval(), example=lambda: model(torch.ones(2, 5)))
    assert plan.to_dict()["tensors"]["token"]["lr"] == 2**-4


class Relative(nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.query, self.positions, self.gate = (nn.Parameter(torch.ones(8, size)) for size in (8, 4, 1))
        self.key, self.is_fused = nn.Linear(8, 8), is_fused

    def forward(self, x):
        q, k = x @ self.query, self.key(x)
        if self.is_fused:
            return x + nn.functional.scaled_dot_product_attention(q, k, x, q @ self.positions) * (x @ self.gate)
        return x + (q @ k.mT / 2 + q @ self.positions).softmax(-1) @ x * (x @ self.gate)


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("with_example", [False, True])
def test_bare_tensors_are_hidden_unless_they_are_keys_of_attention(is_fused, with_example):
    model = chain("a out", a=Relative(is_fused), out=nn.Linear(8, 2))
    model.example_input_array = x = torch.ones(2, 1, 4, 8)
    factory = OptimizerFactory(lr=1, groups={"maps": {"match": {"role": "hidden"}}})
    tensors = factory.plan(model, example=(lambda: model(x)) if with_example else None).to_dict()["tensors"]
    assert {name for name in tensors if tensors[name]["group"] == "maps"} == {"a.query", "a.gate", "a.key.weight"}


def test_bare_matrices_are_found_by_running_their_own_modules():
    model = box({"out": "head"}, one=Relative(False), out=nn.Linear(8, 2))
    model.one.example_input_array = torch.ones(2, 4, 8)
    assert selected(model, {"role": "hidden"}) == {"one.query", "one.gate", "one.key.weight"}


def with_a_table_and_a_map():
    tensors = {name: nn.Parameter(torch.ones(2, 2)) for name in ("p1", "p2")}
    return Assembled(lambda m, x: m.out((x + m.p1) @ m.p2), **tensors, out=nn.Linear(2, 3))


def test_bare_matrices_that_differ_only_in_a_number_keep_their_own_roles():
    assert selected(with_a_table_and_a_map(), {"role": "hidden"}) == {"p2"}


def test_a_frozen_copy_has_no_hidden_matrices():
    model = chain("net", net=with_a_table_and_a_map(), slow=with_a_table_and_a_map().requires_grad_(False))
    assert selected(model, {"role": "hidden"}, frozen=False) == {"net.p2"}
    rules = {"thaw": {"match": "net", "frozen": False}, "maps": {"match": {"role": "hidden"}, "lr_mult": 2}}
    assert values(model, "lr", lr=1, roles={"head": "*.out"}, rules=rules)["net.p2"] == 2


class Double(nn.Module):
    def __init__(self, inputs=8):
        super().__init__()
        self.first, self.second = nn.Linear(inputs, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.second(self.first(x).relu())


class Wide(nn.Module):
    """A block of the given width, made of two kinds of parts."""

    def __init__(self, width):
        super().__init__()
        mixer = Assembled(lambda m, x: x + m.b(m.a(x)), a=nn.Linear(8, width), b=nn.Linear(width, 8))
        self.parts = nn.Sequential(mixer, Residual(), Residual())

    def forward(self, x):
        return self.parts(x)


def halves():
    def run(m, x):
        skips = [x := block(x) for block in m.down]
        x = m.middle(x)
        for block in m.up:
            x = block(torch.cat([x, skips.pop()], -1))
        return m.out(x)

    down, up = (nn.ModuleList(Double(inputs) for _ in range(3)) for inputs in (8, 16))
    return Assembled(run, down=down, middle=Double(), up=up, out=nn.Linear(8, 2))


def with_a_stem():
    return chain("stem blocks out", stem=nn.Sequential(Double(), Double()), blocks=stack(9), out=nn.Linear(8, 2))


def with_a_transition():
    shrink = Assembled(lambda m, x: m.c(m.a(x)) + m.b(x), **{name: nn.Linear(8, 8) for name in "abc"})
    return chain("parts out", parts=nn.Sequential(stack(2), shrink, stack(3)), out=nn.Linear(8, 2))


def with_wider_stages():
    stages = nn.Sequential(*(nn.Sequential(Wide(width), Wide(width)) for width in (4, 6)))
    return chain("stages out", stages=stages, out=nn.Linear(8, 2))


def with_stages_of_single_layers():
    stages = (nn.Sequential(*(chain("fc", fc=nn.Linear(8, 8)) for _ in range(count))) for count in (1, 2, 4))
    return nn.Sequential(nn.Sequential(*stages), nn.Linear(8, 2))


def with_aliased_weights():
    """The first two layers are registered under a second name, in the module around them."""
    model = chain(
        "a b c out",
        a=chain("fc", fc=nn.Linear(8, 8)),
        b=nn.Sequential(nn.Linear(8, 8)),
        c=nn.Linear(8, 8),
        out=nn.Linear(8, 2),
    )
    model.a.weight, model.b.weight = model.a.fc.weight, model.b[0].weight
    return model


LEVELS = {
    halves: 7,
    with_a_stem: 9,
    with_a_transition: 5,
    with_wider_stages: 4,
    with_stages_of_single_layers: 7,
    with_aliased_weights: 3,
}


@pytest.mark.parametrize(("make", "levels"), LEVELS.items())
def test_the_number_of_levels(make, levels):
    plan = OptimizerFactory(lr=1, rules=DEPTH).plan(make()).to_dict()
    assert min(plan["layer_decay"]["depth"].values()) == 2**-levels


def by_hand(layer):
    """A spectral norm as BigGAN's authors write it."""

    def run(m, x):
        v = nn.functional.normalize(torch.ones(1, len(m.fc.weight)) @ m.fc.weight)
        return nn.functional.linear(x, m.fc.weight / (v @ m.fc.weight.T).norm())

    return Assembled(run, fc=layer)


@pytest.mark.parametrize(
    "norm", [nn.utils.spectral_norm, parametrizations.spectral_norm, parametrizations.orthogonal, by_hand]
)
@pytest.mark.parametrize("with_example", [False, True])
def test_a_weight_that_is_made_by_products_changes_no_role_and_no_depth(norm, with_example):
    model = chain("a b c out", **{name: norm(nn.Linear(8, 8, bias=False)) for name in ("out", "c", "b", "a")})
    factory = OptimizerFactory(lr=1, rules=DEPTH, groups={"top": {"match": {"role": "head"}}})
    tensors = factory.plan(model, example=(lambda: model(torch.ones(2, 8))) if with_example else None).to_dict()[
        "tensors"
    ]
    found = [(tensor["group"], tensor["lr"]) for tensor in tensors.values()]
    assert found == [("top", 1), ("default", 0.5), ("default", 0.25), ("default", 0.125)]


def test_dora_changes_no_depth():
    plain = values(get_peft_model(zoo.llama(), LoraConfig(r=2, target_modules="all-linear")), "lr", lr=1, rules=DEPTH)
    model = get_peft_model(zoo.llama(), LoraConfig(r=2, target_modules="all-linear", use_dora=True))
    assert values(model, "lr", lr=1, rules=DEPTH).items() > plain.items()


def test_a_kernel_that_the_data_scales_is_a_layer():
    class Modulated(nn.Module):
        def __init__(self, outputs):
            super().__init__()
            self.style, self.kernel = nn.Linear(4, 8), nn.Parameter(torch.ones(outputs, 8, 3, 3))

        def forward(self, x, latent):
            kernel = self.kernel * self.style(latent).view(1, 8, 1, 1)
            return nn.functional.conv2d(x, kernel * kernel.square().sum((1, 2, 3), keepdim=True).rsqrt(), padding=1)

    def run(m, latent):
        return m.rgb(m.b(m.a(torch.ones(1, 8, 4, 4), latent), latent), latent)

    model = Assembled(run, rgb=Modulated(3), a=Modulated(8), b=Modulated(8))
    model.example_input_array = torch.ones(4)
    assert selected(model, {"role": "head"}) == {"rgb.kernel"}


def test_a_hidden_state_that_is_returned_too_is_no_head():
    def run(m, x):
        return (first := m.stem(x)), m.out(m.blocks(first))

    model = Assembled(run, stem=nn.Linear(5, 8), blocks=stack(), out=nn.Linear(8, 8))
    assert selected(model, {"role": "head"}) == {"out.weight", "out.bias"}


def plan(model, role, **settings):
    with pytest.warns(UserWarning) as caught:
        OptimizerFactory(lr=1, groups={"chosen": {"match": {"role": role}}}, **settings).plan(model)
    return " ".join(str(warning.message) for warning in caught)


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

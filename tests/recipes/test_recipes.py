"""The presets, composed by Hydra and trained."""

import math
import re

import pytest
import torch
import transformers as hf
import zoo
from helpers import ROOT, Block, Net, assert_same_weights, batch, box, by_name, loss_of, python, set_grads, train
from pytest import approx
from torch import nn, optim

from paramgroups import audit

pytestmark = pytest.mark.slow


def presets(folder):
    return sorted(path.stem for path in (ROOT / "configs" / folder).glob("*.yaml"))


@pytest.mark.parametrize("name", presets("optim/optimizer"))
def test_optimizer_presets_train(preset, name):
    model = Net()
    optimizer, scheduler = preset(f"optim/optimizer={name}", "optim.lr=0.01")(model)
    assert type(optimizer).__name__.lower() == name
    assert loss_of(train(model, optimizer, scheduler, [0] * 5), batch(0)) < loss_of(Net(), batch(0))


HALFWAY = {  # the factor at step 50 of 100
    "constant": 1,
    "cosine": 0.5,
    "exponential": 0.1**0.05,
    "inverse_sqrt": 50 / 4000,
    "linear": 0.5,
    "multistep": 0.1,
    "one_cycle": (1 + math.cos(math.pi * 21 / 70)) / 2,
    "phases": 1,
    "plateau": 1,
    "poly": 0.25,
    "timm_cosine": (1 + math.cos(math.pi * 12 / 25)) / 2,
    "wsd": 1,
}


@pytest.mark.filterwarnings("ignore:.*outlast the run")
@pytest.mark.parametrize("name", presets("optim/schedule"))
def test_schedule_presets(preset, name):
    _, scheduler = preset(f"optim/schedule={name}", "optim.lr=1")(
        Net(), total_steps=100, steps_per_epoch=4, start_step=50
    )
    assert scheduler.get_last_lr() == [approx(HALFWAY[name], rel=1e-5)]


def test_a_users_own_app_sweeps(preset, tmp_path):  # the fixture writes app.yaml
    (tmp_path / "app.py").write_text("""
import hydra, torch, paramgroups

@hydra.main(config_path=".", config_name="app", version_base="1.3")
def main(cfg):
    model = {"body": torch.nn.Linear(1, 1), "head": torch.nn.Linear(1, 1)}
    optimizer, _ = hydra.utils.instantiate(cfg.optim)(model, total_steps=20, start_step=1)
    print("RESULT", type(optimizer).__name__, paramgroups.learning_rates(optimizer))

main()
""")
    overrides = ["optim/optimizer=sgd,adam", "optim/schedule=cosine", "optim.schedule.warmup=10%", "optim.lr=0.3"]
    output = python("app.py", "--multirun", *overrides, "+optim.groups.head.lr=1e-2,2", cwd=tmp_path)
    assert [line for line in output.splitlines() if line.startswith("RESULT")] == [
        f"RESULT {name} {{'default': 0.15, 'head': {head}}}" for name in ("SGD", "Adam") for head in (0.005, 1.0)
    ]


def sam2():
    trunk = box(pos_embed=(1, 2, 2), patch_embed=nn.Conv2d(3, 2, 1), blocks=nn.ModuleList([Block(2), Block(2)]))
    return box(
        image_encoder=box(trunk=trunk, neck=nn.Conv2d(2, 2, 1)), memory_attention=box(layers=nn.ModuleList([Block(2)]))
    )


def hf_vit():
    return hf.ViTForImageClassification(hf.ViTConfig(**zoo.SMALL, num_hidden_layers=2, image_size=16))


def nerfacto():
    return {name: [nn.Parameter(torch.ones(2))] for name in ("proposal_networks", "fields", "camera_opt")}


# The model, the total steps, a step, and at that step some tensors' (lr, weight decay). None is frozen.
RECIPES = {
    "gpt": (
        zoo.gpt2,
        600_000,
        301_000,
        {"transformer.wte.weight": (3.3e-4, 0.1), "transformer.ln_f.weight": (3.3e-4, 0)},
    ),
    "bert": (zoo.bert, 100, 55, {"classifier.weight": (1e-5, 0.01), "bert.embeddings.LayerNorm.weight": (1e-5, 0)}),
    "vit": (hf_vit, 100, 5, {"vit.embeddings.cls_token": (2e-3 * 0.65**3, 0), "classifier.weight": (2e-3, 0.05)}),
    "detr": (
        *(zoo.detr, 300, 200),
        {
            "class_embed.bias": (1e-5, 1e-4),
            "backbone.0.body.layer2.0.conv1.weight": (1e-6, 1e-4),
            "backbone.0.body.conv1.weight": None,
        },
    ),
    "dinov2": (
        *(zoo.dinov2, 1000, 1000),
        {"backbone.patch_embed.proj.weight": (1e-6 * 0.2 * 0.9**3, 0.4), "backbone.blocks.1.ls1.gamma": (9e-7, 0)},
    ),
    "sam2": (
        *(sam2, 100, 50),
        {
            "image_encoder.trunk.pos_embed": (3e-6 * 0.55, 0.1),
            "image_encoder.trunk.patch_embed.weight": (3e-6 * 0.55 * 0.9**3, 0.1),
            "image_encoder.trunk.blocks.1.norm.weight": (3e-6 * 0.55 * 0.9, 0),
            "memory_attention.layers.0.fc.weight": (5e-6 * 0.55, 0.1),
        },
    ),
    "lora_plus": (
        *(zoo.lora_llama, None, 0),
        {
            "model.layers.0.self_attn.q_proj.lora_A.default.weight": (1e-4, 0.01),
            "model.layers.0.self_attn.q_proj.lora_B.default.weight": (1.6e-3, 0.01),
            "model.embed_tokens.lora_embedding_B.default": (1e-6, 0.01),
        },
    ),
    "linear_probe": (
        zoo.resnet,
        90,
        10,
        {"classifier.1.weight": (0.1, 0), "resnet.embedder.embedder.convolution.weight": None},
    ),
    "nerfacto": (
        nerfacto,
        None,
        100_000,
        {"fields.0": (1e-3, 0), "proposal_networks.0": (1e-3, 0), "camera_opt.0": (1e-4, 0)},
    ),
    "muon": (zoo.llama, 100, 90, {"model.layers.0.mlp.up_proj.weight": (0.01, 0.01), "lm_head.weight": (1.5e-4, 0.01)}),
    "gradual_unfreezing": (
        Net,
        100,
        20,
        {"head.weight": (8e-4, 0.01), "blocks.0.fc.weight": (8e-5, 0.01), "embed.weight": (0, 0.01)},
    ),
}


def test_mup_builds_its_narrow_model_from_the_config_and_draws_no_random_numbers(preset):
    layer = {"_target_": "torch.nn.TransformerEncoderLayer", "d_model": 8, "nhead": 2, "dim_feedforward": 16}
    narrow = "{" + ", ".join(f"{key}: {value}" for key, value in layer.items()) + "}"
    model, before = nn.TransformerEncoderLayer(32, 2, 128), torch.get_rng_state()
    optimizer, _ = preset("optim=mup", f"optim.base_shapes={narrow}", "optim.lr=1", "optim.weight_decay=0.1")(model)
    assert torch.equal(before, torch.get_rng_state())
    ratios = {"self_attn.in_proj_weight": 4, "self_attn.out_proj.weight": 4, "linear1.weight": 4, "linear2.weight": 8}
    assert by_name(optimizer, "lr") == {name: 1 / ratios.get(name, 1) for name, _ in model.named_parameters()}
    assert by_name(optimizer, "weight_decay")["linear2.weight"] == approx(0.8)


def test_every_recipe_has_a_test():
    loops = "".join(path.read_text() for path in (ROOT / "tests" / "recipes").glob("test_*.py"))
    with_loops = set(re.findall(r'"optim=(\w+)"', loops))
    assert presets("optim") == sorted({*RECIPES, *with_loops, "base", "mup", "sparse_embeddings", "speech_gan"})


@pytest.mark.parametrize("name", RECIPES)
def test_recipes(preset, name):
    make, total_steps, step, expected = RECIPES[name]
    model = make()
    optimizer, _ = preset(f"optim={name}")(model, total_steps=total_steps, start_step=step)
    lrs, decays = by_name(optimizer, "lr"), by_name(optimizer, "weight_decay")
    for tensor, want in expected.items():
        assert (lrs[tensor], decays[tensor]) == approx(want) if want else not model.get_parameter(tensor).requires_grad
    assert audit(model, optimizer) == []
    tensors = nn.ParameterList(p for group in optimizer.param_groups if group["lr"] for p in group["params"])
    set_grads(tensors, 1)
    optimizer.step()
    assert set(optimizer.state) == set(tensors)


def test_sparse_embeddings(preset):
    ours, theirs = Net(sparse=True), Net(sparse=True)
    table, *rest = theirs.parameters()
    train(theirs, [optim.SparseAdam([table]), optim.AdamW(rest, fused=True)])
    assert_same_weights(train(ours, *preset("optim=sparse_embeddings")(ours)), theirs)


def test_the_speech_gan_equals_its_optimizers_by_hand(preset):
    def play(modules, step):
        for index in range(6):
            noise = torch.randn(4, 2, generator=torch.Generator().manual_seed(index))
            for name, sign in (("mpd", 1), ("decoder", -1)):
                modules[name].zero_grad()
                (sign * modules["mpd"](modules["decoder"](noise)).sigmoid().mean()).backward()
                step(name)
        return nn.ModuleDict(modules)

    def sides():
        torch.manual_seed(0)
        return {"decoder": nn.Linear(2, 2), "mpd": nn.Linear(2, 1)}

    ours, theirs = sides(), sides()
    parts = preset("optim=speech_gan").per_group(ours, total_steps=6)
    plain = {n: optim.AdamW(m.parameters(), 1e-4, (0.0, 0.99), 1e-9, 1e-4, fused=True) for n, m in theirs.items()}
    cycle = {"max_lr": 1e-4, "total_steps": 6, "pct_start": 0.0, "div_factor": 1, "final_div_factor": 1}
    schedulers = {name: optim.lr_scheduler.OneCycleLR(optimizer, **cycle) for name, optimizer in plain.items()}
    assert_same_weights(
        play(ours, lambda name: (parts.step(name), parts.step_schedulers(name))),
        play(theirs, lambda name: (plain[name].step(), schedulers[name].step())),
    )


def on_meta(make, *args, **settings):
    with torch.device("meta"):
        return make(make.config_class(*args, **settings))


def planned(preset, name, model, *overrides):
    tensors = preset(f"optim={name}", *overrides).plan(model, total_steps=1000).to_dict()["tensors"]
    return {name: (tensor["lr"], tensor["weight_decay"]) for name, tensor in tensors.items()}


def test_vit_spares_tokens_and_positions_by_every_librarys_names(preset):
    spared = "cls_token class_token dist_token distillation_token reg_token register_tokens pos_embed pos_embedding"
    model = box(**dict.fromkeys([*spared.split(), "mask_token"], (1, 1, 2)), blocks=nn.Sequential(Block(2), Block(2)))
    found = planned(preset, "vit", model, "~optim.rules.depth")
    assert [name for name, _ in model.named_parameters(recurse=False) if not found[name][1]] == spared.split()


def test_presets_on_the_classes_of_transformers(preset):
    found = planned(preset, "sam2", on_meta(hf.Sam2Model))
    assert found["vision_encoder.backbone.blocks.11.attn.qkv.weight"] == approx((0.9 * 3e-6, 0.1))
    assert found["vision_encoder.backbone.pos_embed"] == found["vision_encoder.neck.convs.0.weight"] == (3e-6, 0.1)
    assert found["mask_decoder.iou_token.weight"] == (5e-6, 0.1)

    found = planned(preset, "dinov2", on_meta(hf.Dinov2ForImageClassification))
    assert found["dinov2.embeddings.patch_embeddings.projection.weight"] == approx((4e-3 * 0.2 * 0.9**13, 0.04))
    assert found["dinov2.encoder.layer.11.layer_scale1.lambda1"] == approx((4e-3 * 0.9, 0))
    assert found["classifier.weight"] == (4e-3, 0.04)

    detr = on_meta(hf.DetrForObjectDetection, backbone_config=hf.ResNetConfig(out_features=["stage4"]))
    found = planned(preset, "detr", detr.requires_grad_())
    rates = [found[f"model.backbone.model.encoder.stages.{n}.layers.0.layer.0.convolution.weight"][0] for n in (0, 1)]
    assert rates == [None, 1e-5] and found["class_labels_classifier.weight"][0] == 1e-4


def test_muon_on_convolutions_builds_and_warns(preset):
    with pytest.warns(UserWarning, match="groups.hidden: is empty, as no tensor has the role hidden"):
        optimizer, _ = preset("optim=muon")(zoo.resnet(), total_steps=100)
    assert isinstance(optimizer, optim.AdamW)


@pytest.mark.parametrize(
    ("make", "first"),
    [
        (hf.RobertaForSequenceClassification, "classifier.dense"),
        (hf.DistilBertForSequenceClassification, "pre_classifier"),
    ],
)
def test_a_probe_warns_of_a_heads_untrained_first_layer(preset, make, first):
    with pytest.warns(UserWarning, match=f"may be untrained: {first}"):
        planned(preset, "linear_probe", on_meta(make))
    factory = preset("optim=linear_probe", f"+optim.roles.head=[{{role: head}},{first}]")
    assert not factory.plan(on_meta(make), total_steps=9).to_dict()["tensors"][f"{first}.weight"]["frozen"]

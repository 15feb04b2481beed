"""Every recipe on a tagged model, against one plain torch optimizer for each tensor.

Those get their values from the recipe's run on the same model without the tag. `test_recipes.py` and `tests/recipes`
hold that run against the recipe's source.
"""

import pytest
import torch
import zoo
from helpers import ROOT, Block, Net, box
from torch import nn

from paramgroups import annotate

pytestmark = pytest.mark.slow

STEPS = 10


class Signs(torch.optim.Optimizer):
    """Stands for nanochat's class."""

    def __init__(self, param_groups):
        super().__init__(param_groups, {})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in [param for param in group["params"] if param.grad is not None]:
                param.sub_(param.grad.sign() + group["weight_decay"] * param, alpha=group["lr"])


def pair():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def by_key(*names, **tensors):
    """A model whose parts are named as a recipe expects them."""
    tags = {name: name for name in (*names, *tensors)}
    return lambda: box(tags, **{name: box(mapping=pair(), encoder=pair()) for name in names}, **tensors)


def nanochat():
    transformer = box(wte=nn.Embedding(4, 4), h=nn.ModuleList([Block(4), Block(4)]))
    tables = {"lm_head": nn.Linear(4, 4, bias=False), "value_embeds": nn.Embedding(4, 4)}
    return box(transformer=transformer, **tables, resid_lambdas=(2,), x0_lambdas=(2,))


def sam2():
    trunk = box(pos_embed=(1, 2, 2), patch_embed=nn.Conv2d(3, 2, 1), blocks=nn.ModuleList([Block(2), Block(2)]))
    return box(image_encoder=box(trunk=trunk), decoder=nn.Linear(2, 2))


def sac():
    sides = {name: box(encoder=pair(), out=nn.Linear(4, 1)) for name in ("actor", "critic")}
    return box({"decoder": "decoder"}, **sides, decoder=pair(), log_alpha=(1,))


def splatting():
    return box({"xyz": "xyz", "opacity": "opacity"}, xyz=(3, 3), f_dc=(3, 1), opacity=(3, 1))


SHORT = "optim.schedule.warmup=2"
# Each recipe's model, the part of it that gets the tag, and what a run of a few steps needs.
RECIPES = {
    "base": (Net, "blocks"),
    "bert": (Net, "blocks"),
    "detr": (zoo.detr, "backbone.0.body.layer2"),
    "diffusers_lora": (by_key("text_encoder"), "text_encoder.encoder"),
    "dino": (zoo.dinov2, "dino_head"),
    "dinov2": (zoo.dinov2, "backbone.blocks"),
    "gpt": (Net, "blocks", SHORT),
    "gradual_unfreezing": (Net, "blocks"),
    "linear_probe": (Net, "blocks"),
    "lora_plus": (zoo.lora_llama, "base_model.model.model.layers.0"),
    "muon": (Net, "blocks.0"),
    "muon_by_head": (zoo.llama, "model.layers.0", "optim.rules.heads.split.size=8"),
    "muon_conv": (zoo.resnet, "resnet.encoder"),
    "mup": (Net, "blocks", "optim.base_shapes={_target_: test_tagged_recipes.narrow}"),
    "nanochat": (
        *(nanochat, "transformer", f"optim.optimizer.type={__name__}.Signs"),
        *(SHORT, "optim.groups.matrices.momentum_schedule.warmup=2"),
    ),
    "nerfacto": (by_key("proposal_networks", "fields"), "fields.encoder"),
    "new_tokens": (zoo.llama, "model", "optim.groups.tokens.rows='-2:'"),
    "sac": (sac, "decoder.0"),
    "sam2": (sam2, "image_encoder.trunk"),
    "sparse_embeddings": (lambda: Net(sparse=True), "embed"),
    "speech_gan": (by_key("decoder", "mpd"), "decoder.encoder"),
    "speedrun": (
        *(Net, "blocks.0", f"optim.total_steps={STEPS} tokens", "optim.tokens_per_step=1"),
        "optim.groups.hidden.momentum_schedule.warmup=2",
    ),
    "splatting": (splatting, "f_dc"),
    "stylegan": (by_key("G", "D"), "G.mapping"),
    "vit": (zoo.vit_classifier, "blocks.1"),
}
# What the tag sets, and the factor that this puts on the rate at each step. At 0 the tensor is not stepped.
TAGS = {
    "unnamed": (None, lambda step: 1),
    "empty": ("{}", lambda step: 1),
    "frozen": ("{frozen: true}", lambda step: 0),
    "waits": ("{frozen_until: 4}", lambda step: step >= 4),
    "stops": ("{frozen_after: 6}", lambda step: step < 6),
    "tenth": ("{lr_mult: 0.1}", lambda step: 0.1),
}


def narrow():
    return box(embed=nn.Embedding(10, 4), blocks=nn.Sequential(Block(4), Block(4)), head=nn.Linear(4, 10))


def fresh(make):
    torch.manual_seed(0)
    return make()


def gradient(param, index, step):
    """So small that no recipe clips it."""
    return torch.randn(param.shape, generator=torch.Generator().manual_seed(STEPS * index + step)) * 1e-4


def train(factory, model):
    """Return, for each step, the class and the values of each tensor, once for each optimizer that has it."""
    has_parts = factory.to_config().get("parts")
    pairs = factory.per_part(model, total_steps=STEPS).values() if has_parts else [factory(model, total_steps=STEPS)]
    index_of, history = {param: index for index, param in enumerate(model.parameters())}, []
    is_sparse = getattr(getattr(model, "embed", None), "sparse", False)
    for step in range(STEPS):
        history.append({})
        for number, (optimizer, scheduler) in enumerate(pairs):
            for group in optimizer.param_groups:
                for param in group["params"]:
                    history[-1][index_of[param], number] = dict(group)
                    grad = gradient(param, index_of[param], step)
                    param.grad = grad.to_sparse(1) if is_sparse and param is model.embed.weight else grad
            optimizer.step()
            scheduler.step()
    return history


def pieces(recipe, name, tensor, group):
    """The views that the optimizer class steps."""
    if recipe == "new_tokens" and group["group"] == "tokens":
        return [tensor[-2:]]
    if recipe == "muon_by_head" and name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
        return tensor.split(8)
    return [tensor.flatten(1) if group["optimizer"] == "Muon" else tensor]


@torch.no_grad()
def train_by_hand(recipe, model, history, factor_of):
    named, optimizers, gathered = list(model.named_parameters()), {}, {}
    for step, groups in enumerate(history):
        for key, group in groups.items():
            (name, param), controls = named[key[0]], group["configured"]
            if not factor_of(name, step) or not controls["frozen_until"] <= step < controls.get("frozen_after", STEPS):
                continue
            gathered.setdefault(key, []).append(gradient(param, key[0], step))
            if len(gathered[key]) < controls.get("update_every", 1):
                continue
            cls = getattr(torch.optim, group["optimizer"], Signs)
            if key not in optimizers:
                optimizers[key] = cls([{"params": list(pieces(recipe, name, param.detach(), group))}])
            own = optimizers[key].param_groups[0]
            own.update({option: group[option] for option in optimizers[key].defaults})
            own.update(lr=group["lr"] * factor_of(name, step), weight_decay=group.get("weight_decay", 0))
            grads = pieces(recipe, name, torch.stack(gathered.pop(key)).mean(0), group)
            for view, grad in zip(own["params"], grads):
                view.grad = grad.to_sparse(1) if cls is torch.optim.SparseAdam else grad
            optimizers[key].step()
    return model


def test_no_recipe_is_left_out():
    assert set(RECIPES) == {path.stem for path in (ROOT / "configs" / "optim").glob("*.yaml")}


@pytest.mark.parametrize("tag", TAGS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_tag_keeps_its_meaning(preset, recipe, tag):
    (make, path, *overrides), (settings, factor) = RECIPES[recipe], TAGS[tag]
    overrides = [f"optim={recipe}", *overrides]
    if recipe in ("linear_probe", "new_tokens") and tag in ("waits", "stops", "tenth"):
        # These freeze the tagged part, so the tag must say that it trains. Without the tag, a rule says the same.
        settings = settings.replace("}", ", frozen: false}")
        rest = f"{{match: '*', exclude: [{path}, head, lm_head], optional: true, frozen: true}}"
        plain = ["optim.groups.default.frozen=false", f"+optim.rules.rest={rest}"]
    else:
        plain = []
    history = train(preset(*overrides, *plain), fresh(make))
    start, model = fresh(make), fresh(make)
    owner, _, key = path.rpartition(".")
    annotate(model.get_submodule(owner), {key: "part"})
    train(preset(*overrides, *([f"+optim.groups.part={settings}"] if settings else [])), model)

    def factor_of(name, step):
        return factor(step) if f"{name}.".startswith(f"{path}.") else 1

    expected = train_by_hand(recipe, fresh(make), history, factor_of)
    for (name, ours), theirs, before in zip(model.named_parameters(), expected.parameters(), start.parameters()):
        # Muon rounds to bfloat16 on its way, and all else differs by the rounding of float32.
        moved = (theirs - before).abs().max()
        assert (ours - theirs).abs().max() <= 0.02 * moved + 2e-7 * before.abs().max() * (moved > 0), name

"""`infer_config`. Each answer is built, and held against the hand-written optimizer without the library's `compare`."""

import copy
import functools
import json
import math
import random
import re

import peft
import pytest
import torch
import transformers as hf
import zoo
from helpers import Block, Net, assert_same_weights, box, course, train
from peft.optimizers import create_loraplus_optimizer
from pytest import approx
from torch import nn, optim
from torch.optim import lr_scheduler

from paramgroups import OptimizerFactory, annotate, infer_config, named_state_dict

# `test_loops.py` has the tests of these warnings.
pytestmark = pytest.mark.filterwarnings("ignore:In param_groups, the positions", "ignore:The groups hold lr_scale")


def net(depth=4):
    blocks = nn.ModuleList(Block(4) for _ in range(depth))
    body = box(token=(1, 1, 4), embed=nn.Embedding(5, 4), blocks=blocks, norm=nn.LayerNorm(4))
    return box(body=body, head=nn.Linear(4, 2))


def by_hand(model, values, cls=optim.AdamW):
    """One group for each tensor. `values` gives its keys from its name, or None to leave it out."""
    given = [(param, values(name, param)) for name, param in model.named_parameters()]
    return cls([{"params": [param], **own} for param, own in given if own is not None], lr=0.01)


def table(model, *optimizers):
    found = {}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            lr = group.get("initial_lr", group["lr"]) * group.get("lr_scale", 1)
            numbers = [lr, group["weight_decay"], *group["betas"], group["eps"]]
            found |= {param: numbers for param in group["params"] if param.requires_grad}
    return [number for param in model.parameters() for number in found.get(param, [-1])]


def assert_builds(config, model, *optimizers):
    expected = table(model, *optimizers)
    built, _ = OptimizerFactory.from_config(json.loads(json.dumps(config)))(model)
    assert isinstance(built, optim.AdamW) and table(model, built) == approx(expected, rel=1e-9, abs=0)


def depth_of(name, depth):
    parts = name.split(".")
    return int(parts[2]) + 1 if parts[1] == "blocks" else 0 if parts[1] in ("token", "embed") else depth + 1


def decayed(rate, name, depth):
    return 0.01 * rate ** (depth + 1 - depth_of(name, depth))


RECIPES = {  # from the name, the tensor and the depth; and the most groups and rules that a person would write
    "plain": (lambda name, p, n: {}, 0),
    "no decay": (lambda name, p, n: {"weight_decay": 0.1 * (p.ndim == 2)}, 1),
    "slow body": (lambda name, p, n: {"lr": 1e-4 if "body" in name else 0.01, "weight_decay": 0.1 * (p.ndim > 1)}, 2),
    "layer decay": (lambda name, p, n: {"lr": decayed(0.65, name, n)}, 1),
    "an irrational decay": (lambda name, p, n: {"lr": decayed(0.1 ** (1 / 12), name, n)}, 1),
    "as lr_scale": (lambda name, p, n: {"lr_scale": decayed(0.75, name, n) / 0.01}, 1),
    "embeddings undecayed": (lambda name, p, n: {"lr": decayed(0.5, name, n) if depth_of(name, n) else 0.01}, 1),
    "embeddings as block 0": (lambda name, p, n: {"lr": 0.01 * 0.8 ** (n + 1 - max(depth_of(name, n), 1))}, 2),
    "a fast head": (lambda name, p, n: {"lr": decayed(0.9, name, n) * (10 if "head" in name else 1)}, 2),
    "biases doubled": (
        lambda name, p, n: {"lr": {"e": 1e-3, "b": 1e-4, "w": 0.01}.get(name[5], 0.03) * (1 + name.endswith("bias"))},
        4,
    ),
    "other betas": (lambda name, p, n: {"betas": (0.5, 0.9), "eps": 1e-6} if ".fc." in name else {}, 1),
    "only the head": (lambda name, p, n: {} if "head" in name else None, 1),
    "first block frozen": (lambda name, p, n: None if depth_of(name, n) < 2 else {}, 1),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_config_from_4_blocks_is_short_and_holds_for_24(name):
    values, entries = RECIPES[name]
    small, deep = net(4), net(24)
    config = infer_config(small, by_hand(small, functools.partial(values, n=4)))
    assert all(param.requires_grad for param in small.parameters())
    assert len(config.get("groups", ())) + len(config.get("rules", ())) <= entries, config
    assert_builds(config, deep, by_hand(deep, functools.partial(values, n=24)))


def test_the_usual_recipe_reads_as_a_person_writes_it():
    model = net()
    old = by_hand(model, lambda name, p: {"lr": decayed(0.75, name, 4), "weight_decay": 0.05 * (p.ndim == 2)})
    no_decay = {"match": [{"role": "no_decay"}, "body.token"], "weight_decay_mult": 0}
    layers = {"before": ["body.token"], "blocks": "body.blocks.*", "after": ["body.norm", "head"]}
    rules = {"depth": {"layer_decay": 0.75, "layers": layers}, "no_decay": no_decay}
    assert infer_config(model, old) == {"optimizer": "AdamW", "lr": 0.01, "weight_decay": 0.05, "rules": rules}


@pytest.mark.parametrize("seed", range(30))
def test_any_grouping_comes_out_exactly(seed):
    draw = random.Random(seed)
    model = draw.choice([net, zoo.gpt2, zoo.resnet, lambda: nn.Sequential(*(nn.Linear(2, 2) for _ in range(5)))])()
    if seed % 3 == 0:
        annotate(model, {"self": "whole", next(model.named_children())[0]: ["first", "ruled"][: 1 + seed % 2]})
    options = [None, *({"lr": draw.random(), "weight_decay": draw.choice([0, 0.1, 0.2])} for _ in range(seed % 7))]
    old = by_hand(model, lambda name, p: {} if p is next(model.parameters()) else draw.choice([{}, *options]))
    assert_builds(infer_config(model, old), model, old)


def test_several_optimizers_and_their_schedulers():
    model = Net()
    hidden = [block.fc.weight for block in model.blocks]
    old = [optim.Muon(hidden, 0.02), optim.AdamW([p for p in model.parameters() if all(p is not h for h in hidden)])]
    schedulers = [lr_scheduler.ExponentialLR(old[0], 0.9)]
    train(model, old, schedulers)
    config = infer_config(model, old, schedulers, total_steps=20)
    muon = {"optimizer": "Muon", "lr": 0.02, "weight_decay": 0.1, "schedule": {"type": "exponential", "gamma": 0.9}}
    assert config["groups"] == {"hidden": {"match": {"role": "hidden"}, **muon}}
    moved = copy.deepcopy(model)
    new = OptimizerFactory.from_config(config)(moved, start_step=5)
    new[0].load_state_dict(named_state_dict(model, old))
    assert_same_weights(train(moved, *new, range(5, 9)), train(model, old, schedulers, range(5, 9)), 1e-4)


def test_what_the_trainer_and_lora_plus_build(tmp_path):
    model = zoo.llama()
    arguments = hf.TrainingArguments(tmp_path, weight_decay=0.1, warmup_steps=5, use_cpu=True)
    (trainer := hf.Trainer(model, arguments)).create_optimizer_and_scheduler(50)
    config = infer_config(model, trainer.optimizer, trainer.lr_scheduler)
    assert (config["schedule"], config["total_steps"]) == ({"type": "linear", "warmup": 5}, 50)
    assert_builds(config, model, trainer.optimizer)

    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))
    old = create_loraplus_optimizer(model, optim.AdamW, lr=1e-4, loraplus_lr_ratio=16)
    config = infer_config(model, old)
    assert config["groups"] == {"lora_B": {"match": "*.lora_B", "lr": 0.0016}}
    assert_builds(config, model, old)


def test_the_models_own_groups_are_used():
    model = annotate(Net(), {"blocks": "body", "head": "top"})
    old = by_hand(model, lambda name, p: {"lr": 0.1} if "blocks" in name else {})
    assert infer_config(model, old)["groups"] == {"body": {"lr": 0.1}, "top": {}}


def test_a_thousand_tensors_on_the_meta_device():
    with torch.device("meta"):
        model = net(250)
    old = by_hand(model, lambda name, p: {"lr": decayed(0.99, name, 250), "weight_decay": 0.1 * (p.ndim > 1)})
    assert list(infer_config(model, old)["rules"]) == ["depth", "no_decay"]


def wave(step):
    return 1 + math.sin(step) / 2


def sequence(optimizer):
    members = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5), lr_scheduler.CosineAnnealingLR(optimizer, 35)]
    return lr_scheduler.SequentialLR(optimizer, members, [5])


def lambda_lr(function):
    return functools.partial(lr_scheduler.LambdaLR, lr_lambda=function)


def nanogpt(step):
    return (step + 1) / 6 if step < 5 else 0.1 + 0.45 * (1 + math.cos(math.pi * min((step - 5) / 25, 1)))


SCHEDULERS = [
    ("cosine", sequence),
    ("cosine", lambda o: lr_scheduler.CosineAnnealingLR(o, 40, 1e-4)),
    ("cosine", lambda o: hf.get_cosine_schedule_with_warmup(o, 4, 40)),
    ("cosine", lambda o: hf.get_cosine_with_hard_restarts_schedule_with_warmup(o, 5, 40, 3)),
    ("cosine", lambda_lr(nanogpt)),
    ("cosine", lambda_lr(lambda step: (1 + math.cos(math.pi * (step // 5) / 8)) / 2)),
    ("linear", lambda_lr(lambda step: min((step + 1) / 4, 1, (40 - step) / 8))),
    ("linear", lambda o: lr_scheduler.LinearLR(o, 1, 0.2, 30)),
    ("sqrt", lambda o: hf.get_wsd_schedule(o, 4, 10, 40, decay_type="1-sqrt")),
    ("poly", lambda o: lr_scheduler.PolynomialLR(o, 40, 0.9)),
    ("constant", lambda o: lr_scheduler.LinearLR(o)),
    ("inverse_sqrt", lambda o: hf.get_inverse_sqrt_schedule(o, 4)),
    ("exponential", lambda o: lr_scheduler.ExponentialLR(o, 0.97)),
    ("exponential", lambda o: lr_scheduler.StepLR(o, 7, 0.5)),
    ("multistep", lambda o: lr_scheduler.MultiStepLR(o, [9, 30], 0.3)),
    ("ConstantLR", lambda o: lr_scheduler.ConstantLR(o, 0.3, 12)),
    (
        "OneCycleLR",
        lambda o: lr_scheduler.OneCycleLR(o, [0.1, 0.5], 40, pct_start=0.2, three_phase=True, div_factor=10),
    ),
    (
        "CyclicLR",
        lambda o: lr_scheduler.CyclicLR(o, [0.01, 0.1], [0.1, 0.5], 4, 6, "triangular2", cycle_momentum=False),
    ),
    ("CosineAnnealingWarmRestarts", lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 5, 2, 1e-4)),
    ("ChainedScheduler", lambda o: [lr_scheduler.ConstantLR(o, 0.5, 7), lr_scheduler.ExponentialLR(o, 0.9)]),
    ("LambdaLR", lambda_lr(wave)),
    ("LambdaLR", lambda_lr(lambda step: 1 / (1 + step % 7))),
]


def scheduled(make, steps):
    model = nn.Linear(1, 1)
    optimizer = optim.SGD([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.1}], 0.01, momentum=0.9)
    schedulers, seen = made if isinstance(made := make(optimizer), list) else [made], []
    for _ in range(steps):
        seen.append([group[key] for group in optimizer.param_groups for key in ("lr", "momentum")])
        for stepper in (optimizer, *schedulers):
            stepper.step()
    return model, optimizer, schedulers, seen


@pytest.mark.parametrize("at", [0, 2, 17])
@pytest.mark.parametrize(("kind", "make"), SCHEDULERS, ids=[kind for kind, _ in SCHEDULERS])
def test_a_schedule_is_found_at_any_step_and_left_as_it_was(kind, make, at):
    model, optimizer, schedulers, _ = scheduled(make, at)
    before = [repr(item.state_dict()) for item in (optimizer, *schedulers)]
    config = infer_config(model, optimizer, schedulers, total_steps=40)
    assert before == [repr(item.state_dict()) for item in (optimizer, *schedulers)]
    assert config["schedule"] == kind or config["schedule"]["type"] == kind
    optimizer, scheduler = OptimizerFactory.from_config(config)(model)
    group_of = {param: group for group in optimizer.param_groups for param in group["params"]}
    for expected in scheduled(make, 40)[-1]:
        found = [group_of[param][key] for param in model.parameters() for key in ("lr", "momentum")]
        assert found == approx(expected, rel=1e-7, abs=1e-12)
        scheduler.step()


def test_without_the_length_of_the_run_the_schedulers_own_class_stands():
    model, optimizer, schedulers, _ = scheduled(lambda o: lr_scheduler.StepLR(o, 7), 0)
    assert infer_config(model, optimizer, *schedulers)["schedule"] == {"type": "StepLR", "step_size": 7}
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=3)
    assert infer_config(model, optimizer, plateau)["schedule"] == {
        "type": "ReduceLROnPlateau",
        "mode": "max",
        "patience": 3,
    }


def test_a_tensor_as_lr_and_our_own_pair():
    model = Net()
    optimizer = optim.AdamW(model.parameters(), torch.tensor(1e-3))
    config = infer_config(model, optimizer, lr_scheduler.CosineAnnealingLR(optimizer, 9), total_steps=9)
    assert config == {"optimizer": "AdamW", "lr": 1e-3, "weight_decay": 0.01, "schedule": "cosine", "total_steps": 9}
    assert infer_config(model, *OptimizerFactory(**config)(model, start_step=4)) == config


def test_groups_with_schedules_of_their_own():
    model, optimizer, schedulers, _ = scheduled(lambda_lr([lambda step: 1 - step / 4, lambda step: 1]), 0)
    config = infer_config(model, optimizer, schedulers, total_steps=4)
    rates = [course(*OptimizerFactory.from_config(config)(model), 3, group=group) for group in (0, 1)]
    assert sorted(rates) == [approx([0.01, 0.0075, 0.005]), [0.1] * 3]


class Forgetful(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, period=2):
        self.frequency = 1 / period
        super().__init__(optimizer)

    def get_lr(self):
        return [lr * wave(self.last_epoch * self.frequency) for lr in self.base_lrs]


class Renaming(optim.SGD):
    def __init__(self, params, lr, noise=0.0):
        super().__init__(params, lr)
        self.sigma = noise


def test_what_cannot_be_expressed_says_what_differs():
    model = Net()
    with pytest.raises(ValueError, match=r"sigma 0.5 -> 0.0"):
        infer_config(model, Renaming(model.parameters(), 0.1, noise=0.5))
    optimizer = optim.SGD(model.parameters())
    with pytest.raises(ValueError, match="No built-in schedule gives the rates of .* under Forgetful"):
        infer_config(model, optimizer, Forgetful(optimizer, 3), total_steps=20)
    with pytest.raises(ValueError, match="drives another optimizer"):
        infer_config(model, optim.SGD(model.parameters()), lr_scheduler.StepLR(optimizer, 2))
    with pytest.raises(ValueError, match="tensors that the model lacks"):
        infer_config(model.blocks, optimizer)
    with pytest.raises(ValueError, match="lists head.weight, head.bias twice"):
        infer_config(model, [optimizer, optim.Adam(model.head.parameters())])


def test_keys_that_the_loop_may_apply_are_not_dropped_in_silence():
    model = Net()
    with pytest.warns(UserWarning, match="lr_multiplier, which the optimizer does not read"):
        infer_config(model, by_hand(model, lambda name, p: {"lr_multiplier": 0.5}))
    old = by_hand(model, lambda name, p: {"lr_scale": 0.5 if "head" in name else 1})
    with pytest.warns(UserWarning, match="StepLR does not apply the groups' lr_scale"):
        infer_config(model, old, lr_scheduler.StepLR(old, 2))


def hugging_clip(vision, text):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    towers = {
        "vision_config": {**sizes, "num_hidden_layers": vision},
        "text_config": {**sizes, "num_hidden_layers": text},
    }
    return hf.CLIPModel(hf.CLIPConfig(**towers))


def open_clip(vision, text):
    """Its text tower lies at the top of the model."""

    def blocks(count):
        return box(resblocks=nn.ModuleList(Block(4) for _ in range(count)))

    inputs = {"class_embedding": (4,), "positional_embedding": (3, 4), "proj": (4, 4), "conv1": nn.Conv2d(3, 4, 2)}
    visual = box(**inputs, ln_pre=nn.LayerNorm(4), transformer=blocks(vision), ln_post=nn.LayerNorm(4))
    own = {"positional_embedding": (3, 4), "text_projection": (4, 4), "logit_scale": ()}
    return box(
        **own, visual=visual, transformer=blocks(text), token_embedding=nn.Embedding(5, 4), ln_final=nn.LayerNorm(4)
    )


@pytest.mark.parametrize("rates", [(0.75, 0.75), (0.75, 0.9)])
@pytest.mark.parametrize("make", [hugging_clip, open_clip])
def test_a_config_from_two_equal_towers_holds_once_one_is_deeper(make, rates):
    def optimizer(model, *depths):
        def values(name, _):
            is_text = not name.startswith("vis")
            index = re.search(r"\.(\d+)\.", name)
            is_input = re.search("embed|conv1|pre", name)
            return {
                "lr": 0.01
                * rates[is_text]
                ** (depths[is_text] - int(index[1]) if index else (depths[is_text] + 1) * bool(is_input))
            }

        return by_hand(model, values)

    equal, unequal = make(3, 3), make(6, 3)
    config = infer_config(equal, optimizer(equal, 3, 3))
    assert "groups" not in config and len(config["rules"]) <= 2
    assert_builds(config, unequal, optimizer(unequal, 6, 3))


def test_what_only_the_example_shows_is_written_out():
    model = net()

    def example():
        x = model.body.embed(torch.zeros(1, 2, dtype=torch.long)) + model.body.token
        for block in model.body.blocks:
            x = block(x)
        return model.head(model.body.norm(x))

    def values(name, param):
        return {"lr": decayed(0.5, name, 4), "eps": 1e-6 if param.ndim == 2 and "fc" in name else 1e-8}

    config = infer_config(model, by_hand(model, values), example=example)
    assert config["roles"] == {"head": ["head"]} and config["rules"]["depth"]["layers"]["blocks"] == ["body.blocks.*"]
    assert_builds(config, model, by_hand(model, values))

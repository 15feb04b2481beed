"""Recipes that leave nothing about rates, freezing or clipping in the loop, against loops that do it all by hand."""

import copy
import math

import pytest
import torch
from fixed_gradients import backward, miss, run, weights
from helpers import Net, assert_same_weights, batch, box, loss_of
from torch import nn, optim

pytestmark = pytest.mark.slow


class Stacking(optim.Optimizer):
    """Like nanochat's class, it takes only groups, and stacks the tensors of a group of the kind "muon"."""

    def __init__(self, param_groups):
        super().__init__(param_groups, {})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            is_stacked = group["kind"] == "muon"
            for params in [group["params"]] if is_stacked else [[param] for param in group["params"]]:
                grads = torch.stack([param.grad for param in params])
                first, second = (group["momentum"], group["beta2"]) if is_stacked else group["betas"]
                mean = self.state[params[0]].setdefault("mean", torch.zeros_like(grads)).lerp_(grads, 1 - first)
                for param, update in zip(params, mean / (1 - second)):
                    param.sub_(update + group["weight_decay"] * param, alpha=group["lr"])


def test_nanochat(preset):
    blocks = nn.ModuleList(box(up=(12, 6), down=(6, 12)) for _ in range(2))
    tables = {"lm_head": nn.Linear(6, 9, bias=False), "value_embeds": nn.ModuleDict({"1": nn.Embedding(9, 6)})}
    model = box(transformer=box(wte=nn.Embedding(9, 6), h=blocks), **tables, resid_lambdas=(2,), x0_lambdas=(2,))
    model.smear_lambda = nn.Parameter(torch.ones(1))
    expected, start, total, scale = copy.deepcopy(model), copy.deepcopy(model), 1200, (6 / 768) ** -0.5
    groups = [
        {"params": [expected.get_parameter(name)], "kind": "adamw", "peak": lr, "betas": betas, "weight_decay": decay}
        for name, lr, betas, decay in (
            ("lm_head.weight", 0.008 * scale, (0.8, 0.96), 0.01),
            ("transformer.wte.weight", 0.3 * scale, (0.8, 0.995), 0.001),
            ("value_embeds.1.weight", 0.15 * scale, (0.8, 0.995), 0.01),
            ("resid_lambdas", 0.005, (0.8, 0.95), 0.05),
            ("x0_lambdas", 0.5, (0.96, 0.95), 0),
            ("smear_lambda", 0.2, (0.8, 0.95), 0),
        )
    ]
    for name in ("up", "down"):
        params = [getattr(block, name) for block in expected.transformer.h]
        groups.append({"params": params, "kind": "muon", "peak": 0.02, "beta2": 0.9})
    by_hand = Stacking(groups)
    for step in range(total):
        left = min((total - step) / (0.65 * total), 1)
        for group in groups:
            group["lr"] = group["peak"] * min((step + 1) / 40, 0.05 + 0.95 * left)
            if group["kind"] == "muon":
                group["momentum"] = min(0.85 + 0.12 * step / 400, 0.9 + 0.07 * left)
                group["weight_decay"] = 0.14 * (1 + math.cos(math.pi * step / total))
        expected.zero_grad()
        backward(expected, step)
        by_hand.step()
    factory = preset("optim=nanochat", f"optim.optimizer.type={__name__}.Stacking")
    run(model, *factory(model, total_steps=total), range(total))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-4)
    assert miss(model, expected, start) < 1e-6


def test_speedrun(preset):
    model, expected, sizes = Net(), Net(), [8] * 4 + [16] * 4 + [24] * 4
    hidden = [block.fc.weight for block in expected.blocks]
    rest = [param for param in expected.parameters() if all(param is not own for own in hidden)]
    adam = optim.AdamW(rest, betas=(0.9, 0.99), eps=1e-10, weight_decay=0.005)
    muon = optim.Muon(hidden, weight_decay=1.2)
    overrides = (f"optim.total_steps={sum(sizes)} tokens", "optim.tokens_per_step=8")
    optimizer, scheduler = preset("optim=speedrun", *overrides, "optim.groups.hidden.momentum_schedule.warmup=6")(model)
    for step, size in enumerate(sizes):
        factor = 0.15 + 0.85 * min((1 - sum(sizes[:step]) / sum(sizes)) / 0.625, 1)  # 60% round up to 15 of 24 steps
        adam.param_groups[0]["lr"] = 0.008 * factor
        muon.param_groups[0].update(lr=0.023 * factor, momentum=0.85 + 0.1 * min(step / 6, 1))
        loss_of(expected, batch(step, size)).backward()
        for own in (muon, adam) if step % 2 else (muon,):  # Adam's gradients add up in between
            own.step()
            own.zero_grad()

        loss_of(model, batch(step, size)).backward()
        optimizer.step()
        scheduler.step(tokens=size)
        optimizer.zero_grad()
    assert miss(model, expected, Net()) < 2e-3  # Muon works in bfloat16


def test_dino(preset):
    model = box(backbone=nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), head=box(last_layer=nn.Linear(4, 8, False)))
    expected, start = copy.deepcopy(model), copy.deepcopy(model)
    groups = [{"params": [p for p in expected.parameters() if p.ndim == ndim], "weight_decay": 0} for ndim in (2, 1)]
    by_hand = optim.AdamW(groups)
    for step in range(200):
        closing = 1e-6 + (5e-4 - 1e-6) * (1 + math.cos(math.pi * (step - 20) / 180)) / 2
        for group in groups:
            group["lr"] = 5e-4 * step / 19 if step < 20 else closing
        groups[0]["weight_decay"] = 0.4 - 0.36 * (1 + math.cos(math.pi * step / 200)) / 2
        expected.zero_grad()
        backward(expected, step)
        for param in expected.parameters():
            nn.utils.clip_grad_norm_(param, 3.0)
        if step < 2:
            expected.head.zero_grad()
        by_hand.step()
    run(model, *preset("optim=dino", "optim.schedule.warmup=19")(model, total_steps=200), range(200))
    assert miss(model, expected, start) < 1e-4


def step_in_turn(nets, step_part, names):
    """Each part steps on gradients of its own, which reach all tensors."""
    model = box(**nets)
    for step, name in enumerate(names):
        model.zero_grad()
        backward(model, step)
        step_part(name)
    return model


def test_sac_with_a_shared_encoder(preset):
    critic = box(encoder=box(convs=nn.Conv2d(1, 2, 3), fc=nn.Linear(2, 2)), Q=nn.Linear(2, 1))
    actor = box(encoder=box(convs=critic.encoder.convs, fc=nn.Linear(2, 2)), trunk=nn.Linear(2, 2))
    ours = {"actor": actor, "critic": critic, "decoder": nn.Linear(2, 9), "log_alpha": nn.Parameter(torch.ones(()))}
    theirs = copy.deepcopy(ours)
    by_hand = {name: [optim.Adam(theirs[name].parameters())] for name in ("actor", "critic")}
    by_hand["temperature"] = [optim.Adam([theirs["log_alpha"]], lr=1e-4, betas=(0.5, 0.999))]
    by_hand["autoencoder"] = [
        optim.Adam(theirs["critic"].encoder.parameters()),
        optim.Adam(theirs["decoder"].parameters(), weight_decay=1e-7),
    ]
    names = ["critic", "actor", "temperature", "autoencoder", "critic", "autoencoder"] * 3
    expected = step_in_turn(theirs, lambda name: [optimizer.step() for optimizer in by_hand[name]], names)
    assert_same_weights(step_in_turn(ours, preset("optim=sac").per_part(ours).step, names), expected, atol=1e-6)


def test_a_stylegan_pair_with_a_slow_mapping_network(preset):
    ours = {"G": box(mapping=nn.Linear(2, 2), synthesis=nn.Linear(2, 4)), "D": nn.Linear(4, 1)}
    theirs, by_hand = copy.deepcopy(ours), {}
    slow = {"params": theirs["G"].mapping.parameters(), "lr": 2e-5 * 4 / 5}
    for name, ratio, groups in (
        ("G", 4 / 5, [{"params": theirs["G"].synthesis.parameters()}, slow]),
        ("D", 16 / 17, theirs["D"].parameters()),
    ):
        by_hand[name] = optim.Adam(groups, lr=2e-3 * ratio, betas=(0.0, 0.99**ratio))
    expected = step_in_turn(theirs, lambda name: by_hand[name].step(), "GGD" * 8)
    model = step_in_turn(ours, preset("optim=stylegan").per_part(ours).step, "GGD" * 8)
    assert_same_weights(model, expected, atol=1e-6)


def test_densification(preset):
    def densify(model, step):
        """Drop two points, keep the rest, and clone three. Return the old row of each new one."""
        order = torch.randperm(len(model.xyz), generator=torch.Generator().manual_seed(step))
        for name, param in list(model.items()):
            model[name] = param.detach()[torch.cat([order[2:], order[:3]])]
        return torch.cat([order[2:], torch.full((3,), -1)])

    rates = {"xyz": 1.6e-4, "f_dc": 2.5e-3, "opacity": 0.05, "scaling": 1e-3}
    model, expected = (weights(xyz=(6, 3), f_dc=(6, 1, 3), opacity=(6, 1), scaling=(6, 3)) for _ in range(2))
    by_hand = optim.Adam([{"params": [expected[name]], "lr": lr} for name, lr in rates.items()], eps=1e-15)
    factory = preset("optim=splatting", "optim.groups.xyz.schedule.steps=12")
    pair = factory(dict(model.items()))
    for step in range(12):
        by_hand.param_groups[0]["lr"] = 1.6e-4 * 0.01 ** (step / 12)
        expected.zero_grad()
        backward(expected, step)
        by_hand.step()
        run(model, *pair, [step])
        if step % 4 == 3:
            index = densify(expected, step)
            for name, group in zip(rates, by_hand.param_groups):
                state, group["params"] = by_hand.state.pop(group["params"][0]), [expected[name]]
                for key in ("exp_avg", "exp_avg_sq"):
                    state[key] = torch.cat([state[key][index[:-3]], torch.zeros_like(state[key][:3])])
                by_hand.state[expected[name]] = state
            rows = dict.fromkeys(rates, densify(model, step))
            factory.refresh(dict(model.items()), *pair, rows=rows)
    assert len(model.xyz) == 9 and pair[1].get_last_lr() == pytest.approx([1e-3, 1.6e-6, 2.5e-3, 0.05])
    assert_same_weights(model, expected, atol=1e-6)

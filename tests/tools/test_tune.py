"""`tune`, mostly on quadratics, where the best rate of SGD is known: one over the curvature."""

import copy
import math
import signal

import pytest
import torch
import torch.distributed as dist
from engines import share, whole
from helpers import NO_DECAY, Net, batch, loss_of
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from matplotlib.image import imread
from omegaconf import OmegaConf
from processes import RANK, Checks, main
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from paramgroups import ConfigError, OptimizerFactory, learning_rates, tune

# A job in the background starts with Ctrl-C switched off.
signal.signal(signal.SIGINT, signal.default_int_handler)

GROUPS = {"flat": {"match": "flat"}, "steep": {"match": "steep"}}


def bowl(flat=1 / 16, steep=16):
    """Return the model and the loss, with these curvatures."""
    model = nn.ParameterDict({"flat": torch.zeros(1), "steep": torch.zeros(1)})
    return model, lambda step: (flat * (model.flat - 1) ** 2 + steep * (model.steep - 1) ** 2).sum() / 2


def run(model, loss, settings, **arguments):
    return tune(model, OptimizerFactory(**settings), loss, **{"total_steps": 40, "progress": False, **arguments})


def test_it_finds_each_groups_own_rate_within_the_budget():
    (model, loss), calls = bowl(), []
    settings = {"optimizer": "SGD", "lr": 1 / 64, "groups": GROUPS}
    result = run(model, lambda step: calls.append(step) or loss(step), settings, score=lambda: loss(0))
    assert min(result.trials, key=lambda trial: trial.score).rates == {"flat": 16, "steep": 1 / 16}
    assert result.rates == {"flat": 8, "steep": 1 / 32}  # halved, since the run is five times as long as a trial
    assert learning_rates(result.factory(model)[0]) == result.rates
    assert len(calls) == sum(trial.steps for trial in result.trials) <= 3 * 40


@pytest.mark.parametrize("lr", [2.0**-10, 2.0**6])
def test_it_gets_there_from_far_off_and_ends_diverging_trials_early(lr):
    model, loss = bowl(1, 1)
    result = run(model, loss, {"optimizer": "SGD", "lr": lr}, total_steps=70, budget=3, score=lambda: loss(0))
    assert 1 / 4 <= result.rates["default"] <= 1
    assert all(trial.steps < 30 for trial in result.trials if trial.diverged)


def slow_starter(steps_needed):
    """Any update does harm, until the run has had so many steps. Then the best sum of rates is 40."""
    model, last = nn.ParameterDict({"x": torch.zeros(1)}), [0]

    def loss(step):
        last[0] = step
        return -model.x.sum() / 1e6

    def score():
        return (model.x / 40 - 1).square() if last[0] >= steps_needed else 1 + model.x / 400

    return model, loss, score


def test_trials_that_are_too_short_to_learn_give_way_to_longer_ones():
    model, loss, score = slow_starter(30)
    settings = {"optimizer": "SGD", "lr": 2.5e5, "groups": {"more": {"match": "y"}, "most": {"match": "z"}}}
    model.update({"y": torch.zeros(1), "z": torch.zeros(1)})
    result = run(model, loss, settings, total_steps=100, score=score)
    assert result.rates["default"] == 1e6 and "learnt nothing" in str(result)


def test_where_no_trial_learns_the_rates_stay_and_it_says_so():
    model, loss, score = slow_starter(1000)
    with pytest.warns(UserWarning, match="No trial did clearly better than no training"):
        assert run(model, loss, {"optimizer": "SGD", "lr": 2.5e5}, score=score).rates == {"default": 2.5e5}


def test_groups_limits_the_search():
    model, loss = bowl()
    result = run(model, loss, {"optimizer": "SGD", "lr": 1 / 64, "groups": GROUPS}, groups="flat")
    assert list(result.rates) == ["flat"] and learning_rates(result.factory(model)[0])["steep"] == 1 / 64


@pytest.mark.parametrize(
    ("warmup", "sizes"),
    [(40, {}), ("4 epochs", {"steps_per_epoch": 10}), ("4000 tokens", {"tokens_per_step": 100}), ("50%", {})],
)
def test_durations_shrink_with_the_run_and_rules_stay(warmup, sizes):
    model, seen = nn.ParameterDict({"x": torch.zeros(1)}), []

    def loss(step):
        seen.append(model.x.item())
        return -model.x.sum()  # so each update is the rate

    settings = {"optimizer": "SGD", "lr": 1, "schedule": {"type": "linear", "warmup": warmup}}
    settings["rules"] = {"triple": {"match": "x", "lr_mult": 3}}
    run(model, loss, settings, total_steps=80, budget=0.7, **sizes)
    # A trial has 8 steps, and each stands for the middle of 10 steps of the run.
    assert torch.tensor(seen[:8]).diff().tolist() == [3 * share / 8 for share in (1, 3, 5, 7, 7, 5, 3)]


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt, "signal", ZeroDivisionError])
def test_whatever_happens_the_model_ends_as_it_began(ending):
    model, calls = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1)), []
    model[0].weight.grad = torch.ones(4, 4)

    def loss(step):
        calls.append(step)
        if len(calls) == 50 and ending == "signal":
            signal.raise_signal(signal.SIGINT)
        elif len(calls) == 50 and ending:
            raise ending
        return model(torch.randn(8, 4)).square().mean()

    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    settings = {"lr": 0.01, "groups": {"cold": {"match": "3.bias", "frozen": True}}}
    if ending is ZeroDivisionError:
        with pytest.raises(ZeroDivisionError):
            run(model, loss, settings)
    else:
        result = run(model, loss, settings)
        assert result.rates["default"] == min(result.trials, key=lambda trial: trial.score).rates["default"]
        assert ("interrupted" in str(result)) == bool(ending) == (len(calls) == 50)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random) and all(p.requires_grad for p in model.parameters())
    assert torch.equal(model[0].weight.grad, torch.ones(4, 4)) and model[0].bias.grad is None


@pytest.mark.parametrize(
    "settings",
    [
        {"schedule": {"type": "OneCycleLR", "max_lr": 1e-3}},
        {"lr": 1e-3, "groups": {"head": {"match": "head"}}, "rules": {**NO_DECAY, "depth": {"layer_decay": 0.8}}},
        {"lr": 1e-3, "groups": {"hidden": {"match": {"role": "hidden"}, "optimizer": "Muon", "update_every": 2}}},
        {"lr": 1e-3, "optimizer": "schedulefree.AdamWScheduleFree"},
        {"lr": 1e-3, "in_backward": True},
    ],
)
def test_the_tuned_run_learns_more_than_the_configured_one(settings):
    def final_loss(factory):
        model = Net()
        optimizer, scheduler = factory(model, total_steps=60)
        getattr(optimizer, "train", lambda: None)()
        for step in range(60):
            optimizer.zero_grad()
            (loss := loss_of(model, batch(step))).backward()
            optimizer.step()
            scheduler.step()
        return loss.item()

    model = Net()
    result = run(model, lambda step: loss_of(model, batch(step)), settings, total_steps=60)
    assert final_loss(result.factory) < final_loss(OptimizerFactory(**settings)) / 4


def test_hydra_takes_the_overrides(tmp_path):
    (tmp_path / "app.yaml").write_text(
        "optim:\n  _target_: paramgroups.OptimizerFactory\n  _recursive_: false\n  optimizer: SGD\n  lr: 1e-5\n"
        "  groups: {flat: null}\n"
    )
    model, loss = bowl()
    model.param_groups = {"flat": "flat"}
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        result = tune(model, instantiate(compose("app").optim), loss, total_steps=60, progress=False)
        tuned = instantiate(compose("app", result.overrides("optim")).optim)
    assert learning_rates(tuned(model)[0]) == result.rates and min(result.rates.values()) > 1e-5


@pytest.mark.parametrize("name", ["a b", "1st", "x=y", "(a)", 0, "é"])
def test_an_override_names_any_group_that_hydra_can_name(tmp_path, name):
    config = {"optimizer": "SGD", "lr": 1e-5, "groups": {name: {"match": "flat"}}}
    OmegaConf.save({"optim": config}, tmp_path / "app.yaml")
    model, loss = bowl()
    result = tune(model, OptimizerFactory(**config), loss, total_steps=60, progress=False)
    if name == "é":
        with pytest.raises(ValueError, match="cannot name the group 'é'"):
            result.overrides("optim")
        return
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        tuned = OptimizerFactory.from_config(compose("app", result.overrides("optim")).optim)
    assert learning_rates(tuned(model)[0]) == result.rates


def test_it_shows_progress_a_table_and_a_plot(tmp_path, capsys):
    model, loss = bowl()
    result = run(model, loss, {"optimizer": "SGD", "lr": 1 / 64, "groups": GROUPS}, progress=True, budget=2)
    out, err = capsys.readouterr()
    assert not out and "left)" in err
    text = " ".join(str(result).split())
    assert "score if lower" in text and "Short runs can favour other rates" in text
    result.plot(tmp_path / "rates.png")
    assert imread(tmp_path / "rates.png").std() > 0


def test_it_says_where_the_search_ended_at_its_edge():
    model = nn.ParameterDict({"x": torch.zeros(1)})
    assert "edge of the search: no higher" in str(run(model, lambda step: (-model.x).sum() / 1e6, {"lr": 1e-3}))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"total_steps": None}, "total_steps: is missing"),
        ({"budget": 0.1}, r"budget: allows 4 steps.*Raise it to 1.9"),
        ({"budget": -1}, "budget: found -1"),
        ({"groups": "flta"}, 'Did you mean "flat"'),
        ({"score": 3}, "score: found a int"),
        ({"score": lambda: "low"}, "score: returned a str"),
        ({"loss": lambda step: 1.0}, "loss: returned a float"),
        ({"score": lambda: math.nan}, "every trial diverged"),
    ],
)
def test_mistakes_are_named(arguments, said):
    (model, loss), arguments = bowl(), dict(arguments)
    with pytest.raises(ConfigError, match=said):
        run(model, arguments.pop("loss", loss), {"lr": 0.1, "groups": GROUPS}, **arguments)
    assert not any(p.any() for p in model.parameters())


checks = Checks("tune", __file__)


@checks.each("ddp", "fsdp2")
def all_ranks_decide_as_one_process_does(engine, folder):
    settings = {"optimizer": "SGD", "lr": 1e-2, "groups": {"head": {"match": "head"}}}
    alone = Net()
    expected = run(alone, lambda step: loss_of(alone, batch(step)), settings)
    model = DistributedDataParallel(Net()) if engine == "ddp" else fully_shard(Net())
    result = run(model, lambda step: loss_of(model, share(batch(step))), settings)
    assert [trial.rates for trial in result.trials] == [trial.rates for trial in expected.trials]
    weights = dict(model.module.named_parameters()) if engine == "ddp" else whole(model)
    torch.testing.assert_close(weights, dict(Net().named_parameters()), rtol=0, atol=0)


@checks
def ctrl_c_on_one_rank_stops_all(folder):
    model, calls = DistributedDataParallel(Net()), []

    def loss(step):
        calls.append(step)
        if RANK == 1 and len(calls) == 40:
            signal.raise_signal(signal.SIGINT)
        return loss_of(model, share(batch(step)))

    assert "interrupted" in str(run(model, loss, {"lr": 1e-2})) and len(calls) == 40
    dist.barrier()


test_in_two_processes = checks.as_test()

if __name__ == "__main__":
    main(checks)

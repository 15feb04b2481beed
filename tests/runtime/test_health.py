"""A run that goes wrong: spikes, the monitor's counts, and a schedule that stands still."""

import copy
import logging
import pickle
import statistics

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import Net, box, build, train
from matplotlib.image import imread
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

from paramgroups import ConfigError, GroupMonitor, OptimizerFactory, ParamGroupsWarning, load_state, save_state

SPIKES = {"skip_spikes": {"window": 16}}


def gradients(step, factor=1.0):
    generator = torch.Generator().manual_seed(step)
    return [factor * torch.randn(shape, generator=generator) for shape in ((8, 8), (8,))]


def run(model, optimizer, steps, factors=None, clip=None):
    for step in steps:
        model.a.grad, model.b.grad = gradients(step, (factors or {}).get(step, 1.0))
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return torch.cat([model.a.detach().flatten(), model.b.detach()])


def ours(**settings):
    model = box(a=(8, 8), b=(8,))
    return model, OptimizerFactory(**{"optimizer": "AdamW", "lr": 0.01, **settings})(model)[0]


@pytest.mark.parametrize("clip", [None, 1.0])
@pytest.mark.parametrize("name", ["AdamW", "RMSprop", "pytorch_optimizer.Lion"])
@pytest.mark.parametrize(("factors", "skipped"), [({}, []), ({3: 50, 30: 1000, 36: 10, 55: 3}, [30, 36, 55])])
def test_spikes_are_skipped_as_if_the_batch_had_not_come(name, clip, factors, skipped):
    model, plain = ours(optimizer=name)
    expected = run(model, plain, [step for step in range(60) if step not in skipped], factors, clip)
    torch.testing.assert_close(run(*ours(optimizer=name, max_grad_norm=clip, **SPIKES), range(60), factors), expected)


@pytest.mark.parametrize(("sigmas", "is_skipped"), [(5.9, False), (6.1, True)])
def test_the_limit_is_six_deviations_above_the_mean_of_the_window(sigmas, is_skipped):
    norms = [100.0, *(torch.rand(128, dtype=torch.float64) + 1).tolist()]
    norms.append(statistics.mean(norms[1:]) + sigmas * statistics.stdev(norms[1:]))
    optimizer, _ = build(model := box(w=(1,)), optimizer="SGD", lr=1, skip_spikes=True)
    for norm in norms:
        before, model.w.grad = model.w.item(), torch.tensor([norm])
        optimizer.step()
    assert (model.w.item() == before) == is_skipped


@pytest.mark.parametrize(("before", "after"), [(1, 100), (0, 1)])
def test_a_lasting_rise_becomes_the_new_normal(before, after):
    model, optimizer = ours(skip_spikes=True)
    monitor = GroupMonitor(optimizer, every=199)
    run(model, optimizer, range(200), {step: before if step < 150 else after for step in range(200)})
    assert monitor.read()["skipped_steps"] < 15


def test_equal_norms_are_no_spike_and_a_nan_spoils_no_later_verdict():
    model, optimizer = ours(optimizer="SGD", on_nonfinite="skip", **SPIKES)
    monitor = GroupMonitor(optimizer, every=40)
    with pytest.warns(ParamGroupsWarning, match="inf or NaN"):
        for step in range(41):
            model.a.grad = torch.full((8, 8), {20: torch.nan, 25: 7.0}.get(step, 0.1))
            optimizer.step()
    assert monitor.read()["skipped_steps"] == 2
    torch.testing.assert_close(model.a.detach(), torch.full((8, 8), 1 - 39 * 0.001))


def test_a_thaw_is_no_spike():
    model = box(a=(8, 8), b=(8,))
    groups = {"late": {"match": "a", "frozen_until": 20}}
    optimizer, scheduler = OptimizerFactory(lr=0.01, groups=groups, **SPIKES)(model)
    monitor = GroupMonitor(optimizer, every=29)
    for step in range(30):
        run(model, optimizer, [step])
        scheduler.step()
    assert monitor.read()["skipped_steps"] == 0


def through_dcp(flatten):
    def move(model, old, other, new, folder):
        options = StateDictOptions(flatten_optimizer_state_dict=flatten)
        dcp.save({"optimizer": get_optimizer_state_dict(model, old, options=options)}, checkpoint_id=folder)
        dcp.load(state := {"optimizer": get_optimizer_state_dict(other, new, options=options)}, checkpoint_id=folder)
        set_optimizer_state_dict(other, new, state["optimizer"], options=options)

    return move


MOVES = {
    "state dict": lambda model, old, other, new, folder: new.load_state_dict(copy.deepcopy(old.state_dict())),
    "files": lambda model, old, other, new, folder: (save_state(folder, old), load_state(folder, new)),
    "distributed": through_dcp(False),
    "flattened": through_dcp(True),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("before,after", [(SPIKES, SPIKES), ({}, SPIKES), (SPIKES, {})])
def test_a_resume_is_exact_and_may_switch_the_key(move, before, after, tmp_path):
    (model, old), (other, new) = ours(**before), ours(**after)
    run(model, old, range(20))
    old.zero_grad()
    other.load_state_dict(model.state_dict())
    MOVES[move](model, old, other, new, tmp_path)
    kept = [step for step in range(20, 30) if step != 21 or not (before and after)]
    expected = run(*ours(), [*range(20), *kept], {21: 50})
    assert torch.equal(run(other, new, range(20, 30), {21: 50}), expected)


def test_a_pickle_keeps_the_norms():
    run(*(pair := ours(**SPIKES)), range(20))
    assert torch.equal(run(*pickle.loads(pickle.dumps(pair)), [20], {20: 50}), run(*pair, []))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"skip_spikes": {"sigma": 3}}, 'unknown key "sigma". Did you mean "sigmas"'),
        ({"skip_spikes": {"window": 1}}, "for window, found 1"),
        ({"skip_spikes": True, "optimizer": "LBFGS"}, "skip_spikes: LBFGS runs the closure"),
        ({"skip_spikes": True, "in_backward": True}, "skip_spikes needs to wait"),
        ({"monitor": {"every": 0}}, "monitor: for every"),
        ({"monitor": "val_loss"}, "monitor: found"),
    ],
)
def test_mistakes(settings, message):
    with pytest.raises(ConfigError, match=message):
        ours(**settings)


@pytest.mark.parametrize("own_limit", [None, 5.0, {"each": 50.0}])
def test_a_sample_tells_what_has_happened_since_the_last(own_limit):
    groups = {"small": {"match": "b", "max_grad_norm": own_limit}}
    model, optimizer = ours(max_grad_norm=20.0, on_nonfinite="skip", groups=groups)
    monitor, factors = GroupMonitor(optimizer, every=10), {3: 4, 5: 100, 7: torch.nan, 15: 1.5}
    with pytest.warns(ParamGroupsWarning, match="inf or NaN"):
        run(model, optimizer, range(11), factors)
    sample, (a, b) = monitor.read(), gradients(5, 100)
    assert (sample["skipped_steps"], sample["clipped_steps"]) == (1, 2)
    assert [sample[f"peak_grad_norm/{name}"] for name in ("default", "small")] == pytest.approx(
        [a.norm().item(), b.norm().item()]
    )
    run(model, optimizer, range(11, 21), {})
    assert (sample := monitor.read())["skipped_steps"] == sample["clipped_steps"] == 0
    assert sample["peak_grad_norm/default"] == pytest.approx(
        max(gradients(step)[0].norm().item() for step in range(11, 21))
    )


@pytest.mark.parametrize("is_ours", [True, False])
def test_tensors_without_gradient_since_the_last_sample(is_ours):
    model = box(alive=(2,), detached=(2,), dead=(2,), seldom=(2,), woken=(2,))
    optimizer = build(model)[0] if is_ours else torch.optim.SGD(model.parameters(), 0.1)
    monitor, found = GroupMonitor(optimizer, every=5), []
    for step in range(16):
        values = {
            "alive": 1,
            "dead": step < 3,
            "seldom": step % 5 == 2,
            "woken": step > 11,
            "detached": step <= 5 or None,
        }
        for name, value in values.items():
            getattr(model, name).grad = None if value is None else torch.full((2,), float(value))
        optimizer.step()
        found += [monitor.without_gradient()] * (step % 5 == 0)
    names = [name for name, _ in model.named_parameters()]
    expected = [["seldom", "woken"], ["woken"], ["detached", "dead", "woken"], ["detached", "dead"]]
    assert found == [[name if is_ours else f"group0[{names.index(name)}]" for name in own] for own in expected]


def test_without_a_trainer_the_key_logs_each_part_under_its_name(caplog):
    caplog.set_level(logging.INFO, "paramgroups")
    train(model := Net(), *build(model, monitor={"every": 2}), range(5))
    lines = [record.message for record in caplog.records if record.message.startswith("step")]
    assert [line[:23] for line in lines] == [f"step {step}: lr/default 0.1," for step in (0, 2, 4)]
    parts = OptimizerFactory(lr=1, monitor=True, parts={"one": "a", "two": "b"}).per_part(
        model := box(a=(8, 8), b=(8,))
    )
    run(model, parts, [0])
    assert "update_ratio/two/default" in caplog.messages[-1] and "skipped_steps/two 0" in caplog.messages[-1]


def test_the_picture_marks_skipped_steps(tmp_path):
    def grey(factors):
        model, optimizer = ours(groups={"$small$": {"match": "b"}}, **SPIKES)
        monitor = GroupMonitor(optimizer, every=10)
        with pytest.raises(ValueError, match="no sample yet"):
            monitor.plot(tmp_path / "run.png")
        run(model, optimizer, range(41), factors)
        monitor.plot(tmp_path / "run.png")
        return (abs(imread(tmp_path / "run.png")[..., :3] - 0.85) < 0.01).all(-1).mean()

    assert grey({}) < 0.02 and grey({25: 50}) > 0.1


@pytest.mark.parametrize(
    ("sizes", "updates"), [({"total_steps": 100_000}, 101), ({"total_steps": "5 epochs", "steps_per_epoch": 20}, 24)]
)
def test_a_schedule_that_never_moves_gets_one_warning(sizes, updates):
    optimizer, _ = OptimizerFactory(lr=0.01, schedule="cosine")(model := box(a=(8, 8), b=(8,)), **sizes)
    with pytest.warns(
        ParamGroupsWarning, match=f"made {updates} updates, and its scheduler is still at step 0"
    ) as said:
        run(model, optimizer, range(150))
    assert len(said) == 1


def test_a_scheduler_that_steps_once_an_epoch_or_more_often_than_a_generator_is_sound():
    factory, model = OptimizerFactory(lr=0.01, schedule="cosine"), box(a=(8, 8), b=(8,))
    for total, updates, steps in ((3, 500, 1), (500, 1, 5)):
        optimizer, scheduler = factory(model, total_steps=total)
        while scheduler.last_epoch < total:
            run(model, optimizer, range(updates))
            for _ in range(steps):
                scheduler.step()
        assert scheduler.get_last_lr() == [0]

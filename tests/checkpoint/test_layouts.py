"""Each layout of `torch.distributed.checkpoint` resumes exactly, for random keys, classes and steps of the save."""

import copy
import random
import types

import pytest
import torch
import torch.distributed.checkpoint as dcp
from features import STEPS, Feature
from fixed_gradients import run, weights
from helpers import Net, assert_same_weights, build, train
from processes import Checks, main
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard

from paramgroups import OptimizerFactory

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]
CLASSES = ("", "SGD", "Adagrad", "Adafactor", "RMSprop", "NAdam", "Adamax", "ASGD", "pytorch_optimizer.Lion")
checks = Checks("layouts", __file__)


def through_functions(old, new, folder, **options):
    options = StateDictOptions(**options)
    dcp.save(get_optimizer_state_dict(*old, options=options), checkpoint_id=folder)
    dcp.load(state := get_optimizer_state_dict(*new, options=options), checkpoint_id=folder)
    set_optimizer_state_dict(*new, state, options=options)


def nested(old, new, folder):
    through_functions(old, new, folder)


def flattened(old, new, folder):
    through_functions(old, new, folder, flatten_optimizer_state_dict=True)


def full(old, new, folder):
    options = StateDictOptions(full_state_dict=True)
    path = folder / f"{id(old)}.pt"  # each process has its own
    torch.save(get_optimizer_state_dict(*old, options=options), path)
    set_optimizer_state_dict(*new, torch.load(path), options=options)


def itself(old, new, folder):
    for pair in (old, new):
        get_optimizer_state_dict(*pair)  # which makes the state
    dcp.save({"optimizer": old[1]}, checkpoint_id=folder)
    dcp.load({"optimizer": new[1]}, checkpoint_id=folder)


def _with_integer_keys(old, new, folder):
    for pair in (old, new):
        get_optimizer_state_dict(*pair)
    dcp.save({"optimizer": old[1].state_dict()}, checkpoint_id=folder)
    dcp.load(state := {"optimizer": new[1].state_dict()}, checkpoint_id=folder)
    new[1].load_state_dict(state["optimizer"])


# The same calls, from the module in which torchtune makes them.
as_torchtune = types.FunctionType(
    _with_integer_keys.__code__, {**globals(), "__name__": "torchtune.training.checkpointing._checkpoint_client"}
)
LAYOUTS = {"nested": nested, "flattened": flattened, "full": full, "itself": itself, "torchtune": as_torchtune}


def whole(model):
    return {name: getattr(param, "full_tensor", param.clone)().detach() for name, param in model.named_parameters()}


def resume(layout, old, new, folder):
    LAYOUTS[layout](old[:2], new[:2], folder)
    new[2].load_state_dict(old[2].state_dict())
    return new


def draw(seed):
    """Return a mix of keys, and the step of the save."""
    rng, top_class = random.Random(seed), CLASSES[seed % len(CLASSES)]
    keys = {"clip": 0.1, "each_clip": 0.02, "thaw": rng.choice([1, 3]), "end": 6, "every": rng.choice([2, 3])}
    keys |= dict.fromkeys(("has_masters", "has_rows", "has_pieces", "by_shape"), True)
    keys |= {rng.choice(["has_schedules", "counts_tokens"]): True, "schedules_options": not top_class}
    chosen = {key: value for key, value in keys.items() if rng.random() < 0.5}
    return Feature(top_class=top_class, **chosen), rng.randrange(STEPS)


def go_on(feature, model, optimizer, scheduler, end):
    for step in range(scheduler.last_epoch, end):
        feature.loss(model, step).backward()
        optimizer.step()
        scheduler.step(**feature.scheduler_arguments(step))
        optimizer.zero_grad()
    return model


def check_mix(layout, seed, folder, wrap=lambda model: model):
    feature, stop = draw(seed)
    factory = OptimizerFactory(**feature.config())
    old, new = ((model, *factory(model)) for model in (wrap(feature.model()), wrap(feature.model())))
    new[0].load_state_dict(go_on(feature, *old, stop).state_dict())
    resume(layout, old, new, folder)
    found, unbroken = (whole(go_on(feature, *own, STEPS)) for own in (new, old))
    torch.testing.assert_close(found, unbroken, rtol=0, atol=0)
    feature.assert_same(dict(found), feature.by_hand()[0])


@pytest.mark.parametrize("seed", range(4 * len(CLASSES)))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mix_resumes_exactly_and_ends_as_by_hand(layout, seed, tmp_path):
    check_mix(layout, seed, tmp_path)


@checks.each(*((layout, seed) for layout in LAYOUTS for seed in (0, 1, 2, 9, 11, 18)))
def a_sharded_mix(layout, seed, folder):
    check_mix(layout, seed, folder, fully_shard)


@checks.each(*((layout, precision) for layout in LAYOUTS for precision in ("master", "stochastic", None)))
def sharded_half_precision(layout, precision, folder):
    models = [fully_shard(Net().bfloat16()) for _ in range(2)]
    old, new = ((model, *build(model, lr=1e-3, precision=precision)) for model in models)
    new[0].load_state_dict(train(*old, range(3)).state_dict())
    resume(layout, old, new, folder)
    torch.testing.assert_close(*(whole(train(*own, range(3, 8))) for own in (old, new)), rtol=0, atol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.bfloat16, {"optimizer": "AdamW", "precision": "stochastic"}),
        (torch.bfloat16, {"optimizer": "Adagrad", "precision": "stochastic"}),
        (torch.float32, {"optimizer": "Muon", "groups": {"default": {"as_matrices": True, "update_every": 2}}}),
        (torch.float32, {"optimizer": "SGD", "groups": {"default": {"rows": "1:3", "update_every": 2}}}),
    ],
    ids=lambda value: value["optimizer"] if isinstance(value, dict) else "",
)
def test_what_the_mixes_leave_out(layout, dtype, settings, tmp_path):
    factory = OptimizerFactory(**{"lr": 0.01, **settings})
    old = (own := weights(dtype, a=(4, 3, 2), b=(5, 3)), *factory(own))
    twin = copy.deepcopy(run(*old, range(3)))
    new = resume(layout, old, (twin, *factory(twin)), tmp_path)
    assert not factory.refresh(*new).changed
    assert_same_weights(run(*new, range(3, 8)), run(*old, range(3, 8)))


# torch's full load fails on the keys that this class adds to its groups, by hand too.
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "full"])
def test_prodigy(layout, tmp_path):
    test_what_the_mixes_leave_out(layout, torch.float32, {"optimizer": "prodigyopt.Prodigy", "lr": 1.0}, tmp_path)


@pytest.mark.parametrize("layout", ["nested", "flattened", "full"])
def test_a_checkpoint_from_after_a_refresh_loads_into_a_new_build(layout, tmp_path):
    groups = {"first": {"match": "a", "optimizer": "RMSprop", "optional": True}, "second": {"match": "b"}}
    factory, model = OptimizerFactory(lr=0.1, groups=groups), weights(a=(3,), b=(3,))
    model.a.requires_grad_(False)
    run(*(old := (model, *factory(model))), range(2))
    model.a.requires_grad_(True)
    factory.refresh(*old)
    twin = copy.deepcopy(run(*old, range(2, 4)))
    new = resume(layout, old, (twin, *factory(twin)), tmp_path)
    assert_same_weights(run(*new, range(4, 8)), run(*old, range(4, 8)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_branch_into_a_cool_down_reports_no_jump(layout, tmp_path, recwarn):
    schedule = {"type": "linear", "warmup": 4, "decay": 5}
    trunk, branch = ((model := Net(), *build(model, steps, schedule=schedule)) for steps in (40, 25))
    train(*trunk, range(20))
    resume(layout, trunk, branch, tmp_path)
    assert branch[2].get_last_lr() == [0.1] and not [own for own in recwarn if "jumps" in str(own.message)]


test_in_two_processes = checks.as_test()

if __name__ == "__main__":
    main(checks)

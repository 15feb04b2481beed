"""What users stored with a released version opens, and the run ends where that version's unbroken run ended."""

import itertools

import pytest
import samples
import torch
import torch.distributed.checkpoint as dcp
from helpers import DATA
from samples import CONFIGS, DISTRIBUTED, IN_VERSION_1, IN_VERSION_2, STEPS, STOPS, advance, new_factory, start
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_optimizer_state_dict

from paramgroups import load_state

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
KINDS = {"version_1": IN_VERSION_1, "version_2": IN_VERSION_2, "version_3": CONFIGS, "today": CONFIGS}
SAMPLES = [(version, kind) for version, kinds in KINDS.items() for kind in kinds]


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    samples.write(directory := tmp_path_factory.mktemp("samples"))
    return directory


@pytest.fixture
def stored(version, request):
    return request.getfixturevalue("today") if version == "today" else DATA / version


def assert_ends_as_released(kind, model, stateful, stop, stored=None):
    first = next(version for version, kinds in KINDS.items() if kind in kinds)
    expected, atol = torch.load(DATA / first / kind / "final.pt"), 1e-6
    if kind in ("stochastic", "bfloat16"):  # today's draws are others, so the loaded state itself is compared too
        atol = 0.03
        if stored:
            saved = torch.load(stored / kind / f"state_dicts_{stop}.pt", weights_only=True)[1][0]["state"]
            found = stateful[0].state_dict()["state"]
            assert found.keys() == saved.keys()
            for index, key in itertools.product(saved, ("step", "exp_avg", "exp_avg_sq")):
                torch.testing.assert_close(found[index][key], saved[index][key], rtol=0, atol=0)
    torch.testing.assert_close(advance(kind, model, stateful, range(stop, STEPS)), expected, rtol=0, atol=atol)


def restarted(stored, kind, stop):
    model, stateful = start(kind, new_factory(kind))
    weights, state_dicts = torch.load(stored / kind / f"state_dicts_{stop}.pt", weights_only=True)
    model.load_state_dict(weights)
    return model, stateful, state_dicts


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize(("version", "kind"), SAMPLES)
class TestARunContinuesFrom:
    def test_state_files(self, stored, kind, stop):
        model, stateful, _ = restarted(stored, kind, stop)
        load_state(stored / kind / "files", *stateful, step=stop, strict=True)
        assert_ends_as_released(kind, model, stateful, stop, stored)

    def test_state_dicts(self, stored, kind, stop):
        model, stateful, state_dicts = restarted(stored, kind, stop)
        for target, state_dict in zip(stateful, state_dicts):
            target.load_state_dict(state_dict)
        assert_ends_as_released(kind, model, stateful, stop, stored)

    def test_pickles(self, stored, kind, stop):
        assert_ends_as_released(
            kind, *torch.load(stored / kind / f"pickle_{stop}.pt", weights_only=False), stop, stored
        )


def load_distributed(path, model, stateful, flat, partial=False):
    state, options = samples.for_dcp(model, stateful, flat), StateDictOptions(flatten_optimizer_state_dict=flat)
    dcp.load(state, checkpoint_id=path, planner=dcp.DefaultLoadPlanner(allow_partial_load=partial))
    for prefix, (optimizer, scheduler) in samples.pairs_in(stateful).items():
        set_optimizer_state_dict(model, optimizer, state[f"{prefix}optimizer"], options=options)
        scheduler.load_state_dict(state[f"{prefix}scheduler"])


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize(
    ("version", "kind", "flat"),
    [(version, kind, flat) for version, kind in SAMPLES for flat in (False, True) if (kind, flat) in DISTRIBUTED],
)
def test_a_run_continues_from_a_distributed_checkpoint(stored, version, kind, flat, stop):
    model, stateful, _ = restarted(stored, kind, stop)
    # Under a class from outside torch, 0.2 stored nothing for a tensor that had had no gradient, and needed this too.
    partial = (version, kind) == ("version_2", "published")
    load_distributed(stored / kind / f"dcp_{'flat_' * flat}{stop}", model, stateful, flat, partial)
    assert_ends_as_released(kind, model, stateful, stop, stored)


@pytest.mark.parametrize(("version", "kind"), SAMPLES)
def test_a_pickled_factory_and_plan(stored, kind):
    found = torch.load(stored / kind / "factory.pt", weights_only=False)
    assert_ends_as_released(kind, *start(kind, found["factory"]), 0)
    assert (
        found["plan"].values_at(3)["default"] == new_factory(kind).plan(samples.new_model(kind)).values_at(3)["default"]
    )


@pytest.mark.parametrize("flat", [False, True])
def test_the_upgrade_step_takes_a_tagged_run_of_muon_to_its_new_groups(request, flat):
    model, stateful, _ = restarted(DATA / "version_3", "tagged", 4)
    preset = request.getfixturevalue("preset")  # only now, since the line above starts Hydra too
    load_distributed(DATA / "version_3" / "tagged" / f"dcp_{'flat_' * flat}4", model, stateful, flat)
    today = preset("optim=muon", "optim.lr=0.1", f"optim.total_steps={STEPS}", "+optim.groups.encoder={}")
    assert today.refresh(model, *stateful).new == []
    assert "hidden/encoder" in [group["name"] for group in stateful[0].param_groups]
    assert_ends_as_released("tagged", model, stateful, 4)


def test_the_state_files_of_a_tagged_run_of_muon_need_no_step(request):
    model, _, _ = restarted(DATA / "version_3", "tagged", 4)
    preset = request.getfixturevalue("preset")
    stateful = preset("optim=muon", "optim.lr=0.1", "+optim.groups.encoder={}")(model, total_steps=STEPS)
    load_state(DATA / "version_3" / "tagged" / "files", *stateful, strict=True)
    assert_ends_as_released("tagged", model, stateful, 4)

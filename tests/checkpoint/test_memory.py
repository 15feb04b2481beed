"""What a load and a refresh hold on the CPU, with Python's cycle collector off."""

import copy
import weakref
from collections import OrderedDict

import pytest
import torch
from gpu import without_collector
from helpers import MUON, build, train
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

from paramgroups import OptimizerFactory, load_state, save_state

pytestmark = pytest.mark.slow

CONFIGS = {"one": {}, "several": {"groups": MUON}, "outside": {"optimizer": "pytorch_optimizer.Lion"}}


def net():
    """Its matrices are too large to be copied at once."""
    return nn.Sequential(OrderedDict(embed=nn.Embedding(10, 128), fc=nn.Linear(128, 128), head=nn.Linear(128, 10)))


def moments(entries):
    return [
        value
        for entry in entries.values()
        for value in entry.values()
        if torch.is_tensor(value) and value.nbytes > 4096
    ]


def addresses(entries):
    return sorted(map(torch.Tensor.data_ptr, moments(entries)))


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_load_takes_over_the_memory_of_a_checkpoint_that_is_dropped(kind):
    train(model := net(), old := build(model, **CONFIGS[kind])[0])
    saved, (new, _) = copy.deepcopy(old.state_dict()), build(model, **CONFIGS[kind])
    assert moments(saved["state"])
    given, places = list(map(weakref.ref, moments(saved["state"]))), addresses(saved["state"])
    with without_collector():
        new.load_state_dict(saved)
        assert addresses(new.state) == places
        del saved
        assert all(reference() is None for reference in given)
        train(model, new)
    assert addresses(new.state) == places


@pytest.mark.parametrize("mmap", [False, True])
def test_a_checkpoint_that_is_kept_stays_as_it_is(tmp_path, mmap):
    train(model := net(), optimizer := build(model)[0])
    torch.save(optimizer.state_dict(), tmp_path / "saved.pt")
    optimizer.load_state_dict(saved := torch.load(tmp_path / "saved.pt", mmap=mmap))
    expected = copy.deepcopy(optimizer.state_dict()["state"])
    train(model, optimizer)
    torch.testing.assert_close(saved["state"], expected, rtol=0, atol=0)


def test_a_mapped_checkpoint_can_be_overwritten(tmp_path):
    train(model := net(), optimizer := build(model)[0])
    torch.save(optimizer.state_dict(), path := tmp_path / "saved.pt")
    optimizer.load_state_dict(torch.load(path, mmap=True))
    mapped = addresses(optimizer.state)
    train(model, optimizer, steps=[0])
    assert addresses(optimizer.state) != mapped
    torch.save(optimizer.state_dict(), path)


@pytest.mark.parametrize("how", ["state_dict", "files", "refresh", "dropping"])
@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize("kind", CONFIGS)
def test_state_that_is_replaced_is_freed_at_once(tmp_path, kind, in_parts, how):
    model, factory = net(), OptimizerFactory(lr=0.1, max_grad_norm=1, **CONFIGS[kind])
    stateful = [factory.per_group(model)] if in_parts else list(factory(model))
    train(model, stateful[0])
    save_state(tmp_path, *stateful)
    entry = (stateful[0]["default"][0] if in_parts else stateful[0]).state[model.head.weight]
    gone = [weakref.ref(entry["exp_avg"]), *([weakref.ref(model.head.weight)] if how == "refresh" else [])]
    del entry
    with without_collector():
        if how == "state_dict":
            stateful[0].load_state_dict(copy.deepcopy(stateful[0].state_dict()))
        elif how == "files":
            load_state(tmp_path, *stateful)
        elif how == "refresh":
            model.head = torch.nn.Linear(8, 3)
            factory.refresh(model, *stateful)
        else:
            stateful.clear()
        assert all(reference() is None for reference in gone)


@pytest.mark.parametrize("kind", ["one", "several"])
def test_torchs_memory_tracker_runs_a_clipped_step_on_fake_tensors(kind):
    with FakeTensorMode():
        model, tracker = net(), MemTracker()
        optimizer, _ = build(model, max_grad_norm=0.1, on_nonfinite="skip", **CONFIGS[kind])
        tracker.track_external(model, optimizer)
        with tracker:
            for _ in range(2):
                model(torch.zeros(4, dtype=torch.long)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                tracker.reset_mod_stats()
    size = sum(tensor.nbytes for entry in optimizer.state.values() for tensor in entry.values())
    assert tracker.get_tracker_snapshot()[torch.device("cpu")]["Optstate"] == pytest.approx(size, abs=8) and size > 2000

"""A new feature of the step is one class and its key. This one has targets and state of its own."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import Net, assert_same_weights, batch, build, loss_of, train
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from paramgroups import load_state, save_state
from paramgroups._runtime import stages
from paramgroups._runtime.update import Stage

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Shadow(Stage):
    """The class updates a copy of each tensor, and the tensor then moves half-way towards the copy."""

    key = "on_nonfinite"  # one that the config knows

    def first_state(self, param):
        return {"copy": param.detach().clone()}

    def select(self, update):
        update.slices = [self._with_copies(update, part) for part in update.slices]

    def _with_copies(self, update, part):
        targets = [update.state_of(self, param, "copy") for param in part.params]
        for target, grad in zip(targets, part.grads):
            target.grad = grad
        return dataclasses.replace(part, targets=targets)

    @torch.no_grad()
    def after(self, update):
        for part in update.slices:
            for param, target in zip(part.params, part.targets):
                param.lerp_(target, 0.5)
                target.grad = None


@pytest.fixture(autouse=True)
def with_the_stage(monkeypatch):
    monkeypatch.setattr(stages, "STAGES", [stages.Freezing, Shadow, stages.Clipping])


def by_hand(make):
    model = Net()
    copies = {param: param.detach().clone() for param in model.parameters()}
    optimizer = make(copies.values())
    for step in range(6):
        model.zero_grad()
        loss_of(model, batch(step)).backward()
        if step < 3:
            model.head.zero_grad()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        moving = {param: own for param, own in copies.items() if param.grad is not None}
        for param, own in copies.items():
            own.grad = param.grad
        optimizer.step()
        for param, own in moving.items():
            param.data.lerp_(own, 0.5)
    return model


def by_state_dict(old, new, folder):
    new[1].load_state_dict(old[1].state_dict())


def by_files(old, new, folder):
    save_state(folder, old[1])
    load_state(folder, new[1], strict=True)


def by_distributed_checkpoint(old, new, folder):
    dcp.save(get_optimizer_state_dict(*old[:2]), checkpoint_id=folder)
    dcp.load(state := get_optimizer_state_dict(*new[:2]), checkpoint_id=folder)
    set_optimizer_state_dict(*new[:2], state)


@pytest.mark.parametrize("stop", [2, 4])
@pytest.mark.parametrize("resume", [by_state_dict, by_files, by_distributed_checkpoint])
@pytest.mark.parametrize("name", ["AdamW", "RAdam", "SGD", "third_party.Sign"])
def test_it_works_with_any_class_the_other_stages_and_every_checkpoint(tmp_path, name, resume, stop):
    def start(model):
        late = {"late": {"match": "head", "frozen_until": 3}}
        return model, *build(model, optimizer=name, lr=0.01, on_nonfinite="error", max_grad_norm=0.1, groups=late)

    old = start(Net())
    new = start(copy.deepcopy(train(*old, range(stop))))
    resume(old, new, tmp_path)
    new[2].load_state_dict(old[2].state_dict())
    expected = by_hand(lambda params: type(old[1]).__base__(params, lr=0.01))
    for run in (new, copy.deepcopy(old), old):
        assert_same_weights(train(*run, range(stop, 6)), expected, atol=1e-6)
    assert [id(param) for group in new[1].param_groups for param in group["params"]] == [*map(id, new[0].parameters())]

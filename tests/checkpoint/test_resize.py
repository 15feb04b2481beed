"""`on_resize` and `refresh(rows=...)`, against moments that are edited by hand."""

import copy

import pytest
import torch
from fixed_gradients import run, weights
from helpers import assert_same_weights
from torch import nn, optim

from paramgroups import OptimizerFactory, load_state, save_state

INDICES = {
    "grown": [0, 1, 2, 3, 4, -1, -1],
    "shrunk": [0, 1, 2],
    "moved": [3, 3, -1, 0, 4],
    "split": [4, 0, 0, -1, 2, 1],
}


def by_hand(name, index, dtype=torch.float32):
    model = weights(dtype, table=(5, 3)).float()
    old = getattr(optim, name)(model.parameters(), lr=0.1)
    run(model, old, optim.lr_scheduler.ConstantLR(old, 1.0), range(3))
    state, index = old.state[model.table], torch.tensor(index)
    model["table"] = model.table.detach()[index]
    new = getattr(optim, name)(model.parameters(), lr=0.1)
    new.state[model.table] = {key: v[index] * (index >= 0)[:, None] if v.ndim else v for key, v in state.items()}
    return run(model, new, optim.lr_scheduler.ConstantLR(new, 1.0), range(3, 6))


def resized(index, dtype=torch.float32, **settings):
    model, factory = weights(dtype, table=(5, 3)), OptimizerFactory(lr=0.1, **settings)
    pair = factory(model)
    run(model, *pair, range(3))
    return model, factory, pair, lambda: model.update({"table": model.table.detach()[index]})


@pytest.mark.parametrize("name", ["AdamW", "RMSprop", "Muon"])
@pytest.mark.parametrize("change", ["grown", "shrunk"])
@pytest.mark.parametrize("way", ["state_dict", "files", "refresh", "refresh_in_place"])
def test_the_leading_rows_keep_their_state(name, change, way, tmp_path):
    model, factory, pair, resize = resized(INDICES[change], optimizer=name, on_resize="keep_rows")
    states = [copy.deepcopy(item.state_dict()) for item in pair]
    save_state(tmp_path, *pair)
    if way == "refresh_in_place":  # as transformers' `resize_token_embeddings` does
        model.table.data, model.table.grad = model.table.detach()[INDICES[change]], None
    else:
        resize()
    if way.startswith("refresh"):
        report = factory.refresh(model, *pair)
    elif way == "files":
        report = load_state(tmp_path, *(pair := factory(model)))
    else:
        pair = factory(model)
        report, _ = (item.load_state_dict(state) for item, state in zip(pair, states))
    assert not report.new and not report.dropped
    assert_same_weights(run(model, *pair, range(3, 6)), by_hand(name, INDICES[change]), atol=1e-6)


@pytest.mark.parametrize("change", INDICES)
@pytest.mark.parametrize("as_given", [list, torch.tensor])
def test_each_row_takes_the_state_of_the_row_that_it_came_from(change, as_given):
    model, factory, pair, resize = resized(INDICES[change])
    resize()
    factory.refresh(model, *pair, rows={"table": as_given(INDICES[change])})
    assert_same_weights(run(model, *pair, range(3, 6)), by_hand("Adam", INDICES[change]), atol=1e-6)


def test_masters_follow_their_rows():
    model, factory, pair, resize = resized(INDICES["moved"], torch.bfloat16, precision="master")
    resize()
    factory.refresh(model, *pair, rows={"table": INDICES["moved"]})
    expected = by_hand("Adam", INDICES["moved"], torch.bfloat16)
    assert_same_weights(run(model, *pair, range(3, 6)).float(), expected, atol=0.01)


@pytest.mark.parametrize(
    "settings",
    [
        {"on_resize": "reset"},
        {"on_resize": "keep_rows", "optimizer": "Adafactor"},
        {"on_resize": "keep_rows", "optimizer": "Rprop"},  # its new rows would need step sizes, and not zeros
        {"on_resize": "keep_rows", "optimizer": "pytorch_optimizer.SOAP"},
    ],
    ids=str,
)
def test_state_that_does_not_go_by_rows_starts_afresh_and_is_reported(settings):
    model, factory, pair, resize = resized(INDICES["grown"], **settings)
    saved = pair[0].state_dict()
    resize()
    optimizer, _ = factory(model)
    with pytest.warns(UserWarning, match="table"):
        assert optimizer.load_state_dict(saved).new == ["table"]
    assert not optimizer.state


def test_quantised_state_starts_afresh():
    model = weights(table=(64, 128))
    factory = OptimizerFactory(lr=0.1, optimizer="bitsandbytes.optim.AdamW8bit", on_resize="keep_rows")
    pair = factory(model)
    run(model, *pair, range(2))
    model["table"] = nn.functional.pad(model.table.detach(), (0, 0, 0, 8))
    assert factory.refresh(model, *pair).dropped == ["table"]
    assert run(model, *pair, range(2)).table.isfinite().all()


def test_without_the_key_a_load_is_refused_and_names_it():
    model, factory, pair, resize = resized(INDICES["grown"])
    saved = pair[0].state_dict()
    resize()
    with pytest.raises(ValueError, match="(?s)table.*on_resize"):
        factory(model)[0].load_state_dict(saved)


@pytest.mark.parametrize(
    "rows",
    [{"tabel": [0] * 7}, {"table": [0] * 6}, {"table": [5] * 7}, {"table": [-2] * 7}, {"table": [0.5] * 7}],
    ids=str,
)
def test_a_wrong_index_changes_nothing(rows):
    model, factory, pair, resize = resized(INDICES["grown"])
    resize()
    with pytest.raises((ValueError, TypeError), match="table"):
        factory.refresh(model, *pair, rows=rows)
    factory.refresh(model, *pair, rows={"table": INDICES["grown"]})
    assert_same_weights(run(model, *pair, range(3, 6)), by_hand("Adam", INDICES["grown"]), atol=1e-6)


@pytest.mark.parametrize("cut", [{"split": 2}, {"rows": "1:3"}])
def test_the_state_of_a_cut_tensor_starts_afresh_when_its_rows_move(cut):
    factory = OptimizerFactory(optimizer={"type": "SGD", "momentum": 0.5}, lr=1.0, groups={"default": cut})
    optimizer, scheduler = factory(model := weights(table=(4, 3)))
    run(model, optimizer, scheduler, range(2))
    report = factory.refresh(model, optimizer, scheduler, rows={"table": [3, 2, 1, -1]})
    assert "starts afresh" in report.changed[0] and not optimizer.state.get(model.table)

"""State reaches its own tensor under new names and in groups without names, or the load raises."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import NO_DECAY, box, build
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def layers(*names):
    return box(**{name: nn.Linear(2, 2) for name in names})


def update(model, optimizer, scheduler=None):
    """Each tensor gets gradients of its own."""
    for number, param in enumerate(model.parameters(), 1):
        param.grad = torch.full_like(param, number)
    optimizer.step()
    if scheduler:
        scheduler.step()
    optimizer.zero_grad()
    return optimizer


def moments(model, optimizer):
    return [optimizer.state[param]["exp_avg"].flatten()[0].item() for param in model.parameters()]


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize(
    "rename",
    [
        lambda model: box(model=model),
        lambda model: box(z=model.a, b=model.b, c=model.c),
        lambda model: box(z=model.a, y=model.b, c=model.c),
    ],
    ids=["wrapped", "one", "two"],
)
def test_a_renamed_module_keeps_its_moments(rename, by_hand):
    model = layers("a", "b", "c")
    old = update(model, optim.Adam(model.named_parameters(), lr=0.1) if by_hand else build(model)[0])
    new, _ = build(rename(model))
    with pytest.warns(UserWarning, match=r"new names.*a\.weight -> (z|model\.a)\.weight"):
        report = new.load_state_dict(copy.deepcopy(old.state_dict()))
    assert moments(model, new) == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5, 0.6]) and report.new == report.dropped == []


@pytest.mark.filterwarnings("ignore:The checkpoint differs")
def test_a_wrapped_model_keeps_its_moments_in_other_groups_and_beside_new_tensors():
    model = layers("a", "b")
    old = update(model, build(model)[0])
    new, _ = build(box(loss=nn.Linear(2, 2), model=model), rules=NO_DECAY, groups={"first": {"match": "model.a"}})
    assert new.load_state_dict(old.state_dict()).new == ["loss.weight", "loss.bias"]
    assert moments(model, new) == pytest.approx([0.1, 0.2, 0.3, 0.4])


def test_a_checkpoint_of_which_nothing_fits_is_refused():
    old = update(model := layers("a", "b"), build(model)[0])
    new, _ = build(box(x=nn.Linear(2, 3), y=nn.Linear(2, 2)))
    with pytest.raises(ValueError, match=r"\(a.weight, .* none of this optimizer's .* do not load"):
        new.load_state_dict(old.state_dict())
    assert not new.state


@pytest.mark.parametrize("factor", [1, 0.3])
def test_groups_of_the_same_shapes_and_without_names_go_by_their_rates(factor):
    model = layers("a", "b", "c")
    rates = {"c": 0.001, "a": 0.1, "b": 0.01}
    old = optim.Adam([{"params": getattr(model, name).parameters(), "lr": lr * factor} for name, lr in rates.items()])
    new, _ = build(model, groups={name: {"match": name, "lr": rates[name]} for name in "bc"})
    with pytest.warns(UserWarning, match="checkpoint differs") if factor != 1 else torch.no_grad():
        new.load_state_dict(update(model, old).state_dict())
    assert moments(model, new) == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5, 0.6])


def carried(folder, model, old, new, flat=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    dcp.save(get_optimizer_state_dict(model, old, options=options), checkpoint_id=folder)
    dcp.load(state := get_optimizer_state_dict(model, new, options=options), checkpoint_id=folder)
    set_optimizer_state_dict(model, new, state, options=options)


def test_a_flattened_load_that_would_pass_over_saved_state_is_refused(tmp_path):
    model = layers("a", "b")
    old, new = (build(model, groups={"late": {"match": "a", "frozen_until": 2}}) for _ in range(2))
    for pair in (old, old, old, new):
        update(model, *pair)
    with pytest.raises(ValueError, match="late had begun to train by step 3.* into a new optimizer"):
        carried(tmp_path, model, old[0], new[0], flat=True)


@pytest.mark.parametrize("flat", [False, True])
def test_the_state_of_one_update_on_zeros_is_not_taken_for_a_blank(tmp_path, flat):
    """LoRA's first matrix has such state, since the second starts at 0."""
    model = layers("a", "b")
    old, new = (build(model, groups={"late": {"match": "a", "frozen_until": 2}}) for _ in range(2))
    for _ in range(3):
        for param in model.parameters():
            param.grad = torch.full_like(param, param is not model.a.weight)
        old[0].step()
        old[1].step()
    model.zero_grad()
    carried(tmp_path, model, old[0], new[0], flat)
    assert [new[0].state[param]["step"] for param in model.parameters()] == [1, 1, 3, 3]

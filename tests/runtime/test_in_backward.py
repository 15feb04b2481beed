import copy
import gc
import pickle

import pytest
import torch
from fixed_gradients import run, weights
from helpers import MUON, Net, assert_same_weights, batch, build, loss_of, problem, train
from torch import optim
from torch.utils.checkpoint import checkpoint

from paramgroups import ConfigError, GroupMonitor, OptimizerFactory


def by_hand(model, steps=range(5)):
    return train(model, optim.AdamW(model.parameters(), lr=0.1), steps=steps)


def ours(model, **settings):
    return build(model, optimizer="AdamW", in_backward=True, **settings)


class Tied(Net):
    def __init__(self):
        super().__init__()
        self.head.weight = self.embed.weight


class Recomputed(Net):
    def forward(self, tokens):
        return self.head(checkpoint(self.blocks, self.embed(tokens), use_reentrant=False))


class UsedTwice(Net):
    def forward(self, tokens):
        return self.head(self.blocks(self.blocks(self.embed(tokens))))


@pytest.mark.parametrize("cls", [Net, Tied, Recomputed, UsedTwice])
def test_it_equals_the_plain_step_and_no_gradient_outlives_backward(cls):
    def no_gradients():
        assert all(param.grad is None for param in model.parameters())

    model = cls()
    assert_same_weights(train(model, *ours(model), before_step=no_gradients), by_hand(cls()), atol=1e-5)


def test_one_gradient_is_alive_at_a_time():
    model, alive = Net(), []
    for param in model.parameters():  # before ours, so these run first
        param.register_post_accumulate_grad_hook(
            lambda _: alive.append(sum(own.grad is not None for own in model.parameters()))
        )
    train(model, *ours(model), steps=range(1))
    assert set(alive) == {1}


@pytest.mark.parametrize("precision", ["master", "stochastic"])
def test_it_changes_no_bit_under_precision_pieces_and_several_classes(precision):
    groups = {"other": {"match": "b", "optimizer": "Adafactor", "split": 2, "max_grad_norm": {"each": 0.5}}}
    models = [weights(torch.bfloat16, a=(8, 8), b=(8, 8)) for _ in range(2)]
    for model, in_backward in zip(models, (False, True)):
        run(model, *build(model, precision=precision, groups=groups, in_backward=in_backward), range(6))
    assert_same_weights(*models)


def test_a_second_backward_is_an_error_before_any_weight_moves_again():
    model = Net()
    optimizer, _ = ours(model)
    loss_of(model, batch(0)).backward()
    with pytest.raises(RuntimeError, match="head.* second gradient.*in_backward"):
        loss_of(model, batch(1)).backward()
    assert_same_weights(model, by_hand(Net(), range(1)), atol=1e-6)
    optimizer.step()
    assert_same_weights(train(model, optimizer, steps=range(1, 5)), by_hand(Net()), atol=1e-5)


def test_the_newest_build_takes_the_hooks_over_and_they_end_with_their_optimizer():
    model = Net()
    first = ours(model, lr=5.0)
    assert_same_weights(train(model, *ours(model)), by_hand(Net()), atol=1e-5)
    model = Net()
    first = ours(model, lr=5.0)
    assert_same_weights(train(model, *build(model, optimizer="AdamW")), by_hand(Net()), atol=1e-5)
    model = Net()
    first = ours(model, lr=5.0)
    del first
    gc.collect()
    assert_same_weights(by_hand(model), by_hand(Net()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda items: pickle.loads(pickle.dumps(items))])
def test_a_copy_has_hooks_of_its_own(duplicate):
    model = Net()
    pair = ours(model)
    other = duplicate((train(model, *pair, steps=range(2)), *pair))
    assert_same_weights(train(*other, steps=range(2, 5)), by_hand(Net()), atol=1e-5)
    assert_same_weights(model, by_hand(Net(), range(2)), atol=1e-5)
    loss_of(other[0], batch(0)).backward()
    assert other[0].head.weight.grad is None


@pytest.mark.parametrize("how", ["refresh", "add_param_group"])
def test_tensors_that_join_later_get_hooks(how):
    model, expected = Net(), Net()
    for own in (model, expected):
        own.head.requires_grad_(False)
    factory, by_torch = OptimizerFactory(lr=0.1, in_backward=True), optim.Adam(expected.parameters(), lr=0.1)
    pair = factory(model)
    for own, optimizer in ((model, pair[0]), (expected, by_torch)):
        train(own, optimizer, steps=range(2)).head.requires_grad_(True)
    factory.refresh(model, *pair) if how == "refresh" else pair[0].add_param_group({"params": model.head.parameters()})
    assert_same_weights(train(model, *pair), train(expected, by_torch), atol=1e-5)
    loss_of(model, batch(0)).backward()
    assert model.head.weight.grad is None


def test_the_monitor_gives_the_figures_of_the_plain_step():
    samples = []
    for in_backward in (False, True):
        model = Net()
        optimizer, scheduler = build(model, groups=MUON, in_backward=in_backward)
        monitor = GroupMonitor(optimizer, every=2)
        train(model, optimizer, scheduler, range(3))
        samples.append(monitor.read())
        assert monitor.without_gradient() == []
    assert samples[0] and samples[1] == pytest.approx(samples[0], rel=1e-3)


@pytest.mark.parametrize(
    "settings, word",
    [
        ({"max_grad_norm": 1.0}, "max_grad_norm"),
        ({"groups": {"top": {"match": "head", "max_grad_norm": 1.0}}}, "max_grad_norm"),
        ({"on_nonfinite": "skip"}, "on_nonfinite"),
        ({"groups": {"top": {"match": "head", "update_every": 2}}}, "update_every"),
        ({"optimizer": "LBFGS"}, "LBFGS"),
        ({"optimizer": "prodigyopt.Prodigy"}, "Prodigy"),
        ({"optimizer": "pytorch_optimizer.Lamb"}, "Lamb"),
    ],
)
def test_what_needs_more_than_one_gradient_is_refused_by_name(settings, word):
    text = problem(Net(), in_backward=True, **settings)
    assert "in_backward" in text and word in text


def test_parts_are_refused():
    factory = OptimizerFactory(lr=0.1, in_backward=True, parts={"a": "head", "b": ["embed", "blocks"]})
    for call in (factory.per_part, factory.per_group):
        with pytest.raises(ConfigError, match="in_backward: would update a part"):
            call(Net())


CLIPS = {
    "norm": lambda params: torch.nn.utils.clip_grad_norm_(params, 1.0),
    "imported before": lambda params, clip=torch.nn.utils.clip_grad_norm_: clip(params, max_norm=1.0),
    "value": lambda params: torch.nn.utils.clip_grad_value_(params, clip_value=1.0),
    "given norm": lambda params: torch.nn.utils.clip_grads_with_norm_(params, 1.0, torch.tensor(2.0)),
}


@pytest.mark.parametrize("clip", CLIPS)
def test_a_loop_that_clips_is_stopped_and_other_models_are_clipped_as_ever(clip):
    model, other = Net(), torch.nn.Parameter(torch.zeros(1))
    pair, other.grad = ours(model), torch.tensor([2.0])
    train(model, *pair, before_step=lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), float("inf")))
    train(model, *pair, [0], before_step=lambda: CLIPS[clip](iter([other])))
    assert other.grad.item() == pytest.approx(1)
    with pytest.raises(RuntimeError, match="The loop clips the gradients, but in_backward"):
        train(model, *pair, before_step=lambda: CLIPS[clip](model.parameters()))

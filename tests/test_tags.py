"""`keep_tags`, `optional_tags`, and the error for a match that would drop another group's settings."""

import copy
import logging
import pickle
import re

import pytest
import torch
from helpers import Net, assert_same_weights, batch, box, build, by_name, loss_of, problem, set_grads, train, values
from pytest import approx
from torch import nn, optim

from paramgroups import (
    ConfigError,
    OptimizerFactory,
    ParamGroupsWarning,
    annotate,
    compare,
    gradient_norms,
    infer_config,
    learning_rates,
    tune,
)

MUON = {"match": {"role": "hidden"}, "optimizer": "Muon", "lr": 0.02, "keep_tags": True}
MATRIX, VECTOR, OTHER = "blocks.0.fc.weight", "blocks.0.fc.bias", "blocks.1.fc.weight"


def tagged():
    return annotate(Net(), {"blocks.0": "encoder"})


def muon(encoder, hidden=(), **top):
    groups = {"hidden": {**MUON, **dict(hidden)}, "encoder": encoder}
    return OptimizerFactory(**{"optimizer": "AdamW", "lr": 1e-3, "groups": groups, **top})


def value(factory, key, name, **sizes):
    return by_name(factory(tagged(), **sizes)[0], key)[name]


def test_the_torch_groups_have_both_names():
    optimizer, _ = muon({"lr": 1e-4})(tagged())
    assert learning_rates(optimizer) == approx(
        {"default": 1e-3, "hidden": 0.02, "hidden/encoder": 2e-3, "encoder": 1e-4}
    )
    assert [group["group"] for group in optimizer.param_groups] == ["default", "hidden", "hidden", "encoder"]


def test_the_tags_keys_win_and_the_group_gives_the_rest():
    biases = {"match": "*.bias", "keep_tags": True, "lr": 0.5, "weight_decay": 0, "lr_mult": 2}
    biases["optimizer"] = {"eps": 1e-3, "betas": [0.5, 0.6]}
    encoder = {"lr": 0.2, "lr_mult": 3, "optimizer": {"eps": 1e-5}}
    optimizer, _ = build(tagged(), optimizer="AdamW", groups={"biases": biases, "encoder": encoder})
    found = [by_name(optimizer, key)[VECTOR] for key in ("lr", "weight_decay", "eps", "betas")]
    assert found == [approx(1.2), 0, 1e-5, (0.5, 0.6)]


def test_a_tags_schedule_amends_that_of_the_group():
    factory = muon({"schedule": {"warmup": 2}}, {"schedule": "linear"}, schedule="cosine")
    rates = [factory.plan(tagged(), total_steps=6).values_at(step)["hidden/encoder"]["lr"] for step in range(6)]
    assert rates == approx([0, 0.01, 0.02, 0.015, 0.01, 0.005])


def test_a_tag_that_names_a_class_keeps_its_tensors():
    optimizer, _ = muon({"optimizer": "AdamW"})(annotate(Net(), {"blocks": "encoder"}))
    assert isinstance(optimizer, optim.AdamW) and learning_rates(optimizer) == {"default": 1e-3, "encoder": 1e-3}


def test_options_for_the_top_levels_class_do_not_pass_to_another():
    factory = muon({"optimizer": {"eps": 1e-3, "betas": [0.5, 0.6], "lr": 1e-4}, "weight_decay": 0.3})
    assert [value(factory, key, MATRIX) for key in ("eps", "lr", "weight_decay")] == approx([1e-7, 2e-3, 0.3])
    assert value(factory, "eps", VECTOR) == 1e-3
    assert "groups.encoder.optimizer: is for AdamW, and does not pass to Muon" in factory.plan(tagged()).why(MATRIX)


def test_a_tags_weight_decay_does_not_pass_to_a_class_without_any():
    tables = {"match": {"role": "embedding"}, "optimizer": "SparseAdam", "keep_tags": True}
    model = annotate(Net(sparse=True), {"self": "encoder"})
    optimizer, _ = build(model, groups={"tables": tables, "encoder": {"weight_decay": 0.2}})
    assert [group.get("weight_decay") for group in optimizer.param_groups] == [None, 0.2]


def test_without_a_top_level_lr_the_error_names_lr_mult():
    factory = OptimizerFactory(groups={"default": {"lr": 1}, "hidden": MUON, "encoder": {"lr": 0.1}})
    with pytest.raises(ConfigError, match="groups.encoder.lr: would scale .* groups.encoder.lr_mult"):
        factory.plan(tagged())


@pytest.mark.parametrize(
    ("group", "tag", "trained"),
    [
        ({"frozen_until": "30%"}, {"frozen_until": 2}, range(3, 10)),
        ({"frozen_until": 2}, {"frozen_until": "2 epochs", "frozen_after": 8}, range(4, 8)),
        ({"frozen_after": 5}, {"frozen_after": 8}, range(5)),
        ({"frozen_after": 3}, {"frozen_until": 3}, []),
    ],
)
def test_timed_freezing_adds_up(group, tag, trained):
    model, moved = tagged(), []
    optimizer, scheduler = muon(tag, group)(model, total_steps=10, steps_per_epoch=2)
    for step in range(10):
        before = model.get_parameter(MATRIX).clone()
        train(model, optimizer, scheduler, [step])
        moved += [step] * (not torch.equal(before, model.get_parameter(MATRIX)))
    assert moved == list(trained)


def test_in_a_frozen_group_a_tag_must_say_whether_it_trains(preset):
    with pytest.raises(ConfigError, match="sets lr, but groups.default.frozen .* groups.encoder.frozen to false"):
        preset("optim=linear_probe", "+optim.groups.encoder.lr=0.01").plan(tagged(), total_steps=9)


def test_a_tag_that_names_a_group_of_the_recipe_adds_to_it(preset):
    model = annotate(Net(), {"blocks.1": "head"})
    optimizer, _ = preset("optim=gradual_unfreezing")(model, total_steps=100)
    assert by_name(optimizer, "lr")[OTHER] == by_name(optimizer, "lr")["head.weight"] == 1e-3


def test_nothing_passes_from_one_match_to_another():
    groups = {"body": {"match": "blocks", "lr": 0.5}, "last": {"match": "blocks.1", "keep_tags": True}}
    assert values(Net(), "lr", groups=groups)[OTHER] == 0.1


@pytest.mark.parametrize(("keep", "lr"), [(True, 0.5 * 3), (None, 0.1 * 3)])
def test_an_outer_tag_holds_inside_a_nearer_one_only_with_keep_tags(keep, lr):
    model = annotate(tagged(), {"blocks.0.fc": "inner"})
    assert values(model, "lr", groups={"encoder": {"lr": 0.5, "keep_tags": keep}, "inner": {"lr_mult": 3}})[
        MATRIX
    ] == approx(lr)


def test_a_tags_exclude_and_the_name_default_opt_out():
    assert value(muon({"lr": 1e-4, "exclude": "*.fc.weight"}), "lr", MATRIX) == 0.02
    optimizer, _ = muon({"lr": 1e-4})(annotate(tagged(), {"blocks.0.fc": "default"}))
    assert [by_name(optimizer, "lr")[name] for name in (MATRIX, VECTOR)] == [0.02, 1e-3]


@pytest.mark.parametrize("name", ["hidden", "encoder"])
def test_rules_parts_and_scales_reach_a_tensor_by_either_name(name):
    assert value(muon({}, rules={"half": {"match": {"group": name}, "lr_mult": 0.5}}), "lr", MATRIX) == 0.01
    parts = muon({}, parts={"named": {"group": name}, "all": "*"}).per_part(tagged())
    assert MATRIX in by_name(parts["named"][0], "lr")
    optimizer, scheduler = muon({})(tagged())
    scheduler.scale(0.5, name)
    rates = by_name(optimizer, "lr")
    assert [rates[key] for key in (MATRIX, OTHER, VECTOR)] == (
        [0.01, 0.01, 1e-3] if name == "hidden" else [0.01, 0.02, 5e-4]
    )


def test_a_tag_steps_together():
    gan = {name: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for name in "GD"}
    factory = OptimizerFactory(lr=0.1, groups={"hidden": {**MUON, "match": {"ndim": 2}}, "G": {}, "D": {}})
    parts = factory.per_group(gan)
    assert {name: list(learning_rates(pair[0])) for name, pair in parts.items()} == {
        "G": ["hidden/G", "G"],
        "D": ["hidden/D", "D"],
    }
    assert list(learning_rates(factory(gan, only="D")[0])) == ["hidden/D", "D"]


def test_a_tag_with_its_own_limit_is_clipped_as_a_whole():
    model = tagged()
    optimizer, _ = muon({"max_grad_norm": 0.5}, max_grad_norm=2.0)(model)
    set_grads(model, 1)
    optimizer.step()
    inside = sum(param.numel() for param in model.blocks[0].parameters())
    outside = sum(param.numel() for param in model.parameters()) - inside
    assert gradient_norms(optimizer) == approx({"encoder": inside**0.5, "total": outside**0.5})
    assert model.get_parameter(MATRIX).grad[0, 0] == approx(0.5 / inside**0.5)


def tied():
    model = annotate(Net(), {"embed": "encoder"})
    model.head.weight = model.embed.weight
    return model


def test_a_tied_tensor_is_matched_under_one_name_and_tagged_under_another():
    groups = {"head": {"match": "head", "lr": 0.5, "keep_tags": True}, "encoder": {"lr_mult": 0.1}}
    assert values(tied(), "lr", groups=groups)["embed.weight"] == approx(0.05)
    assert "one tied tensor" in problem(annotate(tied(), {"head": "other"}), groups={**groups, "other": {}})


@pytest.mark.parametrize("store", ["state_dict", "pickle", "refresh"])
def test_an_amended_run_goes_on_exactly(store):
    factory = muon({"lr": 1e-4, "frozen_until": 1, "max_grad_norm": 0.1}, schedule="linear", total_steps=6)
    model = tagged()
    optimizer, scheduler = factory(model)
    scheduler.scale(0.5, "encoder")
    train(model, optimizer, scheduler, range(3))
    run = pickle.loads(pickle.dumps((model, optimizer, scheduler)))
    if store == "state_dict":
        run = run[0], *factory(run[0])
        run[1].load_state_dict(copy.deepcopy(optimizer.state_dict()))
        run[2].load_state_dict(scheduler.state_dict())
    elif store == "refresh":
        assert factory.refresh(*run).changed == []
    assert_same_weights(train(*run, range(3, 6)), train(model, optimizer, scheduler, range(3, 6)))


def test_a_pickled_plan_builds_its_amended_groups():
    plan = muon({"lr": 1e-4}).plan(tagged())
    again = pickle.loads(pickle.dumps(plan))
    assert str(again) == str(plan) and by_name(again.build(tagged())[0], "lr")[MATRIX] == approx(2e-3)


def test_infer_config_reads_a_tagged_optimizer_back():
    model = tagged()
    matrices = [block.fc.weight for block in model.blocks]
    rest = [param for name, param in model.named_parameters() if "fc.weight" not in name]
    theirs = [optim.Muon([{"params": matrices[:1], "lr": 2e-3}, {"params": matrices[1:]}], 0.02), optim.AdamW(rest)]
    assert compare(model, theirs, OptimizerFactory.from_config(infer_config(model, theirs))) == []


def test_tune_searches_the_groups_of_the_config():
    model, factory = tagged(), muon({"lr": 1e-4})
    result = tune(model, factory, lambda step: loss_of(model, batch(step)), total_steps=40, budget=4, progress=False)
    assert result.trials[0].rates == {"default": 1e-3, "hidden": 0.02, "encoder": 1e-4}
    rates = by_name(result.factory(model)[0], "lr")
    assert rates[MATRIX] == approx(result.rates["hidden"] * result.rates["encoder"] / 1e-3)


def test_tune_leaves_out_a_tag_whose_rate_would_replace_a_groups():
    model = tagged()
    groups = {"biases": {"match": "*.bias", "lr": 0.02, "keep_tags": True}, "encoder": {}}
    factory = OptimizerFactory(lr=1e-3, groups=groups)
    result = tune(model, factory, lambda step: loss_of(model, batch(step)), total_steps=40, progress=False)
    assert list(result.rates) == ["default", "biases"] and '"encoder" was left out' in str(result)


# Overlaps


@pytest.mark.parametrize(
    ("encoder", "other"),
    [
        ({"frozen": True}, {"match": {"role": "no_decay"}, "weight_decay": 0}),
        ({"lr": 1e-5}, {"match": "*.bias", "weight_decay": 0}),
        ({"lr": 1e-5}, {"match": "*.norm", "weight_decay": 0}),
        ({"lr": 1e-5}, {"match": {"ndim": 1}, "lr": 0.02}),
        ({"lr": 1e-5, "frozen_until": 3}, {"match": {"regex": "bias"}, "lr": 0.02}),
    ],
)
def test_a_match_that_would_drop_a_setting_is_an_error(encoder, other):
    text = problem(model := tagged(), groups={"encoder": encoder, "other": other})
    assert re.search("groups.other.match: takes blocks.0.* from groups.encoder.* groups.other.keep_tags", text)
    assert all(param.requires_grad for param in model.parameters())
    text = problem(Net(), groups={"encoder": {"match": "blocks.0", **encoder}, "other": other})
    assert all(word in text for word in ("from groups.encoder", "rule", "exclude", "order"))


@pytest.mark.parametrize(
    ("encoder", "other"),
    [
        ({}, {"match": {"ndim": 1}, "lr": 0.5}),
        ({"optional": True, "exclude": "*.norm"}, {"match": {"ndim": 1}, "lr": 0.5}),
        ({"lr": 1e-5}, {"match": {"ndim": 1}, "lr": 0.5, "keep_tags": False}),
        ({"frozen": True}, {"match": "blocks.0.fc", "lr": 0.5}),
        ({"frozen": True}, {"match": "*.0.fc", "lr": 0.5}),
        ({"frozen": True, "optional": True}, {"match": "blocks.[01]", "lr": 0.5}),
        ({"frozen": True, "optional": True}, {"match": {"first_blocks": 1}, "lr": 0.5}),
        ({"lr": 1e-5}, {"match": "*.bias", "lr": 0.5, "weight_decay": 0}),
    ],
)
def test_a_match_that_leaves_no_doubt_takes_its_tensors(encoder, other):
    assert values(tagged(), "lr", groups={"encoder": encoder, "other": other})[VECTOR] == 0.5


def test_tensors_that_do_not_train_lose_nothing():
    groups = {"encoder": {"lr": 1e-5}, "vectors": {"match": {"ndim": 1}, "frozen": True}}
    assert VECTOR not in values(tagged(), "lr", groups=groups)


def test_a_tag_that_a_group_has_kept_is_not_dropped_by_the_next():
    groups = {"hidden": MUON, "encoder": {"frozen_until": 3}}
    groups["some"] = {"match": "*.fc.weight", "optimizer": "Muon", "lr": 0.01}
    assert "from groups.encoder, and they would lose its frozen_until" in problem(tagged(), groups=groups)


# Tags that the config does not name


def test_an_optional_tag_falls_to_the_next_one_outward():
    model = annotate(tagged(), {"blocks.0.fc": "inner", "head": "top"})
    factory = OptimizerFactory(lr=0.1, optional_tags=True, groups={"encoder": {"lr": 0.5}})
    assert [by_name(factory(model)[0], "lr")[name] for name in (MATRIX, "head.weight")] == [0.5, 0.1]
    assert 'top: 2 tensors, by annotate(Net)["head"]: passed over' in str(factory.plan(model))
    assert "optional_tags" in problem(model, groups={"encoder": {}})


@pytest.mark.parametrize("tag", ["encodr", "Encoder", "encoders", "encdoer", "enkoder", "text-encoder"])
def test_a_misspelt_tag_is_an_error_all_the_same(tag):
    groups = {"encoder": {}, "text_encoder": {"optional": True}}
    assert f'names "{tag}"' in problem(annotate(tagged(), {"head": tag}), optional_tags=True, groups=groups)


@pytest.mark.parametrize(
    ("tag", "group"),
    [("stage2", "stage1"), ("stage", "stage1"), ("encoder_k", "encoder_q"), ("D", "G"), ("netD", "netG")],
)
def test_a_sibling_is_no_misspelling(tag, group):
    model = box({"a": tag, "b": group}, a=(1,), b=(1,))
    assert values(model, "lr", optional_tags=True, groups={group: {"lr": 0.5}}) == {"a": 0.1, "b": 0.5}


def test_a_recipes_own_group_makes_no_tag_misspelt(preset):
    plan = preset("optim=gradual_unfreezing").plan(annotate(Net(), {"embed": "embedding"}), total_steps=10)
    assert plan.to_dict()["tensors"]["embed.weight"]["group"] == "embeddings"


# What the user is told


def test_the_plan_shows_what_a_tag_covers_and_what_it_lost():
    plan = muon({}, groups={"hidden": MUON, "encoder": {}, "norm": {"match": "blocks.0.norm", "lr": 1}}).plan(tagged())
    assert plan.to_dict()["tags"]["encoder"] == {
        "names": "group",
        "annotations": ['annotate(Net)["blocks.0"]'],
        "tensors": ["blocks.0.norm.weight", "blocks.0.norm.bias", MATRIX, VECTOR],
        "groups": {"hidden/encoder": 1, "encoder": 1},
        "lost_to": {"norm": 2},
    }
    assert "1 in hidden/encoder, 1 in encoder, 2 lost to norm" in " ".join(str(plan).split())
    assert 'tag: encoder, by annotate(Net)["blocks.0"], lost to norm' in plan.why("blocks.0.norm.bias")


def test_default_warns_if_its_tensors_arrive_frozen_and_the_top_level_lr_is_lost():
    model = Net().requires_grad_(False)
    model.head.requires_grad_()
    with pytest.warns(ParamGroupsWarning, match="groups.default: all its parameters are frozen"):
        build(model, groups={"head": {"match": "head", "lr": 0.5}})
    assert values(model, "lr", groups={"head": {"match": "head", "lr_mult": 2}})["head.bias"] == 0.2


@pytest.mark.filterwarnings("ignore::paramgroups.ParamGroupsWarning")
@pytest.mark.parametrize(
    "way", [OptimizerFactory.__call__, OptimizerFactory.per_group, lambda f, m: f.plan(m).build(m)]
)
def test_each_build_logs_its_plan_and_its_warnings(caplog, way):
    factory = muon({"lr": 1.25e-4}, rules={"idle": {"match": "head"}})
    with caplog.at_level(logging.INFO, logger="paramgroups"):
        for _ in range(2):
            way(factory, tagged())
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"] * 2
    assert "rules.idle: does nothing" in caplog.messages[2] and caplog.messages[3] == str(factory.plan(tagged()))


def test_only_the_first_process_logs_the_plan(caplog, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    with caplog.at_level(logging.INFO, logger="paramgroups"):
        build(Net())
    assert not caplog.records

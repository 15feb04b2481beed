"""`norm_group`: two pipeline stages in two real processes, against one process by hand."""

import copy
import dataclasses
import math

import pytest
import torch
import torch.distributed as dist
from engines import assert_close
from features import FEATURES, STEPS
from helpers import Net, batch
from processes import RANK, Checks, main
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from paramgroups import ConfigError, OptimizerFactory, gradient_norms

pytestmark = pytest.mark.slow

checks = Checks("pipeline", __file__)
ROWS = ("clipping", "own_clipping", "nonfinite", "frozen_until", "several_classes", "all")


class Stage(nn.Module):
    """Keeps the names that its tensors have in the whole model, as torch's pipelining does."""

    def __init__(self, model):
        super().__init__()
        self.embed, self.head = (model.embed, None) if RANK == 0 else (None, model.head)
        self.blocks = nn.ModuleDict({str(RANK): model.blocks[RANK]})

    def forward(self, x):
        x = self.blocks[str(RANK)](self.embed(x) if self.embed else x)
        return self.head(x) if self.head else x


@checks.each(*((row, way) for row in ROWS for way in ("planned_whole", "planned_apart")))
def the_stages_equal_one_process(row, way, folder):
    feature, stage = FEATURES[row], Stage(model := Net())
    config, stages = feature.config(), dist.new_group()
    if way == "planned_whole":
        optimizer, scheduler = OptimizerFactory(**config).plan(model).build(stage, norm_group=stages)
    else:
        config["groups"]["top"]["optional"] = True
        optimizer, scheduler = OptimizerFactory(**config)(stage, norm_group=stages)
    shapes = {"input_args": torch.zeros(4, 8, requires_grad=True) if RANK else batch(0)[:4]}
    shapes["output_args"] = torch.zeros(4, 10 if RANK else 8, requires_grad=True)
    schedule = ScheduleGPipe(PipelineStage(stage, RANK, 2, torch.device("cpu"), **shapes), 2, nn.CrossEntropyLoss())
    for step in range(STEPS):
        optimizer.zero_grad()
        schedule.step(target=(batch(step) * 3 + 1) % 10) if RANK else schedule.step(batch(step))
        if step != feature.spoilt_step:
            optimizer.step()
        else:
            if RANK:
                stage.blocks["1"].fc.bias.grad.fill_(math.nan)
            with pytest.warns(UserWarning, match="blocks.1.fc.bias hold inf or NaN"):
                optimizer.step()
        scheduler.step()
    expected, samples = feature.by_hand()
    assert_close(stage.state_dict(), {name: expected[name] for name in stage.state_dict()}, 3e-6)
    if feature.clip:
        own = [samples[-1][f"grad_norm/{name}"] for name in ("default", "top")[: 1 if feature.own_clip else 2]]
        assert gradient_norms(optimizer)["total"].item() == pytest.approx(math.hypot(*own), rel=1e-4)


@checks
def a_stage_without_the_only_clipped_group_joins_the_sum(folder):
    feature, stage = dataclasses.replace(FEATURES["nothing"], own_clip=0.02), Stage(model := Net())
    optimizer, _ = OptimizerFactory(**feature.config()).plan(model).build(stage, norm_group=dist.group.WORLD)
    for param in stage.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    assert gradient_norms(optimizer)["top"].item() == pytest.approx(math.sqrt(90))
    twin = copy.deepcopy(copy.deepcopy(optimizer))
    with pytest.raises(RuntimeError, match="is a copy, and has lost its norm_group"):
        twin.step()


@checks
def depths_and_ties_are_those_of_the_whole_model(folder):
    model = Net()
    model.head.weight = model.embed.weight
    factory = OptimizerFactory(lr=1, rules={"depth": {"layer_decay": 0.5}})
    optimizer, _ = factory.plan(model).build(Stage(model), norm_group=dist.group.WORLD)
    rates = {name: group["lr"] for group in optimizer.param_groups for name in group["param_names"]}
    assert rates[f"blocks.{RANK}.fc.weight"] == (0.25, 0.5)[RANK]
    assert rates[("embed.weight", "head.weight")[RANK]] == 0.125


@checks
def stages_that_have_lost_their_names_are_refused(folder):
    with pytest.raises(ConfigError, match="no stage has embed.weight.*Keep the tensors' names"):
        OptimizerFactory(lr=1).plan(Net()).build(nn.Linear(8, 8), norm_group=dist.group.WORLD)


test_in_two_processes = checks.as_test()


def test_what_is_no_process_group():
    with pytest.raises(ConfigError, match="norm_group: is 'pp'. Pass a process group"):
        OptimizerFactory(lr=1)(Net(), norm_group="pp")


if __name__ == "__main__":
    main(checks)

"""DeepSpeed in two real processes on the CPU."""

import itertools
import json
import os
import pkgutil
import re
import runpy
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest
import torch
from deepspeed_runs import AT_ONCE, by_hand_in_deepspeed, start, train, weights_of, zero
from engines import assert_close, by_hand, factory
from helpers import MUON, ROOT, Net
from processes import RANK, Checks, main, start_deepspeed
from test_docs import blocks
from trainers import STEPS

from paramgroups import ConfigError, OptimizerFactory, learning_rates, save_state
from paramgroups._engines.deepspeed import DeepSpeed
from paramgroups.integrations import _deepspeed_config

pytestmark = pytest.mark.slow

checks = Checks("deepspeed", __file__, start_deepspeed)
examples = Checks("examples", __file__, start_deepspeed)


def refusal(config, **changes):
    with pytest.raises(ConfigError) as caught:
        _deepspeed_config.reconcile(factory(**changes).plan(Net(), total_steps=STEPS), config, DeepSpeed())
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"groups": MUON}, "groups.hidden.optimizer: Muon needs whole tensors"),
        ({"optimizer": "Adagrad"}, "DeepSpeed builds an Adagrad of its own"),
        ({"optimizer": "Adafactor"}, "Adafactor needs whole tensors"),
        ({"optimizer": "pytorch_optimizer.Lamb"}, "Lamb needs whole tensors"),
        ({"optimizer": "pytorch_optimizer.SOAP"}, "SOAP needs whole tensors"),
        ({"optimizer": "prodigyopt.Prodigy", "groups": {}}, "Prodigy needs all tensors in one step"),
        ({"groups": {"top": {"match": "head", "max_grad_norm": 1}}}, "groups.top.max_grad_norm: DeepSpeed clips all"),
        ({"on_nonfinite": "skip"}, "on_nonfinite: DeepSpeed checks"),
    ],
)
def test_what_flat_shards_cannot_do_is_refused_by_name(changes, text):
    assert text in refusal(config := zero(2), **changes) and config == zero(2)


def test_deepspeeds_own_settings_are_never_chosen_in_silence():
    assert 'its own "optimizer"' in refusal(zero(1, optimizer={"type": "Adam"}))
    assert 'its own "scheduler"' in refusal(zero(1, scheduler={"type": "WarmupLR"}))
    for changes, theirs, expected in [({}, 5, 0.1), ({"max_grad_norm": False}, 1, 0)]:
        with pytest.warns(UserWarning, match=f"ignoring DeepSpeed's gradient_clipping={theirs}"):
            plan = factory(**changes).plan(Net(), total_steps=STEPS)
            _deepspeed_config.reconcile(plan, config := zero(1, gradient_clipping=theirs), DeepSpeed())
        assert config["gradient_clipping"] == expected


def partitioned_from_the_start(config):
    import deepspeed

    weights = Net().state_dict()
    with deepspeed.zero.Init(config_dict_or_path=config, dtype=torch.float32):
        model = Net()
    assert model.head.weight.shape == (0,)
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0), torch.no_grad():
        for name, param in model.named_parameters():
            param.copy_(weights[name])
    return model


@checks.each(0, 1, 2, 3, "zero_init")
def it_equals_one_process_and_resumes(stage, folder):
    config = zero(3 if stage == "zero_init" else stage)
    make = (lambda: partitioned_from_the_start(config)) if stage == "zero_init" else Net
    assert_close(unbroken := train(start(config, make)), by_hand())
    for stop in (2, 4):
        train(first := start(config, make), stop)
        first.save_checkpoint(folder / str(stop))
        (second := start(config, make)).load_checkpoint(folder / str(stop))
        assert_close(train(second), unbroken, 0)
    assert learning_rates(first.optimizer)["top"] == pytest.approx(0.025)


@checks
def a_load_refuses_other_groups_and_takes_a_new_rate(folder):
    swapped = {"a": {"match": "blocks.0.fc"}, "b": {"match": "blocks.1.fc"}}
    train(first := start(zero(2), groups=swapped), 2)
    first.save_checkpoint(folder)
    with pytest.raises(ValueError, match="groups hold other tensors.*: b, b/no_decay, a"):
        start(zero(2), groups=dict(reversed(swapped.items()))).load_checkpoint(folder)
    with pytest.warns(UserWarning, match="lr 0.01 -> 0.02"):
        (changed := start(zero(2), groups=swapped, lr=0.02)).load_checkpoint(folder)
    assert learning_rates(changed.optimizer)["a"] == 0.02


@checks.each(0, 2, 3)
def a_load_without_the_scheduler_starts_the_schedule_again(stage, folder):
    train(first := start(zero(stage)), 2)
    first.save_checkpoint(folder)
    (second := start(zero(stage))).load_checkpoint(folder, load_lr_scheduler_states=False)
    train(second, 3)
    assert second.lr_scheduler.last_epoch == 1


@checks
def state_files_are_refused(folder):
    with pytest.raises(ValueError, match="save_state needs the model's own tensors"):
        save_state(folder, start(zero(2)).optimizer)


@checks
def a_config_file_with_its_own_clipping(folder):
    (file := folder / f"config{RANK}.json").write_text(json.dumps(zero(1, gradient_clipping=0.3)))
    assert_close(train(start(file, max_grad_norm=None)), by_hand(clip=0.3))


@checks
def groups_in_several_pieces_as_in_a_large_model(folder):
    config = zero(3, zero_optimization={"stage": 3, "sub_group_size": 20})
    train(first := start(config), 4)
    first.save_checkpoint(folder)
    (second := start(config)).load_checkpoint(folder)
    assert_close(train(second), by_hand())


@checks
def offloading(folder):
    config = zero(2, zero_optimization={"stage": 2, "offload_optimizer": {"device": "cpu"}})
    assert_close(train(start(config)), by_hand())


@checks.each("torch.optim.NAdam", "pytorch_optimizer.Lion")
def another_class(name, folder):
    assert_close(train(start(zero(2), optimizer=name)), by_hand(make=pkgutil.resolve_name(name)))


def wired_by_hand(stage=2, **changes):
    import deepspeed

    optimizer, scheduler = factory(**changes)(model := Net(), total_steps=STEPS)
    config = zero(stage, zero_allow_untested_optimizer=True, gradient_clipping=0.1)
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


@checks.each((2, 0), (2, 2), (3, 2))
def wired_by_hand_it_resumes(stage, stop, folder):
    first, second = (wired_by_hand(stage, max_grad_norm=None, groups=AT_ONCE) for _ in range(2))
    train(first, stop)
    first.save_checkpoint(folder)
    second.load_checkpoint(folder)
    assert_close(unbroken := train(first), by_hand(thaw=0))
    assert_close(train(second), unbroken, 0)


@checks
def wired_by_hand_it_refuses_clipping(folder):
    with pytest.raises(ConfigError, match="max_grad_norm: would act on each of DeepSpeed's flat shards"):
        train(wired_by_hand())


@checks
def flat_master_weights_of_ones_own_are_not_taken_for_deepspeeds(folder):
    optimizer, _ = OptimizerFactory(optimizer="SGD", lr=1, max_grad_norm=1)(Net())
    optimizer.param_groups[0]["params"] = [master := torch.nn.Parameter(torch.zeros(4))]
    master.grad = torch.ones(4)
    optimizer.step()
    assert master.tolist() == pytest.approx([-0.5] * 4)


PRECISIONS = {"bf16": {"enabled": True}, "fp16": {"enabled": True, "initial_scale_power": 17, "hysteresis": 1}}


@checks.each(*itertools.product(range(4), PRECISIONS))
def in_half_precision(stage, precision, folder):
    """Against DeepSpeed itself with hand-written groups, since one process would round differently."""
    config = zero(stage, **{precision: PRECISIONS[precision]})
    assert_close(train(ours := start(config, groups=AT_ONCE)), train(theirs := by_hand_in_deepspeed(config)), 0)
    assert ours.lr_scheduler.last_epoch == theirs.lr_scheduler.last_epoch
    if precision == "fp16" and stage:
        assert 0 < ours.skipped_steps < STEPS - 2
    before = weights_of((first := start(config)).module)
    assert torch.equal(train(first, 2)["head.weight"], before["head.weight"])
    first.save_checkpoint(folder)
    (second := start(config)).load_checkpoint(folder)
    assert_close(train(second), train(first), 0)


@examples
def the_page(folder):
    os.chdir(folder)
    exec(dict(blocks(ROOT / "docs" / "deepspeed.md"))["python"], page := {})
    assert page["scheduler"].get_last_lr() == [0] and Path("checkpoint").is_dir()


@examples
def the_script(folder):
    sys.path.insert(0, str(ROOT / "examples"))
    sys.argv[1:] = ["steps=40", "batch_size=8"]
    with redirect_stdout(output := StringIO()):
        runpy.run_module("with_deepspeed", run_name="__main__")
    assert float(re.search(r"last loss: ([\d.]+)", output.getvalue())[1]) < 4  # from 5.5


test_in_two_processes, test_the_examples = checks.as_test(), examples.as_test()

if __name__ == "__main__":
    main(checks, examples)

"""DeepSpeed in two real processes on the CPU. They run this file as a script."""

import json
import os
import re
import runpy
import sys
import warnings
from pathlib import Path

import engines
import pytest
import torch
from engines import BATCHES, assert_close, by_hand, factory, share
from helpers import MUON, ROOT, Net, loss_of, torchrun
from test_docs import blocks
from trainers import STEPS, TOKENS

from paramgroups import ConfigError, learning_rates, save_state
from paramgroups.integrations import _deepspeed_config

AT_ONCE = {"top": {"match": "head", "lr": 0.05}}


@pytest.mark.parametrize("way", ["directly", "in_half_precision", "through_accelerate", "through_the_trainer"])
def test_in_two_processes(tmp_path, way):
    assert torchrun(__file__, way, tmp_path).count("all checks ran") == 2


def test_a_universal_checkpoint_resumes_on_another_number_of_processes(tmp_path):
    assert torchrun(__file__, "save_in_two", tmp_path).count("all checks ran") == 2
    assert torchrun(__file__, "resume_in_one", tmp_path, processes=1).count("all checks ran") == 1


def test_the_examples(tmp_path):
    output = torchrun(__file__, "the_examples", tmp_path)
    assert [float(loss) < 4 for loss in re.findall(r"last loss: ([\d.]+)", output)] == [True, True]  # from 5.5


def zero(stage, **more):
    sizes = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 1}
    return {**sizes, "zero_optimization": {"stage": stage}, **more}


def refusal(config, **changes):
    with pytest.raises(ConfigError) as caught:
        _deepspeed_config.reconcile(factory(**changes).plan(Net(), total_steps=STEPS), config)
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
        with pytest.warns(UserWarning, match=f"not DeepSpeed's gradient_clipping={theirs}"):
            plan = factory(**changes).plan(Net(), total_steps=STEPS)
            _deepspeed_config.reconcile(plan, config := zero(1, gradient_clipping=theirs))
        assert config["gradient_clipping"] == expected


def weights_of(module):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(module.parameters())):
        return {name: param.detach().clone() for name, param in module.named_parameters()}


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


def train(engine, end=STEPS):
    for tokens in BATCHES[engine.global_steps : end]:
        engine.backward(loss_of(engine, share(tokens)))
        engine.step()
    return weights_of(engine.module)


def directly(directory):
    import deepspeed
    import pytorch_optimizer

    from paramgroups.integrations.deepspeed import initialize

    def start(config, make=Net, **changes):
        return initialize(make(), factory(**changes), config, total_steps=STEPS)[0]

    deepspeed.init_distributed("gloo")
    cases = [*((zero(stage), Net) for stage in range(4)), (zero(3), lambda: partitioned_from_the_start(zero(3)))]
    for number, (config, make) in enumerate(cases):
        assert_close(unbroken := train(start(config, make)), by_hand())
        for stop in (2, 4):
            train(first := start(config, make), stop)
            first.save_checkpoint(path := directory / f"{number}-{stop}")
            (second := start(config, make)).load_checkpoint(path)
            assert_close(train(second), unbroken, 0)
    assert learning_rates(first.optimizer)["top"] == pytest.approx(0.025)

    swapped = {"a": {"match": "blocks.0.fc"}, "b": {"match": "blocks.1.fc"}}
    train(first := start(zero(2), groups=swapped), 2)
    first.save_checkpoint(path := directory / "swapped")
    with pytest.raises(ValueError, match="groups hold other tensors.*: b, b/no_decay, a"):
        start(zero(2), groups=dict(reversed(swapped.items()))).load_checkpoint(path)
    with pytest.warns(UserWarning, match="lr 0.01 -> 0.02"):
        (changed := start(zero(2), groups=swapped, lr=0.02)).load_checkpoint(path)
    assert learning_rates(changed.optimizer)["a"] == 0.02
    with pytest.raises(ValueError, match="save_state needs the model's own tensors"):
        save_state(directory / "no", first.optimizer)

    (file := directory / f"config{os.environ['RANK']}.json").write_text(json.dumps(zero(1, gradient_clipping=0.3)))
    assert_close(train(start(file, max_grad_norm=None)), by_hand(clip=0.3))
    in_parts = zero(3, zero_optimization={"stage": 3, "sub_group_size": 20})  # as a large model's groups are
    train(first := start(in_parts), 4)
    first.save_checkpoint(path := directory / "in_parts")
    (second := start(in_parts)).load_checkpoint(path)
    assert_close(train(second), by_hand())
    offloaded = zero(2, zero_optimization={"stage": 2, "offload_optimizer": {"device": "cpu"}})
    assert_close(train(start(offloaded)), by_hand())
    for name, make in {"NAdam": torch.optim.NAdam, "pytorch_optimizer.Lion": pytorch_optimizer.Lion}.items():
        assert_close(train(start(zero(2), optimizer=name)), by_hand(make=make))
    mixed = {
        "top": {
            **engines.CONFIG["groups"]["top"],
            "optimizer": {"type": "Adam", "eps": 1e-3, "decoupled_weight_decay": True},
        }
    }
    assert_close(train(start(zero(3), groups=mixed)), by_hand())

    def wired_by_hand(stage=2, **changes):
        optimizer, scheduler = factory(**changes)(model := Net(), total_steps=STEPS)
        config = zero(stage, zero_allow_untested_optimizer=True, gradient_clipping=0.1)
        return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]

    for stage, stop in [(2, 0), (2, 2), (3, 2)]:
        first, second = (wired_by_hand(stage, max_grad_norm=None, groups=AT_ONCE) for _ in range(2))
        train(first, stop)
        first.save_checkpoint(path := directory / f"wired-{stage}-{stop}")
        second.load_checkpoint(path)
        assert_close(unbroken := train(first), by_hand(thaw=0))
        assert_close(train(second), unbroken, 0)
    with pytest.raises(ConfigError, match="max_grad_norm: would act on each of DeepSpeed's flat shards"):
        train(wired_by_hand())


def by_hand_in_deepspeed(config):
    import deepspeed

    model, groups = Net(), {}
    model.blocks[0].norm.requires_grad_(False)
    for name, param in model.named_parameters():
        if param.requires_grad:
            groups.setdefault((0.05 if "head" in name else 0.01, 0.5 * (param.ndim > 1)), []).append(param)
    groups = [{"params": params, "lr": lr, "weight_decay": decay} for (lr, decay), params in groups.items()]
    optimizer = torch.optim.AdamW(groups, eps=1e-3, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, engines.factor)
    config = {**config, "gradient_clipping": engines.CLIP}
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def save_in_two(directory):
    import deepspeed

    from paramgroups.integrations.deepspeed import initialize

    deepspeed.init_distributed("gloo")
    for stage in (1, 2, 3):
        ours = initialize(Net(), factory(), zero(stage), total_steps=STEPS)[0]
        for name, engine in {"ours": ours, "hand": by_hand_in_deepspeed(zero(stage))}.items():
            train(engine, 4)
            engine.save_checkpoint(directory / f"{name}{stage}", tag="saved")
    train(single := initialize(Net(), factory(**all_from(2)), zero(2), total_steps=STEPS)[0], 4)
    single.save_checkpoint(directory / "single2", tag="saved")
    torch.save(train(single), directory / f"unbroken{os.environ['RANK']}.pt")


def all_from(step):
    return {"groups": {"default": {"frozen_until": step}}, "rules": {}}


def resume_in_one(directory):
    import deepspeed
    from deepspeed.checkpoint import ds_to_universal

    from paramgroups.integrations.deepspeed import initialize

    def resumed(name, stage, **changes):
        if not (path := directory / f"{name}{stage}").joinpath("universal").exists():
            sys.argv[1:] = [f"--input_folder={path}/saved", f"--output_folder={path}/universal"]
            sys.argv += ["--num_extract_workers=1", "--num_merge_workers=1"]
            ds_to_universal.main(ds_to_universal.parse_arguments())
        config = zero(stage, train_micro_batch_size_per_gpu=8, checkpoint={"load_universal": True})
        engine = initialize(Net(), factory(**changes), config, total_steps=STEPS)[0]
        engine.load_checkpoint(path, tag="universal")
        return engine

    deepspeed.init_distributed("gloo")
    for stage in (1, 2, 3):
        assert_close(train(resumed("ours", stage)), by_hand())
        assert_close(train(resumed("hand", stage, groups=AT_ONCE)), by_hand(thaw=0))
        with pytest.warns(UserWarning, match="config's values hold.*default: weight_decay 0.5 -> 0.25"):
            train(changed := resumed("ours", stage, weight_decay=0.25))
        assert [group["weight_decay"] for group in changed.optimizer.param_groups] == [0.25, 0, 0.25, 0]
        reordered = resumed("hand", stage, groups={**AT_ONCE, "body": {"match": ["embed", "blocks"]}})
        assert_close(train(reordered), by_hand(thaw=0))
        assert reordered.optimizer.param_groups[0]["name"] == "top"

    assert_close(train(resumed("single", 2, **all_from(0))), torch.load(directory / "unbroken0.pt"))
    more = {**AT_ONCE, "table": {"match": "embed"}}
    assert_close(train(resumed("hand", 3, groups=more)), by_hand(thaw=0))
    for name, stage in [("ours", 1), ("hand", 2)]:
        with pytest.raises(ValueError, match="fewer groups than the config.*nor state for table"):
            train(resumed(name, stage, groups=more))


def in_half_precision(directory):
    """Against DeepSpeed itself with hand-written groups, since one process would round differently."""
    import deepspeed

    from paramgroups.integrations.deepspeed import initialize

    deepspeed.init_distributed("gloo")
    # It allows fp16 only on CPUs that have instructions for it, although torch computes in it on any.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    at_once = factory(groups=AT_ONCE)
    precisions = [{"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 17, "hysteresis": 1}}]
    for number, config in enumerate(zero(stage, **more) for stage in range(4) for more in precisions):
        ours = initialize(Net(), at_once, config, total_steps=STEPS)[0]
        assert_close(train(ours), train(theirs := by_hand_in_deepspeed(config)), 0)
        assert ours.lr_scheduler.last_epoch == theirs.lr_scheduler.last_epoch
        if "fp16" in config and ours.zero_optimization():
            assert 0 < ours.skipped_steps < STEPS - 2

        def start(config=config):
            return initialize(Net(), factory(), config, total_steps=STEPS)[0]

        before = weights_of((first := start()).module)
        assert torch.equal(train(first, 2)["head.weight"], before["head.weight"])
        first.save_checkpoint(path := directory / str(number))
        (second := start()).load_checkpoint(path)
        assert_close(train(second), train(first), 0)


def forget_accelerate():
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state()


def accelerator_with(config, accumulation=1, **options):
    from accelerate import Accelerator, DeepSpeedPlugin, PartialState

    forget_accelerate()
    PartialState(cpu=True)  # or, without a GPU, it would count one process
    plugin = DeepSpeedPlugin(hf_ds_config=config, **options)
    accelerator = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=accumulation)
    assert accelerator.distributed_type == "DEEPSPEED" and accelerator.num_processes == 2
    return accelerator


def through_accelerate(directory):
    from paramgroups.integrations.accelerate import prepare

    def run(stage, steps, load=None, save=None):
        accelerator = accelerator_with(zero(stage, train_micro_batch_size_per_gpu=2, gradient_accumulation_steps=2), 2)
        model, optimizer, scheduler = prepare(accelerator, Net(), factory(), total_steps=STEPS)
        if load:
            accelerator.load_state(load)
        for tokens in (part for step in steps for part in share(BATCHES[step]).chunk(2)):
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, tokens))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        if save:
            accelerator.save_state(save)
        return weights_of(model.module)

    for stage in (1, 2, 3):
        assert_close(unbroken := run(stage, range(STEPS)), by_hand())
        run(stage, range(2), save=(path := str(directory / str(stage))))
        assert_close(run(stage, range(2, STEPS), load=path), unbroken, 0)

    accelerator = accelerator_with(None, zero_stage=2)  # as `accelerate config` sets it up, with sizes of "auto"
    with pytest.raises(ValueError, match=r"Call accelerator.prepare\(loader\) first"):
        prepare(accelerator, Net(), factory(), total_steps=STEPS)
    loader, _ = accelerator.prepare(*(torch.utils.data.DataLoader(TOKENS, size) for size in (4, 12)))
    model, optimizer, scheduler = prepare(accelerator, Net(), factory(), total_steps=STEPS)
    for tokens in loader:
        accelerator.backward(loss_of(model, tokens))
        optimizer.step()
        scheduler.step()
    assert model.train_batch_size() == 8
    assert_close(weights_of(model.module), by_hand())


def through_the_trainer(directory):
    from test_transformers import DATA, InOrder, WithLoss, logged
    from transformers import TrainingArguments

    def trainer(stage):
        forget_accelerate()
        config = zero(stage, gradient_clipping="auto")
        options = {"num_train_epochs": 1, "per_device_train_batch_size": 4, "save_steps": 2, "logging_steps": 1}
        arguments = TrainingArguments(
            directory / str(stage), deepspeed=config, use_cpu=True, disable_tqdm=True, **options
        )
        return InOrder(WithLoss(), arguments, train_dataset=DATA, optimizer_factory=factory())

    for stage in (1, 2, 3):
        with pytest.warns(UserWarning, match="the Trainer's max_grad_norm=1.0 is off"):
            (unbroken := trainer(stage)).train()
            (resumed := trainer(stage)).train(resume_from_checkpoint=str(directory / str(stage) / "checkpoint-2"))
        assert unbroken.model_wrapped.zero_optimization_stage() == stage
        assert logged(unbroken, "lr/top")[2:4] == [0, pytest.approx(0.0427, abs=1e-4)]
        assert_close(weights_of(unbroken.model), by_hand())
        assert_close(weights_of(resumed.model), weights_of(unbroken.model), 0)


def the_examples(directory):
    os.chdir(directory)
    exec(dict(blocks(ROOT / "docs" / "deepspeed.md"))["python"], page := {})
    assert page["scheduler"].get_last_lr() == [0] and Path("checkpoint").is_dir()
    sys.path.insert(0, str(ROOT / "examples"))
    sys.argv[1:] = ["steps=40", "batch_size=8"]
    runpy.run_module("with_deepspeed", run_name="__main__")
    sys.exit()


def run_as_script(ways):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed.ops

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would compile
    warnings.filterwarnings("error", module="paramgroups")
    ways[sys.argv[1]](Path(sys.argv[2]))
    print("all checks ran")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    run_as_script(globals())

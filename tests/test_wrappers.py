import copy

import pytest
import torch
import torch.distributed as dist
import zoo
from helpers import NO_DECAY, Net, assert_same_weights, box, build, by_name, problem, selected, train
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import parametrizations, prune

from paramgroups import ConfigError, OptimizerFactory, annotate

FACTORY = OptimizerFactory(
    optimizer="AdamW",
    lr=0.1,
    groups={"tagged": {"lr": 0.2}, "matched": {"match": "blocks.1.fc", "lr": 0.3}},
    rules={"depth": {"layer_decay": 0.5}, "typed": {"match": {"type": "Block"}, "lr_mult": 0.7}, **NO_DECAY},
)


class Tagged(Net):
    param_groups = {"head": "tagged", "blocks.0.fc.weight": "tagged"}


@pytest.fixture(scope="module", autouse=True)
def process_group(tmp_path_factory):
    store = dist.FileStore(str(tmp_path_factory.mktemp("group") / "store"), 1)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def compiled(module):
    return torch.compile(module, backend="eager")


def on_blocks(wrap):
    def apply(model):
        model.blocks[0] = wrap(model.blocks[0])
        return model

    return apply


WRAPPERS = {
    "ddp": DDP,
    "data_parallel": nn.DataParallel,
    "compiled": compiled,
    "compiled_ddp": lambda model: compiled(DDP(model)),
    "ddp_compiled": lambda model: DDP(compiled(model)),
    "child_compiled": on_blocks(compiled),
    "child_checkpointed": on_blocks(checkpoint_wrapper),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapper_changes_neither_the_plan_nor_the_state(wrap):
    bare, inner = Tagged(), Tagged()
    wrapped = wrap(inner)
    assert FACTORY.plan(wrapped).to_dict() == FACTORY.plan(bare).to_dict()
    ours, theirs = FACTORY(bare)[0], FACTORY.plan(Tagged()).build(wrapped)[0]
    train(bare, ours)
    theirs.load_state_dict(ours.state_dict())
    torch.testing.assert_close(theirs.state_dict()["state"], ours.state_dict()["state"], rtol=0, atol=0)


def test_a_real_member_called_module_keeps_its_name():
    assert list(by_name(build(DDP(box(module=box(_orig_mod=box(w=(1,))))))[0], "lr")) == ["module._orig_mod.w"]


def test_annotating_a_wrapper_annotates_the_module():
    model = Net()
    annotate(compiled(model), {"head": "h"})
    assert by_name(build(model, groups={"h": {}})[0], "group")["head.bias"] == "h"


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("apply", "suffixes"),
    [
        (parametrizations.weight_norm, [":g", ":v"]),
        (nn.utils.weight_norm, [":g", ":v"]),
        (parametrizations.spectral_norm, [""]),
        (nn.utils.spectral_norm, [""]),
        (lambda module: prune.random_unstructured(module, "weight", 0.5), [""]),
    ],
)
def test_tensors_that_stand_for_a_weight_get_its_values(apply, suffixes):
    model, expected = Tagged(), by_name(FACTORY(Tagged())[0], "name")
    apply(model.blocks[0].fc)
    name = expected.pop("blocks.0.fc.weight")
    assert by_name(FACTORY(model)[0], "name") == {**expected, **{f"blocks.0.fc.weight{s}": name for s in suffixes}}
    assert FACTORY.plan(model).why("blocks.0.fc.weight").count("group: tagged,") == len(suffixes)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_scripted_module():
    assert "the blocks and their order are not known: it is scripted" in problem(
        torch.jit.script(Tagged()), **FACTORY.to_config()
    )
    config = FACTORY.to_config()
    config["rules"]["depth"]["layers"] = {"blocks": "blocks.*", "after": "head"}
    found, expected = (
        by_name(OptimizerFactory(**config)(torch.jit.script(Tagged()))[0], "name"),
        by_name(FACTORY(Tagged())[0], "name"),
    )
    assert found == expected


def test_peft_is_left_out_of_names_and_its_adapters_belong_to_their_layer():
    config = LoraConfig(r=2, target_modules=["fc"], modules_to_save=["head"])
    model = get_peft_model(Tagged(), config)
    factory = OptimizerFactory(
        lr=1, groups={"tagged": {}, "m": {"match": "blocks.1.fc"}}, rules={"d": {"layer_decay": 0.5}}
    )
    assert by_name(factory(model)[0], "name") == {
        **{f"blocks.0.fc.lora_{part}.default.weight": "default/layer1" for part in "AB"},
        **{f"blocks.1.fc.lora_{part}.default.weight": "m/layer2" for part in "AB"},
        **dict.fromkeys(["head.weight", "head.bias"], "tagged/layer3"),
    }
    tensors = factory.plan(model).to_dict()["tensors"]
    assert tensors["head.weight:original"]["frozen"] and tensors["blocks.0.fc.weight"]["group"] == "tagged"
    assert selected(zoo.lora_llama(), {"role": "head"}) == {"lm_head.weight"}


def test_peft_prompt_tuning():
    model = get_peft_model(zoo.llama(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert list(by_name(build(model)[0], "lr")) == ["prompt_encoder.default.embedding.weight"]


def test_freezing_must_come_before_ddp():
    settings = {"lr": 0.1, "rules": {"stem": {"match": "embed", "frozen": True}}}
    model = Net()
    assert "plan.freeze(model) before wrapping" in problem(DDP(model), **settings)
    assert model.embed.weight.requires_grad
    plan = OptimizerFactory(**settings).plan(model)
    plan.freeze(model)
    wrapped, plain = DDP(model), Net()
    train(wrapped, plan.build(wrapped)[0])
    assert_same_weights(model, train(plain, build(plain, **settings)[0]))


def test_plan_on_the_meta_device_and_build_after_to_empty():
    with torch.device("meta"):
        model = Tagged()
    plan = FACTORY.plan(model)
    assert plan.to_dict() == FACTORY.plan(Tagged()).to_dict()
    with pytest.warns(UserWarning, match="meta device"):
        too_early, _ = plan.build(model)
    model.to_empty(device="cpu")
    with pytest.raises(RuntimeError, match="would train nothing"):
        too_early.step()
    assert {p for group in plan.build(model)[0].param_groups for p in group["params"]} == set(model.parameters())


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda model: setattr(model, "extra", nn.Linear(1, 1)), "the plan lacks: extra.weight"),
        (lambda model: delattr(model, "head"), "this model lacks: head.weight"),
        (lambda model: setattr(model, "head", nn.Linear(8, 3)), "shapes have changed: head.weight"),
        (lambda model: setattr(model.head, "weight", model.embed.weight), "tied or untied: embed.weight = head.weight"),
        (lambda model: model.head.requires_grad_(False), "requires_grad has changed: head.weight"),
    ],
)
def test_a_plan_refuses_another_model(change, text):
    model = Tagged()
    plan, other = FACTORY.plan(model), copy.deepcopy(model)
    change(other)
    with pytest.raises(ConfigError, match=text):
        plan.build(other)


@pytest.mark.parametrize("version", [1, 2])
def test_a_sharded_model_of_transformers_needs_no_example(version):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    groups = {role: {"match": {"role": role}} for role in ("head", "hidden")}
    factory, model = OptimizerFactory(lr=1, groups=groups, rules={"depth": {"layer_decay": 0.5}}), zoo.llama()
    expected = factory.plan(model).to_dict()["tensors"]
    shard = (
        fully_shard
        if version == 2
        else lambda m: FullyShardedDataParallel(m, use_orig_params=True, device_id=torch.device("cpu"))
    )
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = shard(layer)
    assert factory.plan(shard(model)).to_dict()["tensors"] == expected

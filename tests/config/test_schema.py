"""Help in the editor: the JSON Schema, as `jsonschema` reads it, and the typed keywords, as mypy does."""

import json
import re

import pytest
import yaml
from helpers import ROOT, Net, python
from hydra.utils import instantiate
from jsonschema import Draft7Validator

from paramgroups import ConfigError, OptimizerFactory
from paramgroups._config.keys import TOP_KEYS, Keywords

pytestmark = pytest.mark.slow

SHIPPED = (ROOT / "paramgroups" / "schema.json").read_text()
SCHEMA = json.loads(SHIPPED)


def faults(config, schema=SCHEMA):
    return [error.message for error in Draft7Validator(schema).iter_errors(config)]


def test_the_shipped_file_is_what_the_command_prints():
    Draft7Validator.check_schema(SCHEMA)
    assert python("-m", "paramgroups", "schema") == SHIPPED, "Run scripts/generate."


@pytest.mark.parametrize("path", sorted((ROOT / "configs" / "optim").rglob("*.yaml")), ids=lambda path: path.stem)
def test_it_takes_every_preset(path):
    config = yaml.safe_load(path.read_text())
    assert faults(config if path.parent.name == "optim" else {path.parent.name: config}) == []


def test_it_takes_the_configs_of_the_docs():
    texts = [page.read_text() for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md"))]
    configs = [yaml.safe_load(block) for text in texts for block in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)]
    assert len(configs) > 15
    assert [fault for config in configs for fault in faults(config.get("optim", config))] == []


RIGHT = """
{lr: 1e-4, weight_decay: "0.1", strict: "False", precision: Master, total_steps: 2e9 tokens}
{max_grad_norm: {each: 3}, groups: {a: null, b: {match: [x, {role: [HEAD, norm], last_blocks: 2}], max_grad_norm: no}}}
{rules: {a: {match: 0, lr_mult: [2, {of: fan_in, base: 64, power: -0.5}], rows: "-8:"}, b: {split: {size: 4}}}}
{schedule: {type: Cosine, warmup: 5 %, gamma: null, interval: epochs}, option_schedules: {eps: linear}}
{schedule: {type: StepLR, step_size: 3}, optimizer: {_target_: torch.optim.SGD, _partial_: true, dampening: 0}}
{schedule: {scheduler: {type: ExponentialLR, gamma: 0.9}, interval: epoch, frequency: 2}}
{schedule: {type: phases, phases: {a: {type: linear, until: 10%, from: 0, to: 1}, b: null}}}
"""
WRONG = """
{lrr: 1}
{lr: fast}
{lr: -1}
{precision: bf16}
{on_nonfinite: ignore}
{layer_decay: 0.8}
{max_grad_norm: {all: 1}}
{groups: {a: {mach: x}}}
{groups: {a: {update_every: 0}}}
{groups: {a: {match: {rol: head}}}}
{groups: {a: {match: {role: heads}}}}
{rules: {a: {lr: 1}}}
{rules: {a: {rows: 10:20}}}
{rules: {a: {lr_mult: {of: fan}}}}
{roles: {neck: x}}
{schedule: {type: cosine, warm_up: 5}}
{schedule: {type: cosine, gamma: 0.5}}
{schedule: {type: cosine, warmup: 5 weeks}}
{schedule: {type: phases, phases: {a: {type: linear, too: 1}}}}
{schedule: {scheduler: {type: ExponentialLR, gamma: 0.9}, interval: week}}
"""


@pytest.mark.parametrize("text", RIGHT.strip().splitlines())
def test_it_accepts_what_the_parser_does(text):
    config = {"lr": 1, **yaml.safe_load(text)}
    OptimizerFactory.from_config(config)
    assert faults(config) == []


@pytest.mark.parametrize("text", WRONG.strip().splitlines())
def test_it_refuses_what_the_parser_does(text):
    config = {"lr": 1, **yaml.safe_load(text)}
    with pytest.raises(ConfigError):
        OptimizerFactory.from_config(config)
    assert faults(config)


def with_one_value_replaced(config, value):
    """Yield a copy for each place in the config."""
    if isinstance(config, (dict, list)):
        for key in config if isinstance(config, dict) else range(len(config)):
            for item in (value, *with_one_value_replaced(config[key], value)):
                changed = config.copy()
                changed[key] = item
                yield changed


@pytest.mark.parametrize("value", ["${model.width}", "${n} epochs", "???"])
def test_any_value_may_be_left_to_hydra(value):
    configs = [
        one for text in RIGHT.strip().splitlines() for one in with_one_value_replaced(yaml.safe_load(text), value)
    ]
    assert len(configs) > 50 and [config for config in configs if faults(config)] == []


def test_the_typed_keywords_are_the_top_level_keys():
    assert Keywords.__annotations__.keys() == TOP_KEYS.keys()


USERS_CODE = """\
import torch
from paramgroups import OptimizerFactory, compare, learning_rates, lint, save_state

model = torch.nn.Linear(2, 2)
factory = OptimizerFactory(lr=1e-3, optimizer=torch.optim.SGD, schedule={"type": "cosine"}, max_grad_norm=False)
optimizer, scheduler = factory(model, total_steps="3 epochs")
lint(model, [optimizer]), compare(model, optimizer, factory)
save_state("run", factory.per_group(model))
OptimizerFactory(lr=1e-3, weight_decya=0.1)
lint(model, scheduler)
learning_rates(factory(model))
"""


def test_mypy_finds_a_misspelt_keyword_and_a_wrong_optimizer(monkeypatch, tmp_path):
    from mypy import api

    monkeypatch.chdir(ROOT)  # for its cache
    (script := tmp_path / "users.py").write_text(USERS_CODE)
    report = api.run([str(script)])[0]
    assert re.findall(r"users.py:(\d+): error", report) == ["9", "10", "11"], report
    assert 'did you mean "weight_decay"' in report


@pytest.mark.parametrize(
    "more",
    [
        {"lr": {"_target_": "torch.tensor", "data": 0.1}},
        {"groups": {"maps": {"match": {"type": {"_target_": "hydra.utils.get_class", "path": "torch.nn.Linear"}}}}},
    ],
)
def test_it_takes_a_value_that_hydra_instantiates(more):
    config = {"_target_": "paramgroups.OptimizerFactory", "lr": 0.1, **more}
    assert instantiate(config).plan(Net()) and faults(config) == []

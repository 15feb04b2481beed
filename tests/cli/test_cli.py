import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from helpers import DATA, LONGEST_LIST, MUON, ROOT, Net, build, python, train
from hydra.utils import instantiate
from matplotlib.image import imread
from omegaconf import OmegaConf
from playwright.sync_api import sync_playwright
from torch import nn

from paramgroups import compare, save_state
from paramgroups._cli.main import main

pytestmark = pytest.mark.slow

CLEAN = """\
optimizer: AdamW
lr: 0.0001
total_steps: 10000
schedule: {type: cosine, warmup: 5%}
rules:
  tête:
    match: "*.bias"
    lr_mult: 2
"""
NET = ("--model", "helpers:Net")
EXAMPLE = ROOT / "examples" / "conf" / "config.yaml"


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command, checks its status, and gives what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*args, status=0):
        assert main(list(map(str, args))) == status, capsys.readouterr().err
        out, err = capsys.readouterr()
        return err if status else out

    return run


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def test_it_composes_the_users_app_with_overrides_and_the_model_node(cli):
    plan = json.loads(
        cli("explain", EXAMPLE, "optim=muon", "--total-steps", "1e3", "+optim.groups.head.lr=0.5", "--json")
    )
    assert plan["total_steps"] == 1000 and plan["tensors"]["head.weight"]["lr"] == 0.5
    assert plan["tensors"]["backbone.blocks.2.up.weight"]["optimizer"] == "Muon"
    assert "blocks.{0..2}.qkv.weight" in cli("explain", EXAMPLE, "--total-steps", 10)
    assert "groups.head.lr" in cli("explain", EXAMPLE, "--total-steps", 10, "--why", "head.bias")


def test_key_and_a_model_node_beside_the_settings(cli, tmp_path):
    write(tmp_path / "nested.yml", "train: {opt: {lr: '${rate}'}}\nrate: 0.25\nmodel: {_target_: helpers.Net}")
    assert "0.25" in cli("explain", "nested.yml", "--key", "train.opt")
    write(tmp_path / "flat.yaml", "lr: ${model.width}\nmodel: {_target_: helpers.Block, width: 3}")
    assert json.loads(cli("explain", "flat.yaml", "--json"))["tensors"]["fc.bias"]["lr"] == 3


def noisy_and_not_for_meta():
    print("hello")
    return nn.Linear(1, int(nn.Linear(1, 1).bias.numel() + nn.Linear(1, 1).bias.item() * 0))


def test_a_model_that_prints_and_cannot_be_built_on_the_meta_device(cli, tmp_path):
    path = write(tmp_path / "c.yaml", "lr: 1")
    assert list(
        json.loads(cli("explain", path, "--model", "test_cli:noisy_and_not_for_meta", "--json"))["tensors"]
    ) == ["weight", "bias"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("0.0001", "1e-4"),
        CLEAN.replace("0.0001", '"1e-4"'),
        CLEAN.replace("AdamW", "adamw"),
        CLEAN.replace("5%", "5 %"),
        CLEAN.replace("10000", "1e4"),
        CLEAN + "groups:\n",
        "---\n# é\n" + CLEAN.rstrip(),
    ],
)
def test_a_config_as_people_save_it(cli, tmp_path, text):
    clean, other = write(tmp_path / "clean.yaml", CLEAN), write(tmp_path / "dossier é 配置" / "v1.2 é.yml", text)
    assert cli("explain", other, *NET, "--json") == cli("explain", clean, *NET, "--json")


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
INTERPOLATIONS = "lr: ${a59}\na0: x\n" + "".join(f"a{n}: ${{a{n - 1}}}${{a{n - 1}}}\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("    match", "\tmatch"), "line 7"),
        (CLEAN.replace("lr: ", "lr:\xa0"), "line 2"),
        (CLEAN + "lr: 1\n", "found duplicate key lr"),
        (CLEAN.replace("0.0001", "0,0001"), "lr: found '0,0001'. Write a decimal point"),
        (CLEAN.replace("5%", "2,5"), "unknown key of a cosine schedule. Does it follow a decimal comma"),
        (CLEAN.replace('"*.bias"', "*.bias"), "scanning an alias"),
        (CLEAN.replace("*.bias", "*.bais"), '"*.bais" matches no parameter. Did you mean "*.bias"?'),
        (CLEAN.replace("total_steps: 10000\n", ""), "takes --total-steps"),
        (CLEAN.encode("utf-16"), "'utf-8' codec can't decode"),
        (CLEAN + "\0", "unacceptable character #x0000"),
        ("- lr", "cannot compose"),
        ("", "Say where the settings are with --key"),
        ("lr: ${", "cannot"),
        ("lr: ${lr}", "lr"),
        ("defaults: [missing]", "Could not load 'missing'"),
        ("#" * 1_000_001, "limit of 1,000,000 bytes"),
        ("lr: " + "[" * 5000, "32 levels of nesting"),
        (ALIASES, "20,000 keys and values"),
        ("lr: &a [*a]", "20,000 keys and values"),
        (INTERPOLATIONS, "interpolations expanded"),
        (INTERPOLATIONS.replace("${a", "${oc.select:a"), "interpolations expanded"),
        (f"a0: {'x' * 900_000}\n" + INTERPOLATIONS.split("\n", 2)[2].partition("a9:")[0], "interpolations expanded"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_broken_config_names_its_cause(cli, tmp_path, text, message):
    assert message in cli("explain", write(tmp_path / "c.yaml", text), *NET, status=2)


def test_a_fault_in_a_file_of_the_defaults_list_names_that_file(cli, tmp_path):
    write(tmp_path / "app.yaml", "defaults: [{optim: mine}]")
    write(tmp_path / "optim" / "mine.yaml", "lr: 1\n\tx: 2")
    assert 'mine.yaml", line 2' in cli("explain", "app.yaml", *NET, status=2)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("explain", "absent.yaml"), "absent.yaml is not a file"),
        (("explain", "c.yaml"), "no model node"),
        (("explain", "c.yaml", "--model", "helpers"), "write module:callable"),
        (("explain", "c.yaml", "--model", "helpers:Absent"), "cannot build helpers:Absent"),
        (("explain", "c.yaml", "--model", "os:getcwd"), "gave a str"),
        (("explain", "c.yaml", "--model", "hf:./"), "cannot build hf:./"),
        (("explain", "c.yaml", *NET, "nope=1"), "+nope=1"),
        (("explain", "c.yaml", *NET, "=="), "cannot compose"),
        (("explain", "c.yaml", *NET, "--key", "rule"), 'Did you mean "rules"?'),
        (("explain", "c.yaml", *NET, "--why", "head"), "It is a module"),
        (("explain", "c.yaml", *NET, "--total-steps", "x"), "total_steps"),
        (("explain", "c.yaml", *NET, "--plot", "x.nope"), "nope"),
        (("explain", "c.yaml", *NET, "--html", "no/folder.html"), "no/folder.html"),
        (("diff", "c.yaml", *NET), "needs a second config"),
        (("inspect", "."), "holds no saved state"),
        (("inspect", "c.yaml"), "c.yaml"),
    ],
)
def test_other_mistakes(cli, tmp_path, args, message):
    write(tmp_path / "c.yaml", CLEAN)
    assert message in cli(*args, status=2)


def test_milestones_with_separators_are_refused_and_a_long_list_is_read(cli, tmp_path):
    for kind in ("multistep", "MultiStepLR"):
        path = write(
            tmp_path / "c.yaml", f"lr: 1\nschedule: {{type: {kind}, gamma: 0.1, milestones: [12,500, 22,500]}}"
        )
        assert "[12, 500, 22, 500] are out of order" in cli("explain", path, *NET, status=2)
    write(path, f"lr: 1\nschedule: {{type: multistep, gamma: 1, milestones: {list(range(LONGEST_LIST))}}}")
    assert str(LONGEST_LIST - 1) in cli("explain", path, *NET)


def test_a_projects_own_resolver_and_settings_that_lie_deep(cli, tmp_path):
    write(
        tmp_path / "my_resolvers.py",
        "import omegaconf\nomegaconf.OmegaConf.register_new_resolver('half', lambda x: x / 2)",
    )
    factory = "{_target_: paramgroups.OptimizerFactory, lr: '${half:0.5}'}"
    path = write(tmp_path / "c.yaml", f"lr: 7\ntask: {{stages: [{{tuning: {factory}}}]}}")
    assert "Unsupported interpolation type half" in cli("explain", path, *NET, status=2)
    assert (
        json.loads(cli("explain", path, *NET, "--import", "my_resolvers", "--json"))["tensors"]["head.bias"]["lr"]
        == 0.25
    )
    assert "--import absent: ModuleNotFoundError" in cli("explain", path, *NET, "--import", "absent", status=2)
    write(path, f"a: {factory}\nb: {factory}")
    assert "settings at a and b. Choose one with --key" in cli("explain", path, *NET, status=2)


SCHEMA = """\
from dataclasses import dataclass
from hydra.core.config_store import ConfigStore

@dataclass
class Optim:
    _target_: str = "paramgroups.OptimizerFactory"
    lr: float = 0.125

ConfigStore.instance().store(group="optim", name="from_schema", node=Optim)
"""


def test_import_brings_a_structured_config(cli, tmp_path):
    write(tmp_path / "my_schema.py", SCHEMA)
    path = write(tmp_path / "c.yaml", "defaults: [{optim: from_schema}]")
    assert "from_schema" in cli("explain", path, *NET, status=2)
    plan = json.loads(cli("explain", path, *NET, "--import", "my_schema", "--json"))
    assert plan["tensors"]["head.bias"]["lr"] == 0.125
    assert "optim.lr=fast" in cli("explain", path, "optim.lr=fast", *NET, "--import", "my_schema", status=2)


def old_code(function=lambda step: max(1 - step / 50, 0)):
    print("building")
    model = Net()
    spared = {p: name.endswith("bias") or "0.norm" in name for name, p in model.named_parameters()}
    groups = [{"params": [p for p in spared if spared[p] == side], "weight_decay": 0.1 * (not side)} for side in (0, 1)]
    optimizer = torch.optim.AdamW(groups, 1e-5)
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, function)


def plain_code():
    return (model := Net()), torch.optim.SGD(model.parameters(), 0.1)


@pytest.mark.parametrize("code", [old_code, plain_code])
def test_what_infer_prints_pastes_into_a_hydra_config(cli, code):
    text = cli("infer", f"test_cli:{code.__name__}", "--total-steps", 50)
    model, optimizer, *_ = code()
    assert text.startswith("_target_: paramgroups.OptimizerFactory\n")
    assert compare(model, optimizer, instantiate(OmegaConf.create(text))) == []
    assert ("schedule: linear\n" in text) == (code is old_code)


def test_lint_describe_and_their_mistakes(cli, capsys, tmp_path):
    assert cli("lint", "test_cli:plain_code") == "0 findings\n"
    assert main(["lint", "test_cli:old_code"]) == 1
    assert capsys.readouterr().out.startswith("decayed: blocks.1.norm.weight is decayed")
    assert "param_groups[1] lists it" in cli(
        "describe", "test_cli:old_code", "--why", "head.bias", "--html", "old.html"
    )
    assert "blocks.1.norm.weight is decayed" in (tmp_path / "old.html").read_text()
    assert "pass --total-steps" in cli("infer", "test_cli:old_code", status=2)
    assert "write module:callable" in cli("lint", "test_cli", status=2)
    assert "gave a Net" in cli("infer", "helpers:Net", status=2)
    assert "cannot call helpers:absent" in cli("lint", "helpers:absent", status=2)


def test_diff(cli, tmp_path):
    first = write(tmp_path / "a.yaml", CLEAN)
    second = write(tmp_path / "b.yaml", CLEAN + "groups: {top: {match: head.weight, optimizer: {eps: 0.5}}}")
    assert (
        cli("diff", first, second, *NET)
        == "1 of 11 tensors changed\n\ngroup: default -> top\neps: 1e-08 -> 0.5\n  head.weight\n"
    )
    text = cli("diff", first, "+groups.x={match:'*.fc.weight',lr:1}", *NET)
    assert "lr: 0.0001 -> 1\n  blocks.{0..1}.fc.weight\n" in text
    assert cli("diff", first, "lr=1e-4", *NET) == "0 of 11 tensors changed\n"


def test_inspect(cli, tmp_path):
    model = Net()
    pair = build(model, groups=MUON)
    for _ in range(2):
        train(model, *pair)
        save_state(tmp_path, *pair)
    text = " ".join(cli("inspect", tmp_path).split())
    # Adam: 218 elements twice, and 9 counters. Muon: 128 elements.
    assert (
        "2 steps" in text and "10 2 11 2.3 kB" in text and "default Adam 9 0.1 1.8 kB hidden Muon 2 0.02 512 B" in text
    )
    next(tmp_path.glob("step_00000005.*.safetensors")).write_bytes(b"")
    assert "step_00000005" in cli("inspect", tmp_path, status=2)


def test_as_a_process_help_and_inspect_do_without_torch_and_a_mistake_has_no_traceback():
    for args in (["--help"], ["explain", "--help"], ["inspect", DATA / "version_1" / "moments"]):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "paramgroups", *args], capture_output=True, text=True
        )
        assert done.returncode == 0 and done.stdout and "argparse" in done.stderr and " torch\n" not in done.stderr
    done = subprocess.run([sys.executable, "-m", "paramgroups", "explain", "absent"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_a_70b_model_is_planned_without_its_weights(cli, tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    config = transformers.LlamaConfig(
        **sizes, num_key_value_heads=8, vocab_size=128256, architectures=["LlamaForCausalLM"]
    )
    config.save_pretrained(tmp_path / "llama")
    text = cli("explain", write(tmp_path / "c.yaml", "lr: 1"), "--model", "hf:llama")
    assert "70,553,706,496 elements" in text and "model.layers.{0..79}.mlp.up_proj.weight" in text


def test_the_plot_draws_each_group(cli, tmp_path):
    cli("explain", EXAMPLE, "+optim.rules.depth.layer_decay=0.7", "--total-steps", 100, "--plot", "plot.png")
    image = (imread(tmp_path / "plot.png")[..., :3] * 255).round().astype(int)
    left = set(map(tuple, image[: len(image) * 3 // 4, : image.shape[1] // 3].reshape(-1, 3)))
    assert {(0, 114, 178), (213, 94, 0), (0, 158, 115)} <= left


EVIL = "<img src=x onerror=alert(1)></script>@@"


def with_markup():
    return {EVIL: nn.Linear(1, 1), "net": Net(), "frozen": nn.Linear(1, 1).requires_grad_(False)}


def test_sizes_and_durations(cli, tmp_path):
    text = "lr: 1\nschedule: {type: cosine, interval: epoch, warmup: 2, decay: 1e6 tokens}\n"
    config = write(tmp_path / "c.yaml", text + "groups: {late: {match: head, frozen_until: 0.5 epochs}}")
    sizes = ("--total-steps", "10epochs", "--steps-per-epoch", 50, "--tokens-per-step", "1e4")
    assert "takes --steps-per-epoch" in cli("explain", config, *NET, *sizes[:2], status=2)
    assert "takes --tokens-per-step" in cli("explain", config, *NET, *sizes[:4], status=2)
    plan = " ".join(cli("explain", config, *NET, *sizes, "--plot", "plan.svg").split())
    assert "500 steps = 10 epochs at 50 steps per epoch = 5e6 tokens at 10,000 tokens per step" in plan
    why = cli("explain", config, *NET, *sizes, "--why", "head.bias")
    for line in ("warmup: 2 epochs = 100 steps", "decay: 1e6 tokens = 100 steps", "0.5 epochs = 25 steps"):
        assert line in plan and line in why
    assert "<!-- epoch -->" in (tmp_path / "plan.svg").read_text()
    assert "steps_per_epoch: 50 -> 25" in cli("diff", config, "+steps_per_epoch=25", *NET, *sizes)


def test_the_page_in_a_real_browser(tmp_path):
    config = write(
        tmp_path / "c.yaml",
        "lr: 0.1\nschedule: {type: cosine, warmup: 1 epoch}\ntotal_steps: 5 epochs\nsteps_per_epoch: 20\n"
        "groups: {'<b>top': {match: net.head, lr: 0.5}}",
    )
    python(
        "-m",
        "paramgroups",
        "explain",
        config,
        "--model",
        "test_cli:with_markup",
        "--html",
        tmp_path / "plan.html",
        cwd=ROOT / "tests" / "cli",
    )
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))))
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser).new_page()
        events = []
        for event in ("pageerror", "dialog", "request"):
            page.on(event, lambda item: events.append(getattr(item, "url", item)))
        page.goto(address := (tmp_path / "plan.html").as_uri())
        assert page.locator("#lr polyline").count() == 2
        assert {"step (epoch)", "50 (2.5)", "100 (5)"} <= set(page.locator("#lr text").all_text_contents())
        assert "schedule.warmup: 1 epoch = 20 steps" in page.inner_text("#summary")
        page.get_by_text("head2 tensors").click()
        page.locator("button:visible", has_text="lr 0.5").first.click()
        assert "lr: 0.5, from groups.<b>top.lr" in page.inner_text("#why")
        colours = page.eval_on_selector_all("#legend .swatch", "all => all.map(e => e.style.background)")
        assert len(set(colours)) == 3
        page.fill("#search", "IMG")
        assert [text.startswith(EVIL) for text in page.locator(".tensor").all_text_contents()] == [True, True]
        assert page.locator("img, b").count() == 0 and events == [address]


TASK = """\
import torch
from torch import nn

def model():
    return nn.ModuleDict({"last": nn.Linear(2, 2, bias=False), "classifier": nn.Linear(2, 2, bias=False)})

def forward(model):
    return model.last(model.classifier(torch.ones(1, 2, device=model.last.weight.device)))

def loss(model, step):
    return (forward(model) - 3).square().mean()

def broken(model):
    return model.missing
"""


def test_an_example_decides_the_roles_and_its_error_shows_the_users_code(cli, tmp_path):
    write(tmp_path / "cli_task.py", TASK)
    write(tmp_path / "c.yaml", "lr: 1\ngroups: {top: {match: {role: head}}}")
    command = ("explain", "c.yaml", "--model", "cli_task:model", "--json", "--example")
    tensors = json.loads(cli(*command, "cli_task:forward"))["tensors"]
    assert (tensors["last.weight"]["group"], tensors["classifier.weight"]["group"]) == ("top", "default")
    assert "return model.missing" in cli(*command, "cli_task:broken", status=2)


def test_tune_prints_overrides_that_explain_takes(cli, tmp_path):
    write(tmp_path / "cli_task.py", TASK)
    write(tmp_path / "c.yaml", "optim: {lr: 1e-4, groups: {top: {match: last}}}")
    common = ("c.yaml", "--model", "cli_task:model", "--total-steps", 60)
    overrides = cli("tune", *common, "--loss", "cli_task:loss", "--plot", "rates.png").splitlines()[-1].split()
    tensors = json.loads(cli("explain", *common, "--json", *overrides))["tensors"]
    assert len(overrides) == 2 and max(tensor["lr"] for tensor in tensors.values()) > 1e-2
    assert (tmp_path / "rates.png").exists()
    assert "--plot" in cli("tune", *common, "--loss", "cli_task:loss", "--plot", "rates.doc", status=2)
    assert "--loss" in cli("tune", *common, "--loss", "cli_task:absent", status=2)

import ast
import doctest
import graphlib
import importlib
import inspect
import os
import re
import shutil
import sys
import zipfile

import pytest
from helpers import ROOT, python

import paramgroups

pytestmark = pytest.mark.slow

# Those on one line may import each other. The longest name that fits a module counts.
LAYERS = [
    "_errors _helpers _stored.records",
    "_torch",
    "_wrappers",
    "_traverser",
    "_annotations",
    "_config",
    "_schedules",
    "_roles",
    "_grouping",
    "_planning _peft _stored",
    "_planner _freezing",
    "_runtime _views",
    "_checkpoint",
    "_engines",
    "_optimizer _parts _report",
    "_plan _refresh",
    "_factory",
    "_tools",
    "_cli implicitron integrations",
    "__init__ __main__",
]


def test_the_wheel_holds_everything_and_runs_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "tests", "__pycache__"))
    python("-m", "build", "--outdir", tmp_path, source)  # by way of the source distribution
    (wheel,) = tmp_path.glob("*.whl")
    expected = {
        f"{package}/{path.relative_to(source / folder).as_posix()}"
        for folder, package in (("paramgroups", "paramgroups"), ("configs", "paramgroups/configs"))
        for path in (source / folder).rglob("*.*")
    }
    with zipfile.ZipFile(wheel) as archive:
        assert expected <= set(archive.namelist())
        archive.extractall(tmp_path / "site")
    shutil.copytree(source / "examples", tmp_path / "app")
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    where = python("-c", "import paramgroups.configs as c; print(c.__file__)", cwd=tmp_path / "app", env=env)
    assert where.startswith(str(tmp_path / "site"))
    assert "held-out loss after" in python("train.py", "steps=5", cwd=tmp_path / "app", env=env)


def test_every_public_name_imports_without_an_extra():
    extras = ("matplotlib", "lightning", "accelerate", "transformers", "peft", "deepspeed")
    hide = f"import sys; sys.modules.update(dict.fromkeys({extras}))"
    code = f"{hide}; from paramgroups import *; import paramgroups.implicitron; print(OptimizerFactory.__name__)"
    assert python("-c", code) == "OptimizerFactory\n"
    assert all(getattr(sys.modules["paramgroups"], name).__doc__ for name in paramgroups.__all__)


def imports(for_types=True):
    """Each module's dotted name within the package -> those that it imports, also inside functions."""
    package = ROOT / "paramgroups"
    modules = {".".join(path.relative_to(package).with_suffix("").parts): path for path in package.rglob("*.py")}
    found = {}
    for name, path in modules.items():
        found[name] = set()
        tree = ast.parse(path.read_text())
        tree.body = [node for node in tree.body if for_types or not ast.unparse(node).startswith("if TYPE_CHECKING")]
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = [*name.split(".")[: -node.level], *filter(None, [node.module])]
                found[name] |= {
                    ".".join(base),
                    *(".".join([*base, alias.name]) for alias in node.names),
                } & modules.keys()
    return found


def test_each_layer_imports_only_those_before_it():
    rank = {name: index for index, layer in enumerate(LAYERS) for name in layer.split()}

    def layer(module):
        return rank.get(module, rank[module.partition(".")[0]])

    for name, imported in imports().items():
        assert [other for other in imported if layer(other) > layer(name)] == [], name


def test_no_modules_import_each_other():
    assert len(list(graphlib.TopologicalSorter(imports(for_types=False)).static_order())) > 80


def test_private_names_of_torch_stand_in_one_file_and_none_of_hydras_is_used():
    private = r"\btorch\._|\._(version|modules|parameters|indices|values|patch_step|optimizer_|step_supports)"
    texts = {path.name: path.read_text() for path in (ROOT / "paramgroups").rglob("*.py")}
    assert [name for name, text in texts.items() if re.search(private, text)] == ["_torch.py"]
    assert [name for name, text in texts.items() if "hydra._" in text] == []
    assert [name for name, text in texts.items() if re.search(r"_getframe|inspect\.stack", text)] == [
        "distributed_checkpoints.py"
    ]
    assert [name for name, text in texts.items() if "import gc" in text] == ["untrained.py"]  # only before it raises
    assert [name for name, text in texts.items() if re.search(r"\" in sys\.modules|sys\.modules\.get\(\"", text)] == []


def test_the_core_names_no_engine():
    paths = [
        path
        for folder in ("_runtime", "_views", "_checkpoint")
        for path in (ROOT / "paramgroups" / folder).rglob("*.py")
    ]
    engines = re.compile(r"(?i:deepspeed|fsdp|fullysharded|zero_?redundancy)|ZeRO")
    assert len(paths) > 40 and [path.name for path in paths if engines.search(path.read_text())] == []


def public_callables():
    for module in ("accelerate", "deepspeed", "fabric", "lightning", "transformers"):
        home = importlib.import_module(f"paramgroups.integrations.{module}")
        yield from ((f"{module}.{name}", getattr(home, name)) for name in home.__all__)
    for name in paramgroups.__all__:
        yield name, (value := getattr(paramgroups, name))
        for key, method in vars(value).items() if isinstance(value, type) else ():
            if not key.startswith("_") and inspect.isroutine(method):
                yield f"{name}.{key}", getattr(value, key)


@pytest.mark.parametrize(
    ("name", "value"), list(public_callables()), ids=lambda item: item if type(item) is str else ""
)
def test_a_public_name_explains_its_arguments_and_its_example_runs(name, value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    importlib.import_module("deepspeed")  # a trainer imports it, and its first import prints a line
    text = inspect.getdoc(value)
    if name not in (
        "CombinedOptimizer",
        "ConfigError",
        "GroupOptimizers",
        "GroupScheduler",
        "ParamGroupsWarning",
        "Plan",
    ):  # nobody's to call
        arguments = inspect.signature(value).parameters.keys() - {"self"}
        if name == "OptimizerFactory":  # its signature lists the config's keys, which keys.md explains
            arguments = {"**settings"}
        assert [argument for argument in arguments if f"{argument}:" not in text] == []
    result = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, {}, name, None, 0))
    assert not result.failed and (result.attempted or "." in name)


def test_the_version_is_that_of_the_changelogs_newest_entry():
    newest = re.search(r"^## (\d+\.\d+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert paramgroups.__version__.startswith(f"{newest}.")

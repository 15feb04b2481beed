import ast
import os
import shutil
import sys
import zipfile

from helpers import ROOT, python

import paramgroups

STAGES = ["_config", "_model", "_layout", "_optim"]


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
    extras = ("matplotlib", "lightning", "accelerate", "transformers", "peft")
    hide = f"import sys; sys.modules.update(dict.fromkeys({extras}))"
    code = f"{hide}; from paramgroups import *; import paramgroups.implicitron; print(OptimizerFactory.__name__)"
    assert python("-c", code) == "OptimizerFactory\n"
    assert all(getattr(sys.modules["paramgroups"], name).__doc__ for name in paramgroups.__all__)


def test_each_stage_imports_only_those_before_it():
    for index, stage in enumerate(STAGES):
        allowed = {"_errors", "_memo", *(STAGES[:index] if index > 1 else ())}
        for path in (ROOT / "paramgroups" / stage).glob("*.py"):
            imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
            assert {node.module.partition(".")[0] for node in imports if node.level == 2} <= allowed, path

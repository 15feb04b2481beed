import os
from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate

# The tests run two at a time, and many start processes of their own.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Those processes import the helpers too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))

# What `--quick` leaves out: trainers, examples, and whatever compiles or starts processes.
SLOW = (
    *("integrations", "recipes", "cli", "test_docs.py", "test_examples.py", "test_package.py"),
    *(f"runtime/test_{name}.py" for name in ("classes", "compile", "cuda", "distributed", "engines", "pipeline")),
    *(f"runtime/test_{name}.py" for name in ("blocks", "forms_in_processes", "forms_sweep", "random_runs", "table")),
    *(
        "checkpoint/test_layouts.py",
        "checkpoint/test_memory.py",
        "checkpoint/test_state_files.py",
        "config/test_schema.py",
    ),
    *(
        "model/test_own_pass.py",
        "planning/test_recipes.py",
        "planning/test_tagged_recipes.py",
        "schedules/test_whole_groups.py",
    ),
)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the core's tests")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("quick") and collection_path in [Path(__file__).parent / name for name in SLOW]:
        return True


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:] = [item for item in items if not item.get_closest_marker("xdist_group")]  # `processes.py` sets it


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def preset(tmp_path):
    """A function from Hydra's overrides, such as `optim=gpt`, to a factory."""
    (tmp_path / "app.yaml").write_text(
        "defaults: [{optim: base}, _self_]\nhydra: {searchpath: [pkg://paramgroups.configs]}"
    )
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        yield lambda *overrides: instantiate(compose("app", list(overrides)).optim)

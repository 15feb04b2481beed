import os
import re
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


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the core's tests")


def pytest_ignore_collect(collection_path, config):
    """Under --quick, do not even import a file that is slow as a whole: requirements/quick.txt lacks what it needs."""
    if config.getoption("quick") and collection_path.match("test_*.py"):
        marks = re.search(r"^pytestmark = \[?\s*(.*)", collection_path.read_text(encoding="utf-8"), re.MULTILINE)
        if marks and marks[1].startswith("pytest.mark.slow"):
            return True
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        # `processes.py` sets the second mark.
        items[:] = [item for item in items if not any(map(item.get_closest_marker, ("slow", "xdist_group")))]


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

import os
from pathlib import Path

import pytest
import torch

# The tests run two at a time, and many start processes of their own.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Those processes import the helpers too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)

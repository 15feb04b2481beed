"""Each way of stepping by each feature. A cell equals the same run written with torch alone, or is refused by name."""

import itertools

import gpu
import pytest
import torch
import ways
from features import FEATURES
from processes import Checks, main, start_deepspeed

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]
IN_ONE_PROCESS = ("Plain", "Closure", "Scaler", "FusedScaler", "Compiled", "SamHalves", "SamClosure", "Primed")
# torch.compile does not run on the stand-in for CUDA.
ON_CUDA = [way for way in (*IN_ONE_PROCESS, "Captured") if gpu.IS_REAL or way != "Compiled"]
engines, deepspeed = Checks("engines", __file__), Checks("deepspeed", __file__, start_deepspeed)
on_cuda = Checks("cuda", __file__, gpu.start, processes=0)


@engines.each(*itertools.product(("Ddp", "Fsdp1", "Fsdp2", "ZeroRedundancy"), FEATURES))
@deepspeed.each(*itertools.product(("DeepSpeed0", "DeepSpeed2", "DeepSpeed3"), FEATURES))
def cell(way, feature, folder):
    ways.check_cell(getattr(ways, way), feature, FEATURES[feature], folder)


@on_cuda.each(*itertools.product(ON_CUDA, FEATURES))
def cell_on_cuda(way, feature, folder):
    ways.Plain.device = "cuda"
    cell(way, feature, folder)


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("way", IN_ONE_PROCESS)
def test_in_one_process(way, feature, tmp_path):
    cell(way, feature, tmp_path)


test_with_torchs_engines, test_with_deepspeed = engines.as_test(), deepspeed.as_test()
test_on_cuda = gpu.needs_a_device(on_cuda.as_test())


@pytest.mark.parametrize("feature", list(FEATURES)[1:])
def test_each_feature_moves_the_weights_by_more_than_the_tolerance(feature):
    ours, plain = (FEATURES[name].by_hand()[0]["head.weight"].float() for name in (feature, "nothing"))
    assert not torch.allclose(ours, plain, rtol=0, atol=1e-3)


if __name__ == "__main__":
    main(engines, deepspeed, on_cuda)

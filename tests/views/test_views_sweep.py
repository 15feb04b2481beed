"""A fixed sample of `scripts/sweep forms`: other people's classes under precision, in_backward, rows and split."""

import pkgutil

import forms
import pytest
from optimizers import EQUAL, REFUSED

pytestmark = pytest.mark.slow

# One of each way of stepping: a tensor at a time, all in one call, and with tensors that the class holds on to.
SAMPLE = [
    "torch.optim.NAdam",
    "pytorch_optimizer.Lion",
    "pytorch_optimizer.MADGRAD",
    "pytorch_optimizer.SAM",
    "prodigyopt.Prodigy",
    "schedulefree.AdamWScheduleFree",
]
CANNOT = {
    *((path, "in_backward") for path in SAMPLE[1:]),  # they count their calls, or need all tensors
    *(("prodigyopt.Prodigy", mode) for mode in ("stochastic", "bfloat16")),
}


@pytest.mark.parametrize("mode", forms.MODES)
@pytest.mark.parametrize("path", SAMPLE)
def test_each_class_equals_the_run_by_hand_or_is_refused_by_name(path, mode):
    outcomes = forms.form_outcomes(path, pkgutil.resolve_name(path), mode)
    if (path, mode) in CANNOT:
        assert outcomes == {"trains": REFUSED}
    else:
        others = {"combines": REFUSED} if path.endswith("SAM") else {}
        assert len(outcomes) > 1 and outcomes == dict.fromkeys(outcomes, EQUAL) | others

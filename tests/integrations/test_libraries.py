"""Each integration refuses a library that it cannot work with, before it has changed or promised anything."""

import types

import pytest
import transformers
from test_transformers import trainer

from paramgroups import OptimizerFactory
from paramgroups.integrations.transformers import _OVERRIDDEN, _WithFactory

pytestmark = pytest.mark.slow

FACTORY = OptimizerFactory(lr=0.1, max_grad_norm=1)


def test_a_private_method_that_is_gone_is_named(monkeypatch, tmp_path):
    monkeypatch.delattr(transformers.Trainer, "_prepare_for_training")
    with pytest.raises(ImportError, match="relies on _prepare_for_training of transformers"):
        trainer(tmp_path, FACTORY)


def test_every_private_method_that_we_override_is_checked():
    ours = [name for name, value in vars(_WithFactory).items() if isinstance(value, types.FunctionType)]
    private = {name for name in ours if name[0] == "_" != name[1] and hasattr(transformers.Trainer, name)}
    assert len(private) > 4 and private <= set(_OVERRIDDEN)

"""Each integration refuses a library that it cannot work with, before it has changed or promised anything."""

import importlib
import types

import lightning
import pytest
import transformers
from helpers import Net
from test_lightning import Module, fit
from test_transformers import trainer

from paramgroups import OptimizerFactory
from paramgroups.integrations import accelerate, fabric
from paramgroups.integrations.transformers import _OVERRIDDEN, _WithFactory

FACTORY = OptimizerFactory(lr=0.1, max_grad_norm=1)


def an_accelerator():
    from accelerate import Accelerator

    return object.__new__(Accelerator)  # a real one would leave global state behind


@pytest.mark.parametrize(
    ("package", "version", "use"),
    [
        ("transformers", "4.57.6", lambda path: trainer(path, FACTORY)),
        ("accelerate", "1.10.0", lambda path: accelerate.prepare(an_accelerator(), Net(), FACTORY)),
        ("lightning", "2.5.1.post0", lambda path: fit(Module(FACTORY))),
        ("lightning", "2.4.0", lambda path: fabric.setup(lightning.Fabric(), Net(), FACTORY)),
    ],
)
def test_an_old_version_is_refused(monkeypatch, tmp_path, package, version, use):
    monkeypatch.setattr(importlib.import_module(package), "__version__", version)
    with pytest.raises(ImportError, match=f"needs {package} .* or newer, and this is {version}"):
        use(tmp_path)


def test_a_private_method_that_is_gone_is_named(monkeypatch, tmp_path):
    monkeypatch.delattr(transformers.Trainer, "_prepare_for_training")
    with pytest.raises(ImportError, match="relies on _prepare_for_training of transformers"):
        trainer(tmp_path, FACTORY)


def test_every_private_method_that_we_override_is_checked():
    ours = [name for name, value in vars(_WithFactory).items() if isinstance(value, types.FunctionType)]
    private = {name for name in ours if name[0] == "_" != name[1] and hasattr(transformers.Trainer, name)}
    assert len(private) > 4 and private <= set(_OVERRIDDEN)

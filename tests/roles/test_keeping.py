"""`example` and `tune` leave the model as it was."""

import contextlib
import copy
import signal
import sys

import pytest
import torch
import transformers
from torch import nn

from paramgroups import OptimizerFactory, tune

pytestmark = pytest.mark.filterwarnings("ignore:.*(No trial did|quantization|reduce_range|torch.jit)")
BATCH = torch.linspace(-1, 1, 32).view(8, 4)
BOTH = pytest.mark.parametrize("how", ["example", "tune"])


def look(how, model, run):
    factory = OptimizerFactory(optimizer="SGD", lr=0.1)
    if how == "example":
        factory.plan(model, example=run)
    else:
        tune(model, factory, lambda step: run().square().mean(), total_steps=12, progress=False)


class Changing(nn.Linear):
    def __init__(self, change, **buffers):
        super().__init__(4, 4)
        self.change, self.is_ready, self.queue, self.plain = change, False, [torch.zeros(())], torch.zeros(4)
        self.random = torch.Generator().manual_seed(0)
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def forward(self, x):
        with torch.no_grad():
            shift = self.change(self, x)
        return super().forward(x) + (0 if shift is None else shift)


def initialise_once(layer, x):
    if not layer.is_ready:
        layer.weight.div_(x.std())
        layer.is_ready = True


def running_mean(layer, x):
    layer.mean = 0.1 * x.mean(0) + (0 if layer.mean is None else 0.9 * layer.mean)
    return layer.mean


def enqueue(layer, x):
    layer.queue.append(x.mean() + 1)
    return sum(layer.queue)


def replace_the_weight(layer, x):
    layer.weight.data = layer.weight.data * 0.5


def halve_through_data(layer, x):
    layer.weight.data.mul_(0.5)


def quantised():
    from torch.ao import quantization

    model = nn.Sequential(nn.Linear(4, 4))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


MODELS = {
    "a flag": lambda: Changing(initialise_once),
    "a mean of None": lambda: Changing(running_mean, mean=None),
    "a mean of one zero": lambda: Changing(running_mean, mean=torch.zeros(1)),
    "a queue": lambda: Changing(enqueue),
    "a new weight": lambda: Changing(replace_the_weight),
    "a write through data": lambda: Changing(halve_through_data),
    "a plain tensor": lambda: Changing(lambda layer, x: layer.plain.add_(1).clone()),
    "a generator": lambda: Changing(lambda layer, x: torch.randn(4, generator=layer.random)),
    "an expanded buffer": lambda: Changing(lambda layer, x: layer.mask, mask=torch.ones(1, 4).expand(8, 4)),
    "a sparse buffer": lambda: Changing(lambda layer, x: layer.graph.mul_(2).to_dense(), graph=BATCH.to_sparse()),
    "observers": quantised,
    "a script": lambda: nn.Sequential(nn.Linear(4, 4), torch.jit.script(nn.BatchNorm1d(4))),
}


@BOTH
@pytest.mark.parametrize("name", MODELS)
def test_the_model_goes_on_as_one_that_was_never_run(name, how):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(MODELS[name]())
    model, twin = models
    grads = [torch.ones_like(param) for param in model.parameters()]
    for param, grad in zip(model.parameters(), grads):
        param.grad = grad
    look(how, model, lambda: model(BATCH))
    assert all(param.grad is grad and grad.eq(1).all() for param, grad in zip(model.parameters(), grads))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert all(torch.equal(model(BATCH), twin(BATCH)) for _ in range(2))


@BOTH
def test_a_llama_with_dynamic_rope_gives_the_same_logits(how):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    rope = {"max_position_embeddings": 8, "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
    config = transformers.LlamaConfig(**sizes, **rope, num_attention_heads=2, initializer_range=0.5)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(32, (1, 32))
    expected = copy.deepcopy(model)(ids).logits
    look(how, model, lambda: model(ids).logits)
    assert torch.equal(model(ids).logits, expected)


def test_a_backward_pass_that_is_still_to_come_stays_valid():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    loss = model(BATCH).sum()
    look("example", model, lambda: model(BATCH))
    loss.backward()
    assert model[0].weight.grad.any()


@BOTH
def test_ctrl_c_in_the_middle_of_the_restore_waits_for_its_end(how):
    model, calls = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)), []
    model(BATCH).square().sum().backward()
    before = copy.deepcopy(model.state_dict())

    def at_the_first_copy(frame, event, function):
        if event == "c_call" and function.__name__ == "copy_":
            sys.setprofile(None)
            calls.append("pressed")
            signal.raise_signal(signal.SIGINT)

    def run():
        calls.append(result := model(BATCH))
        if len(calls) == (1 if how == "example" else 9):
            if how == "tune":
                signal.raise_signal(signal.SIGINT)  # the first, which ends the search
            sys.setprofile(at_the_first_copy)
        return result

    with contextlib.ExitStack() as stack, pytest.raises(KeyboardInterrupt):
        stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        stack.callback(sys.setprofile, None)
        look(how, model, run)
    assert calls[-1] == "pressed" and all(param.grad is not None for param in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

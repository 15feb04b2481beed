"""DeepSpeed with experts and with tensor parallelism, where the two processes have different tensors."""

import itertools

import pytest
import torch
import torch.distributed as dist
from deepspeed_runs import start, zero
from engines import BATCHES, assert_close, by_hand, share
from helpers import NO_DECAY, Net, loss_of
from processes import RANK, Checks, main, start_deepspeed
from trainers import STEPS

from paramgroups import ConfigError, OptimizerFactory
from paramgroups.integrations.deepspeed import initialize

pytestmark = pytest.mark.slow

experts, tensor_parallel = (Checks(name, __file__, start_deepspeed) for name in ("experts", "tensor_parallel"))
CONFIG = {"optimizer": {"type": "AdamW", "eps": 0.01}, "lr": 0.05, "weight_decay": 0.5, "rules": NO_DECAY}


def mixture():
    from deepspeed.moe.layer import MoE

    class Layer(MoE):
        def forward(self, x):
            return x + super().forward(x)[0]

    model = Net()
    model.blocks[1] = Layer(8, torch.nn.Linear(8, 8), num_experts=2, ep_size=2, use_rts=False, drop_tokens=False)
    return model


def train(engine, end=STEPS, part=share):
    for tokens in BATCHES[engine.global_steps : end]:
        engine.backward(loss_of(engine, part(tokens)))
        engine.step()
    return engine.module.state_dict()


def assert_replicated(tensor):
    dist.broadcast(first := tensor.clone(), 0)
    assert torch.equal(first, tensor)


@experts.each(*itertools.product((0, 1, 2), ("fp32", "bf16")))
def experts_train_as_with_deepspeeds_own_helper_and_resume(stage, precision, folder):
    import deepspeed
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    config, model = zero(stage, bf16={"enabled": precision == "bf16"}), mixture()
    groups = [
        {"name": name, "params": [param for param in model.parameters() if param.ndim == ndim], "weight_decay": decay}
        for name, ndim, decay in [("matrices", 2, 0.5), ("vectors", 1, 0.0)]
    ]
    plain = torch.optim.AdamW(split(groups), lr=0.05, eps=0.01, fused=True)
    expected = train(deepspeed.initialize(model=model, optimizer=plain, config={**config, "gradient_clipping": 0.1})[0])
    first, second = (initialize(mixture(), OptimizerFactory(**CONFIG, max_grad_norm=0.1), config)[0] for _ in range(2))
    train(first, 3)
    first.save_checkpoint(folder)
    assert_close(weights := train(first), expected, 2e-6 if precision == "fp32" else 2e-2)
    assert_replicated(weights["head.weight"])
    second.load_checkpoint(folder)
    assert_close(train(second), weights, 0)


@experts
def what_one_process_would_decide_alone_is_refused(folder):
    own = {"groups": {"top": {"match": "head", "max_grad_norm": 1}}, "on_nonfinite": "skip"}
    with pytest.raises(ConfigError, match="(?s)on_nonfinite: with experts.*groups.top.max_grad_norm: DeepSpeed clips"):
        initialize(mixture(), OptimizerFactory(**CONFIG, **own), zero(0))


@experts
def clipping_that_was_wired_by_hand_is_warned_of(folder):
    import deepspeed

    optimizer, _ = OptimizerFactory(**CONFIG, max_grad_norm=0.1)(model := mixture())
    with pytest.raises(RuntimeError, match="max_grad_norm would see only this process's experts"):
        train(deepspeed.initialize(model=model, optimizer=optimizer, config=zero(0))[0], 1)


@tensor_parallel.each(0, 2)
def tensor_parallelism_equals_one_process(stage, folder):
    layers = [{"patterns": [r".*\.fc\.weight$"], "partition_type": "column", "gather_output": True}]
    parallel = {"autotp_size": 2, "partition_config": {"use_default_specs": False, "layer_specs": layers}}
    weights = train(
        start(zero(stage, train_micro_batch_size_per_gpu=8, tensor_parallel=parallel)), part=lambda all: all
    )
    assert_replicated(weights["head.weight"])
    assert_close(weights, {name: own.chunk(2)[RANK] if ".fc." in name else own for name, own in by_hand().items()})


test_experts, test_tensor_parallelism = experts.as_test(), tensor_parallel.as_test()

if __name__ == "__main__":
    main(experts, tensor_parallel)

"""What the tests under DeepSpeed have in common."""

import engines
import torch
from engines import BATCHES, factory, share
from helpers import Net, loss_of
from trainers import STEPS

from paramgroups.integrations.deepspeed import initialize

AT_ONCE = {"top": {"match": "head", "lr": 0.05}}


def zero(stage, **more):
    sizes = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 1}
    return {**sizes, "zero_optimization": {"stage": stage}, **more}


def start(config, make=Net, **changes):
    return initialize(make(), factory(**changes), config, total_steps=STEPS)[0]


def weights_of(module):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(module.parameters())):
        return {name: param.detach().clone() for name, param in module.named_parameters()}


def train(engine, end=STEPS):
    for tokens in BATCHES[engine.global_steps : end]:
        engine.backward(loss_of(engine, share(tokens)))
        engine.step()
    return weights_of(engine.module)


def by_hand_in_deepspeed(config):
    import deepspeed

    model, groups = Net(), {}
    model.blocks[0].norm.requires_grad_(False)
    for name, param in model.named_parameters():
        if param.requires_grad:
            groups.setdefault((0.05 if "head" in name else 0.01, 0.5 * (param.ndim > 1)), []).append(param)
    groups = [{"params": params, "lr": lr, "weight_decay": decay} for (lr, decay), params in groups.items()]
    optimizer = torch.optim.AdamW(groups, eps=1e-3, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, engines.factor)
    config = {**config, "gradient_clipping": engines.CLIP}
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def forget_accelerate():
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state()


def accelerator_with(config, accumulation=1, **options):
    from accelerate import Accelerator, DeepSpeedPlugin, PartialState

    forget_accelerate()
    PartialState(cpu=True)  # or, without a GPU, it would count one process
    plugin = DeepSpeedPlugin(hf_ds_config=config, **options)
    accelerator = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=accumulation)
    assert accelerator.distributed_type == "DEEPSPEED" and accelerator.num_processes == 2
    return accelerator

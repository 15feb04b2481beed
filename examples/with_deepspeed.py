"""torchrun --standalone --nproc-per-node 2 examples/with_deepspeed.py [OVERRIDE ...]"""

import torch.distributed as dist
from common import dataset, load_config
from hydra.utils import instantiate
from text import loss_of

from paramgroups.integrations.deepspeed import initialize

if __name__ == "__main__":
    cfg = load_config()
    config = {"train_batch_size": cfg.batch_size, "zero_optimization": {"stage": 2}}
    model, factory = instantiate(cfg.model), instantiate(cfg.optim)
    engine, _, loader, _ = initialize(model, factory, config, total_steps=cfg.steps, training_data=dataset(cfg))
    for batch in loader:
        loss = loss_of(engine, batch.to(engine.device))
        engine.backward(loss)
        engine.step()  # clips, steps the optimizer and the scheduler, and clears the gradients
    print(f"last loss: {loss.item():.3f}")
    dist.destroy_process_group()

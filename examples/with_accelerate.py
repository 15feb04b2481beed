"""python examples/with_accelerate.py [OVERRIDE ...], or the same under `accelerate launch`."""

from accelerate import Accelerator
from common import dataset, load_config
from hydra.utils import instantiate
from text import loss_of
from torch.utils.data import DataLoader

from paramgroups.integrations.accelerate import prepare

if __name__ == "__main__":
    cfg = load_config()
    accelerator = Accelerator()
    loader = accelerator.prepare(DataLoader(dataset(cfg), cfg.batch_size))
    factory = instantiate(cfg.optim)
    model, optimizer, scheduler = prepare(accelerator, instantiate(cfg.model), factory, total_steps=len(loader))
    for batch in loader:
        loss = loss_of(model, batch)
        accelerator.backward(loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    accelerator.print(f"last loss: {loss.item():.3f}")
    accelerator.end_training()

"""python examples/with_fabric.py [OVERRIDE ...]"""

from typing import Any

from common import dataset, load_config
from hydra.utils import instantiate
from lightning import Fabric
from text import loss_of
from torch.utils.data import DataLoader

from paramgroups.integrations.fabric import setup

if __name__ == "__main__":
    cfg = load_config()
    fabric = Fabric()
    fabric.launch()
    loader: Any = fabric.setup_dataloaders(DataLoader(dataset(cfg), cfg.batch_size))
    model, optimizer, scheduler = setup(fabric, instantiate(cfg.model), instantiate(cfg.optim), total_steps=len(loader))
    for batch in loader:
        loss = loss_of(model, batch)
        fabric.backward(loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    fabric.print(f"last loss: {loss.item():.3f}")

"""python examples/with_lightning.py [OVERRIDE ...]"""

from typing import Any

import lightning
from common import dataset, load_config
from hydra.utils import instantiate
from omegaconf import DictConfig
from text import loss_of
from torch import Tensor
from torch.utils.data import DataLoader

from paramgroups.integrations.lightning import configure_optimizers


class Module(lightning.LightningModule):
    def __init__(self, cfg: DictConfig) -> None:
        super().__init__()
        self.model, self.factory = instantiate(cfg.model), instantiate(cfg.optim)

    def training_step(self, batch: Tensor) -> Tensor:
        loss = loss_of(self.model, batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> Any:
        return configure_optimizers(self, self.factory)


if __name__ == "__main__":
    cfg = load_config()
    trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(Module(cfg), DataLoader(dataset(cfg), cfg.batch_size))
    print(f"last loss: {trainer.callback_metrics['loss']:.3f}")

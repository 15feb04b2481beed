"""muP's coordinate check: after a few steps, the size of the activations should not depend on the width."""

import hydra
import torch
from models import MLP
from omegaconf import DictConfig
from torch.nn import functional as F

from paramgroups import OptimizerFactory


def activation_size(model: MLP, factory: OptimizerFactory, steps: int) -> float:
    data = torch.Generator().manual_seed(0)
    inputs, labels = torch.randn(64, 32, generator=data), torch.randint(10, (64,), generator=data)
    optimizer, scheduler = factory(model, total_steps=steps)
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        scheduler.step()
    with torch.no_grad():
        return float(model.body(inputs).abs().mean())


@hydra.main(config_path="conf", config_name="mup", version_base="1.3")
def main(cfg: DictConfig) -> None:
    with_mup = hydra.utils.instantiate(cfg.optim)
    without = OptimizerFactory(optimizer="AdamW", lr=cfg.optim.lr)
    print("width  with muP  without")
    for width in cfg.widths:
        sizes = []
        for factory in (with_mup, without):  # the same model, so that only the optimizer differs
            torch.manual_seed(0)
            sizes.append(activation_size(MLP(width, cfg.optim.base_shapes.width / width), factory, cfg.steps))
        print(f"{width:5}  {sizes[0]:8.2f}  {sizes[1]:7.2f}")


if __name__ == "__main__":
    main()

"""Trains a language model on Python's reference manual.

python examples/train.py
python examples/train.py optim.groups.head.lr=1e-2
python examples/train.py optim=muon +optim.groups.encoder.frozen=true
python examples/train.py experiment=staged init_from=FOLDER_OF_AN_EARLIER_RUN/model.pt
python examples/train.py experiment=distilgpt2
python examples/train.py checkpoint_dir=outputs/run stop_after=200   # then again without stop_after
torchrun --standalone --nproc-per-node 2 examples/train.py
"""

import logging
import os
import time
from pathlib import Path

import hydra
import torch
import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from text import load_tokens, loss_of, windows
from torch import Tensor, nn

from paramgroups import GroupMonitor, load_state, save_state

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def say(text: object) -> None:
    if RANK == 0:
        logging.getLogger(__name__).info(text)


@torch.no_grad()
def held_out_loss(model: nn.Module, tokens: Tensor, cfg: DictConfig) -> float:
    model.eval()
    batches = windows(tokens, 8 * cfg.batch_size, cfg.context, seed=0).split(cfg.batch_size)
    loss = sum(loss_of(model, batch).item() for batch in batches) / len(batches)
    model.train()
    return loss


def progress(sample: dict[str, float]) -> str:
    """The monitor's figures for the torch group that moves most. A real run would send them all to a logger."""
    ratios = {key.partition("/")[2]: value for key, value in sample.items() if key.startswith("update_ratio/")}
    name = max(ratios, key=ratios.__getitem__)
    return f"moves most: {name} (lr {sample[f'lr/{name}']:.1e}, by {ratios[name]:.1e})"


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> None:
    factory = hydra.utils.instantiate(cfg.optim)
    train, held_out = load_tokens(cfg.tokenizer, cfg.capitals)
    torch.manual_seed(cfg.seed)
    model = wrapped = hydra.utils.instantiate(cfg.model)
    if cfg.init_from:
        model.load_state_dict(torch.load(cfg.init_from, weights_only=True))

    # On one process, factory(model, total_steps=cfg.steps) does all three.
    plan = factory.plan(model, total_steps=cfg.steps)
    plan.freeze(model)
    if WORLD > 1:
        dist.init_process_group("gloo")
        wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer, scheduler = plan.build(wrapped)  # this logs the plan

    directory = Path(cfg.checkpoint_dir) if cfg.checkpoint_dir else None
    if directory and (resumed := load_state(directory, optimizer, scheduler, missing_ok=True).step):
        model.load_state_dict(torch.load(directory / f"model_{resumed}.pt", weights_only=True))
        say(f"resumed at step {resumed}")

    monitor = GroupMonitor(optimizer, every=cfg.log_every)
    say(f"held-out loss before: {held_out_loss(model, held_out, cfg):.4f}")
    started, end = time.perf_counter(), min(cfg.stop_after or cfg.steps, cfg.steps)
    for step in range(scheduler.last_epoch + 1, end + 1):
        torch.manual_seed(cfg.seed + step * WORLD + RANK)  # so that dropout, too, is the same after a resume
        batch = windows(train, cfg.batch_size, cfg.context, cfg.seed + step)[RANK::WORLD]
        loss = loss_of(wrapped, torch.full_like(batch, ord("~")) if step in cfg.bad_steps else batch)
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if sample := monitor.read():
            say(f"step {step:>4}/{cfg.steps}  loss {loss.item():.3f}  {progress(sample)}")
        if directory and RANK == 0 and (step % cfg.save_every == 0 or step == end):
            directory.mkdir(parents=True, exist_ok=True)
            torch.save(model.state_dict(), directory / f"model_{step}.pt")
            save_state(directory, optimizer, scheduler)  # last, so a step that is listed has its weights
    say(f"held-out loss after: {held_out_loss(model, held_out, cfg):.4f} ({time.perf_counter() - started:.0f} s)")
    if idle := monitor.without_gradient():
        say(f"no gradient in the last steps: {', '.join(idle)}")
    if RANK == 0 and cfg.plot:
        monitor.plot(cfg.plot)
    if RANK == 0:
        torch.save(model.state_dict(), Path(HydraConfig.get().runtime.output_dir) / "model.pt")
    if WORLD > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

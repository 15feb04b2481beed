"""Runs whose gradients do not depend on the weights, so that a difference in rounding cannot grow."""

import copy
import zlib

import torch
from torch import nn

from paramgroups import load_state, save_state

WAYS_TO_RESUME = ("state_dict", "files", "distributed", "copy")


def weights(dtype=torch.float32, **shapes):
    return nn.ParameterDict({name: noise(shape, name).to(dtype) for name, shape in shapes.items()})


def noise(shape, *seed):
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(zlib.crc32(repr(seed).encode())))


def gradient(name, param, step):
    return noise(param.shape, name, step).to(param.dtype)


def backward(model, step):
    trained = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
    torch.autograd.backward([p * 1 for _, p in trained], [gradient(name, p, step) for name, p in trained])


def run(model, optimizer, scheduler, steps):
    for step in steps:
        optimizer.zero_grad()
        backward(model, step)
        optimizer.step()
        scheduler.step()
    return model


def as_own_parameters(model, make, steps, pieces=lambda name, tensor: [tensor], clip=None):
    """Return a copy of the model, after `make`'s optimizer has trained float32 copies of the pieces. No paramgroups."""
    model = copy.deepcopy(model)

    def views(of):
        return [view for name, param in model.named_parameters() for view in pieces(name, of(name, param))]

    own = [nn.Parameter(view.float().clone().contiguous()) for view in views(lambda _, param: param.detach())]
    optimizer = make(own)
    for step in steps:
        for param, grad in zip(own, views(lambda name, param, step=step: gradient(name, param, step))):
            param.grad = grad.float().clone().contiguous()
        if clip:
            nn.utils.clip_grad_norm_(own, clip)
        optimizer.step()
    for view, param in zip(views(lambda _, param: param.detach()), own):
        view.copy_(param.detach())
    return model


def miss(found, expected, start):
    """Return the distance between two models, as a share of the way from `start`."""
    found, expected, start = (
        torch.cat([param.detach().double().flatten() for param in model.parameters()])
        for model in (found, expected, start)
    )
    return float((found - expected).norm() / (expected - start).norm())


def state_bytes(optimizer):
    entries = optimizer.state.values()
    return sum(value.nbytes for entry in entries for value in entry.values() if isinstance(value, torch.Tensor))


def resumed(way, factory, model, optimizer, scheduler, folder):
    """Return a new model, optimizer and scheduler that go on from these."""
    if way == "copy":
        return copy.deepcopy((model, optimizer, scheduler))
    new = copy.deepcopy(model)
    pair = factory(new)
    if way == "files":
        save_state(folder, optimizer, scheduler)
        load_state(folder, *pair)
    elif way == "state_dict":
        torch.save([optimizer.state_dict(), scheduler.state_dict()], folder / "state.pt")
        for item, state in zip(pair, torch.load(folder / "state.pt")):
            item.load_state_dict(state)
    else:
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

        def state_of(model, optimizer, scheduler):
            return {"optimizer": get_optimizer_state_dict(model, optimizer), "scheduler": scheduler.state_dict()}

        dcp.save(state_of(model, optimizer, scheduler), checkpoint_id=folder)
        dcp.load(state := state_of(new, *pair), checkpoint_id=folder)
        set_optimizer_state_dict(new, pair[0], state["optimizer"])
        pair[1].load_state_dict(state["scheduler"])
    return new, *pair

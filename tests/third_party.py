"""Optimizer classes with the habits of those outside torch."""

import torch


class Sign(torch.optim.Optimizer):
    """Keeps an int, None, a tuple, and tensors of other dtypes than the parameter's."""

    def __init__(self, params, lr=0.1, weight_decay=0.0, scale=1.0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self.scale = scale

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                state = self.state[param]
                if not state:
                    state.update(
                        count=0, nothing=None, pair=(1, "x"), mean=torch.zeros(param.shape, dtype=torch.float64)
                    )
                state["count"] += 1
                state["mean"] += (param.grad - state["mean"]) / state["count"]
                state["signs"] = (state["mean"] > 0).to(torch.uint8)
                param -= group["lr"] * self.scale * state["mean"].sign().to(param.dtype)


class ExactKeys(Sign):
    """Takes nothing but groups, and checks their keys."""

    def __init__(self, param_groups):
        for group in param_groups:
            assert set(group) == {"params", "lr", "use_sign"}
        super().__init__(param_groups)


class FlatSorted(Sign):
    """Takes nothing but a flat list, and sorts it."""

    def __init__(self, params, lr=0.1):
        assert isinstance(params[0], torch.nn.Parameter)
        super().__init__(sorted(params, key=lambda param: -param.numel()), lr)


class Counting(Sign):
    """Stores a counter of its own beside state and param_groups."""

    calls = 0

    def step(self, closure=None):
        self.calls += 1
        self.scale = 1 / self.calls
        super().step()

    def state_dict(self):
        return {**super().state_dict(), "calls": self.calls}

    def load_state_dict(self, state_dict):
        self.calls = state_dict["calls"]
        with self.register_load_state_dict_pre_hook(lambda *_: None):  # as some of timm's classes do
            super().load_state_dict(state_dict)


class AdamW(torch.optim.SGD):
    """Has the name of one of torch's classes, and passes its options on."""

    def __init__(self, params, **options):
        super().__init__(params, **options)

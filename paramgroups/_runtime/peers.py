"""The other processes whose gradients count in this one's norm, because they train the rest of the model."""

from __future__ import annotations

from collections.abc import Collection

from torch import Tensor

ScopeKey = tuple[str, float | None]  # the name of some tensors that share one norm, and the norm that they may have


class Peers:
    """None at all. `_engines.pipeline` has the real ones."""

    stage_keys: Collection[str] = ()  # of stages that must run here too if any process has them
    gathers = False  # some process may have a group with `update_every`

    def join_norms(self, norms: dict[ScopeKey, Tensor], like: Tensor) -> dict[ScopeKey, Tensor]:
        """Return the norms over all processes, on the device of `like`. They may be more than this one has."""
        return norms

    def join_names(self, names: list[str]) -> list[str]:
        return names


class LostPeers(Peers):
    """Those of a copy, since a process group cannot be copied. `stage_keys` are empty if there never were any."""

    def __init__(self, stage_keys: Collection[str]) -> None:
        self.stage_keys = stage_keys

    def join_norms(self, norms: dict[ScopeKey, Tensor], like: Tensor) -> dict[ScopeKey, Tensor]:
        if self.stage_keys:
            raise RuntimeError(
                "This optimizer is a copy, and has lost its norm_group, so it would clip and check by itself. "
                "Build another with norm_group, and load this one's state dict into it."
            )
        return norms

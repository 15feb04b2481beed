"""The settings of a group of the config that would give one torch group of any optimizer."""

from __future__ import annotations

from typing import Any

from .._config.optimizers import OptimizerSettings
from .._config.settings import Group
from .._config.typed import signature_of
from .reading import Held
from .treatment import Link, changed_options, inner_key


def settings_of(name: str, held: Held) -> Group:
    treatment, controls = held.treatment, held.info.configured if held.info else {}
    return Group(
        name=name,
        path=held.place,
        match=None,
        exclude=None,
        optional=True,
        multipliers={},
        frozen=None,
        lr=treatment.lr,
        lr_like=None,
        weight_decay=treatment.weight_decay,
        optimizer=_settings(treatment.chain, held.place),
        schedules={},
        max_grad_norm=controls.get("max_grad_norm"),
        clips_alone=controls.get("clips_alone", False),
        frozen_until=controls.get("frozen_until", 0),
        frozen_after=controls.get("frozen_after"),
        update_every=controls.get("update_every"),
        max_grad_norm_each=controls.get("max_grad_norm_each"),
        precision=controls.get("precision"),
        sources={key: f"{held.place}.{key}" for key in ("lr", "weight_decay", "optimizer")},
        group_options=tuple(treatment.group_options.items()),
    )


def _settings(chain: tuple[Link, ...], place: str) -> OptimizerSettings:
    cls: Any = chain[0].cls
    options = changed_options(chain[0])
    return OptimizerSettings(
        cls=cls,
        options=options,
        paths=dict.fromkeys(options, place),
        signature=signature_of(cls),
        inner=_settings(chain[1:], place) if chain[1:] else None,
        inner_key=inner_key(cls) if chain[1:] else "",
    )

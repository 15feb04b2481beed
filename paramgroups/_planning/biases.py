"""Warns of biases that the role `no_decay` leaves out because they have several dimensions."""

from __future__ import annotations

from .._config.settings import Settings
from .._errors import Problems, some
from .layout import Subgroup
from .selection import Selection


def check_shaped_biases(
    settings: Settings, selection: Selection, subgroups: tuple[Subgroup, ...], problems: Problems
) -> None:
    """Warn of decayed biases with several dimensions.

    Sparing them could add a torch group, and break old checkpoints.
    """
    if "no_decay" not in selection.roles_used or "no_decay" in dict(settings.roles):
        return
    roles = selection.roles
    if not (left := {row for row in roles.shaped_biases if not roles.no_decay[row]}):
        return
    decayed = [row for own in subgroups if own.base("weight_decay") for row in own.rows.tolist() if row in left]
    if names := [roles.tree.names[row] for row in sorted(decayed)]:
        globs = ", ".join(dict.fromkeys(f'"*.{name.rpartition(".")[2]}"' if "." in name else name for name in names))
        problems.warn(
            "roles.no_decay",
            f"{some(names, 3)} look like biases, but have several dimensions and so are decayed. To spare them, write "
            f"[{{role: no_decay}}, {globs}] here. To keep the decay, write {{role: no_decay}}.",
        )

"""Pictures of a plan and of a search. Needs the `plot` extra."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context, ticker
from matplotlib.figure import Figure

from .._planning.data import PlanData
from .data import block_factors, units
from .page import colours, sample
from .text import printable

# A plan as a picture. Needs the `plot` extra.


def save_plot(data: PlanData, path: Path) -> None:
    curves, colour = sample(data), colours(data)
    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        panels = len(curves.values) + bool(data.blocks)
        figure = Figure(figsize=(4.4 * panels, 3.8), layout="constrained")
        axes = figure.subplots(1, panels, squeeze=False)[0]
        legend = {}
        for ax, (what, lines) in zip(axes, curves.values.items()):
            distinct = {(planned_group.group.name, tuple(values)): None for planned_group, values in lines.items()}
            names = list(dict.fromkeys(name for name, _ in distinct))
            for name, values in distinct:
                # Dashes of different lengths keep groups with one curve from hiding each other.
                dashes = (None, None) if name == names[0] else (2 + 2 * names.index(name), 2)
                (legend[name],) = ax.plot(curves.steps, values, color=colour[name], linewidth=1.4, dashes=dashes)
            ax.set(title=what.replace("_", " "), xlabel="step")
            ax.grid(alpha=0.25)
            for name, size in units(data)[:1]:
                scales = functools.partial(np.multiply, size), functools.partial(np.multiply, 1 / size)
                ax.secondary_xaxis("top", functions=scales).set_xlabel(name)
        for rule, blocks in data.blocks.items():
            factors = list(block_factors(data, rule).values())
            axes[-1].plot(range(len(blocks) + 2), [factors[0] * factors[-1], *factors, 1], "o-", label=printable(rule))
            axes[-1].set(title="lr factor by depth", xlabel="depth", ylim=(0, None))
            axes[-1].xaxis.get_major_locator().set_params(integer=True)
            axes[-1].grid(alpha=0.25)
        if data.blocks:
            axes[-1].legend(axes[-1].get_lines(), map(printable, data.blocks), frameon=False)
        figure.legend(
            legend.values(),
            [_label(data, name) for name in legend],
            loc="outside lower center",
            ncols=6,
            frameon=False,
        )
        figure.savefig(path, dpi=130)


def _label(data: PlanData, name: str) -> str:
    every = data.settings.groups[name].update_every
    return printable(name) + (f", once in {every} steps" if every else "")


# A search as a picture. Needs the `plot` extra.


def plot_search(
    rates: Mapping[str, float],
    ended: Sequence[tuple[Mapping[str, float], float]],
    lines: Mapping[str, Mapping[float, float]],
    path: str | os.PathLike[str],
) -> None:
    """Draw one panel for each group. `ended` has the rates and the score of each trial that did not diverge."""
    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(max(6.4, 3.8 * len(rates)), 3.8), layout="constrained")
        axes = figure.subplots(1, len(rates), squeeze=False, sharey=True)[0]
        for ax, (name, best) in zip(axes, rates.items()):
            tried, scores = [own[name] for own, _ in ended], [score for _, score in ended]
            ax.plot(tried, scores, ".", color="0.7", label="all trials")
            line = {rate: score for rate, score in sorted(lines[name].items()) if math.isfinite(score)}
            ax.plot(list(line), list(line.values()), "o-", label="only this rate differs")
            if diverged := [rate for rate, score in lines[name].items() if rate not in line]:
                ax.plot(diverged, [0.97] * len(diverged), "x", color="tab:red", transform=ax.get_xaxis_transform())
            ax.axvline(best, color="0.3", linestyle=":", label="best")
            ax.set(title=printable(name), xlabel="lr", xscale="log")
            ax.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
            ax.xaxis.set_minor_formatter(ticker.NullFormatter())
            ax.grid(alpha=0.25)
        axes[0].set_ylabel("score (x: diverged)")
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(path, dpi=130)

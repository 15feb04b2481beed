"""Pictures of a plan, of a search and of a run. Needs the `plot` extra."""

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
            tried, scores = [trial_rates[name] for trial_rates, _ in ended], [score for _, score in ended]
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


_PANELS = {"lr": "learning rate", "grad_norm": "gradient norm", "update_ratio": "update over weight"}
_MOST_IN_LEGEND = 18


def plot_run(history: Sequence[tuple[int, Mapping[str, float]]], path: str | os.PathLike[str]) -> None:
    """Draw a monitor's samples, each with its step."""
    lines: dict[str, dict[int, float]] = {}
    for step, figures in history:
        for key, value in figures.items():
            lines.setdefault(key, {})[step] = value
    groups = list(dict.fromkeys(key.partition("/")[2] for key in lines if key.partition("/")[0] in _PANELS))
    steps = sorted({step for step, _ in history})
    skipping = {step for step, figures in history if figures.get("skipped_steps")}
    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(9, 7.5), layout="constrained")
        axes, legend = figure.subplots(len(_PANELS), sharex=True), {}
        for ax, (what, title) in zip(axes, _PANELS.items()):
            for number, name in enumerate(groups):
                # The peak shows what has happened between two samples.
                line = lines.get(f"peak_{what}/{name}") or lines.get(f"{what}/{name}", {})
                values = [value if value or what == "lr" else math.nan for value in line.values()]
                style = {"color": f"C{number}", "linestyle": ("-", "--", ":")[number // 10 % 3], "linewidth": 1.2}
                (legend[printable(name)],) = ax.plot(list(line), values, **style)
            for before, step in zip([steps[0] - 1, *steps], steps):
                if step in skipping:  # some step from the last sample to this one
                    legend["skipped"] = ax.axvspan(before + 0.5, step + 0.5, color="black", alpha=0.15, linewidth=0.8)
            has_peaks = any(f"peak_{what}/{name}" in lines for name in groups)
            is_positive = any(value > 0 for name in groups for value in lines.get(f"{what}/{name}", {}).values())
            ax.set(
                ylabel=f"highest {title}" if has_peaks else title,
                yscale="log" if what != "lr" and is_positive else "linear",
            )
            ax.yaxis.set_major_formatter("{x:g}")
            ax.yaxis.set_minor_formatter(ticker.NullFormatter())
            ax.grid(alpha=0.25)
        axes[-1].set_xlabel("step")
        shown = [*map(printable, groups[:_MOST_IN_LEGEND]), *(["skipped"] if skipping else [])]
        figure.legend([legend[name] for name in shown], shown, loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(path, dpi=110)

"""A search as a picture. Needs the `plot` extra."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence

from matplotlib import rc_context, ticker
from matplotlib.figure import Figure

from .._report.text import printable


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

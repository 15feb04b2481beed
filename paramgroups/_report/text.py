"""How names and numbers are written in reports."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Iterable, Sequence

WIDTH = 80


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot steer the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def wrap(text: str, indent: int = 0) -> str:
    start = " " * indent
    return textwrap.fill(
        printable(text), WIDTH, initial_indent=start, subsequent_indent=start + "    ", break_on_hyphens=False
    )


def columns(header: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[int] = (0,)) -> str:
    """Return a plain ASCII table. The columns in `left` are aligned left."""
    from rich import box, console, table, text  # slow to import, and most runs print nothing

    rule = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)
    grid = table.Table(box=rule, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, title in enumerate(header):
        grid.add_column(title, justify="left" if index in left else "right", overflow="fold")
    for row in rows:
        grid.add_row(*(text.Text(printable(cell)) for cell in row))  # Text, or brackets would be markup
    out = io.StringIO()
    console.Console(file=out, width=WIDTH, color_system=None, force_jupyter=False, legacy_windows=False).print(grid)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())


def fold(names: Iterable[str]) -> list[str]:
    """Join names that differ only in an index: `layers.{0..31}.mlp.weight`."""
    paths = [tuple(name.split(".")) for name in names]
    for place in reversed(range(max(map(len, paths), default=0))):
        indices: dict[tuple[tuple[str, ...], tuple[str, ...] | None], list[int]] = {}
        for path in paths:
            if place < len(path) and path[place].isdecimal() and path[place] == str(int(path[place])):
                indices.setdefault((path[:place], path[place + 1 :]), []).append(int(path[place]))
            else:
                indices[path, None] = []
        paths = [head if tail is None else (*head, _ranges(found), *tail) for (head, tail), found in indices.items()]
    return [".".join(path) for path in paths]


def _ranges(numbers: list[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    text = ",".join(str(first) if first == last else f"{first}..{last}" for first, last in runs)
    return text if len(numbers) == 1 else f"{{{text}}}"


def shown(value: object) -> str:
    """Return a value of a setting as a config would spell it."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return f"{value:.10g}" if isinstance(value, float) else str(value)

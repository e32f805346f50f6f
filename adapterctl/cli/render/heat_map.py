"""The size of each update, by module and layer."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import TYPE_CHECKING

from adapterctl.cli.render.screen import Screen, Span

if TYPE_CHECKING:
    from adapterctl.commands.inspect.report import UpdateSize

_STEPS = "▁▂▃▄▅▆▇█"
_COLOURS = ("blue", "blue", "cyan", "green", "green", "yellow", "bright_red", "red")
_MOST_COLUMNS = 200


def show_heat_map(sizes: list[UpdateSize], screen: Screen) -> None:
    rows: dict[str, dict[int, float]] = defaultdict(dict)
    for size in sizes:
        if size.norm is not None:
            # A layer's experts share a cell.
            cells, layer = rows[size.group], size.layer or 0
            cells[layer] = math.hypot(cells.get(layer, 0.0), size.norm)
    if not rows:
        screen.line("These updates have no size of their own: their effect depends on the base.")
        return
    largest = max(
        (norm for cells in rows.values() for norm in cells.values() if math.isfinite(norm)), default=0.0
    )
    layers = sorted({layer for cells in rows.values() for layer in cells})[:_MOST_COLUMNS]
    width = max(len("update size by layer"), *map(len, rows)) + 2
    cell = 2 if len(layers) <= 40 else 1
    ruler = "".join(str(layer).ljust(5 * cell) for layer in layers[::5])
    screen.line(("update size by layer".ljust(width) + ruler.rstrip(), "bold"))
    for group, cells in sorted(rows.items()):
        marks = [_choose_mark(cells.get(layer), largest) for layer in layers]
        screen.line(
            group.ljust(width),
            *((mark * cell, style) for mark, style in marks),
            f"  max {max(cells.values()):.3g}",
        )
    screen.line(
        (f"Frobenius norm: {_STEPS[0]} small to {_STEPS[-1]} {largest:.3g}; 0 zero; ! not finite", "dim")
    )


def _choose_mark(norm: float | None, largest: float) -> Span:
    if norm is None:
        return " ", ""
    if not math.isfinite(norm) or not norm:
        return "0" if norm == 0 else "!", "bold red"
    step = min(len(_STEPS) - 1, int(norm / largest * len(_STEPS)))
    return _STEPS[step], _COLOURS[step]

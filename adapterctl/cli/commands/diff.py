"""Compare two models by their tensors, or two adapters by their effect.

The exit status is 3 if they differ by more than the tolerances.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from adapterctl.cli.screen import Screen, format_number
from adapterctl.text import first_few

if TYPE_CHECKING:
    from adapterctl.commands.diff.run import DiffReport

COMMON_FLAGS = ("atol", "rtol")
EXAMPLES = (
    "run/checkpoint-400 run/checkpoint-500",
    "merged other-merge --atol 1e-3",
    "adapter kohya.safetensors",
)
_ROWS = 20


def show(report: DiffReport, screen: Screen) -> None:
    updates = sorted(
        (update for update in report.updates if update.differs), key=lambda update: -update.relative
    )
    changed = sorted(
        report.changed, key=lambda change: -(float("inf") if change.relative is None else change.relative)
    )
    screen.field("compared", f"the {report.mode} of {report.a} and {report.b}")
    screen.field("same", f"{report.same:,}")
    screen.field("changed", f"{len(updates) + len(changed):,}")
    for label, names in (("only in A", report.removed), ("only in B", report.added)):
        for name in first_few(names, _ROWS):
            screen.field(label, name)
    screen.notes(report)
    if updates:
        screen.line()
        rows = [
            (u.module, f"{u.norm_a:.4g}", f"{u.norm_b:.4g}", f"{u.relative:.3g}", f"{u.cosine:.6f}")
            for u in updates
        ]
        screen.table(("module", "size in A", "size in B", "relative", "cosine"), rows[:_ROWS])
    if changed:
        screen.line()
        cells = [
            (c.name, format_number(c.largest, 3), format_number(c.relative, 3), c.cause or "")
            for c in changed
        ]
        screen.table(("tensor", "largest", "relative", ""), cells[:_ROWS])
    if max(len(updates), len(changed)) > _ROWS:
        screen.line(f"These are the {_ROWS} that differ most; --json lists all.")

"""The lines that the commands which choose a rank share."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

from adapterctl.adapters.names import pattern_of
from adapterctl.cli.screen import Screen, format_ranks
from adapterctl.compute.lowrank import join_fits
from adapterctl.text import counted, first_few

if TYPE_CHECKING:
    from adapterctl.commands.ranks import FitReport, ReworkReport


def show_fit(report: FitReport, screen: Screen) -> None:
    """Modules that differ only in their layer share a row; `--json` has each one."""
    if not report.modules:
        return
    if not report.error:
        screen.field("error", "none: every update is exact")
        return
    groups = defaultdict(list)
    for module in report.modules:
        groups[pattern_of(module.module)].append(module)
    rows = []
    for pattern, modules in sorted(groups.items()):
        ranks, whole = format_ranks([m.rank for m in modules if m.rank]), join_fits(modules)
        worst = max(module.error for module in modules)
        rows.append((pattern, len(modules), ranks, f"{whole.kept:.1%}", f"{whole.error:.1%}", f"{worst:.1%}"))
    screen.table(("module", "count", "rank", "kept", "error", "worst"), rows)
    module = max(report.modules, key=lambda module: module.error)
    screen.field("kept", f"{report.kept:.1%} of the squared norm")
    screen.field("error", f"{report.error:.1%} of the norm (worst: {module.module}, {module.error:.1%})")


def show_reworked(report: ReworkReport, screen: Screen) -> None:
    ranks = format_ranks([module.rank for module in report.modules if module.rank])
    screen.field(
        "result", f"{counted(len(report.modules), 'module')}, rank {ranks}, {report.dialect} dialect"
    )
    screen.field("whole", ", ".join(first_few(report.saved_whole, 3)))
    show_fit(report, screen)
    screen.list_left_out(report.left_out)
    screen.written(report)

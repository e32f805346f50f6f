"""Lower an adapter's rank, losing as little as is possible.

Pass --rank or --keep. The report gives the error of each module.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from adapterctl.cli import ranks as fit
from adapterctl.cli.screen import Screen, format_ranks

if TYPE_CHECKING:
    from adapterctl.commands.resize.run import ResizeReport

COMMON_FLAGS = ("output", "rank", "keep")
EXAMPLES = ("adapter --rank 8 -o small", "style.safetensors --keep 0.95 -o style-small.safetensors")


def show(report: ResizeReport, screen: Screen) -> None:
    screen.field("adapter", f"{report.adapter} (rank {format_ranks(report.ranks_before)})")
    fit.show_reworked(report, screen)

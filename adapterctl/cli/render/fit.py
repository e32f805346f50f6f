"""The flags and the lines that the commands which choose a rank share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from adapterctl.cli.options import flag
from adapterctl.cli.render.screen import Screen
from adapterctl.errors import counted, first_few

if TYPE_CHECKING:
    from adapterctl.operations.reworking.job import ReworkReport
    from adapterctl.operations.reworking.reduction import FitReport


class Dialect(StrEnum):
    peft = "peft"
    diffusers = "diffusers"
    kohya = "kohya"
    comfy = "comfy"
    mlx = "mlx"


To = Annotated[Dialect | None, flag("--to", help="The output's dialect, if not the input's.")]
Rank = Annotated[int | None, flag("--rank", metavar="R", help="The rank of each module, at most.")]
Keep = Annotated[
    float | None,
    flag(
        "--keep", metavar="SHARE", help="Give each module the rank that keeps this share of its squared norm."
    ),
]


def rank_range(ranks: Collection[int]) -> str:
    if not ranks:
        return "-"
    return str(min(ranks)) if min(ranks) == max(ranks) else f"{min(ranks)}-{max(ranks)}"


def show_fit(report: FitReport, screen: Screen) -> None:
    """Modules that differ only in their layer share a row; `--json` has each one."""
    from adapterctl.adapters.names import pattern_of
    from adapterctl.operations.reworking.reduction import overall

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
        ranks, whole = rank_range([m.rank for m in modules if m.rank]), overall(modules)
        worst = max(module.error for module in modules)
        rows.append((pattern, len(modules), ranks, f"{whole.kept:.1%}", f"{whole.error:.1%}", f"{worst:.1%}"))
    screen.table(("module", "count", "rank", "kept", "error", "worst"), rows)
    module = max(report.modules, key=lambda module: module.error)
    screen.field("kept", f"{report.kept:.1%} of the squared norm")
    screen.field("error", f"{report.error:.1%} of the norm (worst: {module.module}, {module.error:.1%})")


def show_left_out(left_out: Mapping[str, str], screen: Screen) -> None:
    for text in first_few([f"{name} ({why})" for name, why in left_out.items()]):
        screen.field("left out", text)


def show_reworked(report: ReworkReport, screen: Screen) -> None:
    ranks = rank_range([module.rank for module in report.modules if module.rank])
    screen.field(
        "result", f"{counted(len(report.modules), 'module')}, rank {ranks}, {report.dialect} dialect"
    )
    screen.field("whole", ", ".join(first_few(report.saved_whole, 3)))
    show_fit(report, screen)
    show_left_out(report.left_out, screen)
    screen.written(report)

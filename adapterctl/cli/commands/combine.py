"""Make one adapter from several, without a base.

Each module's rank is the sum of its ranks in the inputs, unless --rank or --keep lowers it. --method mean
also averages whole models.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from adapterctl.cli import ranks as fit
from adapterctl.cli.screen import Screen
from adapterctl.text import counted

if TYPE_CHECKING:
    from adapterctl.commands.combine.run import CombineReport

COMMON_FLAGS = ("output", "method", "last", "rank")
EXAMPLES = (
    "style:0.7 facts -o both",
    "run --last 3 --method mean -o average",
    "helpful toxic:-1 --rank 16 -o cleaned",
    "math code chat --method ties --density 0.3 --rank 32 -o all-three",
)


def show(report: CombineReport, screen: Screen) -> None:
    settings = {"density": report.density, "seed": report.seed}
    screen.field(
        "method", ", ".join([report.method, *(f"{k} {v}" for k, v in settings.items() if v is not None)])
    )
    if report.content == "model":
        for model in report.adapters:
            screen.field("model", f"{model.weight:.3g} × {model.path}")
        screen.field("result", counted(len(report.saved_whole), "tensor"))
        screen.written(report)
        return
    for adapter in report.adapters:
        screen.field("adapter", f"{adapter.weight:g} × {adapter.path} ({counted(adapter.modules, 'module')})")
    fit.show_reworked(report, screen)

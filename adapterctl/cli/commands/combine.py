from __future__ import annotations

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

import adapterctl
from adapterctl.cli import options
from adapterctl.cli.options import flag
from adapterctl.cli.render import fit
from adapterctl.cli.render.screen import Screen
from adapterctl.errors import counted

if TYPE_CHECKING:
    from adapterctl.operations.combine.run import CombineReport

EXAMPLES = (
    "style:0.7 facts -o both",
    "helpful toxic:-1 --rank 16 -o cleaned",
    "math code chat --method ties --density 0.3 --rank 32 -o all-three",
)


class Method(StrEnum):
    sum = "sum"
    ties = "ties"
    dare = "dare"


def command(
    adapters: Annotated[
        list[str], Argument(metavar="ADAPTER[:W]...", help="Adapters of one base; W weights one.")
    ],
    output: options.Output,
    method: Annotated[
        Method, flag("--method", help="How the updates are joined; sum is exact.")
    ] = Method.sum,
    rank: fit.Rank = None,
    keep: fit.Keep = None,
    density: Annotated[
        float | None,
        flag(
            "--density",
            metavar="SHARE",
            help="The entries that ties and dare keep of each update; 0.5 by default.",
        ),
    ] = None,
    seed: Annotated[int | None, flag("--seed", metavar="N", help="For dare's draws; 0 by default.")] = None,
    to: fit.To = None,
    revision: options.Revision = None,
    adapter_name: options.AdapterName = None,
    alpha: options.Alpha = None,
    config: options.Config = None,
    ignore_field: options.IgnoreField = None,
    include: options.Include = None,
    exclude: options.Exclude = None,
    dtype: options.Dtype = None,
    jobs: options.Jobs = None,
    force: options.Force = False,
    dry_run: options.DryRun = False,
    distributed: bool = False,
) -> Any:
    """Make one adapter from several, without a base.

    Each module's rank is the sum of the inputs', unless --rank or --keep lowers it.
    """
    return adapterctl.combine(**locals())


def show(report: CombineReport, screen: Screen) -> None:
    settings = {"density": report.density, "seed": report.seed}
    screen.field(
        "method", ", ".join([report.method, *(f"{k} {v}" for k, v in settings.items() if v is not None)])
    )
    for adapter in report.adapters:
        screen.field("adapter", f"{adapter.weight:g} × {adapter.path} ({counted(adapter.modules, 'module')})")
    fit.show_reworked(report, screen)

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

import adapterctl
from adapterctl.cli import options
from adapterctl.cli.render import fit
from adapterctl.cli.render.screen import Screen

if TYPE_CHECKING:
    from adapterctl.operations.resize.run import ResizeReport

EXAMPLES = ("adapter --rank 8 -o small", "style.safetensors --keep 0.95 -o style-small.safetensors")


def command(
    adapter: Annotated[str, Argument(metavar="ADAPTER", help="A folder, a file or a Hub id.")],
    output: options.Output,
    rank: fit.Rank = None,
    keep: fit.Keep = None,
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
    """Lower an adapter's rank, losing as little as is possible.

    Pass --rank or --keep. The error is reported for each module.
    """
    return adapterctl.resize(**locals())


def show(report: ResizeReport, screen: Screen) -> None:
    screen.field("adapter", f"{report.adapter} (rank {fit.rank_range(report.ranks_before)})")
    fit.show_reworked(report, screen)

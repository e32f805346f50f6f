from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

import adapterctl
from adapterctl.cli import options
from adapterctl.cli.options import flag
from adapterctl.cli.render.screen import Screen
from adapterctl.errors import first_few

if TYPE_CHECKING:
    from adapterctl.operations.diff.report import DiffReport

EXAMPLES = (
    "run/checkpoint-400 run/checkpoint-500",
    "merged other-merge --atol 1e-3",
    "adapter kohya.safetensors",
)
_ROWS = 20


def command(
    a: Annotated[str, Argument(metavar="A", help="A model or an adapter, in any supported form.")],
    b: Annotated[str, Argument(metavar="B", help="Another.")],
    atol: Annotated[
        float, flag("--atol", metavar="X", help="The absolute difference allowed; 0 by default.")
    ] = 0.0,
    rtol: Annotated[
        float | None,
        flag(
            "--rtol",
            metavar="X",
            help="The difference allowed relative to B: 0 for models, 1e-6 for adapters.",
        ),
    ] = None,
    revision: options.Revision = None,
    adapter_name: options.AdapterName = None,
    alpha: options.Alpha = None,
    config: options.Config = None,
    ignore_field: options.IgnoreField = None,
    include: options.Include = None,
    exclude: options.Exclude = None,
    jobs: options.ReadingJobs = None,
) -> Any:
    """Compare two models by their tensors, or two adapters by their effect.

    Exits 3 if they differ beyond the tolerances.
    """
    return adapterctl.diff(**locals())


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
        cells = [(c.name, _short(c.largest), _short(c.relative), c.cause or "") for c in changed]
        screen.table(("tensor", "largest", "relative", ""), cells[:_ROWS])
    if max(len(updates), len(changed)) > _ROWS:
        screen.line(f"These are the {_ROWS} that differ most; --json lists all.")


def _short(number: float | None) -> str | None:
    return None if number is None else f"{number:.3g}"

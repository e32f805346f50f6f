"""`resize`: the same adapter at a lower rank."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from adapterctl.adapters.selection import Selection
from adapterctl.compute.mixing import Method
from adapterctl.containers.opening import Source
from adapterctl.errors import UnsupportedError, UsageError, first_few
from adapterctl.execution.destination import Destination
from adapterctl.operations.command import operation
from adapterctl.operations.inputs import Names, open_adapter, read_options
from adapterctl.operations.reworking.job import ReworkJob, ReworkReport, fuse_as_stored, usable
from adapterctl.operations.reworking.reduction import goal_of
from adapterctl.tensors.dtypes import output_dtype


@dataclass(kw_only=True)
class ResizeReport(ReworkReport):
    adapter: str
    ranks_before: list[int] = field(default_factory=list)


@operation
def resize(
    adapter: Source,
    *,
    output: Source,
    rank: int | None = None,
    keep: float | None = None,
    to: str | None = None,
    revision: str | None = None,
    adapter_name: str | None = None,
    alpha: float | None = None,
    config: Source | None = None,
    ignore_field: Names = (),
    include: Names = (),
    exclude: Names = (),
    dtype: str | None = None,
    jobs: int | None = None,
    force: bool = False,
    dry_run: bool = False,
    distributed: bool = False,
) -> ResizeReport:
    """Write the closest adapter of at most `rank`, or the smallest that keeps `keep` of each update."""
    destination = Destination(output, force, dry_run, jobs, distributed=distributed)
    goal, stored_as = goal_of(rank, keep), output_dtype(dtype)
    if goal is None:
        raise UsageError("resize needs a size", hint="Pass --rank R, or --keep 0.95.")
    selection = Selection(include, exclude)
    read = open_adapter(adapter, read_options(adapter_name, alpha, config, ignore_field), revision, selection)
    selection.require_all_used()
    report = ResizeReport(adapter=read.label)
    (read,) = fuse_as_stored([usable(read, report)], to)

    factored = {name: u for name, u in read.updates.items() if u.core and u.core.is_resizable}
    if not factored:
        raise UnsupportedError(
            f"{read.label} has no rank to lower: it is {read.method}", hint="Use it as it is."
        )
    report.ranks_before = sorted({update.rank for update in factored.values() if update.rank})
    if not all(update.is_additive for update in factored.values()):
        report.notes.append("DoRA's magnitudes are kept, and the error is that of the low-rank part")
    if read.method in ("LOHA", "LOKR"):
        report.notes.append(f"the result is a LoRA, as {read.method}'s own form has no closest smaller one")
    if passed := [name for name in read.updates if name not in factored]:
        report.notes.append(
            f"kept as they are, since they have no rank to lower: {', '.join(first_few(passed, 2))}"
        )
    job = ReworkJob([read], Method(), goal, destination, stored_as, to)
    job.run(replace(read), {name: [(update, 1.0)] for name, update in factored.items()}, report)
    return report

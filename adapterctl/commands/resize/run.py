"""`resize`: the same adapter at a lower rank."""

from __future__ import annotations

from dataclasses import replace

from adapterctl.commands.command import command
from adapterctl.commands.inputs import make_read_options, make_selection, open_adapter
from adapterctl.commands.output import make_destination
from adapterctl.commands.resize.options import ResizeOptions
from adapterctl.commands.resize.report import ResizeReport
from adapterctl.commands.reworking.job import ReworkJob, fuse_as_stored, take_factors
from adapterctl.commands.reworking.reduction import make_goal
from adapterctl.compute.mixing import Method
from adapterctl.errors import Code, UnsupportedError
from adapterctl.errors.findings import note
from adapterctl.tensors.dtypes import parse_output_dtype
from adapterctl.text import first_few


@command(ResizeOptions)
def resize(options: ResizeOptions) -> ResizeReport:
    """Write the closest adapter of at most `rank`, or the smallest that keeps `keep` of each update."""
    destination, dtype = make_destination(options), parse_output_dtype(options.dtype)
    selection = make_selection(options)
    read = open_adapter(options.adapter, make_read_options(options), options.revision, selection)
    selection.require_all_used()
    read, taken = take_factors(read)
    report = ResizeReport(adapter=read.label).including(taken)
    (read,) = fuse_as_stored([read], options.to)

    factored = {name: u for name, u in read.updates.items() if u.core and u.core.is_resizable}
    if not factored:
        raise UnsupportedError(
            f"{read.label} has no rank to lower: it is {read.method}", hint="Use it as it is."
        )
    report.ranks_before = sorted({update.rank for update in factored.values() if update.rank})
    if not all(update.is_additive for update in factored.values()):
        note(Code.KEPT_AS_IS, "DoRA's magnitudes are kept, and the error is that of the low-rank part")
    if read.method in ("LOHA", "LOKR"):
        note(
            Code.KIND_CHANGED, f"the result is a LoRA, as {read.method}'s own form has no closest smaller one"
        )
    if passed := [name for name in read.updates if name not in factored]:
        note(
            Code.KEPT_AS_IS,
            f"kept as they are, since they have no rank to lower: {', '.join(first_few(passed, 2))}",
        )
    job = ReworkJob([read], Method(), make_goal(options), destination, dtype, options.to)
    return report.including(
        job.run(replace(read), {name: [(update, 1.0)] for name, update in factored.items()})
    )

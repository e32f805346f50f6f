"""`resize`: the same adapter at a lower rank."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.update import Update
from adapterctl.commands.command import command
from adapterctl.commands.inputs import make_read_options, make_selection, open_adapter, require_diffusion
from adapterctl.commands.library import LibraryReport, write_each
from adapterctl.commands.output import make_destination, refuse_gguf, write_output
from adapterctl.commands.ranks import ReworkReport
from adapterctl.commands.resize.options import ResizeOptions
from adapterctl.containers.sources import list_library, spell_path
from adapterctl.errors import Code, UnsupportedError
from adapterctl.errors.findings import note
from adapterctl.surgery.factorise import (
    FactorSettings,
    choose_factor_dtype,
    choose_output_dialect,
    factorise,
    fuse_as_stored,
    plan_factors,
    take_factors,
)
from adapterctl.tensors.dtypes import parse_output_dtype
from adapterctl.text import first_few


@dataclass(kw_only=True)
class ResizeReport(ReworkReport, LibraryReport):
    adapter: str
    """The input's path or Hub id."""
    ranks_before: list[int] = field(default_factory=list)
    """The different ranks that the input's modules have."""


@command(ResizeOptions)
def resize(options: ResizeOptions) -> ResizeReport:
    """Write the closest adapter of at most `rank`, or the smallest that keeps `keep` of each update."""
    if members := list_library(options.adapter, options.revision):
        report = ResizeReport(adapter=spell_path(options.adapter))
        return write_each(
            report, members, options, lambda **paths: _resize_one(replace(options, **paths)), "adapter"
        )
    return _resize_one(options)


def _resize_one(options: ResizeOptions) -> ResizeReport:
    destination, dtype = make_destination(options), parse_output_dtype(options.dtype)
    selection = make_selection(options)
    read = open_adapter(options.adapter, make_read_options(options), options.revision, selection)
    selection.require_all_used()
    (read,) = fuse_as_stored([take_factors(read)], options.to)
    factored = {name: u for name, u in read.updates.items() if u.core and u.core.is_resizable}
    if not factored:
        labels = " and ".join(sorted({update.label for update in read.updates.values()}))
        kind = labels if labels and read.method == "LORA" else read.method
        raise UnsupportedError(f"{read.label} has no rank to lower: it is {kind}", hint="Use it as it is.")
    _note_limits(read, factored)
    refuse_gguf(destination)
    destination.check_early([read.checkpoint])
    report = ResizeReport(
        adapter=read.label,
        ranks_before=sorted({update.rank for update in factored.values() if update.rank}),
        dialect=choose_output_dialect(read, options.to),
        saved_whole=list(read.saved),
        left_out=read.skipped,
    )
    require_diffusion(options, [read])
    result, terms = replace(read), {name: [(update, 1.0)] for name, update in factored.items()}
    settings = FactorSettings(options.goal, dtype=dtype or choose_factor_dtype([read]))
    with factorise(result, terms, settings, destination) as fits:
        report.add_fits(fits)
        return write_output(
            report, plan_factors(result, [read], options.to, dtype, destination.is_file), destination
        )


def _note_limits(read: Adapter, factored: dict[str, Update]) -> None:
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

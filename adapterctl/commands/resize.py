"""`resize`: the same adapter at a lower rank."""

from dataclasses import dataclass, field, replace
from typing import Annotated

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.update import Update
from adapterctl.commands.command import command
from adapterctl.commands.inputs import make_reader
from adapterctl.commands.options import Flag
from adapterctl.commands.output import LibraryReport, write_each
from adapterctl.commands.ranks import ReworkOptions, ReworkReport, write_reworked
from adapterctl.compute.mixing import Method
from adapterctl.containers.checkpoint import Source
from adapterctl.containers.sources import list_library, spell_path
from adapterctl.errors import Code, UnsupportedError, UsageError
from adapterctl.errors.findings import note
from adapterctl.surgery.factorise import fuse_as_stored, take_factors
from adapterctl.text import first_few


@dataclass(frozen=True)
class ResizeOptions(ReworkOptions):
    adapter: Annotated[Source, Flag("An adapter, or a folder of LoRA files.", "ADAPTER")]

    def validate(self) -> None:
        super().validate()
        if not self.goal:
            raise UsageError("resize needs a size", hint="Pass --rank R, or --keep 0.95.")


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
        return write_each(report, members, options, _resize_one, "adapter")
    return _resize_one(options)


def _resize_one(options: ResizeOptions) -> ResizeReport:
    reader = make_reader(options)
    read = reader.open_adapter(options.adapter)
    reader.selection.require_all_used()
    (read,) = fuse_as_stored([take_factors(read)], options.to)
    factored = {name: u for name, u in read.updates.items() if u.core and u.core.is_resizable}
    if not factored:
        labels = " and ".join(sorted({update.label for update in read.updates.values()}))
        kind = labels if labels and read.method == "LORA" else read.method
        raise UnsupportedError(f"{read.label} has no rank to lower: it is {kind}", hint="Use it as it is.")
    _note_limits(read, factored)
    ranks = sorted({update.rank for update in factored.values() if update.rank})
    report = ResizeReport(adapter=read.label, ranks_before=ranks, left_out=read.skipped)
    terms = {name: [(update, 1.0)] for name, update in factored.items()}
    return write_reworked(report, replace(read), terms, [read], options, Method())


def _note_limits(read: Adapter, factored: dict[str, Update]) -> None:
    if not all(update.is_additive for update in factored.values()):
        note(Code.KEPT_AS_IS, "DoRA's magnitudes are kept, and the error is that of the low-rank part")
    if read.method in ("LOHA", "LOKR"):
        note(Code.KIND_CHANGED, f"the result is a LoRA, because {read.method} has no closest smaller form")
    if passed := [name for name in read.updates if name not in factored]:
        note(Code.KEPT_AS_IS, f"these have no rank to lower, and are kept: {', '.join(first_few(passed, 2))}")

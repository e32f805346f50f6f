"""The last step of every command that writes."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

from adapterctl.commands.options import WriterOptions, list_input_paths
from adapterctl.commands.report import WriteReport
from adapterctl.containers.sources import spell_path
from adapterctl.errors import Code, UsageError
from adapterctl.errors.findings import warn
from adapterctl.execution.destination import Destination
from adapterctl.execution.runner import Outcome, execute
from adapterctl.plan.plan import Plan

Written = TypeVar("Written", bound=WriteReport)


def make_destination(options: WriterOptions, device: str = "cpu") -> Destination:
    config = getattr(options, "config", None)
    return Destination(
        options.output,
        options.force,
        options.dry_run,
        options.jobs,
        device,
        options.distributed,
        named=tuple(list_input_paths(options.describe(), vars(options))),
        config=None if config is None else spell_path(config),
    )


def refuse_gguf(
    destination: Destination, hint: str = "Convert the result with `remap-keys --to gguf`."
) -> None:
    """Only `merge` and `remap-keys` know the names and the layout that llama.cpp needs."""
    if destination.label.lower().endswith(".gguf"):
        raise UsageError(f"{destination.label} names a GGUF file, which this command cannot write", hint=hint)


def write_output(report: Written, plan: Plan, destination: Destination) -> Written:
    """Run `plan`, and complete `report` with what was written."""
    return describe_output(report, plan, destination, execute(plan, destination))


def describe_output(report: Written, plan: Plan, destination: Destination, outcome: Outcome) -> Written:
    for checkpoint in plan.inputs:
        if checkpoint.folder and checkpoint.folder.caveat:
            warn(Code.PARTIAL_CACHE, checkpoint.folder.caveat)
    return replace(
        report,
        output=destination.label,
        dry_run=destination.dry_run,
        files=outcome.files,
        bytes_written=outcome.size,
        replaced_paths=[*report.replaced_paths, *outcome.replaced],
        copied_files=list(plan.carried),
        left_out_files=plan.left_out_files,
        left_out_header=plan.left_out_header,
    )

"""The last step of every command that writes: one output, or one for each file in a folder of LoRAs."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePath, PurePosixPath
from typing import Any, TypeVar

from adapterctl.commands.command import WriteReport, reading_files
from adapterctl.commands.options import WriterOptions, list_input_paths
from adapterctl.containers.sources import Located, spell_path
from adapterctl.dialects.registry import DIALECTS
from adapterctl.errors import AdapterctlError, Code, UsageError
from adapterctl.errors.findings import convert_error, keep_log, log, warn
from adapterctl.execution.destination import Destination
from adapterctl.execution.runner import Outcome, execute
from adapterctl.plan.plan import Plan, parse_size
from adapterctl.tensors import parse_output_dtype
from adapterctl.text import counted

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
        parse_output_dtype(getattr(options, "dtype", None)),
        parse_size(getattr(options, "max_shard_size", None)),
        named=tuple(list_input_paths(options.describe(), vars(options))),
        config=None if config is None else spell_path(config),
    )


def refuse_gguf(
    destination: Destination, hint: str = "Convert the result with `remap-keys --to gguf`."
) -> None:
    """Only `merge` and `remap-keys` know the names and the layout that llama.cpp needs."""
    if destination.is_gguf:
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


@dataclass
class Member:
    path: str
    """Where it was read from."""
    output: str | None
    """Where it was written. It is null if it failed, and a finding says why."""


@dataclass(kw_only=True)
class LibraryReport(WriteReport):
    members: list[Member] = field(default_factory=list)
    """For a folder of LoRA files, what became of each."""

    @property
    def ok(self) -> bool:
        return all(member.output for member in self.members)


Library = TypeVar("Library", bound=LibraryReport)
Given = TypeVar("Given", bound=WriterOptions)


def write_each(
    report: Library,
    members: Mapping[str, Located],
    options: Given,
    write: Callable[[Given], WriteReport],
    keyword: str,
) -> Library:
    """Call `write` with each member as `keyword`, and its own `output`. One that fails stops no other."""
    destination, source = make_destination(options), spell_path(getattr(options, keyword))
    pairs = [(destination.label, source), *((spell_path(one), destination.label) for one in members.values())]
    if destination.is_file or any(_resolve(inner).is_relative_to(_resolve(outer)) for inner, outer in pairs):
        raise UsageError(
            f"{source} holds {counted(len(members), 'LoRA')}, and each gets a file of its own in the output",
            hint="Name a folder apart from them with -o, or name one of its files.",
        )
    to = DIALECTS.get(getattr(options, "to", None) or "")
    suffix = "" if to and to.needs_folder else (to and to.own_suffix) or ".safetensors"
    report = replace(report, output=destination.label, dry_run=destination.dry_run)
    names: set[str] = set()
    for path, member in members.items():
        name = str(PurePosixPath(path).with_suffix(suffix)) if member.name else path
        name = path + suffix if name in names or (name != path and name in members) else name
        names.add(name)
        label, output = spell_path(member), f"{destination.label.rstrip('/')}/{name}"
        paths: dict[str, Any] = {keyword: member, "output": output}
        with keep_log() as findings:
            try:
                with reading_files():
                    written = write(replace(options, **paths))
                report.files.append(name)
                report.bytes_written += written.bytes_written
                report.replaced_paths += written.replaced_paths
            except AdapterctlError as error:
                findings[:] = [convert_error(label, error)]
        for finding in findings:
            finding.path = finding.path or label
        log(findings)
        report.members.append(Member(label, output if name in report.files else None))
    return report


def _resolve(label: str) -> PurePath:
    return PurePath(label if "://" in label else os.path.realpath(os.path.expanduser(label)))

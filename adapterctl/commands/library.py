"""A writer's run over a folder of LoRA files, with one output for each."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePath, PurePosixPath
from typing import Any, TypeVar

from adapterctl.commands.command import reading_files
from adapterctl.commands.options import WriterOptions
from adapterctl.commands.output import make_destination
from adapterctl.commands.report import WriteReport
from adapterctl.containers.sources import Located, spell_path
from adapterctl.dialects.registry import DIALECTS
from adapterctl.errors import AdapterctlError, UsageError
from adapterctl.errors.findings import convert_error, keep_log, log
from adapterctl.text import counted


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

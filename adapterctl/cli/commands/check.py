from __future__ import annotations

from collections import Counter
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

import adapterctl
from adapterctl.cli import options
from adapterctl.cli.options import flag
from adapterctl.cli.render.annotations import annotate
from adapterctl.cli.render.screen import Screen
from adapterctl.errors import counted

if TYPE_CHECKING:
    from adapterctl.operations.check.run import CheckReport

EXAMPLES = ("run", "adapter --base ./llama --for vllm --strict", "adapter --base ./llama --merged merged")


class Runtime(StrEnum):
    peft = "peft"
    vllm = "vllm"
    llama_cpp = "llama.cpp"


def command(
    paths: Annotated[
        list[str],
        Argument(metavar="PATH...", help="Adapters, or run folders with their checkpoint-* folders."),
    ],
    base: options.Base = None,
    merged: Annotated[
        str | None,
        flag("--merged", metavar="PATH", help="Audit this merge of all the adapters (PATH:W weights one)."),
    ] = None,
    residual_base: options.ResidualBase = False,
    for_: Annotated[Runtime | None, flag("--for", help="Also apply this runtime's rules.")] = None,
    strict: Annotated[bool, flag("--strict", help="Fail on warnings too.")] = False,
    headers_only: Annotated[bool, flag("--headers-only", help="Read no tensor values.")] = False,
    revision: options.Revision = None,
    adapter_name: options.AdapterName = None,
    alpha: options.Alpha = None,
    config: options.Config = None,
    ignore_field: options.IgnoreField = None,
    jobs: options.ReadingJobs = None,
) -> Any:
    """Find everything that would make an adapter fail or do nothing.

    Exits 3 on errors. Each finding has a stable code and, where one exists, the command that repairs it.
    """
    report = adapterctl.check(**locals())
    annotate(report.findings)
    return report


def show(report: CheckReport, screen: Screen) -> None:
    for entry in report.checked:
        facts = [counted(entry.modules, "module")]
        if entry.bound is not None:
            facts = [f"{entry.bound:,} of {facts[0]} found in the base"]
        if entry.max_lora_rank:
            facts.append(f"--max-lora-rank {entry.max_lora_rank}")
        screen.field("checked", f"{entry.path}{f' [{entry.name}]' if entry.name else ''}: {', '.join(facts)}")
    if report.weights is not None:
        once = sum(weight.verdict == "once" for weight in report.weights)
        screen.field(
            "merged", f"{once:,} of {counted(len(report.weights), 'updated tensor')} hold the update once"
        )
    screen.notes(report)
    for finding in report.findings:
        screen.line()
        screen.finding(finding)
    if report.findings:
        screen.line()
    severities = Counter(finding.severity for finding in report.findings)
    counts = ", ".join(counted(severities[name], name) for name in ("error", "warning"))
    screen.field("passed" if report.ok else "failed", counts)

"""Find everything that would make an adapter fail or do nothing.

The exit status is 3 if there is an error. Each finding has a stable code and, where one exists, the command
that repairs it. A whole model is checked on its own: its index, config, tokenizer and values.
"""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import adapterctl
from adapterctl.cli.screen import Screen, annotate
from adapterctl.text import counted

if TYPE_CHECKING:
    from adapterctl.commands.check.report import CheckReport

EXAMPLES = (
    "run",
    "adapter --base ./llama --for vllm --strict",
    "adapter --base ./llama --merged merged --run",
    "merged",
)


def run(**flags: Any) -> CheckReport:
    report = adapterctl.check(**flags)
    annotate(finding for finding in report.findings if finding.path)
    return report


def show(report: CheckReport, screen: Screen) -> None:
    for entry in report.checked:
        facts = [counted(entry.modules, "module")]
        if entry.tensors is not None:
            facts = [f"a whole model of {counted(entry.tensors, 'tensor')}"]
        if entry.bound is not None:
            facts = [f"{entry.bound:,} of {facts[0]} found in the base"]
        elif entry.modules:
            facts.append("no base was used; --base checks names and shapes too")
        if entry.max_lora_rank:
            facts.append(f"--max-lora-rank {entry.max_lora_rank}")
        screen.field("checked", f"{entry.path}{f' [{entry.name}]' if entry.name else ''}: {', '.join(facts)}")
    if report.weights is not None:
        once = sum(weight.verdict == "once" for weight in report.weights)
        screen.field(
            "merged", f"{once:,} of {counted(len(report.weights), 'updated tensor')} hold the update once"
        )
    if outputs := report.run:
        kept = "nothing was learned that these prompts show"
        if outputs.kept is not None:
            kept = f"the merged model keeps {int(outputs.kept * 1000) / 1000:.1%} of what was learned"
        screen.field("outputs", f"{kept} (KL {outputs.kl:.2g}; the base's is {outputs.base_kl:.2g})")
        choice = "label" if outputs.same_stops is None else "token"
        screen.field(
            "", f"same best {choice} at {outputs.top1:.1%} of {counted(outputs.positions, 'position')}"
        )
        if outputs.same_stops is not None:
            screen.field("", f"same stop on {outputs.same_stops} of {counted(outputs.prompts, 'prompt')}")
    if screen.findings(report.findings):
        screen.line()
    severities = Counter(finding.severity for finding in report.findings)
    counts = ", ".join(counted(severities[name], name) for name in ("error", "warning"))
    screen.field("passed" if report.ok else "failed", counts)

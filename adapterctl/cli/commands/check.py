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
    from adapterctl.commands.check.report import CheckReport, RunComparison

COMMON_FLAGS = ("base", "merged", "run", "prompts", "for_", "strict")
EXAMPLES = (
    "run",
    "adapter --base ./llama --for vllm --strict",
    "adapter --base ./llama --merged merged --run",
    "run --run --prompts eval.jsonl",
    "merged",
)


def run(**flags: Any) -> CheckReport:
    report = adapterctl.check(**flags)
    annotate(finding for finding in report.findings if finding.path)
    return report


def show(report: CheckReport, screen: Screen) -> None:
    for entry in (entry for entry in report.checked if entry.loss is None):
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
    if report.run:
        _show_run(report, report.run, screen)
    if screen.findings(report.findings):
        screen.line()
    severities = Counter(finding.severity for finding in report.findings)
    counts = ", ".join(counted(severities[name], name) for name in ("error", "warning"))
    screen.field("passed" if report.ok else "failed", counts)


def _show_run(report: CheckReport, run: RunComparison, screen: Screen) -> None:
    if scored := [row for row in report.checked if row.loss is not None]:
        rows = [(row.path, f"{row.loss:.4f}", "best" * row.best) for row in scored]
        screen.table(("checkpoint", "loss", ""), [("the base", f"{run.base_loss:.4f}", ""), *rows])
    if run.kl is not None:
        kept = "these prompts do not show what was learned"
        if run.kept is not None:
            kept = f"the merged model keeps {int(run.kept * 1000) / 1000:.1%} of what was learned"
        screen.field("outputs", f"{kept} (KL {run.kl:.2g}; the base's is {run.base_kl:.2g})")
    if run.top1 is not None:
        choice = "token" if run.answers else "label"
        screen.field("", f"same best {choice} at {run.top1:.1%} of {counted(run.positions or 0, 'position')}")
    if run.loss is not None:
        others = f"{run.trained_loss:.3f} for the adapter and {run.base_loss:.3f} for the base"
        screen.field("loss", f"{run.loss:.3f}, against {others}")
    shown = [
        (a.prompt, *((a.trained, a.trained_ends) if a.merged is None else (a.merged, a.merged_ends)))
        for a in run.answers
    ]
    screen.field("answers", shown and f"{sum(bool(ends) for _, _, ends in shown)} of {len(shown)} end")
    for prompt, answer, _ in shown[:3]:
        screen.field("", f"> {_shorten(prompt, 50)}   {_shorten(answer, 100)}")


def _shorten(text: str, width: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= width else text[: width - 1] + "…"

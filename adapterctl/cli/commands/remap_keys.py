"""Repair or rename an adapter's keys, or convert it for another loader.

Without a rule, it removes the names that training wrappers added, and writes a standard PEFT adapter. With
--base, the keys become the names that this model's modules have once it is loaded.
"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from adapterctl.cli.screen import Screen
from adapterctl.text import counted, first_few

if TYPE_CHECKING:
    from adapterctl.commands.remap_keys.run import Remapped, RemapReport

COMMON_FLAGS = ("output", "base", "to", "rename", "dry_run")
EXAMPLES = (
    "run/checkpoint-500 -o adapter",
    "adapter --base ./llava -o served",
    "model --strip-prefix module --rename 'ffn=mlp' -o renamed --dry-run",
    "adapter --to kohya -o style.safetensors",
    "adapter --base ./llama -o adapter.gguf",
)


def show(report: RemapReport, screen: Screen) -> None:
    for entry in report.inputs:
        _show_entry(entry, screen, in_full=report.dry_run)
    screen.written(report)


def _show_entry(entry: Remapped, screen: Screen, in_full: bool) -> None:
    def some(lines: list[str]) -> list[str]:
        return lines if in_full else first_few(lines, 3)

    dialects = " to ".join(dict.fromkeys(name or "model" for name in (entry.dialect, entry.to)))
    screen.field("source", f"{entry.path} ({dialects})")
    screen.field("base", entry.base)
    screen.field("renamed", f"{entry.renamed:,} of {counted(entry.tensors_read, 'tensor')}")
    for line in some(
        [f"{c.old} → {c.new}" + (f"  ({c.count})" if c.count > 1 else "") for c in entry.changes]
    ):
        screen.field("", line)
    screen.field("computed", entry.recomputed and counted(entry.recomputed, "tensor"))
    if entry.config_changes and not in_full:
        screen.field("config", ", ".join(change.field for change in entry.config_changes))
    for change in entry.config_changes if in_full else ():
        screen.field("config", f"{change.field}: {_abbreviate(change.old)} → {_abbreviate(change.new)}")
    for line in some([f"{name} ({why})" for name, why in entry.left_out.items()]):
        screen.field("left out", line)


def _abbreviate(value: Any) -> str:
    if isinstance(value, (list, dict)) and len(value) > 8:
        return f"{len(value)} entries"
    return json.dumps(value, ensure_ascii=False)

"""Put a learned prefix or prompt together with its base.

The tensors tell how long the prefix is and whether it has a projection. Its width is checked against the
base.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from adapterctl.cli.screen import Screen
from adapterctl.text import counted

if TYPE_CHECKING:
    from adapterctl.commands.load_prefix.run import LoadPrefixReport

COMMON_FLAGS = ("output", "base", "to", "prompt")
EXAMPLES = (
    "run/checkpoint-3000 --base ./chatglm3-6b -o deploy",
    "run/checkpoint-3000 --base ./chatglm3-6b --to peft -o prefix",
    "prefix --base ./llama --prompt 'Once upon a time'",
)


def show(report: LoadPrefixReport, screen: Screen) -> None:
    origin = " (from the checkpoint's config)" if report.base_from_config else ""
    screen.field("base", report.base + origin)
    projection = ""
    if report.projection:
        projection = ", projection folded" if report.folded else ", projection"
    size = f"{counted(report.length, 'token')} of {report.width:,} values"
    screen.field("prefix", f"{report.dialect} {report.method}, {size}{projection}")
    if report.copied:
        screen.field(
            "copied", f"{counted(report.copied, 'tensor')}, {counted(len(report.copied_files), 'file')}"
        )
    screen.count_left_out(report.left_out)
    if report.output:
        screen.written(report)
        screen.line("Load it with:")
        for line in report.load_with:
            screen.line(f"  {line}")
    else:
        screen.notes(report)
    if report.generation is not None:
        screen.line("The model writes:")
        for line in report.generation.splitlines() or ["(nothing)"]:
            screen.line(f"  {line}")

"""Split a vision-language fine-tune into an adapter and vit.safetensors, or join the two.

The base is optional. If you pass it, every name is checked against it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from adapterctl.cli.screen import Screen
from adapterctl.text import counted, first_few

if TYPE_CHECKING:
    from adapterctl.commands.split_vit.run import PartSize, SplitReport

COMMON_FLAGS = ("output", "join", "base")
EXAMPLES = (
    "run/checkpoint-500 -o split",
    "model --vision-prefix encoder --aligner-prefix bridge -o split",
    "split --join -o adapter",
)


def show(report: SplitReport, screen: Screen) -> None:
    screen.field("language", _describe_size(report.language))
    for label, part in (("tower", report.tower), ("aligner", report.aligner)):
        found = f"{', '.join(part.prefixes)} (from {report.prefixes_from})"
        screen.field(label, f"{_describe_size(part)}: {found}" if part.prefixes else "none")
    screen.field("saved", ", ".join(first_few(report.modules_to_save, 3)))
    screen.count_left_out(report.left_out)
    screen.written(report)


def _describe_size(part: PartSize) -> str:
    text = f"{counted(part.parameters, 'parameter')} in {counted(part.tensors, 'tensor')}"
    if part.adapter_parameters:
        text += f", {part.adapter_parameters:,} of them adapter updates"
    return text

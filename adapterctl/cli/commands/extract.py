"""Get a loadable adapter out of a checkpoint, its shards, or two full models.

With --base and either --rank or --keep, SOURCE is a fully tuned model, and its difference from the base
becomes a LoRA.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from adapterctl.cli import ranks as fit
from adapterctl.cli.screen import Screen, describe_alpha_source, format_ranks
from adapterctl.text import counted, first_few

if TYPE_CHECKING:
    from adapterctl.commands.extract.run import ExtractReport

COMMON_FLAGS = ("output", "base", "rank", "alpha")
EXAMPLES = (
    "run/checkpoint-500 -o adapter",
    "last.ckpt --alpha 32 -o adapter --base-out base",
    "./tuned --base ./llama --rank 32 -o adapter",
)
_FORMATS = {"zero": "DeepSpeed ZeRO shards", "dcp": "torch DCP shards"}


def show(report: ExtractReport, screen: Screen) -> None:
    what = f"{report.source} minus {report.base}" if report.mode == "difference" else report.source
    details = ", ".join(filter(None, [_FORMATS.get(report.format), report.step]))
    screen.field("mode", f"{report.mode}: {what} ({details})" if details else f"{report.mode}: {what}")
    for adapter in report.adapters:
        parts = [counted(adapter.modules, "module")]
        if adapter.ranks:
            parts.append(f"rank {format_ranks(adapter.ranks)}")
        if adapter.alpha_source:
            parts.append(f"alpha {describe_alpha_source(adapter.alpha_source)}")
        if adapter.folder:
            parts.append(f"in {adapter.folder}/")
        name = f"{adapter.name}: " if adapter.name else ""
        screen.field("adapter", name + ", ".join(parts))
        screen.field("whole", ", ".join(first_few(adapter.saved_whole, 3)))
    fit.show_fit(report, screen)
    unused = {"base tensor": report.base_tensors, "training-state tensor": report.training_tensors}
    screen.field("not taken", ", ".join(counted(count, noun) for noun, count in unused.items() if count))
    screen.list_left_out(report.left_out)
    screen.field("base out", report.base_output)
    screen.written(report)

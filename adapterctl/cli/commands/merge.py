"""Fold adapters into their base, and write a complete model.

Without --base, the base is the model that the adapter's config names.
"""

from __future__ import annotations

from pathlib import PurePath
from typing import TYPE_CHECKING

from adapterctl.cli.screen import Screen
from adapterctl.text import as_argument, counted, first_few

if TYPE_CHECKING:
    from adapterctl.commands.merge.run import MergeReport

COMMON_FLAGS = ("output", "base", "checkpoint", "quantize", "dtype", "force")
EXAMPLES = (
    "run --checkpoint best -o merged",
    "style:0.7 facts --base ./llama -o merged --dtype float32",
    "adapter --base llama-q4_k_m.gguf -o tuned.gguf",
    "run --base ./llama -o tuned.gguf --quantize q4_k_m --modelfile Modelfile",
    "qlora --base ./llama --as-quantized nf4 -o merged",
)


def show(report: MergeReport, screen: Screen) -> None:
    for adapter in report.adapters:
        screen.field("adapter", adapter.chosen_as and f"{adapter.path} ({adapter.chosen_as})")
    _show_base(report, screen)
    used, total = (sum(a.applied + a.saved for a in report.adapters), sum(a.tensors for a in report.adapters))
    screen.field(
        "applied", f"{used:,} of {counted(total, 'adapter tensor')}, to {counted(report.updated, 'weight')}"
    )
    screen.field("replaced", report.replaced and counted(report.replaced, "tensor"))
    screen.field("added", ", ".join(first_few(report.added)))
    screen.field("copied", f"{counted(report.copied, 'tensor')}, {counted(len(report.copied_files), 'file')}")
    screen.list_left_out({name: why for a in report.adapters for name, why in a.left_out.items()})
    if (rounding := report.rounding) and rounding.error:
        worst = f"{rounding.worst_tensor.removesuffix('.weight')}, {rounding.worst_error:.1%}"
        drawn = f", stochastic in {counted(rounding.stochastic, 'weight')}," if rounding.stochastic else ""
        how = rounding.dtype + drawn
        screen.field("rounding", f"{how} adds {rounding.error:.1%} noise to the update (worst: {worst})")
        screen.field("survived", f"{min(max(rounding.survived, 0), 1):.0%} of the update")
    screen.written(report, ", with a model card and a receipt" if report.card else ", with a receipt")
    if report.modelfile and not report.dry_run:
        name = as_argument(PurePath(report.output).stem)
        screen.field("next", f"ollama create {name} -f {as_argument(report.modelfile)}")


def _show_base(report: MergeReport, screen: Screen) -> None:
    commit = f" at {report.base_commit[:7]}" if report.base_commit else ""
    origin = " (from adapter_config.json)" if report.base_from_config else ""
    screen.field("base", report.base + commit + origin)
    if report.quantization == "same":
        screen.field("format", report.base_quantization and f"{report.base_quantization}, as in the base")
    elif report.base_quantization:
        text = f"{'sent through' if report.as_quantized else 'from'} {report.base_quantization}"
        if error := report.base_error:
            share = f"about {error.error:.0%}" if error.estimated else f"{error.error:.0%}"
            text += f", which moves the base by {share} of the update's size"
        screen.field("decoded", text)

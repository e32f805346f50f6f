from __future__ import annotations

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

import adapterctl
from adapterctl.cli import options
from adapterctl.cli.options import flag
from adapterctl.cli.render.screen import Screen
from adapterctl.errors import counted, first_few

if TYPE_CHECKING:
    from adapterctl.operations.merge.job import MergeReport

EXAMPLES = (
    "run/checkpoint-500 -o merged",
    "style:0.7 facts --base ./llama -o merged --dtype float32",
    "qlora --base ./llama --as-quantized nf4 -o merged",
)


class Engine(StrEnum):
    auto = "auto"
    stream = "stream"
    model = "model"


class Quantize(StrEnum):
    nf4 = "nf4"
    int8 = "int8"
    fp8 = "fp8"


class AsQuantized(StrEnum):
    nf4 = "nf4"
    fp4 = "fp4"
    int8 = "int8"


def command(
    adapters: Annotated[
        list[str], Argument(metavar="ADAPTER[:W]...", help="Adapters, applied in order; W weights one.")
    ],
    output: options.Output,
    base: options.Base = None,
    dtype: options.Dtype = None,
    quantize: Annotated[Quantize | None, flag("--quantize", help="Write a quantized model.")] = None,
    as_quantized: Annotated[
        AsQuantized | None,
        flag("--as-quantized", help="Quantize and restore the base first, as QLoRA training saw it."),
    ] = None,
    residual_base: options.ResidualBase = False,
    engine: Annotated[
        Engine, flag("--engine", help="stream works tile by tile; model loads the base; auto prefers stream.")
    ] = Engine.auto,
    trust_remote_code: options.TrustRemoteCode = False,
    revision: options.Revision = None,
    adapter_name: options.AdapterName = None,
    alpha: options.Alpha = None,
    config: options.Config = None,
    ignore_field: options.IgnoreField = None,
    include: options.Include = None,
    exclude: options.Exclude = None,
    max_shard_size: options.MaxShardSize = None,
    device: options.Device = "cpu",
    jobs: options.Jobs = None,
    force: options.Force = False,
    dry_run: options.DryRun = False,
    distributed: bool = False,
) -> Any:
    """Fold adapters into their base, and write a complete model.

    The base defaults to the one that the adapter's config names.
    """
    return adapterctl.merge(**locals())


def show(report: MergeReport, screen: Screen) -> None:
    commit = f" at {report.base_commit[:7]}" if report.base_commit else ""
    origin = " (from adapter_config.json)" if report.base_from_config else ""
    screen.field("base", report.base + commit + origin)
    if report.base_quantization:
        text = f"{'sent through' if report.as_quantized else 'from'} {report.base_quantization}"
        if error := report.base_error:
            share = f"{'about ' * error.estimated}{error.error:.0%}"
            text += f", which moves the base by {share} of the update's size"
        screen.field("decoded", text)
    used, total = (sum(a.applied + a.saved for a in report.adapters), sum(a.tensors for a in report.adapters))
    screen.field(
        "applied", f"{used:,} of {counted(total, 'adapter tensor')}, to {counted(report.updated, 'weight')}"
    )
    screen.field("replaced", report.replaced and counted(report.replaced, "tensor"))
    screen.field("added", ", ".join(first_few(report.added)))
    screen.field("copied", f"{counted(report.copied, 'tensor')}, {counted(len(report.copied_files), 'file')}")
    left_out = {name: why for adapter in report.adapters for name, why in adapter.left_out.items()}
    for text in first_few([f"{name} ({why})" for name, why in left_out.items()]):
        screen.field("left out", text)
    if (rounding := report.rounding) and rounding.error:
        worst = f"{rounding.worst_tensor.removesuffix('.weight')}, {rounding.worst_error:.1%}"
        screen.field(
            "rounding", f"{rounding.dtype} adds {rounding.error:.1%} error to the update (worst: {worst})"
        )
    if report.quantization and rounding:
        screen.field("survived", f"{min(max(rounding.survived, 0), 1):.0%} of the update")
    screen.written(report)

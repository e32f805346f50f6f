from __future__ import annotations

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

import adapterctl
from adapterctl.cli import options
from adapterctl.cli.options import flag
from adapterctl.cli.render import fit
from adapterctl.cli.render.screen import Screen
from adapterctl.errors import counted, first_few

if TYPE_CHECKING:
    from adapterctl.operations.extract.report import ExtractReport

EXAMPLES = (
    "run/checkpoint-500 -o adapter",
    "last.ckpt --alpha 32 -o adapter --base-out base",
    "./tuned --base ./llama --rank 32 -o adapter",
)
_FORMATS = {"zero": "DeepSpeed ZeRO shards", "dcp": "torch DCP shards"}


class Bias(StrEnum):
    none = "none"
    all = "all"
    lora_only = "lora_only"


class Embeddings(StrEnum):
    auto = "auto"
    lora = "lora"
    whole = "whole"


def command(
    source: Annotated[
        str, Argument(metavar="SOURCE", help="A training checkpoint, a ZeRO or DCP folder, or a tuned model.")
    ],
    output: options.Output,
    tag: Annotated[
        str | None,
        flag("--tag", metavar="NAME", help="The step to read, if not the one that `latest` names."),
    ] = None,
    bias: Annotated[
        Bias | None, flag("--bias", help="The base's biases to take, if not those that were trained.")
    ] = None,
    base_out: Annotated[
        str | None, flag("--base-out", metavar="DIR", help="Also write the unwrapped base model here.")
    ] = None,
    base: options.Base = None,
    rank: fit.Rank = None,
    keep: fit.Keep = None,
    embeddings: Annotated[
        Embeddings,
        flag(
            "--embeddings",
            help="Factorise a changed embedding and head, or save them whole; auto: whole if tied.",
        ),
    ] = Embeddings.auto,
    revision: options.Revision = None,
    adapter_name: options.AdapterName = None,
    alpha: options.Alpha = None,
    config: options.Config = None,
    ignore_field: options.IgnoreField = None,
    include: options.Include = None,
    exclude: options.Exclude = None,
    dtype: options.Dtype = None,
    max_shard_size: options.MaxShardSize = None,
    jobs: options.Jobs = None,
    force: options.Force = False,
    dry_run: options.DryRun = False,
    distributed: bool = False,
) -> Any:
    """Get a loadable adapter out of a checkpoint, its shards, or two full models.

    With --base and --rank or --keep, SOURCE is a fully tuned model, and the difference is factorised.
    """
    return adapterctl.extract(**locals())


def show(report: ExtractReport, screen: Screen) -> None:
    what = f"{report.source} minus {report.base}" if report.mode == "difference" else report.source
    details = ", ".join(filter(None, [_FORMATS.get(report.format), report.step]))
    screen.field("mode", f"{report.mode}: {what}" + f" ({details})" * bool(details))
    for adapter in report.adapters:
        parts = [
            counted(adapter.modules, "module"),
            f"rank {fit.rank_range(adapter.ranks)}" * bool(adapter.ranks),
        ]
        parts += [(adapter.alpha_source and f"alpha from {adapter.alpha_source}") or ""]
        name = f"{adapter.name}: " if adapter.name else ""
        screen.field(
            "adapter",
            name + ", ".join(filter(None, parts)) + f", in {adapter.folder}/" * bool(adapter.folder),
        )
        screen.field("whole", ", ".join(first_few(adapter.saved_whole, 3)))
    fit.show_fit(report, screen)
    unused = {"base tensor": report.base_tensors, "training-state tensor": report.training_tensors}
    screen.field("not taken", ", ".join(counted(count, noun) for noun, count in unused.items() if count))
    fit.show_left_out(report.left_out, screen)
    screen.field("base out", report.base_output)
    screen.written(report)

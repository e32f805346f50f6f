from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

import adapterctl
from adapterctl.cli import options
from adapterctl.cli.options import flag
from adapterctl.cli.render.screen import Screen
from adapterctl.errors import counted, first_few

if TYPE_CHECKING:
    from adapterctl.operations.split_vit.job import PartSize, SplitReport

EXAMPLES = (
    "run/checkpoint-500 -o split",
    "model --vision-prefix encoder --aligner-prefix bridge -o split",
    "split --join -o adapter",
)


def command(
    source: Annotated[
        str, Argument(metavar="SOURCE", help="A training checkpoint, its shards, an adapter or a model.")
    ],
    output: options.Output,
    join: Annotated[
        bool, flag("--join", help="The reverse: write one PEFT adapter that holds the tower.")
    ] = False,
    vision_prefix: Annotated[
        list[str] | None, flag("--vision-prefix", metavar="PREFIX", help="A tower's module. Repeatable.")
    ] = None,
    aligner_prefix: Annotated[
        list[str] | None, flag("--aligner-prefix", metavar="PREFIX", help="An aligner's module. Repeatable.")
    ] = None,
    base: options.Base = None,
    tag: Annotated[
        str | None,
        flag("--tag", metavar="STEP", help="The step's folder of shards to read.", panel=options.READING),
    ] = None,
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
    """Split a vision-language fine-tune into an adapter and vit.safetensors, or join the two.

    The base is optional. With it, every name is checked.
    """
    return adapterctl.split_vit(**locals())


def show(report: SplitReport, screen: Screen) -> None:
    screen.field("language", _size(report.language))
    for label, part in (("tower", report.tower), ("aligner", report.aligner)):
        found = f"{', '.join(part.prefixes)} (from {report.prefixes_from})"
        screen.field(label, f"{_size(part)}: {found}" if part.prefixes else "none")
    screen.field("saved", ", ".join(first_few(report.modules_to_save, 3)))
    for reason, count in Counter(report.left_out.values()).items():
        screen.field("left out", f"{counted(count, 'tensor')} ({reason})")
    screen.written(report)


def _size(part: PartSize) -> str:
    text = f"{counted(part.parameters, 'parameter')} in {counted(part.tensors, 'tensor')}"
    return text + f", {part.adapter_parameters:,} of them adapter updates" * bool(part.adapter_parameters)

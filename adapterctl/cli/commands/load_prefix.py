from __future__ import annotations

from collections import Counter
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

import adapterctl
from adapterctl.cli import options
from adapterctl.cli.options import flag
from adapterctl.cli.render.screen import Screen
from adapterctl.errors import counted

if TYPE_CHECKING:
    from adapterctl.operations.load_prefix.run import LoadPrefixReport

EXAMPLES = (
    "run/checkpoint-3000 --base ./chatglm3-6b -o deploy",
    "run/checkpoint-3000 --base ./chatglm3-6b --to peft -o prefix",
    "prefix --base ./llama --prompt 'Once upon a time'",
)


class Layout(StrEnum):
    model = "model"
    peft = "peft"


def command(
    checkpoint: Annotated[
        str, Argument(metavar="CHECKPOINT", help="A ChatGLM P-tuning v2 checkpoint, or a PEFT prompt folder.")
    ],
    output: Annotated[
        str | None, flag("-o", "--output", metavar="PATH", help="A new folder.", panel=options.WRITING)
    ] = None,
    base: options.Base = None,
    to: Annotated[
        Layout | None, flag("--to", help="model writes the base with the prefix; peft, an adapter alone.")
    ] = None,
    fold_projection: Annotated[
        bool, flag("--fold-projection", help="Store the MLP's result in place of the MLP.")
    ] = False,
    prompt: Annotated[
        str | None, flag("--prompt", metavar="TEXT", help="Load the model, and print what it writes next.")
    ] = None,
    max_new_tokens: Annotated[
        int,
        flag("--max-new-tokens", metavar="N", help="The most tokens that --prompt writes; 32 by default."),
    ] = 32,
    trust_remote_code: options.TrustRemoteCode = False,
    revision: options.Revision = None,
    adapter_name: options.AdapterName = None,
    config: options.Config = None,
    include: options.Include = None,
    exclude: options.Exclude = None,
    max_shard_size: options.MaxShardSize = None,
    device: options.Device = "cpu",
    jobs: options.Jobs = None,
    force: options.Force = False,
    dry_run: options.DryRun = False,
    distributed: bool = False,
) -> Any:
    """Put a learned prefix or prompt together with its base.

    Its length and projection are read from the tensors, and its width is checked against the base.
    """
    return adapterctl.load_prefix(**locals())


def show(report: LoadPrefixReport, screen: Screen) -> None:
    screen.field("base", report.base + " (from the checkpoint's config)" * report.base_from_config)
    projection = (", projection" + " folded" * report.folded) * report.projection
    size = f"{counted(report.length, 'token')} of {report.width:,} values"
    screen.field("prefix", f"{report.dialect} {report.method}, {size}{projection}")
    if report.copied:
        screen.field(
            "copied", f"{counted(report.copied, 'tensor')}, {counted(len(report.copied_files), 'file')}"
        )
    for reason, count in Counter(report.left_out.values()).items():
        screen.field("left out", f"{counted(count, 'tensor')} ({reason})")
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

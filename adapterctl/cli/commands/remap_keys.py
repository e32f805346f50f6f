from __future__ import annotations

import json
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

import adapterctl
from adapterctl.cli import options
from adapterctl.cli.options import flag
from adapterctl.cli.render.screen import Screen
from adapterctl.errors import counted, first_few

if TYPE_CHECKING:
    from adapterctl.operations.remap_keys.job import Remapped, RemapReport

EXAMPLES = (
    "run/checkpoint-500 -o adapter",
    "adapter --base ./llava -o served",
    "model --strip-prefix module --rename 'ffn=mlp' -o renamed --dry-run",
    "adapter --to kohya -o style.safetensors",
    "adapter --base ./llama -o adapter.gguf",
)
_BY_HAND = "Renaming by hand"
_OUTPUT_HELP = "A new folder, or a file if it ends in .safetensors or .gguf."


class Dialect(StrEnum):
    peft = "peft"
    diffusers = "diffusers"
    kohya = "kohya"
    comfy = "comfy"
    mlx = "mlx"
    gguf = "gguf"


class Experts(StrEnum):
    fused = "fused"
    per_expert = "per-expert"


def command(
    source: Annotated[
        str, Argument(metavar="SOURCE", help="An adapter, a folder of named adapters, or any checkpoint.")
    ],
    output: Annotated[str, flag("-o", "--output", metavar="PATH", help=_OUTPUT_HELP, panel=options.WRITING)],
    base: options.Base = None,
    to: Annotated[Dialect | None, flag("--to", help="Convert to this dialect.")] = None,
    fold_scale: Annotated[
        bool, flag("--fold-scale", help="Multiply each module's scale into B, so that alpha equals the rank.")
    ] = False,
    experts: Annotated[Experts | None, flag("--experts", help="The layout of a mixture's experts.")] = None,
    peft_version: Annotated[
        str | None, flag("--peft-version", metavar="VERSION", help="Write a config that this peft loads.")
    ] = None,
    strip_prefix: Annotated[
        str | None,
        flag("--strip-prefix", metavar="PREFIX", help="Remove these leading segments.", panel=_BY_HAND),
    ] = None,
    add_prefix: Annotated[
        str | None,
        flag(
            "--add-prefix",
            metavar="PREFIX",
            help="Put these segments before every key, or in the place of --strip-prefix.",
            panel=_BY_HAND,
        ),
    ] = None,
    rename: Annotated[
        list[str] | None,
        flag("--rename", metavar="REGEX=TEXT", help="Replace every match. Repeatable.", panel=_BY_HAND),
    ] = None,
    rules: Annotated[
        str | None, flag("--rules", metavar="FILE", help="Steps from a JSON or YAML file.", panel=_BY_HAND)
    ] = None,
    unwrap: Annotated[
        bool, flag("--unwrap", help="X.base_layer.weight becomes X.weight.", panel=_BY_HAND)
    ] = False,
    wrap: Annotated[
        bool,
        flag("--wrap", help="X.weight becomes X.base_layer.weight, where X is a target.", panel=_BY_HAND),
    ] = False,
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
    """Repair or rename an adapter's keys, or convert it for another loader.

    With no rule, it removes wrapper names and writes a standard PEFT adapter. With --base, the keys
    become that model's names in memory.
    """
    return adapterctl.remap_keys(**locals())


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
    for line in some([f"{c.old} → {c.new}" + f"  ({c.count})" * (c.count > 1) for c in entry.changes]):
        screen.field("", line)
    screen.field("computed", entry.recomputed and counted(entry.recomputed, "tensor"))
    if entry.config_changes and not in_full:
        screen.field("config", ", ".join(change.field for change in entry.config_changes))
    for change in entry.config_changes if in_full else ():
        screen.field("config", f"{change.field}: {_brief(change.old)} → {_brief(change.new)}")
    for line in some([f"{name} ({why})" for name, why in entry.left_out.items()]):
        screen.field("left out", line)


def _brief(value: Any) -> str:
    if isinstance(value, (list, dict)) and len(value) > 8:
        return f"{len(value)} entries"
    return json.dumps(value, ensure_ascii=False)

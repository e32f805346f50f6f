"""The flags that several commands share, in their help panels."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated, Any

from typer import Option

READING = "Reading"
WRITING = "Writing"


class Dtypes(StrEnum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


def flag(*names: str, help: str, metavar: str | None = None, panel: str | None = None) -> Any:
    """Shell completion offers paths where `metavar` is PATH, FILE or DIR."""
    return Option(
        *names, help=help, metavar=metavar, rich_help_panel=panel, case_sensitive=False, show_default=False
    )


Base = Annotated[
    str | None, flag("--base", metavar="PATH", help="The base model: a folder, a file or a Hub id.")
]
ResidualBase = Annotated[
    bool, flag("--residual-base", help="The base is the residual one that PiSSA or the like trained on.")
]
Revision = Annotated[
    str | None,
    flag("--revision", metavar="REV", help="The branch, tag or commit of a Hub id.", panel=READING),
]
AdapterName = Annotated[
    str | None,
    flag("--adapter-name", metavar="NAME", help="Pick one of several named adapters.", panel=READING),
]
Alpha = Annotated[
    float | None, flag("--alpha", metavar="X", help="Alpha, for an input that states none.", panel=READING)
]
Config = Annotated[
    str | None, flag("--config", metavar="FILE", help="The adapter_config.json to use.", panel=READING)
]
IgnoreField = Annotated[
    list[str] | None,
    flag(
        "--ignore-field", metavar="NAME", help="Accept this unknown config field. Repeatable.", panel=READING
    ),
]
Include = Annotated[
    list[str] | None,
    flag("--include", metavar="GLOB", help="Use only the tensors that match. Repeatable.", panel=READING),
]
Exclude = Annotated[
    list[str] | None,
    flag("--exclude", metavar="GLOB", help="Leave out the tensors that match. Repeatable.", panel=READING),
]
TrustRemoteCode = Annotated[
    bool, flag("--trust-remote-code", help="Allow the base's own model code to run.", panel=READING)
]

_JOBS_HELP = "Worker threads; one per core, up to 8."
OUTPUT_HELP = "A new folder, or a file if it ends in .safetensors."
Output = Annotated[str, flag("-o", "--output", metavar="PATH", help=OUTPUT_HELP, panel=WRITING)]
Force = Annotated[
    bool, flag("-f", "--force", help="Replace the model or adapter that is there.", panel=WRITING)
]
DryRun = Annotated[bool, flag("-n", "--dry-run", help="Plan and check, but write nothing.", panel=WRITING)]
Dtype = Annotated[Dtypes | None, flag("--dtype", help="Store in this type, not the input's.", panel=WRITING)]
MaxShardSize = Annotated[
    str | None,
    flag("--max-shard-size", metavar="SIZE", help="The largest weight file, as in 5GB.", panel=WRITING),
]
Device = Annotated[
    str, flag("--device", metavar="DEVICE", help="cpu (the default), cuda or cuda:N.", panel=WRITING)
]
Jobs = Annotated[
    int | None,
    flag("-j", "--jobs", metavar="N", help=_JOBS_HELP, panel=WRITING),
]
ReadingJobs = Annotated[int | None, flag("-j", "--jobs", metavar="N", help=_JOBS_HELP, panel=READING)]

"""The options of `resize`."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from adapterctl.commands.options import Flag, Source
from adapterctl.commands.ranks import RankOptions, To
from adapterctl.errors import UsageError


@dataclass(frozen=True)
class ResizeOptions(RankOptions):
    adapter: Annotated[Source, Flag("An adapter, or a folder of LoRA files.", "ADAPTER")]
    _: KW_ONLY
    to: To = None

    def validate(self) -> None:
        super().validate()
        if not self.goal:
            raise UsageError("resize needs a size", hint="Pass --rank R, or --keep 0.95.")

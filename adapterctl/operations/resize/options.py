"""The options of `resize`."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from adapterctl.errors import UsageError
from adapterctl.operations.options import Flag, Source
from adapterctl.operations.reworking.options import RankOptions, To


@dataclass(frozen=True)
class ResizeOptions(RankOptions):
    adapter: Annotated[Source, Flag("The adapter, as a folder, a file or a Hub id.", "ADAPTER")]
    _: KW_ONLY
    to: To = None

    def validate(self) -> None:
        super().validate()
        if not self.limits_rank:
            raise UsageError("resize needs a size", hint="Pass --rank R, or --keep 0.95.")

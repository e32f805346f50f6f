"""The options of the commands that choose a rank."""

from dataclasses import dataclass
from typing import Annotated

from adapterctl.commands import options as shared
from adapterctl.commands.options import Flag
from adapterctl.dialects.registry import READABLE
from adapterctl.errors import UsageError

To = Annotated[str | None, Flag("Write this dialect. The default is the input's.", choices=READABLE)]


@dataclass(frozen=True, kw_only=True)
class RankOptions(shared.WriterOptions, shared.ReaderOptions):
    rank: Annotated[int | None, Flag("Give each module at most this rank.", "R")] = None
    keep: Annotated[
        float | None,
        Flag("Give each module the lowest rank that keeps this share of its update's squared norm.", "SHARE"),
    ] = None
    dtype: shared.Dtype = None

    @property
    def limits_rank(self) -> bool:
        return self.rank is not None or self.keep is not None

    def validate(self) -> None:
        if self.rank is not None and self.keep is not None:
            raise UsageError("--rank and --keep both choose the rank", hint="Pass one of them.")
        if self.rank is not None and (not isinstance(self.rank, int) or self.rank < 1):
            raise UsageError(f"--rank {self.rank} is not possible", hint="Use a whole number from 1 up.")
        if self.keep is not None and not 0 < self.keep <= 1:
            raise UsageError(
                f"--keep {self.keep} is not a share", hint="Use a number above 0 and up to 1, as in 0.95."
            )

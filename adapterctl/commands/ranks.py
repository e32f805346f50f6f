"""The options and the report fields of the commands that choose a rank."""

from dataclasses import dataclass, field
from typing import Annotated

from adapterctl.commands import options as shared
from adapterctl.commands.options import Flag
from adapterctl.commands.report import WriteReport
from adapterctl.compute.lowrank import Goal, ModuleFit, join_fits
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
    def goal(self) -> Goal | None:
        return None if self.rank is None and self.keep is None else Goal(self.rank, self.keep)

    def validate(self) -> None:
        if self.rank is not None and self.keep is not None:
            raise UsageError("--rank and --keep both choose the rank", hint="Pass one of them.")
        if self.rank is not None and (not isinstance(self.rank, int) or self.rank < 1):
            raise UsageError(f"--rank {self.rank} is not possible", hint="Use a whole number from 1 up.")
        if self.keep is not None and not 0 < self.keep <= 1:
            raise UsageError(
                f"--keep {self.keep} is not a share", hint="Use a number above 0 and up to 1, as in 0.95."
            )


@dataclass(kw_only=True)
class FitReport(WriteReport):
    modules: list[ModuleFit] = field(default_factory=list)
    """How well each computed module matches its exact update."""
    kept: float | None = None
    """The share of the squared norm that the factors hold, over all of `modules`."""
    error: float | None = None
    """The relative norm of what the factors miss, over all of `modules`."""

    def add_fits(self, modules: list[ModuleFit]) -> None:
        whole = join_fits(modules)
        self.modules, self.kept, self.error = modules, whole.kept, whole.error


@dataclass(kw_only=True)
class ReworkReport(FitReport):
    dialect: str = "peft"
    """The dialect of the output."""
    saved_whole: list[str] = field(default_factory=list)
    """The tensors that the inputs save whole, which pass through as they are, or as their mean."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Each input tensor that played no part, with the reason."""

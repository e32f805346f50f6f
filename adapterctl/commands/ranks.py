"""What the commands that choose a rank share: options, report fields, and the writing of new factors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, TypeVar

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.update import Update
from adapterctl.commands import options as shared
from adapterctl.commands.command import WriteReport
from adapterctl.commands.inputs import require_diffusion
from adapterctl.commands.options import Flag
from adapterctl.commands.output import make_destination, refuse_gguf, write_output
from adapterctl.compute.lowrank import Goal, ModuleFit, join_fits
from adapterctl.compute.mixing import Method
from adapterctl.compute.statistics import measure_update_norm
from adapterctl.dialects.registry import READABLE
from adapterctl.errors import Code, UsageError
from adapterctl.errors.findings import warn
from adapterctl.surgery.factorise import (
    Factoriser,
    Term,
    choose_factor_dtype,
    choose_output_dialect,
    plan_factors,
)
from adapterctl.tensors import F32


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
        require_share("--keep", self.keep)


@dataclass(frozen=True, kw_only=True)
class ReworkOptions(RankOptions):
    to: Annotated[str | None, Flag("Write this dialect. The default is the input's.", choices=READABLE)] = (
        None
    )


def require_share(flag: str, value: float | None) -> None:
    if value is not None and not 0 < value <= 1:
        raise UsageError(
            f"{flag} {value} is not a share", hint="Use a number above 0 and up to 1, as in 0.95."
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


Reworked = TypeVar("Reworked", bound=ReworkReport)


def write_reworked(
    report: Reworked,
    result: Adapter,
    terms: Mapping[str, Sequence[Term]],
    inputs: Sequence[Adapter],
    options: ReworkOptions,
    method: Method,
) -> Reworked:
    """Give `result` factors for its `terms`, which come from `inputs`, and write it."""
    destination = make_destination(options)
    refuse_gguf(destination)
    destination.check_early([adapter.checkpoint for adapter in inputs])
    report.dialect, report.saved_whole = choose_output_dialect(result, options.to), list(result.saved)
    require_diffusion(options, inputs)
    is_exact = options.goal is None and method.name == "sum"  # It needs float32 to stay so.
    dtype = destination.dtype or (F32 if is_exact else choose_factor_dtype(inputs))
    with Factoriser(destination, options.goal, method, dtype).fill(result, terms) as fits:
        report.add_fits(fits)
        if terms and all(_cancels(fit.norm, *terms[fit.module][0]) for fit in fits):
            warn(Code.ZERO_UPDATE, "the updates cancel out, so the result's factors change nothing")
        return write_output(report, plan_factors(result, inputs, options.to, destination), destination)


def _cancels(norm: float, term: Update, weight: float) -> bool:
    """Whether a sum is mere rounding noise beside one of its terms."""
    return norm < 1e-5 * abs(weight) * (measure_update_norm(term) or 0.0)

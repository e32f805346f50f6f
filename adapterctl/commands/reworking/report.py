"""What the commands that choose a rank report."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from adapterctl.commands.report import WriteReport


@dataclass
class ModuleFit:
    module: str
    """The module's name."""
    rank: int | None
    """Its rank in the output. It is null for an update that is not a product of two factors."""
    norm: float
    """The Frobenius norm of the exact update."""
    kept: float
    """The share of the squared norm that the factors hold."""
    error: float
    """The norm of what the factors miss, divided by `norm`."""


@dataclass(kw_only=True)
class FitReport(WriteReport):
    modules: list[ModuleFit] = field(default_factory=list)
    """How well each computed module matches its exact update."""
    kept: float | None = None
    """The share of the squared norm that the factors hold, over all of `modules`."""
    error: float | None = None
    """The relative norm of what the factors miss, over all of `modules`."""


@dataclass(kw_only=True)
class ReworkReport(FitReport):
    dialect: str = "peft"
    """The dialect of the output."""
    saved_whole: list[str] = field(default_factory=list)
    """The tensors that the inputs save whole, which pass through as they are, or as their mean."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Each input tensor that played no part, with the reason."""


def describe_fits(modules: Sequence[ModuleFit]) -> FitReport:
    total = sum(module.norm**2 for module in modules)
    whole = describe_fit("", None, total, sum((module.norm * module.error) ** 2 for module in modules))
    return FitReport(modules=list(modules), kept=whole.kept, error=whole.error)


def describe_fit(module: str, rank: int | None, total: float, lost: float) -> ModuleFit:
    """From the squared norms of an update and of its error."""
    share = min(1.0, lost / total) if total else 0.0
    return ModuleFit(module, rank, math.sqrt(total), 1 - share, math.sqrt(share))

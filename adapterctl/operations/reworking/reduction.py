"""What `extract`, `combine` and `resize` share: the choice of a rank, the result and its error."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from adapterctl.adapters.kinds.lora import Lora
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.errors import UsageError
from adapterctl.execution.destination import Destination
from adapterctl.execution.spill import Spill
from adapterctl.operations.report import WriteReport
from adapterctl.tensors.ref import Shape

if TYPE_CHECKING:
    from adapterctl.compute.lowrank import Factors, Goal


@dataclass
class ModuleFit:
    module: str
    rank: int | None
    """Null for an update that is not a product of two factors."""
    norm: float
    """Frobenius, of the exact update."""
    kept: float
    """The share of the squared norm that the factors hold."""
    error: float
    """The norm of what they miss, relative to `norm`."""


@dataclass(kw_only=True)
class FitReport(WriteReport):
    modules: list[ModuleFit] = field(default_factory=list)
    kept: float | None = None
    """Over all of `modules`."""
    error: float | None = None
    """Over all of `modules`."""

    def set_modules(self, modules: Sequence[ModuleFit]) -> None:
        self.modules = list(modules)
        whole = overall(modules)
        self.kept, self.error = whole.kept, whole.error


def overall(modules: Sequence[ModuleFit]) -> ModuleFit:
    total = sum(module.norm**2 for module in modules)
    return fit("", None, total, sum((module.norm * module.error) ** 2 for module in modules))


def fit(module: str, rank: int | None, total: float, lost: float) -> ModuleFit:
    """From the squared norms of an update and of its error."""
    share = min(1.0, lost / total) if total else 0.0
    return ModuleFit(module, rank, math.sqrt(total), 1 - share, math.sqrt(share))


def goal_of(rank: int | None, keep: float | None) -> Goal | None:
    if rank is None and keep is None:
        return None
    if rank is not None and keep is not None:
        raise UsageError("--rank and --keep both choose the rank", hint="Pass one of them.")
    if rank is not None and (not isinstance(rank, int) or rank < 1):
        raise UsageError(f"--rank {rank} is not possible", hint="Use a whole number from 1 up.")
    if keep is not None and not 0 < keep <= 1:
        raise UsageError(
            f"--keep {keep} is not a share", hint="Use a number above 0 and up to 1, as in 0.95."
        )
    from adapterctl.compute.lowrank import Goal

    return Goal(rank, keep)


def as_lora(factors: Factors, shape: Shape, spill: Spill, embedding: bool = False) -> Lora:
    """At scale 1, so that alpha equals the rank. `shape` is [out, in, *kernel]."""
    rank, kernel = len(factors.right), shape[2:]
    return Lora(
        a=spill.keep(factors.right.reshape(rank, *shape[1:])),
        b=spill.keep(factors.left.reshape(shape[0], rank, *(1 for _ in kernel))),
        scale=1.0,
        alpha=rank,
        embedding=embedding,
    )


def check_output_early(destination: Destination, inputs: Sequence[Checkpoint]) -> None:
    """Refuse a taken output before the arithmetic, not after. Under a launcher only the runner can tell."""
    if not destination.distributed:
        destination.require_apart_from(path for checkpoint in inputs for path in checkpoint.local_paths())
        destination.require_free()

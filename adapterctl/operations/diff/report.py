"""What `diff` reports, and how it pairs the names of its two sides."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from adapterctl.operations.report import Report

Value = TypeVar("Value")


@dataclass
class TensorChange:
    name: str
    largest: float | None = None
    """The largest difference between two elements."""
    relative: float | None = None
    """The norm of the difference, over the larger tensor's."""
    cause: str | None = None
    """A change of shape or dtype."""


@dataclass
class UpdateChange:
    module: str
    norm_a: float
    norm_b: float
    relative: float
    """The norm of the difference, over the larger update's."""
    cosine: float
    differs: bool


@dataclass(kw_only=True)
class DiffReport(Report):
    a: str
    b: str
    mode: str = "tensors"
    """`updates` for two adapters, and otherwise `tensors`."""
    same: int = 0
    """Tensors and updates that agree within the tolerances."""
    added: list[str] = field(default_factory=list)
    """Only in B."""
    removed: list[str] = field(default_factory=list)
    """Only in A."""
    changed: list[TensorChange] = field(default_factory=list)
    updates: list[UpdateChange] = field(default_factory=list)
    """Every module that both adapters update."""

    @property
    def ok(self) -> bool:
        return not (self.added or self.removed or self.changed or any(u.differs for u in self.updates))


def aligned(
    first: Mapping[str, Value],
    second: Mapping[str, Value],
    first_key: Callable[[str], str],
    second_key: Callable[[str], str],
    report: DiffReport,
) -> dict[str, Value]:
    """`second`, under `first`'s names wherever the keys say that two names mean the same."""
    spare = {first_key(name): name for name in first if name not in second}
    names = {name: name if name in first else spare.pop(second_key(name), name) for name in second}
    if moved := [(old, new) for old, new in names.items() if old != new]:
        report.notes.append(
            f"{len(moved):,} names are spelled differently, as in {moved[0][1]} and {moved[0][0]}"
        )
    return {names[name]: value for name, value in second.items()}

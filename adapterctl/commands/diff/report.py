"""What `diff` reports."""

from __future__ import annotations

from dataclasses import dataclass, field

from adapterctl.commands.report import Report


@dataclass
class TensorChange:
    name: str
    """The tensor, module or config field that differs."""
    largest: float | None = None
    """The largest difference between two elements."""
    relative: float | None = None
    """The norm of the difference, divided by the norm of the larger tensor."""
    cause: str | None = None
    """The change of shape, dtype or setting, if there is one."""


@dataclass
class UpdateChange:
    module: str
    """The module that both adapters update."""
    norm_a: float
    """The Frobenius norm of its update in A."""
    norm_b: float
    """The Frobenius norm of its update in B."""
    relative: float
    """The norm of the difference, divided by the norm of the larger update."""
    cosine: float
    """The cosine of the angle between the two updates."""
    differs: bool
    """True if the difference exceeds the tolerances."""


@dataclass(kw_only=True)
class DiffReport(Report):
    a: str = ""
    """The path or Hub id of A."""
    b: str = ""
    """The path or Hub id of B."""
    mode: str = "tensors"
    """What was compared: `updates` for two adapters, and otherwise `tensors`."""
    same: int = 0
    """The number of tensors and updates that agree within the tolerances."""
    added: list[str] = field(default_factory=list)
    """The names that only B has."""
    removed: list[str] = field(default_factory=list)
    """The names that only A has."""
    changed: list[TensorChange] = field(default_factory=list)
    """The tensors and settings that differ."""
    updates: list[UpdateChange] = field(default_factory=list)
    """Every module that both adapters update."""

    @property
    def ok(self) -> bool:
        return not (self.added or self.removed or self.changed or any(u.differs for u in self.updates))

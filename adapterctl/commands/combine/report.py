"""What `combine` reports."""

from __future__ import annotations

from dataclasses import dataclass, field

from adapterctl.commands.reworking.report import ReworkReport


@dataclass
class CombinedAdapter:
    path: str
    """The adapter's path or Hub id."""
    weight: float
    """The factor that its update was multiplied by."""
    dialect: str
    """The dialect that it was read in. It is empty for a whole model."""
    modules: int
    """The number of modules that it updates."""


@dataclass(kw_only=True)
class CombineReport(ReworkReport):
    method: str
    """How the updates were joined: `sum`, `mean`, `ties` or `dare`."""
    content: str = "adapter"
    """What the inputs and the output are: `adapter` or `model`."""
    density: float | None = None
    """The share of each update's entries that `ties` or `dare` kept."""
    seed: int | None = None
    """The seed of the random draws of `dare`."""
    adapters: list[CombinedAdapter] = field(default_factory=list)
    """The inputs, in the order given."""

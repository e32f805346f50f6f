"""What `extract` reports, in any of its modes."""

from __future__ import annotations

from dataclasses import dataclass, field

from adapterctl.adapters.adapter import Adapter
from adapterctl.operations.reworking.reduction import FitReport


@dataclass
class ExtractedAdapter:
    name: str | None
    """As the input's keys spell it."""
    folder: str
    """Inside the output; empty for the output itself."""
    modules: int
    ranks: list[int]
    alpha_source: str | None
    saved_whole: list[str]
    """Biases, saved modules and other trained tensors."""


@dataclass(kw_only=True)
class ExtractReport(FitReport):
    source: str
    format: str
    mode: str
    """`checkpoint`, `shards` or `difference`."""
    step: str | None = None
    """The folder that the shards were read from."""
    base: str | None = None
    adapters: list[ExtractedAdapter] = field(default_factory=list)
    base_tensors: int = 0
    """The input's tensors that are the base's own, unchanged, and so no part of an adapter."""
    training_tensors: int = 0
    """Optimizer state and the like, in the same files as the weights."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Any other tensor that the output lacks, with the reason."""
    base_output: str | None = None

    def add_adapter(self, adapter: Adapter, folder: str = "") -> None:
        ranks = sorted({update.rank for update in adapter.updates.values() if update.rank})
        self.adapters.append(
            ExtractedAdapter(
                adapter.name, folder, len(adapter.updates), ranks, adapter.alpha_source, list(adapter.saved)
            )
        )

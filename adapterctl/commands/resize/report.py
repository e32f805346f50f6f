"""What `resize` reports."""

from __future__ import annotations

from dataclasses import dataclass, field

from adapterctl.commands.reworking.report import ReworkReport


@dataclass(kw_only=True)
class ResizeReport(ReworkReport):
    adapter: str
    """The input's path or Hub id."""
    ranks_before: list[int] = field(default_factory=list)
    """The different ranks that the input's modules have."""

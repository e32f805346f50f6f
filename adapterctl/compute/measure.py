"""How much of an update a stored tensor holds."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from adapterctl.tensors.arrays import Array

MOSTLY_LOST = 0.5
"""The rounding error, relative to the update, from which the user is warned."""


@dataclass
class Measure:
    """Sums of squares over the measured tiles of one tensor."""

    update: float = 0.0
    error: float = 0.0
    kept: float = 0.0
    """The stored change's dot product with the update."""
    changed: bool = False
    """Whether any stored value differs from the base's. This is exact, not sampled."""

    def add(self, before: Array, exact: Array, stored: Array) -> None:
        update, error = (exact - before).reshape(-1), (stored - exact).reshape(-1)
        size = _sum_squares(update)
        self.update += size
        self.error += _sum_squares(error)
        self.kept += size + float(error @ update)

    @property
    def relative_error(self) -> float:
        """The size of the rounding error over the size of the update."""
        return math.sqrt(self.error / self.update) if self.update else 0.0


def total(measures: Iterable[Measure]) -> Measure:
    result = Measure()
    for measure in measures:
        result.update += measure.update
        result.kept += measure.kept
        result.error += measure.error if measure.update else 0.0
        result.changed |= measure.changed
    return result


def _sum_squares(values: Array) -> float:
    flat = values.reshape(-1)
    return float(flat @ flat)

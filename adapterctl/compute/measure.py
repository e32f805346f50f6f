"""How much of an update a stored tensor holds."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from adapterctl.tensors import floats, kernel
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.dtypes import F32, DType
from adapterctl.tensors.stochastic import measure_spacing

MOSTLY_LOST = 0.5
"""The rounding error, relative to the update, from which the user is warned."""
MOSTLY_KEPT = 0.9
"""If less of the update than this survives rounding to nearest, stochastic rounding is worth its noise."""


@dataclass
class Measure:
    """Sums of squares over the measured tiles of one tensor."""

    update: float = 0.0
    error: float = 0.0
    kept: float = 0.0
    """The stored change's dot product with the update."""
    changed: bool = False
    """Whether any stored value differs from the base's. This is exact, not sampled."""

    def add(self, before: Array, exact: Array, stored: Array, dtype: DType = F32) -> None:
        """`stored` is of `dtype`."""
        if kernel.handles(dtype):
            sums = sum_tile(before, exact, stored, dtype, dtype)
            size, distance, bias = sums.size, sums.distance, sums.bias
        else:
            update, error = exact - before, floats.widen(stored, dtype) - exact
            size, distance, bias = (
                _dot(*pair) for pair in ((update, update), (error, error), (error, update))
            )
        self.update += size
        self.error += distance
        self.kept += size + bias

    @property
    def relative_error(self) -> float:
        """The size of the rounding error over the size of the update."""
        return math.sqrt(self.error / self.update) if self.update else 0.0

    @property
    def survived(self) -> float:
        """The share of the update that is stored, along its own direction."""
        return self.kept / self.update if self.update else 1.0


class Sums(NamedTuple):
    """Over the elements of a weight. Δ is the update, and `never` is the rounded weight without it."""

    seen: float
    """(stored − never)·Δ"""
    if_once: float
    """What `seen` would be after one merge that rounds to nearest."""
    if_twice: float
    """What it would be if that merge had added 2Δ."""
    size: float
    """Δ·Δ"""
    distance: float
    """The squares of stored − exact."""
    rounding: float
    """What `distance` would be after rounding to nearest."""
    moved: float
    """The squares of stored − never."""
    bias: float
    """(stored − exact)·Δ"""
    bias_variance: float
    """The variance that stochastic rounding gives `bias`, whose mean it makes zero."""
    strayed: float
    """The squares of how far stored values lie beyond one step of the grid from the exact ones."""


def sum_tile(before: Array, exact: Array, stored: Array, dtype: DType, grid: DType) -> Sums:
    """`stored` is of `dtype`, and was rounded to `grid`. The other two are float32."""
    if kernel.handles(dtype, grid):
        before, exact, stored = map(np.ascontiguousarray, (before, exact, stored))
        return Sums(*kernel.compiled.audit(before, exact, stored, dtype.code, grid.code))
    stored = floats.widen(stored, dtype)
    update, error = exact - before, stored - exact
    never, once, twice = (floats.round_to(values, grid) for values in (before, exact, exact + update))
    spacing, nearest, moved = measure_spacing(exact, grid), np.abs(once - exact), stored - never
    beyond = np.maximum(np.abs(error) - spacing, 0)
    return Sums(
        seen=_dot(moved, update),
        if_once=_dot(once - never, update),
        if_twice=_dot(twice - never, update),
        size=_dot(update, update),
        distance=_dot(error, error),
        rounding=_dot(nearest, nearest),
        moved=_dot(moved, moved),
        bias=_dot(error, update),
        bias_variance=_dot(nearest * update, (spacing - nearest) * update),
        strayed=_dot(beyond, beyond),
    )


def total(measures: Iterable[Measure]) -> Measure:
    result = Measure()
    for measure in measures:
        result.update += measure.update
        result.kept += measure.kept
        result.error += measure.error if measure.update else 0.0
        result.changed |= measure.changed
    return result


def _dot(first: Array, second: Array) -> float:
    return float(np.vdot(first, second))

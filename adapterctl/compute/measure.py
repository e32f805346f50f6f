"""How much of an update a stored tensor holds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from adapterctl.tensors import F32, Array, DType, floats, kernel, np
from adapterctl.tensors.floats import measure_spacing

Turns = dict[int, Array]
"""For each adapter that updates some values, in order, what they were before its turn."""

MAY_BE_LOST = 0.02
"""The share of an adapter's update that rounding may take away."""
CERTAIN = 4.0
"""The number of standard deviations that chance does not explain."""
_ENOUGH = 1 << 16
"""So many values stand for a band of tall blocks, which takes longer to measure than to quantize."""
_FROM_TIES = 0.02
"""The most that a quantized weight's error leans with its update because some of its values were ties."""


@dataclass
class Share:
    """Sums over the measured values of one adapter's update Δ, and of the error that storing adds to them."""

    size: float = 0.0
    """Δ·Δ"""
    bias: float = 0.0
    """error·Δ"""
    noise: float = 0.0
    """The variance of `bias`, as these errors show it."""
    chance: float = 0.0
    """The variance of `bias` that is to be expected from the gaps between a format's levels."""
    shrinkage: float = 0.0
    """The part of `size` that a coarse format takes from any values, the base's own too."""
    ties: float = 0.0
    """How much `bias` may come from values halfway between two levels, which the least update tips over."""

    def add(self, other: Share, times: float = 1.0) -> None:
        self.size += times * other.size
        self.bias += times * other.bias
        self.noise += times**2 * other.noise
        self.chance += times**2 * other.chance
        self.shrinkage += times * other.shrinkage
        self.ties += times * other.ties

    def excuse(self, usual: float, squares: float) -> None:
        """Allow for a format whose error has the squares `usual` on values that have `squares`."""
        self.shrinkage = min(2 * usual / (squares or 1.0), 0.5) * self.size
        self.ties = _FROM_TIES * math.sqrt(usual * self.size)

    @property
    def survived(self) -> float:
        """The share of the update that is stored, along its own direction."""
        return 1 + self.bias / self.size if self.size else 1.0

    @property
    def deviation(self) -> float:
        """The standard deviation of `bias`."""
        return math.sqrt(max(self.noise, self.chance))

    @property
    def is_lost(self) -> bool:
        """Whether more of it is gone than is allowed, beyond doubt."""
        return -self.bias > MAY_BE_LOST * self.size + self.shrinkage + CERTAIN * self.deviation


@dataclass
class Measure:
    """Sums of squares over the measured values of one tensor."""

    update: float = 0.0
    error: float = 0.0
    shares: dict[int, Share] = field(default_factory=dict)
    """By the adapter's place in the merge."""
    count: int = 0
    changed: bool = False
    """Whether any stored value differs from the base's. This is exact, not sampled."""
    is_stochastic: bool = False

    def add(self, turns: Turns, exact: Array, stored: Array, dtype: DType = F32) -> None:
        """Add a tile of a floating-point tensor. `stored` is of `dtype`."""
        if len(turns) > 1 or not kernel.handles(dtype):
            self.add_exactly(turns, exact, floats.widen(stored, dtype))
            return
        ((adapter, before),) = turns.items()
        sums = sum_tile(before, exact, stored, dtype, dtype)
        self.update += sums.size
        self.error += sums.distance
        self.count += exact.size
        self.shares.setdefault(adapter, Share()).add(Share(sums.size, sums.bias, sums.bias_variance))

    def add_exactly(self, turns: Turns, exact: Array, stored: Array, usual: Array | None = None) -> None:
        """As `add`, with the same sums on every path of the kernel. `stored` is float32.

        `usual` is the error that a quantized format gives the base, which counts as no loss.
        """
        stages, error = [*turns.values(), exact], stored - exact
        added = error if usual is None else error - usual
        for adapter, (before, after) in zip(turns, itertools.pairwise(stages), strict=True):
            update = after - before
            products = added * update
            share = Share(_dot(update, update), _dot(added, update), _dot(products, products))
            if usual is not None:
                # A value that is d from the nearest level lies in a gap of 4d, on average. An update moves it
                # by a whole gap or not at all, and one that is larger than the gap gives it a new error.
                distance = np.abs(usual)
                variance = distance * np.minimum(4 * np.abs(exact - stages[0]), 2 * distance)
                share.chance = _dot(variance * update, update)
                share.excuse(_dot(usual, usual), _dot(stages[0], stages[0]))
            self.shares.setdefault(adapter, Share()).add(share)
        self.update += _dot(update := exact - stages[0], update) if len(turns) > 1 else share.size
        self.error += _dot(error, error)
        self.count += exact.size

    def add_quantized(self, turns: Turns, exact: Array, stored: Array, never: Array) -> None:
        """Add a quantized tile. `never` is the base in the same format."""
        if (step := exact.size // _ENOUGH) > 1:
            stages = [values[::step] for values in (*turns.values(), exact)]
            # An update may lie in a few rows, which must not be passed over.
            if not any(itertools.starmap(np.array_equal, itertools.pairwise(stages))):
                turns, exact = dict(zip(turns, stages, strict=False)), stages[-1]
                stored, never = stored[::step], never[::step]
        self.add_exactly(turns, exact, stored, usual=never - next(iter(turns.values())))

    def extend_to(self, elements: int) -> None:
        """Let the sums stand for the whole tensor, so that large and small ones add up rightly."""
        times = elements / self.count if self.count else 1.0
        self.update, self.error, self.count = times * self.update, times * self.error, elements
        measured, self.shares = self.shares, {adapter: Share() for adapter in self.shares}
        for adapter, share in measured.items():
            self.shares[adapter].add(share, times)

    @property
    def relative_error(self) -> float:
        """The size of the rounding error over the size of the update."""
        return math.sqrt(self.error / self.update) if self.update else 0.0

    @property
    def survived(self) -> float:
        """The least share that is stored of any adapter's update."""
        return min((share.survived for share in self.shares.values() if share.size), default=1.0)

    @property
    def is_lost(self) -> bool:
        return any(share.is_lost for share in self.shares.values())


class Sums(NamedTuple):
    """Sums over a weight's elements. Δ is the update, and `never` is the rounded weight without it."""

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
    """Take the sums of one tile. `stored` is of `dtype` and was rounded to `grid`; the others are float32."""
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
        for adapter, share in measure.shares.items():
            result.shares.setdefault(adapter, Share()).add(share)
        result.error += measure.error if measure.update else 0.0
        result.changed |= measure.changed
        result.is_stochastic |= measure.is_stochastic
    return result


def _dot(first: Array, second: Array) -> float:
    return float(np.vdot(first, second))

"""An updated weight, stored on the levels of the quantized weight that it replaces.

Every format is a grid of scales under a table of levels, so this one rounding serves them all.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from adapterctl.compute.cpu import Cpu
from adapterctl.compute.measure import MAY_BE_LOST, Measure
from adapterctl.compute.merging import as_rows, explain_not_finite, merge_ranges
from adapterctl.plan.plan import Merge
from adapterctl.quantization.codec import Packing
from adapterctl.quantization.views import Grid, Reversible, Waiting, restore_layout, round_scales
from adapterctl.tensors import floats, views
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.floats import Draws, draw_chances, find_level_below, seed_draws
from adapterctl.tensors.ref import TILE

_SMALL_WEIGHT, _TRIES = 1 << 15, 32
_LARGEST_GAIN = 2.0


def compute_packed_bytes(
    name: str, merge: Merge, packing: Packing, device: Cpu, measure: Measure
) -> Iterator[tuple[int, int, memoryview]]:
    """The slot, offset and bytes of each piece of `packing`'s tensors."""
    matrix, rule = as_rows(merge), merge.rounding
    original = views.reshape(merge.original or merge.source, matrix.shape)
    bands = list(_cut_bands(packing, matrix.columns))
    # Luck does not even out over a small weight's few values, so it gets the best of several draws.
    tries = 0 if rule.method == "nearest" else _TRIES if matrix.numel <= _SMALL_WEIGHT else 1
    seeds = [seed_draws(f"{rule.seed}:{attempt}", name) for attempt in range(tries)]
    waiting: Waiting = {}
    offsets = [0] * len(packing.tensors)
    with np.errstate(all="ignore"):
        tiles = merge_ranges(merge, device, [rows for _, _, rows in bands])
        for (grid, start, rows), tile in zip(bands, tiles, strict=True):
            if not floats.fits(tile.values, merge.dtype):
                raise explain_not_finite(name, merge, tile.values)
            before = floats.read_floats(original, *rows)
            band = _Band(grid, start, (tile.values - before).reshape(-1, grid.columns), len(offsets) > 1)
            draws = [seed.skip(rows[0] * matrix.columns) for seed in seeds]
            stored = band.round(draws, prefers_nearest=rule.method != "stochastic")
            after = before + grid.rotate(stored.change).reshape(before.shape)
            measure.add_exactly(tile.turns or {0: before}, tile.values, after)
            measure.changed |= bool(stored.change.any())
            measure.is_stochastic |= stored.is_drawn
            parts = zip((grid.codes, grid.scales, grid.biases), (stored.codes, *band.cells), strict=False)
            for slot, (view, part) in enumerate(list(parts)[: len(offsets)]):
                assert view is not None
                data = restore_layout(view, start // grid.block[0] if slot else start, part, waiting)
                if data is not None:
                    yield slot, offsets[slot], floats.as_bytes(data)
                    offsets[slot] += data.nbytes


def _cut_bands(packing: Packing, columns: int) -> Iterator[tuple[Grid, int, tuple[int, int]]]:
    """Each band's grid, its first row there, and its rows in the weight, which has so many `columns`."""
    first = 0
    for grid in packing.grids:
        rows = [view.unit for view in (grid.codes, grid.scales) if isinstance(view, Reversible)]
        unit = math.lcm(
            math.lcm(*rows, grid.block[0] if len(packing.tensors) > 1 else 1) * grid.columns, columns
        )
        size = unit * max(1, TILE // unit)
        for start in range(0, grid.numel, size):
            stop = min(start + size, grid.numel)
            yield grid, start // grid.columns, ((first + start) // columns, (first + stop) // columns)
        first += grid.numel


class _Stored(NamedTuple):
    codes: Array
    change: Array
    is_drawn: bool
    miss: float
    """The share of the update that is missing, or that is too much."""


class _Band:
    """Rows of a grid, and the update that is to be stored in them."""

    def __init__(self, grid: Grid, start: int, update: Array, may_rescale: bool) -> None:
        self.grid, self.rows, self.update = grid, (start, start + len(update)), grid.rotate(update)
        self.size = float(np.vdot(self.update, self.update)) or 1.0
        self.codes = floats.read_raw(grid.codes, *self.rows)
        table = grid.list_levels(self.codes)
        usable = np.flatnonzero(np.isfinite(table))
        self.levels, places = np.unique(table[usable], return_index=True)
        self.level_codes = usable[places].astype(np.uint8).view(self.codes.dtype)
        self.cells = [grid.read_cells(part, *self.rows) for part in (grid.scales, grid.biases) if part]
        self._set_terms()
        self.old_levels = table.take(self.codes.view(np.uint8), mode="wrap")
        self.old = self._to_values(self.old_levels)
        self.origin = self.old_levels
        if may_rescale:
            self._widen_blocks()

    def _set_terms(self) -> None:
        self.zeros, scales, self.biases = self.grid.spread_terms(*self.rows, *self.cells)
        self.scales = scales * np.float32(self.grid.factor)
        self.steps = self._divide(self.update)

    def _divide(self, values: Array) -> Array:
        return np.asarray(np.divide(values, self.scales, out=np.zeros_like(values), where=self.scales != 0))

    def _to_values(self, levels: Array) -> Array:
        return np.asarray((levels - self.zeros) * self.scales + self.biases)

    def _widen_blocks(self) -> None:
        """Raise the scale of each block in which a value goes more than half a step beyond the levels."""
        grid, levels, wanted = self.grid, self.levels, self.origin + self.steps
        low, high = 1.5 * levels[0] - 0.5 * levels[1], 1.5 * levels[-1] - 0.5 * levels[-2]
        rows, columns = beyond = np.nonzero((wanted < low) | (wanted > high))
        if not len(rows):
            return
        zeros = (self.zeros - self._divide(self.biases + np.zeros_like(wanted)))[beyond]
        reach = wanted[beyond].clip(levels[0], levels[-1]) - zeros
        needed = np.where(np.abs(reach) > 0.5, (wanted[beyond] - zeros) / reach, 1)
        factors, groups = np.ones(self.cells[0].shape, np.float32), grid.read_groups()
        cells = rows // grid.block[0], columns // grid.block[1] if groups is None else groups[columns]
        np.maximum.at(factors, cells, needed)
        for place, view in enumerate(filter(None, (grid.scales, grid.biases))):
            values = floats.widen(self.cells[place], view.dtype) * (1 / factors if grid.divides else factors)
            first = self.rows[0] // grid.block[0]
            held = (
                view.hold(first, values) if isinstance(view, Reversible) else round_scales(values, view.dtype)
            )
            self.cells[place] = np.where(factors > 1, held, self.cells[place])
        self._set_terms()
        self.origin = self.old_levels + self._divide(self.old - self._to_values(self.old_levels))

    def _aim(self, gain: float) -> Array:
        return np.asarray((self.origin + np.float32(gain) * self.steps).clip(self.levels[0], self.levels[-1]))

    def _find_gain(self) -> float:
        """The factor on the update with which the other values make up for those on the outermost levels."""
        gain = 1.0
        for _ in range(4):
            kept = float(np.vdot((self._aim(gain) - self.origin) * self.scales, self.update)) / self.size
            if kept <= 0 or abs(kept - 1) < MAY_BE_LOST / 20:
                break
            gain = min(gain / kept, _LARGEST_GAIN)
        return gain

    def round(self, draws: list[Draws], prefers_nearest: bool) -> _Stored:
        """Take the nearest levels if the update survives that, and else one of two neighbours at random."""
        wanted = self._aim(self._find_gain() if draws else 1.0)
        below = np.minimum(find_level_below(wanted, tuple(self.levels.tolist())), len(self.levels) - 2)
        shares = (wanted - self.levels[below]) / np.diff(self.levels)[below]
        if not draws or prefers_nearest:
            nearest = self._store(below + (shares > 0.5), False)
            if not draws or nearest.miss <= MAY_BE_LOST / 2 or not self.update.any():
                return nearest
        tried = []
        for one in draws:
            tried.append(self._store(below + (shares > draw_chances(one, shares.shape)), True))
            if tried[-1].miss <= MAY_BE_LOST / 2:
                break
        return min(tried, key=lambda stored: stored.miss)

    def _store(self, places: Array, is_drawn: bool) -> _Stored:
        levels = self.levels[places]
        change = self._to_values(levels) - self.old
        codes = np.where(levels == self.old_levels, self.codes, self.level_codes[places])
        return _Stored(codes, change, is_drawn, abs(float(np.vdot(change, self.update)) / self.size - 1))

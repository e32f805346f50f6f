"""Rounding that keeps the update: to nearest or stochastically, and onto a quantized weight's own levels."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from adapterctl.compute.audit import find_narrowest_type
from adapterctl.compute.cpu import NumpyCpu
from adapterctl.compute.measure import CERTAIN, MAY_BE_LOST, Measure, Share
from adapterctl.compute.merging import Merger, Pieces, Tile, as_rows, explain_not_finite, join_tiles
from adapterctl.plan.plan import Merge, Step
from adapterctl.quantization.codec import Encoder, Packing
from adapterctl.quantization.views import Grid, Reversible, Waiting, hold_scales, restore_layout
from adapterctl.tensors import TILE, Array, DType, floats, np, split_rows, views
from adapterctl.tensors.floats import Draws, draw_chances, find_level_below, seed_draws

_SAMPLE_ELEMENTS = 1 << 14
_FEWEST_RUNS, _MOST_RUNS = 4, 16
_SMALL_WEIGHT, _TRIES = 1 << 15, 32
_NEIGHBOURS = 64
"""So many values in a row have at most two scales in most formats."""


class Choice(NamedTuple):
    draws: Draws | None = None
    """None rounds to nearest."""
    via: DType | None = None
    """Where set, the draws round to this type, and the encoder then takes the nearest level."""


def choose_rounding(step: Step) -> Choice:
    name, merge, encoder = step.name, step.merge, step.encoder
    if merge is None or step.packing or merge.rounding.method == "nearest" or not merge.source.numel:
        return Choice()
    draws = seed_draws(merge.rounding.seed, name)
    can_draw = encoder.takes_draws if encoder else merge.dtype.bits == 16
    if can_draw and (merge.rounding.method == "stochastic" or not _survives(merge, encoder)):
        is_small = merge.source.numel <= _SMALL_WEIGHT
        return Choice(_find_even_draws(name, merge, encoder) if is_small else draws)
    # A 16-bit base has too few values to lie evenly between a format's levels. An update below their spacing
    # would move too many of them or too few, so it first goes into that type, as a plain merge puts it.
    if encoder:
        dtype = find_narrowest_type(views.take_rows(matrix := as_rows(merge), 0, min(matrix.rows, 8)))
        if dtype.bits == 16 and not _survives(replace(merge, dtype=dtype)):
            return Choice(draws, dtype)
    return Choice()


def _survives(merge: Merge, encoder: Encoder | None = None) -> bool:
    measure = sample_rounding(merge, encoder)
    unseen = math.sqrt(1 - measure.count / merge.source.numel)
    return all(_is_surely_kept(share, unseen) for share in measure.shares.values())


def _list_draws(name: str, merge: Merge) -> list[Draws]:
    """The draws to try. Luck does not even out over a small weight's few values, so it gets several."""
    tries = _TRIES if merge.source.numel <= _SMALL_WEIGHT else 1
    return [seed_draws(f"{merge.rounding.seed}:{attempt}", name) for attempt in range(tries)]


def _find_even_draws(name: str, merge: Merge, encoder: Encoder | None) -> Draws:
    """Find the draws with which a small weight comes closest to holding its updates."""
    misses: dict[Draws, float] = {}
    with np.errstate(all="ignore"):
        _, values, turns = Merger(merge, NumpyCpu()).compute_rows(0, as_rows(merge).rows)
        for draws in _list_draws(name, merge):
            if not floats.fits(values, merge.dtype):
                return draws
            encoded, measure = encoder and encoder.encode(values, draws), Measure()
            stored = encoded.restore() if encoded else floats.pick_neighbours(values, merge.dtype, draws)
            measure.add_exactly(turns, values, stored)
            misses[draws] = max(abs(share.survived - 1) for share in measure.shares.values())
            if misses[draws] <= MAY_BE_LOST / 2:
                break
    return min(misses, key=misses.__getitem__)


def sample_rounding(merge: Merge, encoder: Encoder | None = None) -> Measure:
    """What rounding to nearest does to rows from all over a weight."""
    merger, matrix, measure = Merger(merge, NumpyCpu()), as_rows(merge), Measure()
    if not matrix.numel:
        return measure
    unit = encoder.count_block_rows(matrix.columns) if encoder else 1
    with np.errstate(all="ignore"):
        tiles = [merger.compute_rows(*rows) for rows in _spread_ranges(merge, unit)]
        _measure_tile(join_tiles(tiles), merge.dtype, encoder, measure)
        # An update may lie in a few rows, such as those of new tokens.
        missed = {one.adapter for one in merge.placements} - {n for n, s in measure.shares.items() if s.size}
        if missed and measure.count < matrix.numel:
            measure, band = Measure(), unit * matrix.columns
            for rows in split_rows(matrix.rows, matrix.columns, band * max(1, TILE // band)):
                _measure_tile(merger.compute_rows(*rows), merge.dtype, encoder, measure)
    return measure


def _spread_ranges(merge: Merge, unit: int) -> list[tuple[int, int]]:
    """Runs of whole blocks of `unit` rows, from the middle of equal stretches of the weight."""
    matrix = as_rows(merge)
    blocks, wanted = -(-matrix.rows // unit), -(-_SAMPLE_ELEMENTS // (unit * matrix.columns))
    parts = max(placement.part[1] for placement in merge.placements)
    runs = min(max(parts, _FEWEST_RUNS if unit == 1 else min(wanted, _FEWEST_RUNS)), _MOST_RUNS)
    height = -(-wanted // runs)
    if 2 * runs * height >= blocks:
        return [(0, matrix.rows)]
    starts = ((2 * run + 1) * blocks // (2 * runs) - height // 2 for run in range(runs))
    return [(start * unit, min((start + height) * unit, matrix.rows)) for start in starts]


def _measure_tile(tile: Tile, dtype: DType, encoder: Encoder | None, measure: Measure) -> None:
    if tile.before is None or not floats.fits(tile.values, dtype):  # The merge itself will say why.
        return
    if encoder:
        stored, never = (encoder.encode(values).restore() for values in (tile.values, tile.before))
        if _is_coarser(tile.before, never):
            measure.add_exactly(tile.turns, tile.values, stored - never + tile.before)
        else:
            measure.add_quantized(tile.turns, tile.values, stored, never)
    else:
        measure.add_exactly(tile.turns, tile.values, floats.round_to(tile.values, dtype))


def _is_coarser(base: Array, encoded: Array) -> bool:
    """Whether a base has so few levels of its own that its error in the new format is no matter of chance."""
    count = min(base.size - base.size % _NEIGHBOURS, 2 * _SAMPLE_ELEMENTS)
    old, new = (
        np.count_nonzero(np.diff(np.sort(values.reshape(-1)[:count].reshape(-1, _NEIGHBOURS))))
        for values in (base, encoded)
    )
    return bool(old < 0.8 * count and new > 0.97 * old)


def _is_surely_kept(share: Share, unseen: float) -> bool:
    """Whether an update survives, with room for the rows that a sample has not seen and for its noise.

    A base that lies between a format's levels gets the benefit of the doubt. Its own error decides which
    values move, as draws would, and draws on top of that would double the format's noise.
    """
    noise = math.sqrt(share.noise)
    allowed = MAY_BE_LOST * share.size
    margin = unseen * (allowed / 2 + 2 * noise)
    excuse = share.shrinkage + (CERTAIN + 2) * math.sqrt(share.chance)
    # Too much is stored where an update tips many values by a whole step.
    return margin - allowed - excuse <= share.bias <= allowed + share.ties + CERTAIN * noise


_LARGEST_GAIN = 2.0


def store_on_levels(name: str, merger: Merger, packing: Packing) -> Pieces:
    """Store an updated weight on the levels of the quantized one that it replaces.

    Every format is a grid of scales under a table of levels, so this one rounding serves them all.
    """
    merge, matrix, measure, count = merger.merge, merger.matrix, merger.measure, len(packing.tensors)
    original = views.reshape(merge.original or merge.source, matrix.shape)
    seeds = [] if merge.rounding.method == "nearest" else _list_draws(name, merge)
    waiting: Waiting = {}
    for grid, start, rows in _cut_bands(packing, matrix.columns):
        tile = merger.compute_rows(*rows)
        if not floats.fits(tile.values, merge.dtype):
            raise explain_not_finite(name, merge, tile.values)
        before = floats.read_floats(original, *rows)
        band = _Band(grid, start, (tile.values - before).reshape(-1, grid.columns), may_rescale=count > 1)
        draws = [seed.skip(rows[0] * matrix.columns) for seed in seeds]
        stored = band.round(draws, prefers_nearest=merge.rounding.method != "stochastic")
        after = before + grid.rotate(stored.change).reshape(before.shape)
        measure.add_exactly(tile.turns or {0: before}, tile.values, after)
        measure.changed |= bool(stored.change.any())
        measure.is_stochastic |= stored.is_drawn
        for slot, view in enumerate(grid.stored_views[:count]):
            row, part = (start // grid.block[0], band.cells[slot - 1]) if slot else (start, stored.codes)
            if (data := restore_layout(view, row, part, waiting)) is not None:
                yield slot, floats.as_bytes(data)


def _cut_bands(packing: Packing, columns: int) -> Iterator[tuple[Grid, int, tuple[int, int]]]:
    """Each band's grid, its first row there, and its rows in the weight, which has so many `columns`."""
    first = 0
    for grid in packing.grids:
        rows = [view.unit for view in (grid.codes, grid.scales) if isinstance(view, Reversible)]
        height = math.lcm(*rows, grid.block[0] if len(packing.tensors) > 1 else 1)
        unit = math.lcm(height * grid.columns, columns)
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
        self.cells = [grid.read_cells(part, *self.rows) for part in grid.stored_views[1:]]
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
        first = self.rows[0] // grid.block[0]
        for place, view in enumerate(grid.stored_views[1:]):
            values = floats.widen(self.cells[place], view.dtype) * (1 / factors if grid.divides else factors)
            self.cells[place] = np.where(factors > 1, hold_scales(view, first, values), self.cells[place])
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

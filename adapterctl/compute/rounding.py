"""The choice between rounding a weight to nearest and rounding it stochastically."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from adapterctl.adapters.formulas import Matrix
from adapterctl.compute.audit import find_narrowest_type
from adapterctl.compute.cpu import Cpu
from adapterctl.compute.measure import CERTAIN, MAY_BE_LOST, Measure, Share
from adapterctl.compute.merging import Tile, as_rows, join_tiles, merge_ranges
from adapterctl.plan.plan import Merge, Step
from adapterctl.quantization.codec import Encoder
from adapterctl.tensors import floats, views
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.dtypes import DType
from adapterctl.tensors.floats import Draws, pick_neighbours, seed_draws
from adapterctl.tensors.ref import TILE, split_rows

_SAMPLE_ELEMENTS = 1 << 14
_FEWEST_RUNS, _MOST_RUNS = 4, 16
_TRIES = 32
_NEIGHBOURS = 64
"""So many values in a row have at most two scales in most formats."""


class _Numpy(Cpu):
    """A device that uses only numpy, since a kernel's or a GPU's last bit must not tip the choice."""

    def add_product(self, tile: Matrix, left: Matrix, right: Matrix) -> None:
        tile += left @ right

    def uses_kernel(self, *dtypes: DType) -> bool:
        return False


class Choice(NamedTuple):
    draws: Draws | None = None
    """None rounds to nearest."""
    through: DType | None = None
    """Where set, the draws round to this type, and the encoder then takes the nearest level."""


def choose_rounding(step: Step) -> Choice:
    name, merge, encoder = step.name, step.merge, step.encoder
    if merge is None or merge.rounding.method == "nearest" or not merge.source.numel:
        return Choice()
    draws = seed_draws(merge.rounding.seed, name)
    can_draw = encoder.takes_draws if encoder else merge.dtype.bits == 16
    if can_draw and (merge.rounding.method == "stochastic" or not _survives(merge, encoder)):
        is_small = merge.source.numel <= 2 * _SAMPLE_ELEMENTS
        return Choice(_find_even_draws(name, merge, encoder) if is_small else draws)
    # A 16-bit base has too few values to lie evenly between a format's levels. An update below their spacing
    # would move too many of them or too few, so it first goes into that type, as a plain merge puts it.
    if (
        encoder
        and (dtype := _find_base_type(merge)).bits == 16
        and not _survives(replace(merge, dtype=dtype))
    ):
        return Choice(draws, dtype)
    return Choice()


def _survives(merge: Merge, encoder: Encoder | None = None) -> bool:
    measure = sample_rounding(merge, encoder)
    unseen = math.sqrt(1 - measure.count / merge.source.numel)
    return all(_is_surely_kept(share, unseen) for share in measure.shares.values())


def _find_base_type(merge: Merge) -> DType:
    return find_narrowest_type(views.take_rows(matrix := as_rows(merge), 0, min(matrix.rows, 8)))


def _find_even_draws(name: str, merge: Merge, encoder: Encoder | None) -> Draws:
    """Find the best of several draws, because luck does not even out over a small weight's few values."""
    misses: dict[Draws, float] = {}
    with np.errstate(all="ignore"):
        (tile,) = merge_ranges(merge, _Numpy(), [(0, as_rows(merge).rows)])
        for attempt in range(_TRIES):
            draws, measure = seed_draws(f"{merge.rounding.seed}:{attempt}", name), Measure()
            if not floats.fits(tile.values, merge.dtype):
                return draws
            stored = (
                encoder.encode(tile.values, draws).restore()
                if encoder
                else pick_neighbours(tile.values, merge.dtype, draws)
            )
            measure.add_exactly(tile.turns, tile.values, stored)
            misses[draws] = max(abs(share.survived - 1) for share in measure.shares.values())
            if misses[draws] <= MAY_BE_LOST / 2:
                break
    return min(misses, key=misses.__getitem__)


def sample_rounding(merge: Merge, encoder: Encoder | None = None) -> Measure:
    """What rounding to nearest does to rows from all over a weight."""
    matrix, measure = as_rows(merge), Measure()
    if not matrix.numel:
        return measure
    unit = encoder.count_block_rows(matrix.columns) if encoder else 1
    with np.errstate(all="ignore"):
        tiles = list(merge_ranges(merge, _Numpy(), _spread_ranges(merge, unit)))
        _measure_tile(join_tiles(tiles), merge.dtype, encoder, measure)
        # An update may lie in a few rows, such as those of new tokens.
        missed = {one.adapter for one in merge.placements} - {n for n, s in measure.shares.items() if s.size}
        if missed and measure.count < matrix.numel:
            measure, band = Measure(), unit * matrix.columns
            ranges = list(split_rows(matrix.rows, matrix.columns, band * max(1, TILE // band)))
            for tile in merge_ranges(merge, _Numpy(), ranges):
                _measure_tile(tile, merge.dtype, encoder, measure)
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

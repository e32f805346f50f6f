"""How many times a tensor holds an update, given the tensor it started from."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from adapterctl.compute.cpu import Cpu
from adapterctl.compute.measure import CERTAIN, Measure, Share, Sums, sum_tile
from adapterctl.compute.merging import Merger, Tile, as_rows
from adapterctl.compute.statistics import measure_tensor_distance, read_flat_tiles
from adapterctl.plan.plan import Merge
from adapterctl.tensors import BF16, F16, F32, Array, DType, TensorRef, floats, has_same_bytes, np, views

Verdict = Literal["once", "absent", "twice", "scaled", "altered", "lost", "undecided"]

_SCALE_TOLERANCE = 0.03
# Other tools round the factors or the update before adding it. That costs about 1% of the update in
# bfloat16, and doubles the squared rounding error at most.
_UPDATE_TOLERANCE = 0.03
_ROUNDING_TOLERANCE = 4.0
_STRAY_TOLERANCE = 0.01
# The squared error of the coarsest formats, over the squares of the weight.
_QUANTIZATION_TOLERANCE = 0.5


@dataclass
class Audit:
    verdict: Verdict
    times: float | None
    """The multiple of the update that fits best. None where rounding would leave nothing of it."""
    shares: dict[int, Share] = field(default_factory=dict)
    """How much it holds of each adapter's update. Summed over a model, these show what one tensor cannot."""


def audit(merge: Merge, found: TensorRef, is_quantized: bool = False) -> Audit:
    """Compare every element with what a correct merge stores, at the precision that `found` shows."""
    found = views.reshape(found, as_rows(merge).shape)
    with np.errstate(all="ignore"):
        result = (_audit_quantized if is_quantized else _audit_floats)(merge, found)
    if result.verdict == "once" and (lost := [one for one in result.shares.values() if one.is_lost]):
        return replace(result, verdict="lost", times=min(share.survived for share in lost))
    return result


def _pair_tiles(merge: Merge, found: TensorRef) -> Iterator[tuple[Tile, Array, Array]]:
    """Each updated tile, its values before, and the rows that `found` stores in its place."""
    reader = Cpu()
    for tile in Merger(merge).compute_tiles():
        if tile.before is not None:
            yield tile, tile.before, reader.read_stored(found, tile.start, tile.start + len(tile.values))


def _audit_floats(merge: Merge, found: TensorRef) -> Audit:
    grid, totals, measure = find_narrowest_type(found), np.zeros(len(Sums._fields)), Measure()
    first, *others = {placement.adapter for placement in merge.placements}
    for tile, before, stored in _pair_tiles(merge, found):
        totals += sum_tile(before, tile.values, stored, found.dtype, grid)
        if others:
            measure.add_exactly(tile.turns, tile.values, floats.widen(stored, found.dtype))
    sums = Sums(*map(float, totals))
    result, noise = _judge_as_nearest(sums, found.numel), sums.distance * sums.size / found.numel
    if result.verdict != "once" and grid.bits == 16 and _is_stochastic_merge(sums):
        result, noise = Audit("once", 1 + sums.bias / sums.size), abs(sums.bias_variance)
    elif result.verdict == "scaled" and abs(sums.bias - sums.size) <= 2 * _SCALE_TOLERANCE * sums.size:
        result = Audit("twice", 1 + sums.bias / sums.size)
    return replace(result, shares=measure.shares or {first: Share(sums.size, sums.bias, noise)})


def _audit_quantized(merge: Merge, found: TensorRef) -> Audit:
    """Audit levels that any tool may have chosen. The error is noise unless it leans with the update."""
    measure, whole, squares, step, is_moved = Measure(), Measure(), 0.0, 0.0, False
    is_alone = len({placement.adapter for placement in merge.placements}) == 1
    for tile, before, stored in _pair_tiles(merge, found):
        stored = floats.widen(stored, found.dtype)
        measure.add_exactly(tile.turns, tile.values, stored)
        if not is_alone:
            whole.add_exactly({0: before}, tile.values, stored)
        squares += float(np.vdot(tile.values, tile.values))
        step = step or _estimate_step(stored)
        is_moved = is_moved or not np.array_equal(stored, before)
    if not measure.error <= _QUANTIZATION_TOLERANCE * squares + 4 * measure.update:
        return Audit("altered", None)
    if not measure.update:
        return Audit("undecided", None)
    # Stochastic rounding may move so few values that their errors do not show how much is left to chance.
    variance = step * min(2 * math.sqrt(measure.update / measure.count), step / 6)
    for share in (*measure.shares.values(), *whole.shares.values()):
        share.excuse(measure.error, squares)
        share.chance = variance * share.size
    (share,) = (measure if is_alone else whole).shares.values()
    verdict = judge_share(share)
    if not is_moved:
        return Audit(verdict, None, measure.shares) if verdict == "undecided" else Audit("absent", 0.0)
    return Audit(verdict, share.survived, measure.shares)


def _estimate_step(stored: Array) -> float:
    """The usual gap between two levels, from runs of values that are short enough to share a scale."""
    flat = stored.reshape(-1)[: min(stored.size // 32, 128) * 32]
    gaps = np.diff(np.sort(flat.reshape(-1, 32)))
    return float(np.quantile(gaps[gaps > 0], 0.25)) if (gaps > 0).any() else 0.0


def judge_share(share: Share) -> Verdict:
    """Which multiple of its update a quantized tensor holds, or several together, as far as noise shows."""
    times, noise = share.survived, (CERTAIN + 1) * share.deviation / share.size
    tolerance = _SCALE_TOLERANCE + noise
    if -tolerance - share.shrinkage / share.size <= times - 1 <= tolerance + share.ties / share.size:
        return "once" if noise < 0.5 else "undecided"
    if abs(times) <= tolerance:
        return "absent"
    return "twice" if abs(times - 2) <= 2 * tolerance else "scaled"


def _is_stochastic_merge(sums: Sums) -> bool:
    """Whether each value is a neighbour of the exact one, with no lean for or against the update."""
    return (
        sums.moved > 0
        and sums.size > 0
        and sums.strayed <= _STRAY_TOLERANCE**2 * sums.size
        and abs(sums.bias) <= _SCALE_TOLERANCE * sums.size + 5 * math.sqrt(abs(sums.bias_variance))
    )


def _judge_as_nearest(sums: Sums, elements: int) -> Audit:
    seen, if_once, if_twice, size, distance, rounding, moved, *_ = sums
    if not math.isfinite(distance):
        return Audit("altered", None)
    if if_once <= 0:
        return Audit("undecided" if distance <= _ROUNDING_TOLERANCE * rounding else "altered", None)
    times = seen / if_once
    # Noise that is not aligned with the update averages out over the elements.
    noise = math.sqrt(rounding * size / elements) / if_once
    tolerance = min(0.4, _SCALE_TOLERANCE + 4 * noise)
    if not moved or abs(times) <= tolerance:
        return Audit("absent", times)
    if abs(times - 1) <= tolerance:
        is_close = distance <= _ROUNDING_TOLERANCE * rounding + _UPDATE_TOLERANCE**2 * size
        return Audit("once" if is_close else "altered", times)
    # Merging twice rounds twice, which keeps either what one merge keeps, doubled, or what 2Δ would.
    is_twice = min(abs(times - 2), abs(seen - if_twice) / if_once) <= 2 * tolerance
    return Audit("twice" if is_twice else "scaled", times)


def is_rounding_of(found: TensorRef, source: TensorRef) -> bool:
    """Whether `found` holds `source`'s values, as they are or rounded to the precision that it has."""
    if found.shape != source.shape or has_same_bytes(found, source):
        return found.shape == source.shape
    if not (found.dtype.is_float and source.dtype.is_float):
        return False
    return any(
        all(
            np.array_equal(stored, floats.round_to(values, dtype), equal_nan=True)
            for stored, values in zip(read_flat_tiles(found), read_flat_tiles(source), strict=True)
        )
        for dtype in ((found.dtype,) if found.dtype.bits == 16 else (F32, BF16, F16))
    )


def find_narrowest_type(tensor: TensorRef) -> DType:
    """Find the narrowest type that holds the values. A model may be saved in another than it was made in."""
    if tensor.dtype == BF16:
        return tensor.dtype
    values = next(read_flat_tiles(tensor))
    return next((half for half in (BF16, F16) if np.array_equal(values, floats.round_to(values, half))), F32)


def is_within(found: TensorRef, source: TensorRef, noise: float) -> bool:
    """Whether `found` is no further from `source` than `noise` times the size of `source`."""
    if found.shape != source.shape:
        return False
    distance = measure_tensor_distance(found, source, 0, 0)
    return distance.squares <= noise**2 * distance.second_squares

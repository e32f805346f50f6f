"""How many times a tensor holds an update, given the tensor it started from."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from adapterctl.compute.cpu import Cpu
from adapterctl.compute.measure import Measure, Sums, sum_tile
from adapterctl.compute.merging import as_rows, merge_tiles
from adapterctl.compute.statistics import read_flat_tiles
from adapterctl.plan.steps import Merge
from adapterctl.tensors import floats, views
from adapterctl.tensors.arrays import np
from adapterctl.tensors.dtypes import BF16, F16, F32, DType
from adapterctl.tensors.ref import TensorRef, has_same_bytes

Verdict = Literal["once", "absent", "twice", "scaled", "altered", "undecided"]

_SCALE_TOLERANCE = 0.03
# Other tools round the factors or the update before adding it. That costs about 1% of the update in
# bfloat16, and doubles the squared rounding error at most.
_UPDATE_TOLERANCE = 0.03
_ROUNDING_TOLERANCE = 4.0
_STRAY_TOLERANCE = 0.01


@dataclass
class Audit:
    verdict: Verdict
    times: float | None
    """The multiple of the update that fits best. None where rounding would leave nothing of it."""


def audit(merge: Merge, found: TensorRef, is_quantized: bool = False) -> Audit:
    """Every element is compared with what a correct merge stores, at the precision that `found` shows."""
    found = views.reshape(found, as_rows(merge).shape)
    grid = F32 if is_quantized else find_narrowest_type(found)
    reader, totals = Cpu(), np.zeros(len(Sums._fields))
    with np.errstate(all="ignore"):
        for tile in merge_tiles(merge, Cpu(), Measure()):
            if tile.before is not None:
                stored = reader.read_stored(found, tile.start, tile.start + len(tile.values))
                totals += sum_tile(tile.before, tile.values, stored, found.dtype, grid)
    sums = Sums(*map(float, totals))
    result = _judge_as_nearest(sums, found.numel, is_quantized)
    if result.verdict != "once" and grid.bits == 16 and _is_stochastic_merge(sums):
        return Audit("once", 1 + sums.bias / sums.size)
    return result


def _is_stochastic_merge(sums: Sums) -> bool:
    """Each value is a neighbour of the exact one, and they lean neither with the update nor against it."""
    return (
        sums.moved > 0
        and sums.size > 0
        and sums.strayed <= _STRAY_TOLERANCE**2 * sums.size
        and abs(sums.bias) <= _SCALE_TOLERANCE * sums.size + 5 * math.sqrt(abs(sums.bias_variance))
    )


def _judge_as_nearest(sums: Sums, elements: int, is_quantized: bool) -> Audit:
    seen, if_once, if_twice, size, distance, rounding, moved, *_ = sums
    if not math.isfinite(distance):
        return Audit("altered", None)
    if if_once <= 0:
        return Audit("undecided" if distance <= _ROUNDING_TOLERANCE * rounding else "altered", None)
    times = seen / if_once
    # Noise that is not aligned with the update averages out over the elements.
    noise = math.sqrt((distance if is_quantized else rounding) * size / elements) / if_once
    tolerance = min(0.4, _SCALE_TOLERANCE + 4 * noise)
    if not moved or abs(times) <= tolerance:
        return Audit("absent", times)
    if abs(times - 1) <= tolerance:
        is_close = distance <= _ROUNDING_TOLERANCE * rounding + _UPDATE_TOLERANCE**2 * size
        return Audit("once" if is_close or is_quantized else "altered", times)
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
    """A model that was merged in 16 bits may have been saved in 32."""
    if tensor.dtype.bits == 16:
        return tensor.dtype
    values = next(read_flat_tiles(tensor))
    return next(
        (dtype for dtype in (BF16, F16) if np.array_equal(values, floats.round_to(values, dtype))), F32
    )

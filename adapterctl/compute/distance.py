"""How far apart two tensors, or two updates, are."""

from __future__ import annotations

import math
from typing import NamedTuple

from adapterctl.adapters.update import Update
from adapterctl.compute.cpu import Cpu
from adapterctl.compute.statistics import compute_inner_product
from adapterctl.tensors import floats, kernel, views
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.ref import TensorRef, split_rows


class TensorDistance(NamedTuple):
    largest: float
    relative: float
    """‖a − b‖ over the larger of ‖a‖ and ‖b‖."""
    within_tolerance: bool


class UpdateDistance(NamedTuple):
    first_norm: float
    second_norm: float
    distance: float
    cosine: float


class _Gaps(NamedTuple):
    largest: float
    squares: float
    first_squares: float
    second_squares: float
    within_tolerance: bool


def measure_tensor_distance(first: TensorRef, second: TensorRef, atol: float, rtol: float) -> TensorDistance:
    """For tensors of one shape. As in numpy, each element may differ by `atol + rtol·|second|`."""
    first, second = (views.reshape(tensor, (tensor.numel,)) for tensor in (first, second))
    readers = Cpu(), Cpu()
    largest, squares, within = 0.0, np.zeros(3), True
    with np.errstate(all="ignore"):
        for rows in split_rows(first.numel, 1, Cpu.tile_elements):
            gaps = None
            if kernel.handles(first.dtype, second.dtype):
                a, b = readers[0].read_stored(first, *rows), readers[1].read_stored(second, *rows)
                gaps = _Gaps(*kernel.compiled.compare(a, first.dtype.code, b, second.dtype.code, atol, rtol))
            if gaps is None or not math.isfinite(gaps.squares):
                gaps = _measure_gaps(_read_exactly(first, *rows), _read_exactly(second, *rows), atol, rtol)
            largest, within = max(largest, gaps.largest), within and gaps.within_tolerance
            squares += [gaps.squares, gaps.first_squares, gaps.second_squares]
        size = max(squares[1:])
        return TensorDistance(largest, math.sqrt(squares[0] / size) if size else largest, within)


def _measure_gaps(a: Array, b: Array, atol: float, rtol: float) -> _Gaps:
    gap = np.abs(a - b)
    if not np.isfinite(gap).all():  # The same NaN or infinity on both sides is no difference.
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        gap = np.where(same, 0, np.where(np.isfinite(gap), gap, np.inf))
        a, b = (np.where(np.isfinite(values), values, 0) for values in (a, b))
    worst = float(gap.max())
    squares, first, second = (float(np.vdot(values, values).real) for values in (gap, a, b))
    return _Gaps(worst, squares, first, second, worst <= atol or bool((gap <= atol + rtol * np.abs(b)).all()))


def measure_update_distance(first: Update, second: Update) -> UpdateDistance:
    aa, bb, ab = (
        compute_inner_product(first, first),
        compute_inner_product(second, second),
        compute_inner_product(first, second),
    )
    if not math.isfinite(aa + bb + ab):
        return UpdateDistance(math.sqrt(abs(aa)), math.sqrt(abs(bb)), math.inf, math.nan)
    a, b = math.sqrt(max(0.0, aa)), math.sqrt(max(0.0, bb))
    cosine = max(-1.0, min(1.0, ab / (a * b))) if a and b else float(a == b)
    return UpdateDistance(a, b, math.sqrt(max(0.0, aa + bb - 2 * ab)), cosine)


def _read_exactly(flat: TensorRef, start: int, stop: int) -> Array:
    """Wide enough to hold each value exactly; for 64-bit integers, as wide as the machine has."""
    if flat.dtype.numpy and flat.dtype.code not in ("F16", "F32"):
        raw = floats.read_raw(flat, start, stop)
        return raw.astype(np.result_type(raw, np.longdouble if raw.dtype.kind in "iu" else np.float64))
    return floats.read_floats(flat, start, stop)

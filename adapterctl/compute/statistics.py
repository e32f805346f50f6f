"""Facts about values: finiteness, the size of an update, and how far apart two tensors or updates are."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from adapterctl.adapters.update import Lora, Update
from adapterctl.compute.cpu import Cpu
from adapterctl.tensors import TILE, Array, TensorRef, floats, kernel, np, split_rows, views


def read_flat_tiles(tensor: TensorRef) -> Iterator[Array]:
    flat = views.flatten(tensor)
    return (floats.read_floats(flat, *rows) for rows in split_rows(flat.numel, 1, 4 * TILE))


def is_finite(tensor: TensorRef) -> bool:
    return all(np.isfinite(values).all() for values in read_flat_tiles(tensor))


def is_filled_with(tensor: TensorRef, value: float) -> bool:
    return all((values == value).all() for values in read_flat_tiles(tensor))


def compute_parts(updates: Sequence[Update]) -> Iterator[Array]:
    """Each tile's rows of all the updates, stacked. Tiles are the smaller the more updates there are."""
    rows, columns = updates[0].shape[0], math.prod(updates[0].shape[1:])
    device = Cpu()
    formulas = [update.formula(device, 1.0, transposed=False) for update in updates]
    for start, stop in split_rows(rows, columns * -(-len(updates) // 2)):
        parts = np.zeros((len(updates), stop - start, columns), np.float32)
        for formula, part in zip(formulas, parts, strict=True):
            formula.apply(part, start)
        yield parts


def compute_dense_tiles(update: Update) -> Iterator[Array]:
    """The rows of an additive update, as [out, in·kernel]."""
    fused = update.as_parameter()
    for matrix in map(fused.expert, range(fused.experts)) if fused else [update]:
        yield from (part for (part,) in compute_parts([matrix]))


def compute_inner_product(first: Update, second: Update) -> float:
    """⟨Δ₁, Δ₂⟩ for updates of one shape. For two LoRAs of low rank it comes from rank × rank products."""
    with np.errstate(all="ignore"):
        if (left := first.as_lora()) and (right := second.as_lora()):
            return left.scale * right.scale * _multiply_loras(left, right)
        if (ours := first.as_parameter()) and (theirs := second.as_parameter()):
            return sum(compute_inner_product(ours.expert(n), theirs.expert(n)) for n in range(ours.experts))
        pairs = zip(compute_dense_tiles(first), compute_dense_tiles(second), strict=True)
        return sum(float(np.vdot(one.astype(np.float64), other)) for one, other in pairs)


def _multiply_loras(first: Lora, second: Lora) -> float:
    b1, a1 = ours = first.factors()
    b2, a2 = theirs = ours if first is second else second.factors()
    if a1.rows * a2.rows > b1.rows * a1.columns:  # The update itself is then the smaller matrix.
        one = multiply_exactly(*map(floats.read_floats, ours))
        other = one if theirs is ours else multiply_exactly(*map(floats.read_floats, theirs))
        return float(np.vdot(one, other))
    turned = views.transpose(a1)
    gram = _compute_gram(turned, turned if a1 is a2 else views.transpose(a2))
    return float(np.vdot(_compute_gram(b1, b2), gram))


def multiply_exactly(left: Array, right: Array) -> Array:
    """`left @ right` in float64, without a copy of either in that type."""
    product = np.zeros((len(left), right.shape[1]))
    for start, stop in split_rows(len(right), max(product.shape), 8 * TILE):
        product += left[:, start:stop].astype(np.float64) @ right[start:stop]
    return product


def measure_update_norm(update: Update) -> float | None:
    """The Frobenius norm of Δ; for DoRA, of its low-rank part. None where Δ depends on the base."""
    if not update.is_additive and not update.as_lora():
        return None
    squares = compute_inner_product(update, update)
    return squares if math.isnan(squares) else math.sqrt(max(0.0, squares))


def _compute_gram(first: TensorRef, second: TensorRef) -> Array:
    """`firstᵀ @ second`, in float64: differences of these sums lose half their digits."""
    gram = np.zeros((first.columns, second.columns))
    for start, stop in split_rows(first.rows, max(first.columns, second.columns), 8 * TILE):
        one = floats.read_floats(first, start, stop).astype(np.float64)
        gram += one.T @ (one if first is second else floats.read_floats(second, start, stop))
    return gram


class TensorDistance(NamedTuple):
    """The largest gap between two tensors, and the sums of the squares of the gaps and of each tensor."""

    largest: float
    squares: float
    first_squares: float
    second_squares: float
    within_tolerance: bool

    @property
    def relative(self) -> float:
        """‖a − b‖ over the larger of ‖a‖ and ‖b‖."""
        size = max(self.first_squares, self.second_squares)
        return math.sqrt(self.squares / size) if size else self.largest


def measure_tensor_distance(first: TensorRef, second: TensorRef, atol: float, rtol: float) -> TensorDistance:
    """Compare tensors of one shape. Each element may differ by `atol + rtol·|second|`."""
    first, second, readers = views.flatten(first), views.flatten(second), (Cpu(), Cpu())
    largest, sums, within = 0.0, np.zeros(3), True
    with np.errstate(all="ignore"):
        for rows in split_rows(first.numel, 1, Cpu.tile_elements):
            gaps: Any = None
            if kernel.handles(first.dtype, second.dtype):
                a, b = readers[0].read_stored(first, *rows), readers[1].read_stored(second, *rows)
                gaps = kernel.compiled.compare(a, first.dtype.code, b, second.dtype.code, atol, rtol)
            if gaps is None or not math.isfinite(gaps[1]):
                gaps = _measure_gaps(_read_exactly(first, *rows), _read_exactly(second, *rows), atol, rtol)
            worst, *squares, is_close = gaps
            largest, sums, within = max(largest, worst), sums + squares, within and is_close
    return TensorDistance._make([largest, *sums.tolist(), within])


def _measure_gaps(a: Array, b: Array, atol: float, rtol: float) -> TensorDistance:
    gap = np.abs(a - b)
    if not np.isfinite(gap).all():  # The same NaN or infinity on both sides is no difference.
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        gap = np.where(same, 0, np.where(np.isfinite(gap), gap, np.inf))
        a, b = (np.where(np.isfinite(values), values, 0) for values in (a, b))
    worst = float(gap.max())
    squares, first, second = (float(np.vdot(values, values).real) for values in (gap, a, b))
    within = worst <= atol or bool((gap <= atol + rtol * np.abs(b)).all())
    return TensorDistance(worst, squares, first, second, within)


def measure_update_distance(first: Update, second: Update) -> tuple[float, float, float, float]:
    """The norm of each update, that of their difference, and the cosine of their angle."""
    aa, bb = compute_inner_product(first, first), compute_inner_product(second, second)
    ab = compute_inner_product(first, second)
    if not math.isfinite(aa + bb + ab):
        return math.sqrt(abs(aa)), math.sqrt(abs(bb)), math.inf, math.nan
    a, b = math.sqrt(max(0.0, aa)), math.sqrt(max(0.0, bb))
    cosine = max(-1.0, min(1.0, ab / (a * b))) if a and b else float(a == b)
    return a, b, math.sqrt(max(0.0, aa + bb - 2 * ab)), cosine


def _read_exactly(flat: TensorRef, start: int, stop: int) -> Array:
    """Read values in a type that holds them exactly, or for 64-bit integers in the widest there is."""
    if flat.dtype.numpy and flat.dtype.code not in ("F16", "F32"):
        raw = floats.read_raw(flat, start, stop)
        return raw.astype(np.result_type(raw, np.longdouble if raw.dtype.kind in "iu" else np.float64))
    return floats.read_floats(flat, start, stop)

"""Facts about values: finiteness, and the size of an update."""

from __future__ import annotations

import math
from collections.abc import Iterator

from adapterctl.adapters.update import Update
from adapterctl.compute.cpu import Cpu
from adapterctl.tensors import floats, views
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.ref import TILE, TensorRef, split_rows


def read_flat_tiles(tensor: TensorRef) -> Iterator[Array]:
    flat = views.reshape(tensor, (tensor.numel,))
    for start, stop in split_rows(tensor.numel, 1, 4 * TILE):
        yield floats.read_floats(flat, start, stop)


def is_finite(tensor: TensorRef) -> bool:
    return all(np.isfinite(values).all() for values in read_flat_tiles(tensor))


def is_filled_with(tensor: TensorRef, value: float) -> bool:
    return all((values == value).all() for values in read_flat_tiles(tensor))


def compute_dense_tiles(update: Update) -> Iterator[Array]:
    """The rows of an additive update, as [out, in·kernel]."""
    if fused := update.as_parameter():
        for index in range(fused.experts):
            yield from compute_dense_tiles(fused.expert(index))
        return
    rows, columns = update.shape[0], math.prod(update.shape[1:])
    formula = update.formula(Cpu(), 1.0, transposed=False)
    for start, stop in split_rows(rows, columns):
        tile = np.zeros((stop - start, columns), np.float32)
        formula.apply(tile, start)
        yield tile


def compute_inner_product(first: Update, second: Update) -> float:
    """⟨Δ₁, Δ₂⟩ for updates of one shape. For two LoRAs it comes from rank × rank products alone."""
    with np.errstate(all="ignore"):
        if (left := first.as_lora()) and (right := second.as_lora()):
            (b1, a1), (b2, a2) = left.factors(), right.factors()
            cores = _compute_gram(b1, b2) * _compute_gram(views.transpose(a1), views.transpose(a2))
            return left.scale * right.scale * float(cores.sum())
        if (ours := first.as_parameter()) and (theirs := second.as_parameter()):
            return sum(compute_inner_product(ours.expert(n), theirs.expert(n)) for n in range(ours.experts))
        pairs = zip(compute_dense_tiles(first), compute_dense_tiles(second), strict=True)
        return sum(float(np.vdot(one.astype(np.float64), other)) for one, other in pairs)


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
        one, other = (
            floats.read_floats(factor, start, stop).astype(np.float64) for factor in (first, second)
        )
        gram += one.T @ other
    return gram

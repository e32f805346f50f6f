"""Facts about values: finiteness, and the size of an update."""

from __future__ import annotations

import math
from collections.abc import Iterator

from adapterctl.adapters.kinds.lora import Lora
from adapterctl.adapters.kinds.parameter import ParameterLora
from adapterctl.adapters.update import Update
from adapterctl.compute.cpu import Cpu
from adapterctl.tensors import floats, views
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.ref import TILE, TensorRef, row_tiles


def flat_tiles(tensor: TensorRef) -> Iterator[Array]:
    flat = views.reshape(tensor, (tensor.numel,))
    for start, stop in row_tiles(tensor.numel, 1, 4 * TILE):
        yield floats.read_floats(flat, start, stop)


def is_finite(tensor: TensorRef) -> bool:
    return all(np.isfinite(values).all() for values in flat_tiles(tensor))


def is_zero(tensor: TensorRef) -> bool:
    return not any(values.any() for values in flat_tiles(tensor))


def dense_tiles(update: Update) -> Iterator[Array]:
    """The rows of an additive update, as [out, in·kernel]."""
    if isinstance(update, ParameterLora):
        for index in range(update.experts):
            yield from dense_tiles(update.expert(index))
        return
    rows, columns = update.shape[0], math.prod(update.shape[1:])
    formula = update.formula(Cpu(), 1.0, transposed=False)
    for start, stop in row_tiles(rows, columns):
        tile = np.zeros((stop - start, columns), np.float32)
        formula.apply(tile, start)
        yield tile


def inner_product(first: Update, second: Update) -> float:
    """⟨Δ₁, Δ₂⟩ for updates of one shape. For two LoRAs it comes from rank × rank products alone."""
    with np.errstate(all="ignore"):
        if isinstance(first, Lora) and isinstance(second, Lora):
            (b1, a1), (b2, a2) = first.factors(), second.factors()
            cores = _gram(b1, b2) * _gram(views.transpose(a1), views.transpose(a2))
            return first.scale * second.scale * float(cores.sum())
        if isinstance(first, ParameterLora) and isinstance(second, ParameterLora):
            return sum(
                inner_product(first.expert(index), second.expert(index)) for index in range(first.experts)
            )
        pairs = zip(dense_tiles(first), dense_tiles(second), strict=True)
        return sum(float(np.vdot(one.astype(np.float64), other)) for one, other in pairs)


def update_norm(update: Update) -> float | None:
    """The Frobenius norm of Δ; for DoRA, of its low-rank part. None where Δ depends on the base."""
    if not update.is_additive and not isinstance(update, Lora):
        return None
    squares = inner_product(update, update)
    return squares if math.isnan(squares) else math.sqrt(max(0.0, squares))


def _gram(first: TensorRef, second: TensorRef) -> Array:
    """`firstᵀ @ second`, in float64: differences of these sums lose half their digits."""
    gram = np.zeros((first.columns, second.columns))
    for start, stop in row_tiles(first.rows, max(first.columns, second.columns), 8 * TILE):
        one, other = (
            floats.read_floats(factor, start, stop).astype(np.float64) for factor in (first, second)
        )
        gram += one.T @ other
    return gram

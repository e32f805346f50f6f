"""A tensor with its updates applied, tile by tile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from adapterctl.adapters.update import Formula, Matrix
from adapterctl.compute.cpu import Cpu
from adapterctl.compute.measure import Measure
from adapterctl.compute.statistics import is_finite
from adapterctl.errors import Code, InputError
from adapterctl.plan.steps import Merge
from adapterctl.tensors import floats, kernel, views
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.dtypes import DType
from adapterctl.tensors.ref import TensorRef, split_rows
from adapterctl.tensors.stochastic import Draws, seed_draws

# Measuring a tile costs as much as merging it, and one in this many gives the figure to two digits.
_MEASURED_EVERY = 16


class Tile(NamedTuple):
    start: int
    """Its first row in `as_rows(merge.source)`."""
    values: Matrix
    """float32 on the device, valid until the next tile."""
    before: Array | None
    """The values before the updates, where the tile is to be measured."""


class _Rows(NamedTuple):
    """A tile that has not been read yet."""

    matrix: TensorRef
    start: int
    height: int
    formulas: list[tuple[Formula, int]]
    """Each with the row, in its own count, at which this part of the matrix begins."""
    start_in_part: int
    is_measured: bool


def as_rows(merge: Merge) -> TensorRef:
    """The source as the matrix that formulas see. Stacked experts lie one under the other."""
    source = merge.source
    # In a stack of one, only the update's height tells an expert from a convolution with one output.
    if len(source.shape) == 3 and any(
        placement.part[1] > 1 or source.rows == 1 < placement.update.shape[0]
        for placement in merge.placements
    ):
        return views.reshape(source, (source.shape[0] * source.shape[1], source.shape[2]))
    return views.as_matrix(source)


def merge_tiles(
    merge: Merge, device: Cpu, measure: Measure, tile_elements: int | None = None
) -> Iterator[Tile]:
    for rows in _cut_rows(merge, device, measure, tile_elements):
        yield _compute_tile(rows, device)


def _cut_rows(
    merge: Merge, device: Cpu, measure: Measure, tile_elements: int | None = None
) -> Iterator[_Rows]:
    """Tiles are measured at intervals, and all of them until `measure` has seen a change."""
    matrix = as_rows(merge)
    parts = max((placement.part[1] for placement in merge.placements), default=1)
    height = matrix.rows // parts
    by_part = defaultdict(list)
    for placement in merge.placements:
        index, count = placement.part
        span = parts // count
        for offset in range(span):
            by_part[index * span + offset].append((placement, offset * height))
    ranges = list(split_rows(height, matrix.columns, tile_elements or device.tile_elements))
    for part in range(parts):
        first = part * height
        formulas: list[tuple[Formula, int]] = []
        for placement, offset in by_part[part]:
            formula = placement.update.formula(device, placement.weight, placement.transposed)
            for start, stop in ranges if formula.needs_survey else ():
                formula.survey(
                    _apply_formulas(formulas, device.read_tile(matrix, first + start, first + stop), start),
                    start,
                )
            formulas.append((formula, offset))
        for number, (start, stop) in enumerate(ranges):
            is_measured = bool(formulas) and (number % _MEASURED_EVERY == 0 or not measure.changed)
            yield _Rows(matrix, first + start, stop - start, formulas, start, is_measured)


def _compute_tile(rows: _Rows, device: Cpu) -> Tile:
    values = device.read_tile(rows.matrix, rows.start, rows.start + rows.height)
    before = device.to_host(values).copy() if rows.is_measured else None
    return Tile(rows.start, _apply_formulas(rows.formulas, values, rows.start_in_part), before)


def compute_merged_bytes(
    name: str, merge: Merge, device: Cpu, measure: Measure
) -> Iterator[tuple[int, memoryview]]:
    """Each tile's offset and stored bytes."""
    original = merge.original
    if original is not None:
        measure.changed = original.shape != merge.source.shape
        original = None if measure.changed else views.reshape(original, as_rows(merge).shape)
    elif not merge.placements:
        measure.changed = True
    seeded = None if merge.seed is None else seed_draws(merge.seed, name)
    with np.errstate(all="ignore"):
        for rows in _cut_rows(merge, device, measure):
            first = rows.start * rows.matrix.columns
            draws = seeded and seeded.skip(first)
            raw = _merge_in_one_pass(rows, merge.dtype, device, draws)
            if raw is None:
                tile = _compute_tile(rows, device)
                raw = device.round_tile(tile.values, merge.dtype, draws)
                if raw is None:
                    raise explain_not_finite(name, merge, device.to_host(tile.values))
                before = tile.before
                if before is not None:
                    measure.add(before, device.to_host(tile.values), raw, merge.dtype)
                if original is not None and not measure.changed:
                    before = floats.read_floats(original, tile.start, tile.start + len(raw))
                if before is not None and not measure.changed:
                    measure.changed = not np.array_equal(floats.narrow(before, merge.dtype), raw)
            yield first * merge.dtype.size, floats.as_bytes(raw)


def _merge_in_one_pass(rows: _Rows, dtype: DType, device: Cpu, draws: Draws | None) -> Array | None:
    """None where the float32 values are needed: to measure, for other formulas, or to explain a failure."""
    if rows.is_measured or len(rows.formulas) != 1 or not device.uses_kernel(rows.matrix.dtype, dtype):
        return None
    ((formula, offset),) = rows.formulas
    start = offset + rows.start_in_part
    factors = formula.factors(start, start + rows.height)
    if factors is None or not kernel.multiplies(len(factors[1])):
        return None
    return device.merge_product(rows.matrix, rows.start, factors, dtype, draws)


def explain_not_finite(name: str, merge: Merge, values: Array) -> InputError:
    """The error for a tile that cannot be stored, naming the input at fault."""
    if np.isfinite(values).all():
        return InputError(
            f"{name} would hold {np.abs(values).max():.3g}, which is too large for {merge.dtype.name}",
            code=Code.OVERFLOW,
            hint="Use --dtype bfloat16 or float32.",
        )
    for placement in merge.placements:
        for role, tensor in placement.update.tensors().items():
            if not is_finite(tensor):
                return InputError(
                    f"{_name_file(tensor)}: the {role} for {name} holds NaN or infinite values",
                    code=Code.NOT_FINITE,
                    hint="Training diverged before this save. Use an earlier checkpoint.",
                )
    if not is_finite(merge.source):
        return InputError(
            f"{_name_file(merge.source)}: {name} holds NaN or infinite values",
            code=Code.NOT_FINITE,
            hint="The file is damaged, or training diverged. Get it again, or use an earlier checkpoint.",
        )
    return InputError(
        f"merging makes {name} NaN or infinite",
        code=Code.NOT_FINITE,
        hint="Check the adapter's alpha and weight. With DoRA, a row of zeros has no direction to scale.",
    )


def _name_file(tensor: TensorRef) -> str:
    return next((file.label for file in tensor.files()), "the adapter")


def _apply_formulas(formulas: list[tuple[Formula, int]], values: Matrix, start: int) -> Matrix:
    for formula, offset in formulas:
        formula.apply(values, start + offset)
    return values

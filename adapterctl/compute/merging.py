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
from adapterctl.tensors import floats, views
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.ref import TensorRef, split_rows

# Measuring a tile costs as much as merging it, and one in this many gives the figure to two digits.
_MEASURED_EVERY = 16


class Tile(NamedTuple):
    start: int
    """Its first row in `as_rows(merge.source)`."""
    values: Matrix
    """float32 on the device, valid until the next tile."""
    before: Array | None
    """The values before the updates, where the tile is to be measured."""


def as_rows(merge: Merge) -> TensorRef:
    """The source as the matrix that formulas see. Stacked experts lie one under the other."""
    source = merge.source
    if len(source.shape) == 3 and any(placement.part[1] > 1 for placement in merge.placements):
        return views.reshape(source, (source.shape[0] * source.shape[1], source.shape[2]))
    return views.as_matrix(source)


def merge_tiles(
    merge: Merge, device: Cpu, measure: Measure, tile_elements: int | None = None
) -> Iterator[Tile]:
    """Tiles are kept for measuring at intervals, and all of them until `measure` has seen a change."""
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
            values = device.read_tile(matrix, first + start, first + stop)
            keep = formulas and (number % _MEASURED_EVERY == 0 or not measure.changed)
            before = device.to_host(values).copy() if keep else None
            yield Tile(first + start, _apply_formulas(formulas, values, start), before)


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
    with np.errstate(all="ignore"):
        for tile in merge_tiles(merge, device, measure):
            raw = device.rounded(tile.values, merge.dtype)
            if raw is None:
                raise explain_not_finite(name, merge, device.to_host(tile.values))
            before = tile.before
            if before is not None:
                measure.add(before, device.to_host(tile.values), floats.widen(raw, merge.dtype))
            if original is not None and not measure.changed:
                before = floats.read_floats(original, tile.start, tile.start + len(raw))
            if before is not None and not measure.changed:
                measure.changed = not np.array_equal(floats.narrow(before, merge.dtype), raw)
            yield tile.start * raw.shape[1] * merge.dtype.size, floats.as_bytes(raw)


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

"""A tensor with its updates applied, tile by tile, as floating-point or quantized bytes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from adapterctl.adapters.formulas import Formula, Matrix
from adapterctl.adapters.update import Update
from adapterctl.compute.cpu import Cpu, limit_blas_threads
from adapterctl.compute.measure import Measure, Turns
from adapterctl.compute.statistics import is_finite
from adapterctl.errors import Code, InputError
from adapterctl.plan.plan import Merge
from adapterctl.quantization.codec import Encoder
from adapterctl.tensors import floats, kernel, views
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.dtypes import F32, DType
from adapterctl.tensors.floats import Draws, pick_neighbours
from adapterctl.tensors.ref import TILE, TensorRef, has_same_bytes, split_rows

# Measuring a tile costs as much as merging it, and one in this many gives the figure to two digits.
_MEASURED_EVERY = 16
_GLIMPSE = 1024
_SAMPLE_ELEMENTS = 1 << 15


class Tile(NamedTuple):
    start: int
    """Its first row in `as_rows(merge.source)`."""
    values: Matrix
    """float32 on the device, valid until the next tile."""
    turns: Turns
    """Empty unless the tile is to be measured."""

    @property
    def before(self) -> Array | None:
        """The values before the updates, where the tile is to be measured."""
        return next(iter(self.turns.values()), None)


class _Applied(NamedTuple):
    formula: Formula
    offset: int
    """The row, in the formula's own count, at which this part of the matrix begins."""
    adapter: int


class _Rows(NamedTuple):
    """A tile that has not been read yet."""

    matrix: TensorRef
    start: int
    height: int
    formulas: list[_Applied]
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
        values = _merge_in_one_pass(rows, F32, device, None)
        yield _compute_tile(rows, device) if values is None else Tile(rows.start, values, {})


def merge_ranges(merge: Merge, device: Cpu, ranges: Sequence[tuple[int, int]]) -> Iterator[Tile]:
    """Merge only these rows, which ascend. Each range is one tile on the host, with its turns."""
    parts = _Parts(merge, device, device.tile_elements)
    for start, stop in ranges:
        pieces = []
        for part in range(start // parts.height, -(-stop // parts.height)):
            top = part * parts.height
            first, last = max(start, top), min(stop, top + parts.height)
            rows = _Rows(parts.matrix, first, last - first, parts.list_formulas(part), first - top, True)
            tile = _compute_tile(rows, device)
            pieces.append(tile._replace(values=device.to_host(tile.values).copy()))
        yield join_tiles(pieces)


def join_tiles(tiles: Sequence[Tile]) -> Tile:
    """Stack tiles on the host. Rows that an adapter does not reach are unchanged by its turn."""
    if len(tiles) == 1:
        return tiles[0]

    def find_before(tile: Tile, adapter: int) -> Array:
        return next((values for other, values in tile.turns.items() if other >= adapter), tile.values)

    adapters = sorted({adapter for tile in tiles for adapter in tile.turns})
    turns = {one: np.concatenate([find_before(tile, one) for tile in tiles]) for one in adapters}
    return Tile(tiles[0].start, np.concatenate([tile.values for tile in tiles]), turns)


class _Parts:
    """A matrix cut into equal parts, to each of which whole formulas apply."""

    def __init__(self, merge: Merge, device: Cpu, tile_elements: int) -> None:
        self.matrix, self._device = as_rows(merge), device
        self.count = max((placement.part[1] for placement in merge.placements), default=1)
        self.height = self.matrix.rows // self.count
        self.ranges = list(split_rows(self.height, self.matrix.columns, tile_elements))
        self._placements = defaultdict(list)
        for placement in merge.placements:
            index, count = placement.part
            span = self.count // count
            for offset in range(span):
                self._placements[index * span + offset].append((placement, offset * self.height))
        self._last: tuple[int, list[_Applied]] = -1, []

    def list_formulas(self, part: int) -> list[_Applied]:
        if self._last[0] == part:
            return self._last[1]
        first = part * self.height
        formulas: list[_Applied] = []
        for placement, offset in self._placements[part]:
            formula = placement.update.formula(self._device, placement.weight, placement.transposed)
            if formula.survey:
                for start, stop in self.ranges:
                    rows = _Rows(self.matrix, first + start, stop - start, formulas, start, False)
                    formula.survey(_compute_tile(rows, self._device).values, start)
            formulas.append(_Applied(formula, offset, placement.adapter))
        self._last = part, formulas
        return formulas


def _cut_rows(
    merge: Merge, device: Cpu, measure: Measure, tile_elements: int | None = None
) -> Iterator[_Rows]:
    """Cut a matrix into tiles. Some are to be measured, and all are until `measure` has seen a change."""
    parts = _Parts(merge, device, tile_elements or device.tile_elements)
    for part in range(parts.count):
        formulas = parts.list_formulas(part)
        for number, (start, stop) in enumerate(parts.ranges):
            is_measured = bool(formulas) and (number % _MEASURED_EVERY == 0 or not measure.changed)
            yield _Rows(parts.matrix, part * parts.height + start, stop - start, formulas, start, is_measured)


def _compute_tile(rows: _Rows, device: Cpu) -> Tile:
    values = device.read_tile(rows.matrix, rows.start, rows.start + rows.height)
    turns: Turns = {}
    for formula, offset, adapter in rows.formulas:
        if rows.is_measured and adapter not in turns:
            turns[adapter] = device.to_host(values).copy()
        formula.apply(values, rows.start_in_part + offset)
    return Tile(rows.start, values, turns)


def compute_merged_bytes(
    name: str, merge: Merge, device: Cpu, measure: Measure, seeded: Draws | None = None
) -> Iterator[tuple[int, memoryview]]:
    """Merge a tensor, and yield each tile's offset and stored bytes."""
    original = merge.original
    if original is not None:
        measure.changed = original.shape != merge.source.shape
        original = None if measure.changed else views.reshape(original, as_rows(merge).shape)
    elif not merge.placements:
        measure.changed = True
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
                    measure.add(tile.turns, device.to_host(tile.values), raw, merge.dtype)
                if original is not None and not measure.changed:
                    before = floats.read_floats(original, tile.start, tile.start + len(raw))
                if before is not None and not measure.changed:
                    measure.changed = not np.array_equal(floats.narrow(before, merge.dtype), raw)
            yield first * merge.dtype.size, floats.as_bytes(raw)


def _merge_in_one_pass(rows: _Rows, dtype: DType, device: Cpu, draws: Draws | None) -> Array | None:
    """Merge a tile in the kernel. None where it is measured, has other formulas, or is not finite."""
    if rows.is_measured or len(rows.formulas) != 1 or not device.uses_kernel(rows.matrix.dtype, dtype):
        return None
    ((formula, offset, _),) = rows.formulas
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


def compute_quantized_bytes(
    name: str,
    merge: Merge,
    encoder: Encoder,
    device: Cpu,
    measure: Measure,
    seeded: Draws | None = None,
    through: DType | None = None,
) -> Iterator[tuple[int, int, memoryview]]:
    """The slot, offset and bytes of each piece of the codes and the scales. See `Choice` for the draws."""
    if merge.original is not None:
        measure.changed = not has_same_bytes(merge.source, merge.original)
    columns = merge.source.columns
    unit = encoder.count_block_rows(columns)
    offsets = [0, 0]
    with np.errstate(all="ignore"):
        for band in _merge_bands(merge, device, measure, unit * max(1, 2 * TILE // (unit * columns))):
            if not floats.fits(band.values, merge.dtype):
                raise explain_not_finite(name, merge, band.values)
            values, draws = band.values, seeded and seeded.skip(band.start * columns)
            if draws and through and floats.fits(values, through):
                values = pick_neighbours(values, through, draws)
            encoded = encoder.encode(values, None if through else draws)
            if band.before is not None:
                never = encoder.encode(band.before)
                measure.add_quantized(band.turns, band.values, encoded.restore(), never.restore())
                measure.changed = measure.changed or not encoded.same_as(never)
            for slot, part in enumerate((encoded.codes, encoded.scales)):
                if part.size:
                    yield slot, offsets[slot], floats.as_bytes(part)
                offsets[slot] += part.nbytes


def _merge_bands(merge: Merge, device: Cpu, measure: Measure, height: int) -> Iterator[Tile]:
    """Merge whole blocks of rows. A tile is one band, unless a fused weight's parts end inside a block."""
    waiting: list[Tile] = []
    for tile in merge_tiles(merge, device, measure, height * merge.source.columns):
        band = join_tiles([*waiting, tile._replace(values=device.to_host(tile.values))])
        count = len(band.values)
        whole = count if band.start + count == merge.source.rows else count // height * height
        waiting = [_copy_rows(band, whole, count)] if whole < count else []
        if whole:
            yield _copy_rows(band, 0, whole) if waiting else band


def _copy_rows(tile: Tile, start: int, stop: int) -> Tile:
    turns = {adapter: values[start:stop] for adapter, values in tile.turns.items()}
    return Tile(tile.start + start, tile.values[start:stop].copy(), turns)


def measure_error_beside_update(merge: Merge, error: TensorRef) -> Measure:
    """The squares of a weight's quantization error and of its update, estimated from its first rows."""
    measure = Measure()
    with np.errstate(all="ignore"):
        tile = next(merge_tiles(merge, Cpu(), measure, _SAMPLE_ELEMENTS))
        if tile.before is not None:
            share = merge.source.numel / tile.before.size
            measure.update = share * float(np.square(tile.values - tile.before).sum())
            measure.error = share * float(np.square(floats.read_floats(error, 0, len(tile.before))).sum())
    return measure


def estimate_size(update: Update) -> float:
    """Guess an update's size from the first values of its tensors, to order an adapter's updates."""
    size = abs(update.scale or 1.0)
    for tensor in update.tensors().values():
        values = floats.read_floats(views.reshape(tensor, (tensor.numel,)), 0, min(tensor.numel, _GLIMPSE))
        size *= float(np.abs(values).max())
    return size


def measure_against_weight(merge: Merge) -> float:
    """‖Δ‖ / ‖W‖ over the first rows that are updated; 0 for rows of zeros, which any update exceeds."""
    with np.errstate(all="ignore"), limit_blas_threads():
        tiles = merge_tiles(merge, Cpu(), Measure(), TILE // 4)
        before, after = next((t.before.astype(np.float64), t.values) for t in tiles if t.before is not None)
        weight, update = (float(np.linalg.norm(values)) for values in (before, after - before))
    return update / weight if weight and math.isfinite(update) else 0.0

"""A tensor with its updates applied, tile by tile, as floating-point or quantized bytes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from adapterctl.adapters.update import Formula, Matrix, Update
from adapterctl.compute.cpu import Cpu, limit_blas_threads
from adapterctl.compute.measure import Measure, Turns
from adapterctl.compute.statistics import is_finite
from adapterctl.errors import Code, InputError
from adapterctl.plan.plan import Merge
from adapterctl.quantization.codec import Encoder
from adapterctl.tensors import F32, TILE, Array, DType, TensorRef, floats, has_same_bytes, np, split_rows
from adapterctl.tensors.floats import Draws, pick_neighbours
from adapterctl.tensors.kernel import multiplies
from adapterctl.tensors.views import as_matrix, flatten, reshape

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

    def copy_rows(self, start: int, stop: int) -> Tile:
        turns = {adapter: values[start:stop] for adapter, values in self.turns.items()}
        return Tile(self.start + start, self.values[start:stop].copy(), turns)


def as_rows(merge: Merge) -> TensorRef:
    """The source as the matrix that formulas see. Stacked experts lie one under the other."""
    source = merge.source
    # In a stack of one, only the update's height tells an expert from a convolution with one output.
    if len(source.shape) == 3 and any(
        placement.part[1] > 1 or source.rows == 1 < placement.update.shape[0]
        for placement in merge.placements
    ):
        return reshape(source, (source.shape[0] * source.shape[1], source.shape[2]))
    return as_matrix(source)


def join_tiles(tiles: Sequence[Tile]) -> Tile:
    """Stack tiles on the host. Rows that an adapter does not reach are unchanged by its turn."""
    if len(tiles) == 1:
        return tiles[0]

    def find_before(tile: Tile, adapter: int) -> Array:
        return next((values for other, values in tile.turns.items() if other >= adapter), tile.values)

    adapters = sorted({adapter for tile in tiles for adapter in tile.turns})
    turns = {one: np.concatenate([find_before(tile, one) for tile in tiles]) for one in adapters}
    return Tile(tiles[0].start, np.concatenate([tile.values for tile in tiles]), turns)


Pieces = Iterator[tuple[int, memoryview]]
"""Bytes for a step's slots, each with its slot's number. They come in order, and last until the next."""


class Merger:
    """A merge on one device. Its matrix is cut into equal parts, to each of which whole formulas apply."""

    def __init__(self, merge: Merge, device: Cpu | None = None, measure: Measure | None = None) -> None:
        self.merge, self.matrix = merge, as_rows(merge)
        self.device, self.measure = device or Cpu(), measure or Measure()
        count = max((placement.part[1] for placement in merge.placements), default=1)
        self._height, self._tile_elements = self.matrix.rows // count, self.device.tile_elements
        self._placements = defaultdict(list)
        for placement in merge.placements:
            span = count // placement.part[1]
            first = placement.part[0] * span
            for part in range(first, first + span):
                self._placements[part].append((placement, first * self._height))
        self._part = -1
        self._formulas: list[tuple[Formula, int, int]] = []
        """Those of that part, each with the matrix's row at which it starts, and its adapter."""

    def compute_tiles(self, elements: int | None = None) -> Iterator[Tile]:
        self._tile_elements = elements or self._tile_elements
        for start, stop, is_measured in self._cut_rows():
            values = None if is_measured else self._merge_in_one_pass(start, stop, F32, None)
            yield self._compute_tile(start, stop, is_measured) if values is None else Tile(start, values, {})

    def compute_rows(self, start: int, stop: int) -> Tile:
        """Merge only these rows, as one tile on the host with its turns."""
        pieces = []
        for top in range(start - start % self._height, stop, self._height):
            tile = self._compute_tile(max(start, top), min(stop, top + self._height), is_measured=True)
            pieces.append(tile._replace(values=self.device.to_host(tile.values).copy()))
        return join_tiles(pieces)

    def store_floats(self, name: str, seeded: Draws | None) -> Pieces:
        merge, device, measure = self.merge, self.device, self.measure
        original = merge.original
        measure.changed = original.shape != merge.source.shape if original else not merge.placements
        for start, stop, is_measured in self._cut_rows():
            draws = seeded and seeded.skip(start * self.matrix.columns)
            raw = None if is_measured else self._merge_in_one_pass(start, stop, merge.dtype, draws)
            if raw is None:
                tile = self._compute_tile(start, stop, is_measured)
                if (raw := device.round_tile(tile.values, merge.dtype, draws)) is None:
                    raise explain_not_finite(name, merge, device.to_host(tile.values))
                if (before := tile.before) is not None:
                    measure.add(tile.turns, device.to_host(tile.values), raw, merge.dtype)
                if original and not measure.changed:
                    before = floats.read_floats(reshape(original, self.matrix.shape), start, stop)
                if before is not None and not measure.changed:
                    measure.changed = not np.array_equal(floats.narrow(before, merge.dtype), raw)
            yield 0, floats.as_bytes(raw)

    def store_encoded(self, name: str, encoder: Encoder, draws: Draws | None, via: DType | None) -> Pieces:
        """Yield the codes and the scales. See `Choice` for the draws."""
        merge, measure, columns = self.merge, self.measure, self.matrix.columns
        measure.changed = merge.original is not None and not has_same_bytes(merge.source, merge.original)
        unit = encoder.count_block_rows(columns)
        for band in self._compute_bands(unit * max(1, 2 * TILE // (unit * columns))):
            if not floats.fits(band.values, merge.dtype):
                raise explain_not_finite(name, merge, band.values)
            values, own = band.values, draws and draws.skip(band.start * columns)
            if own and via and floats.fits(values, via):
                values = pick_neighbours(values, via, own)
            encoded = encoder.encode(values, None if via else own)
            if band.before is not None:
                never = encoder.encode(band.before)
                measure.add_quantized(band.turns, band.values, encoded.restore(), never.restore())
                measure.changed = measure.changed or not encoded.same_as(never)
            yield from enumerate(map(floats.as_bytes, (encoded.codes, encoded.scales)))

    def _compute_bands(self, height: int) -> Iterator[Tile]:
        """Merge whole blocks of rows. A tile is one band, unless a fused weight's parts end in a block."""
        waiting: list[Tile] = []
        for tile in self.compute_tiles(height * self.matrix.columns):
            band = join_tiles([*waiting, tile._replace(values=self.device.to_host(tile.values))])
            count = len(band.values)
            whole = count if band.start + count == self.matrix.rows else count // height * height
            waiting = [band.copy_rows(whole, count)] if whole < count else []
            if whole:
                yield band.copy_rows(0, whole) if waiting else band

    def _cut_rows(self) -> Iterator[tuple[int, int, bool]]:
        """Each tile's rows, and whether it is measured. Some are, and all until a change has been seen."""
        for top in range(0, self.matrix.rows, self._height or 1):
            is_updated = top // self._height in self._placements
            for number, (start, stop) in enumerate(self._split_part()):
                is_due = number % _MEASURED_EVERY == 0 or not self.measure.changed
                yield top + start, top + stop, is_updated and is_due

    def _split_part(self) -> Iterator[tuple[int, int]]:
        return split_rows(self._height, self.matrix.columns, self._tile_elements)

    def _list_formulas(self, row: int) -> list[tuple[Formula, int, int]]:
        if (part := row // self._height) != self._part:
            self._part, self._formulas, top = part, [], part * self._height
            for placement, first in self._placements.get(part, ()):
                formula = placement.update.formula(self.device, placement.weight, placement.transposed)
                if formula.survey:  # It sees the result of the formulas that are listed so far.
                    for start, stop in self._split_part():
                        formula.survey(self._compute_tile(top + start, top + stop, False).values, start)
                self._formulas.append((formula, first, placement.adapter))
        return self._formulas

    def _compute_tile(self, start: int, stop: int, is_measured: bool) -> Tile:
        formulas = self._list_formulas(start)  # First, since a survey uses the same buffer.
        tile = Tile(start, self.device.read_tile(self.matrix, start, stop), {})
        for formula, first, adapter in formulas:
            if is_measured and adapter not in tile.turns:
                tile.turns[adapter] = self.device.to_host(tile.values).copy()
            formula.apply(tile.values, start - first)
        return tile

    def _merge_in_one_pass(self, start: int, stop: int, dtype: DType, draws: Draws | None) -> Array | None:
        """Merge a tile in the kernel. None where it has other formulas than a product, or is not finite."""
        formulas = self._list_formulas(start)
        if len(formulas) != 1 or not self.device.uses_kernel(self.matrix.dtype, dtype):
            return None
        ((formula, first, _),) = formulas
        factors = formula.factors(start - first, stop - first)
        if factors is None or not multiplies(len(factors[1])):
            return None
        return self.device.merge_product(self.matrix, start, factors, dtype, draws)


def explain_not_finite(name: str, merge: Merge, values: Array) -> InputError:
    """The error for a tile that cannot be stored, naming the input at fault."""
    if np.isfinite(values).all():
        return floats.explain_overflow(values, merge.dtype, f"{name}: ")
    suspects = [
        (f"the {role} for {name}", tensor, "Training diverged before this save. Use an earlier checkpoint.")
        for placement in merge.placements
        for role, tensor in placement.update.tensors().items()
    ]
    advice = "The file is damaged, or training diverged. Get it again, or use an earlier checkpoint."
    for what, tensor, hint in (*suspects, (name, merge.source, advice)):
        if not is_finite(tensor):
            label = next((file.label for file in tensor.files()), "the adapter")
            message = f"{label}: {what} holds NaN or infinite values"
            return InputError(message, code=Code.NOT_FINITE, hint=hint)
    return InputError(
        f"merging makes {name} NaN or infinite",
        code=Code.NOT_FINITE,
        hint="Check the adapter's alpha and weight. With DoRA, a row of zeros has no direction to scale.",
    )


def measure_error_beside_update(merge: Merge, error: TensorRef) -> Measure:
    """The squares of a weight's quantization error and of its update, estimated from its first rows."""
    measure = Measure()
    with np.errstate(all="ignore"):
        tile = next(Merger(merge).compute_tiles(_SAMPLE_ELEMENTS))
        if tile.before is not None:
            share = merge.source.numel / tile.before.size
            measure.update = share * float(np.square(tile.values - tile.before).sum())
            measure.error = share * float(np.square(floats.read_floats(error, 0, len(tile.before))).sum())
    return measure


def estimate_size(update: Update) -> float:
    """Guess an update's size from the first values of its tensors, to order an adapter's updates."""
    size = abs(update.scale or 1.0)
    for tensor in update.tensors().values():
        values = floats.read_floats(flatten(tensor), 0, min(tensor.numel, _GLIMPSE))
        size *= float(np.abs(values).max())
    return size


def measure_against_weight(merge: Merge) -> float:
    """‖Δ‖ / ‖W‖ over the first rows that are updated; 0 for rows of zeros, which any update exceeds."""
    with np.errstate(all="ignore"), limit_blas_threads():
        tiles = Merger(merge).compute_tiles(TILE // 4)
        before, after = next((t.before.astype(np.float64), t.values) for t in tiles if t.before is not None)
        weight, update = (float(np.linalg.norm(values)) for values in (before, after - before))
    return update / weight if weight and math.isfinite(update) else 0.0

"""Views that decode quantized weights: small integers unpacked, and codes times a grid of scales."""

from __future__ import annotations

import functools
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from adapterctl.errors import Code
from adapterctl.storage.files import explain_input
from adapterctl.tensors import F8_E4M3, F8_E8M0, F32, I8, U8, Array, Shape, TensorRef, kernel, np, split_rows
from adapterctl.tensors.floats import narrow, raw_type, read_floats, read_raw, widen
from adapterctl.tensors.views import RowView, join, reshape, unstack

_BAND_BYTES = 8 << 20
_BANDS_PER_THREAD = 3  # A weight, its scales and its zero points.
_thread = threading.local()


class Reversible(RowView):
    """A view of one tensor, whose rows can be turned back into that tensor's."""

    unit = 1
    """The number of rows at whose multiples that can start."""

    @abstractmethod
    def undo(self, start: int, rows: Array, waiting: Waiting) -> tuple[int, Array] | None:
        """Give the parent's first row and rows, or None while they are not whole. Rows come in order."""


Waiting = dict[Reversible, "Array"]


def restore_layout(view: TensorRef, start: int, rows: Array, waiting: Waiting) -> Array | None:
    """Turn rows of `view` into the next stored bytes, if they complete any."""
    while isinstance(view, Reversible):
        if (undone := view.undo(start, rows, waiting)) is None:
            return None
        view, (start, rows) = view.parents[0], undone
    return rows


def hold_scales(view: TensorRef, start: int, values: Array) -> Array:
    """Give float32 scales as `view` would store them. Those of 8 bits go up, as the next down clips much."""
    if isinstance(view, NestedScales):
        return view.decode(start, view.undo(start, values, {})[1])
    if view.dtype.bits > 8:
        return narrow(values, view.dtype)
    levels = widen(np.arange(255 if view.dtype == F8_E8M0 else 127, dtype=np.uint8), view.dtype)
    return np.searchsorted(levels, values).clip(0, len(levels) - 1).astype(np.uint8)


def _pack_fields(fields: Array, bits: int, size: int) -> Array:
    """Pack each row's fields into `size` bytes, the lowest bits first."""
    single = np.unpackbits(fields[..., None], axis=2, count=bits, bitorder="little")
    packed = np.packbits(single.reshape(len(fields), -1), axis=1, bitorder="little")
    return np.ascontiguousarray(np.pad(packed, ((0, 0), (0, size - packed.shape[1]))))


class Flipped(Reversible):
    """The transpose of a matrix too large for `views.transpose`, which passes over all of it for each tile.

    This makes one pass for a wide band of columns, which the thread keeps for the tiles that follow.
    """

    def __init__(self, matrix: TensorRef) -> None:
        super().__init__(matrix.dtype, matrix.shape[::-1], matrix)
        self.matrix = matrix

    def read_rows(self, start: int, stop: int) -> Array:
        bands: dict[Flipped, tuple[int, Array]] = _thread.__dict__.setdefault("bands", {})
        first, band = bands.pop(self, (0, None))
        if band is None or start < first or stop > first + len(band):
            ahead = max(stop, start + _BAND_BYTES // (self.columns * self.dtype.size))
            first, band = start, self._read_band(start, min(ahead, self.rows))
        while len(bands) >= _BANDS_PER_THREAD:
            del bands[next(iter(bands))]
        bands[self] = first, band
        return band[start - first : stop - first].copy()

    def undo(self, start: int, rows: Array, waiting: Waiting) -> tuple[int, Array] | None:
        if not start:
            waiting[self] = np.empty(self.matrix.shape, rows.dtype)
        waiting[self][:, start : start + len(rows)] = rows.T
        return (0, waiting.pop(self)) if start + len(rows) == self.rows else None

    def _read_band(self, first: int, last: int) -> Array:
        band = np.empty((last - first, self.columns), raw_type(self.dtype))
        for start, stop in split_rows(self.columns, self.rows, 1 << 19):
            band[:, start:stop] = read_raw(self.matrix, start, stop)[:, first:last].T
        return band


class UnpackedAcross(Reversible):
    """Fields of `bits` bits that follow each other along each row, the lowest bits first."""

    def __init__(self, words: TensorRef, bits: int, columns: int) -> None:
        super().__init__(U8, (words.rows, columns), words)
        self.words, self.bits = words, bits

    def read_rows(self, start: int, stop: int) -> Array:
        packed = read_raw(self.words, start, stop).view(np.uint8)
        if self.bits == 8:
            return packed[:, : self.columns]
        if 8 % self.bits == 0:
            return _tabulate_fields(self.bits).take(packed, mode="wrap").view(np.uint8)[:, : self.columns]
        byte, shift = np.divmod(np.arange(self.columns) * self.bits, 8)
        pairs = packed.astype(np.uint16)
        pairs[:, :-1] |= pairs[:, 1:] << 8
        return ((pairs.take(byte, 1) >> shift.astype(np.uint16)) & ((1 << self.bits) - 1)).astype(np.uint8)

    def undo(self, start: int, rows: Array, waiting: Waiting) -> tuple[int, Array]:
        packed = _pack_fields(rows, self.bits, self.words.columns * self.words.dtype.size)
        return start, packed.view(raw_type(self.words.dtype))


class HighFirst(UnpackedAcross):
    """Fields of 4 bits, of which each byte's high half comes first."""

    def __init__(self, pairs: TensorRef) -> None:
        super().__init__(pairs, 4, 2 * pairs.columns)

    def read_rows(self, start: int, stop: int) -> Array:
        return super().read_rows(start, stop).view(np.uint16).byteswap().view(np.uint8)

    def undo(self, start: int, rows: Array, waiting: Waiting) -> tuple[int, Array]:
        return start, rows[:, ::2] << 4 | rows[:, 1::2]


class UnpackedDown(Reversible):
    """Fields that follow each other down each column. `order` gives each row's place in its word."""

    def __init__(self, words: TensorRef, bits: int, rows: int, order: Sequence[int] = (0,)) -> None:
        super().__init__(U8, (rows, words.columns), words)
        self.words, self.bits, self.order = words, bits, order
        self.unit = words.dtype.bits

    def read_rows(self, start: int, stop: int) -> Array:
        width, period = self.words.dtype.bits, len(self.order)
        rows = np.arange(start, stop)
        places = rows - rows % period + np.take(self.order, rows % period)
        word, shift = np.divmod(places * self.bits, width)
        first, last = int(word[0]), int(word[-1]) + 1
        straddles = bool(width % self.bits)
        words = self.read_words(first, min(last + straddles, self.words.rows))
        if straddles:
            words = words.astype(np.uint64)
            words[:-1] |= words[1:] << np.uint64(width)
        fields = words[word - first]
        fields >>= shift.astype(fields.dtype)[:, None]
        return np.asarray(fields.astype(np.uint8) & np.uint8((1 << self.bits) - 1))

    def undo(self, start: int, rows: Array, waiting: Waiting) -> tuple[int, Array]:
        dtype, runs = self.words.dtype, rows.T.reshape(self.columns, -1, len(self.order))
        fields = runs[..., np.argsort(self.order)].reshape(self.columns, -1)
        packed = _pack_fields(fields, self.bits, len(rows) * self.bits // 8)
        return start * self.bits // dtype.bits, packed.view(raw_type(dtype)).T

    def read_words(self, start: int, stop: int) -> Array:
        return read_raw(self.words, start, stop).view(f"<u{self.words.dtype.size}")


@functools.cache
def _tabulate_fields(bits: int) -> Array:
    """For each byte, its fields as the bytes of one wider integer."""
    fields = (np.arange(256)[:, None] >> np.arange(0, 8, bits)) & ((1 << bits) - 1)
    return fields.astype(np.uint8).view(f"<u{8 // bits}").reshape(256)


class NestedScales(Reversible):
    """Scales under bitsandbytes' double quantization: less their mean, they are 8-bit codes in blocks."""

    def __init__(
        self, codes: TensorRef, levels: TensorRef, scales: TensorRef, block: int, mean: float
    ) -> None:
        super().__init__(F32, (codes.rows, 1), codes, levels, scales)
        self.codes, self.levels, self.scales, self.block, self.mean = codes, levels, scales, block, mean

    def read_rows(self, start: int, stop: int) -> Array:
        return self.decode(start, read_raw(self.codes, start, stop))

    def undo(self, start: int, rows: Array, waiting: Waiting) -> tuple[int, Array]:
        old, levels = read_raw(self.codes, start, start + len(rows)), read_floats(self.levels)
        shares = (rows[:, 0] - self.mean) / self._spread(start, len(rows))
        codes = np.searchsorted((levels[:-1] + levels[1:]) / 2, shares).astype(np.uint8)
        return start, np.where(self.decode(start, old)[:, 0] == rows[:, 0], old, codes)

    def _spread(self, start: int, count: int) -> Array:
        first, skip = divmod(start, self.block)
        scales = read_floats(self.scales, first, -(-(start + count) // self.block))
        return scales.repeat(self.block)[skip : skip + count]

    def decode(self, start: int, codes: Array) -> Array:
        values = read_floats(self.levels).take(codes) * self._spread(start, len(codes))
        return np.asarray(values + np.float32(self.mean))[:, None]


E2M1 = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
"""The values of the OCP 4-bit float, by code."""


@dataclass(eq=False, repr=False, slots=True)
class Grid(RowView):
    """`(code − zero − offset) · scale + bias` in float32, with one of each for each block of a matrix."""

    codes: TensorRef
    scales: TensorRef
    block: Shape
    """Rows and columns. The last block each way may be smaller."""
    zeros: TensorRef | None = None
    offset: int = 0
    table: tuple[float, ...] | None = None
    """What each code stands for, if not for itself."""
    groups: TensorRef | None = None
    """Each column's place in the grid, where the columns were quantized in another order."""
    divisor: TensorRef | None = None
    """One number that all scales are divided by."""
    factor: float = 1.0
    multiplier: TensorRef | None = None
    """One number that all scales are multiplied by."""
    biases: TensorRef | None = None
    divides: bool = False
    """Whether the stored scales are the reciprocals."""
    rotation: int = 0
    """The width of the runs of columns that were multiplied by a Hadamard matrix."""
    widths: tuple[int, ...] = (8,)
    """The numbers of bits that codes in int8 may be limited to."""
    has_fixed_scales: bool = False

    def __post_init__(self) -> None:
        parts = (self.codes, self.scales, self.zeros, self.groups, self.divisor, self.multiplier, self.biases)
        RowView.__init__(self, F32, self.codes.shape, *filter(None, parts))

    @property
    def stored_views(self) -> list[TensorRef]:
        """The codes, the scales and any biases."""
        return [self.codes, self.scales, *filter(None, [self.biases])]

    def read_rows(self, start: int, stop: int) -> Array:
        if self.codes.dtype == F8_E4M3 and self._is_only_scaled() and kernel.handles():
            return self._decode_e4m3(start, stop)
        if self.table is None:
            values = read_floats(self.codes, start, stop)
        else:
            values = np.array(self.table, np.float32).take(read_raw(self.codes, start, stop), mode="wrap")
        with np.errstate(all="ignore"):
            zeros, scales, biases = self.spread_terms(start, stop)
            if self.zeros is not None or self.offset:
                values -= zeros
            values *= scales
            if self.biases is not None:
                values += biases
            if self.factor != 1:
                values *= np.float32(self.factor)
            return self.rotate(values)

    def _is_only_scaled(self) -> bool:
        """Whether each value is its code times a stored scale, in blocks that fill the rows."""
        is_plain = len(self.parents) == 2 and self.factor == 1 and not self.columns % self.block[1]
        return is_plain and not (self.table or self.offset or self.divides or self.rotation)

    def _decode_e4m3(self, start: int, stop: int) -> Array:
        (height, width), codes = self.block, read_raw(self.codes, start, stop)
        cells = widen(self.read_cells(self.scales, start, stop), self.scales.dtype)
        scales = cells.take(np.arange(start % height, start % height + len(codes)) // height, 0)
        values = np.empty(codes.shape, np.float32)
        kernel.compiled.decode(codes, None, scales, width, values, F32.code)
        return values

    def read_cells(self, grid: TensorRef, start: int, stop: int) -> Array:
        """The stored rows of the scales, or of the like, that these rows use."""
        return read_raw(grid, start // self.block[0], (stop - 1) // self.block[0] + 1)

    def spread_terms(self, start: int, stop: int, *cells: Array) -> tuple[Array, Array, Array]:
        """Each value's zero, scale and bias. `cells` stand in for the stored scales and biases."""
        groups, nothing = self.read_groups(), np.zeros((1, 1), np.float32)
        rows = np.arange(start, stop) // self.block[0] - start // self.block[0]

        def read(grid: TensorRef | None, given: Sequence[Array] = ()) -> Array:
            if grid is None:
                return nothing
            return widen(given[0] if given else self.read_cells(grid, start, stop), grid.dtype)

        def spread(values: Array) -> Array:
            values = values if len(values) in (1, len(rows)) else values[rows]
            if values.shape[1] == 1:
                return values
            if groups is not None:
                return values.take(groups, 1, mode="wrap")
            return values.repeat(self.block[1], 1)[:, : self.columns]

        scales = read(self.scales, cells)
        scales = 1 / scales if self.divides else scales
        if self.divisor is not None:
            scales = scales / read_floats(self.divisor).reshape(())
        if self.multiplier is not None:
            scales = scales * read_floats(self.multiplier).reshape(())
        zeros = read(self.zeros) + np.float32(self.offset)
        return spread(zeros), spread(scales), spread(read(self.biases, cells[1:]))

    def list_levels(self, codes: Array) -> Array:
        """What each code stands for, or NaN if the format does not use it, in a band that has `codes`."""
        if self.table is not None:
            return np.array(self.table, np.float32)
        if isinstance(self.codes, (UnpackedAcross, UnpackedDown)):
            return np.arange(1 << self.codes.bits, dtype=np.float32)
        levels = widen(np.arange(256, dtype=np.uint8).view(codes.dtype), self.codes.dtype)
        if self.codes.dtype == I8:
            needed = max(int(codes.max()), ~int(codes.min())).bit_length() + 1
            half = 1 << min((bits for bits in self.widths if bits >= needed), default=8) - 1
            levels[(levels < -half) | (levels >= half)] = np.nan
        return levels

    def rotate(self, values: Array) -> Array:
        """Go from the codes' columns to the weight's, or back, as the matrix is its own inverse."""
        if not self.rotation:
            return values
        return np.reshape(values.reshape(-1, self.rotation) @ _make_hadamard(self.rotation), values.shape)

    def read_groups(self) -> Array | None:
        """Each column's group, or None where the columns are in their own order."""
        if self.groups is None:
            return None
        groups = read_raw(self.groups).astype(np.intp)
        if (groups == -1).all() or np.array_equal(groups, np.arange(self.columns) // self.block[1]):
            return None
        if groups.min() < 0 or groups.max() >= self.scales.columns:
            message = f"{next(self.groups.files()).label}: a g_idx tensor names a group that has no scale"
            raise explain_input(Code.BAD_QUANTIZATION, message)
        return groups


@functools.cache
def _make_hadamard(size: int) -> Array:
    """The regular one whose size is a power of 4, made orthogonal."""
    smallest = (0.5 - np.eye(4)[::-1]).astype(np.float32)
    return smallest if size == 4 else np.kron(_make_hadamard(size // 4), smallest)


def map_matrices(decode: Callable[..., TensorRef], codes: TensorRef, *scales: TensorRef) -> TensorRef:
    """Decode a matrix, or each of a stack of experts with its own scales."""
    if all(len(tensor.shape) == 2 for tensor in (codes, *scales)):
        return decode(codes, *scales)
    parts = [decode(*own) for own in zip(*map(unstack, (codes, *scales)), strict=True)]
    return reshape(join(parts), (*codes.shape[:-2], *parts[0].shape))

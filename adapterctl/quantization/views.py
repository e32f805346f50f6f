"""Views that decode quantized weights: small integers unpacked, and codes times a grid of scales."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from adapterctl.errors import Code, InputError
from adapterctl.storage.text import as_number
from adapterctl.tensors import views
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.dtypes import F8_E8M0, F32, U8
from adapterctl.tensors.floats import raw_type, read_floats, read_raw
from adapterctl.tensors.ref import Shape, TensorRef, split_rows
from adapterctl.tensors.views import RowView

_BAND_BYTES = 8 << 20
_BANDS_PER_THREAD = 3  # A weight, its scales and its zero points.
_thread = threading.local()


class Flipped(RowView):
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

    def _read_band(self, first: int, last: int) -> Array:
        band = np.empty((last - first, self.columns), raw_type(self.dtype))
        for start, stop in split_rows(self.columns, self.rows, 1 << 19):
            band[:, start:stop] = read_raw(self.matrix, start, stop)[:, first:last].T
        return band


class UnpackedAcross(RowView):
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


class UnpackedDown(RowView):
    """Fields that follow each other down each column. `order` gives each row's place in its word."""

    def __init__(self, words: TensorRef, bits: int, rows: int, order: Sequence[int] = (0,)) -> None:
        super().__init__(U8, (rows, words.columns), words)
        self.words, self.bits, self.order = words, bits, order

    def read_rows(self, start: int, stop: int) -> Array:
        width, period = self.words.dtype.bits, len(self.order)
        rows = np.arange(start, stop)
        word, shift = np.divmod(
            (rows - rows % period + np.take(self.order, rows % period)) * self.bits, width
        )
        first, last = int(word[0]), int(word[-1]) + 1
        straddles = bool(width % self.bits)
        words = self.read_words(first, min(last + straddles, self.words.rows))
        if straddles:
            words = words.astype(np.uint64)
            words[:-1] |= words[1:] << np.uint64(width)
        fields = words[word - first]
        fields >>= shift.astype(fields.dtype)[:, None]
        return np.asarray(fields.astype(np.uint8) & np.uint8((1 << self.bits) - 1))

    def read_words(self, start: int, stop: int) -> Array:
        return read_raw(self.words, start, stop).view(f"<u{self.words.dtype.size}")


@functools.cache
def _tabulate_fields(bits: int) -> Array:
    """For each byte, its fields as the bytes of one wider integer."""
    fields = (np.arange(256)[:, None] >> np.arange(0, 8, bits)) & ((1 << bits) - 1)
    return fields.astype(np.uint8).view(f"<u{8 // bits}").reshape(256)


Block = tuple[int, int]

E2M1 = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
"""The values of the OCP 4-bit float, by code."""


@dataclass(eq=False, repr=False)
class Grid(views.RowView):
    """`(code − zero − offset) · scale` in float32, with one scale and zero for each block of a matrix."""

    codes: TensorRef
    scales: TensorRef
    block: Block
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

    def __post_init__(self) -> None:
        parts = (self.codes, self.scales, self.zeros, self.groups, self.divisor)
        super().__init__(F32, self.codes.shape, *filter(None, parts))

    def read_rows(self, start: int, stop: int) -> Array:
        if self.table is None:
            values = read_floats(self.codes, start, stop)
        else:
            values = np.array(self.table, np.float32).take(read_raw(self.codes, start, stop), mode="wrap")
        groups = self._read_groups()
        with np.errstate(all="ignore"):
            if self.zeros is not None:
                values -= self._spread(self._read_cells(self.zeros, start, stop), groups)
            if self.offset:
                values -= np.float32(self.offset)
            scales = self._read_cells(self.scales, start, stop)
            if self.divisor is not None:
                scales /= read_floats(self.divisor).reshape(())
            values *= self._spread(scales, groups)
            if self.factor != 1:
                values *= np.float32(self.factor)
        return values

    def _read_cells(self, grid: TensorRef, start: int, stop: int) -> Array:
        """The grid's row for each of these rows."""
        rows = np.arange(start, stop) // self.block[0]
        cells = read_floats(grid, int(rows[0]), int(rows[-1]) + 1)
        return cells if len(cells) in (1, len(rows)) else cells[rows - rows[0]]

    def _spread(self, cells: Array, groups: Array | None) -> Array:
        if groups is not None:
            return cells.take(groups, 1, mode="wrap")
        return (
            cells
            if cells.shape[1] in (1, self.columns)
            else cells.repeat(self.block[1], 1)[:, : self.columns]
        )

    def _read_groups(self) -> Array | None:
        """Each column's group, or None where the columns are in their own order."""
        if self.groups is None:
            return None
        groups = read_raw(self.groups).astype(np.intp)
        if (groups == -1).all() or np.array_equal(groups, np.arange(self.columns) // self.block[1]):
            return None
        if groups.min() < 0 or groups.max() >= self.scales.columns:
            raise InputError(
                f"{next(self.groups.files()).label}: a g_idx tensor names a group that has no scale",
                code=Code.BAD_QUANTIZATION,
                hint="Get the model again, or pass the floating-point model with --base.",
            )
        return groups


def find_block(shape: Shape, grid: Shape, stated: Iterable[Block] = ()) -> Block | None:
    """The block that `grid` scales stand for: a stated one that fits, or else the one that divides evenly."""
    for block in stated:
        if all(math.ceil(size / side) == count for size, side, count in zip(shape, block, grid, strict=True)):
            return min(block[0], shape[0]), min(block[1], shape[1])
    if shape[0] % grid[0] or shape[1] % grid[1]:
        return None
    return shape[0] // grid[0], shape[1] // grid[1]


def parse_block(value: Any) -> list[Block]:
    """A config's `[rows, columns]` or `"RxC"`, if it is one."""
    sides = value.split("x") if isinstance(value, str) else value if isinstance(value, list) else []
    numbers = [int(side) for side in (as_number(side) or 0 for side in sides) if side > 0 and side % 1 == 0]
    return [(numbers[0], numbers[1])] if len(numbers) == len(sides) == 2 else []


def as_exponents(scales: TensorRef) -> TensorRef:
    """View scales that are stored as plain bytes as the powers of two that they mean, 2^(byte − 127)."""
    return views.reshape(views.reinterpret(scales, F8_E8M0), scales.shape) if scales.dtype == U8 else scales


def map_matrices(
    decode: Callable[[TensorRef, TensorRef], TensorRef], codes: TensorRef, scales: TensorRef
) -> TensorRef:
    """Decode a matrix, or each of a stack of experts with its own scales."""

    def split(tensor: TensorRef) -> list[TensorRef]:
        shape = tensor.shape[-2:]
        return [views.window(tensor, first, shape) for first in range(0, tensor.numel, math.prod(shape))]

    parts = [decode(*pair) for pair in zip(split(codes), split(scales), strict=True)]
    return views.reshape(views.join(parts), (*codes.shape[:-2], *parts[0].shape))

"""Views that undo the ways in which quantizers lay out small integers."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence

from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.dtypes import U8
from adapterctl.tensors.floats import raw_type, read_raw
from adapterctl.tensors.ref import TensorRef, split_rows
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

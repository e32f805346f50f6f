"""A merged weight as quantized bytes, band by band."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from adapterctl.compute.cpu import Cpu
from adapterctl.compute.measure import Measure
from adapterctl.compute.merging import explain_not_finite, merge_tiles
from adapterctl.plan.steps import Merge
from adapterctl.quantization.encoding import Encoder
from adapterctl.tensors import floats
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.ref import TILE, TensorRef, has_same_bytes

_SAMPLE_ELEMENTS = 1 << 15


class _Band(NamedTuple):
    values: Array
    before: Array | None

    def copy(self, rows: slice) -> _Band:
        return _Band(self.values[rows].copy(), None if self.before is None else self.before[rows])

    def join(self, other: _Band) -> _Band:
        values = np.concatenate([self.values, other.values])
        if self.before is None and other.before is None:
            return _Band(values, None)
        return _Band(
            values, np.concatenate([b.values if b.before is None else b.before for b in (self, other)])
        )


def compute_quantized_bytes(
    name: str, merge: Merge, encoder: Encoder, device: Cpu, measure: Measure
) -> Iterator[tuple[int, int, memoryview]]:
    """The slot, offset and bytes of each piece of the codes and the scales."""
    if merge.original is not None:
        measure.changed = not has_same_bytes(merge.source, merge.original)
    columns = merge.source.columns
    unit = encoder.count_block_rows(columns)
    offsets = [0, 0]
    with np.errstate(all="ignore"):
        for values, before in _merge_bands(merge, device, measure, unit * max(1, TILE // (unit * columns))):
            if not floats.fits(values, merge.dtype):
                raise explain_not_finite(name, merge, values)
            encoded = encoder.encode(values)
            if before is not None:
                measure.add(before, values, encoded.restore())
                measure.changed = measure.changed or not encoded.same_as(encoder.encode(before))
            for slot, part in enumerate((encoded.codes, encoded.scales)):
                if part.size:
                    yield slot, offsets[slot], floats.as_bytes(part)
                offsets[slot] += part.nbytes


def _merge_bands(merge: Merge, device: Cpu, measure: Measure, height: int) -> Iterator[_Band]:
    """Whole blocks of rows. A tile is one band, except where a fused weight's parts end inside a block."""
    waiting: _Band | None = None
    for tile in merge_tiles(merge, device, measure, height * merge.source.columns):
        band = _Band(device.to_host(tile.values), tile.before)
        if waiting is not None:
            band = waiting.join(band)
        is_last = tile.start + len(tile.values) == merge.source.rows
        whole = len(band.values) if is_last else len(band.values) // height * height
        waiting = None
        if whole < len(band.values):
            band, waiting = band.copy(slice(whole)), band.copy(slice(whole, None))
        if whole:
            yield band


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

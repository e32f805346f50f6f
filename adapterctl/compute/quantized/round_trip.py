"""A float weight as bitsandbytes restores it, and how far that is from the original."""

from __future__ import annotations

from collections.abc import Iterable

from adapterctl.compute.cpu import Cpu
from adapterctl.compute.measure import Measure
from adapterctl.compute.merging import merged_tiles
from adapterctl.plan.quantizing import BLOCK_4BIT
from adapterctl.plan.steps import Merge
from adapterctl.quantization.encoding import encode, rows_per_block
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.dtypes import F16, F32
from adapterctl.tensors.floats import narrow, read_floats, widen
from adapterctl.tensors.ref import TensorRef
from adapterctl.tensors.views import RowView

_SAMPLE_ELEMENTS = 1 << 15


class RoundTrip(RowView):
    """An [out, in] weight, quantized and restored, in float32."""

    def __init__(self, weight: TensorRef, format: str) -> None:
        super().__init__(F32, weight.shape)
        self.weight, self.format = weight, format

    def read_rows(self, start: int, stop: int) -> Array:
        unit = rows_per_block(self.format, BLOCK_4BIT, self.columns)
        first = start - start % unit
        values = read_floats(self.weight, first, min(stop + -stop % unit, self.rows))
        if self.format == "int8":  # bitsandbytes makes its int8 from float16.
            values = widen(narrow(values, F16), F16)
        with np.errstate(all="ignore"):
            return encode(values, self.format, BLOCK_4BIT).restore()[start - first : stop - first]

    def parents(self) -> Iterable[TensorRef]:
        return (self.weight,)


class Difference(RowView):
    def __init__(self, first: TensorRef, second: TensorRef) -> None:
        super().__init__(F32, first.shape)
        self.first, self.second = first, second

    def read_rows(self, start: int, stop: int) -> Array:
        difference: Array = read_floats(self.first, start, stop) - read_floats(self.second, start, stop)
        return difference

    def parents(self) -> Iterable[TensorRef]:
        return self.first, self.second


def error_beside_update(merge: Merge, error: TensorRef) -> Measure:
    """The squares of a weight's quantization error and of its update, estimated from its first rows."""
    measure = Measure()
    with np.errstate(all="ignore"):
        tile = next(merged_tiles(merge, Cpu(), measure, _SAMPLE_ELEMENTS))
        if tile.before is not None:
            share = merge.source.numel / tile.before.size
            measure.update = share * float(np.square(tile.values - tile.before).sum())
            measure.error = share * float(np.square(read_floats(error, 0, len(tile.before))).sum())
    return measure

"""A float weight as a quantizer restores it, and how far that is from the original."""

from __future__ import annotations

from collections.abc import Iterable

from adapterctl.quantization.decoding import QuantizedWeight
from adapterctl.quantization.encoding import Encoder
from adapterctl.quantization.packing import Flipped
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.dtypes import F32
from adapterctl.tensors.floats import narrow, read_floats, widen
from adapterctl.tensors.ref import TensorRef
from adapterctl.tensors.views import RowView, cast


def quantize_and_restore(weight: TensorRef, encoder: Encoder, is_conv1d: bool) -> TensorRef:
    linear = Flipped(weight) if is_conv1d else weight
    restored = cast(_RoundTrip(linear, encoder), encoder.restores_to or weight.dtype)
    restored = Flipped(restored) if is_conv1d else restored
    return QuantizedWeight(encoder.name, restored, weight.dtype, _Difference(restored, weight))


class _RoundTrip(RowView):
    def __init__(self, weight: TensorRef, encoder: Encoder) -> None:
        super().__init__(F32, weight.shape)
        self.weight, self.encoder = weight, encoder

    def read_rows(self, start: int, stop: int) -> Array:
        unit = self.encoder.count_block_rows(self.columns)
        first = start - start % unit
        values = read_floats(self.weight, first, min(stop + -stop % unit, self.rows))
        if dtype := self.encoder.rounds_first_to:
            values = widen(narrow(values, dtype), dtype)
        with np.errstate(all="ignore"):
            return self.encoder.encode(values).restore()[start - first : stop - first]

    def parents(self) -> Iterable[TensorRef]:
        return (self.weight,)


class _Difference(RowView):
    def __init__(self, first: TensorRef, second: TensorRef) -> None:
        super().__init__(F32, first.shape)
        self.first, self.second = first, second

    def read_rows(self, start: int, stop: int) -> Array:
        difference: Array = read_floats(self.first, start, stop) - read_floats(self.second, start, stop)
        return difference

    def parents(self) -> Iterable[TensorRef]:
        return self.first, self.second

"""A float weight as a quantizer restores it, and how far that is from the original."""

from __future__ import annotations

from adapterctl.quantization.decoding import QuantizedWeight
from adapterctl.quantization.encoding import Encoder
from adapterctl.quantization.packing import Flipped
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.dtypes import F32
from adapterctl.tensors.floats import read_floats, round_to
from adapterctl.tensors.ref import TensorRef
from adapterctl.tensors.views import RowsOf, cast


def quantize_and_restore(weight: TensorRef, encoder: Encoder, is_conv1d: bool) -> TensorRef:
    linear = Flipped(weight) if is_conv1d else weight

    def restore_rows(start: int, stop: int) -> Array:
        unit = encoder.count_block_rows(linear.columns)
        first = start - start % unit
        values = read_floats(linear, first, min(stop + -stop % unit, linear.rows))
        if dtype := encoder.rounds_first_to:
            values = round_to(values, dtype)
        with np.errstate(all="ignore"):
            return encoder.encode(values).restore()[start - first : stop - first]

    restored = cast(RowsOf(restore_rows, F32, linear.shape, linear), encoder.restores_to or weight.dtype)
    restored = Flipped(restored) if is_conv1d else restored
    error = RowsOf(
        lambda *rows: read_floats(restored, *rows) - read_floats(weight, *rows), F32, weight.shape, weight
    )
    return QuantizedWeight(encoder.name, restored, weight.dtype, error)

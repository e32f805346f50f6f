"""The weighted mean of whole tensors, computed as it is read."""

from __future__ import annotations

from collections.abc import Sequence

from adapterctl.errors import Code, InputError
from adapterctl.tensors import views
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.dtypes import F32, DType
from adapterctl.tensors.floats import read_floats
from adapterctl.tensors.ref import TensorRef, has_same_bytes, split_rows


def are_all_equal(tensors: Sequence[TensorRef]) -> bool:
    return all(has_same_bytes(tensors[0], other) for other in tensors[1:])


def average_tensors(
    name: str, tensors: Sequence[TensorRef], shares: Sequence[float], dtype: DType | None
) -> TensorRef:
    """`shares` add up to 1. Rounded once, to `dtype` or to the type that the tensors share."""
    flats = [views.reshape(tensor, (tensor.numel,)) for tensor in tensors]

    def read_mean(first: int, last: int) -> Array:
        mean = np.zeros(last - first, np.float32)
        for start, stop in split_rows(last - first, 1):
            for flat, share in zip(flats, shares, strict=True):
                with np.errstate(all="ignore"):
                    mean[start:stop] += read_floats(flat, first + start, first + stop) * np.float32(share)
        if not np.isfinite(mean).all():
            raise InputError(
                f"the mean of {name} has NaN or infinite values",
                code=Code.NOT_FINITE,
                hint="`adapterctl check` finds the input that holds them.",
            )
        return mean

    own = tensors[0].dtype if len({tensor.dtype for tensor in tensors}) == 1 else F32
    mean = views.RowsOf(read_mean, F32, flats[0].shape, *flats)
    return views.reshape(views.cast(mean, dtype or own), tensors[0].shape)

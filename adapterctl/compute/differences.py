"""One model's tensor minus another's, in float32, tile by tile."""

from __future__ import annotations

from collections.abc import Iterator

from adapterctl.compute.cpu import Cpu
from adapterctl.tensors import floats, views
from adapterctl.tensors.arrays import Array, np
from adapterctl.tensors.dtypes import F32
from adapterctl.tensors.ref import TensorRef, has_same_bytes, split_rows


def subtract_tiles(tuned: TensorRef, base: TensorRef) -> Iterator[Array]:
    """Rows, with all later axes flattened. Each tile is valid until the next."""
    first, second = Cpu(), Cpu()
    for start, stop in split_rows(tuned.rows, tuned.columns):
        tile = first.read_tile(tuned, start, stop)
        tile -= second.read_tile(base, start, stop)
        yield tile


def subtract_lazily(tuned: TensorRef, base: TensorRef) -> TensorRef:
    def read_rows(start: int, stop: int) -> Array:
        return np.subtract(floats.read_floats(tuned, start, stop), floats.read_floats(base, start, stop))

    return views.RowsOf(read_rows, F32, tuned.shape, tuned, base)


def has_same_values(tuned: TensorRef, base: TensorRef) -> bool:
    """Whether `tuned` is just `base`, loaded in `tuned`'s type."""
    castable = tuned.dtype.is_float and base.dtype.is_float and tuned.dtype != base.dtype
    if tuned.shape != base.shape or not castable:
        return has_same_bytes(tuned, base)
    one, other = (views.reshape(tensor, (tensor.numel,)) for tensor in (tuned, base))
    return all(
        np.array_equal(
            floats.read_raw(one, *rows), floats.narrow(floats.read_floats(other, *rows), one.dtype)
        )
        for rows in split_rows(one.numel, 1)
    )

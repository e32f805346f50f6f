"""Lazy views of tensors: slices, joins, transposes and casts. Nothing is read until bytes are asked for."""

import bisect
import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence

from adapterctl.tensors import F32, TILE, Array, DType, Shape, Span, TensorRef, has_same_bytes, np, split_rows
from adapterctl.tensors.floats import as_bytes, explain_overflow, fits, narrow, read_floats, read_raw


def window(source: TensorRef, first_element: int, shape: Iterable[int]) -> TensorRef:
    """Consecutive elements of `source`, in a shape of their own."""
    if not first_element and shape == source.shape:
        return source
    view = _Window(source, first_element * source.dtype.bits // 8, shape)
    if first_element < 0 or first_element + view.numel > source.numel:
        raise ValueError(f"{view!r} at element {first_element} lies outside {source!r}")
    return source if view.shape == source.shape else view


def reshape(source: TensorRef, shape: Iterable[int]) -> TensorRef:
    return window(source, 0, shape)


def flatten(source: TensorRef) -> TensorRef:
    return window(source, 0, (source.numel,))


def reinterpret(source: TensorRef, dtype: DType) -> TensorRef:
    """The same bytes, flat, as elements of another type."""
    view = _Window(source, 0, (source.nbytes * 8 // dtype.bits,))
    view.dtype = dtype
    return view


def as_matrix(source: TensorRef) -> TensorRef:
    return reshape(source, (source.rows, source.columns))


def take_rows(source: TensorRef, start: int, stop: int) -> TensorRef:
    return window(source, start * source.columns, (stop - start, *source.shape[1:]))


def unstack(source: TensorRef) -> list[TensorRef]:
    """The matrices along the last two axes, such as one for each expert."""
    shape = source.shape[-2:]
    return [window(source, first, shape) for first in range(0, source.numel, math.prod(shape))]


def strided(
    storage: TensorRef, first_element: int, shape: Sequence[int], strides: Sequence[int]
) -> TensorRef:
    """Elements of `storage` picked as torch's `as_strided` picks them."""
    if not math.prod(shape):
        return window(storage, 0, shape)
    if all(size == 1 or s == e for size, s, e in zip(shape, strides, compute_strides(shape), strict=True)):
        return window(storage, first_element, shape)
    if min(strides) < 0:
        raise ValueError("negative stride")
    extent = window(storage, first_element, (_measure_extent(shape, strides),))
    return _Strided(extent, tuple(shape), tuple(strides))


def permute(source: TensorRef, axes: Sequence[int]) -> TensorRef:
    shape, strides = [source.shape[axis] for axis in axes], compute_strides(source.shape)
    if isinstance(source, _Strided):
        strides, source = source.strides, source.storage
    return strided(source, 0, shape, [strides[axis] for axis in axes])


def transpose(matrix: TensorRef) -> TensorRef:
    return permute(matrix, (1, 0))


def join(parts: Sequence[TensorRef], axis: int = 0) -> TensorRef:
    """Concatenate. Parts of different types are joined in float32."""
    if len(parts) == 1:
        return parts[0]
    if len({part.shape[:axis] + part.shape[axis + 1 :] for part in parts}) != 1:
        raise ValueError(f"cannot join {parts!r} along axis {axis}")
    if len({part.dtype for part in parts}) > 1:
        parts = [cast(part, F32) for part in parts]
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    if axis == 0:
        return _JoinedRows(parts, shape)

    def read_rows(start: int, stop: int) -> Array:
        return np.concatenate([read_raw(part, start, stop) for part in parts], axis)

    return RowsOf(read_rows, parts[0].dtype, shape, *parts)


def cast(source: TensorRef, dtype: DType) -> TensorRef:
    """`source` rounded to `dtype`. Reading fails if a finite value overflows."""
    return source if source.dtype == dtype else _Converted(source, dtype, 1.0)


def scaled(source: TensorRef, factor: float) -> TensorRef:
    """`source` times `factor`, in float32 so that scaling rounds nothing away."""
    return source if factor == 1 else _Converted(source, F32, factor)


def subtract(first: TensorRef, second: TensorRef) -> TensorRef:
    def read_rows(start: int, stop: int) -> Array:
        values = read_floats(first, start, stop)
        values -= read_floats(second, start, stop)
        return values

    return RowsOf(read_rows, F32, first.shape, first, second)


def computed(shape: Iterable[int], function: Callable[..., Array], *sources: TensorRef) -> TensorRef:
    """`function` of the sources' float32 values. For small tensors: each read evaluates it whole."""
    shape = tuple(shape)

    def read_rows(start: int, stop: int) -> Array:
        values = function(*map(read_floats, sources)).reshape(-1, math.prod(shape[1:]))
        return values[start:stop].astype("f4")

    return RowsOf(read_rows, F32, shape, *sources)


def compute_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class RowView(TensorRef):
    """Base of the views that produce whole rows at a time."""

    __slots__ = ()

    @abstractmethod
    def read_rows(self, start: int, stop: int) -> Array:
        """Rows `start` to `stop`, in this tensor's stored type."""

    def read_into(self, buffer: memoryview, offset: int) -> None:
        row_bytes = self.columns * self.dtype.size
        start, skip = divmod(offset, row_bytes)
        stop = -(-(offset + len(buffer)) // row_bytes)
        buffer[:] = as_bytes(self.read_rows(start, stop))[skip : skip + len(buffer)]


class RowsOf(RowView):
    """A view whose `read_rows` is a plain function."""

    def __init__(
        self, function: Callable[[int, int], Array], dtype: DType, shape: Iterable[int], *parents: TensorRef
    ) -> None:
        super().__init__(dtype, shape, *parents)
        self._function = function

    def read_rows(self, start: int, stop: int) -> Array:
        return self._function(start, stop)


class _Window(TensorRef):
    __slots__ = ("offset", "source")

    def __init__(self, source: TensorRef, offset: int, shape: Iterable[int]) -> None:
        super().__init__(source.dtype, shape, source)
        self.source, self.offset = source, offset

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.source.read_into(buffer, self.offset + offset)

    def spans(self) -> list[Span] | None:
        if (spans := self.source.spans()) is None:
            return None
        kept, skip, length = [], self.offset, self.nbytes
        for span in spans:
            if (taken := min(span.length - skip, length)) > 0:
                kept.append(Span(span.file, span.offset + skip, taken))
                length -= taken
            skip = max(0, skip - span.length)
        return kept


class _JoinedRows(TensorRef):
    def __init__(self, parts: Sequence[TensorRef], shape: Iterable[int]) -> None:
        super().__init__(parts[0].dtype, shape, *parts)
        self.starts = [0, *itertools.accumulate(part.nbytes for part in parts)]

    def read_into(self, buffer: memoryview, offset: int) -> None:
        while len(buffer):
            index = bisect.bisect_right(self.starts, offset) - 1
            length = min(len(buffer), self.starts[index + 1] - offset)
            self.parents[index].read_into(buffer[:length], offset - self.starts[index])
            buffer, offset = buffer[length:], offset + length

    def spans(self) -> list[Span] | None:
        joined = []
        for part in self.parents:
            if (spans := part.spans()) is None:
                return None
            joined += spans
        return joined


def zeros(dtype: DType, shape: Iterable[int]) -> TensorRef:
    return _Zeros(dtype, shape)


class _Zeros(TensorRef):
    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = bytes(len(buffer))


class _Strided(RowView):
    def __init__(self, storage: TensorRef, shape: Shape, strides: Shape) -> None:
        super().__init__(storage.dtype, shape, storage)
        self.storage, self.strides = storage, strides

    def read_rows(self, start: int, stop: int) -> Array:
        return self._gather(start * self.strides[0], (stop - start, *self.shape[1:]))

    def _gather(self, first: int, shape: Shape) -> Array:
        extent = _measure_extent(shape, self.strides)
        if extent <= max(2 * math.prod(shape), 4 * TILE):
            flat = read_raw(self.storage, first, first + extent)
            steps = [stride * flat.itemsize for stride in self.strides]
            return np.lib.stride_tricks.as_strided(flat, shape, steps).copy()
        # Too spread out to read at once: halve the axis that spreads it most.
        axis = max(range(len(shape)), key=lambda axis: (shape[axis] - 1) * self.strides[axis])
        half = shape[axis] // 2
        pieces = [
            self._gather(first + skip * self.strides[axis], (*shape[:axis], size, *shape[axis + 1 :]))
            for skip, size in ((0, half), (half, shape[axis] - half))
        ]
        return np.concatenate(pieces, axis)


class _Converted(TensorRef):
    __slots__ = ("factor", "source")

    def __init__(self, source: TensorRef, dtype: DType, factor: float) -> None:
        super().__init__(dtype, source.shape, source)
        self.source, self.factor = source, factor

    def read_into(self, buffer: memoryview, offset: int) -> None:
        size = self.dtype.size
        flat, first = flatten(self.source), offset // size
        for start, stop in split_rows(len(buffer) // size, 1):
            values = read_floats(flat, first + start, first + stop)
            if self.factor != 1:
                values *= np.float32(self.factor)
            if not fits(values, self.dtype):
                if not fits(finite := values[np.isfinite(values)], self.dtype):
                    raise explain_overflow(finite, self.dtype)
                values[np.isnan(values)] = np.nan  # Rounding would turn some NaN patterns into numbers.
            buffer[start * size : stop * size] = as_bytes(narrow(values, self.dtype))


def _measure_extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def has_same_values(tuned: TensorRef, base: TensorRef) -> bool:
    """Whether `tuned` is just `base`, loaded in `tuned`'s type."""
    castable = tuned.dtype.is_float and base.dtype.is_float and tuned.dtype != base.dtype
    if tuned.shape != base.shape or not castable:
        return has_same_bytes(tuned, base)
    one, other = flatten(tuned), flatten(base)
    return all(
        np.array_equal(read_raw(one, *rows), narrow(read_floats(other, *rows), one.dtype))
        for rows in split_rows(one.numel, 1)
    )

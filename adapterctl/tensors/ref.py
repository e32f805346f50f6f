"""A tensor that has not been read yet."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from adapterctl.errors import Code
from adapterctl.storage.files import InputFile, explain_input
from adapterctl.tensors.dtypes import DType

Shape = tuple[int, ...]

# Elements handled at a time: the float32 work buffers of one tile fit an L2 cache.
TILE = 1 << 17


class Span(NamedTuple):
    file: InputFile
    offset: int
    length: int


class TensorRef(ABC):
    """A dtype, a shape, and a way to read any range of the row-major, little-endian bytes."""

    __slots__ = ("dtype", "parents", "shape")

    def __init__(self, dtype: DType, shape: Iterable[int], *parents: TensorRef) -> None:
        """`parents` are the tensors that it reads, if it is a view."""
        self.dtype, self.parents = dtype, parents
        self.shape: Shape = tuple(shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.bits // 8

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def columns(self) -> int:
        """Elements per row: all axes after the first."""
        return math.prod(self.shape[1:])

    @abstractmethod
    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill `buffer` with the bytes from `offset` on. Both are whole elements."""

    def spans(self) -> list[Span] | None:
        """The file ranges that hold these bytes as they are, or None if they must be computed."""
        return None

    def files(self) -> Iterator[InputFile]:
        for parent in self.parents:
            yield from parent.files()

    def read(self, offset: int = 0, length: int | None = None) -> bytearray:
        buffer = bytearray(self.nbytes - offset if length is None else length)
        if buffer:
            self.read_into(memoryview(buffer), offset)
        return buffer

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.dtype.name} {list(self.shape)}>"


class StoredTensor(TensorRef):
    __slots__ = ("file", "offset")

    def __init__(self, dtype: DType, shape: Iterable[int], file: InputFile, offset: int) -> None:
        super().__init__(dtype, shape)
        self.file = file
        self.offset = offset

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.file.read_into(buffer, self.offset + offset)

    def spans(self) -> list[Span]:
        return [Span(self.file, self.offset, self.nbytes)]

    def files(self) -> Iterator[InputFile]:
        yield self.file


class MemoryTensor(TensorRef):
    __slots__ = ("data",)

    def __init__(self, dtype: DType, shape: Iterable[int], data: bytes) -> None:
        super().__init__(dtype, shape)
        self.data = data

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = memoryview(self.data)[offset : offset + len(buffer)]


def split_rows(rows: int, columns: int, tile: int = TILE) -> Iterator[tuple[int, int]]:
    """Row ranges of about `tile` elements. They depend on the shape alone, so results do too."""
    step = max(1, tile // max(1, columns))
    for start in range(0, rows, step):
        yield start, min(start + step, rows)


def has_same_bytes(first: TensorRef, second: TensorRef) -> bool:
    if first is second:
        return True
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    if (spans := first.spans()) is not None and spans == second.spans():
        return True
    # A small first read settles most unequal pairs, which matters over the network.
    offset, length = 0, 1 << 12
    while offset < first.nbytes:
        length = min(length, first.nbytes - offset)
        if first.read(offset, length) != second.read(offset, length):
            return False
        offset, length = offset + length, 1 << 22
    return True


class Deferred(TensorRef):
    """A tensor whose place in its files is found when it is first read."""

    def __init__(
        self, dtype: DType, shape: Iterable[int], files: Sequence[InputFile], find: Callable[[], TensorRef]
    ) -> None:
        super().__init__(dtype, shape)
        self._files, self._find = files, find
        self._found: TensorRef | None = None

    def _locate(self) -> TensorRef:
        if self._found is None:
            found = self._find()
            if (found.dtype, found.shape) != (self.dtype, self.shape):
                held, wanted = (f"{one.dtype.name} {list(one.shape)}" for one in (found, self))
                message = f"{self._files[0].label} holds {held} where {wanted} is expected"
                raise explain_input(Code.BAD_SHARDS, message)
            self._found = found
        return self._found

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._locate().read_into(buffer, offset)

    def spans(self) -> list[Span] | None:
        return self._locate().spans()

    def files(self) -> Iterator[InputFile]:
        return iter(self._files)

"""Tensors that are still on disk, and their element types. `views` has lazy views of them."""

from __future__ import annotations

import importlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from adapterctl.errors import Code, UsageError
from adapterctl.storage.files import InputFile, explain_input


class _LazyNumpy:
    """numpy, imported on first use: a command that reads only headers does not pay for it."""

    def __getattr__(self, name: str) -> Any:
        value = getattr(importlib.import_module("numpy"), name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    import numpy

    np = numpy
    Array = numpy.typing.NDArray[Any]
else:
    np, Array = _LazyNumpy(), Any


class DType(NamedTuple):
    """An element type, under its safetensors and torch names."""

    code: str
    name: str
    bits: int
    numpy: str | None = None

    @property
    def size(self) -> int:
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        """True for types that hold a weight by themselves. FP8 and narrower need scales, so they don't."""
        return self.code in ("F16", "BF16", "F32", "F64")


BOOL = DType("BOOL", "bool", 8, "?")
U8 = DType("U8", "uint8", 8, "u1")
I8 = DType("I8", "int8", 8, "i1")
I32 = DType("I32", "int32", 32, "<i4")
I64 = DType("I64", "int64", 64, "<i8")
F8_E4M3 = DType("F8_E4M3", "float8_e4m3fn", 8)
F8_E5M2 = DType("F8_E5M2", "float8_e5m2", 8)
F8_E8M0 = DType("F8_E8M0", "float8_e8m0fnu", 8)
F16 = DType("F16", "float16", 16, "<f2")
BF16 = DType("BF16", "bfloat16", 16)
F32 = DType("F32", "float32", 32, "<f4")
F64 = DType("F64", "float64", 64, "<f8")

_ALL = (
    *(BOOL, U8, I8, I32, I64, F8_E4M3, F8_E5M2, F8_E8M0, F16, BF16, F32, F64),
    DType("F4", "float4_e2m1", 4),
    DType("F6_E2M3", "float6_e2m3", 6),
    DType("F6_E3M2", "float6_e3m2", 6),
    DType("F8_E4M3FNUZ", "float8_e4m3fnuz", 8),
    DType("F8_E5M2FNUZ", "float8_e5m2fnuz", 8),
    DType("I16", "int16", 16, "<i2"),
    DType("U16", "uint16", 16, "<u2"),
    DType("U32", "uint32", 32, "<u4"),
    DType("U64", "uint64", 64, "<u8"),
    DType("C64", "complex64", 64, "<c8"),
)
BY_CODE = {dtype.code: dtype for dtype in _ALL}
BY_NAME = {dtype.name: dtype for dtype in _ALL}

_OUTPUT_SPELLINGS = {
    **dict.fromkeys(("bfloat16", "bf16"), BF16),
    **dict.fromkeys(("float16", "fp16"), F16),
    **dict.fromkeys(("float32", "fp32"), F32),
}


def parse_output_dtype(name: str | None) -> DType | None:
    """The type that a `--dtype` value asks for."""
    dtype = _OUTPUT_SPELLINGS.get(str(name).lower().removeprefix("torch."))
    if name is not None and dtype is None:
        raise UsageError(f"--dtype {name} is not known", hint="Use bfloat16, float16 or float32.")
    return dtype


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

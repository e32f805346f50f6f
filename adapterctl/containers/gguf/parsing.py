"""Reading a GGUF header. The gguf package's reader needs a local file, and seconds for a vocabulary."""

from __future__ import annotations

import itertools
import math
import struct
from typing import Any

from adapterctl.containers.gguf.header import (
    ALIGNMENT,
    ARRAY,
    LENGTH,
    NUMBER_FORMATS,
    STRING,
    UINT32,
    USUAL_ALIGNMENT,
    Entry,
    Header,
)
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.storage import limits
from adapterctl.storage.files import InputFile
from adapterctl.tensors import ggml
from adapterctl.tensors.dtypes import DType
from adapterctl.tensors.ref import Shape, StoredTensor, TensorRef
from adapterctl.text import human_size

_AGAIN = "The download or the copy did not finish, or the file is damaged. Get it again."
_FIRST_READ = 1 << 16
_VERSIONS = (2, 3)


def read_header(file: InputFile) -> Header:
    cursor = _Cursor(file)
    _, version, tensor_count, entry_count = cursor.unpack("4sIQQ")
    if version not in _VERSIONS:
        what = "is big-endian" if version >> 24 in _VERSIONS else f"is of GGUF version {version}"
        raise InputError(
            f"{file.label} {what}, and adapterctl reads little-endian files of versions 2 and 3",
            code=Code.BAD_FORMAT,
            hint="Convert the model again with a current llama.cpp.",
        )
    if max(tensor_count, entry_count) > limits.TENSORS:
        raise limits.Exceeded(f"more than {limits.TENSORS:,} tensors or entries").in_file(file.label)
    entries = {(key := cursor.read_name()): cursor.read_entry(key) for _ in range(entry_count)}
    places = {(name := cursor.read_name()): cursor.read_place(name) for _ in range(tensor_count)}
    if (len(entries), len(places)) != (entry_count, tensor_count):
        raise explain_damage(file, "two entries or two tensors have one name")
    alignment = USUAL_ALIGNMENT
    if stated := entries.get(ALIGNMENT):
        alignment = stated.value if stated.kind == UINT32 else 0
        if alignment.bit_count() != 1 or alignment > limits.GGUF_ALIGNMENT:
            raise explain_damage(file, f"{ALIGNMENT} is not a power of two up to {limits.GGUF_ALIGNMENT:,}")
    start = cursor.position + -cursor.position % alignment
    tensors = {
        name: StoredTensor(dtype, shape, file, start + at) for name, (dtype, shape, at) in places.items()
    }
    _require_room(file, tensors, alignment)
    return Header(entries, dict[str, TensorRef](tensors))


def _require_room(file: InputFile, tensors: dict[str, StoredTensor], alignment: int) -> None:
    spans = sorted((tensor.offset, tensor.offset + tensor.nbytes, name) for name, tensor in tensors.items())
    for (_, stop, before), (start, _, name) in itertools.pairwise(spans):
        if start < stop or start % alignment:
            raise explain_damage(file, f"{name} overlaps {before}, or is not aligned")
    if spans and spans[-1][1] > file.size:
        raise InputError(
            f"{file.label} is truncated: it has {file.size:,} bytes, and its tensors need {spans[-1][1]:,}",
            code=Code.TRUNCATED,
            hint=_AGAIN,
        )


def explain_damage(file: InputFile, cause: str) -> InputError:
    return InputError(f"{file.label} is a damaged GGUF file: {cause}", code=Code.BAD_HEADER, hint=_AGAIN)


class _Cursor:
    """The header does not state its length, so it is read in pieces that double."""

    def __init__(self, file: InputFile) -> None:
        self._file, self._data, self.position = file, bytearray(), 0

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{layout}", self._data, self._skip(struct.calcsize(f"<{layout}")))

    def read_name(self) -> str:
        start = self._skip(self.unpack("Q")[0])
        try:
            return self._data[start : self.position].decode()
        except UnicodeDecodeError:
            raise explain_damage(self._file, f"the name at byte {start:,} is not UTF-8") from None

    def read_entry(self, key: str) -> Entry:
        (kind,) = self.unpack("I")
        start = self.position
        inner, count = self.unpack("IQ") if kind == ARRAY else (kind, 1)
        if inner == STRING:
            self._skip_strings(count)
        elif inner in NUMBER_FORMATS:
            self._skip(count * struct.calcsize(f"<{NUMBER_FORMATS[inner]}"))
        else:
            raise explain_damage(self._file, f"the entry {key:.80} is of no type that llama.cpp reads")
        return Entry(kind, bytes(self._data[start : self.position]))

    def read_place(self, name: str) -> tuple[DType, Shape, int]:
        """A tensor's type, its shape in blocks, and its offset in the data."""
        (axes,) = self.unpack("I")
        if axes > limits.TENSOR_AXES:
            raise limits.Exceeded(f"a tensor with {axes:,} axes").in_file(self._file.label)
        *sizes, number, offset = self.unpack(f"{axes}QIQ")
        if (dtype := ggml.list_types().get(number)) is None:
            raise UnsupportedError(
                f"{self._file.label}: {name:.80} is of type {number}, unknown to the gguf package",
                code=Code.UNSUPPORTED_DTYPE,
                hint="Upgrade it with `pip install -U gguf`, or use another quantization of the model.",
            )
        block = ggml.count_block_values(dtype)
        if math.prod(sizes[:1]) % block or 0 in sizes:
            raise explain_damage(self._file, f"{name:.80} is empty, or its rows are not whole blocks")
        return dtype, (*sizes[:0:-1], *(size // block for size in sizes[:1])), offset

    def _skip_strings(self, count: int) -> None:
        data, position, read_length = self._data, self.position, LENGTH.unpack_from
        self._fetch(position + count * LENGTH.size)
        for _ in range(count):
            if position + 8 > len(data):
                self._fetch(position + 8)
            position += 8 + read_length(data, position)[0]
        self._skip(position - self.position)

    def _skip(self, count: int) -> int:
        """Returns where the skipped bytes begin."""
        start, self.position = self.position, self.position + count
        self._fetch(self.position)
        return start

    def _fetch(self, stop: int) -> None:
        if stop <= len(self._data):
            return
        label = self._file.label
        if stop > self._file.size:
            raise InputError(f"{label} is truncated inside its header", code=Code.TRUNCATED, hint=_AGAIN)
        if stop > limits.HEADER_BYTES:
            raise limits.Exceeded(f"a header of more than {human_size(limits.HEADER_BYTES)}").in_file(label)
        wanted = min(max(stop, 2 * len(self._data), _FIRST_READ), limits.HEADER_BYTES)
        self._data += self._file.read(len(self._data), wanted - len(self._data))

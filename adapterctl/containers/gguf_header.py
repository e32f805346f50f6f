"""A GGUF file's header. Entries stay the bytes that they were, so that an output can repeat them exactly."""

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.storage import limits
from adapterctl.storage.files import InputFile, explain_input
from adapterctl.tensors import DType, Shape, StoredTensor, TensorRef, ggml
from adapterctl.text import human_size

MAGIC = b"GGUF"
ARCHITECTURE = "general.architecture"
ALIGNMENT = "general.alignment"
ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
"""Before a tensor's name: its shape, where ComfyUI's converter has changed that to suit a block's size."""
SPLIT_ENTRIES = ("split.no", "split.count", "split.tensors.count")
USUAL_ALIGNMENT = 32

UINT32, INT32, FLOAT32, BOOL, STRING, ARRAY = range(4, 10)
NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
LENGTH = struct.Struct("<Q")


class Entry(NamedTuple):
    kind: int
    data: bytes

    @property
    def value(self) -> Any:
        """A number, a string, or a list of either."""
        if self.kind != ARRAY:
            return next(_decode_values(self.kind, 1, self.data))
        kind, count = struct.unpack_from("<IQ", self.data)
        return list(_decode_values(kind, count, self.data[12:]))


@dataclass(frozen=True)
class Header:
    entries: dict[str, Entry]
    stored: dict[str, TensorRef]
    """The tensors as the file has them: a quantized one is a tensor of blocks."""

    def get(self, key: str, kind: type) -> Any:
        """The entry's value, or None if there is none of that Python type."""
        value = self.entries[key].value if key in self.entries else None
        return value if isinstance(value, kind) else None

    @property
    def architecture(self) -> str:
        return self.get(ARCHITECTURE, str) or ""


def make_entry(value: Entry | str | int | float) -> Entry:
    if isinstance(value, Entry):
        return value
    kind = STRING if isinstance(value, str) else UINT32 if isinstance(value, int) else FLOAT32
    return Entry(kind, _encode_values(kind, [value]))


def make_array(kind: int, values: Sequence[Any]) -> Entry:
    return Entry(ARRAY, struct.pack("<IQ", kind, len(values)) + _encode_values(kind, values))


def encode_text(text: str) -> bytes:
    try:
        data = text.encode(errors="surrogateescape")  # A token need not be valid UTF-8.
    except UnicodeEncodeError:
        data = text.encode(errors="replace")
    return LENGTH.pack(len(data)) + data


def _encode_values(kind: int, values: Sequence[Any]) -> bytes:
    if kind == STRING:
        return b"".join(map(encode_text, values))
    return struct.pack(f"<{len(values)}{NUMBER_FORMATS[kind]}", *values)


def _decode_values(kind: int, count: int, data: bytes) -> Iterator[Any]:
    if kind != STRING:
        yield from struct.unpack(f"<{count}{NUMBER_FORMATS[kind]}", data)
        return
    stop = 0
    for _ in range(count):
        start = stop + LENGTH.size
        stop = start + LENGTH.unpack_from(data, stop)[0]
        yield data[start:stop].decode(errors="surrogateescape")


_FIRST_READ = 1 << 16
_VERSIONS = (2, 3)


def read_gguf_header(file: InputFile) -> Header:
    """Read a GGUF header. The gguf package's reader needs a local file, and seconds for a vocabulary."""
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
        raise limits.explain_excess(file.label, f"more than {limits.TENSORS:,} tensors or entries")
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
    spans = sorted((tensor.offset, tensor.offset + tensor.nbytes, name) for name, tensor in tensors.items())
    for (_, stop, before), (start, _, name) in itertools.pairwise(spans):
        if start < stop or start % alignment:
            raise explain_damage(file, f"{name} overlaps {before}, or is not aligned")
    file.require_size(spans[-1][1] if spans else 0)
    return Header(entries, dict[str, TensorRef](tensors))


def explain_damage(file: InputFile, cause: str) -> InputError:
    return explain_input(Code.BAD_HEADER, f"{file.label} is a damaged GGUF file: {cause}")


class _Cursor:
    """A position in the header. That does not state its length, so it is read in pieces that double."""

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
            raise limits.explain_excess(self._file.label, f"a tensor with {axes:,} axes")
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
        """Move on, and return where the skipped bytes begin."""
        start, self.position = self.position, self.position + count
        self._fetch(self.position)
        return start

    def _fetch(self, stop: int) -> None:
        if stop <= len(self._data):
            return
        label = self._file.label
        if stop > self._file.size:
            raise explain_input(Code.TRUNCATED, f"{label} is truncated inside its header")
        if stop > limits.HEADER_BYTES:
            raise limits.explain_excess(label, f"a header of more than {human_size(limits.HEADER_BYTES)}")
        wanted = min(max(stop, 2 * len(self._data), _FIRST_READ), limits.HEADER_BYTES)
        self._data += self._file.read(len(self._data), wanted - len(self._data))

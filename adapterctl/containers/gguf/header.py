"""A GGUF file's header. Entries stay the bytes that they were, so that an output can repeat them exactly."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from adapterctl.tensors.ref import TensorRef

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

"""The safetensors header. The library exposes no offsets and cannot write in parts, so this is ours."""

import functools
import json
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from adapterctl.containers.checkpoint import Checkpoint, Container, Slot
from adapterctl.errors import Code, InputError, OutputError
from adapterctl.storage import limits
from adapterctl.storage.files import InputFile, explain_input
from adapterctl.storage.text import parse_json
from adapterctl.tensors import BY_CODE, DType, Shape, StoredTensor, TensorRef
from adapterctl.text import human_size

_to_json = json.JSONEncoder(separators=(",", ":")).encode


class Safetensors(Container):
    name = "safetensors"
    suffixes = (".safetensors",)
    has_free_metadata = True

    def recognises(self, head: bytes) -> bool:
        return head[8:].lstrip()[:1] == b"{" or (8 <= len(head) < 10 and head[4:8] == bytes(4))

    def read(self, file: InputFile) -> Checkpoint:
        return read_header(file)

    def lay_out(self, slots: Sequence[Slot], metadata: Mapping[str, Any]) -> list[bytes | Slot]:
        # Wider elements come first, so that every tensor is aligned for memory mapping.
        slots = sorted(slots, key=lambda slot: -slot.dtype.bits)
        # Each entry goes straight to text: as objects, a large model's take several times the memory.
        text, names, position = bytearray(b"{"), set(), 0
        if metadata:
            text += f'"__metadata__":{_to_json(dict(sorted(metadata.items())))},'.encode()
            names.add("__metadata__")
        for name, dtype, shape, _ in slots:
            if name in names:
                raise OutputError(f"two tensors would be written as {name}", code=Code.COLLISION)
            names.add(name)
            stop = position + math.prod(shape) * dtype.bits // 8
            entry = f'{_to_json(name)}:{{{_encode_type(dtype, shape)},"data_offsets":[{position},{stop}]}},'
            text += entry.encode()
            position = stop
        if names:
            text.pop()  # The last comma.
        text += b"}"
        text += b" " * (-len(text) % 8)
        if len(text) > limits.HEADER_BYTES:
            raise OutputError(
                "the output has too many tensors for one safetensors file",
                code=Code.LIMIT,
                hint="Pass a smaller --max-shard-size.",
            )
        return [struct.pack("<Q", len(text)) + text, *slots]


def read_header(file: InputFile, offset: int = 0) -> Checkpoint:
    """The tensors in the order of their data, and the metadata. `offset` skips what comes before them."""
    (length,) = struct.unpack("<Q", file.read(offset, 8).ljust(8, b"\0"))
    if length > limits.HEADER_BYTES:
        cause = f"its header claims {human_size(length)}, past the format's limit of 100 MB"
        raise _explain_damage(file, cause, Code.LIMIT)
    if offset + 8 + length > file.size:
        raise explain_input(Code.TRUNCATED, f"{file.label} is truncated inside its header")
    try:
        header = parse_json(file.read(offset + 8, length).decode(), f"the header of {file.label}")
    except UnicodeDecodeError:
        raise _explain_damage(file, "its header is not UTF-8") from None
    if not isinstance(header, dict):
        raise _explain_damage(file, "its header is not a JSON object")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise _explain_damage(file, "its metadata does not map strings to strings")

    entries = sorted(_parse_entry(file, name, header.pop(name)) for name in list(header))
    tensors: dict[str, TensorRef] = {}
    position = 0
    for start, stop, name, dtype, shape in entries:
        if start != position:
            relation = "overlaps" if start < position else "does not follow"
            raise _explain_damage(file, f"{name} {relation} the tensor before")
        tensors[name] = StoredTensor(dtype, shape, file, offset + 8 + length + start)
        position = stop
    expected = offset + 8 + length + position
    file.require_size(expected)
    if expected < file.size:
        raise _explain_damage(file, f"{file.size - expected:,} bytes follow its last tensor")
    return Checkpoint(file.label, Safetensors.name, tensors, metadata=metadata)


@functools.lru_cache(maxsize=256)
def _encode_type(dtype: DType, shape: Shape) -> str:
    return f'"dtype":"{dtype.code}","shape":{_to_json(shape)}'


@functools.lru_cache(maxsize=256)
def _share_shape(shape: Shape) -> Shape:
    """The one copy of this shape. Most tensors of a model have one of a few."""
    return shape


def _parse_entry(file: InputFile, name: str, entry: Any) -> tuple[int, int, str, DType, Shape]:
    try:
        code, shape, (start, stop) = entry["dtype"], entry["shape"], entry["data_offsets"]
        sound = isinstance(shape, list)
        for number in (*shape, start, stop):
            if type(number) is not int or not 0 <= number < 2**63:
                sound = False
        dtype = BY_CODE.get(code)
    except (KeyError, TypeError, ValueError):
        sound = False
    if not sound:
        raise _explain_damage(file, f"the entry for {name} is malformed")
    if len(shape) > limits.TENSOR_AXES:
        raise InputError(f"{file.label}: {name} has more than {limits.TENSOR_AXES} axes", code=Code.LIMIT)
    if dtype is None:
        raise _explain_damage(file, f"{name} has the unknown dtype {code}")
    if math.prod(shape) * dtype.bits != (stop - start) * 8:
        raise _explain_damage(file, f"{name} has {stop - start} bytes, which is not {dtype.name} {shape}")
    return start, stop, name, dtype, _share_shape(tuple(shape))


def _explain_damage(file: InputFile, cause: str, code: Code = Code.BAD_HEADER) -> InputError:
    return explain_input(code, f"{file.label} is not a valid safetensors file: {cause}")

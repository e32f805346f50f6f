"""GGUF files as tables of tensors. Quantized tensors read as the float32 values that they stand for."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from adapterctl.containers import gguf_header
from adapterctl.containers.checkpoint import Checkpoint, Container, Slot
from adapterctl.containers.gguf_header import ALIGNMENT, MAGIC, ORIGINAL_SHAPE, Header, encode_text
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.storage import limits
from adapterctl.storage.files import InputFile
from adapterctl.tensors import DType, Shape, TensorRef, ggml, views

_VERSION = 3


class Gguf(Container):
    name = "gguf"
    suffixes = (".gguf",)
    is_self_contained = True

    def recognises(self, head: bytes) -> bool:
        return head.startswith(MAGIC)

    def read(self, file: InputFile) -> Checkpoint:
        header = gguf_header.read_gguf_header(file)
        texts = {
            key: str(entry.value).encode(errors="replace").decode()
            for key, entry in header.entries.items()
            if entry.kind != gguf_header.ARRAY
        }
        tensors = {name: _view_values(name, header, file) for name in header.stored}
        return Checkpoint(file.label, self.name, tensors, metadata=texts, header=header)

    def require_whole(self, checkpoint: Checkpoint) -> None:
        assert checkpoint.header is not None
        files, tensors = (checkpoint.header.get(f"split.{key}", int) for key in ("count", "tensors.count"))
        if files and (files, tensors) != (len(checkpoint.shards), len(checkpoint.tensors)):
            raise InputError(
                f"{checkpoint.label} belongs to a model of {tensors} tensors in {files} files, of which "
                f"{len(checkpoint.tensors)} tensors were found",
                code=Code.MISSING_SHARD,
                hint=f"Put all its files in one folder, named as in model-00001-of-{files:05d}.gguf.",
            )

    def lay_out(self, slots: Sequence[Slot], metadata: Mapping[str, Any]) -> list[bytes | Slot]:
        if metadata.get("format") == "pt":
            raise UsageError("this output cannot be written as GGUF", hint="Name a folder with -o.")
        entries = {key: gguf_header.make_entry(value) for key, value in metadata.items()}
        alignment = entries[ALIGNMENT].value if ALIGNMENT in entries else gguf_header.USUAL_ALIGNMENT
        header = bytearray(MAGIC + struct.pack("<IQQ", _VERSION, len(slots), len(entries)))
        for key, entry in entries.items():
            header += encode_text(key) + struct.pack("<I", entry.kind) + entry.data
        parts: list[bytes | Slot] = []
        offset = 0
        for slot in slots:
            sizes = count_values(slot.dtype, slot.shape)[::-1]
            fields = len(sizes), *sizes, ggml.find_kind(slot.dtype.code), offset
            header += encode_text(slot.name) + struct.pack(f"<I{len(sizes)}QIQ", *fields)
            padding = -slot.nbytes % alignment
            parts += [slot, bytes(padding)]
            offset += slot.nbytes + padding
        return [bytes(header) + bytes(-len(header) % alignment), *parts]


def count_values(dtype: DType, shape: Shape) -> Shape:
    """From a shape in blocks to the same shape in values."""
    return (*shape[:-1], *(size * ggml.count_block_values(dtype) for size in shape[-1:]))


def list_block_types(header: Header) -> list[str]:
    dtypes = {tensor.dtype for tensor in header.stored.values()}
    return sorted(dtype.name for dtype in dtypes if ggml.count_block_values(dtype) > 1)


def _view_values(name: str, header: Header, file: InputFile) -> TensorRef:
    stored = header.stored[name]
    shape = count_values(stored.dtype, stored.shape)
    if original := header.get(ORIGINAL_SHAPE + name, list):
        is_shape = len(original) <= limits.TENSOR_AXES and all(type(n) is int and n > 0 for n in original)
        if not is_shape or math.prod(original) != math.prod(shape):
            raise gguf_header.explain_damage(file, f"{ORIGINAL_SHAPE}{name} does not fit that tensor")
        shape = tuple(original)
    if ggml.count_block_values(stored.dtype) > 1:
        return ggml.Dequantized(stored, shape)
    return stored if shape == stored.shape else views.reshape(stored, shape)

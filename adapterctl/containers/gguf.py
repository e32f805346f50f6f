"""llama.cpp's files. The gguf package makes the header."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from adapterctl.containers.container import Container, Contents, Slot
from adapterctl.errors import Code, InputError, UsageError, missing_extra
from adapterctl.storage.files import InputFile
from adapterctl.tensors.floats import raw_type

ARCHITECTURE = "general.architecture"


class Gguf(Container):
    name = "gguf"
    suffixes = (".gguf",)
    is_readable = False

    def recognises(self, head: bytes) -> bool:
        return head.startswith(b"GGUF")

    def read(self, file: InputFile) -> Contents:
        raise InputError(
            f"{file.label} is a GGUF file, which adapterctl writes but does not read",
            code=Code.BAD_FORMAT,
            hint="Use the safetensors files that it was made from.",
        )

    def lay_out(self, slots: Sequence[Slot], metadata: Mapping[str, Any]) -> list[bytes | Slot]:
        if ARCHITECTURE not in metadata:
            raise UsageError("this output cannot be written as GGUF", hint="Name a folder with -o.")
        header, alignment = _encode_header(slots, metadata)
        parts: list[bytes | Slot] = [header + bytes(-len(header) % alignment)]
        for slot in slots:
            parts += [slot, bytes(-slot.nbytes % alignment)]
        return parts


def _encode_header(slots: Sequence[Slot], metadata: Mapping[str, Any]) -> tuple[bytes, int]:
    """Returns the alignment of the data too."""
    try:
        import gguf
    except ImportError:
        raise missing_extra("gguf", "writing GGUF") from None
    with tempfile.TemporaryDirectory() as folder:  # The library writes to nothing but a path.
        path = Path(folder, "header")
        writer = gguf.GGUFWriter(path, metadata[ARCHITECTURE])
        try:
            for key, value in metadata.items():
                if key != ARCHITECTURE:
                    writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
            for slot in slots:
                kind = gguf.GGMLQuantizationType[slot.dtype.code]
                writer.add_tensor_info(slot.name, slot.shape, raw_type(slot.dtype), slot.nbytes, kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        return path.read_bytes(), writer.data_alignment

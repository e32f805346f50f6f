"""`torch.save`'s files as a container."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from adapterctl.containers.container import Container, Contents, Slot
from adapterctl.containers.pickled.reading import read_pickled
from adapterctl.containers.pickled.writing import lay_out_archive
from adapterctl.containers.pickled.zip_members import ZIP_MAGIC
from adapterctl.containers.safetensors import Safetensors
from adapterctl.storage.files import InputFile


class Torch(Container):
    name = "torch"
    suffixes = (".bin", ".pt")
    loose_suffixes = (".pth", ".ckpt")
    stands_alone = False

    def recognises(self, head: bytes) -> bool:
        is_pickle = head[:1] == b"\x80" and head[1:2] in b"\x02\x03\x04\x05"
        # The length of a safetensors header may start with the same two bytes.
        return head.startswith(ZIP_MAGIC) or (is_pickle and not Safetensors().recognises(head))

    def read(self, file: InputFile) -> Contents:
        weights, beside = read_pickled(file)
        return Contents(weights, beside=beside)

    def lay_out(self, slots: Sequence[Slot], metadata: Mapping[str, Any]) -> list[bytes | Slot]:
        return lay_out_archive(slots)

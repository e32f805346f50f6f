"""From writes at any position to the parts of multipart uploads."""

from __future__ import annotations

import tempfile
import threading
from abc import abstractmethod
from collections.abc import Mapping
from typing import IO, NamedTuple

from adapterctl.storage.output import Writer

PART_BYTES = 8 << 20  # S3 takes no less than 5 MiB, except at a file's end.
_MOST_PARTS = 10_000
_MOST_BYTES_IN_MEMORY = 192 << 20


class Upload(NamedTuple):
    key: str
    id: str
    size: int

    @property
    def part_size(self) -> int:
        return max(PART_BYTES, -(-self.size // _MOST_PARTS))

    def measure_part(self, index: int) -> int:
        return min(self.part_size, self.size - index * self.part_size)

    def list_part_sizes(self) -> list[int]:
        return [self.measure_part(index) for index in range(-(-self.size // self.part_size))] or [0]


class _Part:
    def __init__(self, size: int, body: bytearray | IO[bytes]) -> None:
        self.missing, self.body = size, body
        self.memory = size if isinstance(body, bytearray) else 0
        self._lock = threading.Lock()

    def fill(self, offset: int, data: memoryview) -> bool:
        """Whether the part is now whole."""
        with self._lock:
            if isinstance(self.body, bytearray):
                memoryview(self.body)[offset : offset + len(data)] = data
            else:
                self.body.seek(offset)
                self.body.write(data)
            self.missing -= len(data)
            return self.missing == 0

    def take_bytes(self) -> bytes | bytearray:
        if isinstance(self.body, bytearray):
            return self.body
        with self.body as file:
            file.seek(0)
            return file.read()


class PartWriter(Writer):
    """Shared by a process's threads. The one that writes a part's last byte uploads it.

    Tasks come in about the file's order, so few parts are open. Where they do not, the rest wait on disk.
    """

    def __init__(self, uploads: Mapping[str, Upload]) -> None:
        self._uploads = uploads
        self._open: dict[tuple[Upload, int], _Part] = {}
        self._spare: list[bytearray] = []  # Fresh memory costs about as much as filling it.
        self._lock = threading.Lock()

    def write(self, name: str, offset: int, data: bytes | memoryview) -> None:
        upload, rest = self._uploads[name], memoryview(data)
        while len(rest):
            index, start = divmod(offset, upload.part_size)
            piece = rest[: upload.part_size - start]
            if self._open_part(upload, index).fill(start, piece):
                self.deliver(upload, index)
            offset, rest = offset + len(piece), rest[len(piece) :]

    def is_whole(self, upload: Upload, index: int) -> bool:
        part = self._open.get((upload, index))
        return part is not None and not part.missing

    def deliver(self, upload: Upload, index: int) -> None:
        body = self._open[upload, index].take_bytes()
        try:
            self.send(upload, index, body)
        finally:
            with self._lock:
                del self._open[upload, index]
        if isinstance(body, bytearray) and len(body) == PART_BYTES:
            self._spare.append(body)

    @abstractmethod
    def send(self, upload: Upload, index: int, body: bytes | bytearray) -> None:
        """`body` is valid only during the call."""

    def require_all_sent(self) -> None:
        if unsent := sorted({upload.key for upload, _ in self._open}):
            raise RuntimeError(f"some bytes of {', '.join(unsent)} were never written")

    def _open_part(self, upload: Upload, index: int) -> _Part:
        with self._lock:
            if (upload, index) not in self._open:
                size = upload.measure_part(index)
                self._open[upload, index] = _Part(size, self._find_room(size))
            return self._open[upload, index]

    def _find_room(self, size: int) -> bytearray | IO[bytes]:
        if size == PART_BYTES and self._spare:
            return self._spare.pop()
        held = sum(part.memory for part in self._open.values())
        return bytearray(size) if held + size <= _MOST_BYTES_IN_MEMORY else tempfile.TemporaryFile()

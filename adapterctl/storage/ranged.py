"""Files that are read over a network, range by range, with nothing kept on disk."""

from __future__ import annotations

import threading
import time
from abc import abstractmethod
from collections.abc import Generator

from adapterctl.errors import InputError
from adapterctl.storage.files import InputFile

CHUNK_BYTES = 1 << 20
_BLOCK_BYTES = 1 << 14  # Parsers ask for a few bytes at a time.
_ATTEMPTS = 5
_FIRST_PAUSE_SECONDS = 0.1

_thread = threading.local()


class RangedFile(InputFile):
    """A span that was announced costs one request, however many tiles it is read in."""

    _block = (0, b"")

    @abstractmethod
    def request(self, span: range) -> Generator[bytes, None, None]:
        """The bytes of one reply. If the connection breaks, they just end early."""

    @abstractmethod
    def explain_broken_replies(self) -> InputError: ...

    def announce(self, span: range) -> None:
        _thread.reader = _Reader(self, span)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        stop = offset + len(buffer)
        reader: _Reader | None = getattr(_thread, "reader", None)
        if reader and reader.file is self and reader.position == offset and stop <= reader.stop:
            reader.fill(buffer)
        elif len(buffer) >= _BLOCK_BYTES:
            _Reader(self, range(offset, stop)).fill(buffer)
        else:
            start, block = self._block
            if not start <= offset <= stop <= start + len(block):
                start, block = self._block = offset, self._read_block(offset, stop)
            buffer[:] = block[offset - start : stop - start]

    def _read_block(self, start: int, least_stop: int) -> bytes:
        span = range(start, max(least_stop, min(start + _BLOCK_BYTES, self.size)))
        block = bytearray(len(span))
        _Reader(self, span).fill(memoryview(block))
        return bytes(block)


class _Reader:
    """Reads a span from first to last, and asks for the rest again where a reply breaks off."""

    def __init__(self, file: RangedFile, span: range) -> None:
        self.file, self.position, self.stop = file, span.start, span.stop
        self._chunks = file.request(span)
        self._unread = memoryview(b"")

    def fill(self, buffer: memoryview) -> None:
        while len(buffer):
            self._unread = self._unread or memoryview(self._take_chunk())
            count = min(len(buffer), len(self._unread))
            buffer[:count] = self._unread[:count]
            buffer, self._unread = buffer[count:], self._unread[count:]
            self.position += count
        if self.position == self.stop:
            next(self._chunks, None)  # A reply that is read to its end frees the connection for the next.

    def _take_chunk(self) -> bytes:
        for attempt in range(_ATTEMPTS):
            if chunk := next(self._chunks, None):
                return chunk
            time.sleep(_FIRST_PAUSE_SECONDS * 2**attempt)
            self._chunks = self.file.request(range(self.position, self.stop))
        raise self.file.explain_broken_replies()

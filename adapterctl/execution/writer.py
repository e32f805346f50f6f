"""Positional writes into the files of a stage."""

from __future__ import annotations

import contextlib
import errno
import io
import os
from collections import deque
from pathlib import Path

from adapterctl.tensors.ref import Span

_WRITE_BACK_BYTES = 8 << 20
_RANGES_IN_FLIGHT = 3
_NO_KERNEL_COPY = (errno.EXDEV, errno.ENOSYS, errno.EINVAL, errno.EOPNOTSUPP, errno.EPERM, errno.EBADF)


class Writer:
    """Belongs to one thread. The files must exist."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._name: str | None = None
        self._handle: io.FileIO | None = None
        self._unflushed = (0, 0)
        self._in_flight: deque[tuple[int, int]] = deque()
        self._kernel_copies = hasattr(os, "copy_file_range")

    def write(self, name: str, offset: int, data: bytes | memoryview) -> None:
        handle = self._open(name)
        handle.seek(offset)
        remaining = memoryview(data)
        while len(remaining):
            remaining = remaining[handle.write(remaining) :]
        self._written(offset, len(data))

    def copy(self, name: str, offset: int, span: Span, buffer: memoryview) -> None:
        source, done = span.file.local(), 0
        while done < span.length:
            count = 0
            if self._kernel_copies:
                wanted = min(span.length - done, _WRITE_BACK_BYTES)
                descriptors = source.handle().fileno(), self._open(name).fileno()
                try:
                    count = os.copy_file_range(*descriptors, wanted, span.offset + done, offset + done)
                except OSError as error:
                    if error.errno not in _NO_KERNEL_COPY:
                        raise
                self._kernel_copies = count > 0
                self._written(offset + done, count)
            if not count:
                data = buffer[: span.length - done]
                source.read_into(data, span.offset + done)
                self.write(name, offset + done, data)
                count = len(data)
            done += count

    def close(self) -> None:
        if self._handle:
            self._start_write_back()
            self._handle.close()
            self._in_flight.clear()
        self._name = self._handle = None

    def _open(self, name: str) -> io.FileIO:
        if self._handle is None or name != self._name:
            self.close()
            self._name, self._handle = name, io.FileIO(self._folder / name, "r+")
        return self._handle

    def _written(self, offset: int, length: int) -> None:
        start, stop = self._unflushed
        if offset != stop:
            self._start_write_back()
            start = offset
        self._unflushed = (start, offset + length)
        if offset + length - start >= _WRITE_BACK_BYTES:
            self._start_write_back()

    def _start_write_back(self) -> None:
        """Have the disk work while we do. Otherwise it sits idle until the final flush."""
        start, stop = self._unflushed
        self._unflushed = (stop, stop)
        if self._handle and stop - start >= 1 << 18 and hasattr(os, "posix_fadvise"):
            self._in_flight.append((start, stop - start))
            # The same advice, once a range is on disk, frees its pages for the next writes. Without that,
            # the output would push the inputs out of the page cache.
            settled = [self._in_flight.popleft()] if len(self._in_flight) > _RANGES_IN_FLIGHT else []
            with contextlib.suppress(OSError):
                for offset, length in (self._in_flight[-1], *settled):
                    os.posix_fadvise(self._handle.fileno(), offset, length, os.POSIX_FADV_DONTNEED)

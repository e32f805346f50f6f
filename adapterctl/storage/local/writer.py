"""Positional writes into the files of a stage."""

from __future__ import annotations

import contextlib
import errno
import io
import os
from collections import deque
from pathlib import Path

from adapterctl.storage.files import InputFile
from adapterctl.storage.output import Writer

_WRITE_BACK_BYTES = 8 << 20
_RANGES_IN_FLIGHT = 3
_NO_KERNEL_COPY = (errno.EXDEV, errno.ENOSYS, errno.EINVAL, errno.EOPNOTSUPP, errno.EPERM, errno.EBADF)


class LocalWriter(Writer):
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
        self._note_written(offset, len(data))

    def copy(self, name: str, offset: int, source: InputFile, span: range, buffer: memoryview) -> None:
        while span and self._kernel_copies and (descriptor := source.find_descriptor()) is not None:
            wanted = min(len(span), _WRITE_BACK_BYTES)
            try:
                count = os.copy_file_range(descriptor, self._open(name).fileno(), wanted, span.start, offset)
            except OSError as error:
                if error.errno not in _NO_KERNEL_COPY:
                    raise
                count = 0
            self._kernel_copies = count > 0
            self._note_written(offset, count)
            offset, span = offset + count, span[count:]
        super().copy(name, offset, source, span, buffer)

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

    def _note_written(self, offset: int, length: int) -> None:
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

"""Positional writes into the files of a local stage, through the page cache or past it.

The cache costs more processor time to fill and drain than a merge does. Only whole pages can go past it. The
ends of each range, which may share a page with another writer's range, go through the cache, so no page is
ever written in both ways.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import mmap
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from adapterctl.storage.files import InputFile
from adapterctl.storage.store import Writer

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


_PAGE = mmap.PAGESIZE
_BUFFER_BYTES = 2 << 20
_TRANSFERS_IN_FLIGHT = 2
_LEAST_DIRECT_BYTES = 1 << 18
# On network file systems each such write waits for the server, and a RAM disk has no cache to pass.
_FILE_SYSTEMS = ("ext4", "xfs")


def open_local_writer(folder: Path) -> Writer:
    is_suited = hasattr(os, "O_DIRECT") and _find_file_system(folder.stat().st_dev) in _FILE_SYSTEMS
    return DirectWriter(folder) if is_suited else LocalWriter(folder)


def list_mounts() -> list[list[str]]:
    """The fields of each line of Linux's table of mounts. Other systems have none."""
    try:
        return [
            line.split() for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
        ]
    except OSError:
        return []


@functools.cache
def _find_file_system(device: int) -> str | None:
    number = f"{os.major(device)}:{os.minor(device)}"
    return next((fields[fields.index("-") + 1] for fields in list_mounts() if fields[2] == number), None)


class DirectWriter(Writer):
    """A writer past the page cache. It fills a buffer whose pages line up with the file's, and sends it."""

    def __init__(self, folder: Path) -> None:
        from concurrent.futures import Future, ThreadPoolExecutor  # Commands that only read never need it.

        self._folder, self._cached = folder, LocalWriter(folder)
        self._buffer, self._pool = _allocate_pages(), ThreadPoolExecutor(_TRANSFERS_IN_FLIGHT)
        self._transfers: deque[Future[memoryview]] = deque()
        self._has_failed = False
        # The buffer holds this range of this file.
        self._name, self._start, self._stop = "", 0, 0

    def write(self, name: str, offset: int, data: bytes | memoryview) -> None:
        for done, room in self._make_room(name, offset, len(data)):
            room[:] = memoryview(data)[done : done + len(room)]

    def copy(self, name: str, offset: int, source: InputFile, span: range, buffer: memoryview) -> None:
        if offset % _PAGE == span.start % _PAGE == 0:  # The file system may be able to share these blocks.
            self._cached.copy(name, offset, source, span, buffer)
            return
        for done, room in self._make_room(name, offset, len(span)):
            source.read_into(room, span.start + done)

    def close(self) -> None:
        with self._pool, contextlib.closing(self._cached):
            self._send()
            while self._transfers:
                self._transfers.popleft().result()

    def _make_room(self, name: str, offset: int, length: int) -> Iterator[tuple[int, memoryview]]:
        """Parts of the buffer to fill, each with the number of bytes that came before it."""
        if (name, offset) != (self._name, self._stop):
            self._send()
            self._name, self._start, self._stop = name, offset, offset
        done = 0
        while done < length:
            room = self._view(self._stop, self._stop + length - done)
            yield done, room
            done += len(room)
            self._stop += len(room)
            if not self._view(self._stop, self._stop + 1):
                self._send()

    def _view(self, start: int, stop: int) -> memoryview:
        """As much of a range of the file as lies in the buffer."""
        origin = self._start - self._start % _PAGE
        return self._buffer[start - origin : stop - origin]

    def _send(self) -> None:
        first, last = self._start + -self._start % _PAGE, self._stop - self._stop % _PAGE
        is_direct = last - first >= _LEAST_DIRECT_BYTES and not self._has_failed
        if not is_direct:
            first = last = self._stop
        for start, stop in ((self._start, first), (last, self._stop)):
            if start < stop:
                self._cached.write(self._name, start, self._view(start, stop))
        if is_direct:
            pages = self._view(first, last)
            self._transfers.append(self._pool.submit(self._transfer, self._name, first, pages, self._buffer))
            is_full = len(self._transfers) > _TRANSFERS_IN_FLIGHT
            self._buffer = self._transfers.popleft().result() if is_full else _allocate_pages()
        self._start = self._stop

    def _transfer(self, name: str, offset: int, pages: memoryview, buffer: memoryview) -> memoryview:
        """Write `pages`, and return the `buffer` that they lie in, which is then free."""
        path, written = self._folder / name, 0
        with contextlib.suppress(OSError), io.FileIO(os.open(path, os.O_WRONLY | os.O_DIRECT), "w") as file:
            written = os.pwrite(file.fileno(), pages, offset)
        if written < len(pages):  # Through the cache, the rest either works or raises the error.
            self._has_failed = True
            with contextlib.closing(LocalWriter(self._folder)) as cached:
                cached.write(name, offset + written, pages[written:])
        return buffer


def _allocate_pages() -> memoryview:
    pages = mmap.mmap(-1, _BUFFER_BYTES, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError, AttributeError):  # The disk then gets one piece, and not hundreds.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)

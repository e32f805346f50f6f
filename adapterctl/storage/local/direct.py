"""Writes that go past the page cache, which costs more processor time to fill and drain than a merge does.

Only whole pages can go that way. The ends of each range, which may share a page with another writer's
range, go through the cache, so no page is ever written in both ways.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from adapterctl.storage.files import InputFile
from adapterctl.storage.local.writer import LocalWriter
from adapterctl.storage.output import Writer

_PAGE = mmap.PAGESIZE
_BUFFER_BYTES = 2 << 20
_TRANSFERS_IN_FLIGHT = 2
_LEAST_DIRECT_BYTES = 1 << 18
# On network file systems each such write waits for the server, and a RAM disk has no cache to pass.
_FILE_SYSTEMS = ("ext4", "xfs")


def open_local_writer(folder: Path) -> Writer:
    is_suited = hasattr(os, "O_DIRECT") and _find_file_system(folder.stat().st_dev) in _FILE_SYSTEMS
    return DirectWriter(folder) if is_suited else LocalWriter(folder)


@functools.cache
def _find_file_system(device: int) -> str | None:
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].partition(" ")[0]
    return None


class _Transfer(NamedTuple):
    name: str
    offset: int
    data: memoryview
    buffer: memoryview
    """The one that `data` lies in."""
    wait: Callable[[], int]
    """Gives the number of bytes that were written."""


class DirectWriter(Writer):
    """Gathers consecutive writes in a buffer whose pages line up with the file's, while others are sent."""

    def __init__(self, folder: Path) -> None:
        from concurrent.futures import ThreadPoolExecutor  # Commands that only read never need it.

        self._folder, self._cached = folder, LocalWriter(folder)
        self._buffer, self._pool = _allocate_pages(), ThreadPoolExecutor(_TRANSFERS_IN_FLIGHT)
        self._transfers: deque[_Transfer] = deque()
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
                self._finish_transfer()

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
            data = self._view(first, last)
            sending = self._pool.submit(_write_pages, self._folder / self._name, first, data)
            self._transfers.append(_Transfer(self._name, first, data, self._buffer, sending.result))
            is_full = len(self._transfers) > _TRANSFERS_IN_FLIGHT
            self._buffer = self._finish_transfer() if is_full else _allocate_pages()
        self._start = self._stop

    def _finish_transfer(self) -> memoryview:
        """Returns the buffer that is free again."""
        transfer = self._transfers.popleft()
        written = transfer.wait()
        if written < len(transfer.data):  # Through the cache, the rest either works or raises the error.
            self._has_failed = True
            self._cached.write(transfer.name, transfer.offset + written, transfer.data[written:])
        return transfer.buffer


def _write_pages(path: Path, offset: int, data: memoryview) -> int:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_DIRECT)
        try:
            return os.pwrite(descriptor, data, offset)
        finally:
            os.close(descriptor)
    except OSError:
        return 0


def _allocate_pages() -> memoryview:
    pages = mmap.mmap(-1, _BUFFER_BYTES, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError, AttributeError):  # The disk then gets one piece, and not hundreds.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)

"""Paths on this machine. An output is written in a stage, flushed, and then renamed into place.

A stage is a hidden folder beside the output. It holds `lock`, the output so far in `new`, and during
a commit the replaced output in `old`. Whoever holds the lock owns the stage, so one that can be
locked was abandoned. Where the output folder cannot itself be renamed, the stage lies inside it.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import io
import json
import mmap
import os
import shutil
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from adapterctl.errors import Code, OutputError
from adapterctl.storage.files import Folder, InputFile, LocalFolder, Location, close_thread_files, write_whole
from adapterctl.storage.store import Output, Place, Store, Writer, explain_busy, order_for_commit


class LocalStore(Store):
    def find(self, address: str, revision: str | None) -> Location:
        path = Path(os.path.expanduser(address))
        if os.path.isdir(path):
            return Location(LocalFolder(path))
        return Location(LocalFolder(path.parent), path.name)

    def open_output(self, address: str, is_file: bool) -> Output:
        return LocalOutput(address, is_file)


_STAGE_SUFFIX = ".adapterctl-stage"
_SPARED = (_STAGE_SUFFIX, "lost+found")


class _ReplacedFolder(LocalFolder):
    """An output's folder, with only the stage hidden. A link to a folder is deleted as a file, and is one."""

    def __init__(self, path: Path, hidden: Collection[str] = ()) -> None:
        super().__init__(path)
        self._hidden = hidden

    def scan(self) -> Iterable[str]:
        return [entry.name + "/" * entry.is_dir(follow_symlinks=False) for entry in os.scandir(self.path)]

    def shows(self, name: str) -> bool:
        return name not in self._hidden

    def sub(self, name: str) -> _ReplacedFolder:
        return _ReplacedFolder(self.path / name)

    def walk(self) -> list[str]:
        """The paths of its files at any depth."""
        return self.files() + [f"{name}/{path}" for name in self.folders() for path in self.sub(name).walk()]


def _resolve_paths(places: Collection[Place]) -> set[Path]:
    """The real paths, and the folders in which links lie: replacing one would take an input's name away."""
    paths = {place.path for place in places if place.path}
    around_links = {path.absolute().parent for path in paths if path.is_symlink()}
    return {path.resolve() for path in paths | around_links}


def _choose_stage_root(output: Path) -> Path:
    if output.is_dir() and (
        os.path.ismount(output)
        # That misses a folder that is mounted from the same device.
        or any(fields[4].replace("\\040", " ") == str(output) for fields in _list_mounts())
        or output.samefile(".")
        or not os.access(output.parent, os.W_OK)
        or any((output / name).exists() for name in _SPARED)
        or not _may_copy_owner(output)
    ):
        return output / _STAGE_SUFFIX
    is_short = len(os.fsencode(output.name)) < 200
    name = output.name if is_short else hashlib.sha256(os.fsencode(output)).hexdigest()
    return output.with_name(f".{name}{_STAGE_SUFFIX}")


class LocalOutput(Output):
    scratch_folder: Path

    def __init__(self, label: str, is_file: bool) -> None:
        self.address = os.path.realpath(os.path.expanduser(label))
        self._output, self._label, self._is_file = Path(self.address), label, is_file
        # On the output's disk, because the system's temporary folder may itself be memory.
        self.scratch_folder = next(filter(os.path.isdir, (self._output, *self._output.parents)))
        self._lock: Any = None
        self._is_committed = False

    def find_existing(self) -> Literal["file", "folder", "link", "other"] | None:
        # A link may lead to a folder that is still to be filled, as on another disk.
        if Path(os.path.expanduser(self._label)).is_symlink() and (
            self._is_file or (self._output.is_dir() and self.open_folder().list_entries())
        ):
            return "link"
        if not self._output.exists():
            return None
        return "folder" if self._output.is_dir() else "file" if self._output.is_file() else "other"

    def open_folder(self) -> Folder:
        return _ReplacedFolder(self._output, _SPARED)

    def contains_any(self, places: Collection[Place]) -> bool:
        around = {folder for path in _resolve_paths(places) for folder in (path, *path.parents)}
        # Comparing files, not names, also catches bind mounts and file systems that ignore case.
        return self._output.exists() and any(path.exists() and path.samefile(self._output) for path in around)

    def lies_in_any(self, places: Collection[Place]) -> bool:
        return self._output.parent in _resolve_paths(places)

    def _enter(self, root: Path) -> None:
        self._root, self._inside = root, root.parent == self._output
        self._new, self._old, self._journals = root / "new", root / "old", root / "journals"
        self._committing, self._invitations = root / "committing", root / "invitations"

    def claim(self) -> None:
        from filelock import FileLock  # It is slow to import, and commands that only read never need it.

        self._enter(_choose_stage_root(self._output))
        self._made = [folder for folder in self._root.parents if not folder.exists()]
        self._root.mkdir(parents=True, exist_ok=True)
        mask = os.umask(0o022)
        os.umask(mask)
        self._lock = FileLock(self._root / "lock", timeout=0, mode=0o666 & ~mask)
        try:
            self._lock.acquire()
        except (TimeoutError, FileNotFoundError):
            raise explain_busy(self._label) from None
        self._recover()

    def resume(self, key: str, sizes: Mapping[str, int]) -> list[Any]:
        entries = []
        with contextlib.suppress(OSError, ValueError):
            names = _ReplacedFolder(self._new).walk()
            if {name: (self._new / name).stat().st_size for name in names} == sizes:
                entries = [json.loads(path.read_text()) for path in self._journals.glob(f"{key}-*.json")]
        if not entries:
            self._clear(self._journals, self._new)
        self._new.mkdir(exist_ok=True)
        return [entry for some in entries for entry in some]

    def record(self, key: str, entries: list[Any], names: Iterable[str]) -> None:
        self.flush(names)
        self._journals.mkdir(exist_ok=True)
        write_whole(self._journals / f"{key}-{os.urandom(8).hex()}.json", json.dumps(entries))

    def create_files(self, sizes: Mapping[str, int]) -> None:
        if self._output.is_dir() and not self._inside:  # First, so that the files inherit its group and ACL.
            _copy_access(self._output, self._new)
        for name, size in sizes.items():
            (self._new / name).parent.mkdir(parents=True, exist_ok=True)
            with (self._new / name).open("xb") as file:
                file.truncate(size)

    def invite(self) -> str:
        """Make a file with a random name: a process that finds it shares this disk."""
        token = self._invitations / os.urandom(16).hex()
        self._invitations.mkdir()
        token.touch()
        return os.path.relpath(token, self._output.parent)

    def join(self, invitation: str) -> bool:
        token = self._output.parent / invitation
        self._enter(token.parent.parent)
        return os.path.exists(token)

    def open_writer(self) -> Writer:
        is_suited = hasattr(os, "O_DIRECT") and _find_file_system(self._new.stat().st_dev) in _FILE_SYSTEMS
        return DirectWriter(self._new) if is_suited else LocalWriter(self._new)

    def flush(self, names: Iterable[str]) -> None:
        for name in names:
            with (self._new / name).open("r+b") as file:
                os.fsync(file.fileno())
        for folder, _, _ in os.walk(self._new):
            _flush_folder(Path(folder))

    def commit(self, replaced: Collection[str]) -> None:
        self._clear(self._journals)
        close_thread_files()  # Windows renames no folder that holds an open file.
        if self._is_file:
            (only,) = self._new.iterdir()
            if replaced:
                _copy_access(self._output, only)
            os.replace(only, self._output)
        elif self._inside:
            self._old.mkdir()
            _move_entries(self._output, self._old, entry_points_last=False)
            self._require_listed(replaced)
            self._committing.touch()
            _move_entries(self._new, self._output, entry_points_last=True)
        else:
            if self._output.exists():
                os.rename(self._output, self._old)
                self._require_listed(replaced)
            os.rename(self._new, self._output)
        self._is_committed = True
        _flush_folder(self._root.parent)

    def close(self) -> None:
        if not (self._lock and self._lock.is_locked):
            return
        try:
            self._recover()
        except OSError:
            if not self._is_committed:  # Otherwise only a part of the old output is left behind.
                raise
        finally:
            # Unlinking first keeps a waiting run from locking a file that is about to go.
            with contextlib.suppress(OSError):
                os.unlink(self._lock.lock_file)
            self._lock.release()
        for folder in (self._root, *self._made):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _require_listed(self, replaced: Collection[str]) -> None:
        """Raise if a file has arrived since the output was looked at. `close` then puts everything back."""
        if arrived := sorted(set(_ReplacedFolder(self._old).walk()).difference(replaced)):
            raise OutputError(
                f"{self._label} has gained files while it was being replaced",
                code=Code.OUTPUT_PROTECTED,
                details=arrived,
                hint="Nothing was deleted. Move these away, or write to another path.",
            )

    def _recover(self) -> None:
        """Finish or undo a commit that was cut short, and clear the stage."""
        if self._committing.exists():
            if self._new.exists():
                _move_entries(self._new, self._output, entry_points_last=True)
        elif self._old.exists() and self._inside:
            _move_entries(self._old, self._output, entry_points_last=True)
        elif self._old.exists() and self._new.exists() and not self._output.exists():
            os.rename(self._old, self._output)
        self._clear(self._invitations, self._old)
        if not (self.is_kept and self._journals.exists()):
            self._clear(self._journals, self._new)
        self._committing.unlink(missing_ok=True)

    def _clear(self, *folders: Path) -> None:
        for folder in filter(Path.exists, folders):
            shutil.rmtree(folder)


def _may_copy_owner(folder: Path) -> bool:
    if not hasattr(os, "geteuid") or os.geteuid() == 0:
        return True
    status = folder.stat()
    return status.st_uid == os.geteuid() and status.st_gid in (os.getegid(), *os.getgroups())


def _copy_access(old: Path, new: Path) -> None:
    """Give `new` the owner, group, mode and ACL of `old`, as far as the file system has them."""
    status = old.stat()
    for owner in (status.st_uid, -1) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(new, owner, status.st_gid)
            break
    with contextlib.suppress(OSError):
        shutil.copystat(old, new)
        os.utime(new)


def _flush_folder(path: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot flush a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _move_entries(source: Path, target: Path, entry_points_last: bool) -> None:
    names = order_for_commit(sorted(set(os.listdir(source)).difference(_SPARED)))
    for name in names if entry_points_last else reversed(names):
        os.rename(source / name, target / name)


_WRITE_BACK_BYTES = 8 << 20
_RANGES_IN_FLIGHT = 3
_NO_KERNEL_COPY = (errno.EXDEV, errno.ENOSYS, errno.EINVAL, errno.EOPNOTSUPP, errno.EPERM, errno.EBADF)


class LocalWriter(Writer):
    """A writer through the page cache."""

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


def _list_mounts() -> list[list[str]]:
    """The fields of each line of Linux's table of mounts. Other systems have none."""
    with contextlib.suppress(OSError):
        return list(map(str.split, Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()))
    return []


@functools.cache
def _find_file_system(device: int) -> str | None:
    number = f"{os.major(device)}:{os.minor(device)}"
    return next((fields[fields.index("-") + 1] for fields in _list_mounts() if fields[2] == number), None)


class DirectWriter(Writer):
    """A writer past the page cache. It fills a buffer whose pages line up with the file's, and sends it.

    The cache costs more processor time to fill and drain than a merge does. The ends of each range, which may
    share a page with another writer's range, go through the cache, so no page is ever written in both ways.
    """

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

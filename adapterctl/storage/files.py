"""Input files and folders, read by position and watched for changes, on a disk or over a network."""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import os
import stat
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import NamedTuple, Self

from adapterctl.errors import Code, InputError

# Per thread, so a folder of a thousand shards stays under the limit on open files.
_OPEN_FILES_PER_THREAD = 8
_thread = threading.local()


class InputFile(ABC):
    label: str
    path: Path | None = None
    """Where it lies on this machine, if it does."""
    is_checked_in_order = False
    """Whether a checksum is kept as it is read, so that ranges are best read from first to last."""
    version: object = None
    """What changes whenever its content does, also from one run to the next. None if nothing shows that."""

    @functools.cached_property
    def size(self) -> int:
        raise NotImplementedError  # A subclass sets it, or finds it out when it is first needed.

    @abstractmethod
    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill all of `buffer` from `offset`. Safe to call from several threads."""

    def prefetch(self) -> None:  # noqa: B027
        """A hint that all of it is about to be read. Reading works without it."""

    def announce(self, span: range) -> None:  # noqa: B027
        """A hint that this thread is about to read `span`, from first to last."""

    def verify_unchanged(self) -> None:  # noqa: B027
        """Raise if the file is no longer what it was when it was opened."""

    def find_descriptor(self) -> int | None:
        """A file descriptor of this thread's, from which the kernel can copy."""
        return None

    def require_size(self, size: int) -> None:
        if size > self.size:
            message = f"{self.label} is truncated: it has {self.size:,} of {size:,} bytes"
            raise explain_input(Code.TRUNCATED, message)

    def read(self, offset: int, length: int) -> bytes:
        buffer = bytearray(max(0, min(length, self.size - offset)))
        if buffer:
            self.read_into(memoryview(buffer), offset)
        return bytes(buffer)


class LocalFile(InputFile):
    path: Path

    def __init__(self, path: Path, label: str | None = None) -> None:
        self.path = path
        self.label = label or str(path)
        try:
            status = path.stat()
        except FileNotFoundError:
            cause = "is a link to a file that is gone" if path.is_symlink() else "does not exist"
            raise InputError(
                f"{self.label} {cause}", code=Code.NOT_FOUND, hint="Check the path, or copy the file again."
            ) from None
        if not stat.S_ISREG(status.st_mode):
            raise InputError(
                f"{self.label} is not a regular file",
                hint="Pipes and devices cannot be read twice. Save the data to a file, and name that.",
            )
        self.size, self.version = status.st_size, (status.st_size, status.st_mtime_ns)

    def find_descriptor(self) -> int:
        return self._open_handle().fileno()

    def _open_handle(self) -> io.FileIO:
        handles: dict[LocalFile, io.FileIO] = _thread.__dict__.setdefault("handles", {})
        handle = handles.pop(self, None)
        if handle is None:
            self.verify_unchanged()
            handle = io.FileIO(self.path, "r")
            if len(handles) >= _OPEN_FILES_PER_THREAD:
                handles.pop(next(iter(handles))).close()
        handles[self] = handle
        return handle

    def read_into(self, buffer: memoryview, offset: int) -> None:
        try:
            handle = self._open_handle()
            handle.seek(offset)
            while len(buffer):
                count = handle.readinto(buffer)
                if not count:
                    raise explain_change(self.label)
                buffer = buffer[count:]
        except OSError as error:
            raise InputError(
                f"{self.label} cannot be read: {error.strerror}",
                code=Code.UNREADABLE,
                hint="Check its permissions and the disk that holds it.",
            ) from error

    def verify_unchanged(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if ((status := self.path.stat()).st_size, status.st_mtime_ns) == self.version:
                return
        raise explain_change(self.label)


def explain_change(label: str) -> InputError:
    return InputError(
        f"{label} changed while it was being read",
        code=Code.INPUT_CHANGED,
        hint="Wait for whatever is writing it to finish, then run the command again.",
    )


_DIFFERENT_SAVES = "The files come from different saves. Get them again."
_HINTS = {
    Code.NOT_FOUND: "Check the path.",
    Code.BAD_JSON: "Correct it, or get the file again.",
    Code.BAD_HEADER: "Get the file again, or convert it again.",
    Code.BAD_QUANTIZATION: "Get the model again, or pass the floating-point model with --base.",
    Code.TRUNCATED: "The save, copy or download did not finish; get the file again.",
    Code.MISSING_SHARD: "The save, copy or download did not finish; get the missing files.",
    Code.BAD_PICKLE: "Get the file again, or save it again with torch.save.",
    Code.BAD_INDEX: _DIFFERENT_SAVES,
    Code.BAD_SHARDS: _DIFFERENT_SAVES,
    Code.AMBIGUOUS: "Name one of them.",
}


def explain_input(code: Code, message: str, details: Iterable[str] = ()) -> InputError:
    """The error for a file that is missing or damaged, with the usual fix for its code."""
    return InputError(message, code=code, details=details, hint=_HINTS.get(code, "Get the file again."))


def close_thread_files() -> None:
    for handle in _thread.__dict__.pop("handles", {}).values():
        handle.close()


class FileStream(io.RawIOBase):
    """A byte range of an input as a seekable stream, for zipfile and pickle."""

    def __init__(self, file: InputFile, start: int = 0, length: int | None = None) -> None:
        self._file, self._start, self._position = file, start, 0
        self._length = file.size - start if length is None else length

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._length)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: object) -> int:
        view = memoryview(buffer)[: max(0, self._length - self._position)]  # type: ignore[arg-type]
        if len(view):
            self._file.read_into(view, self._start + self._position)
        self._position += len(view)
        return len(view)


class Folder(ABC):
    """A folder of any store. Names are relative and use `/`."""

    label: str
    path: Path | None = None
    repository: str | None = None
    revision: str | None = None
    commit: str | None = None
    """For a folder on the Hub: its repository, the revision that was asked for, and the commit that is."""
    caveat: str | None = None
    """A warning for whoever copies from it: why it may hold more files than it lists."""

    @property
    def name(self) -> str:
        return self.label.rpartition("/")[2]

    @property
    @abstractmethod
    def parent(self) -> Folder | None: ...

    @abstractmethod
    def scan(self) -> Iterable[str]:
        """All that is directly inside, in any order. A folder's name ends in `/`."""

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def file(self, name: str) -> InputFile: ...

    @abstractmethod
    def sub(self, name: str) -> Folder: ...

    def shows(self, name: str) -> bool:
        """Whether listings show a name. On foreign disks, macOS keeps the attributes of `X` in `._X`."""
        return not name.startswith("._") and name != "__MACOSX"

    def files(self) -> list[str]:
        """The files directly inside, sorted."""
        return sorted(name for name in self.scan() if not name.endswith("/") and self.shows(name))

    def folders(self) -> list[str]:
        """The folders directly inside, sorted."""
        return sorted(name[:-1] for name in self.scan() if name.endswith("/") and self.shows(name[:-1]))

    def list_entries(self) -> list[str]:
        """The files, and then the folders, whose names end in `/`."""
        return [*self.files(), *(f"{name}/" for name in self.folders())]


class LocalFolder(Folder):
    path: Path

    def __init__(self, path: Path, label: str | None = None) -> None:
        self.path = path
        self.label = label or str(path)

    @property
    def name(self) -> str:
        return self._spell_out().name

    @property
    def parent(self) -> Folder:
        return LocalFolder(self._spell_out().parent)

    def _spell_out(self) -> Path:
        return self.path.resolve() if self.path.name in ("", "..") else self.path

    def scan(self) -> Iterable[str]:
        return [entry.name + "/" * entry.is_dir() for entry in os.scandir(self.path)]

    def has(self, name: str) -> bool:
        return os.path.lexists(self.path / name) and not (self.path / name).is_dir()

    def file(self, name: str) -> InputFile:
        return LocalFile(self.path / name, str(Path(self.label, name)))

    def sub(self, name: str) -> Folder:
        return LocalFolder(self.path / name, str(Path(self.label, name)))


def stays_inside(name: str) -> bool:
    """Whether a relative name from a file cannot leave its folder. Links are the user's own and may."""
    parts = name.replace("\\", "/").split("/")
    return all(part not in ("", "..") for part in parts) and "\0" not in name and name[1:2] != ":"


def write_whole(path: Path, text: str) -> None:
    """Replace a small file in one step, so that no reader finds a part of it."""
    draft = path.with_name(f".adapterctl-{uuid.uuid4().hex}")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class Location(NamedTuple):
    folder: Folder
    file: str | None = None
    """The name in `folder`, if the address is that of a file."""


_ListPaths = Callable[[str], Iterable[str]]
"""Gives paths from the top, which show at least all that is directly in a folder. Its path ends in `/`."""


class ListedFolder(Folder):
    """A folder of a store that only has paths of files. A level is listed once, when it is first needed."""

    def __init__(self, label: str, list_paths: _ListPaths, open_file: Callable[[str], InputFile]) -> None:
        self.label, self._root, self._prefix = label, label, ""
        self._list_level = functools.cache(lambda prefix: list_level(list_paths(prefix), prefix))
        self._open_file = functools.cache(open_file)

    @property
    def parent(self) -> Folder | None:
        return self._move_to(self._prefix[: self._prefix.rfind("/", 0, -1) + 1]) if self._prefix else None

    def scan(self) -> Iterable[str]:
        return self._list_level(self._prefix)

    def has(self, name: str) -> bool:
        around, slash, own = (self._prefix + name).rpartition("/")
        return own in self._list_level(around + slash)

    def file(self, name: str) -> InputFile:
        if not self.has(name):
            raise explain_input(Code.NOT_FOUND, f"{self.label} has no file {name}")
        return self._open_file(self._prefix + name)

    def sub(self, name: str) -> Self:
        return self._move_to(f"{self._prefix}{name}/")

    def _move_to(self, prefix: str) -> Self:
        other = copy.copy(self)
        other.label, other._prefix = f"{self._root}/{prefix}"[:-1], prefix
        return other

    def find(self, path: str) -> Location:
        """A file or a folder at any depth. An empty path is this folder."""
        if not path:
            return Location(self)
        parent, _, name = path.rpartition("/")
        around = self.sub(parent) if parent else self
        if around.has(name):
            return Location(around, name)
        if name not in around.folders():
            raise InputError(
                f"{self.label} has no file or folder {path}",
                code=Code.NOT_FOUND,
                details=[*around.files(), *around.folders()],
                hint="Check the path and --revision.",
            )
        return Location(around.sub(name))


def list_level(paths: Iterable[str], prefix: str) -> set[str]:
    """The files and folders directly under `prefix`, as `Folder.scan` names them."""
    return {"".join(path[len(prefix) :].partition("/")[:2]) for path in paths if path.startswith(prefix)}


CHUNK_BYTES = 1 << 20
_BLOCK_BYTES = 1 << 14  # Parsers ask for a few bytes at a time.
PATIENT_ATTEMPTS, LONGEST_PAUSE = 26, 8.0
"""With these, a server that has answered before may be away for two minutes."""
_FIRST_PAUSE_SECONDS = 0.1


class RangedFile(InputFile):
    """A file on a network. A span that was announced costs one request, however many tiles it is read in."""

    unreachable: Code
    """The code of the error for a connection that keeps breaking."""
    _block = (0, b"")

    @abstractmethod
    def request(self, span: range) -> Generator[bytes, None, None]:
        """The bytes of one reply. If the connection breaks, they just end early."""

    def announce(self, span: range) -> None:
        _thread.reader = _Reader(self, span)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        stop = offset + len(buffer)
        reader: _Reader | None = getattr(_thread, "reader", None)
        start, block = self._block
        if reader and reader.file is self and reader.position == offset and stop <= reader.stop:
            reader.fill(buffer)
        elif start <= offset <= stop <= start + len(block):
            buffer[:] = block[offset - start : stop - start]
        elif len(buffer) >= _BLOCK_BYTES:
            _Reader(self, range(offset, stop)).fill(buffer)
        else:
            ahead = bytearray(max(len(buffer), min(_BLOCK_BYTES, self.size - offset)))
            _Reader(self, range(offset, offset + len(ahead))).fill(memoryview(ahead))
            self._block, buffer[:] = (offset, bytes(ahead)), ahead[: len(buffer)]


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
        for attempt in range(PATIENT_ATTEMPTS):
            if chunk := next(self._chunks, None):
                return chunk
            time.sleep(min(_FIRST_PAUSE_SECONDS * 2**attempt, LONGEST_PAUSE))
            self._chunks = self.file.request(range(self.position, self.stop))
        raise InputError(
            f"the connection keeps breaking while {self.file.label} is read",
            code=self.file.unreachable,
            hint="Check the connection, then try again.",
        )


class EditedFile(InputFile):
    """An input's file with other content, which is held in memory."""

    def __init__(self, label: str, content: bytes) -> None:
        self.label, self.size, self._content, self.version = label, len(content), content, content

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = self._content[offset : offset + len(buffer)]


def has_same_content(file: InputFile, other: object) -> bool:
    """Whether `other` is a file with the same bytes, or those very bytes."""
    if isinstance(other, bytes):
        return file.size == len(other) and file.read(0, file.size) == other
    if not isinstance(other, InputFile) or file.size != other.size:
        return False
    chunks = ((start, min(1 << 22, file.size - start)) for start in range(0, file.size, 1 << 22))
    return all(file.read(*chunk) == other.read(*chunk) for chunk in chunks)

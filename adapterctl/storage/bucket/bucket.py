"""A bucket of any service: its requests, the keys under a prefix as a folder, and the lock on an output."""

from __future__ import annotations

import contextlib
import functools
import json
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Mapping
from typing import Any, NamedTuple

from adapterctl.errors import AdapterctlError, Code, InputError, OutputError
from adapterctl.storage.files import (
    Folder,
    InputFile,
    ListedFolder,
    RangedFile,
    explain_change,
    is_listed,
    stays_inside,
)
from adapterctl.storage.store import explain_busy

ATTEMPTS = 6
STAGED_SUFFIX = ".adapterctl-part"
"""Of an object that waits to be renamed. Listings of inputs and outputs leave it out."""


class Listed(NamedTuple):
    key: str
    size: int
    etag: str


class Bucket(ABC):
    def __init__(self, scheme: str, name: str, is_output: bool) -> None:
        self.scheme, self.name = scheme, name
        self._error_type = OutputError if is_output else InputError

    def spell(self, key: str) -> str:
        return f"{self.scheme}://{self.name}/{key}".rstrip("/")

    @abstractmethod
    def list_level(self, folder: str) -> tuple[list[Listed], list[str]]:
        """The objects directly in `folder`, and the keys of its subfolders. No key ends in `/`."""

    @abstractmethod
    def list_all(self, prefix: str) -> list[Listed]:
        """The objects whose keys start with `prefix`. They may be of one level, unless it names a folder."""

    @abstractmethod
    def read(self, entry: Listed, span: range) -> Generator[bytes, None, None]:
        """As `RangedFile.request`, from that version of the object."""

    @abstractmethod
    def fetch_etag(self, key: str) -> str: ...

    @abstractmethod
    def fetch_small(self, key: str) -> tuple[bytes, Any]:
        """A whole object and its version, which is None if there is no such object."""

    @abstractmethod
    def put_if(self, key: str, data: bytes, version: Any) -> Any:
        """Write an object if it still has `version`. Returns its new version, or None if it had another."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Delete an object. It is no error if it is gone already."""

    def delete_version(self, entry: Listed) -> bool:
        """Delete an object, unless the service can tell that it is another by now, or will not say."""
        self.delete(entry.key)
        return True

    def require_version(self, entry: Listed, etag: str) -> None:
        if etag.strip('"') != entry.etag.strip('"'):
            raise explain_change(self.spell(entry.key))


def explain_lost_upload(label: str) -> OutputError:
    return OutputError(
        f"the upload of {label} was cancelled, probably by another run to the same output",
        code=Code.OUTPUT_BUSY,
        hint="Let that run finish, or write to another path.",
    )


class BucketFolder(Folder):
    """The keys under a prefix. It lists one level when first asked, since a bucket may hold millions."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self._key, self.label = bucket, key, bucket.spell(key)
        self._prefix = f"{key}/" if key else ""
        self._subfolders: dict[str, BucketFolder] = {}

    @functools.cached_property
    def _listing(self) -> tuple[dict[str, InputFile], list[str]]:
        entries, inner = self._bucket.list_level(self._key)
        start = len(self._prefix)
        files: dict[str, InputFile] = {entry.key[start:]: _Object(self._bucket, entry) for entry in entries}
        return files, [key[start:] for key in inner]

    @property
    def parent(self) -> Folder | None:
        return BucketFolder(self._bucket, self._key.rpartition("/")[0]) if self._key else None

    def files(self) -> list[str]:
        return sorted(filter(_is_usable, self._listing[0]))

    def folders(self) -> list[str]:
        return sorted(filter(_is_usable, self._listing[1]))

    def has(self, name: str) -> bool:
        first, _, rest = name.partition("/")
        return self.sub(first).has(rest) if rest else name in self._listing[0]

    def file(self, name: str) -> InputFile:
        if not self.has(name):
            raise InputError(f"{self.label} has no file {name}", code=Code.NOT_FOUND, hint="Check the path.")
        first, _, rest = name.partition("/")
        return self.sub(first).file(rest) if rest else self._listing[0][name]

    def sub(self, name: str) -> Folder:
        first, _, rest = name.partition("/")
        inner = self._subfolders.setdefault(first, BucketFolder(self._bucket, self._prefix + first))
        return inner.sub(rest) if rest else inner


def _is_usable(name: str) -> bool:
    """Whether a key can be a file's name. Consoles mark a folder with an empty one, and it may hold `..`."""
    return is_listed(name) and stays_inside(name) and not name.endswith(STAGED_SUFFIX)


class ReplacedFolder(ListedFolder):
    """An output's keys, with none hidden: `a//b` lies in a subfolder that has no name."""

    def __init__(self, bucket: Bucket, key: str, entries: Mapping[str, Listed]) -> None:
        super().__init__(bucket.spell(key), ())
        self._bucket, self._entries, self._paths = bucket, entries, set(entries)

    def open_file(self, path: str) -> InputFile:
        return _Object(self._bucket, self._entries[path])


class _Object(RangedFile):
    unreachable = Code.BUCKET_UNREACHABLE

    def __init__(self, bucket: Bucket, entry: Listed) -> None:
        self._bucket, self._entry, self.label = bucket, entry, bucket.spell(entry.key)
        self.version = entry.etag

    @property
    def size(self) -> int:
        return self._entry.size

    def request(self, span: range) -> Generator[bytes, None, None]:
        return self._bucket.read(self._entry, span)

    def verify_unchanged(self) -> None:
        self._bucket.require_version(self._entry, self._bucket.fetch_etag(self._entry.key))


LEASE_SECONDS = 20.0
"""A lock that has not been renewed for this long was abandoned."""
_RENEWALS_PER_LEASE = 8


class LockState(NamedTuple):
    holder: str | None
    files: list[str]
    version: Any
    """None if there is no lock."""


def read_lock(bucket: Bucket, key: str) -> LockState:
    data, version = bucket.fetch_small(key)
    try:
        values = json.loads(data)
        return LockState(values["holder"], [str(name) for name in values["files"]], version)
    except (ValueError, LookupError, TypeError):
        return LockState(None, [], version)


class BucketLock:
    """The lock on an output: a small object that is changed only by conditional writes.

    It also lists the files that a commit deletes and adds. It is kept if the commit is cut short, so the next
    run knows which files are left over.
    """

    def __init__(self, bucket: Bucket, key: str, label: str) -> None:
        self._bucket, self._key, self._label = bucket, key, label
        self._run = uuid.uuid4().hex
        self._state = LockState(None, [], None)
        self._writing, self._released = threading.Lock(), threading.Event()

    @property
    def files(self) -> list[str]:
        return self._state.files

    @property
    def is_held(self) -> bool:
        return self._state.holder == self._run

    def acquire(self) -> None:
        """Take the lock, or fail once it is clear that its holder is alive."""
        self._state = read_lock(self._bucket, self._key)
        deadline = time.monotonic() + LEASE_SECONDS
        while self._state.holder and time.monotonic() < deadline:
            self._released.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE)
            if read_lock(self._bucket, self._key) != self._state:
                raise explain_busy(self._label)
        self._write(self._run)
        threading.Thread(target=self._keep_renewing, daemon=True).start()

    def record(self, files: Iterable[str]) -> None:
        self._write(self._run, files)

    def require_held(self) -> None:
        """Raise if the lock was lost, as it may be while a process is suspended."""
        if read_lock(self._bucket, self._key).holder != self._run:
            raise explain_busy(self._label)

    def release(self, is_committed: bool) -> None:
        self._released.set()
        if not self.is_held:
            return
        if self.files and not is_committed:
            self._write(None)
            return
        with self._writing:
            self.require_held()
            self._bucket.delete(self._key)

    def _keep_renewing(self) -> None:
        while not self._released.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            with contextlib.suppress(AdapterctlError):  # The commit finds out by itself if the lock is lost.
                self._write(self._run)

    def _write(self, holder: str | None, files: Iterable[str] = ()) -> None:
        with self._writing:
            if holder and self._released.is_set():
                return
            names = sorted({*self.files, *files})
            # A version may be a hash of the content, so each write differs.
            data = json.dumps({"holder": holder, "files": names, "write": uuid.uuid4().hex}).encode()
            version = self._bucket.put_if(self._key, data, self._state.version)
            if version is None:  # If only the reply was lost, the retry fails against our own write.
                stored, version = self._bucket.fetch_small(self._key)
                if stored != data:
                    raise explain_busy(self._label)
            self._state = LockState(holder, names, version)

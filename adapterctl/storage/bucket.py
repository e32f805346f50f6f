"""A bucket of any service: its objects as inputs, and outputs that are staged as uploads in parts."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import re
import tempfile
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import IO, Any, Literal, NamedTuple

from adapterctl.errors import AdapterctlError, Code, InputError, OutputError, UsageError, missing_extra
from adapterctl.storage import files
from adapterctl.storage.files import Folder, ListedFolder, Location, RangedFile
from adapterctl.storage.store import Output, Store, Writer, explain_busy, order_for_commit

ATTEMPTS = 6
STAGED_SUFFIX = ".adapterctl-part"
"""Of an object that waits to be renamed. Listings of inputs and outputs leave it out."""


class Bucket(ABC):
    library: str
    """The package that it needs."""

    def __init__(self, scheme: str, name: str, is_output: bool) -> None:
        if importlib.util.find_spec(self.library) is None:
            raise missing_extra(self.library, f"an address that starts with {scheme}://")
        self.scheme, self.name = scheme, name
        self._error_type = OutputError if is_output else InputError

    def spell(self, key: str) -> str:
        return f"{self.scheme}://{self.name}/{key}".rstrip("/")

    def open_folder(self, key: str) -> Folder:
        """The keys under `key`. Only the levels that are needed are listed, since there may be millions."""
        objects: dict[str, BucketObject] = {}

        def list_keys(prefix: str) -> list[str]:
            found, inner = self.list_level(prefix)
            objects.update({entry.key: entry for entry in found})
            return [*inner, *(entry.key for entry in found)]

        root = _InputFolder(self.spell(""), list_keys, objects.__getitem__)
        return root.sub(key) if key else root

    @abstractmethod
    def list_level(self, prefix: str) -> tuple[list[BucketObject], list[str]]:
        """The objects directly in the folder `prefix`, and its subfolders. Each folder's key ends in `/`."""

    @abstractmethod
    def list_all(self, prefix: str) -> list[BucketObject]:
        """The objects whose keys start with `prefix`. They may be of one level, unless it names a folder."""

    @abstractmethod
    def read(self, entry: BucketObject, span: range) -> Generator[bytes, None, None]:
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

    def delete_version(self, entry: BucketObject) -> bool:
        """Delete an object, unless the service can tell that it is another by now, or will not say."""
        self.delete(entry.key)
        return True


class LostUpload(OutputError):
    """The server no longer has an upload that was begun."""

    @classmethod
    def of(cls, label: str) -> LostUpload:
        message = f"the upload of {label} was cancelled, probably by another run to the same output"
        return cls(message, code=Code.OUTPUT_BUSY, hint="Let that run finish, or write to another path.")


class _InputFolder(ListedFolder):
    def shows(self, name: str) -> bool:
        """Whether a key can be a name. Consoles mark a folder with an empty one, and it may hold `..`."""
        return super().shows(name) and files.stays_inside(name) and not name.endswith(STAGED_SUFFIX)


class _ReplacedFolder(ListedFolder):
    def shows(self, name: str) -> bool:
        """An output's keys are never hidden: `a//b` lies in a subfolder that has no name."""
        return True


class BucketObject(RangedFile):
    unreachable = Code.BUCKET_UNREACHABLE

    def __init__(self, bucket: Bucket, key: str, size: int, etag: str) -> None:
        self._bucket, self.key, self.label = bucket, key, bucket.spell(key)
        self.size, self.etag, self.version = size, etag, etag

    def request(self, span: range) -> Generator[bytes, None, None]:
        return self._bucket.read(self, span)

    def verify_unchanged(self) -> None:
        self.require_version(self._bucket.fetch_etag(self.key))

    def require_version(self, etag: str) -> None:
        if etag.strip('"') != self.etag.strip('"'):
            raise files.explain_change(self.label)


LEASE_SECONDS = 20.0
"""A lock that has not been renewed for this long was abandoned."""
_RENEWALS_PER_LEASE = 8


class LockState(NamedTuple):
    holder: str | None
    files: list[str]
    version: Any
    """None if there is no lock."""


class BucketLock:
    """The lock on an output: a small object that is changed only by conditional writes.

    It also lists the files that a commit deletes and adds. It is kept if the commit is cut short, so the next
    run knows which files are left over.
    """

    def __init__(self, bucket: Bucket, key: str, label: str) -> None:
        self._bucket, self._key, self._label = bucket, key, label
        self._run = uuid.uuid4().hex
        self.state = LockState(None, [], None)
        self._writing, self._released = threading.Lock(), threading.Event()

    @property
    def is_held(self) -> bool:
        return self.state.holder == self._run

    def read(self) -> LockState:
        data, version = self._bucket.fetch_small(self._key)
        try:
            values = json.loads(data)
            return LockState(values["holder"], [str(name) for name in values["files"]], version)
        except (ValueError, LookupError, TypeError):
            return LockState(None, [], version)

    def acquire(self) -> None:
        """Take the lock, or fail once it is clear that its holder is alive."""
        self.state = self.read()
        deadline = time.monotonic() + LEASE_SECONDS
        while self.state.holder and time.monotonic() < deadline:
            self._released.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE)
            if self.read() != self.state:
                raise explain_busy(self._label)
        self.renew()
        threading.Thread(target=self._keep_renewing, daemon=True).start()

    def renew(self, names: Iterable[str] = ()) -> None:
        """Show that this run is alive, and add `names` to the list."""
        self._write(self._run, names)

    def require_kept(self) -> None:
        """Raise if the lock was taken and then lost, as it may be while a process is suspended."""
        if self.is_held and self.read().holder != self._run:
            raise explain_busy(self._label)

    def release(self, is_committed: bool) -> None:
        if not self.is_held:
            return
        self._released.set()
        if self.state.files and not is_committed:
            self._write(None)
            return
        with self._writing:
            self.require_kept()
            self._bucket.delete(self._key)

    def _keep_renewing(self) -> None:
        while not self._released.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            with contextlib.suppress(AdapterctlError):  # The commit finds out by itself if the lock is lost.
                self.renew()

    def _write(self, holder: str | None, names: Iterable[str] = ()) -> None:
        with self._writing:
            if holder and self._released.is_set():
                return
            names = sorted({*self.state.files, *names})
            # A version may be a hash of the content, so each write differs.
            data = json.dumps({"holder": holder, "files": names, "write": uuid.uuid4().hex}).encode()
            version = self._bucket.put_if(self._key, data, self.state.version)
            if version is None:  # If only the reply was lost, the retry fails against our own write.
                stored, version = self._bucket.fetch_small(self._key)
                if stored != data:
                    raise explain_busy(self._label)
            self.state = LockState(holder, names, version)


_ADDRESS = re.compile(r"(\w+)://([\w.-]+)((?:/(?!\.\.?(?:/|$))[^/?]+)*)/*")


@dataclass
class BucketStore(Store):
    """The buckets of one kind of service, at addresses of the form `scheme://bucket/path`."""

    bucket_type: type[Bucket]
    output_type: type[BucketOutput]
    schemes: tuple[str, ...] = ()

    def find(self, address: str, revision: str | None) -> Location:
        bucket, key = self._open(address, is_output=False)
        folder = bucket.open_folder(key)
        if folder.list_entries() or (around := folder.parent) is None:
            return Location(folder)
        if around.has(folder.name):
            return Location(around, folder.name)
        raise files.explain_input(Code.NOT_FOUND, f"{folder.label} does not exist")

    def open_output(self, address: str, is_file: bool) -> Output:
        return self.output_type(*self._open(address, is_output=True), is_file)

    def _open(self, address: str, is_output: bool) -> tuple[Bucket, str]:
        """The bucket of an address, and the key in it."""
        if found := _ADDRESS.fullmatch(address):
            return self.bucket_type(found[1], found[2], is_output), found[3].removeprefix("/")
        form = f"{address.partition('://')[0]}://BUCKET/PATH"
        raise UsageError(  # The address is not quoted, as it may hold a credential.
            f"an address must be {form}, with no credentials, query, `..` or empty name in it",
            hint="Give credentials in the environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
        )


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

    @property
    def parts(self) -> list[tuple[Upload, int]]:
        """Each part's upload and index. An empty file has one part too."""
        return [(self, index) for index in range(max(1, -(-self.size // self.part_size)))]


class _Part:
    def __init__(self, size: int, body: bytearray | IO[bytes]) -> None:
        self.missing, self.body = size, body
        self._lock = threading.Lock()

    def fill(self, offset: int, data: memoryview) -> bool:
        """Put `data` in, and say whether the part is now whole."""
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
    """A writer that a process's threads share. The one that writes a part's last byte uploads it.

    Tasks come in about the file's order, so few parts are open. Where they do not, the rest wait on disk.
    """

    def __init__(self, send: Callable[[Upload, int, bytes | bytearray], None], is_ordered: bool) -> None:
        """`send` may use its bytes only during the call. If it `is_ordered`, it gets the parts in order."""
        self._send, self._is_ordered = send, is_ordered
        self.uploads: dict[str, Upload] = {}
        self.arrived: set[tuple[Upload, int]] = set()
        """The parts that an interrupted run has sent."""
        self._open: dict[tuple[Upload, int], _Part] = {}
        self._turns: Counter[Upload] = Counter()
        self._spare: list[bytearray] = []  # Fresh memory costs about as much as filling it.
        self._lock, self._sending = threading.Lock(), threading.Lock()

    def write(self, name: str, offset: int, data: bytes | memoryview) -> None:
        upload, rest = self.uploads[name], memoryview(data)
        while len(rest):
            index, start = divmod(offset, upload.part_size)
            piece = rest[: upload.part_size - start]
            if (upload, index) not in self.arrived and self._open_part(upload, index).fill(start, piece):
                if self._is_ordered:
                    self._deliver_in_order(upload)
                else:
                    self._deliver(upload, index)
            offset, rest = offset + len(piece), rest[len(piece) :]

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
        held = sum(len(part.body) for part in self._open.values() if isinstance(part.body, bytearray))
        return bytearray(size) if held + size <= _MOST_BYTES_IN_MEMORY else tempfile.TemporaryFile()

    def _deliver_in_order(self, upload: Upload) -> None:
        with self._sending:  # Threads wait here, and so cannot run ahead of the network.
            while (part := self._open.get((upload, self._turns[upload]))) and not part.missing:
                self._deliver(upload, self._turns[upload])
                self._turns[upload] += 1

    def _deliver(self, upload: Upload, index: int) -> None:
        body = self._open[upload, index].take_bytes()
        try:
            self._send(upload, index, body)
        finally:
            with self._lock:
                del self._open[upload, index]
        if isinstance(body, bytearray) and len(body) == PART_BYTES:
            self._spare.append(body)


class BucketOutput(Output):
    """An output in a bucket. Runs upload side by side, and take the lock only to commit."""

    is_remote = True
    takes_parts_in_order = False

    def __init__(self, bucket: Bucket, key: str, is_file: bool) -> None:
        self.bucket, self._key, self._is_file, self.address = bucket, key, is_file, bucket.spell(key)
        self._prefix = key if is_file or not key else f"{key}/"
        self._writer = PartWriter(self._send, self.takes_parts_in_order)
        self._uploads = self._writer.uploads
        self._lock = BucketLock(bucket, self._name_own("lock"), self.address)
        self._may_lock: bool | None = None
        """None until the permissions have been tried."""
        self._is_committed = False

    def find_existing(self) -> Literal["file", "folder"] | None:
        if not self._is_file:
            # Its sibling is not looked at, since the credentials may reach no further than its prefix.
            return "folder" if self._list_objects() else None
        if self.bucket.open_folder(self._key).list_entries():
            return "folder"
        return "file" if "" in self._list_objects() else None

    def open_folder(self) -> Folder:
        objects = self._list_objects()
        return _ReplacedFolder(self.address, lambda prefix: objects, objects.__getitem__)

    def list_left_over(self) -> list[str]:
        return self._lock.read().files

    def claim(self) -> None:
        if self._may_lock is not None:
            return
        self._try_uploading()
        try:
            self._lock.read()
            self.bucket.delete(self._name_own("probe"))
            self._may_lock = True
        except AdapterctlError as error:
            if error.code != Code.BUCKET_DENIED or self.find_existing():
                raise
            self._may_lock = False  # Credentials that may only add objects can fill an empty place.

    def resume(self, key: str, sizes: Mapping[str, int]) -> list[Any]:
        journals = [json.loads(self.bucket.fetch_small(name)[0] or "{}") for name in self._list_journals(key)]
        if stated := journals and journals[0].get("uploads"):
            uploads = {name: Upload(*fields) for name, fields in stated.items()}
            with contextlib.suppress(LostUpload):  # A lifecycle rule or another run has cancelled one.
                self._writer.arrived = self._list_arrived(uploads.values())
                self._uploads |= uploads
                return [entry for one in journals if one["uploads"] == stated for entry in one["entries"]]
        self._delete_journals(key)
        return []

    def holds(self, name: str, span: range) -> bool:
        upload = self._uploads[name]
        parts = range(span.start // upload.part_size, -(-span.stop // upload.part_size))
        return all((upload, index) in self._writer.arrived for index in parts)

    def create_files(self, sizes: Mapping[str, int]) -> None:
        for name, size in sizes.items():
            self._uploads[name] = self._begin(self._find_key(name), size)
            if not size:
                self._send(self._uploads[name], 0, b"")

    def invite(self) -> Any:
        return self.address, dict(self._uploads), self._writer.arrived, self._may_lock

    def join(self, invitation: Any) -> bool:
        address, uploads, self._writer.arrived, self._may_lock = invitation
        self._uploads |= uploads
        return bool(address == self.address)

    def open_writer(self) -> Writer:
        return self._writer

    def record(self, key: str, entries: list[Any], names: Iterable[str]) -> None:
        if self._may_lock:
            data = json.dumps({"uploads": self._uploads, "entries": entries}).encode()
            self.bucket.put_if(self._name_own(f"journal-{key}-{uuid.uuid4().hex}"), data, None)

    def flush(self, names: Iterable[str]) -> None:
        self._writer.require_all_sent()

    def lock(self) -> None:
        if self._may_lock and not self._lock.is_held:
            self._lock.acquire()

    def commit(self, replaced: Collection[str]) -> None:
        arrived = self._list_arrived(self._uploads.values())
        for upload in self._uploads.values():
            if not arrived.issuperset(upload.parts):
                raise LostUpload.of(self.bucket.spell(upload.key))
        self._delete_journals()
        self._cancel_others({*self._uploads, *self._lock.state.files})
        if self._lock.is_held and not self._is_file:
            self._lock.renew([*replaced, *self._uploads])
        # An output that is one object is replaced in one step.
        old = self._list_objects() if replaced and not self._is_file else {}
        for name in reversed(order_for_commit(filter(old.__contains__, replaced))):
            self._lock.require_kept()
            # By version, since a request that is held up may arrive after another run has taken over.
            if not self.bucket.delete_version(old[name]):
                self._lock.require_kept()
                self.bucket.delete(old[name].key)
        for name in order_for_commit(self._uploads):
            self._lock.require_kept()
            self._publish(name)
        self._is_committed = True

    def close(self) -> None:
        # After one failure the rest would only wait for the same retries. The next run clears them.
        with contextlib.suppress(AdapterctlError):
            is_resumable = bool(self._uploads and not self._is_committed and self._list_journals())
            if is_resumable and not self.is_kept:
                self.lock()  # A run that has taken these uploads over may be committing them.
                self._delete_journals()
            if not (is_resumable and self.is_kept):
                self._discard()
        with contextlib.suppress(AdapterctlError):
            self._lock.release(self._is_committed)

    def _name_own(self, purpose: str) -> str:
        """The key of an object that serves the stage, and that no listing shows."""
        return f"{self._prefix}.{purpose}{STAGED_SUFFIX}"

    def _find_key(self, name: str) -> str:
        return self._key if self._is_file else self._prefix + name

    def _list_objects(self) -> dict[str, BucketObject]:
        """The output's objects, by the rest of each key. Markers of folders and staged ones are left out."""
        entries, hidden = self.bucket.list_all(self._prefix), ("/", STAGED_SUFFIX)
        return {one.key.removeprefix(self._prefix): one for one in entries if not one.key.endswith(hidden)}

    def _list_own(self, start: str) -> dict[str, int]:
        """The keys and sizes of the stage's objects whose purpose begins with `start`."""
        entries = self.bucket.list_all(f"{self._prefix}.{start}")
        return {entry.key: entry.size for entry in entries if entry.key.endswith(STAGED_SUFFIX)}

    def _list_journals(self, key: str = "") -> Collection[str]:
        return self._list_own(f"journal-{key}") if self._may_lock else ()

    def _delete_journals(self, key: str = "") -> None:
        for name in self._list_journals(key):
            self.bucket.delete(name)

    @abstractmethod
    def _try_uploading(self) -> None:
        """Raise if a permission for that is missing."""

    @abstractmethod
    def _begin(self, key: str, size: int) -> Upload: ...

    @abstractmethod
    def _send(self, upload: Upload, index: int, body: bytes | bytearray) -> None: ...

    @abstractmethod
    def _list_arrived(self, uploads: Iterable[Upload]) -> set[tuple[Upload, int]]:
        """The parts that the server holds whole. Its account covers all processes."""

    @abstractmethod
    def _cancel_others(self, names: Collection[str]) -> None:
        """Remove what other runs, dead or alive, have staged for these files, so none of it can arrive."""

    @abstractmethod
    def _publish(self, name: str) -> None:
        """Make a staged file appear under its own name."""

    @abstractmethod
    def _discard(self) -> None:
        """Remove what this run has staged."""

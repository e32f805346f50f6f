"""Buckets as a store: their addresses, their outputs, and the multipart uploads that stage those."""

from __future__ import annotations

import contextlib
import json
import re
import tempfile
import threading
import uuid
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import IO, Any, Generic, Literal, NamedTuple, TypeVar

from adapterctl.errors import AdapterctlError, Code, InputError, UsageError
from adapterctl.storage.bucket.bucket import (
    STAGED_SUFFIX,
    Bucket,
    BucketFolder,
    BucketLock,
    Listed,
    ReplacedFolder,
    read_lock,
)
from adapterctl.storage.files import Folder, Location
from adapterctl.storage.store import Output, Stage, Store, Writer, order_for_commit

_ADDRESS = re.compile(r"(\w+)://([\w.-]+)((?:/(?!\.\.?(?:/|$))[^/?]+)*)/*")


@dataclass
class BucketStore(Store):
    """The buckets of one kind of service, at addresses of the form `scheme://bucket/path`."""

    open_bucket: Callable[[str, str, bool], Bucket]
    make_stage: Callable[..., Stage]
    schemes: tuple[str, ...] = ()

    def find(self, address: str, revision: str | None) -> Location:
        scheme, name, key = _split_address(address)
        folder = BucketFolder(self.open_bucket(scheme, name, False), key)
        if folder.list_entries() or (around := folder.parent) is None:
            return Location(folder)
        if around.has(folder.name):
            return Location(around, folder.name)
        raise InputError(f"{folder.label} does not exist", code=Code.NOT_FOUND, hint="Check the path.")

    def open_output(self, address: str, is_file: bool) -> Output:
        scheme, name, key = _split_address(address)
        return BucketOutput(self.open_bucket(scheme, name, True), key, is_file, self.make_stage)


def _split_address(address: str) -> tuple[str, str, str]:
    if found := _ADDRESS.fullmatch(address):
        return found[1], found[2], found[3].removeprefix("/")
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

    def list_part_sizes(self) -> list[int]:
        return [self.measure_part(index) for index in range(-(-self.size // self.part_size))] or [0]


class _Part:
    def __init__(self, size: int, body: bytearray | IO[bytes]) -> None:
        self.missing, self.body = size, body
        self.memory = size if isinstance(body, bytearray) else 0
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

    def __init__(
        self, uploads: Mapping[str, Upload], send: Callable[[Upload, int, bytes | bytearray], None]
    ) -> None:
        """The bytes that `send` is given are valid only during the call."""
        self._uploads, self._send = uploads, send
        self._open: dict[tuple[Upload, int], _Part] = {}
        self._spare: list[bytearray] = []  # Fresh memory costs about as much as filling it.
        self._lock = threading.Lock()
        self.arrived: set[tuple[Upload, int]] = set()
        """The parts that an interrupted run has sent."""

    def write(self, name: str, offset: int, data: bytes | memoryview) -> None:
        upload, rest = self._uploads[name], memoryview(data)
        while len(rest):
            index, start = divmod(offset, upload.part_size)
            piece = rest[: upload.part_size - start]
            if (upload, index) not in self.arrived and self._open_part(upload, index).fill(start, piece):
                self.deliver(upload, index)
            offset, rest = offset + len(piece), rest[len(piece) :]

    def is_whole(self, upload: Upload, index: int) -> bool:
        part = self._open.get((upload, index))
        return part is not None and not part.missing

    def deliver(self, upload: Upload, index: int) -> None:
        body = self._open[upload, index].take_bytes()
        try:
            self._send(upload, index, body)
        finally:
            with self._lock:
                del self._open[upload, index]
        if isinstance(body, bytearray) and len(body) == PART_BYTES:
            self._spare.append(body)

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


_Bucket = TypeVar("_Bucket", bound=Bucket)


class BucketOutput(Output, Generic[_Bucket]):
    def __init__(self, bucket: _Bucket, key: str, is_file: bool, make_stage: Callable[..., Any]) -> None:
        self.bucket, self.key, self.is_file, self._make_stage = bucket, key, is_file, make_stage
        self.address = bucket.spell(key)
        self.prefix = key if is_file or not key else f"{key}/"
        self.lock_key = f"{self.prefix}.lock{STAGED_SUFFIX}"
        self.may_lock: bool | None = None
        """None until the permissions have been tried."""

    def find_existing(self) -> Literal["file", "folder"] | None:
        if not self.is_file:
            # Its sibling is not looked at, since the credentials may reach no further than its prefix.
            return "folder" if self.list_objects() else None
        if BucketFolder(self.bucket, self.key).list_entries():
            return "folder"
        return "file" if "" in self.list_objects() else None

    def list_objects(self) -> dict[str, Listed]:
        """The output's objects, by the rest of each key. Markers of folders and staged ones are left out."""
        return {
            entry.key.removeprefix(self.prefix): entry
            for entry in self.bucket.list_all(self.prefix)
            if not entry.key.endswith(("/", STAGED_SUFFIX))
        }

    def list_left_over(self) -> list[str]:
        return read_lock(self.bucket, self.lock_key).files

    def find_key(self, name: str) -> str:
        return self.key if self.is_file else self.prefix + name

    def open_folder(self) -> Folder:
        return ReplacedFolder(self.bucket, self.key, self.list_objects())

    def open_stage(self) -> Stage:
        stage: Stage = self._make_stage(self, {})
        return stage

    def join_stage(
        self, invitation: tuple[str, dict[str, Upload], set[tuple[Upload, int]], bool]
    ) -> Stage | None:
        address, uploads, arrived, self.may_lock = invitation
        if address != self.address:
            return None
        stage: BucketStage[_Bucket] = self._make_stage(self, uploads)
        stage.open_writer().arrived = arrived
        return stage


class BucketStage(Stage, Generic[_Bucket]):
    """A stage in a bucket. Runs upload side by side, and take the lock only to commit."""

    is_remote = True

    def __init__(self, output: BucketOutput[_Bucket], uploads: dict[str, Upload], writer: PartWriter) -> None:
        self._output, self._bucket, self._uploads, self._writer = output, output.bucket, uploads, writer
        self._lock: BucketLock | None = None
        self._is_committed = False

    def claim(self) -> None:
        if self._output.may_lock is None:
            self._try_uploading()
            self._output.may_lock = self._try_locking()

    def _try_locking(self) -> bool:
        """Whether the credentials allow a lock. Those that may only add objects can fill an empty place."""
        try:
            self._bucket.fetch_small(self._output.lock_key)
            self._bucket.delete(f"{self._output.prefix}.probe{STAGED_SUFFIX}")
        except AdapterctlError as error:
            if error.code != Code.BUCKET_DENIED or self._output.find_existing():
                raise
            return False
        return True

    def resume(self, key: str, sizes: Mapping[str, int]) -> list[Any]:
        journals = [
            json.loads(self._bucket.fetch_small(name)[0] or "{}") for name in self._list_journals(key)
        ]
        uploads = {
            name: Upload(*fields)
            for name, fields in (journals[0] if journals else {}).get("uploads", {}).items()
        }
        try:
            arrived = {(upload, index) for upload in uploads.values() for index in self._list_arrived(upload)}
        except AdapterctlError as error:  # A lifecycle rule or another run has cancelled an upload.
            if error.code != Code.OUTPUT_BUSY:
                raise
            uploads = {}
        if not uploads:
            self._delete_journals(key)
            return []
        self._uploads |= uploads
        self._writer.arrived = arrived
        return [
            entry
            for journal in journals
            if journal["uploads"] == journals[0]["uploads"]
            for entry in journal["entries"]
        ]

    def holds(self, name: str, span: range) -> bool:
        upload = self._uploads[name]
        parts = range(span.start // upload.part_size, -(-span.stop // upload.part_size))
        return all((upload, index) in self._writer.arrived for index in parts)

    def record(self, key: str, entries: list[Any], names: Iterable[str]) -> None:
        if self._output.may_lock:
            data = json.dumps({"uploads": self._uploads, "entries": entries}).encode()
            self._bucket.put_if(
                f"{self._output.prefix}.journal-{key}-{uuid.uuid4().hex}{STAGED_SUFFIX}", data, None
            )

    def _list_journals(self, key: str = "") -> list[str]:
        entries = (
            self._bucket.list_all(f"{self._output.prefix}.journal-{key}") if self._output.may_lock else []
        )
        return [entry.key for entry in entries if entry.key.endswith(STAGED_SUFFIX)]

    def _delete_journals(self, key: str = "") -> None:
        for name in self._list_journals(key):
            self._bucket.delete(name)

    def invite(self) -> tuple[str, dict[str, Upload], set[tuple[Upload, int]], bool | None]:
        return self._output.address, dict(self._uploads), self._writer.arrived, self._output.may_lock

    def open_writer(self) -> PartWriter:
        return self._writer

    def flush(self, names: Iterable[str]) -> None:
        self._writer.require_all_sent()

    def lock(self) -> None:
        if self._output.may_lock:
            self._lock = BucketLock(self._bucket, self._output.lock_key, self._output.address)
            self._lock.acquire()

    def commit(self, replaced: Collection[str]) -> None:
        self._require_whole()
        self._delete_journals()
        self._cancel_others({*self._uploads, *(self._lock.files if self._lock else ())})
        if self._lock and not self._output.is_file:
            self._lock.record([*replaced, *self._uploads])
        if replaced and not self._output.is_file:  # One object is replaced in one step.
            self._delete_old(replaced)
        for name in order_for_commit(self._uploads):
            self._require_lock()
            self._publish(name)
        self._is_committed = True

    def _delete_old(self, names: Collection[str]) -> None:
        entries = self._output.list_objects()
        for name in reversed(order_for_commit(filter(entries.__contains__, names))):
            self._require_lock()
            # By version, since a request that is held up may arrive after another run has taken over.
            if not self._bucket.delete_version(entries[name]):
                self._require_lock()
                self._bucket.delete(entries[name].key)

    def _require_lock(self) -> None:
        if self._lock:
            self._lock.require_held()

    def close(self) -> None:
        # After one failure the rest would only wait for the same retries. The next run clears them.
        with contextlib.suppress(AdapterctlError):
            is_resumable = bool(self._uploads and not self._is_committed and self._list_journals())
            if is_resumable and not self.is_kept:
                if not (self._lock and self._lock.is_held):
                    self.lock()  # A run that has taken these uploads over may be committing them.
                self._delete_journals()
            if not (is_resumable and self.is_kept):
                self._discard()
        with contextlib.suppress(AdapterctlError):
            if self._lock:
                self._lock.release(self._is_committed)

    @abstractmethod
    def _list_arrived(self, upload: Upload) -> Iterable[int]:
        """List the parts that need not be sent again."""

    @abstractmethod
    def _try_uploading(self) -> None:
        """Raise if a permission for that is missing."""

    @abstractmethod
    def _require_whole(self) -> None:
        """Raise unless the server holds every byte. Its account covers all processes."""

    @abstractmethod
    def _cancel_others(self, names: Collection[str]) -> None:
        """Remove what other runs, dead or alive, have staged for these files, so none of it can arrive."""

    @abstractmethod
    def _publish(self, name: str) -> None:
        """Make a staged file appear under its own name."""

    @abstractmethod
    def _discard(self) -> None:
        """Remove what this run has staged."""

"""An output in a bucket: the keys under one prefix, or a single key."""

from __future__ import annotations

import contextlib
import json
from abc import abstractmethod
from collections.abc import Collection, Iterable
from typing import Generic, Literal, TypeVar

from adapterctl.errors import AdapterctlError, Code
from adapterctl.storage.bucket.bucket import STAGED_SUFFIX, Bucket, Entry
from adapterctl.storage.bucket.folder import BucketFolder, ReplacedFolder
from adapterctl.storage.bucket.lock import BucketLock, read_lock
from adapterctl.storage.bucket.parts import PartWriter, Upload
from adapterctl.storage.files import Folder
from adapterctl.storage.output import Output, Stage, Writer, order_for_commit

_Bucket = TypeVar("_Bucket", bound=Bucket)


class BucketOutput(Output, Generic[_Bucket]):
    def __init__(self, bucket: _Bucket, key: str, is_file: bool) -> None:
        self.bucket, self.key, self.is_file = bucket, key, is_file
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

    def list_objects(self) -> dict[str, Entry]:
        """By the rest of each key after `prefix`. Markers of folders and staged objects are left out."""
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
        return self.make_stage({})

    def join_stage(self, invitation: str) -> Stage | None:
        address, _, uploads = invitation.rpartition("\n")
        if address != self.address:
            return None
        return self.make_stage({name: Upload(*fields) for name, fields in json.loads(uploads).items()})

    @abstractmethod
    def make_stage(self, uploads: dict[str, Upload]) -> Stage: ...


class BucketStage(Stage, Generic[_Bucket]):
    """Runs upload side by side, and take the lock only to commit."""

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
        """Credentials that may only add objects can fill an empty place, and do so without a lock."""
        try:
            self._bucket.fetch_small(self._output.lock_key)
            self._bucket.delete(f"{self._output.prefix}.probe{STAGED_SUFFIX}")
        except AdapterctlError as error:
            if error.code != Code.BUCKET_DENIED or self._output.find_existing():
                raise
            return False
        return True

    def invite(self) -> str:
        return f"{self._output.address}\n{json.dumps(self._uploads)}"

    def open_writer(self) -> Writer:
        return self._writer

    def flush(self, names: Iterable[str]) -> None:
        self._writer.require_all_sent()

    def lock(self) -> None:
        if self._output.may_lock:
            self._lock = BucketLock(self._bucket, self._output.lock_key, self._output.address)
            self._lock.acquire()

    def commit(self, replaced: Collection[str]) -> None:
        self._require_whole()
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
            self._discard()
        with contextlib.suppress(AdapterctlError):
            if self._lock:
                self._lock.release(self._is_committed)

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

"""The lock on an output in a bucket: a small object that is changed only by conditional writes.

It also lists the files that a commit deletes and adds. It is kept if the commit is cut short, so the next
run knows which files are left over.
"""

from __future__ import annotations

import contextlib
import json
import threading
import time
import uuid
from collections.abc import Iterable
from typing import Any, NamedTuple

from adapterctl.errors import AdapterctlError
from adapterctl.storage.bucket.bucket import Bucket
from adapterctl.storage.output import explain_busy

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
    def __init__(self, bucket: Bucket, key: str, label: str) -> None:
        self._bucket, self._key, self._label = bucket, key, label
        self._run = uuid.uuid4().hex
        self._state = LockState(None, [], None)
        self._writing, self._released = threading.Lock(), threading.Event()

    @property
    def files(self) -> list[str]:
        return self._state.files

    def acquire(self) -> None:
        """Waits for as long as it takes to tell whether the holder is alive, and fails if it is."""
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
        """A process that was suspended may have lost the lock meanwhile."""
        if read_lock(self._bucket, self._key).holder != self._run:
            raise explain_busy(self._label)

    def release(self, is_committed: bool) -> None:
        self._released.set()
        if self._state.holder != self._run:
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

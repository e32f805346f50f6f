"""A stage of whole objects under other names, since obstore cannot leave an upload unfinished."""

from __future__ import annotations

import contextlib
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from adapterctl.errors import AdapterctlError, Code, OutputError
from adapterctl.storage.bucket.bucket import STAGED_SUFFIX, explain_lost_upload
from adapterctl.storage.bucket.obstore_client import ObstoreBucket
from adapterctl.storage.bucket.output import BucketOutput, BucketStage
from adapterctl.storage.bucket.parts import PartWriter, Upload
from adapterctl.storage.output import Stage

_PARTS_IN_FLIGHT = 4
COPY_SECONDS = 600.0
"""How long a copy may be pending, beyond what its size takes at the slowest rate."""
_SLOWEST_BYTES_PER_SECOND = 10_000_000
_LONGEST_PAUSE = 5.0


class ObstoreOutput(BucketOutput[ObstoreBucket]):
    def make_stage(self, uploads: dict[str, Upload]) -> Stage:
        return _Stage(self, uploads)


class _Stage(BucketStage[ObstoreBucket]):
    """An upload's `id` is the key under which its object waits."""

    def __init__(self, output: ObstoreOutput, uploads: dict[str, Upload]) -> None:
        self._ordered = _OrderedWriter(output.bucket, uploads)
        super().__init__(output, uploads, self._ordered)
        self._is_only_copy = False

    def _try_uploading(self) -> None:
        """`close` needs to delete what is staged, so that is tried too."""
        self._put_empty(probe := self._name_staged())
        self._bucket.delete(probe)

    def create_files(self, sizes: Mapping[str, int]) -> None:
        for name, size in sizes.items():
            self._uploads[name] = Upload(self._output.find_key(name), self._name_staged(), size)
            if not size:
                self._put_empty(self._uploads[name].id)

    def _require_whole(self) -> None:
        sizes = self._measure_staged()
        for upload in self._uploads.values():
            if sizes.get(upload.id) != upload.size:
                raise explain_lost_upload(self._bucket.spell(upload.key))

    def _cancel_others(self, names: Collection[str]) -> None:
        for key in self._measure_staged().keys() - {upload.id for upload in self._uploads.values()}:
            self._bucket.delete(key)
        self._is_only_copy = True  # The old output is the next to go.

    def _publish(self, name: str) -> None:
        upload = self._uploads[name]
        try:
            if upload.size:
                self._copy(upload)
            else:  # Its size would not show whether a copy is done.
                self._put_empty(upload.key)
        except AdapterctlError as error:
            error.hint = "Run the command again with --force. Until then, the new files are kept as listed."
            spell = self._bucket.spell
            error.details = [f"{spell(one.key)} as {spell(one.id)}" for one in self._uploads.values()]
            raise

    def _discard(self) -> None:
        with contextlib.suppress(AdapterctlError):
            self._ordered.end_uploads()
        if self._is_committed or not self._is_only_copy:
            for upload in self._uploads.values():
                self._bucket.delete(upload.id)

    def _name_staged(self) -> str:
        return f"{self._output.prefix}.{uuid.uuid4().hex}{STAGED_SUFFIX}"

    def _measure_staged(self) -> dict[str, int]:
        """Those of another output that lies inside or beside this one have longer keys."""
        length = len(self._name_staged())
        entries = self._bucket.list_all(f"{self._output.prefix}.")
        return {key: size for key, size, _ in entries if key.endswith(STAGED_SUFFIX) and len(key) == length}

    def _put_empty(self, key: str) -> None:
        with self._bucket.explain_errors("written", self._output.key):
            self._bucket.store.put(key, b"")

    def _copy(self, upload: Upload) -> None:
        """Azure may answer that a copy is pending. Its target is then empty until the copy is done."""
        store, pause = self._bucket.store, 0.1
        deadline = time.monotonic() + COPY_SECONDS + upload.size / _SLOWEST_BYTES_PER_SECOND
        with self._bucket.explain_errors("written", upload.key):
            store.copy(upload.id, upload.key)
            while store.head(upload.key)["size"] != upload.size:
                if time.monotonic() > deadline:
                    raise OutputError(
                        f"the server did not finish copying to {self._bucket.spell(upload.key)}",
                        code=Code.BUCKET_UNREACHABLE,
                    )
                self._require_lock()
                time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))


class _OrderedWriter(PartWriter):
    """obstore takes a file's parts in order only, so a whole part waits for those before it."""

    def __init__(self, bucket: ObstoreBucket, uploads: Mapping[str, Upload]) -> None:
        super().__init__(uploads)
        self._bucket = bucket
        self._streams: dict[Upload, Any] = {}
        self._turns: dict[Upload, int] = defaultdict(int)
        self._sending = threading.Lock()  # Threads wait here, and so cannot run ahead of the network.

    def deliver(self, upload: Upload, index: int) -> None:
        with self._sending:
            while self.is_whole(upload, self._turns[upload]):
                super().deliver(upload, self._turns[upload])
                self._turns[upload] += 1

    def send(self, upload: Upload, index: int, body: bytes | bytearray) -> None:
        from obstore import open_writer

        with self._bucket.explain_errors("written", upload.key):
            if index == 0:
                self._streams[upload] = open_writer(
                    self._bucket.store,
                    upload.id,
                    buffer_size=upload.part_size,
                    max_concurrency=_PARTS_IN_FLIGHT,
                )
            stream = self._streams.pop(upload, None)  # A stream that has failed must not be used again.
            if stream is None:
                raise OSError("an earlier part was not sent")
            stream.write(bytes(body))  # It is sent later, so it must be a copy.
            if (index + 1) * upload.part_size < upload.size:
                self._streams[upload] = stream
            else:
                stream.close()

    def end_uploads(self) -> None:
        """obstore cannot abort one, but the object that it becomes can be deleted."""
        for upload, stream in self._streams.items():
            with self._bucket.explain_errors("written", upload.key):
                stream.close()

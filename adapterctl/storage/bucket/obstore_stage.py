"""A stage of whole objects under other names, since obstore cannot leave an upload unfinished."""

from __future__ import annotations

import contextlib
import threading
import uuid
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from adapterctl.errors import AdapterctlError, Code, OutputError
from adapterctl.storage.bucket.bucket import STAGED_SUFFIX, explain_lost_upload
from adapterctl.storage.bucket.obstore_client import ObstoreBucket
from adapterctl.storage.bucket.output import BucketOutput, BucketStage
from adapterctl.storage.bucket.parts import PartWriter, Upload
from adapterctl.storage.output import Stage, order_for_commit

_PARTS_IN_FLIGHT = 4


class ObstoreOutput(BucketOutput[ObstoreBucket]):
    def make_stage(self, uploads: dict[str, Upload]) -> Stage:
        return _Stage(self, uploads)


class _Stage(BucketStage[ObstoreBucket]):
    """An upload's `id` is the key under which its object waits."""

    def __init__(self, output: ObstoreOutput, uploads: dict[str, Upload]) -> None:
        self._ordered = _OrderedWriter(output.bucket, uploads)
        super().__init__(output, uploads, self._ordered)

    def claim(self) -> None:
        """Tries every permission now."""
        probe = self._name_staged()
        self._put_empty(probe)
        self._rename(probe, self._name_staged())
        self._clear_others()

    def create_files(self, sizes: Mapping[str, int]) -> None:
        for name, size in sizes.items():
            self._uploads[name] = Upload(self._output.find_key(name), self._name_staged(), size)
            if not size:
                self._put_empty(self._uploads[name].id)

    def commit(self) -> None:
        self._clear_others()
        sizes = self._measure_staged()
        for upload in self._uploads.values():
            if sizes.get(upload.id) != upload.size:
                raise explain_lost_upload(self._bucket.spell(upload.key))
        self._output.delete_old_objects()
        for name in order_for_commit(self._uploads):
            self._rename(self._uploads[name].id, self._uploads[name].key)
            del self._uploads[name]

    def close(self) -> None:
        # After one failure the rest would only wait for the same retries. The next run clears them.
        with contextlib.suppress(AdapterctlError):
            self._ordered.end_uploads()
        with contextlib.suppress(AdapterctlError):
            for upload in self._uploads.values():
                self._bucket.delete(upload.id)

    def _name_staged(self) -> str:
        return f"{self._output.prefix}.{uuid.uuid4().hex}{STAGED_SUFFIX}"

    def _measure_staged(self) -> dict[str, int]:
        """Those of another output that lies inside or beside this one have longer keys."""
        length = len(self._name_staged())
        entries = self._bucket.list_all(f"{self._output.prefix}.")
        return {key: size for key, size, _ in entries if key.endswith(STAGED_SUFFIX) and len(key) == length}

    def _clear_others(self) -> None:
        for key in self._measure_staged().keys() - {upload.id for upload in self._uploads.values()}:
            self._bucket.delete(key)

    def _put_empty(self, key: str) -> None:
        with self._bucket.explain_errors("written", self._output.key):
            self._bucket.store.put(key, b"")

    def _rename(self, old: str, new: str) -> None:
        """Azure may answer before its copy is done, so the old object stays until the new one is whole."""
        store = self._bucket.store
        with self._bucket.explain_errors("written", self._output.key):
            store.copy(old, new)
            is_whole = store.head(new)["size"] == store.head(old)["size"]
        if not is_whole:
            raise OutputError(
                f"the server did not finish copying to {self._bucket.spell(new)}",
                code=Code.BUCKET_UNREACHABLE,
                hint="Run the command again with --force.",
            )
        self._bucket.delete(old)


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

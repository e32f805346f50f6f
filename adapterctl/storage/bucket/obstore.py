"""Buckets of Google's and Azure's. obstore finds the credentials, signs and retries."""

from __future__ import annotations

import contextlib
import importlib.util
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any

from adapterctl.errors import AdapterctlError, Code, OutputError, missing_extra
from adapterctl.storage.bucket.bucket import ATTEMPTS, STAGED_SUFFIX, Bucket, Listed, explain_lost_upload
from adapterctl.storage.bucket.store import BucketOutput, BucketStage, PartWriter, Upload
from adapterctl.storage.files import CHUNK_BYTES, explain_change

OUTAGE_SECONDS = 150
_HINT = "Check the bucket's name, the connection, and the GOOGLE_* or AZURE_* variables with the credentials."


class ObstoreBucket(Bucket):
    def __init__(self, scheme: str, name: str, is_output: bool) -> None:
        if importlib.util.find_spec("obstore") is None:
            raise missing_extra("obstore", f"an address that starts with {scheme}://")
        super().__init__(scheme, name, is_output)
        self._has_answered = False
        self.store = self._open_store({"max_retries": ATTEMPTS - 1})

    def _open_store(self, retries: Any) -> Any:
        from obstore.store import from_url

        with self.explain_errors("opened", ""):
            # The timeout covers a whole tensor. Plain HTTP happens only if the user's endpoint says so.
            return from_url(
                self.spell(""), client_options={"timeout": "10m", "allow_http": True}, retry_config=retries
            )

    def _become_patient(self) -> None:
        """Wait out an outage, now that the server is known to be the right one."""
        if not self._has_answered:
            self._has_answered = True
            self.store = self._open_store(
                {"max_retries": 1000, "retry_timeout": timedelta(seconds=OUTAGE_SECONDS)}
            )

    def list_level(self, folder: str) -> tuple[list[Listed], list[str]]:
        with self.explain_errors("listed", folder):
            level = self.store.list_with_delimiter(folder or None)
        self._become_patient()
        return _make_entries(level["objects"]), list(level["common_prefixes"])

    def list_all(self, prefix: str) -> list[Listed]:
        folder, _, start = prefix.rpartition("/")
        if start:  # obstore lists whole folders only.
            return [entry for entry in self.list_level(folder)[0] if entry.key.startswith(prefix)]
        with self.explain_errors("listed", folder):
            return _make_entries(self.store.list(folder or None).collect())

    def read(self, entry: Listed, span: range) -> Generator[bytes, None, None]:
        from obstore.exceptions import GenericError

        with self.explain_errors("read", entry.key):
            reply = self.store.get(entry.key, options={"range": (span.start, span.stop)})
        self.require_version(entry, reply.meta["e_tag"])
        with contextlib.suppress(GenericError):
            yield from reply.stream(CHUNK_BYTES)

    def fetch_etag(self, key: str) -> str:
        with self.explain_errors("read", key):
            return str(self.store.head(key)["e_tag"])

    def fetch_small(self, key: str) -> tuple[bytes, Any]:
        with self.explain_errors("read", key), contextlib.suppress(FileNotFoundError):
            reply = self.store.get(key)
            version = _take_version(reply.meta)
            return bytes(reply.bytes()), version
        return b"", None

    def put_if(self, key: str, data: bytes, version: Any) -> Any:
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        conflicts = (AlreadyExistsError, PreconditionError, FileNotFoundError)
        with self.explain_errors("written", key), contextlib.suppress(*conflicts):
            return _take_version(self.store.put(key, data, mode=version or "create"))
        return None

    def delete(self, key: str) -> None:
        with self.explain_errors("deleted", key), contextlib.suppress(FileNotFoundError):
            self.store.delete(key)

    @contextlib.contextmanager
    def explain_errors(self, done: str, key: str) -> Iterator[None]:
        """Turn obstore's errors into ours. Its texts are left out, as their URLs may hold a credential."""
        from obstore import exceptions

        label = self.spell(key)
        try:
            yield
        except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError):
            raise self._error_type(
                f"{label} may not be {done} with these credentials",
                code=Code.BUCKET_DENIED,
                hint="They must allow listing and reading, and for an output also creating and deleting.",
            ) from None
        except (exceptions.BaseError, OSError, ValueError) as error:
            if isinstance(error, FileNotFoundError) and done == "read":
                raise explain_change(label) from None
            raise self._error_type(
                f"{label} cannot be {done}", code=Code.BUCKET_UNREACHABLE, hint=_HINT
            ) from None


def _take_version(fields: Any) -> dict[str, str]:
    """The fields that identify a version: Azure's conditions go by the ETag, and Google's by the other."""
    return {name: fields[name] for name in ("e_tag", "version") if fields.get(name)}


def _make_entries(objects: Iterable[Any]) -> list[Listed]:
    return [Listed(one["path"], one["size"], one["e_tag"]) for one in objects]


_PARTS_IN_FLIGHT = 4
COPY_SECONDS = 600.0
"""How long a copy may be pending, beyond what its size takes at the slowest rate."""
_SLOWEST_BYTES_PER_SECOND = 10_000_000
_LONGEST_PAUSE = 5.0


class ObstoreStage(BucketStage[ObstoreBucket]):
    """A stage of whole objects, each with its upload's `id` as key: obstore leaves no upload unfinished."""

    def __init__(self, output: BucketOutput[ObstoreBucket], uploads: dict[str, Upload]) -> None:
        self._ordered = _OrderedWriter(output.bucket, uploads)
        super().__init__(output, uploads, self._ordered)
        self._is_only_copy = False

    def _try_uploading(self) -> None:
        """Stage an empty object and delete it, as `close` must."""
        self._put_empty(probe := self._name_staged())
        self._bucket.delete(probe)

    def create_files(self, sizes: Mapping[str, int]) -> None:
        for name, size in sizes.items():
            self._uploads[name] = Upload(self._output.find_key(name), self._name_staged(), size)
            if not size:
                self._put_empty(self._uploads[name].id)

    def _list_arrived(self, upload: Upload) -> Iterable[int]:
        """obstore cannot go on with an upload, so only whole files count."""
        is_whole = self._measure_staged().get(upload.id) == upload.size
        return range(len(upload.list_part_sizes()) if is_whole else 0)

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
        """The size of each object that is staged for this output. Those of a neighbour have longer keys."""
        length = len(self._name_staged())
        entries = self._bucket.list_all(f"{self._output.prefix}.")
        return {key: size for key, size, _ in entries if key.endswith(STAGED_SUFFIX) and len(key) == length}

    def _put_empty(self, key: str) -> None:
        with self._bucket.explain_errors("written", self._output.key):
            self._bucket.store.put(key, b"")

    def _copy(self, upload: Upload) -> None:
        """Copy a staged object to its key, and wait: Azure's target is empty while a copy is pending."""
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
    """A writer in which a whole part waits for those before it, since obstore takes them in order only."""

    def __init__(self, bucket: ObstoreBucket, uploads: Mapping[str, Upload]) -> None:
        super().__init__(uploads, self._stream)
        self._bucket = bucket
        self._streams: dict[Upload, Any] = {}
        self._turns: dict[Upload, int] = defaultdict(int)
        self._sending = threading.Lock()  # Threads wait here, and so cannot run ahead of the network.

    def deliver(self, upload: Upload, index: int) -> None:
        with self._sending:
            while self.is_whole(upload, self._turns[upload]):
                super().deliver(upload, self._turns[upload])
                self._turns[upload] += 1

    def _stream(self, upload: Upload, index: int, body: bytes | bytearray) -> None:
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
        """Close the open uploads. obstore cannot abort one, but the object that it becomes can be deleted."""
        for upload, stream in self._streams.items():
            with self._bucket.explain_errors("written", upload.key):
                stream.close()

"""Buckets of Google's and Azure's. obstore finds the credentials, signs and retries."""

import contextlib
import time
import uuid
from collections.abc import Collection, Generator, Iterable, Iterator
from datetime import timedelta
from typing import Any

from adapterctl.errors import AdapterctlError, Code, OutputError
from adapterctl.storage.bucket import ATTEMPTS, Bucket, BucketObject, BucketOutput, Upload
from adapterctl.storage.files import CHUNK_BYTES, explain_change

OUTAGE_SECONDS = 150
_HINT = "Check the bucket's name, the connection, and the GOOGLE_* or AZURE_* variables with the credentials."


class ObstoreBucket(Bucket):
    library = "obstore"

    def __init__(self, scheme: str, name: str, is_output: bool) -> None:
        super().__init__(scheme, name, is_output)
        self._has_answered = False
        self._open_store({"max_retries": ATTEMPTS - 1})

    def _open_store(self, retries: Any) -> None:
        from obstore.store import from_url

        # The timeout covers a whole tensor. Plain HTTP happens only if the user's endpoint says so.
        options = {"timeout": "10m", "allow_http": True}
        with self.explain_errors("opened", ""):
            self.store = from_url(self.spell(""), client_options=options, retry_config=retries)

    def list_level(self, prefix: str) -> tuple[list[BucketObject], list[str]]:
        with self.explain_errors("listed", prefix):
            level = self.store.list_with_delimiter(prefix[:-1] or None)
        if not self._has_answered:  # The server is the right one, so an outage is worth waiting out.
            self._has_answered = True
            self._open_store({"max_retries": 1000, "retry_timeout": timedelta(seconds=OUTAGE_SECONDS)})
        return self._as_objects(level["objects"]), [f"{key}/" for key in level["common_prefixes"]]

    def list_all(self, prefix: str) -> list[BucketObject]:
        folder, slash, start = prefix.rpartition("/")
        if start:  # obstore lists whole folders only.
            return [entry for entry in self.list_level(folder + slash)[0] if entry.key.startswith(prefix)]
        with self.explain_errors("listed", folder):
            return self._as_objects(self.store.list(folder or None).collect())

    def _as_objects(self, entries: Iterable[Any]) -> list[BucketObject]:
        return [BucketObject(self, one["path"], one["size"], one["e_tag"]) for one in entries]

    def read(self, entry: BucketObject, span: range) -> Generator[bytes, None, None]:
        from obstore.exceptions import GenericError

        with self.explain_errors("read", entry.key):
            reply = self.store.get(entry.key, options={"range": (span.start, span.stop)})
        entry.require_version(reply.meta["e_tag"])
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
            message = f"{label} cannot be {done}"
            raise self._error_type(message, code=Code.BUCKET_UNREACHABLE, hint=_HINT) from None


def _take_version(fields: Any) -> dict[str, str]:
    """The fields that identify a version: Azure's conditions go by the ETag, and Google's by the other."""
    return {name: fields[name] for name in ("e_tag", "version") if fields.get(name)}


_PARTS_IN_FLIGHT = 4
COPY_SECONDS = 600.0
"""How long a copy may be pending, beyond what its size takes at the slowest rate."""
_SLOWEST_BYTES_PER_SECOND = 10_000_000
_LONGEST_PAUSE = 5.0


class ObstoreOutput(BucketOutput):
    """An output that is staged as whole objects, as obstore leaves no upload unfinished. An `id` is a key."""

    bucket: ObstoreBucket
    takes_parts_in_order = True

    def __init__(self, bucket: Bucket, key: str, is_file: bool) -> None:
        super().__init__(bucket, key, is_file)
        self._streams: dict[Upload, Any] = {}
        self._is_only_copy = False

    def _try_uploading(self) -> None:
        """Stage an empty object and delete it, as `close` must."""
        self._send(probe := self._begin(self._key, 0), 0, b"")
        self.bucket.delete(probe.id)

    def _begin(self, key: str, size: int) -> Upload:
        return Upload(key, self._name_own(uuid.uuid4().hex), size)

    def _send(self, upload: Upload, index: int, body: bytes | bytearray) -> None:
        from obstore import open_writer

        with self.bucket.explain_errors("written", upload.key):
            if not upload.size:
                self.bucket.store.put(upload.id, b"")
                return
            if index == 0:
                options = {"buffer_size": upload.part_size, "max_concurrency": _PARTS_IN_FLIGHT}
                self._streams[upload] = open_writer(self.bucket.store, upload.id, **options)
            stream = self._streams.pop(upload, None)  # A stream that has failed must not be used again.
            if stream is None:
                raise OSError("an earlier part was not sent")
            stream.write(bytes(body))  # It is sent later, so it must be a copy.
            if (index + 1) * upload.part_size < upload.size:
                self._streams[upload] = stream
            else:
                stream.close()

    def _list_arrived(self, uploads: Iterable[Upload]) -> set[tuple[Upload, int]]:
        """obstore cannot go on with an upload, so only whole files count."""
        sizes = self._measure_staged()
        return {part for upload in uploads if sizes.get(upload.id) == upload.size for part in upload.parts}

    def _cancel_others(self, names: Collection[str]) -> None:
        for key in self._measure_staged().keys() - {upload.id for upload in self._uploads.values()}:
            self.bucket.delete(key)
        self._is_only_copy = True  # The old output is the next to go.

    def _publish(self, name: str) -> None:
        try:
            self._copy(self._uploads[name])
        except AdapterctlError as error:
            error.hint = "Run the command again with --force. Until then, the new files are kept as listed."
            spell = self.bucket.spell
            error.details = [f"{spell(one.key)} as {spell(one.id)}" for one in self._uploads.values()]
            raise

    def _discard(self) -> None:
        # obstore cannot abort an upload, but the object that it becomes can be deleted.
        with contextlib.suppress(AdapterctlError), self.bucket.explain_errors("written", self._key):
            for stream in self._streams.values():
                stream.close()
        if self._is_committed or not self._is_only_copy:
            for upload in self._uploads.values():
                self.bucket.delete(upload.id)

    def _measure_staged(self) -> dict[str, int]:
        """The size of each object that is staged for this output. Those of a neighbour have longer keys."""
        length = len(self._name_own(uuid.uuid4().hex))
        return {key: size for key, size in self._list_own("").items() if len(key) == length}

    def _copy(self, upload: Upload) -> None:
        """Copy a staged object to its key, and wait: Azure's target is empty while a copy is pending."""
        store, pause = self.bucket.store, 0.1
        deadline = time.monotonic() + COPY_SECONDS + upload.size / _SLOWEST_BYTES_PER_SECOND
        with self.bucket.explain_errors("written", upload.key):
            if not upload.size:  # Its size would not show whether a copy is done.
                store.put(upload.key, b"")
                return
            store.copy(upload.id, upload.key)
            while store.head(upload.key)["size"] != upload.size:
                if time.monotonic() > deadline:
                    message = f"the server did not finish copying to {self.bucket.spell(upload.key)}"
                    raise OutputError(message, code=Code.BUCKET_UNREACHABLE)
                self._lock.require_kept()
                time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))

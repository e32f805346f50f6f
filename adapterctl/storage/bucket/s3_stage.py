"""A stage of unfinished multipart uploads, which no reader can see."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from adapterctl.errors import AdapterctlError, Code
from adapterctl.storage.bucket.bucket import explain_lost_upload
from adapterctl.storage.bucket.output import BucketOutput, BucketStage
from adapterctl.storage.bucket.parts import PartWriter, Upload
from adapterctl.storage.bucket.s3_client import S3Bucket
from adapterctl.storage.output import Stage

_PROBE = ".adapterctl-probe"
_RUN = "adapterctl-run"


class S3Output(BucketOutput[S3Bucket]):
    def make_stage(self, uploads: dict[str, Upload]) -> Stage:
        return _Stage(self, uploads)


class _Writer(PartWriter):
    def __init__(self, bucket: S3Bucket, uploads: Mapping[str, Upload]) -> None:
        super().__init__(uploads)
        self._bucket = bucket

    def send(self, upload: Upload, index: int, body: bytes | bytearray) -> None:
        self._bucket.call("upload_part", upload.key, UploadId=upload.id, PartNumber=index + 1, Body=body)


class _Stage(BucketStage[S3Bucket]):
    def __init__(self, output: S3Output, uploads: dict[str, Upload]) -> None:
        super().__init__(output, uploads, _Writer(output.bucket, uploads))
        self._run = uuid.uuid4().hex
        self._parts: dict[str, list[dict[str, Any]]] = {}

    def _try_uploading(self) -> None:
        probe = self._uploads[_PROBE] = self._begin(self._output.prefix + _PROBE, 0)
        with _allow_lost_upload():  # A run that starts at the same moment aborts ours.
            self._list_parts(probe)
        self._abort_others(probe.key, probe.id)  # A request that was sent twice has begun two uploads.
        self._abort(probe.key, self._uploads.pop(_PROBE).id)

    def create_files(self, sizes: Mapping[str, int]) -> None:
        for name, size in sizes.items():
            self._uploads[name] = self._begin(self._output.find_key(name), size)
            if not size:
                self._writer.send(self._uploads[name], 0, b"")

    def _require_whole(self) -> None:
        for name, upload in self._uploads.items():
            self._parts[name] = self._list_parts(upload)
            if [part["Size"] for part in self._parts[name]] != upload.list_part_sizes():
                raise explain_lost_upload(self._bucket.spell(upload.key))

    def _cancel_others(self, names: Collection[str]) -> None:
        for name in names:
            own = self._uploads.get(name)
            self._abort_others(self._output.find_key(name), own.id if own else None)

    def _publish(self, name: str) -> None:
        self._complete(self._uploads[name], self._parts[name])
        del self._uploads[name]

    def _discard(self) -> None:
        for upload in self._uploads.values():
            self._abort(upload.key, upload.id)

    def _begin(self, key: str, size: int) -> Upload:
        reply = self._bucket.call("create_multipart_upload", key, Metadata={_RUN: self._run})
        return Upload(key, reply["UploadId"], size)

    def _list_parts(self, upload: Upload) -> list[dict[str, Any]]:
        pages = self._bucket.list_pages("list_parts", upload.key, Key=upload.key, UploadId=upload.id)
        # Some servers list a part twice if it was sent twice.
        parts = {part["PartNumber"]: part for page in pages for part in page.get("Parts", ())}
        return [parts[number] for number in sorted(parts)]

    def _abort_others(self, key: str, own_id: str | None) -> None:
        for page in self._bucket.list_pages("list_multipart_uploads", key, Prefix=key):
            for entry in page.get("Uploads", ()):
                if entry["Key"] == key and entry["UploadId"] != own_id:
                    self._abort(key, entry["UploadId"])

    def _complete(self, upload: Upload, parts: list[dict[str, Any]]) -> None:
        listed = {"Parts": [{"PartNumber": part["PartNumber"], "ETag": part["ETag"]} for part in parts]}
        try:
            self._bucket.call(
                "complete_multipart_upload", upload.key, UploadId=upload.id, MultipartUpload=listed
            )
        except AdapterctlError:
            if not self._has_arrived(upload):  # If only the reply was lost, the retry finds no upload.
                raise

    def _has_arrived(self, upload: Upload) -> bool:
        with contextlib.suppress(AdapterctlError):
            metadata = self._bucket.call("head_object", upload.key)["Metadata"]
            return any((name.lower(), value) == (_RUN, self._run) for name, value in metadata.items())
        return False

    def _abort(self, key: str, upload_id: str) -> None:
        with _allow_lost_upload():
            self._bucket.call("abort_multipart_upload", key, UploadId=upload_id)


@contextlib.contextmanager
def _allow_lost_upload() -> Iterator[None]:
    try:
        yield
    except AdapterctlError as error:
        if error.code != Code.OUTPUT_BUSY:
            raise

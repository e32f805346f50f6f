"""S3 buckets. botocore finds the credentials, signs and retries."""

from __future__ import annotations

import base64
import contextlib
import functools
import hashlib
import importlib.util
import os
import uuid
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from typing import Any

from adapterctl.errors import AdapterctlError, Code, InputError, missing_extra
from adapterctl.storage.bucket.bucket import ATTEMPTS, Bucket, Listed, explain_lost_upload
from adapterctl.storage.bucket.store import BucketOutput, BucketStage, PartWriter, Upload
from adapterctl.storage.files import CHUNK_BYTES, LONGEST_PAUSE, PATIENT_ATTEMPTS, explain_change
from adapterctl.storage.text import as_flag

_CONNECTIONS = 64
_PERMISSIONS = {
    "list_objects_v2": "s3:ListBucket",
    "get_object": "s3:GetObject",
    "head_object": "s3:GetObject",
    "put_object": "s3:PutObject",
    "create_multipart_upload": "s3:PutObject",
    "upload_part": "s3:PutObject",
    "complete_multipart_upload": "s3:PutObject",
    "list_parts": "s3:ListMultipartUploadParts",
    "list_multipart_uploads": "s3:ListBucketMultipartUploads",
    "abort_multipart_upload": "s3:AbortMultipartUpload",
    "delete_object": "s3:DeleteObject",
}
_BAD_CREDENTIALS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")
_CREDENTIALS_HINT = (
    "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE. "
    "A public bucket needs AWS_NO_SIGN_REQUEST=1."
)


class S3Bucket(Bucket):
    def __init__(self, scheme: str, name: str, is_output: bool) -> None:
        if importlib.util.find_spec("botocore") is None:
            raise missing_extra("botocore", "an s3:// address")
        super().__init__(scheme, name, is_output)
        self._wants_checksums = False
        settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
        with self._explain_errors("", ""):
            self._client = _open_client(settings)

    def list_level(self, folder: str) -> tuple[list[Listed], list[str]]:
        pages = self.list_pages("list_objects_v2", folder, Prefix=folder and f"{folder}/", Delimiter="/")
        inner = [entry["Prefix"][:-1] for page in pages for entry in page.get("CommonPrefixes", ())]
        return _make_entries(pages), inner

    def list_all(self, prefix: str) -> list[Listed]:
        entries = _make_entries(self.list_pages("list_objects_v2", prefix, Prefix=prefix))
        return [entry for entry in entries if entry.key.startswith(prefix)]

    def read(self, entry: Listed, span: range) -> Generator[bytes, None, None]:
        from botocore.exceptions import BotoCoreError
        from urllib3.exceptions import HTTPError

        wanted = f"{span.start}-{span.stop - 1}"
        reply = self.call("get_object", entry.key, Range=f"bytes={wanted}", IfMatch=entry.etag)
        with contextlib.closing(reply["Body"]) as body:
            self.require_version(entry, reply["ETag"])  # Not every server honours If-Match.
            if reply["ContentLength"] != len(span):
                raise InputError(
                    f"the server of {self.spell(entry.key)} did not send just the bytes {wanted}",
                    code=Code.BUCKET_UNREACHABLE,
                    hint="It must support ranges. Otherwise, download the file and name that copy.",
                )
            with contextlib.suppress(BotoCoreError, HTTPError):
                yield from body.iter_chunks(CHUNK_BYTES)

    def fetch_etag(self, key: str) -> str:
        return str(self.call("head_object", key)["ETag"])

    def fetch_small(self, key: str) -> tuple[bytes, Any]:
        from botocore.exceptions import BotoCoreError, ClientError
        from urllib3.exceptions import HTTPError

        with self._explain_errors("get_object", key):
            for attempts_left in reversed(range(ATTEMPTS)):
                try:
                    reply = self._client.get_object(Bucket=self.name, Key=key)
                except ClientError as error:
                    if _find_status(error) != 404:
                        raise
                    break
                # botocore does not retry a reply that breaks off.
                with contextlib.suppress(*((BotoCoreError, HTTPError) if attempts_left else ())):
                    return reply["Body"].read(), reply["ETag"]
        return b"", None

    def put_if(self, key: str, data: bytes, version: Any) -> Any:
        from botocore.exceptions import ClientError

        # A bucket with Object Lock takes no object without a checksum.
        put = functools.partial(
            self._client.put_object, Bucket=self.name, Key=key, Body=data, ContentMD5=_compute_checksum(data)
        )
        with self._explain_errors("put_object", key):
            try:
                return (put(IfNoneMatch="*") if version is None else put(IfMatch=version))["ETag"]
            except ClientError as error:
                status = _find_status(error)
                if status == 501:  # The server has no conditional writes, so a look must do.
                    return put()["ETag"] if self.fetch_small(key)[1] == version else None
                if status not in (404, 409, 412):
                    raise
                return None

    def delete(self, key: str) -> None:
        self.call("delete_object", key)

    def delete_version(self, entry: Listed) -> bool:
        from botocore.exceptions import ClientError

        with self._explain_errors("delete_object", entry.key):
            try:
                self._client.delete_object(Bucket=self.name, Key=entry.key, IfMatch=entry.etag)
            except ClientError as error:
                if _find_status(error) not in (400, 404, 409, 412, 501):
                    raise
                return False
        return True

    def upload_part(self, upload: Upload, index: int, body: bytes | bytearray) -> None:
        """Send a part. Its checksum takes time, so it is added only for a bucket that has asked for one."""
        from botocore.exceptions import ClientError

        fields = {
            "Bucket": self.name,
            "Key": upload.key,
            "UploadId": upload.id,
            "PartNumber": index + 1,
            "Body": body,
        }
        with self._explain_errors("upload_part", upload.key):
            try:
                if not self._wants_checksums:
                    self._client.upload_part(**fields)
                    return
            except ClientError as error:
                if _find_status(error) != 400:
                    raise
                self._wants_checksums = True
            self._client.upload_part(**fields, ContentMD5=_compute_checksum(body))

    def call(self, action: str, key: str, **arguments: Any) -> Any:
        with self._explain_errors(action, key):
            return getattr(self._client, action)(Bucket=self.name, Key=key, **arguments)

    def list_pages(self, action: str, key: str, **arguments: Any) -> list[Any]:
        """Every page of a listing. `key` serves only to name the place in an error."""
        from botocore.exceptions import ClientError

        paginate, prefix = self._client.get_paginator(action).paginate, arguments.get("Prefix", "")
        with self._explain_errors(action, key):
            try:
                return list(paginate(Bucket=self.name, **arguments))
            except ClientError as error:
                if _find_status(error) not in (400, 501) or not prefix.rpartition("/")[2]:
                    raise
            # S3 Express lists only whole folders.
            folder = {"Prefix": prefix[: prefix.rfind("/") + 1], "Delimiter": "/"}
            return list(paginate(Bucket=self.name, **(arguments | folder)))

    @contextlib.contextmanager
    def _explain_errors(self, action: str, key: str) -> Iterator[None]:
        """Turn botocore's errors into ours. Its texts are left out, as they may quote a credential."""
        from botocore import exceptions

        label = self.spell(key)
        try:
            yield
        except exceptions.ClientError as error:
            status = _find_status(error)
            cause = error.response.get("Error", {}).get("Code") or str(status)
            raise self._explain_reply(action, label, status, cause) from None
        except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
            raise self._error_type(
                f"{label} cannot be reached ({type(error).__name__})",
                code=Code.BUCKET_UNREACHABLE,
                hint="Check the connection, AWS_ENDPOINT_URL and AWS_REGION, then try again.",
            ) from None
        except (exceptions.BotoCoreError, ValueError) as error:
            raise self._error_type(
                f"the AWS settings give no access to {label} ({type(error).__name__})",
                code=Code.BUCKET_DENIED,
                hint=f"{_CREDENTIALS_HINT} AWS_ENDPOINT_URL, if it is set, must be a whole URL.",
            ) from None

    def _explain_reply(self, action: str, label: str, status: int, cause: str) -> AdapterctlError:
        if cause == "NoSuchBucket":
            return self._error_type(
                f"the bucket {self.name} does not exist",
                code=Code.NOT_FOUND,
                hint="Check its name and AWS_ENDPOINT_URL. adapterctl does not create buckets.",
            )
        if cause == "NoSuchUpload":
            return explain_lost_upload(label)
        if cause in _BAD_CREDENTIALS:
            return self._error_type(
                f"the credentials for {label} were refused ({cause})",
                code=Code.BUCKET_DENIED,
                hint=_CREDENTIALS_HINT,
            )
        if status in (401, 403):
            return self._error_type(
                f"access to {label} was denied ({cause})",
                code=Code.BUCKET_DENIED,
                hint=f"The credentials need the permission {_PERMISSIONS[action]}. "
                "A bucket whose readers pay needs AWS_REQUEST_PAYER=requester.",
            )
        if status in (404, 412) and action in ("get_object", "head_object"):
            return explain_change(label)
        return self._error_type(
            f"the server of {label} answered {action} with {cause} (HTTP {status})",
            code=Code.BUCKET_UNREACHABLE,
            hint="Try again later. AWS_MAX_ATTEMPTS sets how often a request is tried.",
        )


def _compute_checksum(data: bytes | bytearray) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def _find_status(error: Any) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def _make_entries(pages: list[Any]) -> list[Listed]:
    return [
        Listed(one["Key"], one["Size"], one["ETag"]) for page in pages for one in page.get("Contents", ())
    ]


@functools.lru_cache(maxsize=1)
def _open_client(settings: tuple[tuple[str, str], ...]) -> Any:
    """Open a client. `settings` is only the cache's key: a program may change the environment."""
    import botocore.config
    import botocore.session

    session = botocore.session.Session()
    config = botocore.config.Config(
        region_name=os.environ.get("AWS_REGION"),  # Unlike AWS's other libraries, botocore ignores it.
        retries={
            "mode": "standard",
            "total_max_attempts": session.get_config_variable("max_attempts") or ATTEMPTS,
        },
        max_pool_connections=_CONNECTIONS,
        # Many other servers reject the newer checksums. TLS or the signature covers each part's bytes.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        signature_version=botocore.UNSIGNED if as_flag(os.environ.get("AWS_NO_SIGN_REQUEST")) else None,
    )
    client = session.create_client("s3", config=config)
    if payer := os.environ.get("AWS_REQUEST_PAYER"):
        paid = {"x-amz-request-payer": payer.lower()}
        client.meta.events.register("before-call.s3", lambda params, **_: params["headers"].update(paid))
    if not session.get_config_variable("max_attempts"):
        client.meta.events.register("needs-retry.s3", _Patience())
    return client


class _Patience:
    """Goes on where botocore's own retries end, but only with a server that has answered before."""

    _has_answered = False

    def __call__(self, response: Any, attempts: int, **_: Any) -> float | None:
        if response and response[0].status_code not in (429, 500, 502, 503, 504):
            self._has_answered = True
            return None
        return LONGEST_PAUSE if self._has_answered and attempts < PATIENT_ATTEMPTS else None


_PROBE = ".adapterctl-probe"
_RUN = "adapterctl-run"


class S3Stage(BucketStage[S3Bucket]):
    """A stage of unfinished multipart uploads, which no reader can see."""

    def __init__(self, output: BucketOutput[S3Bucket], uploads: dict[str, Upload]) -> None:
        super().__init__(output, uploads, PartWriter(uploads, self._send))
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
                self._send(self._uploads[name], 0, b"")

    def _list_arrived(self, upload: Upload) -> Iterable[int]:
        return [part["PartNumber"] - 1 for part in self._list_parts(upload)]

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

    def _send(self, upload: Upload, index: int, body: bytes | bytearray) -> None:
        self._bucket.upload_part(upload, index, body)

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

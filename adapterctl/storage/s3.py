"""S3 buckets. botocore finds the credentials, signs and retries."""

import base64
import contextlib
import functools
import hashlib
import os
import uuid
from collections.abc import Collection, Generator, Iterable, Iterator
from typing import Any

from adapterctl.errors import AdapterctlError, Code, InputError
from adapterctl.storage.bucket import ATTEMPTS, Bucket, BucketObject, BucketOutput, LostUpload, Upload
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

_PAYER_HINT = "A bucket whose readers pay needs AWS_REQUEST_PAYER=requester."


class S3Bucket(Bucket):
    library = "botocore"

    def __init__(self, scheme: str, name: str, is_output: bool) -> None:
        super().__init__(scheme, name, is_output)
        settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
        with self._explain_errors("", ""):
            self._client = _open_client(settings)

    def list_level(self, prefix: str) -> tuple[list[BucketObject], list[str]]:
        pages = self.list_pages("list_objects_v2", prefix, Prefix=prefix, Delimiter="/")
        inner = [entry["Prefix"] for page in pages for entry in page.get("CommonPrefixes", ())]
        return self._list_contents(pages, prefix), inner

    def list_all(self, prefix: str) -> list[BucketObject]:
        return self._list_contents(self.list_pages("list_objects_v2", prefix, Prefix=prefix), prefix)

    def _list_contents(self, pages: list[Any], prefix: str) -> list[BucketObject]:
        entries = (one for page in pages for one in page.get("Contents", ()) if one["Key"].startswith(prefix))
        return [BucketObject(self, one["Key"], one["Size"], one["ETag"]) for one in entries]

    def read(self, entry: BucketObject, span: range) -> Generator[bytes, None, None]:
        from botocore.exceptions import BotoCoreError
        from urllib3.exceptions import HTTPError

        wanted = f"{span.start}-{span.stop - 1}"
        reply = self.call("get_object", entry.key, Range=f"bytes={wanted}", IfMatch=entry.etag)
        with contextlib.closing(reply["Body"]) as body:
            entry.require_version(reply["ETag"])  # Not every server honours If-Match.
            if reply["ContentLength"] != len(span):
                raise InputError(
                    f"the server of {entry.label} did not send just the bytes {wanted}",
                    code=Code.BUCKET_UNREACHABLE,
                    hint="It must support ranges. Otherwise, download the file and name that copy.",
                )
            with contextlib.suppress(BotoCoreError, HTTPError):
                yield from body.iter_chunks(CHUNK_BYTES)

    def fetch_etag(self, key: str) -> str:
        return str(self.call("head_object", key)["ETag"])

    def fetch_small(self, key: str) -> tuple[bytes, Any]:
        from botocore.exceptions import BotoCoreError
        from urllib3.exceptions import HTTPError

        for attempts_left in reversed(range(ATTEMPTS)):  # botocore does not retry a reply that breaks off.
            if "Error" in (reply := self.call("get_object", key, 404)):
                break
            breaks = (BotoCoreError, HTTPError) if attempts_left else ()
            with self._explain_errors("get_object", key), contextlib.suppress(*breaks):
                return reply["Body"].read(), reply["ETag"]
        return b"", None

    def put_if(self, key: str, data: bytes, version: Any) -> Any:
        # A bucket with Object Lock takes no object without a checksum.
        put = functools.partial(self.call, "put_object", key, Body=data, ContentMD5=_compute_checksum(data))
        reply = put(404, 409, 412, 501, **({"IfNoneMatch": "*"} if version is None else {"IfMatch": version}))
        # Where the server has no conditional writes, a look must do.
        if _find_status(reply) == 501 and self.fetch_small(key)[1] == version:
            reply = put()
        return reply.get("ETag")

    def delete(self, key: str) -> None:
        self.call("delete_object", key)

    def delete_version(self, entry: BucketObject) -> bool:
        reply = self.call("delete_object", entry.key, 400, 404, 409, 412, 501, IfMatch=entry.etag)
        return "Error" not in reply

    def call(self, action: str, key: str, *expected: int, **arguments: Any) -> Any:
        """Make a request. A refusal with one of the `expected` statuses is returned, and has an `Error`."""
        from botocore.exceptions import ClientError

        with self._explain_errors(action, key):
            try:
                return getattr(self._client, action)(Bucket=self.name, Key=key, **arguments)
            except ClientError as error:
                if _find_status(error.response) not in expected:
                    raise
                return error.response

    def list_pages(self, action: str, key: str, **arguments: Any) -> list[Any]:
        """Every page of a listing. `key` serves only to name the place in an error."""
        from botocore.exceptions import ClientError

        paginate, prefix = self._client.get_paginator(action).paginate, arguments.get("Prefix", "")
        with self._explain_errors(action, key):
            try:
                return list(paginate(Bucket=self.name, **arguments))
            except ClientError as error:
                if _find_status(error.response) not in (400, 501) or not prefix.rpartition("/")[2]:
                    raise
            # S3 Express lists only whole folders.
            folder = {"Prefix": prefix[: prefix.rfind("/") + 1], "Delimiter": "/"}
            return list(paginate(Bucket=self.name, **(arguments | folder)))

    @contextlib.contextmanager
    def _explain_errors(self, action: str, key: str) -> Iterator[None]:
        """Turn botocore's errors into ours. Its texts are left out, as they may quote a credential."""
        from botocore import exceptions

        try:
            yield
        except (exceptions.ClientError, exceptions.BotoCoreError, ValueError) as error:
            label, cause, status = self.spell(key), type(error).__name__, 0
            if isinstance(error, exceptions.ClientError):
                status = _find_status(error.response)
                cause = error.response.get("Error", {}).get("Code") or str(status)
            code = Code.BUCKET_DENIED
            if isinstance(error, (exceptions.ConnectionError, exceptions.HTTPClientError)):
                code, message = Code.BUCKET_UNREACHABLE, f"{label} cannot be reached ({cause})"
                hint = "Check the connection, AWS_ENDPOINT_URL and AWS_REGION, then try again."
            elif not isinstance(error, exceptions.ClientError):
                message = f"the AWS settings give no access to {label} ({cause})"
                hint = f"{_CREDENTIALS_HINT} AWS_ENDPOINT_URL, if it is set, must be a whole URL."
            elif cause == "NoSuchBucket":
                code, message = Code.NOT_FOUND, f"the bucket {self.name} does not exist"
                hint = "Check its name and AWS_ENDPOINT_URL. adapterctl does not create buckets."
            elif cause == "NoSuchUpload":
                raise LostUpload.of(label) from None
            elif cause in _BAD_CREDENTIALS:
                message, hint = f"the credentials for {label} were refused ({cause})", _CREDENTIALS_HINT
            elif status in (401, 403):
                message = f"access to {label} was denied ({cause})"
                hint = f"The credentials need the permission {_PERMISSIONS[action]}. {_PAYER_HINT}"
            elif status in (404, 412) and action in ("get_object", "head_object"):
                raise explain_change(label) from None
            else:
                code = Code.BUCKET_UNREACHABLE
                message = f"the server of {label} answered {action} with {cause} (HTTP {status})"
                hint = "Try again later. AWS_MAX_ATTEMPTS sets how often a request is tried."
            raise self._error_type(message, code=code, hint=hint) from None


def _compute_checksum(data: bytes | bytearray) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def _find_status(reply: Any) -> int:
    return int(reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


@functools.lru_cache(maxsize=1)
def _open_client(settings: tuple[tuple[str, str], ...]) -> Any:
    """Open a client. `settings` is only the cache's key: a program may change the environment."""
    import botocore.config
    import botocore.session

    session = botocore.session.Session()
    attempts = session.get_config_variable("max_attempts")
    config = botocore.config.Config(
        region_name=os.environ.get("AWS_REGION"),  # Unlike AWS's other libraries, botocore ignores it.
        retries={"mode": "standard", "total_max_attempts": attempts or ATTEMPTS},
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
    if not attempts:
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


class S3Output(BucketOutput):
    """An output that is staged as unfinished multipart uploads, which no reader can see."""

    bucket: S3Bucket

    def __init__(self, bucket: Bucket, key: str, is_file: bool) -> None:
        super().__init__(bucket, key, is_file)
        self._run, self._wants_checksums = uuid.uuid4().hex, False
        self._parts: dict[tuple[Upload, int], Any] = {}
        """What the server last listed of each part."""

    def _try_uploading(self) -> None:
        probe = self._uploads[_PROBE] = self._begin(self._prefix + _PROBE, 0)
        with contextlib.suppress(LostUpload):  # A run that starts at the same moment aborts ours.
            self._list_arrived([probe])
        self._abort_others(probe.key, probe)  # A request that was sent twice has begun two uploads.
        self._abort(probe.key, self._uploads.pop(_PROBE).id)

    def _begin(self, key: str, size: int) -> Upload:
        reply = self.bucket.call("create_multipart_upload", key, Metadata={_RUN: self._run})
        return Upload(key, reply["UploadId"], size)

    def _send(self, upload: Upload, index: int, body: bytes | bytearray) -> None:
        """Send a part. Its checksum takes time, so it is added only for a bucket that has asked for one."""
        fields: dict[str, Any] = {"UploadId": upload.id, "PartNumber": index + 1, "Body": body}
        if self._wants_checksums or "Error" in self.bucket.call("upload_part", upload.key, 400, **fields):
            self._wants_checksums = True
            self.bucket.call("upload_part", upload.key, **fields, ContentMD5=_compute_checksum(body))

    def _list_arrived(self, uploads: Iterable[Upload]) -> set[tuple[Upload, int]]:
        self._parts = {}
        for upload in uploads:
            for page in self.bucket.list_pages("list_parts", upload.key, Key=upload.key, UploadId=upload.id):
                # Some servers list a part twice if it was sent twice.
                self._parts |= {(upload, one["PartNumber"] - 1): one for one in page.get("Parts", ())}
        return {part for part, listed in self._parts.items() if listed["Size"] == Upload.measure_part(*part)}

    def _cancel_others(self, names: Collection[str]) -> None:
        for name in names:
            self._abort_others(self._find_key(name), self._uploads.get(name))

    def _publish(self, name: str) -> None:
        upload = self._uploads[name]
        parts = [{"PartNumber": part[1] + 1, "ETag": self._parts[part]["ETag"]} for part in upload.parts]
        fields = {"UploadId": upload.id, "MultipartUpload": {"Parts": parts}}
        try:
            self.bucket.call("complete_multipart_upload", upload.key, **fields)
        except AdapterctlError:
            if not self._is_published(upload.key):  # If only the reply was lost, the retry finds no upload.
                raise
        del self._uploads[name]

    def _is_published(self, key: str) -> bool:
        with contextlib.suppress(AdapterctlError):
            metadata = self.bucket.call("head_object", key)["Metadata"]
            return any((name.lower(), value) == (_RUN, self._run) for name, value in metadata.items())
        return False

    def _discard(self) -> None:
        for upload in self._uploads.values():
            self._abort(upload.key, upload.id)

    def _abort_others(self, key: str, own: Upload | None) -> None:
        for page in self.bucket.list_pages("list_multipart_uploads", key, Prefix=key):
            for entry in page.get("Uploads", ()):
                if entry["Key"] == key and entry["UploadId"] != (own and own.id):
                    self._abort(key, entry["UploadId"])

    def _abort(self, key: str, upload_id: str) -> None:
        with contextlib.suppress(LostUpload):
            self.bucket.call("abort_multipart_upload", key, UploadId=upload_id)

"""Requests to one bucket, and what their failures mean. botocore finds the credentials, signs and retries."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator
from typing import Any

from adapterctl.errors import AdapterctlError, Code, InputError, OutputError, missing_extra

_ATTEMPTS = 6
_CONNECTIONS = 64
_PERMISSIONS = {
    "list_objects_v2": "s3:ListBucket",
    "get_object": "s3:GetObject",
    "head_object": "s3:GetObject",
    "create_multipart_upload": "s3:PutObject",
    "upload_part": "s3:PutObject",
    "complete_multipart_upload": "s3:PutObject",
    "list_parts": "s3:ListMultipartUploadParts",
    "list_multipart_uploads": "s3:ListBucketMultipartUploads",
    "abort_multipart_upload": "s3:AbortMultipartUpload",
    "delete_object": "s3:DeleteObject",
}
_BAD_CREDENTIALS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")
_CREDENTIALS_HINT = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."


class Bucket:
    def __init__(self, name: str, is_output: bool) -> None:
        if importlib.util.find_spec("botocore") is None:
            raise missing_extra("botocore", "an s3:// address")
        self.name = name
        self._error_type = OutputError if is_output else InputError
        settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
        with self._explain_errors("", ""):
            self._client = _open_client(settings)

    def spell(self, key: str) -> str:
        return f"s3://{self.name}/{key}".rstrip("/")

    def call(self, action: str, key: str, **arguments: Any) -> Any:
        with self._explain_errors(action, key):
            return getattr(self._client, action)(Bucket=self.name, Key=key, **arguments)

    def list_pages(self, action: str, key: str, **arguments: Any) -> list[Any]:
        """`key` serves only to name the place in an error."""
        with self._explain_errors(action, key):
            return list(self._client.get_paginator(action).paginate(Bucket=self.name, **arguments))

    @contextlib.contextmanager
    def _explain_errors(self, action: str, key: str) -> Iterator[None]:
        """The texts of the library and of the server are left out, as they may quote a credential."""
        from botocore import exceptions

        label = self.spell(key)
        try:
            yield
        except exceptions.ClientError as error:
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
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
                hint=f"The credentials need the permission {_PERMISSIONS[action]}.",
            )
        if status in (404, 412) and action in ("get_object", "head_object"):
            return explain_change(label)
        return self._error_type(
            f"the server of {label} answered {action} with {cause} (HTTP {status})",
            code=Code.BUCKET_UNREACHABLE,
            hint="Try again later. AWS_MAX_ATTEMPTS sets how often a request is tried.",
        )


def explain_change(label: str) -> InputError:
    return InputError(
        f"{label} changed while it was being read",
        code=Code.INPUT_CHANGED,
        hint="Wait for whatever is writing it to finish, then run the command again.",
    )


def explain_lost_upload(label: str) -> OutputError:
    return OutputError(
        f"the upload of {label} was cancelled, probably by a later run to the same output",
        code=Code.OUTPUT_BUSY,
        hint="Let that run finish, or write to another path.",
    )


@functools.lru_cache(maxsize=1)
def _open_client(settings: tuple[tuple[str, str], ...]) -> Any:
    """`settings` is only the cache's key: a program may change the environment between two calls."""
    import botocore.config
    import botocore.session

    session = botocore.session.Session()
    config = botocore.config.Config(
        region_name=os.environ.get("AWS_REGION"),  # Unlike AWS's other libraries, botocore ignores it.
        retries={
            "mode": "standard",
            "total_max_attempts": session.get_config_variable("max_attempts") or _ATTEMPTS,
        },
        max_pool_connections=_CONNECTIONS,
        # Many other servers reject the newer checksums. TLS or the signature covers each part's bytes.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    return session.create_client("s3", config=config)

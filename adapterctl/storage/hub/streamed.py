"""A file on the Hub that never enters the cache."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Generator, Iterator
from typing import Any

import huggingface_hub as hub
from huggingface_hub.utils import http_stream_backoff  # type: ignore[attr-defined]

from adapterctl.errors import Code, InputError
from adapterctl.storage.hub.requests import explain_hub_errors, make_request_options
from adapterctl.storage.ranged import CHUNK_BYTES, RangedFile


class StreamedFile(RangedFile):
    def __init__(self, repo: str, commit: str, name: str) -> None:
        self._repo, self._commit = repo, commit
        self.label, self._url = f"{repo}/{name}", hub.hf_hub_url(repo, name, revision=commit)

    @functools.cached_property
    def size(self) -> int:
        with self._open_reply(range(1)) as reply:
            if reply.status_code == 416:  # Only an empty file has no first byte.
                return 0
            self._require_range(reply)
            return int(reply.headers["Content-Range"].rpartition("/")[2])

    def request(self, span: range) -> Generator[bytes, None, None]:
        with self._open_reply(span) as reply:
            self._require_range(reply)
            # The HTTP client differs between releases of huggingface_hub, and so do its exceptions.
            with contextlib.suppress(Exception):
                yield from reply.iter_bytes(CHUNK_BYTES)

    def explain_broken_replies(self) -> InputError:
        return InputError(
            f"the connection keeps breaking while {self.label} is read",
            code=Code.HUB_UNREACHABLE,
            hint="Check the connection, then try again.",
        )

    @contextlib.contextmanager
    def _open_reply(self, span: range) -> Iterator[Any]:
        wanted = {"Range": f"bytes={span.start}-{span.stop - 1}", "Accept-Encoding": "identity"}
        with (
            explain_hub_errors(self._repo, self._commit),
            http_stream_backoff("GET", self._url, **make_request_options(wanted)) as reply,
        ):
            yield reply

    def _require_range(self, reply: Any) -> None:
        hub.hf_raise_for_status(reply)
        if reply.status_code != 206:
            raise InputError(
                f"{self.label} cannot be streamed, because the server does not send ranges",
                code=Code.HUB_UNREACHABLE,
                hint="Leave out --no-cache.",
            )

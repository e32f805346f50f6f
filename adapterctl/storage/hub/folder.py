"""A Hugging Face Hub repository as a folder. Files are read by range until they are needed whole."""

from __future__ import annotations

import threading
from pathlib import Path
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.file_download import REGEX_COMMIT_HASH
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    http_backoff,
    http_stream_backoff,
    validate_repo_id,
)

from adapterctl.errors import Code, InputError
from adapterctl.storage.files import InputFile, LocalFile, stays_inside
from adapterctl.storage.hub.cache import Listing, find_snapshot, recall_listing, remember_listing
from adapterctl.storage.hub.requests import explain_hub_errors, make_request_options
from adapterctl.storage.hub.streamed import StreamedFile
from adapterctl.storage.store import ListedFolder

_LISTING_RETRIES = 3  # Fewer than the library's five: a mistyped path ends up here too.
_HEAD_BYTES = 1 << 16
_MOST_BYTES_BY_RANGE = 64 << 20
_BYTES_PER_ROUND_TRIP = 2 << 20  # What a download would fetch in the time that one more request takes.
_FREE_REQUESTS = 16


def open_repository(repo: str, revision: str | None, streams: bool = False) -> ListedFolder:
    """Pinned to one commit, so a push during the run cannot mix two versions."""
    try:
        listing = _fetch_listing(repo, revision)
    except InputError as error:
        if error.code != Code.HUB_UNREACHABLE:
            raise
        if (recalled := recall_listing(repo, revision or "main")) is None:
            if find_snapshot(repo, revision or "main"):
                error.hint = f"{error.hint} To use those of its files that are cached, set HF_HUB_OFFLINE=1."
            raise
        return _HubFolder(repo, revision, recalled, is_online=False)
    remember_listing(repo, revision or "main", listing)
    return _HubFolder(repo, revision, listing, is_online=True, streams=streams)


def _fetch_listing(repo: str, revision: str | None) -> Listing:
    """What `model_info` asks for. That function does not try again."""
    url = f"{hub.constants.ENDPOINT}/api/models/{repo}"
    if revision:
        url += f"/revision/{quote(revision, safe='')}"
    with explain_hub_errors(repo, revision):
        validate_repo_id(repo)
        reply = http_backoff("GET", url, max_retries=_LISTING_RETRIES, **make_request_options({}))
        hub.hf_raise_for_status(reply)
        info = reply.json()
        if not REGEX_COMMIT_HASH.fullmatch(info.get("sha") or ""):
            raise ValueError("its reply names no commit")
        names = [file["rfilename"] for file in info.get("siblings") or ()]
    return Listing(info["sha"], sorted(filter(stays_inside, names)))


class _HubFolder(ListedFolder):
    repository: str
    commit: str

    def __init__(
        self, repo: str, revision: str | None, listing: Listing, is_online: bool, streams: bool = False
    ) -> None:
        super().__init__(repo, listing.names)
        self.repository, self._is_online, self._streams = repo, is_online, streams
        self.revision, self.commit, self.caveat = revision, listing.commit, listing.caveat

    def open_file(self, path: str) -> InputFile:
        file = _HubFile(self.repository, self.commit, path, self._is_online)
        return StreamedFile(self.repository, self.commit, path) if self._streams and not file.path else file


class _HubFile(InputFile):
    """A look at a header or at a few rows goes by range. Whoever reads on gets the file into the cache."""

    def __init__(self, repo: str, commit: str, name: str, is_online: bool) -> None:
        self._repo, self._commit, self._name, self._is_online = repo, commit, name, is_online
        self.label, self._url = f"{repo}/{name}", hub.hf_hub_url(repo, name, revision=commit)
        cached = hub.try_to_load_from_cache(repo, name, revision=commit)
        self._local = LocalFile(Path(cached), self.label) if isinstance(cached, str) else None
        self.path = self._local.path if self._local else None
        self._size: int | None = None
        self._head = b""
        self._bytes_read = self._requests = 0
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        if self._local:
            return self._local.size
        if self._size is None:
            self._head = self._request(0, _HEAD_BYTES)
        return self._size or 0

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._bytes_read += len(buffer)
        if self._local or self._is_worth_downloading():
            self._fetch_whole().read_into(buffer, offset)
        elif offset + len(buffer) <= len(self._head):
            buffer[:] = self._head[offset : offset + len(buffer)]
        else:
            self._requests += 1
            buffer[:] = self._request(offset, len(buffer))

    def prefetch(self) -> None:
        self._fetch_whole()

    def verify_unchanged(self) -> None:
        if self._local:
            self._local.verify_unchanged()

    def find_descriptor(self) -> int:
        return self._fetch_whole().find_descriptor()

    def _is_worth_downloading(self) -> bool:
        has_read_much = self._bytes_read > min(self.size // 2, _MOST_BYTES_BY_RANGE)
        return has_read_much or self._requests > _FREE_REQUESTS + self.size // _BYTES_PER_ROUND_TRIP

    def _fetch_whole(self) -> LocalFile:
        with self._lock:
            if self._local is None:
                self._require_online()
                with explain_hub_errors(self._repo, self._commit):
                    self.path = Path(self._download())
                self._local = LocalFile(self.path, self.label)
            return self._local

    def _download(self) -> str:
        try:
            return hub.hf_hub_download(self._repo, self._name, revision=self._commit)
        except hub_errors.HfHubHTTPError as error:
            if error.response.status_code < 500:  # The library has retried what else can pass.
                raise
        http_backoff("HEAD", self._url, **make_request_options({}))  # Returns once the server is well again.
        return hub.hf_hub_download(self._repo, self._name, revision=self._commit)

    def _request(self, offset: int, length: int) -> bytes:
        self._require_online()
        wanted = {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}
        options = make_request_options(wanted)
        # Streamed, because a mirror that ignores ranges would send the whole file into memory.
        with (
            explain_hub_errors(self._repo, self._commit),
            http_stream_backoff("GET", self._url, **options) as reply,
        ):
            if reply.status_code == 416:  # Only an empty file has no first byte.
                self._size = 0
                return b""
            hub.hf_raise_for_status(reply)
            if reply.status_code == 206:
                self._size = int(reply.headers["Content-Range"].rpartition("/")[2])
                try:
                    data = reply.read()
                except Exception:  # The streaming backoff does not cover the body. This one does.
                    reply = http_backoff("GET", self._url, **options)
                    hub.hf_raise_for_status(reply)
                    data = reply.content
                if len(data) != min(length, self._size - offset):
                    raise ConnectionError("the reply was cut short")
                return data
        file = self._fetch_whole()
        self._size = file.size
        return file.read(offset, length)

    def _require_online(self) -> None:
        if not self._is_online:
            cause = "HF_HUB_OFFLINE is set" if hub.constants.HF_HUB_OFFLINE else "the Hub cannot be reached"
            raise InputError(
                f"{self.label} is not in the cache, and {cause}",
                code=Code.HUB_UNREACHABLE,
                hint=f"Run the command again with a connection. To do without that file, pass the cache's "
                f"folder in place of {self._repo}: {find_snapshot(self._repo, self._commit)}",
            )

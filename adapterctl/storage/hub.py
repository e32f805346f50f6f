"""A Hugging Face Hub repository as a folder. Files are read by range until they are needed whole.

The cache has only the files that some program once needed. So the full listing is kept beside it, and a
file that is listed but not cached is an error when it is needed, and not a file that does not exist.
"""

import contextlib
import functools
import json
import re
import threading
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.file_download import REGEX_COMMIT_HASH
from huggingface_hub.utils import build_hf_headers, http_backoff, http_stream_backoff, validate_repo_id  # type: ignore[attr-defined]

from adapterctl.errors import AdapterctlError, Code, InputError
from adapterctl.storage import files
from adapterctl.storage.files import ListedFolder, LocalFile, RangedFile, stays_inside, write_whole
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.text import first_few

_TIMEOUT_SECONDS = 30
# A file that has been read from is permitted, so a 403 means only that the address of its copy has expired.
_PATIENCE: dict[str, Any] = {
    "max_retries": files.PATIENT_ATTEMPTS,
    "max_wait_time": files.LONGEST_PAUSE,
    "retry_on_status_codes": (403, 408, 429, 500, 502, 503, 504),
}


def make_request_options(headers: dict[str, str]) -> dict[str, Any]:
    headers = build_hf_headers() | headers
    return {"headers": headers, "follow_redirects": True, "timeout": _TIMEOUT_SECONDS}


@contextlib.contextmanager
def explain_hub_errors(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except AdapterctlError:
        raise
    except Exception as error:
        # The HTTP client differs between releases of huggingface_hub, and so do its exceptions.
        status = getattr(getattr(error, "response", None), "status_code", None)
        login = "run `hf auth login` or set HF_TOKEN"
        if isinstance(error, hub_errors.GatedRepoError):
            code, problem = Code.HUB_GATED, "is a gated model"
            hint = f"Accept its terms on the Hub, then {login}."
        elif isinstance(error, hub_errors.RevisionNotFoundError):
            code, problem = Code.HUB_REVISION, f"has no revision {revision}"
            hint = "Name a branch, tag or commit that exists."
        elif status in (401, 403, 404) or isinstance(error, hub_errors.HFValidationError):
            code, problem = Code.NOT_FOUND, "is not a local path, nor a Hub model that you can read"
            hint = f"Check the spelling. If it is private, {login}."
        elif isinstance(error, OSError) and error.filename:
            raise
        else:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            cause = "HF_HUB_OFFLINE is set" if hub.constants.HF_HUB_OFFLINE else cause
            code = Code.HUB_UNREACHABLE
            problem = f"is not a local path, and could not be fetched from the Hub: {cause}"
            hint = "Check the path and the connection, then try again; or pass a local copy."
        raise InputError(f"{repo} {problem}", code=code, hint=hint) from error


# from_pretrained never fetches these, and a model is the same without them.
_DOCUMENT = re.compile(
    r"(.*/)?(LICEN[CS]E|NOTICE)[^/]*|.*\.(md|pdf|png|jpe?g|gif|svg|webp|mp4)", re.IGNORECASE
)
_PREPROCESSORS = ("tokenizer_config.json", "tokenizer.json", "preprocessor_config.json")


class Listing(NamedTuple):
    commit: str
    names: list[str]
    caveat: str | None = None
    """Why `names` may not be all."""


def remember_listing(repo: str, revision: str, listing: Listing) -> None:
    """Store a listing, and its revision's commit: files are fetched by commit, so the cache lacks that."""
    reference = Path(hub.constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "refs", revision)
    with contextlib.suppress(OSError):  # A shared cache may be read-only.
        write_whole(_locate_listing(repo, listing.commit), json.dumps(listing.names))
        if revision != listing.commit and stays_inside(revision):
            reference.parent.mkdir(parents=True, exist_ok=True)
            write_whole(reference, listing.commit)


def _find_snapshot(repo: str, revision: str) -> Path | None:
    """The cache's folder for exactly this revision, however few of its files are there."""
    with contextlib.suppress(hub_errors.LocalEntryNotFoundError):
        folder = hub.snapshot_download(repo, revision=revision, local_files_only=True, ignore_patterns="*")
        return Path(folder)
    return None


def _recall_listing(repo: str, snapshot: Path) -> Listing | None:
    commit = snapshot.name
    cached = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
    if (listed := _read_listing(repo, commit)) is not None:
        documents = sorted(filter(_DOCUMENT.fullmatch, listed - cached))
        caveat = f"the Hub was not reached, and the cache lacks {', '.join(first_few(documents))} of {repo}"
        return Listing(commit, sorted(listed.difference(documents)), caveat if documents else None)
    if not hub.constants.HF_HUB_OFFLINE:
        return None
    # `from_pretrained` has filled the cache. It may have loaded the model and not its tokenizer.
    is_known = any(hub.try_to_load_from_cache(repo, name, revision=commit) for name in _PREPROCESSORS)
    expected = {_PREPROCESSORS[0]} if MODEL_CONFIG in cached and not is_known else set()
    caveat = (
        f"HF_HUB_OFFLINE is set, and the cache does not say which files {repo} has, so the output lacks any "
        f"that were never downloaded. To be sure, run `hf download {repo} --revision {commit}` online."
    )
    return Listing(commit, sorted(cached | expected), caveat)


def _read_listing(repo: str, commit: str) -> set[str] | None:
    with contextlib.suppress(OSError, ValueError):
        return set(json.loads(_locate_listing(repo, commit).read_bytes()))
    with contextlib.suppress(hub_errors.CachedRepoTreeNotFoundError):  # `hf download` keeps one too.
        return {file.path for file in hub.get_cached_repo_tree(repo, revision=commit)}
    return None


def _locate_listing(repo: str, commit: str) -> Path:
    folder = hub.cached_assets_path("adapterctl", repo, "listings", assets_dir=hub.constants.HF_ASSETS_CACHE)
    return folder / f"{commit}.json"


_LISTING_RETRIES = 3  # Fewer than the library's five: a mistyped path ends up here too.
_HEAD_BYTES = 1 << 16
_MOST_BYTES_BY_RANGE = 64 << 20
_BYTES_PER_ROUND_TRIP = 2 << 20  # What a download would fetch in the time that one more request takes.
_FREE_REQUESTS = 16


def open_repository(repo: str, revision: str | None, streams: bool) -> ListedFolder:
    """Open a repository at one commit, so that a push during the run cannot mix two versions."""
    try:
        listing, is_online = _fetch_listing(repo, revision), True
        remember_listing(repo, revision or "main", listing)
    except InputError as error:
        if error.code != Code.HUB_UNREACHABLE or not (snapshot := _find_snapshot(repo, revision or "main")):
            raise
        if (recalled := _recall_listing(repo, snapshot)) is None:
            error.hint = f"{error.hint} To use those of its files that are cached, set HF_HUB_OFFLINE=1."
            raise
        listing, is_online, streams = recalled, False, False
    open_file = functools.partial(_HubFile, repo, listing.commit, is_online, streams)
    folder = ListedFolder(repo, lambda prefix: listing.names, open_file)
    folder.repository, folder.revision = repo, revision
    folder.commit, folder.caveat = listing.commit, listing.caveat
    return folder


def _fetch_listing(repo: str, revision: str | None) -> Listing:
    """Ask for the commit and its files, as `model_info` does. That function does not try again."""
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


class _HubFile(RangedFile):
    """A file that is read by range. Whoever reads more than a little gets it cached, unless it `streams`."""

    unreachable = Code.HUB_UNREACHABLE

    def __init__(self, repo: str, commit: str, is_online: bool, streams: bool, name: str) -> None:
        self._repo, self._commit, self._name, self._is_online = repo, commit, name, is_online
        self.label, self._url = f"{repo}/{name}", hub.hf_hub_url(repo, name, revision=commit)
        cached = hub.try_to_load_from_cache(repo, name, revision=commit)
        self._local = LocalFile(Path(cached), self.label) if isinstance(cached, str) else None
        self.path = self._local.path if self._local else None
        self._streams = streams and not self._local
        self._bytes_read = self._requests = 0
        self.version = commit
        self._lock = threading.Lock()

    @functools.cached_property
    def size(self) -> int:
        if not self._local:
            with self._open_reply(range(_HEAD_BYTES)) as reply:
                if reply.status_code == 416:  # Only an empty file has no first byte.
                    return 0
                if reply.status_code == 206:
                    self._block = 0, b"".join(_read_chunks(reply))
                    return int(reply.headers["Content-Range"].rpartition("/")[2])
        return self._fetch_whole().size

    def request(self, span: range) -> Generator[bytes, None, None]:
        self._requests += 1
        with self._open_reply(span, is_patient=True) as reply:
            if reply.status_code == 206:
                yield from _read_chunks(reply)
                return
        yield self._fetch_whole().read(span.start, len(span))

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._bytes_read += len(buffer)
        if self._local or (not self._streams and self._is_worth_downloading()):
            self._fetch_whole().read_into(buffer, offset)
        else:
            super().read_into(buffer, offset)

    def prefetch(self) -> None:
        if not self._streams:
            self._fetch_whole()

    def verify_unchanged(self) -> None:
        if self._local:
            self._local.verify_unchanged()

    def find_descriptor(self) -> int | None:
        return None if self._streams else self._fetch_whole().find_descriptor()

    def _is_worth_downloading(self) -> bool:
        has_read_much = self._bytes_read > min(self.size // 2, _MOST_BYTES_BY_RANGE)
        return has_read_much or self._requests > _FREE_REQUESTS + self.size // _BYTES_PER_ROUND_TRIP

    def _fetch_whole(self) -> LocalFile:
        if self._streams:
            raise InputError(
                f"{self.label} cannot be streamed, because the server does not send ranges",
                code=Code.HUB_UNREACHABLE,
                hint="Leave out --no-cache.",
            )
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

    @contextlib.contextmanager
    def _open_reply(self, span: range, is_patient: bool = False) -> Iterator[Any]:
        """Request a range, without reading the body: a mirror that ignores ranges sends the whole file."""
        self._require_online()
        wanted = {"Range": f"bytes={span.start}-{span.stop - 1}", "Accept-Encoding": "identity"}
        options = make_request_options(wanted) | (_PATIENCE if is_patient and self._streams else {})
        with (
            explain_hub_errors(self._repo, self._commit),
            http_stream_backoff("GET", self._url, **options) as reply,
        ):
            if reply.status_code != 416 or span.start:
                hub.hf_raise_for_status(reply)
            yield reply

    def _require_online(self) -> None:
        if not self._is_online:
            cause = "HF_HUB_OFFLINE is set" if hub.constants.HF_HUB_OFFLINE else "the Hub cannot be reached"
            raise InputError(
                f"{self.label} is not in the cache, and {cause}",
                code=Code.HUB_UNREACHABLE,
                hint=f"Run the command again with a connection. To do without that file, pass the cache's "
                f"folder in place of {self._repo}: {_find_snapshot(self._repo, self._commit)}",
            )


def _read_chunks(reply: Any) -> Iterator[bytes]:
    # The HTTP client differs between releases of huggingface_hub, and so do its exceptions.
    with contextlib.suppress(Exception):
        yield from reply.iter_bytes(files.CHUNK_BYTES)

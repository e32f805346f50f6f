"""A Hugging Face Hub repository as a folder. Files are read by range until they are needed whole."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from adapterctl.checkpoint.files import Folder, InputFile, LocalFile, LocalFolder, stays_inside
from adapterctl.errors import AdapterctlError, InputError

_TIMEOUT_SECONDS = 30
_HEAD_BYTES = 1 << 16


def open_repository(repo: str, revision: str | None) -> Folder:
    try:
        with _hub_errors(repo, revision):
            info = hub.HfApi().model_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS)
    except InputError as error:
        if error.code == "hub-unreachable" and (snapshot := _cached_snapshot(repo, revision)):
            return LocalFolder(snapshot, repo)
        raise
    names = sorted(file.rfilename for file in info.siblings or () if stays_inside(file.rfilename))
    # Pinned to one commit, so a push during the run cannot mix two versions.
    return _HubFolder(repo, info.sha or revision, "", names)


def _cached_snapshot(repo: str, revision: str | None) -> Path | None:
    cache = Path(hub.constants.HF_HUB_CACHE, "models--" + repo.replace("/", "--"))
    reference = cache / "refs" / (revision or "main")
    commit = reference.read_text().strip() if reference.is_file() else revision
    snapshots = [cache / "snapshots" / commit] if commit else list(cache.glob("snapshots/*"))
    return snapshots[0] if len(snapshots) == 1 and snapshots[0].is_dir() else None


class _HubFolder(Folder):
    def __init__(self, repo: str, commit: str | None, prefix: str, names: list[str]) -> None:
        self._repo, self.commit, self._prefix, self._names = repo, commit, prefix, names
        self._files: dict[str, InputFile] = {}
        self.label = f"{repo}/{prefix}".rstrip("/")

    def files(self) -> list[str]:
        return [name for name in self._names if "/" not in name]

    def folders(self) -> list[str]:
        return sorted({name.partition("/")[0] for name in self._names if "/" in name})

    def has(self, name: str) -> bool:
        return name in self._names

    def file(self, name: str) -> InputFile:
        if name not in self._files:
            self._files[name] = _HubFile(self._repo, self.commit, self._prefix + name)
        return self._files[name]

    def sub(self, name: str) -> Folder:
        inside = [path.removeprefix(f"{name}/") for path in self._names if path.startswith(f"{name}/")]
        return _HubFolder(self._repo, self.commit, f"{self._prefix}{name}/", inside)


class _HubFile(InputFile):
    def __init__(self, repo: str, commit: str | None, name: str) -> None:
        self._repo, self._commit, self._name = repo, commit, name
        self.label = f"{repo}/{name}"
        cached = hub.try_to_load_from_cache(repo, name, revision=commit)
        self._local = LocalFile(Path(cached), self.label) if isinstance(cached, str) else None
        self._size: int | None = None
        self._head = b""
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        if self._local:
            return self._local.size
        if self._size is None:
            self._head = self._request(0, _HEAD_BYTES)
        return self._size or 0

    def local(self) -> LocalFile:
        with self._lock:
            if self._local is None:
                with _hub_errors(self._repo, self._commit):
                    path = hub.hf_hub_download(self._repo, self._name, revision=self._commit)
                self._local = LocalFile(Path(path), self.label)
            return self._local

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if self._local:
            self._local.read_into(buffer, offset)
        elif offset + len(buffer) <= len(self._head):
            buffer[:] = self._head[offset : offset + len(buffer)]
        else:
            buffer[:] = self._request(offset, len(buffer))

    def _request(self, offset: int, length: int) -> bytes:
        url = hub.hf_hub_url(self._repo, self._name, revision=self._commit)
        headers = {
            **build_hf_headers(),
            "Range": f"bytes={offset}-{offset + length - 1}",
            "Accept-Encoding": "identity",
        }
        with (
            _hub_errors(self._repo, self._commit),
            hub.get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
            ) as reply,
        ):
            if reply.status_code == 416:  # Only an empty file has no first byte.
                self._size = 0
                return b""
            hub.hf_raise_for_status(reply)
            if reply.status_code == 206:
                self._size = int(reply.headers["Content-Range"].rpartition("/")[2])
                data = reply.read()
                if len(data) != min(length, self._size - offset):
                    raise ConnectionError("the reply was cut short")
                return data
        # A mirror that ignores ranges leaves only the whole file.
        file = self.local()
        self._size = file.size
        return file.read(offset, length)


@contextlib.contextmanager
def _hub_errors(repo: str, revision: str | None) -> Iterator[None]:
    login = "run `hf auth login` or set HF_TOKEN"
    try:
        yield
    except AdapterctlError:
        raise
    except hub_errors.GatedRepoError as error:
        raise InputError(
            f"{repo} is a gated model", code="hub-gated", hint=f"Accept its terms on the Hub, then {login}."
        ) from error
    except hub_errors.RevisionNotFoundError as error:
        raise InputError(
            f"{repo} has no revision {revision}",
            code="hub-revision",
            hint="Name a branch, tag or commit that exists.",
        ) from error
    except Exception as error:
        # The HTTP client differs between releases of huggingface_hub, and so do its exceptions.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, hub_errors.HFValidationError):
            raise InputError(
                f"{repo} is not a local path, nor a Hub model that you can read",
                code="not-found",
                hint=f"Check the spelling. If it is private, {login}.",
            ) from error
        if isinstance(error, OSError) and error.filename:
            raise
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if hub.constants.HF_HUB_OFFLINE:
            cause = "HF_HUB_OFFLINE is set"
        raise InputError(
            f"{repo} is not a local path, and could not be fetched from the Hub: {cause}",
            code="hub-unreachable",
            hint="Check the path and the connection, then try again; or pass a local copy.",
        ) from error

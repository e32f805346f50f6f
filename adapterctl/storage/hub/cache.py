"""What a Hub repository holds at a revision, for runs that cannot reach the Hub.

The cache has only the files that some program once needed. So the full listing is kept beside it, and a
file that is listed but not cached is an error when it is needed, and not a file that does not exist.
"""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub
from huggingface_hub.errors import CachedRepoTreeNotFoundError, LocalEntryNotFoundError
from huggingface_hub.file_download import _cache_commit_hash_for_specific_revision, repo_folder_name

from adapterctl.storage.files import write_whole
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.text import first_few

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
    """Files are downloaded by commit, so the library does not learn by itself which revision that was."""
    storage = Path(hub.constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))
    with contextlib.suppress(OSError):  # A shared cache may be read-only.
        write_whole(_locate_listing(repo, listing.commit), json.dumps(listing.names))
        _cache_commit_hash_for_specific_revision(str(storage), revision, listing.commit)


def find_snapshot(repo: str, revision: str) -> Path | None:
    """The cache's folder for exactly this revision, however few of its files are there."""
    try:
        return Path(
            hub.snapshot_download(repo, revision=revision, local_files_only=True, ignore_patterns="*")
        )
    except LocalEntryNotFoundError:
        return None


def recall_listing(repo: str, revision: str) -> Listing | None:
    snapshot = find_snapshot(repo, revision)
    if snapshot is None:
        return None
    cached = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
    listed = _read_listing(repo, snapshot.name)
    if listed is None:
        return _list_cached_files(repo, snapshot.name, cached) if hub.constants.HF_HUB_OFFLINE else None
    documents = sorted(filter(_DOCUMENT.fullmatch, listed - cached))
    caveat = f"the Hub was not reached, and the cache lacks {', '.join(first_few(documents))} of {repo}"
    return Listing(snapshot.name, sorted(listed.difference(documents)), caveat if documents else None)


def _list_cached_files(repo: str, commit: str, cached: set[str]) -> Listing:
    """For a cache that `from_pretrained` filled. It may have loaded the model and not its tokenizer."""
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
    with contextlib.suppress(CachedRepoTreeNotFoundError):  # `hf download` keeps a listing of its own.
        return {file.path for file in hub.get_cached_repo_tree(repo, revision=commit)}
    return None


def _locate_listing(repo: str, commit: str) -> Path:
    folder = hub.cached_assets_path("adapterctl", repo, "listings", assets_dir=hub.constants.HF_ASSETS_CACHE)
    return folder / f"{commit}.json"

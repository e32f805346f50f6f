"""Hub ids, with or without a path inside the repository."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar

from adapterctl.storage.store import Found, Store

_HUB_PATH = re.compile(r"\w[\w.-]*(/\w[\w.-]*(/.*)?)?", re.ASCII)
_streams: ContextVar[bool] = ContextVar("streams", default=False)


@contextlib.contextmanager
def stream_from_hub(enabled: bool) -> Iterator[None]:
    """The repositories that are opened meanwhile add no file to the cache."""
    token = _streams.set(enabled)
    try:
        yield
    finally:
        _streams.reset(token)


class HubStore(Store):
    def find(self, address: str, revision: str | None) -> Found:
        from adapterctl.storage.hub.folder import open_repository  # It imports huggingface_hub.

        parts = address.split("/")
        repository = open_repository("/".join(parts[:2]), revision, _streams.get())
        return repository.find("/".join(parts[2:]).rstrip("/"))


def may_be_on_hub(address: str, file_suffixes: tuple[str, ...]) -> bool:
    """A longer path that starts in a local folder is a mistyped one, and the Hub need not hear of it."""
    parts = address.split("/")
    if not _HUB_PATH.fullmatch(address) or (len(parts) > 2 and os.path.isdir(parts[0])):
        return False
    return not "/".join(parts[:2]).lower().endswith(file_suffixes)

"""Progress, for whoever cares to show it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar


class Progress:
    """A display of progress, which shows nothing. `advance` is called from worker threads."""

    def watch(self) -> contextlib.AbstractContextManager[None]:
        """Follow a whole command, also between the parts of it that are counted."""
        return contextlib.nullcontext()

    def start(self, description: str, total_bytes: int) -> None:
        pass

    def advance(self, byte_count: int) -> None:
        pass

    def stop(self) -> None:
        pass


_current: ContextVar[Progress | None] = ContextVar("progress", default=None)


@contextlib.contextmanager
def report_progress_to(progress: Progress) -> Iterator[None]:
    token = _current.set(progress)
    try:
        with progress.watch():
            yield
    finally:
        _current.reset(token)


@contextlib.contextmanager
def track_progress(description: str, total_bytes: int) -> Iterator[Progress]:
    progress = _current.get() or Progress()
    progress.start(description, total_bytes)
    try:
        yield progress
    finally:
        progress.stop()

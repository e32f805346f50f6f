"""Standard streams that may be closed or full. What cannot be printed must not change what a command does."""

from __future__ import annotations

import errno
import os
import sys
from typing import Any, TextIO


class SafeStream:
    """After a write has failed, the rest goes nowhere."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.failure: OSError | None = None
        """Why text was lost, unless its reader had left, as `head` does."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError as error:
            self._give_up(error)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        if error.errno not in (errno.EPIPE, errno.EBADF):
            self.failure = error
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())


def guard_streams() -> None:
    # The next file to be opened would take a closed stream's number, and libraries would print into it.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    for number, name in enumerate(("stdout", "stderr"), 1):
        stream = getattr(sys, name) or os.fdopen(number, "w", closefd=False)
        stream.reconfigure(errors="backslashreplace")
        setattr(sys, name, SafeStream(stream))


def flush_stdout() -> OSError | None:
    """Returns why some of what was printed is lost, if it is."""
    sys.stdout.flush()
    return sys.stdout.failure if isinstance(sys.stdout, SafeStream) else None

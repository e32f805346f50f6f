"""SIGINT and SIGTERM around a commit."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from contextvars import ContextVar

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

commits_are_final: ContextVar[bool] = ContextVar("commits_are_final", default=False)
"""Set by a program whose exit status must say whether the output is there."""


def pass_point_of_no_return() -> None:
    """A signal from here on would report a failure for an output that is in place."""
    if commits_are_final.get():
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def hold_signals() -> Iterator[None]:
    """Let a commit or a clean-up finish before SIGINT or SIGTERM takes effect."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    numbers = [number for number in STOP_SIGNALS if signal.getsignal(number) is not None]
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])

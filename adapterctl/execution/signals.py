"""SIGINT and SIGTERM around a commit."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

commits_are_final: ContextVar[bool] = ContextVar("commits_are_final", default=False)
"""Set by a program whose exit status must say whether the output is there."""


def pass_point_of_no_return() -> None:
    """Ignore signals from here on. One would report a failure for an output that is in place."""
    if commits_are_final.get():
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def hold_signals() -> Iterator[None]:
    """Let a commit or a clean-up finish before SIGINT or SIGTERM takes effect."""
    received: list[int] = []
    handlers = divert_signals(lambda number, _: received.append(number))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


def divert_signals(handler: Callable[[int, Any], None]) -> dict[signal.Signals, Any]:
    """Send SIGINT and SIGTERM to `handler` if this thread can, and return the handlers that they had."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [number for number in STOP_SIGNALS if on_main_thread and signal.getsignal(number) is not None]
    return {number: signal.signal(number, handler) for number in numbers}

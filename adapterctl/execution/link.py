"""Messages between process 0 and one other process, over torch.distributed.

Only a link's own threads call torch.distributed. A thread inside such a call cannot be interrupted,
and the main thread must stay free to clear a stage when another process fails.
"""

from __future__ import annotations

import atexit
import functools
import queue
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_JOIN_TIMEOUT = timedelta(minutes=10)
# A timeout would break all of a group's connections at once, so silence is timed here, link by link.
_NEVER = timedelta(days=365)
_BEAT_SECONDS = 1
_SILENT_SECONDS = 18
_BEAT, _BYE = "beat", "bye"

Message = tuple[Any, ...]


@functools.cache
def open_message_group() -> Any:
    """A group of all processes for our messages alone. The first call waits for all of them."""
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=_JOIN_TIMEOUT)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return dist.new_group(backend="gloo", timeout=_NEVER)


class Link:
    def __init__(self, peer: int, receive: Callable[[int, Message], None]) -> None:
        self._peer, self._receive = peer, receive
        self._outbox: queue.SimpleQueue[Message | str] = queue.SimpleQueue()
        self._broken = False
        self._waiting_since: float | None = None
        self._threads = [
            threading.Thread(target=self._run_guarded, args=(loop,), daemon=True)
            for loop in (self._send_all, self._receive_all)
        ]

    def open(self) -> None:
        for thread in self._threads:
            thread.start()

    def send(self, *message: Any) -> None:
        self._outbox.put(message)

    @property
    def lost(self) -> bool:
        """Whether the peer has gone: a killed one closes its connection, and one without power is silent."""
        since = self._waiting_since
        self._broken |= since is not None and time.monotonic() - since > _SILENT_SECONDS
        return self._broken

    def close(self) -> None:
        self._outbox.put(_BYE)

    def wait_until_closed(self) -> None:
        for thread in self._threads:
            while thread.is_alive() and not self.lost:
                thread.join(0.05)

    def _run_guarded(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except Exception:
            self._broken = True

    def _send_all(self) -> None:
        message: Message | str = _BEAT
        while message != _BYE:
            try:
                message = self._outbox.get(timeout=_BEAT_SECONDS)
            except queue.Empty:
                message = _BEAT
            dist.send_object_list([message], self._peer, open_message_group(), torch.device("cpu"))

    def _receive_all(self) -> None:
        box: list[Any] = [None]
        while box[0] != _BYE:
            self._waiting_since = time.monotonic()
            dist.recv_object_list(box, self._peer, open_message_group(), torch.device("cpu"))
            self._waiting_since = None
            if isinstance(box[0], tuple):
                self._receive(self._peer, box[0])

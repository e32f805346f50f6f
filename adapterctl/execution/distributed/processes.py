"""The processes of one run: they exchange values, call each other, and end with one verdict.

Every other process is linked to process 0, which hears of each failure, stops the run and names the cause.
"""

from __future__ import annotations

import copy
import itertools
import queue
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from adapterctl.errors import AdapterctlError, Code
from adapterctl.execution.distributed.group import Group, Value
from adapterctl.execution.distributed.launch import Launch

if TYPE_CHECKING:
    from adapterctl.execution.distributed.link import Message


POLL_SECONDS = 0.05
# One process's failure makes others fail in obscure ways, and a launcher answers it with SIGTERM.
_VAGUENESS = {Code.INTERNAL: 1, Code.INTERRUPTED: 2}


class Stopped(BaseException):
    """Another process has failed."""


class LaunchedGroup(Group):
    def __init__(self, launch: Launch) -> None:
        from adapterctl.execution.distributed.link import Link  # It imports torch.

        super().__init__()
        self.index, self.size = launch
        self._links = {
            peer: Link(peer, self._receive) for peer in (range(1, self.size) if self.is_first else (0,))
        }
        self._values: dict[int, queue.SimpleQueue[Any]] = {peer: queue.SimpleQueue() for peer in self._links}
        self._replies: dict[int, queue.SimpleQueue[Any]] = {}
        self._call_numbers = itertools.count()
        self._ends: dict[int, AdapterctlError | None] = {}
        """How each linked process ended. Process 0 ends last, and its end is the verdict."""
        self._announced = threading.Lock()
        for link in self._links.values():
            link.open()

    def gather(self, value: Value) -> list[Value]:
        if not self.is_first:
            self._links[0].send("value", value)
            return []
        return [value, *(self._take(self._values[peer]) for peer in self._links)]

    def broadcast(self, value: Value) -> Value:
        if not self.is_first:
            value = self._take(self._values[0])
        else:
            for link in self._links.values():
                link.send("value", value)
        return value

    def tell_others(self, make_message: Callable[[], object]) -> None:
        self.broadcast(make_message())

    def find_dissenters(self, describe: Callable[[], object]) -> list[int]:
        descriptions = self.exchange(describe())
        return [index for index, description in enumerate(descriptions) if description != descriptions[0]]

    def call(self, process: int, service: str, *arguments: Any) -> Any:
        number = next(self._call_numbers)
        reply = self._replies[number] = queue.SimpleQueue()
        self._links[process].send("call", number, service, arguments)
        result, error = self._take(reply)
        if error:
            raise error
        return result

    @property
    def lost(self) -> list[int]:
        return [peer for peer, link in self._links.items() if link.lost and peer not in self._ends]

    @property
    def failed(self) -> bool:
        """Whether another process is known to have failed."""
        return bool(self.lost) or any(self._ends.copy().values())

    @property
    def others_ended(self) -> bool:
        return len(self._ends) == len(self._links)

    def find_verdict(self, own: AdapterctlError | None) -> AdapterctlError | None:
        """The failure that best explains the others, if there is any."""
        if lost := self.lost:
            return AdapterctlError(
                f"process {lost[0]} of {self.size} was killed or cannot be reached, so the run was stopped",
                code=Code.RANK_LOST,
                hint="The usual cause is a lack of memory. Check that machine's system log.",
            )
        if not self.is_first:
            return self._ends.get(0)
        others = [
            _name_origin(error, process) for process, error in sorted(self._ends.copy().items()) if error
        ]
        failures = filter(None, [own, *others])
        return min(failures, key=lambda error: _VAGUENESS.get(error.code, 0), default=None)

    def announce_end(self, error: AdapterctlError | None) -> None:
        if self._announced.acquire(blocking=False):
            for link in self._links.values():
                link.send("end", error)

    def close(self) -> None:
        for link in self._links.values():
            link.close()
        for link in self._links.values():
            link.wait_until_closed()

    def _take(self, source: queue.SimpleQueue[Any]) -> Any:
        while True:
            try:
                return source.get(timeout=POLL_SECONDS)
            except queue.Empty:
                if self.failed:
                    raise Stopped from None

    def _receive(self, peer: int, message: Message) -> None:
        match message:
            case ("value", value):
                self._values[peer].put(value)
            case ("end", error):
                self._ends[peer] = error
            case ("reply", number, *outcome):
                self._replies.pop(number).put(outcome)
            case ("call", number, service, arguments):
                try:
                    self._links[peer].send("reply", number, self._services[service](*arguments), None)
                except Exception as error:
                    self._links[peer].send("reply", number, None, error)


def _name_origin(error: AdapterctlError, process: int) -> AdapterctlError:
    named = copy.copy(error)
    named.message = f"{error.message} (in process {process})"
    return named

"""The processes that run one command together. Without a launcher, that is a group of one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Value = TypeVar("Value")


class Group:
    """One process alone. Every process of a larger group calls the same methods in the same order."""

    index, size = 0, 1

    def __init__(self) -> None:
        self._services: dict[str, Callable[..., Any]] = {}

    @property
    def is_first(self) -> bool:
        """The first process owns the output, and prints the report."""
        return self.index == 0

    def gather(self, value: Value) -> list[Value]:
        """In the first process, the values of all in order. In the others, an empty list."""
        return [value]

    def broadcast(self, value: Value) -> Value:
        """The first process's value."""
        return value

    def exchange(self, value: Value) -> list[Value]:
        """The values of all processes, in order."""
        return self.broadcast(self.gather(value))

    def barrier(self) -> None:
        self.exchange(None)

    def tell_others(self, make_message: Callable[[], object]) -> None:
        """A broadcast by the first process, of a message that is made only if somebody listens."""

    def find_dissenters(self, describe: Callable[[], object]) -> list[int]:
        """The processes in which `describe` gives another result than in the first."""
        return []

    @contextlib.contextmanager
    def serve(self, **services: Callable[..., Any]) -> Iterator[None]:
        """Let other processes call these functions, which then run on threads of their own."""
        self._services |= services
        try:
            yield
        finally:
            for name in services:
                del self._services[name]

    def call(self, process: int, service: str, *arguments: Any) -> Any:
        """Run a process's service, and return its result or raise its error. Safe from any thread."""
        return self._services[service](*arguments)

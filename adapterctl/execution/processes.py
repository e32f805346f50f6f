"""The processes that run one command together, which then succeeds or fails on all of them.

Without a launcher, they are a group of one. With one, every other process is linked to process 0, which
hears of each failure, stops the run and names the cause.
"""

from __future__ import annotations

import _thread
import contextlib
import copy
import itertools
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from adapterctl.errors import AdapterctlError, Code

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


class Launch(NamedTuple):
    process: int
    size: int


def find_launch() -> Launch | None:
    """This process's place, if the environment says that it is one of a launcher's several."""
    process, size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    if not (process.isdecimal() and size.isdecimal() and os.environ.get("MASTER_ADDR")):
        return None
    return Launch(int(process), int(size)) if int(size) > max(1, int(process)) else None


def interrupted(signal_number: int) -> AdapterctlError:
    error = AdapterctlError("interrupted", code=Code.INTERRUPTED)
    error.exit_code = 128 + signal_number
    return error


Value = TypeVar("Value")


class Group:
    """One process alone. Every process of a larger group calls the same methods in the same order."""

    index, size = 0, 1

    def __init__(self) -> None:
        self._services: dict[str, Callable[..., Any]] = {}

    @property
    def is_first(self) -> bool:
        """Whether this is the process that owns the output and prints the report."""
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

    def find_dissenters(self, describe: Callable[[], object]) -> list[int]:
        """The processes in which `describe` gives another result than in the first."""
        descriptions = self.exchange(describe()) if self.size > 1 else []
        return [index for index, description in enumerate(descriptions) if description != descriptions[0]]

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


POLL_SECONDS = 0.05
# One process's failure makes others fail in obscure ways, and a launcher answers it with SIGTERM.
_VAGUENESS = {Code.INTERNAL: 1, Code.INTERRUPTED: 2}


class Stopped(BaseException):
    """Another process has failed."""


class LaunchedGroup(Group):
    def __init__(self, launch: Launch) -> None:
        from adapterctl.execution.link import Link  # It imports torch.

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

    def _receive(self, peer: int, message: tuple[Any, ...]) -> None:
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


Tell = Callable[[AdapterctlError], object]

# Most failures strike all processes, and process 0's own words for one are those of a single process.
_GRACE_SECONDS = 2.0
# A launcher's SIGTERM can arrive before the news of the process that it is about.
_NEWS_SECONDS = 0.5
_STUCK_SECONDS = 8.0
_QUIET_WAIT_SECONDS = 3.0

_current: ContextVar[LaunchedGroup | None] = ContextVar("group", default=None)


@contextlib.contextmanager
def join_group(distributed: bool, tell: Tell | None = None) -> Iterator[Group]:
    """The processes of this run. Inner blocks share those of the outermost one.

    If the block fails in any process, all raise the same error. A program that owns its process passes
    `tell`, which one of them calls with that error before any ends. One that cannot be stopped then exits.
    """
    launch = find_launch() if distributed else None
    if launch is None:
        yield Group()
        return
    if current := _current.get():
        yield current
        return
    run = _Run(launch, tell)
    with run.handle_signals():
        try:
            group = run.start()
            token = _current.set(group)
            try:
                yield group
            finally:
                run.interruptible = False
                _current.reset(token)
        except BaseException as error:
            run.interruptible = False
            verdict = run.finish(error)
            if verdict is None or verdict is error:
                raise
            raise verdict from error
        if verdict := run.finish(None):
            raise verdict


class _Run:
    def __init__(self, launch: Launch, tell: Tell | None) -> None:
        self._launch, self._tell = launch, tell
        self._group: LaunchedGroup | None = None
        self._finishing = threading.Event()
        self._signal: int | None = None
        self._can_interrupt = False
        self.interruptible = True

    @contextlib.contextmanager
    def handle_signals(self) -> Iterator[None]:
        handlers = divert_signals(self._interrupt)
        self._can_interrupt = signal.SIGTERM in handlers
        try:
            yield
        finally:
            for number, handler in handlers.items():
                if signal.getsignal(number) != signal.SIG_IGN:  # As it is after a commit that is final.
                    signal.signal(number, handler)
            if self._signal and not self._tell:  # The caller's own handler still has its say.
                signal.raise_signal(self._signal)

    def start(self) -> LaunchedGroup:
        from adapterctl.execution.link import open_message_group  # It imports torch.

        failures: list[Exception] = []
        done = threading.Event()

        def join() -> None:
            try:
                open_message_group()
            except Exception as error:
                failures.append(error)
            done.set()

        with _mute_stdout():
            threading.Thread(target=join, daemon=True).start()
            if not done.wait(_QUIET_WAIT_SECONDS):
                _say_who_is_awaited(self._launch)
            while not done.wait(POLL_SECONDS):
                pass
        if failures:
            cause = str(failures[0]).partition("\n")[0]
            raise AdapterctlError(
                f"process {self._launch.process} of {self._launch.size} cannot join the others: {cause}",
                code=Code.CANNOT_JOIN,
                hint="Every process must run this command. To run it alone, pass --no-distributed.",
            )
        self._group = LaunchedGroup(self._launch)
        threading.Thread(target=self._watch, args=(self._group,), daemon=True).start()
        return self._group

    def finish(self, cause: BaseException | None) -> AdapterctlError | None:
        """Agree with the other processes on how the run ended."""
        self._finishing.set()
        own, group = _convert_to_error(cause), self._group
        if group is None:
            if own and self._tell and (self._launch.process == 0 or own.code == Code.CANNOT_JOIN):
                self._tell(own)
            return own
        if group.index:
            group.announce_end(own)
        started = time.monotonic()
        while not (group.others_ended or group.lost):
            if group.is_first and (own or group.failed) and time.monotonic() - started > _NEWS_SECONDS:
                break
            time.sleep(POLL_SECONDS / 10)
        verdict = self._conclude(group, own)
        group.close()
        return verdict

    def _conclude(self, group: LaunchedGroup, own: AdapterctlError | None) -> AdapterctlError | None:
        verdict = group.find_verdict(own)
        if verdict and self._tell and (group.is_first or (group.index == 1 and group.lost)):
            self._tell(verdict)
        group.announce_end(verdict)
        return verdict

    def _watch(self, group: LaunchedGroup) -> None:
        """Stop this process's work when another process fails."""
        while not group.failed:
            if self._finishing.wait(POLL_SECONDS):
                return
        if self._finishing.wait(0 if group.index or group.lost else _GRACE_SECONDS):
            return
        if self._can_interrupt:
            _thread.interrupt_main(signal.SIGTERM)
        if not self._finishing.wait(_STUCK_SECONDS) and self._tell:
            # It is inside a library's call, or on a disk that hangs. The next run clears the stage.
            verdict = self._conclude(group, None)
            time.sleep(_NEWS_SECONDS)
            os._exit(verdict.exit_code if verdict else 1)

    def _interrupt(self, number: int, _: Any) -> None:
        """Raise for the first signal only, so that no later one cuts the clean-up short."""
        if not self.interruptible:
            return
        self.interruptible = False
        if self._group and self._group.failed:
            raise Stopped
        self._signal = number
        raise _Signalled(number)


class _Signalled(BaseException):
    pass


def _say_who_is_awaited(launch: Launch) -> None:
    """Say why the run waits. The launcher's variables may be left from another job, and then nobody comes."""
    address = ":".join(os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT"))
    print(
        f"waiting at {address} for the other processes of a launcher: RANK={launch.process} and "
        f"WORLD_SIZE={launch.size} are set. To run in this process alone, pass --no-distributed.",
        file=sys.__stderr__,
        flush=True,
    )


@contextlib.contextmanager
def _mute_stdout() -> Iterator[None]:
    """Mute file descriptor 1, on which some releases of gloo announce each connection."""
    sys.stdout.flush()
    kept = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _convert_to_error(cause: BaseException | None) -> AdapterctlError | None:
    if cause is None or isinstance(cause, Stopped):
        return None
    if isinstance(cause, _Signalled):
        return interrupted(cause.args[0])
    if isinstance(cause, AdapterctlError):
        return cause
    return AdapterctlError(f"unexpected {type(cause).__name__}: {cause}", code=Code.INTERNAL)

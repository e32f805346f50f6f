"""The processes that run one command together, which then succeeds or fails on all of them.

Without a launcher, they are a group of one. With one, every other process is linked to process 0, which
hears of each failure, stops the run and names the cause.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import functools
import importlib
import itertools
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar, cast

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
    with _divert_signals(lambda number, _: received.append(number), received):
        yield


@contextlib.contextmanager
def _divert_signals(divert: Callable[[int, Any], None], held: list[int]) -> Iterator[bool]:
    """Send SIGINT and SIGTERM to `divert`, and say whether this thread can.

    The first signal that is `held` after the block then goes to its old handler.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [number for number in STOP_SIGNALS if on_main_thread and signal.getsignal(number) is not None]
    handlers = {number: signal.signal(number, divert) for number in numbers}
    try:
        yield signal.SIGTERM in handlers
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) != signal.SIG_IGN:  # As it is after a commit that is final.
                signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])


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

    @contextlib.contextmanager
    def serve(self, **services: Callable[..., Any]) -> Iterator[None]:
        """Let other processes call these functions, which then run on threads of their own."""
        self._services = (others := self._services) | services
        try:
            yield
        finally:
            self._services = others

    def call(self, process: int, service: str, *arguments: Any) -> Any:
        """Run a process's service, and return its result or raise its error. Safe from any thread."""
        return self._services[service](*arguments)


Tell = Callable[[AdapterctlError], object]
_current: ContextVar[Group | None] = ContextVar("group", default=None)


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
    group = _LaunchedGroup(launch, tell)
    with _divert_signals(group.interrupt, group.held_signals) as can_interrupt:
        try:
            group.start(can_interrupt)
            token = _current.set(group)
            try:
                yield group
            finally:
                group.interruptible = False
                _current.reset(token)
        except BaseException as error:
            group.interruptible = False
            verdict = group.finish(error)
            if verdict is None or verdict is error:
                raise
            raise verdict from error
        if verdict := group.finish(None):
            raise verdict


_POLL_SECONDS = 0.05
_QUIET_WAIT_SECONDS = 3.0
# Most failures strike all processes, and process 0's own words for one are those of a single process.
_GRACE_SECONDS = 2.0
# A launcher's SIGTERM can arrive before the news of the process that it is about.
_NEWS_SECONDS = 0.5
_STUCK_SECONDS = 8.0
# One process's failure makes others fail in obscure ways, and a launcher answers it with SIGTERM.
_VAGUENESS = {Code.INTERNAL: 1, Code.INTERRUPTED: 2}


class _Stopped(BaseException):
    """The work was stopped by a signal, whose number is the argument, or because another process failed."""


class _LaunchedGroup(Group):
    def __init__(self, launch: Launch, tell: Tell | None) -> None:
        super().__init__()
        (self.index, self.size), self._tell = launch, tell
        self._links: dict[int, _Link] = {}
        self._values: dict[int, queue.SimpleQueue[Any]] = {}
        self._replies: dict[int, queue.SimpleQueue[Any]] = {}
        self._call_numbers = itertools.count()
        self._ends: dict[int, AdapterctlError | None] = {}
        """How each linked process ended. Process 0 ends last, and its end is the verdict."""
        self._announced, self._finishing = threading.Lock(), threading.Event()
        self.interruptible = True
        self.held_signals: list[int] = []

    def gather(self, value: Value) -> list[Value]:
        if not self.is_first:
            self._send("value", value)
            return []
        return [value, *map(self._take, self._values.values())]

    def broadcast(self, value: Value) -> Value:
        if self.is_first:
            self._send("value", value)
        return value if self.is_first else cast(Value, self._take(self._values[0]))

    def call(self, process: int, service: str, *arguments: Any) -> Any:
        number = next(self._call_numbers)
        reply = self._replies[number] = queue.SimpleQueue()
        self._links[process].send("call", number, service, arguments)
        result, error = self._take(reply)
        if error:
            raise error
        return result

    def start(self, can_interrupt: bool) -> None:
        """Wait for all processes, link this one to its peers, and watch them."""
        failures: list[str] = []
        done = threading.Event()

        def join() -> None:
            try:
                _open_message_group()
            except Exception as error:
                failures.append(str(error).partition("\n")[0])
            done.set()

        importlib.import_module("torch.distributed")  # That takes seconds, which are no wait for the others.
        with _mute_stdout():
            threading.Thread(target=join, daemon=True).start()
            # The launcher's variables may be left from another job, and then nobody comes.
            if not done.wait(_QUIET_WAIT_SECONDS):
                address = ":".join(os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT"))
                print(
                    f"waiting at {address} for the other processes of a launcher: RANK={self.index} and "
                    f"WORLD_SIZE={self.size} are set. To run in this process alone, pass --no-distributed.",
                    file=sys.__stderr__,
                    flush=True,
                )
            while not done.wait(_POLL_SECONDS):
                pass
        if failures:
            raise AdapterctlError(
                f"process {self.index} of {self.size} cannot join the others: {failures[0]}",
                code=Code.CANNOT_JOIN,
                hint="Every process must run this command. To run it alone, pass --no-distributed.",
            )
        self._values = {peer: queue.SimpleQueue() for peer in (range(1, self.size) if self.is_first else [0])}
        self._links = {peer: _Link(peer, self._receive) for peer in self._values}
        threading.Thread(target=self._watch, args=(can_interrupt,), daemon=True).start()

    def interrupt(self, number: int, _: Any) -> None:
        """Raise for the first signal only, so that no later one cuts the clean-up short."""
        if not self.interruptible:
            return
        self.interruptible = False
        if self._has_failed:
            raise _Stopped
        if not self._tell:  # The caller's own handler still has its say.
            self.held_signals.append(number)
        raise _Stopped(number)

    def finish(self, cause: BaseException | None) -> AdapterctlError | None:
        """Agree with the other processes on how the run ended."""
        self._finishing.set()
        own = _convert_to_error(cause)
        if not self._links:
            if own and self._tell and (self.is_first or own.code == Code.CANNOT_JOIN):
                self._tell(own)
            return own
        if not self.is_first:
            self._announce_end(own)
        started = time.monotonic()
        while len(self._ends) < len(self._links) and not self._lost:
            if self.is_first and (own or self._has_failed) and time.monotonic() - started > _NEWS_SECONDS:
                break
            time.sleep(_POLL_SECONDS / 10)
        verdict = self._conclude(own)
        self._send(_BYE)
        for link in self._links.values():
            link.wait_until_closed()
        return verdict

    @property
    def _lost(self) -> list[int]:
        return [peer for peer, link in self._links.items() if link.is_lost and peer not in self._ends]

    @property
    def _has_failed(self) -> bool:
        """Whether another process is known to have failed."""
        return bool(self._lost) or any(self._ends.copy().values())

    def _conclude(self, own: AdapterctlError | None) -> AdapterctlError | None:
        """Find the failure that best explains the others, if there is any, and make it known."""
        if lost := self._lost:
            verdict: AdapterctlError | None = AdapterctlError(
                f"process {lost[0]} of {self.size} was killed or cannot be reached, so the run was stopped",
                code=Code.RANK_LOST,
                hint="The usual cause is a lack of memory. Check that machine's system log.",
            )
        elif self.is_first:
            failures = filter(None, [own, *(error for _, error in sorted(self._ends.copy().items()))])
            verdict = min(failures, key=lambda error: _VAGUENESS.get(error.code, 0), default=None)
        else:
            verdict = self._ends.get(0)
        if verdict and self._tell and (self.is_first or (self.index == 1 and lost)):
            self._tell(verdict)
        self._announce_end(verdict)
        return verdict

    def _announce_end(self, error: AdapterctlError | None) -> None:
        if self._announced.acquire(blocking=False):
            self._send("end", error)

    def _watch(self, can_interrupt: bool) -> None:
        """Stop this process's work when another process fails."""
        while not self._has_failed:
            if self._finishing.wait(_POLL_SECONDS):
                return
        if self._finishing.wait(0 if self.index or self._lost else _GRACE_SECONDS):
            return
        if can_interrupt:
            _thread.interrupt_main(signal.SIGTERM)
        if not self._finishing.wait(_STUCK_SECONDS) and self._tell:
            # It is inside a library's call, or on a disk that hangs. The next run clears the stage.
            verdict = self._conclude(None)
            time.sleep(_NEWS_SECONDS)
            os._exit(verdict.exit_code if verdict else 1)

    def _send(self, *message: Any) -> None:
        for link in self._links.values():
            link.send(*message)

    def _take(self, source: queue.SimpleQueue[Any]) -> Any:
        while True:
            with contextlib.suppress(queue.Empty):
                return source.get(timeout=_POLL_SECONDS)
            if self._has_failed:
                raise _Stopped

    def _receive(self, peer: int, message: tuple[Any, ...]) -> None:
        match message:
            case ("value", value):
                self._values[peer].put(value)
            case ("end", error):
                if error and peer:
                    error.message += f" (in process {peer})"
                self._ends[peer] = error
            case ("reply", number, *outcome):
                self._replies.pop(number).put(outcome)
            case ("call", number, service, arguments):
                try:
                    self._links[peer].send("reply", number, self._services[service](*arguments), None)
                except Exception as error:
                    self._links[peer].send("reply", number, None, error)


def _convert_to_error(cause: BaseException | None) -> AdapterctlError | None:
    if isinstance(cause, _Stopped):
        return interrupted(*cause.args) if cause.args else None
    if cause is None or isinstance(cause, AdapterctlError):
        return cause
    return AdapterctlError(f"unexpected {type(cause).__name__}: {cause}", code=Code.INTERNAL)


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


_JOIN_TIMEOUT = timedelta(minutes=10)
# A timeout would break all of a group's connections at once, so silence is timed here, link by link.
_NEVER = timedelta(days=365)
_BEAT_SECONDS, _SILENT_SECONDS = 1, 18
_BEAT, _BYE = "beat", "bye"


@functools.cache
def _open_message_group() -> Any:
    """A group of all processes for our messages alone. The first call waits for all of them."""
    import torch.distributed as dist

    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=_JOIN_TIMEOUT)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return dist.new_group(backend="gloo", timeout=_NEVER)


class _Link:
    """Messages between process 0 and one other process.

    Only a link's own threads call torch.distributed. A thread inside such a call cannot be interrupted,
    and the main thread must stay free to clear a stage when another process fails.
    """

    def __init__(self, peer: int, receive: Callable[[int, tuple[Any, ...]], None]) -> None:
        import torch

        self._dist, self._route = torch.distributed, (peer, _open_message_group(), torch.device("cpu"))
        self._receive = functools.partial(receive, peer)
        self._outbox: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._is_broken = False
        self._waiting_since: float | None = None
        steps = self._send_next, self._receive_next
        self._threads = [threading.Thread(target=self._repeat, args=(one,), daemon=True) for one in steps]
        for thread in self._threads:
            thread.start()

    def send(self, *message: Any) -> None:
        self._outbox.put(message)

    @property
    def is_lost(self) -> bool:
        """Whether the peer has gone: a killed one closes its connection, and one without power is silent."""
        since = self._waiting_since
        self._is_broken |= since is not None and time.monotonic() - since > _SILENT_SECONDS
        return self._is_broken

    def wait_until_closed(self) -> None:
        for thread in self._threads:
            while thread.is_alive() and not self.is_lost:
                thread.join(_POLL_SECONDS)

    def _repeat(self, pass_message: Callable[[], Any]) -> None:
        try:
            while pass_message()[0] != _BYE:
                pass
        except Exception:
            self._is_broken = True

    def _send_next(self) -> Any:
        try:
            message = self._outbox.get(timeout=_BEAT_SECONDS)
        except queue.Empty:
            message = (_BEAT,)
        self._dist.send_object_list([message], *self._route)
        return message

    def _receive_next(self) -> Any:
        box: list[Any] = [None]
        self._waiting_since = time.monotonic()
        self._dist.recv_object_list(box, *self._route)
        self._waiting_since = None
        self._receive(box[0])
        return box[0]

"""Joining a launcher's processes for one command, which then succeeds or fails on all of them."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from adapterctl.errors import AdapterctlError, Code
from adapterctl.execution.distributed.group import Group
from adapterctl.execution.distributed.launch import Launch, find_launch, interrupted
from adapterctl.execution.distributed.processes import POLL_SECONDS, LaunchedGroup, Stopped
from adapterctl.execution.signals import STOP_SIGNALS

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
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = [n for n in STOP_SIGNALS if on_main_thread and signal.getsignal(n) is not None]
        handlers = {number: signal.signal(number, self._interrupt) for number in numbers}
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
        from adapterctl.execution.distributed.link import open_message_group  # It imports torch.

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
        """Only the first signal raises, so that no later one cuts the clean-up short."""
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
    """The launcher's variables may be left over from another job, and then nobody comes."""
    address = ":".join(os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT"))
    print(
        f"waiting at {address} for the other processes of a launcher: RANK={launch.process} and "
        f"WORLD_SIZE={launch.size} are set. To run in this process alone, pass --no-distributed.",
        file=sys.__stderr__,
        flush=True,
    )


@contextlib.contextmanager
def _mute_stdout() -> Iterator[None]:
    """Some releases of gloo announce each connection on file descriptor 1."""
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

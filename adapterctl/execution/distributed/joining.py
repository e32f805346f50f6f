"""Joining a launcher's ranks for the length of one command, which then succeeds or fails on all of them."""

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
from adapterctl.execution.distributed.launch import Launch, find_launch, interrupted
from adapterctl.execution.distributed.processes import POLL_SECONDS, Ranks, Stopped
from adapterctl.execution.signals import STOP_SIGNALS

Tell = Callable[[AdapterctlError], object]

# Most failures strike all ranks, and rank 0's own words for one are those of a single process.
_GRACE_SECONDS = 2.0
# A launcher's SIGTERM can arrive before the news of the rank that it is about.
_NEWS_SECONDS = 0.5
_STUCK_SECONDS = 8.0
_QUIET_WAIT_SECONDS = 3.0

_current: ContextVar[Ranks | None] = ContextVar("ranks", default=None)


@contextlib.contextmanager
def joined(distributed: bool, tell: Tell | None = None) -> Iterator[Ranks | None]:
    """The ranks of this run, or None in a single process. Inner blocks share the outermost one's.

    If the block fails on any rank, all raise the same error. A program that owns its process passes
    `tell`, which one rank calls with that error before any ends; a rank that cannot be stopped then exits.
    """
    launch = find_launch() if distributed else None
    if launch is None or _current.get():
        yield _current.get() if launch else None
        return
    run = _Run(launch, tell)
    with run.handling_signals():
        try:
            token = _current.set(run.start())
            try:
                yield _current.get()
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
        self._ranks: Ranks | None = None
        self._finishing = threading.Event()
        self._signal: int | None = None
        self._can_interrupt = False
        self.interruptible = True

    @contextlib.contextmanager
    def handling_signals(self) -> Iterator[None]:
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

    def start(self) -> Ranks:
        from adapterctl.execution.distributed.link import message_group

        failures: list[Exception] = []
        done = threading.Event()

        def join() -> None:
            try:
                message_group()
            except Exception as error:
                failures.append(error)
            done.set()

        with _stdout_muted():
            threading.Thread(target=join, daemon=True).start()
            if not done.wait(_QUIET_WAIT_SECONDS):
                _say_who_is_awaited(self._launch)
            while not done.wait(POLL_SECONDS):
                pass
        if failures:
            cause = str(failures[0]).partition("\n")[0]
            raise AdapterctlError(
                f"rank {self._launch.rank} cannot join the launcher's {self._launch.size} ranks: {cause}",
                code=Code.CANNOT_JOIN,
                hint="Every rank must run this command. To run it in one process, pass --no-distributed.",
            )
        self._ranks = Ranks(self._launch)
        threading.Thread(target=self._watch, args=(self._ranks,), daemon=True).start()
        return self._ranks

    def finish(self, cause: BaseException | None) -> AdapterctlError | None:
        """Agree with the other ranks on how the run ended."""
        self._finishing.set()
        own, ranks = _as_error(cause), self._ranks
        if ranks is None:
            if own and self._tell and (self._launch.rank == 0 or own.code == Code.CANNOT_JOIN):
                self._tell(own)
            return own
        if ranks.rank:
            ranks.announce_end(own)
        started = time.monotonic()
        while not (ranks.others_ended or ranks.lost):
            if ranks.rank == 0 and (own or ranks.failed) and time.monotonic() - started > _NEWS_SECONDS:
                break
            time.sleep(POLL_SECONDS / 10)
        verdict = self._conclude(ranks, own)
        ranks.close()
        return verdict

    def _conclude(self, ranks: Ranks, own: AdapterctlError | None) -> AdapterctlError | None:
        verdict = ranks.verdict(own)
        if verdict and self._tell and (ranks.rank == 0 or (ranks.rank == 1 and ranks.lost)):
            self._tell(verdict)
        ranks.announce_end(verdict)
        return verdict

    def _watch(self, ranks: Ranks) -> None:
        """Stop this rank's work when another rank fails."""
        while not ranks.failed:
            if self._finishing.wait(POLL_SECONDS):
                return
        if self._finishing.wait(0 if ranks.rank or ranks.lost else _GRACE_SECONDS):
            return
        if self._can_interrupt:
            _thread.interrupt_main(signal.SIGTERM)
        if not self._finishing.wait(_STUCK_SECONDS) and self._tell:
            # It is inside a library's call, or on a disk that hangs. The next run clears the stage.
            verdict = self._conclude(ranks, None)
            time.sleep(_NEWS_SECONDS)
            os._exit(verdict.exit_code if verdict else 1)

    def _interrupt(self, number: int, _: Any) -> None:
        """Only the first signal raises, so that no later one cuts the clean-up short."""
        if not self.interruptible:
            return
        self.interruptible = False
        if self._ranks and self._ranks.failed:
            raise Stopped
        self._signal = number
        raise _Signalled(number)


class _Signalled(BaseException):
    pass


def _say_who_is_awaited(launch: Launch) -> None:
    """The launcher's variables may be left over from another job, and then nobody comes."""
    address = ":".join(os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT"))
    print(
        f"waiting at {address} for the other processes of a launcher: RANK={launch.rank} and "
        f"WORLD_SIZE={launch.size} are set. To run in this process alone, pass --no-distributed.",
        file=sys.__stderr__,
        flush=True,
    )


@contextlib.contextmanager
def _stdout_muted() -> Iterator[None]:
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


def _as_error(cause: BaseException | None) -> AdapterctlError | None:
    if cause is None or isinstance(cause, Stopped):
        return None
    if isinstance(cause, _Signalled):
        return interrupted(cause.args[0])
    if isinstance(cause, AdapterctlError):
        return cause
    return AdapterctlError(f"unexpected {type(cause).__name__}: {cause}", code=Code.INTERNAL)

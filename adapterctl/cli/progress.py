"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from adapterctl.cli.screen import is_terminal, printable
from adapterctl.execution.threads import Progress
from adapterctl.text import human_size

_LOG_SECONDS = 30


def make_progress_display(quiet: bool) -> Progress:
    return Progress() if quiet else _Bar() if is_terminal(sys.stderr) else _Log()


class _Log(Progress):
    """A line at fixed times, so that a job which stalls shows that too."""

    def __init__(self) -> None:
        self._began, self._lock = time.monotonic(), threading.Lock()
        self.stop()

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        ended, stream = threading.Event(), sys.stderr

        def keep_printing() -> None:
            while not ended.wait(_LOG_SECONDS):
                print(self._describe(), file=stream, flush=True)

        threading.Thread(target=keep_printing, daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def start(self, description: str, total_bytes: int) -> None:
        self._description, self._total, self._done = printable(description), total_bytes, 0
        self._started = time.monotonic()

    def advance(self, byte_count: int) -> None:
        with self._lock:
            self._done += byte_count

    def stop(self) -> None:
        self.start("working", 0)

    def _describe(self) -> str:
        if not self._done:
            return f"{self._description}: {time.monotonic() - self._began:.0f} s so far"
        rate = self._done / (time.monotonic() - self._started)
        return (
            f"{self._description}: {human_size(self._done)} of {human_size(self._total)}, "
            f"{human_size(rate)}/s, {max(0, self._total - self._done) / rate:.0f} s left"
        )


class _Bar(Progress):
    def start(self, description: str, total_bytes: int) -> None:
        from rich import progress
        from rich.console import Console

        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task(printable(description), total=total_bytes)
        self._bar.start()

    def advance(self, byte_count: int) -> None:
        self._bar.advance(self._task, byte_count)

    def stop(self) -> None:
        self._bar.stop()

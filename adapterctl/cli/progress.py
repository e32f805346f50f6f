"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

from __future__ import annotations

import sys
import threading
import time

from adapterctl.cli.screen import is_terminal, printable
from adapterctl.execution.progress import Progress
from adapterctl.text import human_size

_LOG_SECONDS = 30


def make_progress_display(quiet: bool) -> Progress:
    return Progress() if quiet else _Bar() if is_terminal(sys.stderr) else _Log()


class _Log(Progress):
    def start(self, description: str, total_bytes: int) -> None:
        self._description, self._total, self._done = printable(description), total_bytes, 0
        self._started = self._logged = time.monotonic()
        self._lock = threading.Lock()

    def advance(self, byte_count: int) -> None:
        with self._lock:
            self._done += byte_count
            now = time.monotonic()
            if now - self._logged >= _LOG_SECONDS and self._done:
                self._logged = now
                rate = self._done / (now - self._started)
                print(
                    f"{self._description}: {human_size(self._done)} of {human_size(self._total)}, "
                    f"{human_size(rate)}/s, {max(0, self._total - self._done) / rate:.0f} s left",
                    file=sys.stderr,
                    flush=True,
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

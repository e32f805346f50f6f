"""An output is whole or absent: it is written in a stage, flushed, and then renamed into place.

A stage is a hidden folder beside the output. It holds `lock`, the output so far in `new`, and during
a commit the replaced output in `old`. Whoever holds the lock owns the stage, so one that can be
locked was abandoned. Where the output folder cannot itself be renamed, the stage lies inside it.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from adapterctl.errors import OutputError
from adapterctl.execution.destination import ENTRY_POINTS, STAGE_SUFFIX, Destination


class Stage:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._output = output = destination.path
        self._inside = output.is_dir() and (
            os.path.ismount(output)
            or _is_bind_mount(output)
            or output.samefile(".")
            or not os.access(output.parent, os.W_OK)
            or (output / STAGE_SUFFIX).exists()
        )
        name = (
            output.name
            if len(os.fsencode(output.name)) < 200
            else hashlib.sha256(os.fsencode(output)).hexdigest()
        )
        self._root = output / STAGE_SUFFIX if self._inside else output.with_name(f".{name}{STAGE_SUFFIX}")
        self.folder = self._root / "new"
        """Where the output's files are written."""
        self._old = self._root / "old"
        self._committing = self._root / "committing"
        self._lock = FileLock(self._root / "lock", timeout=0, mode=0o666 & ~_umask())
        self._made: list[Path] = []

    def __enter__(self) -> Stage:
        try:
            with _signals_held():
                self._claim()
                self._recover()
                self._destination.require_free()
                self.folder.mkdir()
        except BaseException:
            if self._lock.is_locked:
                self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with _signals_held():
            try:
                self._recover()
            finally:
                # Unlinking first keeps a waiting run from locking a file that is about to go.
                with contextlib.suppress(OSError):
                    os.unlink(self._lock.lock_file)
                self._lock.release()
            for folder in (self._root, *self._made):
                with contextlib.suppress(OSError):
                    folder.rmdir()

    def commit(self) -> None:
        for folder, _, _ in os.walk(self.folder):
            flush(Path(folder))
        with _signals_held():
            self._destination.require_free()
            if self._destination.is_file:
                (only,) = self.folder.iterdir()
                os.replace(only, self._output)
            elif self._inside:
                self._old.mkdir()
                _move_entries(self._output, self._old, entry_points_last=False)
                self._committing.touch()
                _move_entries(self.folder, self._output, entry_points_last=True)
            else:
                if self._output.exists():
                    os.rename(self._output, self._old)
                os.rename(self.folder, self._output)
            flush(self._root.parent)

    def _claim(self) -> None:
        self._made = [folder for folder in self._root.parents if not folder.exists()]
        self._root.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except (Timeout, FileNotFoundError):
            raise OutputError(
                f"another run is writing {self._destination.label}",
                code="output-busy",
                hint="Wait for it to finish, or write to another path.",
            ) from None

    def _recover(self) -> None:
        """Finish or undo a commit that was cut short, and clear the stage."""
        if self._committing.exists():
            if self.folder.exists():
                _move_entries(self.folder, self._output, entry_points_last=True)
        elif self._old.exists() and self._inside:
            _move_entries(self._old, self._output, entry_points_last=True)
        elif self._old.exists() and self.folder.exists() and not self._output.exists():
            os.rename(self._old, self._output)
        for leftover in (self._old, self.folder):
            if leftover.exists():
                shutil.rmtree(leftover)
        self._committing.unlink(missing_ok=True)


def flush(path: Path) -> None:
    if path.is_dir():
        with contextlib.suppress(OSError):  # Windows and some network file systems cannot flush a folder.
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
    else:
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def _move_entries(source: Path, target: Path, entry_points_last: bool) -> None:
    """Entry points leave first and arrive last, so that no loader finds a part of a model."""
    names = [name for name in os.listdir(source) if name not in (STAGE_SUFFIX, "lost+found")]
    names.sort(
        key=lambda name: (name in ENTRY_POINTS, name.endswith(".index.json")), reverse=not entry_points_last
    )
    for name in names:
        os.rename(source / name, target / name)


def _is_bind_mount(folder: Path) -> bool:
    """`os.path.ismount` misses a folder that is mounted from the same device."""
    try:
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace")
    except OSError:
        return False
    return any(line.split()[4].replace("\\040", " ") == str(folder) for line in mounts.splitlines())


def _umask() -> int:
    mask = os.umask(0o022)
    os.umask(mask)
    return mask


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """Let a commit or a clean-up finish before SIGINT or SIGTERM takes effect."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    numbers = [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) is not None]
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])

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
from collections.abc import Collection
from pathlib import Path

from filelock import FileLock, Timeout

from adapterctl.errors import Code, OutputError
from adapterctl.execution.destination import Destination
from adapterctl.execution.replacing import ENTRY_POINTS, STAGE_SUFFIX, list_entries
from adapterctl.execution.signals import pass_point_of_no_return, signals_held


class Stage:
    def __init__(self, destination: Destination, written: Collection[str]) -> None:
        self._destination, self._written = destination, written
        self._is_committed = False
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
            with signals_held():
                self._claim()
                self._recover()
                self._destination.require_free(self._written)
                self.folder.mkdir()
        except BaseException:
            if self._lock.is_locked:
                self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with signals_held():
            try:
                self._recover()
            except OSError:
                if not self._is_committed:  # Otherwise only a part of the old output is left behind.
                    raise
            finally:
                # Unlinking first keeps a waiting run from locking a file that is about to go.
                with contextlib.suppress(OSError):
                    os.unlink(self._lock.lock_file)
                self._lock.release()
            for folder in (self._root, *self._made):
                with contextlib.suppress(OSError):
                    folder.rmdir()

    def commit(self) -> list[str]:
        """Returns the paths that were replaced."""
        for folder, _, _ in os.walk(self.folder):
            flush(Path(folder))
        pass_point_of_no_return()
        with signals_held():
            replaced = self._destination.require_free(self._written)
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
            self._is_committed = True
            flush(self._root.parent)
        return replaced

    def _claim(self) -> None:
        self._made = [folder for folder in self._root.parents if not folder.exists()]
        self._root.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except (Timeout, FileNotFoundError):
            raise OutputError(
                f"another run is writing {self._destination.label}",
                code=Code.OUTPUT_BUSY,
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
    names = [entry.name for entry in list_entries(source)]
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

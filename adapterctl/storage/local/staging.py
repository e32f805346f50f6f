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
from collections.abc import Iterable, Mapping
from pathlib import Path

from adapterctl.errors import Code, OutputError
from adapterctl.storage.files import close_thread_files
from adapterctl.storage.local.direct import open_local_writer
from adapterctl.storage.output import Stage, Writer, order_for_commit

_STAGE_SUFFIX = ".adapterctl-stage"


def list_entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if entry.name not in (_STAGE_SUFFIX, "lost+found"))


def choose_stage_root(output: Path) -> Path:
    if output.is_dir() and (
        os.path.ismount(output)
        or _is_bind_mount(output)
        or output.samefile(".")
        or not os.access(output.parent, os.W_OK)
        or (output / _STAGE_SUFFIX).exists()
    ):
        return output / _STAGE_SUFFIX
    is_short = len(os.fsencode(output.name)) < 200
    name = output.name if is_short else hashlib.sha256(os.fsencode(output)).hexdigest()
    return output.with_name(f".{name}{_STAGE_SUFFIX}")


class LocalStage(Stage):
    def __init__(self, root: Path, output: Path, label: str, is_file: bool) -> None:
        from filelock import FileLock  # It is slow to import, and commands that only read never need it.

        self._root, self._output, self._label, self._is_file = root, output, label, is_file
        self._inside = root.parent == output
        self._new, self._old = root / "new", root / "old"
        self._committing, self._invitations = root / "committing", root / "invitations"
        self._lock = FileLock(root / "lock", timeout=0, mode=0o666 & ~_read_umask())
        self._made: list[Path] = []
        self._is_committed = False

    def claim(self) -> None:
        self._made = [folder for folder in self._root.parents if not folder.exists()]
        self._root.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except (TimeoutError, FileNotFoundError):
            raise OutputError(
                f"another run is writing {self._label}",
                code=Code.OUTPUT_BUSY,
                hint="Wait for it to finish, or write to another path.",
            ) from None
        self._recover()
        self._new.mkdir()

    def create_files(self, sizes: Mapping[str, int]) -> None:
        for name, size in sizes.items():
            (self._new / name).parent.mkdir(parents=True, exist_ok=True)
            with (self._new / name).open("xb") as file:
                file.truncate(size)

    def invite(self) -> str:
        """A file with a random name: a process that finds it shares this disk."""
        token = self._invitations / os.urandom(16).hex()
        self._invitations.mkdir()
        token.touch()
        return os.path.relpath(token, self._output.parent)

    def open_writer(self) -> Writer:
        return open_local_writer(self._new)

    def flush(self, names: Iterable[str]) -> None:
        for name in names:
            with (self._new / name).open("r+b") as file:
                os.fsync(file.fileno())
        for folder, _, _ in os.walk(self._new):
            _flush_folder(Path(folder))

    def commit(self) -> None:
        close_thread_files()  # Windows renames no folder that holds an open file.
        if self._is_file:
            (only,) = self._new.iterdir()
            os.replace(only, self._output)
        elif self._inside:
            self._old.mkdir()
            _move_entries(self._output, self._old, entry_points_last=False)
            self._committing.touch()
            _move_entries(self._new, self._output, entry_points_last=True)
        else:
            if self._output.exists():
                os.rename(self._output, self._old)
            os.rename(self._new, self._output)
        self._is_committed = True
        _flush_folder(self._root.parent)

    def close(self) -> None:
        if not self._lock.is_locked:
            return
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

    def _recover(self) -> None:
        """Finish or undo a commit that was cut short, and clear the stage."""
        if self._committing.exists():
            if self._new.exists():
                _move_entries(self._new, self._output, entry_points_last=True)
        elif self._old.exists() and self._inside:
            _move_entries(self._old, self._output, entry_points_last=True)
        elif self._old.exists() and self._new.exists() and not self._output.exists():
            os.rename(self._old, self._output)
        for leftover in (self._invitations, self._old, self._new):
            if leftover.exists():
                shutil.rmtree(leftover)
        self._committing.unlink(missing_ok=True)


def _flush_folder(path: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot flush a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _move_entries(source: Path, target: Path, entry_points_last: bool) -> None:
    names = order_for_commit(entry.name for entry in list_entries(source))
    for name in names if entry_points_last else reversed(names):
        os.rename(source / name, target / name)


def _is_bind_mount(folder: Path) -> bool:
    """`os.path.ismount` misses a folder that is mounted from the same device."""
    try:
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace")
    except OSError:
        return False
    return any(line.split()[4].replace("\\040", " ") == str(folder) for line in mounts.splitlines())


def _read_umask() -> int:
    mask = os.umask(0o022)
    os.umask(mask)
    return mask

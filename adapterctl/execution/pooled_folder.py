"""A checkpoint that was saved to each node's own disk, seen by process 0 as one folder."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

from adapterctl.containers.sources import Located, Source, locate
from adapterctl.errors import Code, InputError
from adapterctl.execution.processes import Group, join_group
from adapterctl.storage.files import Folder, InputFile, LocalFile, LocalFolder

Result = TypeVar("Result")

_DEPTH = 2  # As in run/checkpoint-500/global_step500/.


def with_pooled_files(source: Source, distributed: bool, work: Callable[[Source, bool], Result]) -> Result:
    """`work(source, distributed)`, where the processes may each hold only a part of the folder `source`.

    If so, the first does the work alone, and the others send it the byte ranges that it reads.
    """
    own = _OwnPart(source)
    with join_group(distributed) as group, group.serve(read=own.read, verify=own.verify):
        if not group.find_dissenters(lambda: set(own.files)):
            return work(source, distributed)
        listings = group.exchange({name: file.size for name, file in own.files.items()})
        # The first process that holds a file supplies it.
        holders = {
            name: _Holder(process, name, size)
            for process, listing in reversed(list(enumerate(listings)))
            for name, size in listing.items()
        }
        path, step = own.place
        pooled = Located(source, _PooledFolder(path, group, holders), step) if path else source
        return cast(Result, group.broadcast(work(pooled, False) if group.is_first else None))


class _OwnPart:
    """What this process's disk holds of the source."""

    def __init__(self, source: Source) -> None:
        self._source = source

    @functools.cached_property
    def place(self) -> tuple[Path | None, str | None]:
        """The folder, and the step in it."""
        if not os.path.exists(os.path.expanduser(self._source)):
            return None, None
        folder, step = locate(self._source)
        return None if step and folder.has(step) else folder.path, step

    @functools.cached_property
    def files(self) -> dict[str, LocalFile]:
        path, step = self.place
        return {name: LocalFile(path / name) for name in _walk_files(path, _DEPTH, step)} if path else {}

    def read(self, name: str, offset: int, length: int) -> bytes:
        file = self.files[name]
        data = file.read(offset, length)
        if len(data) < length:
            raise InputError(f"{file.label} ends too early", code=Code.TRUNCATED, hint="Copy the file again.")
        return data

    def verify(self, name: str) -> None:
        self.files[name].verify_unchanged()


class _Holder(NamedTuple):
    process: int
    name: str
    size: int


class _PeerFile(InputFile):
    """An input that lies on another process's disk."""

    def __init__(self, path: Path, group: Group, holder: _Holder) -> None:
        self.path, self.label = path, f"{path} (in process {holder.process})"
        self._group, self._holder = group, holder

    @property
    def size(self) -> int:
        return self._holder.size

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = self._group.call(self._holder.process, "read", self._holder.name, offset, len(buffer))

    def verify_unchanged(self) -> None:
        self._group.call(self._holder.process, "verify", self._holder.name)


class _PooledFolder(LocalFolder):
    def __init__(self, path: Path, group: Group, holders: Mapping[str, _Holder]) -> None:
        super().__init__(path)
        self._group, self._holders = group, holders

    def files(self) -> list[str]:
        here = super().files() if self.path.is_dir() else []
        return sorted({*here, *(name for name in self._holders if "/" not in name)})

    def folders(self) -> list[str]:
        here = super().folders() if self.path.is_dir() else []
        return sorted({*here, *(name.partition("/")[0] for name in self._holders if "/" in name)})

    def has(self, name: str) -> bool:
        return name in self._holders or super().has(name)

    def file(self, name: str) -> InputFile:
        holder = self._holders.get(name)
        if holder and holder.process:
            return _PeerFile(self.path / name, self._group, holder)
        return super().file(name)

    def sub(self, name: str) -> Folder:
        prefix = f"{name}/"
        inner = {
            key.removeprefix(prefix): one for key, one in self._holders.items() if key.startswith(prefix)
        }
        return _PooledFolder(self.path / name, self._group, inner)


def _walk_files(folder: Path, depth: int, only: str | None = None) -> Iterator[str]:
    """The files in `folder` and its subfolders, or `only` that subfolder."""
    for entry in sorted(folder.iterdir()) if os.path.isdir(folder) and os.access(folder, os.R_OK) else ():
        if entry.is_file():
            yield entry.name
        elif depth and only in (None, entry.name) and not entry.name.startswith("."):
            yield from (f"{entry.name}/{name}" for name in _walk_files(entry, depth - 1))

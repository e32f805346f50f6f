"""A checkpoint that was saved to each node's own disk, seen by process 0 as one folder."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, cast

from adapterctl.containers.checkpoint import Source
from adapterctl.containers.sources import Located, locate
from adapterctl.execution.destination import Destination
from adapterctl.execution.processes import Group, join_group
from adapterctl.storage.files import Folder, InputFile, LocalFile, LocalFolder, list_level

Result = TypeVar("Result")

_DEPTH = 2  # As in run/checkpoint-500/global_step500/.


def with_pooled_files(
    source: Source, destination: Destination, work: Callable[[Source, Destination], Result]
) -> Result:
    """Run `work`, where the processes may each hold only a part of the folder `source`.

    If so, the first does the work alone, and the others send it the byte ranges that it reads.
    """
    with join_group(destination.distributed) as group:
        path, step = None, None
        if group.size > 1 and os.path.exists(os.path.expanduser(source)):
            folder, step = locate(source)
            path = None if step and folder.has(step) else folder.path
        files = {name: LocalFile(path / name) for name in _walk_files(path, _DEPTH, step)} if path else {}
        with group.serve(use_file=lambda name, method, *arguments: method(files[name], *arguments)):
            listings = group.exchange({name: file.size for name, file in files.items()})
            if all(listing.keys() == files.keys() for listing in listings):
                return work(source, destination)
            if path:
                # The first process that holds a file supplies it.
                peers = {
                    name: _PeerFile(group, process, name, size, path / name)
                    for process, listing in reversed(list(enumerate(listings)))
                    for name, size in listing.items()
                    if name not in files
                }
                source = Located(source, _PooledFolder(path, peers), step)
            alone = replace(destination, distributed=False)
            return cast(Result, group.broadcast(work(source, alone) if group.is_first else None))


class _PeerFile(InputFile):
    """An input that lies on another process's disk."""

    def __init__(self, group: Group, process: int, name: str, size: int, path: Path) -> None:
        self.path, self.label, self.size = path, f"{path} (in process {process})", size
        self._call = functools.partial(group.call, process, "use_file", name)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.require_size(offset + len(buffer))
        buffer[:] = self._call(LocalFile.read, offset, len(buffer))

    def verify_unchanged(self) -> None:
        self._call(LocalFile.verify_unchanged)


class _PooledFolder(LocalFolder):
    def __init__(self, path: Path, peers: Mapping[str, InputFile], prefix: str = "") -> None:
        super().__init__(path)
        self._peers, self._prefix = peers, prefix

    def scan(self) -> Iterable[str]:
        return list_level(self._peers, self._prefix).union(super().scan() if self.path.is_dir() else ())

    def has(self, name: str) -> bool:
        return self._prefix + name in self._peers or super().has(name)

    def file(self, name: str) -> InputFile:
        return self._peers.get(self._prefix + name) or super().file(name)

    def sub(self, name: str) -> Folder:
        return _PooledFolder(self.path / name, self._peers, f"{self._prefix}{name}/")


def _walk_files(folder: Path, depth: int, only: str | None = None) -> Iterator[str]:
    """The files in `folder` and its subfolders, or `only` that subfolder."""
    for entry in sorted(folder.iterdir()) if os.path.isdir(folder) and os.access(folder, os.R_OK) else ():
        if entry.is_file():
            yield entry.name
        elif depth and only in (None, entry.name) and not entry.name.startswith("."):
            yield from (f"{entry.name}/{name}" for name in _walk_files(entry, depth - 1))

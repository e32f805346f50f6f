"""A checkpoint that was saved to each node's own disk, seen by rank 0 as one folder."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar, cast

from adapterctl.containers.opening import Located, Source, locate
from adapterctl.errors import Code, InputError
from adapterctl.execution.distributed.file import Place, RankFile
from adapterctl.execution.distributed.joining import joined
from adapterctl.execution.distributed.processes import Ranks
from adapterctl.storage.files import Folder, InputFile, LocalFile, LocalFolder

Result = TypeVar("Result")

_DEPTH = 2  # As in run/checkpoint-500/global_step500/.


def with_pooled_files(source: Source, distributed: bool, work: Callable[[Source, bool], Result]) -> Result:
    """`work(source, distributed)`, where the ranks may each hold only a part of the folder `source`.

    If so, rank 0 does the work alone, and the others send it the byte ranges that it reads.
    """
    with joined(distributed) as ranks:
        if ranks is None:
            return work(source, False)
        folder, step = locate(source) if os.path.exists(os.path.expanduser(source)) else (None, None)
        path = folder.path if folder and not (step and folder.has(step)) else None
        own = {name: LocalFile(path / name) for name in _names(path, _DEPTH, step)} if path else {}
        with ranks.serving(
            read=lambda name, offset, length: _read(own[name], offset, length),
            verify=lambda name: own[name].verify_unchanged(),
        ):
            listings = ranks.exchange({name: file.size for name, file in own.items()})
            if all(listing.keys() == own.keys() for listing in listings):
                return work(source, True)
            # The lowest rank that holds a file supplies it.
            places = {
                name: Place(rank, name, size)
                for rank, listing in reversed(list(enumerate(listings)))
                for name, size in listing.items()
            }
            pooled = Located(source, _PooledFolder(path, ranks, places), step) if path else source
            return cast(Result, ranks.broadcast(None if ranks.rank else work(pooled, False)))


class _PooledFolder(LocalFolder):
    def __init__(self, path: Path, ranks: Ranks, places: Mapping[str, Place]) -> None:
        super().__init__(path)
        self._ranks, self._places = ranks, places

    def files(self) -> list[str]:
        here = super().files() if self.path.is_dir() else []
        return sorted({*here, *(name for name in self._places if "/" not in name)})

    def folders(self) -> list[str]:
        here = super().folders() if self.path.is_dir() else []
        return sorted({*here, *(name.partition("/")[0] for name in self._places if "/" in name)})

    def has(self, name: str) -> bool:
        return name in self._places or super().has(name)

    def file(self, name: str) -> InputFile:
        place = self._places.get(name)
        return RankFile(self.path / name, self._ranks, place) if place and place.rank else super().file(name)

    def sub(self, name: str) -> Folder:
        prefix = f"{name}/"
        inner = {
            key.removeprefix(prefix): place for key, place in self._places.items() if key.startswith(prefix)
        }
        return _PooledFolder(self.path / name, self._ranks, inner)


def _names(folder: Path, depth: int, only: str | None = None) -> Iterator[str]:
    """The files in `folder` and its subfolders, or `only` that subfolder."""
    for entry in sorted(folder.iterdir()) if os.path.isdir(folder) and os.access(folder, os.R_OK) else ():
        if entry.is_file():
            yield entry.name
        elif depth and only in (None, entry.name) and not entry.name.startswith("."):
            yield from (f"{entry.name}/{name}" for name in _names(entry, depth - 1))


def _read(file: LocalFile, offset: int, length: int) -> bytes:
    data = file.read(offset, length)
    if len(data) < length:
        raise InputError(f"{file.label} ends too early", code=Code.TRUNCATED, hint="Copy the file again.")
    return data

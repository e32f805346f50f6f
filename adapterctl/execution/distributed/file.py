"""An input that lies on another rank's disk."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from adapterctl.execution.distributed.processes import Ranks
from adapterctl.storage.files import LocalFile


class Place(NamedTuple):
    rank: int
    name: str
    size: int


class RankFile(LocalFile):
    """It is read by range and never fetched whole, so it counts as local, but it has no handle."""

    allows_kernel_copy = False

    def __init__(self, path: Path, ranks: Ranks, place: Place) -> None:
        self.path, self.label = path, f"{path} (on rank {place.rank})"
        self._ranks, self._place = ranks, place

    @property
    def size(self) -> int:
        return self._place.size

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = self._ranks.call(self._place.rank, "read", self._place.name, offset, len(buffer))

    def verify_unchanged(self) -> None:
        self._ranks.call(self._place.rank, "verify", self._place.name)

"""What a store provides so that an output in it is whole or absent."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Literal

from adapterctl.storage.files import Folder, InputFile
from adapterctl.storage.names import ENTRY_POINTS

Place = Folder | InputFile


class Writer(ABC):
    """Belongs to one thread, which writes at any position of a stage's files."""

    @abstractmethod
    def write(self, name: str, offset: int, data: bytes | memoryview) -> None:
        """`data` is valid only during the call."""

    def copy(self, name: str, offset: int, source: InputFile, span: range, buffer: memoryview) -> None:
        """Write the bytes at `span` in `source`. `buffer` may be used for that."""
        for start in span[:: len(buffer)]:
            data = buffer[: span.stop - start]
            source.read_into(data, start)
            self.write(name, offset + start - span.start, data)

    def close(self) -> None:  # noqa: B027
        pass


class Stage(ABC):
    """Where an output is written before anyone can see it. The methods are called in this order."""

    is_remote = False
    """Whether writes go over a network, in parts that one process must put together."""

    @abstractmethod
    def claim(self) -> None:
        """Keep other runs out, and clear what an abandoned one has left."""

    @abstractmethod
    def create_files(self, sizes: Mapping[str, int]) -> None: ...

    def invite(self) -> str:
        """What `Output.join_stage` needs in another process."""
        return ""

    @abstractmethod
    def open_writer(self) -> Writer: ...

    @abstractmethod
    def flush(self, names: Iterable[str]) -> None:
        """Make what this process has written to these files survive a crash."""

    @abstractmethod
    def commit(self) -> None:
        """Replace the output. A store that cannot do so in one step follows `order_for_commit`."""

    @abstractmethod
    def close(self) -> None:
        """Remove all that was not committed. This is called even if `claim` has failed."""


class Output(ABC):
    address: str
    """In full, so that it means the same from any working directory."""
    scratch_folder: Path | None = None
    """Where temporary files go, if not into the system's folder."""

    @abstractmethod
    def find_existing(self) -> Literal["file", "folder", "other"] | None:
        """What is at the address now."""

    @abstractmethod
    def open_folder(self) -> Folder:
        """All that a commit would delete, if a folder is at the address."""

    @abstractmethod
    def open_stage(self) -> Stage: ...

    def try_access(self) -> None:  # noqa: B027
        """Raise if writing would be denied, where only trying can tell. Nothing is left behind."""

    def join_stage(self, invitation: str) -> Stage | None:
        """Another process's stage, for writing and flushing only. None if it cannot be reached from here."""
        return None

    def contains_any(self, places: Collection[Place]) -> bool:
        return any(f"{place.label}/".startswith(f"{self.address}/") for place in places)

    def lies_in_any(self, places: Collection[Place]) -> bool:
        """Whether one of `places` is the folder directly around the output."""
        return any(place.label == self.address.rpartition("/")[0] for place in places)

    def count_free_bytes(self) -> int | None:
        return None


def order_for_commit(names: Iterable[str]) -> list[str]:
    """Files arrive in this order and leave in the reverse, so that no loader finds a part of a model."""

    def find_turn(name: str) -> tuple[bool, ...]:
        return name in ENTRY_POINTS, name.rpartition("/")[2] in ENTRY_POINTS, name.endswith(".index.json")

    return sorted(names, key=find_turn)

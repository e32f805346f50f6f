"""A place where bytes live, and what it provides so that an output in it is whole or absent."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from adapterctl.errors import Code, OutputError
from adapterctl.storage.files import Folder, InputFile, Location
from adapterctl.storage.names import ENTRY_POINTS

Place = Folder | InputFile


class Writer(ABC):
    """One thread's means of writing at any position of a stage's files."""

    @abstractmethod
    def write(self, name: str, offset: int, data: bytes | memoryview) -> None:
        """Write `data`, which is valid only during the call."""

    def copy(self, name: str, offset: int, source: InputFile, span: range, buffer: memoryview) -> None:
        """Write the bytes at `span` in `source`. `buffer` may be used for that."""
        for start in span[:: len(buffer)]:
            data = buffer[: span.stop - start]
            source.read_into(data, start)
            self.write(name, offset + start - span.start, data)

    def close(self) -> None:  # noqa: B027
        pass


class Output(ABC):
    """The place of an output, and the stage in which it is written before anyone can see it.

    The methods from `claim` on are called in this order.
    """

    address: str
    """In full, so that it means the same from any working directory."""
    scratch_folder: Path | None = None
    """A folder on the output's disk, if it has one. Temporary files go there."""
    is_remote = False
    """Whether writes go over a network, in parts that one process must put together."""
    is_kept = True
    """Whether `close` leaves what `resume` could take over."""

    @abstractmethod
    def find_existing(self) -> Literal["file", "folder", "link", "other"] | None:
        """What is at the address now."""

    @abstractmethod
    def open_folder(self) -> Folder:
        """The folder at the address, with the entries that an input's listing would hide."""

    def list_left_over(self) -> list[str]:
        """The files that an interrupted commit was deleting or adding, where it cannot be recovered."""
        return []

    def contains_any(self, places: Collection[Place]) -> bool:
        return any(f"{place.label}/".startswith(f"{self.address}/") for place in places)

    def lies_in_any(self, places: Collection[Place]) -> bool:
        """Whether one of `places` is the folder directly around the output."""
        return any(place.label == self.address.rpartition("/")[0] for place in places)

    @abstractmethod
    def claim(self) -> None:
        """Raise if writing is denied. Where a lock is free to hold, take it and clear an abandoned run."""

    def resume(self, key: str, sizes: Mapping[str, int]) -> list[Any]:
        """Take over the files of an interrupted run of the job `key`, and return all that it recorded.

        If there is none, or its files are damaged, what was left is cleared, and `create_files` comes next.
        """
        return []

    def holds(self, name: str, span: range) -> bool:
        """Whether bytes that the interrupted run recorded as written have arrived."""
        return True

    @abstractmethod
    def create_files(self, sizes: Mapping[str, int]) -> None: ...

    def invite(self) -> Any:
        """What `join` needs in another process."""
        return ""

    def join(self, invitation: Any) -> bool:
        """Enter another process's stage, for writing and flushing only, if it can be reached from here."""
        return False

    @abstractmethod
    def open_writer(self) -> Writer: ...

    def record(self, key: str, entries: list[Any], names: Iterable[str]) -> None:  # noqa: B027
        """Keep `entries` for `resume`, once what was written to the files `names` is safe."""

    @abstractmethod
    def flush(self, names: Iterable[str]) -> None:
        """Make what this process has written to these files survive a crash."""

    def lock(self) -> None:  # noqa: B027
        """Keep other runs from changing the output until `close`, unless `claim` has done so."""

    @abstractmethod
    def commit(self, replaced: Collection[str]) -> None:
        """Put the new files in the place of those `replaced`, and delete no other.

        A store that cannot do so in one step follows `order_for_commit`.
        """

    @abstractmethod
    def close(self) -> None:
        """Remove all that was not committed, unless it `is_kept`. It follows a failed `claim` too."""


def explain_busy(label: str) -> OutputError:
    return OutputError(
        f"another run is writing {label}",
        code=Code.OUTPUT_BUSY,
        hint="Wait for it to finish, or write to another path.",
    )


def order_for_commit(names: Iterable[str]) -> list[str]:
    """Sort files into the order of arrival, so that no loader finds half a model. They leave in reverse."""

    def find_turn(name: str) -> tuple[bool, ...]:
        return name in ENTRY_POINTS, name.rpartition("/")[2] in ENTRY_POINTS, name.endswith(".index.json")

    return sorted(names, key=find_turn)


class Store(ABC):
    schemes: tuple[str, ...] = ()
    """What its addresses start with, such as `s3` for `s3://bucket/model`."""

    @abstractmethod
    def find(self, address: str, revision: str | None) -> Location:
        """Find what is at `address`, or raise an InputError."""

    def open_output(self, address: str, is_file: bool) -> Output:
        raise OutputError(f"{address} is in a place that can only be read", hint="Write to a local folder.")

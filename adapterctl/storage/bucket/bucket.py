"""What is asked of a bucket, whichever service keeps it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any, NamedTuple

from adapterctl.errors import Code, InputError, OutputError
from adapterctl.storage.files import explain_change

ATTEMPTS = 6
STAGED_SUFFIX = ".adapterctl-part"
"""Of an object that waits to be renamed. Listings of inputs and outputs leave it out."""


class Entry(NamedTuple):
    key: str
    size: int
    etag: str


class Bucket(ABC):
    def __init__(self, scheme: str, name: str, is_output: bool) -> None:
        self.scheme, self.name = scheme, name
        self._error_type = OutputError if is_output else InputError

    def spell(self, key: str) -> str:
        return f"{self.scheme}://{self.name}/{key}".rstrip("/")

    @abstractmethod
    def list_level(self, folder: str) -> tuple[list[Entry], list[str]]:
        """The objects directly in `folder`, and the keys of its subfolders. No key ends in `/`."""

    @abstractmethod
    def list_all(self, prefix: str) -> list[Entry]:
        """The objects whose keys start with `prefix`. They may be of one level, unless it names a folder."""

    @abstractmethod
    def read(self, entry: Entry, span: range) -> Generator[bytes, None, None]:
        """As `RangedFile.request`, from that version of the object."""

    @abstractmethod
    def fetch_etag(self, key: str) -> str: ...

    @abstractmethod
    def fetch_small(self, key: str) -> tuple[bytes, Any]:
        """A whole object and its version, which is None if there is no such object."""

    @abstractmethod
    def put_if(self, key: str, data: bytes, version: Any) -> Any:
        """Write an object if it still has `version`. Returns its new version, or None if it had another."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """It is no error if the object is gone already."""

    def delete_version(self, entry: Entry) -> bool:
        """Delete an object, unless the service can tell that it is another by now, or will not say."""
        self.delete(entry.key)
        return True

    def require_version(self, entry: Entry, etag: str) -> None:
        if etag.strip('"') != entry.etag.strip('"'):
            raise explain_change(self.spell(entry.key))


def explain_lost_upload(label: str) -> OutputError:
    return OutputError(
        f"the upload of {label} was cancelled, probably by another run to the same output",
        code=Code.OUTPUT_BUSY,
        hint="Let that run finish, or write to another path.",
    )

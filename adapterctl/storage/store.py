"""A place where bytes live: this machine's disks, the Hub, a bucket."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple, Self

from adapterctl.errors import Code, InputError, OutputError
from adapterctl.storage.files import Folder, InputFile, is_listed
from adapterctl.storage.output import Output


class Found(NamedTuple):
    folder: Folder
    file: str | None = None
    """The name in `folder`, if the address is that of a file."""


class Store(ABC):
    schemes: tuple[str, ...] = ()
    """What its addresses start with, such as `s3` for `s3://bucket/model`."""

    @abstractmethod
    def find(self, address: str, revision: str | None) -> Found:
        """Raises an InputError if nothing is there."""

    def open_output(self, address: str, is_file: bool) -> Output:
        raise OutputError(f"{address} is in a place that can only be read", hint="Write to a local folder.")


class ListedFolder(Folder):
    """A folder of a store that lists all its files at once. A subclass adds only `open_file`."""

    def __init__(self, label: str, paths: Iterable[str]) -> None:
        self.label, self._prefix = label, ""
        self._paths = {path for path in paths if all(map(is_listed, path.split("/")))}
        self._opened: dict[str, InputFile] = {}
        self._parent: Folder | None = None

    @abstractmethod
    def open_file(self, path: str) -> InputFile:
        """`path` is one of those that the topmost folder was given."""

    @property
    def parent(self) -> Folder | None:
        return self._parent

    def files(self) -> list[str]:
        return sorted(path for path in self._paths if "/" not in path)

    def folders(self) -> list[str]:
        return sorted({path.partition("/")[0] for path in self._paths if "/" in path})

    def has(self, name: str) -> bool:
        return name in self._paths

    def file(self, name: str) -> InputFile:
        path = self._prefix + name
        if name not in self._paths:
            raise InputError(f"{self.label} has no file {name}", code=Code.NOT_FOUND, hint="Check the path.")
        if path not in self._opened:
            self._opened[path] = self.open_file(path)
        return self._opened[path]

    def sub(self, name: str) -> Self:
        first, _, rest = name.partition("/")
        inner = copy.copy(self)
        inner.label, inner._prefix, inner._parent = f"{self.label}/{first}", f"{self._prefix}{first}/", self
        inner._paths = {path.partition("/")[2] for path in self._paths if path.startswith(f"{first}/")}
        return inner.sub(rest) if rest else inner

    def find(self, path: str) -> Found:
        """A file or a folder at any depth. An empty path is this folder."""
        if not path:
            return Found(self)
        parent, _, name = path.rpartition("/")
        around = self.sub(parent) if parent else self
        if around.has(name):
            return Found(around, name)
        if name not in around.folders():
            raise InputError(
                f"{self.label} has no file or folder {path}",
                code=Code.NOT_FOUND,
                details=[*around.files(), *around.folders()],
                hint="Check the path and --revision.",
            )
        return Found(around.sub(name))

"""Paths on this machine, as inputs and as outputs."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from adapterctl.storage.files import Folder, LocalFolder
from adapterctl.storage.local.staging import LocalStage, choose_stage_root, list_entries
from adapterctl.storage.output import Output, Place, Stage
from adapterctl.storage.store import Found, Store


class LocalStore(Store):
    def find(self, address: str, revision: str | None) -> Found:
        path = Path(os.path.expanduser(address))
        return Found(LocalFolder(path)) if os.path.isdir(path) else Found(LocalFolder(path.parent), path.name)

    def open_output(self, address: str, is_file: bool) -> Output:
        return _LocalOutput(address, is_file)


class _LocalOutput(Output):
    scratch_folder: Path

    def __init__(self, label: str, is_file: bool) -> None:
        self.address = os.path.realpath(os.path.expanduser(label))
        self._path, self._label, self._is_file = Path(self.address), label, is_file
        # On the output's disk, because the system's temporary folder may itself be memory.
        self.scratch_folder = next(filter(os.path.isdir, (self._path, *self._path.parents)))

    def find_existing(self) -> Literal["file", "folder", "link", "other"] | None:
        # A link may lead to a folder that is still to be filled, as on another disk.
        if Path(os.path.expanduser(self._label)).is_symlink() and (
            self._is_file or (self._path.is_dir() and list_entries(self._path))
        ):
            return "link"
        if self._path.is_dir():
            return "folder"
        if self._path.is_file():
            return "file"
        return "other" if self._path.exists() else None

    def open_folder(self) -> Folder:
        return _ReplacedFolder(self._path, is_top=True)

    def open_stage(self) -> Stage:
        return LocalStage(choose_stage_root(self._path), self._path, self._label, self._is_file)

    def join_stage(self, invitation: str) -> Stage | None:
        token = self._path.parent / invitation
        if not os.path.exists(token):
            return None
        return LocalStage(token.parent.parent, self._path, self._label, self._is_file)

    def contains_any(self, places: Collection[Place]) -> bool:
        around = {folder for path in _resolve_paths(places) for folder in (path, *path.parents)}
        # Comparing files, not names, also catches bind mounts and file systems that ignore case.
        return self._path.exists() and any(path.exists() and path.samefile(self._path) for path in around)

    def lies_in_any(self, places: Collection[Place]) -> bool:
        return self._path.parent in _resolve_paths(places)

    def count_free_bytes(self) -> int:
        return shutil.disk_usage(self.scratch_folder).free


class _ReplacedFolder(LocalFolder):
    """Hides nothing but the stage. A link to a folder is deleted as a file is, so it counts as one."""

    def __init__(self, path: Path, is_top: bool = False) -> None:
        super().__init__(path)
        self._entries = list_entries(path) if is_top else sorted(path.iterdir())

    def files(self) -> list[str]:
        return sorted({entry.name for entry in self._entries}.difference(self.folders()))

    def folders(self) -> list[str]:
        return [entry.name for entry in self._entries if entry.is_dir() and not entry.is_symlink()]

    def sub(self, name: str) -> Folder:
        return _ReplacedFolder(self.path / name)


def _resolve_paths(places: Collection[Place]) -> set[Path]:
    """With the folders in which links lie: replacing one of those would take an input's name away."""
    paths = {place.path for place in places if place.path}
    around_links = {path.absolute().parent for path in paths if path.is_symlink()}
    return {path.resolve() for path in paths | around_links}

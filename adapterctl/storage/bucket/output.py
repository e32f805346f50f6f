"""An output in a bucket: the keys under one prefix, or a single key."""

from __future__ import annotations

import contextlib
import json
from abc import abstractmethod
from collections.abc import Iterable
from typing import Generic, Literal, TypeVar

from adapterctl.storage.bucket.bucket import STAGED_SUFFIX, Bucket
from adapterctl.storage.bucket.folder import BucketFolder
from adapterctl.storage.bucket.parts import PartWriter, Upload
from adapterctl.storage.files import Folder
from adapterctl.storage.output import Output, Stage, Writer, order_for_commit

_Bucket = TypeVar("_Bucket", bound=Bucket)


class BucketOutput(Output, Generic[_Bucket]):
    def __init__(self, bucket: _Bucket, key: str, is_file: bool) -> None:
        self.bucket, self.key, self.is_file = bucket, key, is_file
        self.address = bucket.spell(key)
        self.prefix = key if is_file or not key else f"{key}/"

    def find_existing(self) -> Literal["file", "folder"] | None:
        if self.open_folder().list_entries():
            return "folder"
        # A folder's sibling is not looked at, since the credentials may reach no further than its prefix.
        return "file" if self.is_file and self.list_objects() else None

    def list_objects(self) -> list[str]:
        """What a commit replaces, by the rest of each key after `prefix`."""
        keys = (entry.key for entry in self.bucket.list_all(self.prefix))
        names = [key.removeprefix(self.prefix) for key in keys if not key.endswith(("/", STAGED_SUFFIX))]
        return [name for name in names if not name] if self.is_file else names

    def delete_old_objects(self) -> None:
        if not self.is_file:  # One object is replaced in one step.
            for name in reversed(order_for_commit(self.list_objects())):
                self.bucket.delete(self.prefix + name)

    def find_key(self, name: str) -> str:
        return self.key if self.is_file else self.prefix + name

    def open_folder(self) -> Folder:
        return BucketFolder(self.bucket, self.key)

    def open_stage(self) -> Stage:
        return self.make_stage({})

    def try_access(self) -> None:
        with contextlib.closing(self.open_stage()) as stage:
            stage.claim()

    def join_stage(self, invitation: str) -> Stage | None:
        address, _, uploads = invitation.rpartition("\n")
        if address != self.address:
            return None
        return self.make_stage({name: Upload(*fields) for name, fields in json.loads(uploads).items()})

    @abstractmethod
    def make_stage(self, uploads: dict[str, Upload]) -> Stage: ...


class BucketStage(Stage, Generic[_Bucket]):
    is_remote = True

    def __init__(self, output: BucketOutput[_Bucket], uploads: dict[str, Upload], writer: PartWriter) -> None:
        self._output, self._bucket, self._uploads, self._writer = output, output.bucket, uploads, writer

    def invite(self) -> str:
        return f"{self._output.address}\n{json.dumps(self._uploads)}"

    def open_writer(self) -> Writer:
        return self._writer

    def flush(self, names: Iterable[str]) -> None:
        self._writer.require_all_sent()

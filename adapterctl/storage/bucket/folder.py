"""The keys under a prefix as a folder. Each object is pinned to the version that was listed."""

from __future__ import annotations

import functools
from collections.abc import Generator, Mapping

from adapterctl.errors import Code, InputError
from adapterctl.storage.bucket.bucket import STAGED_SUFFIX, Bucket, Entry
from adapterctl.storage.files import Folder, InputFile, is_listed, stays_inside
from adapterctl.storage.ranged import RangedFile
from adapterctl.storage.store import ListedFolder


class BucketFolder(Folder):
    """Lists one level when it is first asked, since a bucket may hold millions of keys."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self._key, self.label = bucket, key, bucket.spell(key)
        self._prefix = f"{key}/" if key else ""
        self._subfolders: dict[str, BucketFolder] = {}

    @functools.cached_property
    def _listing(self) -> tuple[dict[str, InputFile], list[str]]:
        entries, inner = self._bucket.list_level(self._key)
        start = len(self._prefix)
        files: dict[str, InputFile] = {entry.key[start:]: _Object(self._bucket, entry) for entry in entries}
        return files, [key[start:] for key in inner]

    @property
    def parent(self) -> Folder | None:
        return BucketFolder(self._bucket, self._key.rpartition("/")[0]) if self._key else None

    def files(self) -> list[str]:
        return sorted(filter(_is_usable, self._listing[0]))

    def folders(self) -> list[str]:
        return sorted(filter(_is_usable, self._listing[1]))

    def has(self, name: str) -> bool:
        first, _, rest = name.partition("/")
        return self.sub(first).has(rest) if rest else name in self._listing[0]

    def file(self, name: str) -> InputFile:
        if not self.has(name):
            raise InputError(f"{self.label} has no file {name}", code=Code.NOT_FOUND, hint="Check the path.")
        first, _, rest = name.partition("/")
        return self.sub(first).file(rest) if rest else self._listing[0][name]

    def sub(self, name: str) -> Folder:
        first, _, rest = name.partition("/")
        inner = self._subfolders.setdefault(first, BucketFolder(self._bucket, self._prefix + first))
        return inner.sub(rest) if rest else inner


def _is_usable(name: str) -> bool:
    """Consoles mark a folder with an object that has no name, and a key may hold `..`."""
    return is_listed(name) and stays_inside(name) and not name.endswith(STAGED_SUFFIX)


class ReplacedFolder(ListedFolder):
    """Hides no key, however odd: `a//b` lies in a subfolder that has no name."""

    def __init__(self, bucket: Bucket, key: str, entries: Mapping[str, Entry]) -> None:
        super().__init__(bucket.spell(key), ())
        self._bucket, self._entries, self._paths = bucket, entries, set(entries)

    def open_file(self, path: str) -> InputFile:
        return _Object(self._bucket, self._entries[path])


class _Object(RangedFile):
    def __init__(self, bucket: Bucket, entry: Entry) -> None:
        self._bucket, self._entry, self.label = bucket, entry, bucket.spell(entry.key)

    @property
    def size(self) -> int:
        return self._entry.size

    def request(self, span: range) -> Generator[bytes, None, None]:
        return self._bucket.read(self._entry, span)

    def explain_broken_replies(self) -> InputError:
        return InputError(
            f"the connection keeps breaking while {self.label} is read",
            code=Code.BUCKET_UNREACHABLE,
            hint="Check the connection, then try again.",
        )

    def verify_unchanged(self) -> None:
        self._bucket.require_version(self._entry, self._bucket.fetch_etag(self._entry.key))

"""The keys under a prefix as a folder. Each object is pinned to the version that was listed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Generator

from adapterctl.errors import Code, InputError
from adapterctl.storage.bucket.client import Bucket, explain_change
from adapterctl.storage.files import Folder, InputFile, is_listed, stays_inside
from adapterctl.storage.ranged import CHUNK_BYTES, RangedFile


def open_folder(bucket_name: str, key: str) -> Folder:
    return BucketFolder(Bucket(bucket_name, is_output=False), key)


class BucketFolder(Folder):
    """Lists one level when it is first asked, since a bucket may hold millions of keys."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self._key, self.label = bucket, key, bucket.spell(key)
        self._prefix = f"{key}/" if key else ""
        self._subfolders: dict[str, BucketFolder] = {}

    @functools.cached_property
    def _listing(self) -> tuple[dict[str, InputFile], list[str]]:
        pages = self._bucket.list_pages("list_objects_v2", self._key, Prefix=self._prefix, Delimiter="/")
        start = len(self._prefix)
        files: dict[str, InputFile] = {
            entry["Key"][start:]: _Object(self._bucket, entry["Key"], entry["Size"], entry["ETag"])
            for page in pages
            for entry in page.get("Contents", ())
        }
        return files, [
            entry["Prefix"][start:-1] for page in pages for entry in page.get("CommonPrefixes", ())
        ]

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
    return is_listed(name) and stays_inside(name)


class _Object(RangedFile):
    def __init__(self, bucket: Bucket, key: str, size: int, etag: str) -> None:
        self._bucket, self._key, self._size, self._etag = bucket, key, size, etag
        self.label = bucket.spell(key)

    @property
    def size(self) -> int:
        return self._size

    def request(self, span: range) -> Generator[bytes, None, None]:
        from botocore.exceptions import BotoCoreError
        from urllib3.exceptions import HTTPError

        wanted = f"{span.start}-{span.stop - 1}"
        reply = self._bucket.call("get_object", self._key, Range=f"bytes={wanted}", IfMatch=self._etag)
        with contextlib.closing(reply["Body"]) as body:
            self._require_version(reply["ETag"])  # Not every server honours If-Match.
            if reply["ContentLength"] != len(span):
                raise InputError(
                    f"the server of {self.label} did not send the bytes {wanted} that were asked for",
                    code=Code.BUCKET_UNREACHABLE,
                    hint="It must support ranges. Otherwise, download the file and name that copy.",
                )
            with contextlib.suppress(BotoCoreError, HTTPError):
                yield from body.iter_chunks(CHUNK_BYTES)

    def explain_broken_replies(self) -> InputError:
        return InputError(
            f"the connection keeps breaking while {self.label} is read",
            code=Code.BUCKET_UNREACHABLE,
            hint="Check the connection, then try again.",
        )

    def verify_unchanged(self) -> None:
        self._require_version(self._bucket.call("head_object", self._key)["ETag"])

    def _require_version(self, etag: str) -> None:
        if etag.strip('"') != self._etag.strip('"'):
            raise explain_change(self.label)

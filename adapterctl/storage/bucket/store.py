"""Addresses of the form `scheme://bucket/path`."""

from __future__ import annotations

import re

from adapterctl.errors import Code, InputError, UsageError
from adapterctl.storage.bucket.folder import BucketFolder
from adapterctl.storage.bucket.obstore_client import ObstoreBucket
from adapterctl.storage.bucket.obstore_stage import ObstoreOutput
from adapterctl.storage.bucket.s3_client import S3Bucket
from adapterctl.storage.bucket.s3_stage import S3Output
from adapterctl.storage.files import Folder
from adapterctl.storage.output import Output
from adapterctl.storage.store import Found, Store

_ADDRESS = re.compile(r"(\w+)://([\w.-]+)((?:/(?!\.\.?(?:/|$))[^/?]+)*)/*")


class S3Store(Store):
    schemes = ("s3",)

    def find(self, address: str, revision: str | None) -> Found:
        _, name, key = _split_address(address)
        return _find_in(BucketFolder(S3Bucket(name, is_output=False), key))

    def open_output(self, address: str, is_file: bool) -> Output:
        _, name, key = _split_address(address)
        return S3Output(S3Bucket(name, is_output=True), key, is_file)


class ObstoreStore(Store):
    """One spelling for each service, or an output could be an input under another name."""

    schemes = ("gs", "az")

    def find(self, address: str, revision: str | None) -> Found:
        scheme, name, key = _split_address(address)
        return _find_in(BucketFolder(ObstoreBucket(scheme, name, is_output=False), key))

    def open_output(self, address: str, is_file: bool) -> Output:
        scheme, name, key = _split_address(address)
        return ObstoreOutput(ObstoreBucket(scheme, name, is_output=True), key, is_file)


def _find_in(folder: Folder) -> Found:
    if folder.list_entries() or (around := folder.parent) is None:
        return Found(folder)
    if around.has(folder.name):
        return Found(around, folder.name)
    raise InputError(f"{folder.label} does not exist", code=Code.NOT_FOUND, hint="Check the path.")


def _split_address(address: str) -> tuple[str, str, str]:
    if found := _ADDRESS.fullmatch(address):
        return found[1], found[2], found[3].removeprefix("/")
    form = f"{address.partition('://')[0]}://BUCKET/PATH"
    raise UsageError(  # The address is not quoted, as it may hold a credential.
        f"an address must be {form}, with no credentials, query, `..` or empty name in it",
        hint="Give credentials in the environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
    )

"""Addresses of the form `s3://bucket/path`."""

from __future__ import annotations

import re

from adapterctl.errors import Code, InputError, UsageError
from adapterctl.storage.output import Output
from adapterctl.storage.store import Found, Store

_ADDRESS = re.compile(r"s3://([\w.-]+)((?:/(?!\.\.?(?:/|$))[^/?]+)*)/*")


class BucketStore(Store):
    """Its modules are imported at the first address, so that local commands start no later."""

    schemes = ("s3",)

    def find(self, address: str, revision: str | None) -> Found:
        from adapterctl.storage.bucket.folder import open_folder

        folder = open_folder(*_split_address(address))
        if folder.list_entries() or (around := folder.parent) is None:
            return Found(folder)
        if around.has(folder.name):
            return Found(around, folder.name)
        raise InputError(f"{folder.label} does not exist", code=Code.NOT_FOUND, hint="Check the path.")

    def open_output(self, address: str, is_file: bool) -> Output:
        from adapterctl.storage.bucket.staging import BucketOutput

        return BucketOutput(*_split_address(address), is_file)


def _split_address(address: str) -> tuple[str, str]:
    if found := _ADDRESS.fullmatch(address):
        return found[1], found[2].removeprefix("/")
    raise UsageError(  # The address is not quoted, as it may hold a credential.
        "an s3:// address must be s3://BUCKET/PATH, with no credentials, query, `..` or empty name in it",
        hint="Give credentials as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
    )

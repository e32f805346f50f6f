"""Which store an address belongs to. Hub ids are told here, without importing huggingface_hub."""

import contextlib
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from adapterctl.errors import Code, InputError, OutputError, UsageError
from adapterctl.storage.bucket import BucketStore
from adapterctl.storage.files import InputFile, Location, explain_input
from adapterctl.storage.local import LocalStore
from adapterctl.storage.obstore import ObstoreBucket, ObstoreOutput
from adapterctl.storage.s3 import S3Bucket, S3Output
from adapterctl.storage.store import Output, Store

_HUB_PATH = re.compile(r"\w[\w.-]*(/\w[\w.-]*(/.*)?)?", re.ASCII)
_streams: ContextVar[bool] = ContextVar("streams", default=False)


@contextlib.contextmanager
def stream_from_hub(enabled: bool) -> Iterator[None]:
    """Have the repositories that are opened inside the block add no file to the cache."""
    token = _streams.set(enabled)
    try:
        yield
    finally:
        _streams.reset(token)


def may_be_on_hub(address: str, file_suffixes: tuple[str, ...]) -> bool:
    """Whether an address could be a Hub id. A longer path that starts in a local folder is a mistyped one."""
    parts = address.split("/")
    if not _HUB_PATH.fullmatch(address) or (len(parts) > 2 and os.path.isdir(parts[0])):
        return False
    return not "/".join(parts[:2]).lower().endswith(file_suffixes)


_SCHEME = re.compile(r"([A-Za-z][\w+.-]+)://")
_SCHEME_HINT = "Name a local path, or a bucket as s3://, gs:// or az://BUCKET/PATH."
_BY_SCHEME: dict[str, Store] = {}


def register(store: Store) -> None:
    _BY_SCHEME.update(dict.fromkeys(store.schemes, store))


# One spelling for each service, or an output could be an input under another name.
register(BucketStore(S3Bucket, S3Output, ("s3",)))
register(BucketStore(ObstoreBucket, ObstoreOutput, ("gs", "az")))


def find_input(address: str, revision: str | None, file_suffixes: tuple[str, ...]) -> Location:
    """Find an input. A local path wins over a Hub id, and a name with one of `file_suffixes` is never one."""
    if store := _find_by_scheme(address):
        return store.find(address, revision)
    if address and os.path.lexists(Path(os.path.expanduser(address))):
        return LocalStore().find(address, revision)
    if scheme := _SCHEME.match(address):  # The rest is not quoted, as it may hold a credential.
        raise InputError(
            f"addresses that start with {scheme[0]} cannot be read",
            code=Code.NOT_FOUND,
            hint=f"{_SCHEME_HINT} A model on the Hub is named as ORG/NAME.",
        )
    if may_be_on_hub(address, file_suffixes):
        from adapterctl.storage.hub import open_repository  # It imports huggingface_hub.

        parts = address.split("/")
        repository = open_repository("/".join(parts[:2]), revision, _streams.get())
        return repository.find("/".join(parts[2:]).rstrip("/"))
    raise explain_input(Code.NOT_FOUND, f"{address or 'an empty path'} does not exist")


def find_in_store_of(output: str, address: str) -> Location | None:
    """What is at `address`, if that is in the same bucket as `output`, or both are local. No Hub is asked."""
    store = _find_by_scheme(output)
    if store is None:
        return LocalStore().find(address, None) if os.path.exists(os.path.expanduser(address)) else None
    try:
        return store.find(address, None) if address.split("/")[:3] == output.split("/")[:3] else None
    except (InputError, UsageError) as error:
        if error.code == Code.BUCKET_UNREACHABLE:
            raise
        return None


def open_file(address: str, usual_name: str | None = None) -> InputFile:
    """A file of settings, which is never on the Hub. If `address` is a folder, its file `usual_name`."""
    folder, name = (_find_by_scheme(address) or LocalStore()).find(address, None)
    if name := name or usual_name:
        return folder.file(name)
    raise InputError(f"{address} is a folder, not a file", hint="Name a file in it.")


def open_output(address: str, is_file: bool) -> Output:
    store = _find_by_scheme(address)
    if store is None and (scheme := _SCHEME.match(address)):
        raise OutputError(f"addresses that start with {scheme[0]} cannot be written", hint=_SCHEME_HINT)
    return (store or LocalStore()).open_output(address, is_file)


def _find_by_scheme(address: str) -> Store | None:
    scheme, separator, _ = address.partition("://")
    return _BY_SCHEME.get(scheme) if separator else None

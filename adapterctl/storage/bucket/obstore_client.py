"""Requests to a bucket of Google's or Azure's. obstore finds the credentials, signs and retries."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from adapterctl.errors import Code, missing_extra
from adapterctl.storage.bucket.bucket import ATTEMPTS, Bucket, Entry
from adapterctl.storage.files import explain_change
from adapterctl.storage.ranged import CHUNK_BYTES

_HINT = "Check the bucket's name, the connection, and the GOOGLE_* or AZURE_* variables with the credentials."


class ObstoreBucket(Bucket):
    def __init__(self, scheme: str, name: str, is_output: bool) -> None:
        if importlib.util.find_spec("obstore") is None:
            raise missing_extra("obstore", f"an address that starts with {scheme}://")
        from obstore.store import from_url

        super().__init__(scheme, name, is_output)
        with self.explain_errors("opened", ""):
            self.store: Any = from_url(
                self.spell(""),
                # The timeout covers a whole tensor. Plain HTTP happens only if the user's endpoint says so.
                client_options={"timeout": "10m", "allow_http": True},
                retry_config={"max_retries": ATTEMPTS - 1},
            )

    def list_level(self, folder: str) -> tuple[list[Entry], list[str]]:
        with self.explain_errors("listed", folder):
            level = self.store.list_with_delimiter(folder or None)
        return _make_entries(level["objects"]), list(level["common_prefixes"])

    def list_all(self, prefix: str) -> list[Entry]:
        folder, _, start = prefix.rpartition("/")
        if start:  # obstore lists whole folders only.
            return [entry for entry in self.list_level(folder)[0] if entry.key.startswith(prefix)]
        with self.explain_errors("listed", folder):
            return _make_entries(self.store.list(folder or None).collect())

    def read(self, entry: Entry, span: range) -> Generator[bytes, None, None]:
        from obstore.exceptions import GenericError

        with self.explain_errors("read", entry.key):
            reply = self.store.get(entry.key, options={"range": (span.start, span.stop)})
        self.require_version(entry, reply.meta["e_tag"])
        with contextlib.suppress(GenericError):
            yield from reply.stream(CHUNK_BYTES)

    def fetch_etag(self, key: str) -> str:
        with self.explain_errors("read", key):
            return str(self.store.head(key)["e_tag"])

    def fetch_small(self, key: str) -> tuple[bytes, Any]:
        with self.explain_errors("read", key), contextlib.suppress(FileNotFoundError):
            reply = self.store.get(key)
            version = _take_version(reply.meta)
            return bytes(reply.bytes()), version
        return b"", None

    def put_if(self, key: str, data: bytes, version: Any) -> Any:
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        conflicts = (AlreadyExistsError, PreconditionError, FileNotFoundError)
        with self.explain_errors("written", key), contextlib.suppress(*conflicts):
            return _take_version(self.store.put(key, data, mode=version or "create"))
        return None

    def delete(self, key: str) -> None:
        with self.explain_errors("deleted", key), contextlib.suppress(FileNotFoundError):
            self.store.delete(key)

    @contextlib.contextmanager
    def explain_errors(self, done: str, key: str) -> Iterator[None]:
        """The library's texts are left out, as they quote the request's URL, which may hold a credential."""
        from obstore import exceptions

        label = self.spell(key)
        try:
            yield
        except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError):
            raise self._error_type(
                f"{label} may not be {done} with these credentials",
                code=Code.BUCKET_DENIED,
                hint="They must allow listing and reading, and for an output also creating and deleting.",
            ) from None
        except (exceptions.BaseError, OSError, ValueError) as error:
            if isinstance(error, FileNotFoundError) and done == "read":
                raise explain_change(label) from None
            raise self._error_type(
                f"{label} cannot be {done}", code=Code.BUCKET_UNREACHABLE, hint=_HINT
            ) from None


def _take_version(fields: Any) -> dict[str, str]:
    """Azure's conditions go by the ETag, and Google's by the version."""
    return {name: fields[name] for name in ("e_tag", "version") if fields.get(name)}


def _make_entries(objects: Iterable[Any]) -> list[Entry]:
    return [Entry(one["path"], one["size"], one["e_tag"]) for one in objects]

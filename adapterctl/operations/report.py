"""What every command returns, and `--json` prints."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

from adapterctl.errors import Code, InputError
from adapterctl.execution.distributed.joining import joined
from adapterctl.storage.files import close_thread_files

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(kw_only=True)
class Report:
    notes: list[str] = field(default_factory=list)
    """What was assumed or decided on the way."""
    warnings: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """False when `check` or `diff` found something."""
        return True

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values. NaN and infinity, which JSON lacks, become null."""
        values: dict[str, Any] = _plain(self)
        return values


@dataclass(kw_only=True)
class WriteReport(Report):
    output: str = ""
    dry_run: bool = False
    files: list[str] = field(default_factory=list)
    bytes_written: int = 0
    """After a dry run, the bytes that would be."""
    replaced_paths: list[str] = field(default_factory=list)
    """The paths that `--force` deleted or overwrote; after a dry run, those that it would."""
    copied_files: list[str] = field(default_factory=list)
    """The output's files that come from beside an input's weights."""
    left_out_files: dict[str, str] = field(default_factory=dict)
    """Each other file or folder there, with the reason. Those of a further input start with its path."""
    left_out_header: dict[str, str] = field(default_factory=dict)
    """Each entry of an input's safetensors header that the output lacks, with the reason."""


def operation(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A command's function closes its files, raises our errors, and fails on all ranks together."""

    @functools.wraps(function)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with joined(bool(kwargs.get("distributed"))), reading_files():
            return function(*args, **kwargs)

    return guarded


@contextlib.contextmanager
def reading_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{error.filename or 'an input'} cannot be read: {error.strerror or error}",
            code=Code.UNREADABLE,
            hint="Check the path and its permissions.",
        ) from error
    finally:
        close_thread_files()


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Code):
        return value.value
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value

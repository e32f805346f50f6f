"""The file of `--report`, which is whole or absent."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from adapterctl.errors import Code, OutputError
from adapterctl.storage.files import LocalFile, write_whole
from adapterctl.storage.text import read_report


def check_report_file(path: Path, inputs: Iterable[str] = ()) -> None:
    """Only an earlier report or an empty file may be overwritten, and neither if it is an input."""
    try:
        is_report = path.is_file() and read_report(LocalFile(path)) is not None
        if path.is_file() and any(_belongs_to(path, name, is_report) for name in inputs):
            raise OutputError(
                f"the report {path} would replace an input",
                code=Code.OUTPUT_IS_INPUT,
                hint="Name another file.",
            )
        if path.is_dir() or (path.is_file() and path.stat().st_size and not is_report):
            raise OutputError(
                f"{path} exists and is not a report", code=Code.OUTPUT_EXISTS, hint="Name another file."
            )
        if not path.exists() and not os.access(path.parent, os.W_OK):
            raise OutputError(
                f"the report {path} cannot be written", hint="Name a file in a folder that exists."
            )
    except OSError as error:
        raise OutputError(f"the report {path} cannot be written: {error.strerror}") from error


def _belongs_to(path: Path, source: str, is_report: bool) -> bool:
    """Of the files in an input's folder, an earlier report is no part of that input."""
    source = os.path.expanduser(source)
    places = [path] if is_report or path.stat().st_size else [path, path.absolute().parent]
    return os.path.exists(source) and any(place.samefile(source) for place in places)


def write_report_file(path: Path, text: str) -> None:
    check_report_file(path)  # By now, the command's own output may lie there.
    target = Path(os.path.realpath(path))
    is_stream = path.exists() and not path.is_file()
    try:
        if is_stream or os.path.ismount(target) or not os.access(target.parent, os.W_OK):
            path.write_text(text)  # No other file can take its place.
        else:
            write_whole(target, text)
    except OSError as error:
        # An earlier run's report would be taken for this one's. A stream cannot be truncated, and stays.
        with contextlib.suppress(OSError):
            os.truncate(target, 0)
            target.unlink()
        raise OutputError(f"the report {path} cannot be written: {error.strerror}") from error

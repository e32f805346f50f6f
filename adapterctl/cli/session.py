"""One run of a command: call it, and show its report or its error in the form that was asked for."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adapterctl.cli.screen import Screen
from adapterctl.errors import AdapterctlError, OutputError, UsageError

SCHEMA = 1


class Terminated(BaseException):
    """SIGTERM, raised so that stages are cleared on the way out."""


@dataclass
class Session:
    command: str | None
    as_json: bool = False
    report_file: str | None = None
    quiet: bool = False
    distributed: bool = False

    def run(self, call: Callable[[], Any], show: Callable[[Any, Screen], None], shares_work: bool) -> int:
        from adapterctl.cli.progress import progress_display
        from adapterctl.execution.progress import reporting_to

        try:
            self._check_report_file()
            # Libraries print to stdout, which belongs to the result.
            with reporting_to(progress_display(self.quiet)), contextlib.redirect_stdout(sys.stderr):
                report = call()
        except (KeyboardInterrupt, Terminated) as signal:
            self.fail(AdapterctlError("interrupted", code="interrupted"))
            return 143 if isinstance(signal, Terminated) else 130
        except Exception as error:
            if os.environ.get("ADAPTERCTL_DEBUG") == "1":
                raise
            return self.fail(error if isinstance(error, AdapterctlError) else _unexpected(error))
        screen = Screen()
        for warning in report.warnings:
            screen.warning(warning)
        if self.as_json or self.report_file:
            self._emit({"ok": report.ok, **report.to_dict()})
        if self.quiet and not self.as_json and getattr(report, "output", None):
            screen.line(report.output)
        elif not self.quiet and not self.as_json:
            show(report, screen)
        return 0 if report.ok else 3

    def fail(self, error: AdapterctlError) -> int:
        Screen().error(error)
        fields = {"code": error.code, "message": error.message, "hint": error.hint, "details": error.details}
        self._emit({"ok": False, "error": fields})
        return error.exit_code

    def _emit(self, fields: dict[str, Any]) -> None:
        text = json.dumps({"schema": SCHEMA, "command": self.command, **fields}, indent=2)
        if self.as_json:
            print(text)
        if self.report_file:
            try:
                Path(self.report_file).write_text(text + "\n")
            except OSError as error:
                Screen().warning(f"the report {self.report_file} cannot be written: {error.strerror}")

    def _check_report_file(self) -> None:
        """Before the work, not after it. Only an earlier report may be overwritten, so no input can be."""
        if self.report_file is None:
            return
        path, self.report_file = Path(self.report_file), None
        try:
            if path.is_file() and path.stat().st_size:
                with path.open("rb") as file:
                    if b'"schema"' not in file.read(16):
                        raise OutputError(
                            f"{path} exists and is not a report",
                            code="output-exists",
                            hint="Name another file.",
                        )
            elif not path.exists() and not os.access(path.parent, os.W_OK):
                raise OutputError(
                    f"the report {path} cannot be written", hint="Name a file in a folder that exists."
                )
        except OSError as error:
            raise OutputError(f"the report {path} cannot be written: {error.strerror}") from error
        self.report_file = str(path)


def report_usage_error(message: str, command: str | None, arguments: Sequence[str]) -> int:
    """For errors from the parser, which come before it has read `--json`."""
    hint = f"See `adapterctl {command + ' ' if command else ''}--help`."
    return Session(command, as_json="--json" in arguments).fail(UsageError(message, hint=hint))


def _unexpected(error: Exception) -> AdapterctlError:
    if isinstance(error, MemoryError):
        return AdapterctlError("out of memory", code="out-of-memory", hint="Try fewer workers, with -j 1.")
    return AdapterctlError(
        f"unexpected {type(error).__name__}: {error}",
        code="internal",
        hint="This is a bug in adapterctl. Set ADAPTERCTL_DEBUG=1 to see where it happened.",
    )

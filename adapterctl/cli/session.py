"""One run of a command: call it, and show its report or its error in the form that was asked for."""

import contextlib
import io
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from signal import SIGINT, SIGTERM
from typing import Annotated, Any

from adapterctl.cli.progress import make_progress_display
from adapterctl.cli.screen import Screen, annotate, flush_stdout, show_members
from adapterctl.commands.options import Flag, Options
from adapterctl.errors import AdapterctlError, Code, OutputError, UsageError
from adapterctl.errors.findings import as_error
from adapterctl.execution.processes import find_launch, interrupted, join_group
from adapterctl.execution.threads import report_progress_to
from adapterctl.storage.files import LocalFile, write_whole
from adapterctl.storage.text import read_report

SCHEMA = 1
_PANEL = "Reporting"


@dataclass(frozen=True, kw_only=True)
class SessionOptions(Options):
    """The flags that every command has, and no Python function."""

    json: Annotated[bool, Flag("Print the report as one JSON object.", panel=_PANEL)] = False
    report: Annotated[str | None, Flag("Write that JSON object to this file.", "FILE", _PANEL)] = None
    quiet: Annotated[bool, Flag("Print only the output's path.", None, _PANEL, "-q")] = False
    no_distributed: Annotated[
        bool, Flag("Work alone, even if a launcher started this process.", panel=_PANEL)
    ] = False


class Terminated(BaseException):
    """SIGTERM, raised so that stages are cleared on the way out."""


class Discarded(io.StringIO):
    """The stderr of a process that does not report."""

    def write(self, text: str) -> int:
        return len(text)


@dataclass
class Session:
    command: str | None
    options: SessionOptions
    inputs: Sequence[str] = ()
    """The paths that the command's flags name."""

    def __post_init__(self) -> None:
        self._launch = None if self.options.no_distributed else find_launch()
        self._is_first = self._launch is None or self._launch.process == 0
        self._status: int | None = None
        self._report_path: Path | None = None
        """Set once that file is known to be ours to replace."""

    def run(self, call: Callable[[], Any], show: Callable[[Any, Screen], object], shares_work: bool) -> int:
        """Of processes that share the work, only the first reports. Any other does all, and reports."""
        self._is_first |= not shares_work
        try:
            with self._join_processes(shares_work):
                report = self._call(call)
        except (KeyboardInterrupt, Terminated) as signal:
            if self._launch and not shares_work:  # The launcher ends us once a peer has reported a failure.
                self._report_path = None
            return self._status or self._end(
                interrupted(SIGTERM if isinstance(signal, Terminated) else SIGINT)
            )
        except AdapterctlError as error:
            if _is_debugging():
                raise
            return self._status or self._end(error)
        return self._show(report, show) if self._is_first else 0

    def _join_processes(self, shares_work: bool) -> contextlib.AbstractContextManager[object]:
        if not (self._launch and shares_work):
            return contextlib.nullcontext()
        out, err = sys.stdout, sys.stderr

        def tell(error: AdapterctlError) -> None:
            """A process that is stuck in its work has not put these streams back."""
            with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
                self.fail(error)

        return join_group(True, tell)

    def _call(self, call: Callable[[], Any]) -> Any:
        # Libraries print to stdout, which belongs to the result.
        with contextlib.ExitStack() as stack:
            if not self._is_first and not _is_debugging():
                stack.enter_context(contextlib.redirect_stderr(Discarded()))
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
            stack.enter_context(report_progress_to(make_progress_display(self.options.quiet)))
            try:
                if self._is_first and self.options.report is not None:
                    check_report_file(Path(self.options.report), self.inputs)
                    self._report_path = Path(self.options.report)
                return call()
            except Exception as error:
                if isinstance(error, AdapterctlError) or _is_debugging():
                    raise
                raise _explain_unexpected(error) from error

    def _end(self, error: AdapterctlError) -> int:
        return self.fail(error) if self._is_first else error.exit_code

    def _show(self, report: Any, show: Callable[[Any, Screen], object]) -> int:
        screen = Screen()
        if self.command == "check":
            annotate(finding for finding in report.findings if finding.path)
        self._show_problems(report, screen)
        is_told = not (self.options.json or self.options.report) or self._emit(
            {"ok": report.ok, **report.to_dict()}
        )
        if self.options.quiet and not self.options.json and getattr(report, "output", None):
            screen.line(report.output)
        elif not self.options.quiet and not self.options.json:
            (show_members if getattr(report, "members", None) else show)(report, screen)
        if failure := flush_stdout():
            screen.warning(f"the result cannot be printed: {failure.strerror}")
        if not report.ok:
            return 1 if getattr(report, "members", None) else 3
        # Where nothing was written, the report is all that the command had to give.
        has_output = getattr(report, "output", None) and not report.dry_run
        return 0 if has_output or (is_told and not failure) else 1

    def _show_problems(self, report: Any, screen: Screen) -> None:
        # `check` and `inspect` show their findings in full, and their warnings are among those.
        is_shown = self.command in ("check", "inspect") and not (self.options.json or self.options.quiet)
        for warning in () if is_shown else report.warnings:
            screen.warning(warning)
        for finding in report.findings if getattr(report, "members", None) else ():
            if finding.severity == "error":
                screen.error(as_error([finding]))

    def fail(self, error: AdapterctlError) -> int:
        self._status = error.exit_code
        Screen().error(error)
        fields = {"code": error.code, "message": error.message, "hint": error.hint, "details": error.details}
        self._emit({"ok": False, "error": fields})
        sys.stdout.flush()
        return error.exit_code

    def _emit(self, fields: dict[str, Any]) -> bool:
        """Returns False if the report's file could not be written."""
        text = json.dumps({"schema": SCHEMA, "command": self.command, **fields}, indent=2)
        if self.options.json:
            print(text)
        if self._report_path:
            try:
                write_report_file(self._report_path, text + "\n")
            except OutputError as error:
                Screen().warning(error.message)
                return False
        return True


_LIKELY_MISTAKES = {
    r"option: --(weights?|strength|ratios?|multiplier)\b": "Put a weight after its adapter, as in style:0.5.",
    r"option: --(model|base[-_]model|base_model_name_or_path)\b": "Name the base model with --base.",
    r"option: --(adapter|lora|peft[-_]model)\b": "Name the adapter without a flag, after the command.",
    r"command '(convert|export)'": "`remap-keys --to` converts an adapter, and `merge` writes a whole model.",
    r"'--for'.*'(ollama|gguf)'": "Ollama and GGUF files run on llama.cpp, so pass --for llama.cpp.",
    r"'--quantize'.*'[48]-?bit'": "bitsandbytes' 4 bits are nf4, and its 8 bits are int8.",
}


def report_usage_error(message: str, command: str | None, arguments: Sequence[str]) -> int:
    """For errors from the parser, which come before it has read `--json`."""
    meant = [text for words, text in _LIKELY_MISTAKES.items() if re.search(words, message)]
    hint = " ".join([*meant, f"See `adapterctl {command + ' ' if command else ''}--help`."])
    options = SessionOptions(json="--json" in arguments, no_distributed=True)
    return Session(command, options).fail(UsageError(message.replace("Value error, ", ""), hint=hint))


def _is_debugging() -> bool:
    return os.environ.get("ADAPTERCTL_DEBUG") == "1"


def _explain_unexpected(error: Exception) -> AdapterctlError:
    if isinstance(error, MemoryError):
        return AdapterctlError("out of memory", code=Code.OUT_OF_MEMORY, hint="Try fewer workers, with -j 1.")
    return AdapterctlError(
        f"unexpected {type(error).__name__}: {error}",
        code=Code.INTERNAL,
        hint="This is a bug in adapterctl. Set ADAPTERCTL_DEBUG=1 to see where it happened.",
    )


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

"""Text for people, annotations for CI, and the streams that take them.

Names from files are never read as markup, nor cut short. A closed or full stream changes no result.
"""

from __future__ import annotations

import errno
import os
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TextIO

from adapterctl.errors import AdapterctlError
from adapterctl.text import counted, first_few, human_size

if TYPE_CHECKING:
    from adapterctl.commands.command import Report, WriteReport
    from adapterctl.commands.output import LibraryReport
    from adapterctl.errors.findings import Finding


Span = tuple[str, str]
"""Text, and its rich style."""

_LABEL_WIDTH = 9
_SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold"}


def printable(text: str) -> str:
    """`text` with control characters, line breaks among them, spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def format_ranks(ranks: Collection[int]) -> str:
    if not ranks:
        return "-"
    return str(min(ranks)) if min(ranks) == max(ranks) else f"{min(ranks)}-{max(ranks)}"


def _spell_cell(cell: object) -> str:
    return "-" if cell is None else f"{cell:.4g}" if isinstance(cell, float) else printable(str(cell))


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def in_github_actions() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def _defuse_workflow_commands(line: str) -> str:
    """The runner obeys a line that starts with `::` or holds `##[`."""
    return (line.replace("::", ": :", 1) if line.lstrip().startswith("::") else line).replace("##[", "## [")


class Screen:
    def line(self, *parts: str | Span, stream: TextIO | None = None) -> None:
        stream = stream or sys.stdout
        spans = [
            (printable(part), "") if isinstance(part, str) else (printable(part[0]), part[1])
            for part in parts
        ]
        encoding = stream.encoding or "utf-8"
        spans = [(text.encode(encoding, "backslashreplace").decode(encoding), style) for text, style in spans]
        if in_github_actions():
            spans = [(_defuse_workflow_commands("".join(text for text, _ in spans)), "")]
        if is_terminal(stream) and any(style for _, style in spans):
            from rich.console import Console
            from rich.text import Text

            Console(file=stream, highlight=False).print(Text.assemble(*spans), soft_wrap=True)
        else:
            stream.write("".join(text for text, _ in spans) + "\n")

    def field(self, label: str, text: object) -> None:
        """One `label  text` row; nothing if `text` is empty."""
        if text:
            self.line((label.ljust(_LABEL_WIDTH), "bold"), f" {text}")

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        cells = [list(map(_spell_cell, row)) for row in (headings, *rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for index, row in enumerate(cells):
            text = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
            self.line((text, "" if index else "bold"))

    def notes(self, report: Report) -> None:
        for note in report.notes:
            self.field("note", note)

    def list_left_out(self, reasons: Mapping[str, str], limit: int = 5) -> None:
        for text in first_few([f"{name} ({why})" for name, why in reasons.items()], limit):
            self.field("left out", text)

    def count_left_out(self, reasons: Mapping[str, str]) -> None:
        for reason, count in Counter(reasons.values()).items():
            self.field("left out", f"{counted(count, 'tensor')} ({reason})")

    def written(self, report: WriteReport, ending: str = "") -> None:
        """The last lines of every writer's report."""
        left_out = [*report.left_out_files, *(f"the header's {key}" for key in report.left_out_header)]
        self.field("left out", left_out and f"{', '.join(first_few(left_out))} (--json says why)")
        self.notes(report)
        size = human_size(report.bytes_written)
        if report.dry_run:
            for path in report.replaced_paths:
                self.field("dry run", f"would replace {path}")
            self.field("dry run", f"would write {report.output} ({size})")
        else:
            self.field("replaced", ", ".join(first_few(report.replaced_paths)))
            self.field("wrote", f"{report.output} ({size}){ending}")

    def findings(self, findings: Sequence[Finding]) -> bool:
        """Show notes about the run as rows, and all others in full. Returns whether there were others."""
        rows = [finding for finding in findings if finding.severity == "note" and not finding.path]
        for finding in rows:
            self.field("note", finding.message)
        for finding in (finding for finding in findings if finding not in rows):
            self.line()
            heading = (f"{finding.severity}[{finding.code}]", _SEVERITY_STYLES[finding.severity])
            self._show_problem(heading, finding.headline, finding.details, finding.advice, sys.stdout)
        return len(rows) < len(findings)

    def warning(self, message: str) -> None:
        self._show_problem(("warning", _SEVERITY_STYLES["warning"]), message, [], None, sys.stderr)

    def error(self, error: AdapterctlError) -> None:
        self._show_problem(
            ("error", _SEVERITY_STYLES["error"]), error.message, error.details, error.hint, sys.stderr
        )

    def _show_problem(
        self, heading: Span, message: str, details: list[str], hint: str | None, stream: TextIO
    ) -> None:
        self.line(heading, f": {message}", stream=stream)
        for text in (*first_few(details, 8), *(hint or "").split("\n")):
            if text:
                self.line(f"  {text}", stream=stream)


_COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}


def annotate(findings: Iterable[Finding]) -> None:
    """The runner reads stderr too, so stdout stays free for `--json`."""
    for finding in findings if in_github_actions() else ():
        lines = [finding.headline, *first_few(finding.details), finding.hint, finding.command]
        message = "%0A".join(_escape_text(line) for line in lines if line)
        where = (
            f"file={_escape_property(finding.path)},title={_escape_property(f'adapterctl {finding.code}')}"
        )
        print(f"::{_COMMANDS[finding.severity]} {where}::{message}", file=sys.stderr)


def _escape_text(text: str) -> str:
    return printable(text).replace("%", "%25")


def _escape_property(text: str) -> str:
    return _escape_text(text).replace(":", "%3A").replace(",", "%2C")


def show_members(report: LibraryReport, screen: Screen) -> None:
    written = sum(member.output is not None for member in report.members)
    files = f"{written} of {counted(len(report.members), 'file')} ({human_size(report.bytes_written)})"
    screen.field(
        *(("dry run", f"would write {files}") if report.dry_run else ("wrote", f"{files} to {report.output}"))
    )


class SafeStream:
    """After a write has failed, the rest goes nowhere."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.failure: OSError | None = None
        """Why text was lost, unless its reader had left, as `head` does."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError as error:
            self._give_up(error)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        if error.errno not in (errno.EPIPE, errno.EBADF):
            self.failure = error
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())


def guard_streams() -> None:
    # The next file to be opened would take a closed stream's number, and libraries would print into it.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    for number, name in enumerate(("stdout", "stderr"), 1):
        stream = getattr(sys, name) or os.fdopen(number, "w", closefd=False)
        stream.reconfigure(errors="backslashreplace")
        setattr(sys, name, SafeStream(stream))


def flush_stdout() -> OSError | None:
    """Returns why some of what was printed is lost, if it is."""
    sys.stdout.flush()
    return sys.stdout.failure if isinstance(sys.stdout, SafeStream) else None

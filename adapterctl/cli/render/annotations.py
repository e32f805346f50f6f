"""Findings as GitHub Actions annotations."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from adapterctl.cli.render.screen import in_github_actions, printable
from adapterctl.text import first_few

if TYPE_CHECKING:
    from adapterctl.errors.findings import Finding

_COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}


def annotate(findings: Iterable[Finding]) -> None:
    """The runner reads stderr too, so stdout stays free for `--json`."""
    for finding in findings if in_github_actions() else ():
        lines = [
            finding.headline,
            *first_few(finding.details),
            finding.hint,
            finding.command,
        ]
        message = "%0A".join(_escape_text(line) for line in lines if line)
        where = (
            f"file={_escape_property(finding.path)},title={_escape_property(f'adapterctl {finding.code}')}"
        )
        print(f"::{_COMMANDS[finding.severity]} {where}::{message}", file=sys.stderr)


def _escape_text(text: str) -> str:
    return printable(text).replace("%", "%25")


def _escape_property(text: str) -> str:
    return _escape_text(text).replace(":", "%3A").replace(",", "%2C")

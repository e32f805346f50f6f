"""A finding: something wrong with an adapter, with its cause and its repair."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from adapterctl.errors import AdapterctlError, InputError, UnsupportedError

Severity = Literal["error", "warning", "note"]


@dataclass
class Finding:
    code: str
    """Stable, for scripts."""
    severity: Severity
    path: str
    message: str
    details: list[str] = field(default_factory=list)
    """Every offender."""
    hint: str | None = None
    command: str | None = None
    """The command that repairs it, quoted for a shell."""

    @property
    def advice(self) -> str | None:
        return "\n".join(filter(None, [self.hint, self.command and f"  {self.command}"])) or None


def as_error(findings: Sequence[Finding]) -> AdapterctlError:
    """One error that lists every offender."""
    first, *others = findings
    details = list(first.details)
    for other in others:
        details += [f"also, {other.message}", *other.details]
    kind = UnsupportedError if first.severity != "error" else InputError
    return kind(f"{first.path}: {first.message}", code=first.code, hint=first.advice, details=details)


def command_line(*words: str) -> str:
    """An adapterctl command in which no path or name can be read as shell syntax."""
    words = ("adapterctl", *words)
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def as_argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def repaired_path(path: str, suffix: str = "fixed") -> str:
    """A new name beside `path` for a repair command to write to."""
    path = os.path.normpath(path)
    if not os.path.exists(path):  # A Hub id.
        path = os.path.basename(path)
    elif os.path.isfile(path):
        path = os.path.splitext(path)[0]
    elif os.path.basename(path) in (".", ".."):
        path = os.path.abspath(path)
    return as_argument(f"{path}-{suffix}")

"""A finding: something wrong with an adapter, with its cause and its repair."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field

from adapterctl.errors import AdapterctlError, InputError, UnsupportedError
from adapterctl.errors.codes import Code, Severity


@dataclass
class Finding:
    code: Code
    """What is wrong, as a name that scripts can rely on. docs/codes.md lists them."""
    severity: Severity = field(init=False)
    """How bad it is: `error`, `warning` or `note`."""
    path: str
    """The adapter or model that it is about."""
    message: str
    """What is wrong, in words."""
    details: list[str] = field(default_factory=list)
    """Every tensor, module or setting that is affected."""
    hint: str | None = None
    """What to do about it."""
    command: str | None = None
    """The command that repairs it, quoted for a shell."""

    def __post_init__(self) -> None:
        self.severity = self.code.severity

    def with_severity(self, severity: Severity) -> Finding:
        """For the cases that the code's meaning names as exceptions, and for an error that stopped a read."""
        self.severity = severity
        return self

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


def convert_error(label: str, error: AdapterctlError) -> Finding:
    message = error.message.removeprefix(f"{label}: ")
    return Finding(error.code, label, message, error.details, error.hint).with_severity("error")


def command_line(*words: str) -> str:
    """An adapterctl command in which no path or name can be read as shell syntax."""
    words = ("adapterctl", *words)
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def as_argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def name_repaired_copy(path: str, suffix: str = "fixed") -> str:
    """A new name beside `path` for a repair command to write to."""
    path = os.path.normpath(path)
    if not os.path.exists(path):  # A Hub id.
        path = os.path.basename(path)
    elif os.path.isfile(path):
        path = os.path.splitext(path)[0]
    elif os.path.basename(path) in (".", ".."):
        path = os.path.abspath(path)
    return as_argument(f"{path}-{suffix}")

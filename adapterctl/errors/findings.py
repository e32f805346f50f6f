"""Findings, and the log in which a run of a command collects them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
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
    """The adapter or model that it is about. It is empty for a finding about the whole run."""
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
    def headline(self) -> str:
        return f"{self.path}: {self.message}" if self.path else self.message

    def __str__(self) -> str:
        return ". ".join(filter(None, [self.headline, " ".join(filter(None, [self.hint, self.command]))]))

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
    return kind(first.headline, code=first.code, hint=first.advice, details=details)


def convert_error(label: str, error: AdapterctlError) -> Finding:
    message = error.message.removeprefix(f"{label}: ")
    return Finding(error.code, label, message, error.details, error.hint).with_severity("error")


_log: ContextVar[list[Finding] | None] = ContextVar("log", default=None)


@contextlib.contextmanager
def keep_log() -> Iterator[list[Finding]]:
    """Collect what is logged inside the block, apart from any log around it."""
    findings: list[Finding] = []
    token = _log.set(findings)
    try:
        yield findings
    finally:
        _log.reset(token)


def list_logged() -> list[Finding]:
    return list(_log.get() or ())


def log(findings: Iterable[Finding]) -> None:
    """Add findings to the log. Each stands there once, however often its input is read."""
    for finding in findings:
        if (kept := _log.get()) is not None and finding not in kept:
            kept.append(finding)


def note(code: Code, message: str) -> None:
    """Log what was assumed or decided on the way."""
    log([Finding(code, "", message).with_severity("note")])


def warn(code: Code, message: str) -> None:
    """Log what a user should look at, although the result is right."""
    log([Finding(code, "", message).with_severity("warning")])


def doubt(code: Code, message: str, hint: str, details: Iterable[str] = ()) -> None:
    """Log that the result may be wrong. That stops a writer, unless `--allow` names the code."""
    log([Finding(code, "", message, list(details), hint).with_severity("error")])


_allowed: ContextVar[frozenset[str]] = ContextVar("allowed", default=frozenset())


@contextlib.contextmanager
def allowing(codes: Iterable[str]) -> Iterator[None]:
    token = _allowed.set(frozenset(codes))
    try:
        yield
    finally:
        _allowed.reset(token)


def is_allowed(code: Code) -> bool:
    return code in _allowed.get()


def require_no_doubts() -> None:
    """Raise one error for all the logged errors that are not allowed."""
    if doubts := [one for one in list_logged() if one.severity == "error" and not is_allowed(one.code)]:
        error = as_error(doubts)
        flags = " ".join(f"--allow {code}" for code in dict.fromkeys(one.code for one in doubts))
        error.hint = "\n".join(
            filter(None, [error.hint, f"If you know that this is harmless, pass {flags}."])
        )
        raise error

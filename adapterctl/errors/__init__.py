"""What failed, where, and what to try."""

from collections.abc import Iterable

from adapterctl.errors.codes import Code as Code
from adapterctl.text import first_few


class AdapterctlError(Exception):
    """A failure that the user can act on.

    `code` is stable for scripts, `message` names the file and the cause, `hint` gives the fix,
    and `details` lists every offender.
    """

    exit_code = 1
    default_code = Code.FAILED

    def __init__(
        self, message: str, *, code: Code | None = None, hint: str | None = None, details: Iterable[str] = ()
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.default_code
        self.hint = hint
        self.details = list(details)

    def __str__(self) -> str:
        return "\n".join([self.message, *first_few(self.details, 20), *filter(None, [self.hint])])


class UsageError(AdapterctlError):
    """The arguments make no sense, whatever the files hold."""

    exit_code = 2
    default_code = Code.USAGE


class InputError(AdapterctlError):
    """An input is missing, damaged, or does not fit another."""

    default_code = Code.BAD_INPUT


class UnsupportedError(AdapterctlError):
    """The input may be sound, but the result could not be guaranteed."""

    default_code = Code.UNSUPPORTED


class OutputError(AdapterctlError):
    """The output cannot be written where it was asked for."""

    default_code = Code.CANNOT_WRITE


def missing_extra(package: str, purpose: str) -> UnsupportedError:
    return UnsupportedError(
        f"{purpose} needs the {package} package, which is not installed",
        code=Code.MISSING_EXTRA,
        hint=f"Install it: pip install {package}",
    )

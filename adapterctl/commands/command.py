"""What turns a command's `run` function into a public one."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import MISSING
from typing import ParamSpec, TypeVar, cast

from adapterctl.commands.options import Option, Options, list_allowed
from adapterctl.commands.report import Report
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import allowing, is_allowed, keep_log
from adapterctl.execution.processes import join_group
from adapterctl.storage.files import close_thread_files

Arguments = ParamSpec("Arguments")
Given = TypeVar("Given", bound=Options)
Result = TypeVar("Result")
Reported = TypeVar("Reported", bound=Report)


def command(
    options_type: Callable[Arguments, Given],
) -> Callable[[Callable[[Given], Reported]], Callable[Arguments, Reported]]:
    """The decorated function takes one options value. Its callers pass that type's fields as arguments."""

    def decorate(run: Callable[[Given], Reported]) -> Callable[Arguments, Reported]:
        @operation
        @functools.wraps(run)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Reported:
            options = options_type(*args, **kwargs)
            with keep_log() as findings, allowing(list_allowed(options)):
                report = run(options)
                passed = [one for one in findings if one.severity != "note" and is_allowed(one.code)]
            report.allowed = list(dict.fromkeys(one.with_severity("warning").code.value for one in passed))
            report.findings = findings
            report.notes = [str(finding) for finding in findings if finding.severity == "note"]
            report.warnings = [str(finding) for finding in findings if finding.severity == "warning"]
            return report

        parameters = [_make_parameter(option) for option in cast(type[Options], options_type).describe()]
        report = inspect.get_annotations(run, eval_str=True)["return"]
        call.__signature__ = inspect.Signature(parameters, return_annotation=report)  # type: ignore[attr-defined]
        call.__annotations__ = {p.name: p.annotation for p in parameters} | {"return": report}
        call.options_type = options_type  # type: ignore[attr-defined]
        return call

    return decorate


def _make_parameter(option: Option) -> inspect.Parameter:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD if option.positional else inspect.Parameter.KEYWORD_ONLY
    default = inspect.Parameter.empty if option.default is MISSING else option.default
    return inspect.Parameter(option.name, kind, default=default, annotation=option.type)


def operation(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A public function closes its files, raises our errors, and fails on all processes together."""

    @functools.wraps(function)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with join_group(bool(kwargs.get("distributed"))), reading_files():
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

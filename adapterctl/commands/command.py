"""What every command is made of: its report, and the wrapper that makes its `run` function public."""

import contextlib
import functools
import inspect
import json
from collections.abc import Callable, Iterator
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from typing import Any, ParamSpec, TypeVar, cast

from adapterctl.commands.options import Option, Options, list_allowed
from adapterctl.errors import Code, InputError
from adapterctl.errors.findings import Finding, allowing, is_allowed, keep_log
from adapterctl.execution.processes import join_group
from adapterctl.storage.files import close_thread_files


@dataclass(kw_only=True)
class Report:
    findings: list[Finding] = field(default_factory=list)
    """Everything that the command found, assumed or decided, each with its code."""
    notes: list[str] = field(default_factory=list)
    """The text of each finding that is a note."""
    warnings: list[str] = field(default_factory=list)
    """The text of each finding that is a warning."""
    allowed: list[str] = field(default_factory=list)
    """The codes of the findings that only `--allow` let pass. Those findings are listed as warnings."""

    @property
    def ok(self) -> bool:
        """False when `check` or `diff` found something, or a file of a folder of LoRAs is bad."""
        return True

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values. NaN and infinity, which JSON lacks, become null."""
        text = json.dumps(self, default=_as_json)
        values: dict[str, Any] = json.loads(text, parse_constant=lambda _: None)
        return values


@dataclass(kw_only=True)
class WriteReport(Report):
    output: str = ""
    """The path of the output, as it was given."""
    dry_run: bool = False
    """True if nothing was written, because of `--dry-run`."""
    files: list[str] = field(default_factory=list)
    """The names of the output's files."""
    bytes_written: int = 0
    """The size of the output. After a dry run, it is the size that the output would have."""
    replaced_paths: list[str] = field(default_factory=list)
    """The paths that `--force` deleted or overwrote. After a dry run, they are those that it would."""
    copied_files: list[str] = field(default_factory=list)
    """The files that were copied from beside an input's weights, such as a tokenizer's."""
    left_out_files: dict[str, str] = field(default_factory=dict)
    """Each file or folder that was not copied, with the reason. Those of a later input have its path."""
    left_out_header: dict[str, str] = field(default_factory=dict)
    """Each entry of an input's safetensors header that the output lacks, with the reason."""


def _as_json(value: Any) -> Any:
    """A dataclass's fields, or the number in a numpy scalar, which a Python caller may have passed."""
    return {f.name: getattr(value, f.name) for f in fields(value)} if is_dataclass(value) else value.item()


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

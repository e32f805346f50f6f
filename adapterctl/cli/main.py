"""The entry point, and the parser that typer builds from the commands and their options."""

import contextlib
import gc
import inspect
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import MISSING
from typing import Annotated, Any, Literal, NoReturn

import typer

import adapterctl
from adapterctl.cli.commands import COMMANDS, Command
from adapterctl.cli.completions import completions
from adapterctl.cli.screen import guard_streams
from adapterctl.cli.session import Session, SessionOptions, Terminated, report_usage_error
from adapterctl.commands.options import Flag, Option, list_input_paths
from adapterctl.errors import UsageError
from adapterctl.execution.processes import commits_are_final, find_launch
from adapterctl.tensors import kernel

# Modules, headers and plans live until the end, so frequent collections would take time and free nothing.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def main() -> NoReturn:
    # Workers use one BLAS thread each, and idle pools would only cost memory and start-up time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # typer parses with pydantic, which would search every installed package for plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    signal.signal(signal.SIGTERM, _terminate)
    commits_are_final.set(True)
    try:
        guard_streams()
        status = run(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except Terminated:
        status = 143
    if status and find_launch():
        # Threads may still wait inside torch.distributed for a lost process, which would hang the exit.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    gc.freeze()  # Otherwise the interpreter walks all objects several times on its way out.
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit code."""
    launch = None if "--no-distributed" in arguments else find_launch()
    # A launcher's processes share one log. Without LOCAL_RANK, the other variables are not from one.
    if not (launch and launch.process and "LOCAL_RANK" in os.environ):
        return _run(arguments)
    with contextlib.redirect_stdout(io.StringIO()) as held:
        status = _run(arguments)
    if status:  # The launcher may now stop process 0 before it has said why.
        sys.stdout.write(held.getvalue())
    return status


def _run(arguments: Sequence[str]) -> int:
    known = {"-h": None, "--help": None} | {command.name: command for command in COMMANDS}
    name = next((word for word in arguments if word in known), None)
    parser = build_parser(known.get(name or ""))
    try:
        return int(parser.main(list(arguments or ["--help"]), "adapterctl", standalone_mode=False) or 0)
    except Exception as error:
        # typer has moved its usage errors between packages, but they have always carried this code.
        if getattr(error, "exit_code", None) != 2 or not hasattr(error, "format_message"):
            raise
        return report_usage_error(error.format_message(), name, arguments)


def _terminate(*_: object) -> NoReturn:
    raise Terminated


_SETTINGS: dict[str, Any] = {"help_option_names": ["-h", "--help"]}


def build_parser(only: Command | None) -> Any:
    """Build one command, which saves time. Without `only`, the result lists the commands but runs none."""
    app = typer.Typer(add_completion=False, context_settings=_SETTINGS)
    app.callback(help="Surgery on LoRA/PEFT checkpoints of any size.")(_declare_root_flags)
    for one in [only] if only else COMMANDS:
        examples = "\n".join(f"  $ adapterctl {one.name} {line}" for line in one.examples)
        callback = _make_callback(one) if only else lambda: 0
        app.command(one.name, help=f"{one.help}\n\nExamples:\n{examples}")(callback)
    root: Any = typer.main.get_command(app)
    for command in (root, *root.commands.values()):
        # typer would show Python types, as if a switch took a <bool> and an argument a <list[str]>.
        for parameter in command.get_params(typer.Context(command, **_SETTINGS)):
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
            elif parameter.param_type_name == "argument" and parameter.metavar:
                parameter.display_type_rich = lambda ctx: None
                parameter.get_usage_pieces = lambda ctx, name=parameter.metavar: [name]
    return root


def _print_version(wanted: bool) -> None:
    if wanted:
        try:
            path = kernel.choose_path()
        except UsageError as error:
            raise typer.BadParameter(f"{error.message}. {error.hint}") from None
        print(f"adapterctl {adapterctl.__version__} (kernel: {path})")
        raise typer.Exit


def _declare_root_flags(
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            help="Print the version, and the kernel in use.",
            callback=_print_version,
            is_eager=True,
        ),
    ] = False,
    local_rank: Annotated[int, typer.Option("--local_rank", "--local-rank", hidden=True)] = 0,
) -> None:
    pass


def _make_callback(command: Command) -> Callable[..., int]:
    options = command.list_options()
    # A command that takes `distributed` shares its work between processes. Each runs the others whole.
    shares_work = any(option.name == "distributed" for option in options)

    def run(**flags: Any) -> int:
        settings = SessionOptions(**{o.name: flags.pop(o.name) for o in SessionOptions.describe()})
        session = Session(command.name, settings, tuple(list_input_paths(options, flags)))
        if shares_work:
            flags["distributed"] = not settings.no_distributed

        def call() -> Any:
            is_own = command.name == "completions"
            return (completions if is_own else getattr(adapterctl, command.function_name))(**flags)

        return session.run(call, command.show, shares_work)

    parameters = [_make_parameter(one, one.name in command.common_flags) for one in options if one.help]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _make_parameter(option: Option, is_common: bool) -> inspect.Parameter:
    flag = option.flag
    settings: dict[str, Any] = {"metavar": flag.metavar, "case_sensitive": False, "show_default": False}
    if option.positional:
        declaration = typer.Argument(help=flag.help, **settings)
    else:
        panel = None if is_common else flag.panel or "More options"
        declaration = typer.Option(*option.names, help=option.help, rich_help_panel=panel, **settings)
    default = None if option.default == () else option.default
    kind = _choose_parsed_type(option, flag)
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        annotation=Annotated[kind | None if default is None else kind, declaration],
        default=inspect.Parameter.empty if default is MISSING else default,
    )


def _choose_parsed_type(option: Option, flag: Flag) -> Any:
    """Python callers may pass paths, pairs and the like, which a command line gives as text."""
    if flag.choices:
        return Literal[tuple(flag.choices)]
    if flag.repeats:
        return list[str]
    return next((kind for kind in (bool, int, float) if option.type in (kind, kind | None)), str)

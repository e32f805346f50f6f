"""The parser, which typer builds from the commands and their options."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import MISSING
from typing import Annotated, Any, Literal

import typer

import adapterctl
from adapterctl.cli.commands import COMMANDS, Command
from adapterctl.cli.completions import completions
from adapterctl.cli.session import Session, SessionOptions
from adapterctl.commands.options import Flag, Option, list_input_paths
from adapterctl.errors import UsageError
from adapterctl.tensors import kernel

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

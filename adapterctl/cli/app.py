"""The command tree. Each module of `commands` is one command.

The module's docstring is the command's help. It has `EXAMPLES`, the `COMMON_FLAGS` that its help lists
first, and `show`, which prints a report for people. The flags are the fields of the command's options type,
and its public function does the work. A module may bring its own options type and `run` in their place.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import MISSING
from types import ModuleType
from typing import Annotated, Any, Literal

import typer

import adapterctl
from adapterctl.cli import commands
from adapterctl.cli.session import Session, SessionOptions
from adapterctl.commands.options import Flag, Option, Options, list_input_paths
from adapterctl.errors import UsageError
from adapterctl.tensors import kernel

_ORDER = (
    "merge",
    "inspect",
    "check",
    "diff",
    "extract",
    "remap-keys",
    "split-vit",
    "load-prefix",
    "combine",
    "resize",
)
EXAMPLES_HEADING = "\n\nExamples:\n"
_SETTINGS: dict[str, Any] = {"help_option_names": ["-h", "--help"]}


@functools.cache
def command_names() -> list[str]:
    names = [module.name.replace("_", "-") for module in pkgutil.iter_modules(commands.__path__)]
    return sorted(names, key=lambda name: (*_ORDER, name).index(name))


def build_app(only: str | None = None, with_flags: bool = True) -> typer.Typer:
    """Both arguments save the time that building the rest takes."""
    app = typer.Typer(add_completion=False, context_settings=_SETTINGS)
    app.callback(help="Surgery on LoRA/PEFT checkpoints of any size.")(_declare_root_flags)
    for name in [only] if only else command_names():
        module = importlib.import_module(f"{commands.__name__}.{name.replace('-', '_')}")
        examples = "\n".join(f"  $ adapterctl {name} {line}" for line in module.EXAMPLES)
        callback = _make_callback(name, module) if with_flags else lambda: 0
        app.command(name, help=f"{inspect.getdoc(module)}{EXAMPLES_HEADING}{examples}")(callback)
    return app


def build_command(only: str | None = None) -> Any:
    """Without `only`, the result can list the commands but not run them."""
    root: Any = typer.main.get_command(build_app(only, with_flags=only is not None))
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


def _make_callback(name: str, module: ModuleType) -> Callable[..., int]:
    function_name = name.replace("-", "_")
    own, reporting = _find_options_type(function_name, module).describe(), SessionOptions.describe()
    # A command that takes `distributed` shares its work between processes. Each runs the others whole.
    shares_work = any(option.name == "distributed" for option in own)

    def run(**flags: Any) -> int:
        settings = SessionOptions(**{o.name: flags.pop(o.name) for o in reporting})
        session = Session(name, settings, tuple(list_input_paths(own, flags)))
        if shares_work:
            flags["distributed"] = not session.options.no_distributed

        def call() -> Any:
            return (getattr(module, "run", None) or getattr(adapterctl, function_name))(**flags)

        return session.run(call, module.show, shares_work)

    parameters = [
        _make_parameter(option, option.flag, option.name in module.COMMON_FLAGS)
        for option in (*own, *reporting)
        if option.flag
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _find_options_type(function_name: str, module: ModuleType) -> type[Options]:
    type_name = function_name.title().replace("_", "") + "Options"
    if not hasattr(module, type_name):
        module = importlib.import_module(f"adapterctl.commands.{function_name}.options")
    found: type[Options] = getattr(module, type_name)
    return found


def _make_parameter(option: Option, flag: Flag, is_common: bool) -> inspect.Parameter:
    settings: dict[str, Any] = {"metavar": flag.metavar, "case_sensitive": False, "show_default": False}
    if option.positional:
        declaration = typer.Argument(help=flag.help, **settings)
    else:
        names = filter(None, [flag.short, option.spelling])
        text = f"{flag.help} May be repeated." if flag.repeats else flag.help
        panel = None if is_common else flag.panel or "More options"
        declaration = typer.Option(*names, help=text, rich_help_panel=panel, **settings)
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

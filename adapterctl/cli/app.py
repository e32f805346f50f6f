"""The command tree. Each module of `commands` is one command.

Such a module has `command`, whose parameters are the flags and which returns a report; `show`, which
prints that report for people; and `EXAMPLES`. The flags that all commands share are added here.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Annotated, Any

import typer

import adapterctl
from adapterctl.cli import commands
from adapterctl.cli.session import Session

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
_SETTINGS: dict[str, Any] = {"help_option_names": ["-h", "--help"]}
_PANEL = "Reporting"
_SHARED: dict[str, tuple[Any, Any]] = {
    "as_json": (
        Annotated[bool, typer.Option("--json", help="Print one JSON object.", rich_help_panel=_PANEL)],
        False,
    ),
    "report_file": (
        Annotated[
            str | None,
            typer.Option(
                "--report", metavar="FILE", help="Write the JSON object to FILE.", rich_help_panel=_PANEL
            ),
        ],
        None,
    ),
    "quiet": (
        Annotated[
            bool, typer.Option("-q", "--quiet", help="Print only the output's path.", rich_help_panel=_PANEL)
        ],
        False,
    ),
    "no_distributed": (
        Annotated[
            bool,
            typer.Option(
                "--no-distributed", help="Do not join a launcher's process group.", rich_help_panel=_PANEL
            ),
        ],
        False,
    ),
}


@functools.cache
def command_names() -> list[str]:
    names = [module.name.replace("_", "-") for module in pkgutil.iter_modules(commands.__path__)]
    return sorted(names, key=lambda name: (*_ORDER, name).index(name))


def build_app(only: str | None = None) -> typer.Typer:
    """`only` saves the time that building the other commands takes."""
    app = typer.Typer(add_completion=False, context_settings=_SETTINGS)
    app.callback(help="Surgery on LoRA/PEFT checkpoints of any size.")(_root)
    for name in [only] if only else command_names():
        module = importlib.import_module(f"{commands.__name__}.{name.replace('-', '_')}")
        examples = "\n\n".join(f"$ adapterctl {name} {line}".rstrip() for line in module.EXAMPLES)
        app.command(name, epilog=f"Examples:\n\n{examples}")(_with_shared_flags(name, module))
    return app


def build_command(only: str | None = None) -> Any:
    root: Any = typer.main.get_command(build_app(only))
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
        print(f"adapterctl {adapterctl.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
    local_rank: Annotated[int, typer.Option("--local_rank", "--local-rank", hidden=True)] = 0,
) -> None:
    pass


def _with_shared_flags(name: str, module: ModuleType) -> Callable[..., int]:
    own = dict(inspect.signature(module.command, eval_str=True).parameters)
    # A command that takes `distributed` shares its work between ranks. Each rank runs the others whole.
    shares_work = own.pop("distributed", None) is not None

    def run(as_json: bool, report_file: str | None, quiet: bool, no_distributed: bool, **flags: Any) -> int:
        session = Session(name, as_json, report_file, quiet, distributed=not no_distributed)
        if shares_work:
            flags["distributed"] = session.distributed
        return session.run(functools.partial(module.command, **flags), module.show, shares_work)

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [parameter.replace(kind=keyword) for parameter in own.values()] + [
        inspect.Parameter(flag, keyword, annotation=annotation, default=default)
        for flag, (annotation, default) in _SHARED.items()
    ]
    run.__doc__ = module.command.__doc__
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
